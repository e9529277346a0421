"""Edges and codes, against plain NumPy."""

import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from jaxboost.data import edges as edges_module
from jaxboost.data.bins import SparseCodes
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import MAX_LEVELS

LARGEST = np.finfo(float).max


def binned(X, weight=None, **settings):
    return Dataset(X, np.zeros(X.shape[0]), weight=weight).binned(**settings)


def edges_of(binning, j):
    return binning.upper[binning.offsets[j] + 1 : binning.offsets[j + 1]]


def dense_codes(bins):
    if not isinstance(bins.codes, SparseCodes):
        return bins.codes
    codes = np.repeat(bins.binning.zero_bin[:, None], bins.n_rows, axis=1)
    feature = np.searchsorted(bins.binning.offsets, bins.codes.cells, side="right") - 1
    row = np.repeat(np.arange(bins.n_rows), np.diff(bins.codes.indptr))
    codes[feature, row] = bins.codes.cells - bins.binning.offsets[feature]
    assert (codes[feature, row] != bins.binning.zero_bin[feature]).all()
    return codes


def assert_codes_follow_edges(bins, matrix):
    codes = dense_codes(bins)
    for j, column in enumerate(np.asarray(matrix, float).T):
        edges = edges_of(bins.binning, j)
        assert edges[-1] == np.inf and (edges[:-1] < edges[1:]).all()
        np.testing.assert_array_equal(codes[j], np.where(np.isnan(column), 0, 1 + np.searchsorted(edges, column)))
        assert bins.binning.zero_bin[j] == 1 + np.searchsorted(edges, 0)


def assert_same_binning(a, b):
    np.testing.assert_array_equal(a.offsets, b.offsets)
    np.testing.assert_array_equal(a.upper, b.upper)


