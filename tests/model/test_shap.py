import itertools
import math

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from random_models import next_node, random_forest, random_model, random_rows

from jaxboost.model.forest import Forest


def expectation(forest, root, node, row, known):
    """The tree's value when only the ``known`` features are followed, and training rows decide the other splits."""
    if forest.left[node] < 0:
        return forest.value[node]
    if forest.feature[node] in known:
        return expectation(forest, root, next_node(forest, root, node, row), row, known)
    children = root + forest.left[node], root + forest.right[node]
    return (
        sum(forest.count[child] * expectation(forest, root, child, row, known) for child in children)
        / forest.count[node]
    )


def brute_force(model, row):
    d, forest = len(row), model.forest
    subsets = [frozenset(subset) for size in range(d + 1) for subset in itertools.combinations(range(d), size)]
    worth = {s: model.base + sum(expectation(forest, root, root, row, s) for root in forest.roots) for s in subsets}
    shares = [
        sum((worth[s | {j}] - worth[s]) / (d * math.comb(d - 1, len(s))) for s in subsets if j not in s)
        for j in range(d)
    ]
    return np.array([*shares, worth[frozenset()]])


@given(
    st.integers(0, 10_000), st.lists(st.sampled_from([None, None, 3, 40]), min_size=1, max_size=5), st.integers(1, 3)
)
def test_shap_values_are_shapley_values(seed, levels, n_outputs):
    model = random_model(seed, levels, n_outputs, forest=random_forest(seed, levels, n_outputs, 3, max_splits=20))
    X = random_rows(seed, model.forest, levels, 3)
    np.testing.assert_allclose(model.shap_values(X), [brute_force(model, row) for row in X], atol=1e-12, strict=True)


def test_rows_sum_to_the_raw_score_in_large_trees():
    levels = [None] * 60
    model = random_model(0, levels, forest=random_forest(0, levels, n_trees=2, max_splits=3000))
    X, offset = random_rows(0, model.forest, levels, 300), np.arange(300.0)
    values = model.shap_values(X, offset=offset)
    assert values.shape == (300, 61)
    np.testing.assert_allclose(values.sum(axis=1), model.predict(X, offset=offset), atol=1e-10)


def test_sparse_rows_and_threads_change_nothing():
    levels = [None] * 4
    model = random_model(1, levels, n_jobs=1)
    X = random_rows(1, model.forest, levels, 2000)
    expected = model.shap_values(X)
    model.n_jobs = 3
    np.testing.assert_array_equal(model.shap_values(X), expected)
    np.testing.assert_array_equal(model.shap_values(scipy.sparse.csr_array(X)), expected)


@pytest.mark.parametrize("forest", [Forest.empty(1), random_forest(0, max_splits=0)], ids=["no tree", "no split"])
def test_a_constant_model_credits_no_feature(forest):
    model, X = random_model(0, forest=forest), np.ones((2, 5))
    np.testing.assert_allclose(model.shap_values(X), np.c_[np.zeros((2, 5)), model.predict(X)])
