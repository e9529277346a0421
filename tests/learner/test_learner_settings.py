"""What each setting promises, and the derivatives that strain integer histograms."""

import itertools

import numpy as np
import pytest
from reference_learner import best_gain, leaves, make_bins, make_derivatives, newton_system, rows_of_nodes
from test_learner_reference import random_problem

from jaxboost.learner.interface import TreeSpec


@pytest.fixture(scope="module")
def table():
    codes, grad, hess = random_problem(np.random.default_rng(1), 600, [12] * 8, 1, False)
    return codes, make_bins(codes, 12), make_derivatives(grad, hess)


def paths(tree, node=0, above=frozenset()):
    """The set of features above each leaf."""
    if tree.left[node] < 0:
        return [above]
    above = above | {int(tree.feature[node])}
    return paths(tree, tree.left[node], above) + paths(tree, tree.right[node], above)


def features_of(tree):
    return set().union(*paths(tree))


@pytest.mark.parametrize(("max_leaves", "max_depth"), [(1, 5), (2, 1000), (9, 1000), (7, 3)])
def test_best_first_takes_the_largest_gain_next(make_learner, table, max_leaves, max_depth):
    codes, bins, d = table
    whole, _ = make_learner(bins, TreeSpec(max_depth=min(max_depth, 8))).grow(d)
    waiting, gains = [0], []
    for _ in range(max_leaves - 1):
        waiting.remove(node := max(waiting, key=lambda node: whole.gain[node]))
        waiting += [whole.left[node], whole.right[node]]
        gains.append(whole.gain[node])
    tree, leaf = make_learner(bins, TreeSpec(max_depth=max_depth, max_leaves=max_leaves)).grow(d)
    np.testing.assert_allclose(np.sort(tree.gain[tree.left >= 0]), np.sort(gains))
    np.testing.assert_array_equal(leaf, leaves(tree, codes, bins.binning))


@pytest.mark.parametrize("max_leaves", [None, 10**9])
def test_unlimited_depth_isolates_every_row(make_learner, max_leaves):
    rng = np.random.default_rng(0)
    codes = 1 + np.array(np.divmod(rng.permutation(3000), 100))
    learner = make_learner(make_bins(codes, 102), TreeSpec(max_depth=1000, max_leaves=max_leaves))
    tree, leaf = learner.grow(make_derivatives(rng.permutation(3000) - 1500.0, reg_lambda=0.0))
    assert len(np.unique(leaf)) == 3000
    assert (tree.count[leaf] == 1).all()


def test_only_allowed_features_are_used(make_learner, table):
    _, bins, d = table
    for allowed in ([], [2], [0, 5, 7]):
        tree, _ = make_learner(bins, TreeSpec(features=np.isin(np.arange(8), allowed))).grow(d)
        assert features_of(tree) == set(allowed)
        assert tree.count[0] == 600


def test_each_path_stays_within_one_interaction_set(make_learner, table):
    codes, bins, d = table
    sets = [{0, 1}, {1, 2, 3}, {4, 5}]
    spec = TreeSpec(max_depth=4, interactions=np.array([np.isin(np.arange(8), list(members)) for members in sets]))
    tree, _ = make_learner(bins, spec).grow(d)
    assert all(any(path <= members for members in sets) for path in paths(tree))
    child, allowed = tree.left[0], set().union(*(members for members in sets if tree.feature[0] in members))
    rows = rows_of_nodes(tree, codes, bins.binning)[child]
    assert tree.gain[child] == pytest.approx(best_gain(d, spec, codes, bins.binning, rows, allowed), rel=1e-4)


def test_columns_are_sampled_by_tree_from_the_seed(make_learner, table):
    _, bins, d = table
    learner = make_learner(bins, TreeSpec(colsample_bytree=0.4))
    used = [features_of(learner.grow(d._replace(seed=seed))[0]) for seed in [*range(40), 0]]
    assert {len(features) for features in used} == {3}
    assert set().union(*used) == set(range(8))
    assert used[0] == used[-1]


@pytest.mark.parametrize("spec", [TreeSpec(colsample_bynode=0.125), TreeSpec(split_noise=1e4)])
def test_nodes_draw_their_features_anew(make_learner, table, spec):
    codes, bins, d = table
    learner = make_learner(bins, spec)
    trees = [learner.grow(d._replace(seed=seed))[0] for seed in range(80)]
    assert np.bincount([tree.feature[0] for tree in trees], minlength=8).min() >= 2
    assert len(features_of(trees[0])) > 4
    best = best_gain(d, spec, codes, bins.binning, np.arange(600), [trees[0].feature[0]])
    assert trees[0].gain[0] == pytest.approx(best, rel=1e-4)  # noise picks the feature, and is no part of the gain


