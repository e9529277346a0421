"""The compiled learner gives the same trees however its work is divided."""

from dataclasses import replace

import numpy as np
import pytest
from pretended_processes import grow_in_parts
from reference_learner import leaves, make_bins, make_derivatives

from jaxboost.learner.cpu import learner as cpu
from jaxboost.learner.cpu.learner import CpuLearner
from jaxboost.learner.interface import TreeSpec

N_BINS = [200] * 17 + [3, 3, 4, 40]
SPECS = [TreeSpec(), TreeSpec(max_leaves=30, max_depth=99, min_samples_leaf=5, colsample_bynode=0.5, split_noise=1.0)]


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    codes = np.array([rng.integers(0, size - 1, 40_001) for size in N_BINS])
    signal = np.sin(codes[0] / 30) + np.cos(codes[20]) * (codes[18] > 0)
    # Large whole numbers are not rounded, so a row's integers do not depend on its position.
    grad = np.round(8 * (signal + rng.normal(size=len(signal))))
    d = make_derivatives(grad, rng.integers(1, 5, len(grad)), in_sample=rng.random(len(grad)) < 0.8, seed=7)
    return codes, rng.integers(1, 9, len(grad)) / 4, d


def assert_same_tree(actual, expected):
    for name, field in expected._asdict().items():
        np.testing.assert_array_equal(getattr(actual, name), field, err_msg=name)


@pytest.mark.parametrize("spec", SPECS)
def test_threads_and_sparsity_change_no_bit(problem, spec):
    codes, weight, d = problem
    bins, d = make_bins(codes, N_BINS, [20]), d._replace(grad=d.grad * np.float32(1e-4), gamma=0.0)
    expected, leaf = CpuLearner(bins, weight / 3, spec, 1).grow(d)
    np.testing.assert_array_equal(leaf, leaves(expected, codes, bins.binning))
    for n_threads, sparse in [(2, False), (7, False), (3, True)]:
        learner = CpuLearner(make_bins(codes, N_BINS, [20], sparse), weight / 3, spec, n_threads)
        for _ in range(6):  # enough for the learner to try one thread too
            tree, actual = learner.grow(d)
            assert_same_tree(tree, expected)
            np.testing.assert_array_equal(actual, leaf)
        np.testing.assert_array_equal(learner.route(tree, bins), leaf)


@pytest.mark.parametrize("spec", SPECS)
def test_one_lane_can_stand_for_proportional_hessians(problem, spec):
    codes, _, d = problem
    grad = np.column_stack([d.grad, np.round(codes[20] % 7 + codes[1] / 20 - 8), 4 * np.roll(d.grad, 1)])
    bins, d = make_bins(codes, N_BINS, [20]), make_derivatives(grad, d.hess * [1, 0.25, 8], [1, 0.25, 8])
    (tree, leaf), (expected, expected_leaf) = (
        CpuLearner(bins, None, replace(spec, n_outputs=3, proportional_hessian=shared), 2).grow(d) for shared in (1, 0)
    )
    assert 20 in tree.feature
    np.testing.assert_array_equal(leaf, expected_leaf)
    np.testing.assert_allclose(tree.gain, expected.gain, rtol=1e-5)


@pytest.mark.parametrize("max_leaves", [None, 100])
@pytest.mark.parametrize("slots", [2, 5])
def test_a_small_pool_of_histograms_changes_no_split(problem, monkeypatch, slots, max_leaves):
    codes, _, d = problem
    bins, spec = make_bins(codes, N_BINS, [20]), TreeSpec(max_depth=8, max_leaves=max_leaves)
    expected, expected_leaf = CpuLearner(bins, None, spec, 1).grow(d)
    monkeypatch.setattr(cpu, "MAX_SLOTS", slots)
    tree, leaf = CpuLearner(bins, None, spec, 2).grow(d)
    np.testing.assert_array_equal(np.sort(tree.gain), np.sort(expected.gain))
    np.testing.assert_array_equal(tree.count[leaf], expected.count[expected_leaf])


@pytest.mark.parametrize("spec", SPECS)
def test_processes_grow_the_tree_of_all_their_rows(problem, spec):
    codes, weight, d = problem
    bins, parts = make_bins(codes, N_BINS, [20]), np.split(np.argsort(d.grad[:, 0]), [0, 900])
    grown, n_sums = grow_in_parts(
        lambda rows, cluster: CpuLearner(bins.take(rows), weight[rows], spec, 1 + len(rows) % 2, cluster), d, parts
    )
    expected, expected_leaf = CpuLearner(bins, weight, spec, 1).grow(d)
    for rows, (tree, leaf) in zip(parts, grown):
        assert_same_tree(tree, expected)
        np.testing.assert_array_equal(leaf, expected_leaf[rows])
    assert n_sums <= 2 + (spec.max_leaves or spec.max_depth)


