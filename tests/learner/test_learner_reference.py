"""Every node of a grown tree is held against a search through all splits of its rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_learner import best_gain, goes_left, leaves, make_bins, make_derivatives, rows_of_nodes, split_gain

from jaxboost.learner.interface import TreeSpec


def check_tree(learner, codes, bins, spec, d, weight=None):
    tree, leaf = learner.grow(d)
    np.testing.assert_array_equal(leaf, leaves(tree, codes, bins.binning))
    np.testing.assert_array_equal(learner.route(tree, bins), leaf)
    weight = np.ones(len(leaf)) if weight is None else weight
    depth, close = {0: 0}, dict(rel=1e-4, abs=1e-4)
    for node, rows in sorted(rows_of_nodes(tree, codes, bins.binning).items()):
        rows = rows if d.in_sample is None else rows[d.in_sample[rows]]
        assert tree.count[node] == len(rows)
        assert tree.weight[node] == pytest.approx(weight[rows].sum())
        best = best_gain(d, spec, codes, bins.binning, rows) if depth[node] < spec.max_depth else -np.inf
        feature, left, right = tree.feature[node], tree.left[node], tree.right[node]
        if feature < 0:
            assert left == right == -1 and tree.gain[node] == 0
            assert best < d.gamma + 1e-4
            continue
        assert min(left, right) > node
        depth[left] = depth[right] = depth[node] + 1
        column = codes[feature, rows]
        gain = split_gain(d, spec, rows, goes_left(tree, node, column, bins.binning.is_categorical[feature]))
        assert tree.gain[node] > d.gamma
        assert tree.gain[node] == pytest.approx(gain, **close)
        assert gain == pytest.approx(best, **close)
        if column.min() > 0:
            assert tree.weight[left if tree.missing_left[node] else right] >= tree.weight[node] / 2 - 1e-9
    return tree


def random_problem(rng, n, n_bins, k, full):
    codes = np.array([rng.integers(rng.integers(2), size, n) for size in n_bins])
    signal = np.sin(codes.T @ rng.normal(size=(len(n_bins), k)) / 10)
    roots = rng.normal(size=(n, k, k + 1))
    matrices = roots @ roots.transpose(0, 2, 1) / k
    diagonal = np.diagonal(matrices, axis1=1, axis2=2)
    hess = np.hstack([diagonal, matrices[:, *np.triu_indices(k, 1)]]) if full else diagonal
    return codes, signal + rng.normal(size=(n, k)), hess


@pytest.mark.parametrize(
    ("k", "full", "min_samples_leaf", "sparse", "most_bins"),
    [
        (1, False, 1, False, 20),
        (1, False, 1, False, 300),
        (1, False, 1, True, 20),
        (1, False, 4, False, 20),
        (3, False, 1, False, 9),
        (3, True, 1, True, 9),
        (3, True, 4, False, 9),
    ],
)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32 - 1),
    n=st.integers(1, 120),
    reg_lambda=st.sampled_from([0.1, 3.0]),
    reg_alpha=st.sampled_from([0.0, 0.7]),
    gamma=st.sampled_from([0.0, 1.5]),
    min_child_weight=st.sampled_from([0.0, 6.0]),
    is_sampled=st.booleans(),
)
def test_each_split_is_the_best(make_learner, k, full, min_samples_leaf, sparse, most_bins, seed, n, is_sampled, **kw):
    rng = np.random.default_rng(seed)
    n_bins = [most_bins, 2, 3, 9]
    codes, grad, hess = random_problem(rng, n, n_bins, k, full)
    bins, weight = make_bins(codes, n_bins, sparse=sparse), rng.random(n) if seed % 2 else None
    spec = TreeSpec(n_outputs=k, full_hessian=full, max_depth=3, min_samples_leaf=min_samples_leaf)
    d = make_derivatives(grad, hess, in_sample=rng.random(n) < 0.7 if is_sampled else None, seed=seed, **kw)
    check_tree(make_learner(bins, spec, weight), codes, bins, spec, d, weight)


@pytest.mark.parametrize("n_bins", [[3] * 12 + [5, 12], [4, 3, 3, 300], [6] * 37])
def test_many_rows_of_few_valued_features(make_learner, n_bins):
    rng = np.random.default_rng(0)
    codes, grad, hess = random_problem(rng, 8300, n_bins, 1, False)
    codes = np.minimum(codes, 12)
    bins, spec = make_bins(codes, n_bins), TreeSpec(max_depth=2)
    check_tree(make_learner(bins, spec), codes, bins, spec, make_derivatives(grad, hess))


@pytest.mark.parametrize(("k", "sparse"), [(1, False), (1, True), (3, False)])
@pytest.mark.parametrize("seed", range(4))
def test_few_levels_are_split_exactly(make_learner, seed, k, sparse):
    rng = np.random.default_rng(seed)
    codes, weight = rng.integers(seed % 2, 7, (1, 200)), rng.random(200)
    grad = rng.normal(size=(7, k))[codes[0]] + rng.normal(size=(200, k))
    bins, spec = make_bins(codes, 10, categorical=[0], sparse=sparse), TreeSpec(n_outputs=k, max_depth=3)
    d = make_derivatives(grad, rng.random((200, k)) + 0.5, reg_lambda=5.0, min_child_weight=30.0)
    tree = check_tree(make_learner(bins, spec, weight), codes, bins, spec, d, weight)
    splits = np.flatnonzero(tree.feature == 0)
    assert len(splits)
    assert (tree.weight[tree.right[splits]] >= tree.weight[tree.left[splits]]).all()
    assert (tree.categories[splits] < 2**6).all()  # the levels that no row has are in no set


def test_many_outputs(make_learner):
    codes, grad, hess = random_problem(np.random.default_rng(0), 150, [17, 30], 21, False)
    bins, spec = make_bins(codes, [17, 30]), TreeSpec(n_outputs=21, max_depth=3)
    check_tree(make_learner(bins, spec), codes, bins, spec, make_derivatives(grad, hess))