def test_random_thresholds_cover_the_range_of_the_node(make_learner):
    codes = np.arange(20, 30).repeat(10)[None]
    learner = make_learner(make_bins(codes, 100), TreeSpec(max_depth=1, random_thresholds=1))
    roots = {learner.grow(make_derivatives(codes[0] - 24.5, seed=seed))[0].threshold[0] for seed in range(100)}
    assert roots == set(range(20, 29))


@pytest.mark.parametrize(("k", "full"), [(1, False), (2, False), (2, True)])
def test_bounded_leaves_are_monotone(make_learner, k, full):
    codes, grad, hess = random_problem(np.random.default_rng(2), 900, [7, 7, 7], k, full)
    bins, d = make_bins(codes, 7), make_derivatives(grad + 0.1 * (codes[1] - codes[0])[:, None], hess)
    spec = TreeSpec(n_outputs=k, full_hessian=full, monotone=np.array([1, -1, 0], np.int8))
    learner = make_learner(bins, spec)
    tree, _ = learner.grow(d)
    assert features_of(tree) == {0, 1, 2}
    value = np.zeros((len(tree.left), k))
    for node, rows in rows_of_nodes(tree, codes, bins.binning).items():
        g, h = newton_system(d, rows)
        value[node] = np.clip(-np.linalg.solve(h, g), *tree.bounds[node])
    grid = np.array(list(itertools.product(range(1, 7), repeat=3))).T
    surface = value[learner.route(tree, make_bins(grid, 7))].reshape(6, 6, 6, k)
    assert (np.diff(surface, axis=0) >= 0).all() and (np.diff(surface, axis=1) <= 0).all()


@pytest.mark.parametrize(("center", "expected"), [(True, 14), (False, 10)])
def test_threshold_between_distant_values(make_learner, center, expected):
    learner = make_learner(make_bins([[10, 10, 20, 20]], 30), TreeSpec(center_thresholds=center))
    assert learner.grow(make_derivatives([1, 1, -1, -1]))[0].threshold[0] == expected


def test_missing_values_alone_are_parted_at_the_last_bin(make_learner):
    tree, _ = make_learner(make_bins([[0, 0, 3, 4]], 9), TreeSpec()).grow(make_derivatives([1, 1, -1, -1]))
    assert (tree.threshold[0], tree.missing_left[0]) == (8, False)


def test_equal_gradients_are_not_split(make_learner, table):
    tree, _ = make_learner(table[1], TreeSpec()).grow(make_derivatives(np.full(600, 0.3), reg_lambda=0.0))
    assert tree.left[0] == -1


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_the_loss_does_not_matter(make_learner, table, scale):
    _, bins, d = table
    learner = make_learner(bins, TreeSpec())
    expected = np.array(learner.grow(d)[1])
    np.testing.assert_array_equal(learner.grow(make_derivatives(d.grad * scale, d.hess * scale, scale))[1], expected)


@pytest.mark.parametrize("flat", [False, True])
def test_small_signal_beside_huge_outliers(make_learner, flat):
    """The other rows' gradients, and if ``flat`` their Hessians, are far below one integer unit."""
    rng = np.random.default_rng(0)
    codes = np.array([1 + (rng.random(60_000) < 0.2), *rng.integers(1, 9, (3, 60_000))])
    is_outlier = codes[0] == 2
    grad = np.where(is_outlier, 1e6, np.where(codes[2] > 5, 1.0, -1.0))
    d = make_derivatives(grad, np.where(is_outlier | (not flat), 1.0, 1e-12), reg_lambda=0.0)
    tree, _ = make_learner(make_bins(codes, 9), TreeSpec(max_depth=2)).grow(d)
    assert (tree.feature[0], tree.feature[tree.left[0]], tree.threshold[tree.left[0]]) == (0, 2, 5)


@pytest.mark.parametrize("k", [1, 3])
def test_many_levels_are_grouped_by_their_effect(make_learner, k):
    rng = np.random.default_rng(0)
    codes, is_high = rng.integers(1, 401, (1, 20_000)), rng.random(402) < 0.3
    grad = rng.normal(size=(20_000, k)) + np.outer(is_high[codes[0]], [3.0, -2.0, 0.0][:k])
    bins = make_bins(codes, 402, categorical=[0])
    learner = make_learner(bins, TreeSpec(n_outputs=k, max_depth=1))
    tree, leaf = learner.grow(make_derivatives(grad))
    np.testing.assert_array_equal(leaf == tree.left[0], is_high[codes[0]])
    unseen = make_bins([[0, 401]], 402, categorical=[0])
    np.testing.assert_array_equal(learner.route(tree, unseen), tree.right[[0, 0]])