@pytest.mark.parametrize("n_threads", [1, 2])
def test_a_table_summed_by_stretches_gives_the_tree_of_its_small_parts(n_threads):
    rng, n, spec = np.random.default_rng(0), 600_000, TreeSpec(max_depth=4)
    codes = rng.integers(0, 70, (4, n))
    grad = np.round(8 * (np.sin(codes[0] / 9) * (codes[1] - 30) / 20 + rng.normal(size=n)))
    bins, d = make_bins(codes, [71] * 4), make_derivatives(grad, rng.integers(1, 5, n), in_sample=np.ones(n, bool))
    learner, parts = CpuLearner(bins, None, spec, n_threads), np.array_split(np.arange(n), 3)
    tree, leaf = learner.grow(d)
    assert learner.state.n_pieces[3:7].max() > 1
    grown, _ = grow_in_parts(lambda rows, cluster: CpuLearner(bins.take(rows), None, spec, 1, cluster), d, parts)
    assert_same_tree(tree, grown[0][0])
    np.testing.assert_array_equal(leaf, leaves(tree, codes, bins.binning))


def test_the_most_bins_and_many_outputs():
    rng = np.random.default_rng(0)
    codes, n_bins = rng.integers(0, [[65_536], [65_535], [3]], (3, 500)), [65_536, 65_536, 3]
    bins = make_bins(codes, n_bins, [1])
    for k, table, rows in [(1, bins, codes), (110, make_bins(codes // 512, 128), codes // 512)]:
        grad = np.outer(np.where(codes[0] >= 51_200, 3.0, -1.0), np.ones(k))
        tree, leaf = CpuLearner(table, None, TreeSpec(n_outputs=k), 2).grow(make_derivatives(grad))
        np.testing.assert_array_equal(leaf, leaves(tree, rows, table.binning))
        np.testing.assert_array_equal(leaf == tree.right[0], codes[0] >= 51_200)


@pytest.mark.parametrize("n_levels", [3, 32])
def test_rows_of_unknown_levels_stay_right_though_lighter(n_levels):
    codes = np.repeat(np.arange(1, n_levels + 2), 50)[None]
    is_unknown = codes[0] == n_levels + 1
    learner = CpuLearner(make_bins(codes, n_levels + 2, [0]), None, TreeSpec(max_depth=1), 1)
    tree, leaf = learner.grow(make_derivatives(np.where(is_unknown, 5.0, -1.0)))
    np.testing.assert_array_equal(leaf == tree.right[0], is_unknown)


def test_no_rows_in_the_sample_or_to_route(problem):
    codes, _, d = problem
    learner = CpuLearner(bins := make_bins(codes, N_BINS, [20]), None, TreeSpec(), 2)
    assert learner.route(learner.grow(d)[0], bins.take(np.arange(0))).shape == (0,)
    tree, leaf = learner.grow(d._replace(in_sample=np.zeros(bins.n_rows, bool)))
    assert tree.count.tolist() == [0] and not leaf.any()


def test_derivatives_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"shapes \(3, 1\)"):
        CpuLearner(make_bins([[1, 2, 3]], 4), None, TreeSpec(), 1).grow(make_derivatives([1.0, 2.0]))


@pytest.mark.parametrize("monotone", [None, (1, -1, 0, 0)])
def test_boosting_matches_xgboost(monotone):
    xgboost = pytest.importorskip("xgboost")
    rng = np.random.default_rng(0)
    codes = rng.integers(1 if monotone else 0, 16, (4, 3000))
    y = rng.random(3000) < 1 / (1 + np.exp(codes[1] / 8 - codes[0] / 8 + np.sin(codes[2])))
    settings = dict(objective="binary:logistic", base_score=0.5, max_depth=4, eta=0.3, nthread=1, gamma=0.5)
    settings |= {"monotone_constraints": monotone} if monotone else {"alpha": 0.4}
    table = xgboost.DMatrix(np.where(codes == 0, np.nan, codes).T, y)
    expected = xgboost.train(settings, table, 20).predict(table, output_margin=True)

    spec = TreeSpec(max_depth=4, monotone=monotone and np.array(monotone, np.int8))
    learner, raw = CpuLearner(make_bins(codes, 16), None, spec, 1), np.zeros(3000)
    for _ in range(20):
        p, alpha = 1 / (1 + np.exp(-raw)), settings.get("alpha", 0.0)
        tree, leaf = learner.grow(make_derivatives(p - y, p * (1 - p), 1.0, alpha, gamma=0.5, min_child_weight=1.0))
        g, h = (np.bincount(leaf, values, len(tree.left)) for values in (p - y, p * (1 - p)))
        value = (g.clip(-alpha, alpha) - g) / (h + 1)
        raw += 0.3 * (value.clip(*tree.bounds[:, :, 0].T) if monotone else value)[leaf]
    np.testing.assert_allclose(raw, expected, atol=1e-3)
