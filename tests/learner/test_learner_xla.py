"""The vectorised learner grows the compiled learner's trees, without waiting for the device or wasting its memory."""

import jax
import numpy as np
import pytest
from hosted_learner import HostedXlaLearner
from pretended_processes import grow_in_parts
from reference_learner import make_bins, make_derivatives

from jaxboost.learner.cpu.learner import CpuLearner
from jaxboost.learner.interface import TreeSpec
from jaxboost.learner.xla import growth, sums
from jaxboost.learner.xla.histogram import Rows
from jaxboost.learner.xla.learner import XlaLearner
from jaxboost.learner.xla.placement import Placement
from jaxboost.learner.xla.plan import lay_out

N_BINS, CATEGORICAL, SPEC = [60, 3, 200, 7, 60], [2, 3], TreeSpec(n_outputs=2, max_depth=4, min_samples_leaf=20)


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    codes = np.array([(rng.random(4000) ** 2 * (size - 1)).astype(int) for size in N_BINS])
    signal = np.sin(codes[0] / 10) + 0.5 * np.cos(codes[2]) + np.cos(codes[3]) * (codes[1] > 0)
    # Whole numbers are not rounded, so a row's integers do not depend on its position or on the learner.
    grad = np.round(8 * (np.outer(signal, [1.0, -0.5]) + rng.normal(size=(4000, 2))))
    d = make_derivatives(grad, rng.integers(1, 5, grad.shape), in_sample=rng.random(4000) < 0.8)
    return make_bins(codes, N_BINS, CATEGORICAL), rng.integers(1, 9, 4000) / 4, d


def nested(tree, node=0):
    """A tree without its node numbers."""
    own = [tree.feature[node], tree.threshold[node], tree.missing_left[node], tree.count[node], tree.weight[node]]
    own.append(np.flatnonzero(np.unpackbits(tree.categories[node].view(np.uint8))).tolist())
    return own + [nested(tree, child) for child in (tree.left[node], tree.right[node]) if child >= 0]


def test_the_tree_is_the_compiled_learners(problem):
    bins, weight, d = problem
    expected, _ = CpuLearner(bins, weight, SPEC, 1).grow(d)
    assert set(CATEGORICAL) < set(expected.feature)
    assert nested(HostedXlaLearner(bins, SPEC, weight).grow(d)[0]) == nested(expected)


def test_processes_grow_the_tree_of_all_their_rows(problem):
    bins, weight, d = problem
    parts = np.split(np.argsort(d.grad[:, 0]), [0])
    parts += np.split(parts.pop(), [3900])
    grown, n_sums = grow_in_parts(
        lambda rows, cluster: HostedXlaLearner(bins.take(rows), SPEC, weight[rows], cluster), d, parts
    )
    expected, expected_leaf = HostedXlaLearner(bins, SPEC, weight).grow(d)
    for rows, (tree, leaf) in zip(parts, grown):
        jax.tree.map(np.testing.assert_array_equal, tree, expected)
        np.testing.assert_array_equal(leaf, expected_leaf[rows])
    assert n_sums == 2 + SPEC.max_depth


def test_growing_never_waits_for_the_device(problem):
    """A tracer has no value to wait for. A GPU would also report back in each turn of a loop of unknown length."""
    bins, weight, d = problem
    placement = Placement((jax.local_devices()[0],))
    learner, rows = (
        XlaLearner(bins, weight, SPEC, placement),
        jax.ShapeDtypeStruct((placement.size(4000), 2), "float32"),
    )
    traced = str(jax.make_jaxpr(lambda grad, hess: learner.grow(d._replace(grad=grad, hess=hess)))(rows, rows))
    assert "scatter-add" in traced and "while[" not in traced and "cond[" not in traced


@pytest.mark.parametrize(("n", "d"), [(10_000_000, 28), (1_000_000, 500)])
def test_no_temporary_has_an_integer_per_row_and_feature(n, d):
    placement, like = Placement((jax.local_devices()[0],)), jax.ShapeDtypeStruct
    plan, features = lay_out(make_bins(np.ones((d, 1)), 256).binning, TreeSpec(), placement)
    rows = Rows(like((n, d), "uint8"), like((n, 1), "int64"), like((n,), "int32"))
    above = like((1, plan.width(4), plan.n_cells, 1), "int64")
    program = growth.descend.lower(plan, plan.width(5), features.first_cell, np.int32(31), rows, above).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * n * d


def test_sums_are_precise_in_each_slot_and_in_any_order():
    rng = np.random.default_rng(0)
    slot = rng.integers(-1, 5, 3000).astype(np.int32)
    values = rng.normal(size=(3000, 1)) * np.array([1e-200, 1.0, 1e300, 0.0, np.inf, 1.0])[slot, None]
    by_slot, totals = jax.jit(sums.floats_by_slot, static_argnums=2), jax.jit(sums.float_totals)
    n, order = np.int64(3000), rng.permutation(3000)
    actual = by_slot(values, slot, 5, n)
    np.testing.assert_allclose(actual[:, 0], [*(values[slot == i].sum() for i in range(4)), np.nan], rtol=1e-12)
    np.testing.assert_array_equal(by_slot(values[order], slot[order], 5, n), actual)
    columns = np.c_[np.r_[1e17, -1e17, np.full(2998, 0.25)], np.r_[np.inf, np.ones(2999)]]
    np.testing.assert_array_equal(totals(columns, n), [749.5, np.inf])