def awkward(n, seed=0):
    """Continuous, tied, mostly zero, partly missing, constant and missing columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 8))
    X[:, 1] = (X[:, 1] * 5).round()
    X[:, 2] *= rng.random(n) < 0.004
    X[:, 3] = np.exp(X[:, 3]) * (rng.random(n) < 0.3)
    X[rng.random(n) < 0.2, 4] = np.nan
    X[:, 5], X[:, 6], X[:, 7] = 3, np.nan, 0
    return X


@given(st.lists(st.floats(), min_size=1, max_size=40))
def test_few_values_each_get_a_bin(values):
    values = np.array([*values, np.inf, -np.inf, LARGEST, -LARGEST, 0.0, -0.0, 5e-324])
    with np.errstate(over="ignore"):
        X = np.concatenate([values, np.nextafter(values, np.inf)])[:, None]
    _, bins = binned(X)
    known = ~np.isnan(X[:, 0])
    np.testing.assert_array_equal(bins.codes[0, known], np.unique(X[known, 0], return_inverse=True)[1] + 1)
    assert_codes_follow_edges(bins, X)


def test_edges_are_midway_and_infinities_are_alone():
    _, bins = binned(np.array([[-np.inf], [1.0], [2.0], [10.0], [np.inf]]))
    edges = edges_of(bins.binning, 0)
    assert edges[1:3].tolist() == [1.5, 6.0]
    assert -np.inf < edges[0] < -1e300 and 1e300 < edges[3] < np.inf


@given(st.lists(st.sampled_from([1, 1, 2, 5, 300]), min_size=1, max_size=60), st.integers(2, 30), st.integers(0, 60))
def test_any_ties_stay_within_max_bin_and_agree_with_the_sparse_twin(counts, max_bin, shift):
    X = np.repeat(np.arange(len(counts)) - float(shift), counts)[:, None]
    (_, bins), (_, twin) = binned(X, max_bin=max_bin), binned(scipy.sparse.csr_array(X), max_bin=max_bin)
    n_values = bins.binning.n_bins[0] - 1
    assert n_values == len(counts) if len(counts) <= max_bin else 2 <= n_values <= max_bin
    assert np.bincount(bins.codes[0])[1:].all()
    assert_codes_follow_edges(bins, X)
    assert_same_binning(bins.binning, twin.binning)
    np.testing.assert_array_equal(dense_codes(twin), bins.codes)


@pytest.mark.parametrize("n", [1, 700, 60_000])
def test_every_form_of_a_table_gets_the_same_bins(n):
    X = awkward(n).astype(np.float32).astype(float)
    _, bins = binned(X)
    assert bins.codes.dtype == np.uint8 and bins.codes.flags.c_contiguous
    assert_codes_follow_edges(bins, X)
    frame = pd.DataFrame(X)
    forms = X, np.asfortranarray(X), X.astype(np.float32), scipy.sparse.coo_array(X), frame
    for form in (*forms, frame.astype(pd.SparseDtype(float, 0))):
        _, other = binned(form, n_threads=3)
        assert_same_binning(bins.binning, other.binning)
        np.testing.assert_array_equal(dense_codes(other), bins.codes)


def test_quantiles_are_even_on_sorted_and_periodic_rows():
    n = 2**17
    X = np.stack([np.arange(n) ** 2.0, np.arange(n) % 1024], axis=1)
    _, bins = binned(X, max_bin=64)
    for codes in bins.codes:
        np.testing.assert_allclose(np.bincount(codes)[1:], n / 64, rtol=0.2)


def test_a_heavy_value_takes_one_bin_and_leaves_the_rest_even():
    X = np.concatenate([np.full(20_000, 0.25), np.random.default_rng(0).normal(size=6300)])[:, None]
    _, bins = binned(X, max_bin=64)
    counts = np.sort(np.bincount(bins.codes[0])[1:])
    assert len(counts) == 64 and counts[-1] == 20_000
    np.testing.assert_allclose(counts[:-1], 100, rtol=0.05)


@pytest.mark.parametrize("n_extreme, dominant", [(50, 0.0), (2000, 0.0), (2000, 7.0)])
def test_rare_extremes_beside_a_dominant_value_are_set_apart(n_extreme, dominant):
    rng = np.random.default_rng(0)
    X = np.full((1_000_000, 1), dominant)
    rare = rng.choice(len(X), n_extreme, replace=False)
    X[rare, 0] = dominant + rng.choice([-1, 1], n_extreme) * rng.lognormal(5, 3, n_extreme)
    codes = binned(X)[1].codes[0]
    assert np.bincount(codes).max() == len(X) - n_extreme
    assert len(np.unique(codes[rare])) == min(n_extreme, 254)


def test_a_value_that_the_sample_misses_still_gets_its_bin():
    X = (np.arange(300_000) % 250).astype(float)[:, None]
    X[[5, 77, 1234, 99_999, 299_999], 0] = [0.5, 1.5, 2.5, -1, 1e9]
    assert len(np.unique(binned(X)[1].codes)) == 255


@pytest.mark.parametrize("max_bin", [256, 5000, 65_535])
def test_more_than_255_bins(max_bin):
    X = np.random.default_rng(0).normal(size=(70_000, 1))
    _, bins = binned(X, max_bin=max_bin)
    assert bins.codes.dtype == np.uint16 and bins.codes.max() == max_bin
    assert_codes_follow_edges(bins, X)


@pytest.mark.parametrize("max_bin", [1, 65_536, 2.5, True, None])
def test_bad_max_bin(max_bin):
    with pytest.raises(ValueError, match="max_bin"):
        binned(np.zeros((2, 1)), max_bin=max_bin)


def test_large_ids_and_close_instants_are_told_apart():
    instants = np.datetime64("2031-05-05", "us") + np.arange(3)
    _, bins = binned(pd.DataFrame({"id": 2**53 - np.arange(3), "at": instants}))
    assert bins.codes.tolist() == [[3, 2, 1], [1, 2, 3]]
    assert binned(2**53 - np.arange(3)[:, None])[1].codes.tolist() == [[3, 2, 1]]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("n", [500, 80_000])
def test_weight_zero_gives_the_edges_of_dropping_the_row(form, n):
    X = awkward(n)
    keep = np.random.default_rng(1).random(n) < 0.8
    X[~keep, 1] = 1000
    schema, bins = binned(form(X), weight=keep, categorical_features=[1])
    dropped_schema, dropped = binned(form(X[keep]), categorical_features=[1])
    assert schema == dropped_schema and 1000 not in schema.levels(1) and bins.n_rows == n
    assert_same_binning(bins.binning, dropped.binning)
    np.testing.assert_array_equal(dense_codes(bins)[:, keep], dense_codes(dropped))


def test_group_weight_zero_has_no_say():
    data = Dataset([[1], [2], [3]], [0, 0, 0], group=["a", "b", "a"], group_weight={"a": 1, "b": 0})
    assert edges_of(data.binned()[1].binning, 0).tolist() == [2, np.inf]


def test_categories_have_a_bin_each_and_one_for_unknown_levels():
    schema, bins = binned(pd.DataFrame({"c": ["b", None, "a", "c"]}), max_bin=2)
    assert bins.codes.tolist() == [[2, 0, 1, 3]] and bins.binning.n_bins.tolist() == [5]
    valid = Dataset(pd.DataFrame({"other": 0, "c": ["new", "c", None]}), np.zeros(3))
    assert valid.binned_like(schema, bins.binning).codes.tolist() == [[4, 3, 0]]
    assert valid.binned(schema=schema)[1].codes.tolist() == [[4, 3, 0]]


def test_too_many_levels_keep_the_most_frequent():
    ids = np.concatenate([np.arange(MAX_LEVELS + 10), [MAX_LEVELS + 9]])[:, None]
    schema, bins = binned(ids, categorical_features=0)
    assert len(schema.levels(0)) == MAX_LEVELS and schema.levels(0)[-1] == MAX_LEVELS + 9
    assert (bins.codes == 65_535).sum() == 10


def test_wide_tables_share_a_budget_by_their_nonzeros(monkeypatch):
    monkeypatch.setattr(edges_module, "WIDE", 50)
    monkeypatch.setattr(edges_module, "BIN_BUDGET", 1000)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 100)) * (rng.random((2000, 100)) < 0.02)
    X[:, 0] = rng.normal(size=2000)
    _, bins = binned(scipy.sparse.csr_array(X))
    n_values = bins.binning.n_bins - 1
    assert n_values[0] == 2000 // 16 and 900 <= n_values.sum() <= 1000
    assert_codes_follow_edges(bins, X)
    for twin in X, pd.DataFrame(X):
        assert_same_binning(bins.binning, binned(twin)[1].binning)


def test_sparse_input_is_left_alone_and_may_be_untidy():
    X = scipy.sparse.csr_matrix(([1.0, 0.0, 2.0, np.nan], [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3))
    _, bins = binned(X)
    assert X.indices.tolist() == [2, 0, 2, 1]
    assert_codes_follow_edges(bins, X.toarray())
    assert_codes_follow_edges(binned(scipy.sparse.csr_array((4, 3)))[1], np.zeros((4, 3)))
    with pytest.raises(ValueError, match="indices"):
        binned(scipy.sparse.csr_matrix(([1.0], [9], [0, 1]), shape=(1, 3)))


def in_processes(shards, **settings):
    """Bin each shard on a thread of its own, which stands for a process."""
    barrier, values, results = threading.Barrier(len(shards), timeout=60), [None] * len(shards), [None] * len(shards)

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        try:
            results[rank] = shards[rank].binned(gather=gather, **settings)
        except ValueError as error:
            results[rank] = error

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(len(shards))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def test_processes_agree_on_uneven_sorted_and_empty_shards():
    n = 90_000
    frame = pd.DataFrame(awkward(n)).sort_values(0)
    frame["c"] = np.where(frame[0] < -2, None, np.where(frame[0] > 1, "high", "low"))
    data = Dataset(frame, np.zeros(n))
    results = in_processes([data.take(rows) for rows in np.split(np.arange(n), [0, 500, 70_000])])
    schema, whole = data.binned()
    for shard_schema, bins in results:
        assert shard_schema == schema
        assert_same_binning(bins.binning, results[0][1].binning)
    codes = np.concatenate([bins.codes for _, bins in results], axis=1)
    np.testing.assert_array_equal(codes[[1, 5, 6, 7, 8]], whole.codes[[1, 5, 6, 7, 8]])
    for j in 0, 4:
        counts = np.bincount(codes[j])[1:]
        assert len(counts) == 255 and counts.max() < 1.4 * counts.mean()
    assert_same_binning(in_processes([data])[0][1].binning, whole.binning)


@pytest.mark.parametrize("other, message", [({"b": [1]}, "same columns"), ({"a": ["x"]}, "'a' mixes")])
def test_processes_that_disagree_all_raise(other, message):
    for error in in_processes([Dataset(pd.DataFrame(columns), [0]) for columns in ({"a": [1]}, other)]):
        assert message in str(error)
