import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special
from sklearn.metrics import ndcg_score

from jaxboost import losses

SIZE = 8


def ordered_pairs(y):
    return [(i, j) for i, j in itertools.permutations(range(len(y)), 2) if y[i] > y[j]]


def slow_pairwise(pred, y):
    return np.mean([-special.log_expit(pred[i] - pred[j]) for i, j in ordered_pairs(y)] or [0])


def slow_listwise(pred, y):
    return -(y / max(y.sum(), 1)) @ special.log_softmax(pred)


def slow_ndcg_weighted(pred, y):
    total = 0.0
    for i, j in ordered_pairs(y):
        swapped = y.copy()
        swapped[[i, j]] = y[[j, i]]
        total -= (1 - ndcg_score([2**y - 1], [swapped])) * special.log_expit(pred[i] - pred[j])
    return total


def query(seed, n):
    """n rows, padded by repeating the first."""
    rng, mask = np.random.default_rng(seed), np.arange(SIZE) < n
    rows = np.where(mask, np.arange(SIZE), 0)
    return rng.normal(size=n)[rows], rng.integers(seed % 4 + 1, size=n)[rows], mask


@pytest.mark.parametrize(
    ("loss", "slow"),
    [(losses.pairwise, slow_pairwise), (losses.listwise, slow_listwise), (losses.ndcg_weighted, slow_ndcg_weighted)],
)
def test_losses_match_loops_and_ignore_padding(loss, slow, x64):
    compiled = jax.jit(lambda *args: [fn(*args) for fn in (loss, jax.grad(loss), jax.jacfwd(loss), jax.hessian(loss))])

    @given(seed=st.integers(0, 999), n=st.integers(1, SIZE))
    def check(seed, n):
        pred, y, mask = query(seed, n)
        value, reverse, forward, hess = map(np.asarray, compiled(pred, y, mask))
        assert value == pytest.approx(slow(pred[:n], y[:n]))
        assert np.isfinite(hess).all() and not reverse[n:].any()
        assert_allclose(forward, reverse, atol=1e-12, equal_nan=False)
        assert compiled(pred, y, np.ones(SIZE, bool), 3.0 * mask)[0] == pytest.approx(3 * value)

    check()


@pytest.mark.parametrize("k", [None, 3])
def test_ndcg_matches_scikit_learn_with_ties(k, x64):
    compiled = jax.jit(losses.ndcg(k))

    @given(seed=st.integers(0, 999), n=st.integers(2, SIZE))
    def check(seed, n):
        pred, y, mask = query(seed, n)
        expected = ndcg_score([2 ** y[:n] - 1], [pred[:n].round()], k=k) if y.any() else 1.0
        assert compiled(pred.round(), y, mask) == pytest.approx(expected)

    check()
