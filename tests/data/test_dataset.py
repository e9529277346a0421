"""The per-row arguments."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from jaxboost.data.dataset import Dataset

X = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    "y",
    [
        [1, 0, 1],
        np.array([1, 0, 1], np.uint8),
        np.array([[True], [False], [True]]),
        jnp.array([1, 0, 1]),
        *(pd.Series([1, 0, 1], [9, 3, 1], t) for t in ("Int8", "boolean", "category", object, "uint64[pyarrow]")),
        pd.DataFrame({"y": [1, 0, 1]}),
        pl.Series([True, False, True]),
        pa.array([1, 0, 1]),
        pa.chunked_array([[1], [0, 1]]),
    ],
)
def test_whole_targets_become_int64_by_position(y):
    data = Dataset(pd.DataFrame(X, index=[1, 3, 9]), y)
    assert data.y.dtype == np.int64 and data.y.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "make",
    [np.float32, pd.DataFrame, pl.DataFrame, scipy.sparse.csr_array, pl.Series, lambda y: pd.Series(list(y))],
)
def test_several_targets(make):
    y = Dataset(X, make(X)).y
    assert y.dtype == np.float64 and y.flags.c_contiguous
    assert_array_equal(y, X)


def test_unusual_targets():
    assert Dataset(X, np.zeros((3, 2, 4))).y.shape == (3, 2, 4)
    assert Dataset(X, np.array([2**63, 0, 1], np.uint64)).y[0] == 2.0**63
    assert Dataset(X, [np.inf, 0, 1]).y[0] == np.inf


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_extras(table):
    extras = Dataset(X, [0, 0, 0], extras=table({"b": [True] * 3, "i": [1, 2, 3], "f": [np.inf, None, 1.0]})).extras
    assert [column.dtype for column in extras.values()] == [bool, np.int64, np.float64]
    assert_array_equal(extras["f"], [np.inf, np.nan, 1])


def test_one_number_stands_for_every_row():
    data = Dataset(X, [0, 0, 0], offset=2, extras={"exposure": np.float32(1)})
    assert data.offset.tolist() == [2.0] * 3 and data.extras["exposure"].tolist() == [1.0] * 3


@pytest.mark.parametrize("make", [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array, pd.DataFrame])
@pytest.mark.parametrize("a, b", [("a", "b"), (2**60, 2**60 + 1), (0.5, 2.0)])
def test_group_ids(make, a, b):
    data = Dataset(X, [0, 0, 0], group=make([b, a, b]), group_weight=pd.Series({b: 3, a: 2}))
    assert data.group.tolist() == data.cluster.tolist() == [1, 0, 1]
    assert data.group_ids == [a, b] and data.group_weight.tolist() == [3, 2, 3]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"y": [0, np.nan, np.nan]}, "y must.*row 1.*2 of 3"),
        ({"y": pd.Series([0, 1, None], dtype="Int64")}, "y must.*row 2"),
        ({"y": np.ma.masked_equal([0, 1, 2], 1)}, "y must.*row 1"),
        ({"y": [[0, 0], [0, 0], [0, None]]}, "y must.*row 2"),
        ({"y": ["no", "yes", "no"]}, "row 0 has 'no'.*JaxBoostClassifier"),
        ({"y": pl.Series(["no", "yes", "no"], dtype=pl.Categorical)}, "JaxBoostClassifier"),
        ({"y": np.arange(3).astype("M8[D]")}, "y must hold numbers"),
        ({"y": [0, 1]}, "y has 2 rows, but X has 3"),
        ({"y": None}, "y is missing"),
        ({"y": "target"}, "y must be an array"),
        ({"weight": [1, -1, 1]}, "weight must.*row 1"),
        ({"weight": [1, 1, np.inf]}, "weight must.*row 2"),
        ({"weight": [np.nan, 1, 1]}, "weight must.*row 0"),
        ({"weight": np.ones((3, 2))}, "weight must.*shape"),
        ({"weight": [0, 0, 0]}, "weight is zero"),
        ({"offset": [0, -np.inf, 0]}, "offset must.*row 1"),
        ({"offset": np.zeros((3, 2, 2))}, "offset must.*shape"),
        ({"extras": {"e": [1, 2]}}, r"extras\['e'\] has 2 rows"),
        ({"extras": {"e": [1, "a", 2]}}, r"extras\['e'\].*row 1"),
        ({"extras": np.ones(3)}, "extras must be"),
        ({"group": ["a", None, "a"]}, "group.*row 1"),
        ({"group": [2, 1]}, "group has 2 rows.*one id per row"),
        ({"cluster": [1, 1, np.nan]}, "cluster.*row 2"),
        ({"group_weight": {1: 1}}, "without group"),
        ({"group": [1, 1, 2], "group_weight": {1: 1}}, "group 2 of row 2"),
        ({"group": [1, 1, 2], "group_weight": {1: 1, 2: -1}}, "group_weight must.*row 2"),
        ({"group": [1, 1, 2], "group_weight": [1, 1]}, "must map"),
        ({"X": X[:0], "y": []}, "X has no rows"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(**{"X": X, "y": [0, 1, 2], **arguments})


@pytest.mark.parametrize("make", [np.array, pd.DataFrame, pl.DataFrame, scipy.sparse.coo_array, np.ndarray.tolist])
@pytest.mark.parametrize("rows", [[1, 2], [False, True, True], slice(1, None)])
def test_take_carries_everything_along(make, rows):
    v = np.array([1, 2, 3])
    weights = {1: 1, 2: 2, 3: 3}
    data = Dataset(make(X), v, weight=v, offset=v, extras={"e": v}, group=v, group_weight=weights, cluster=-v)
    schema, bins = data.binned()
    part = data.take(rows)
    for column in part.y, part.weight, part.offset, part.extras["e"], part.group_weight:
        assert column.tolist() == [2, 3]
    assert (part.group.tolist(), part.cluster.tolist(), part.targets.position.tolist()) == ([1, 2], [1, 0], [1, 2])
    assert_array_equal(scipy.sparse.csr_array(schema.encode(part.X)).toarray(), X[1:])
    assert part.binned()[1].n_rows == part.binned_like(schema, bins.binning).n_rows == len(part) == 2
    assert repr(part) == "Dataset(2 rows, 2 features, weight, offset, group, group_weight, cluster, extras=['e'])"


def test_bins_are_kept_per_setting():
    data = Dataset(X, [0, 0, 0])
    assert data.binned()[1] is data.binned(n_threads=2)[1]
    assert data.binned(2)[1] is not data.binned()[1]
    assert data.binned(255, [True, False])[0] != data.binned(255, [1, 0])[0]


def test_the_users_arrays_are_left_alone():
    features, y = np.array([[3.0], [1.0], [2.0]]), np.array([3.0, 1.0, 2.0])
    for table in features, pd.DataFrame(features, copy=False):
        data = Dataset(table, y)
        data.binned()
        assert not np.shares_memory(data.y, y) and data.X is table
    assert features[:, 0].tolist() == [3, 1, 2] and features.flags.writeable
