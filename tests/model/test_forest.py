import numpy as np
import pytest
from random_models import first, random_forest, random_rows, schema_of, slow_scores

from jaxboost.model.forest import DTYPES, Forest
from jaxboost.model.invariants import check_forest

IS_CATEGORICAL = schema_of((None, None, 5, None, 70)).is_categorical


def assert_same(one, other):
    for name in DTYPES:
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), strict=True)


def test_first_undoes_concatenate():
    one, other = random_forest(0, n_outputs=2), random_forest(1, n_outputs=2)
    both = Forest.concatenate([one, Forest.empty(2), other])
    check_forest(both, IS_CATEGORICAL)
    assert both.n_rounds == 12
    assert_same(first(both, 6), one)
    assert_same(first(both, 0), Forest.empty(2))


@pytest.mark.parametrize("n_rounds", [1, 3, 5])
def test_average_merges_round_by_round(n_rounds):
    forests = [random_forest(seed, n_trees=n_trees) for seed, n_trees in enumerate([2, 5, 0])]
    mean, X = Forest.average(forests), random_rows(0, forests[1], n_rows=20)
    check_forest(mean, IS_CATEGORICAL)
    assert np.diff(mean.round_offsets).tolist() == [2, 2, 1, 1, 1]
    expected = np.mean([slow_scores(first(forest, n_rounds), X) for forest in forests], axis=0)
    np.testing.assert_allclose(slow_scores(first(mean, n_rounds), X), expected, atol=1e-14)
