"""The walk and the sweep against a slow reference, bit for bit."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from random_models import random_forest, random_rows, slow_leaves, slow_scores

from jaxboost.model.predictor import Predictor
from jaxboost.model.sweep import sweep
from jaxboost.model.sweep_plan import plan_sweep
from jaxboost.model.walk import lay_out, rows_of

SEEDS = st.integers(0, 10_000)
LEVELS = st.lists(st.sampled_from([None, None, None, 1, 6, 31, 32, 900]), min_size=1, max_size=6)


def as_float32(X):
    with np.errstate(over="ignore"):
        return X.astype(np.float32)


FORMS = {"C": np.array, "F": np.asfortranarray, "float32": as_float32, "sparse": scipy.sparse.csr_array}


def walked(forest, X, n_jobs=1):
    scores = np.zeros((X.shape[0], forest.n_outputs))
    Predictor(forest, X.shape[1]).add(X, scores, 0, forest.n_trees, n_jobs)
    return scores


def swept(forest, X):
    scores, tables = np.zeros((len(X), forest.n_outputs)), lay_out(forest, X.shape[1])
    sweep(rows_of(X), 0, len(X), tuple(map(tuple, plan_sweep(forest, tables)[0])), 0, forest.n_trees, scores)
    return scores


@pytest.mark.parametrize("form", FORMS)
@given(SEEDS, LEVELS, st.sampled_from([1, 3]), st.sampled_from([1, 7, 70]), st.sampled_from([0, 1, 11]))
def test_walk_matches_reference(form, seed, levels, n_outputs, n_rows, n_trees):
    forest = random_forest(seed, levels, n_outputs, n_trees)
    X = FORMS[form](random_rows(seed, forest, levels, n_rows))
    dense = X.toarray() if form == "sparse" else X
    np.testing.assert_array_equal(walked(forest, X), slow_scores(forest, dense))
    np.testing.assert_array_equal(
        Predictor(forest, len(levels)).leaves(X, 1), slow_leaves(forest, dense) - forest.roots
    )


@pytest.mark.parametrize("form", ["C", "F", "float32"])
@given(SEEDS, LEVELS, st.sampled_from([1, 3]), st.sampled_from([0, 5, 60, 700]), st.sampled_from([1, 256, 600]))
def test_sweep_matches_walk(form, seed, levels, n_outputs, max_splits, n_rows):
    forest = random_forest(seed, levels, n_outputs, 4, max_splits, n_thresholds=600)
    X = FORMS[form](random_rows(seed, forest, levels, n_rows))
    np.testing.assert_array_equal(swept(forest, X), walked(forest, X))


def test_sweep_with_more_thresholds_on_a_feature_than_a_byte_can_rank():
    forest = random_forest(0, [None], n_trees=20, max_splits=150, n_thresholds=2000)
    X = random_rows(0, forest, [None], 1000)
    assert len(np.unique(forest.threshold)) > 600
    np.testing.assert_array_equal(swept(forest, X), walked(forest, X))


@pytest.mark.parametrize("form", ["C", "sparse"])
def test_threads_and_batch_size_change_no_bit(form):
    forest = random_forest(1, n_trees=40, max_splits=30)
    X = random_rows(1, forest, n_rows=9000)
    in_batches = np.concatenate([walked(forest, batch) for batch in np.split(X, 9)])
    for n_jobs in (1, 3):
        np.testing.assert_array_equal(walked(forest, FORMS[form](X), n_jobs), in_batches)


def test_input_stays_writable_and_may_be_read_only():
    forest = random_forest(2)
    X = random_rows(2, forest)
    expected = walked(forest, X)
    assert X.flags.writeable
    X.setflags(write=False)
    np.testing.assert_array_equal(walked(forest, X), expected)
