"""Tables of every library become the same numbers."""

import datetime as dt
import json
import pickle
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema

NAN = np.nan
NOON = dt.datetime(2024, 3, 31, 12)
NOON_US = 1_711_886_400e6
LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]


def schema_of(X, categorical=None):
    return Dataset(X, np.zeros(X.shape[0] if hasattr(X, "shape") else len(X))).binned(255, categorical)[0]


def table_of(column):
    library = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
    return library[type(column).__module__.split(".")[0]]({"a": column})


def repeated(X):
    """Enough copies of the rows to be read column by column, and not entry by entry."""
    join = {pd.DataFrame: pd.concat, pl.DataFrame: pl.concat, pa.Table: pa.concat_tables, np.ndarray: np.concatenate}
    return join[type(X)]([X] * 20)


def assert_encodes(schema, X, expected):
    expected = np.array(expected, float).reshape(len(X), -1)
    assert_array_equal(schema.encode(X), expected)
    assert_array_equal(schema.encode(repeated(X)), np.tile(expected, (20, 1)))
    for row in range(len(X)):
        assert_array_equal(schema.encode(X[row : row + 1]), expected[row : row + 1])


def assert_refused(schema, X, message):
    for each in X, repeated(X):
        with pytest.raises(ValueError, match=message):
            schema.encode(each)


NUMBERS = [
    *(pd.Series([1, None, 0], dtype=t) for t in (float, object, "Int8", "UInt64", "Float32", "boolean", "float16")),
    *(pd.Series([1, None, 0], dtype=t) for t in ("int64[pyarrow]", "double[pyarrow]", "Sparse[float]")),
    pd.Series([True, None, False], dtype="bool[pyarrow]"),
    pd.Series([True, pd.NA, False], dtype=object),
    pd.Series([Decimal("1.0"), Decimal("NaN"), Decimal(0)]),
    *(pl.Series([1, None, 0]).cast(t) for t in (pl.Int8, pl.UInt64, pl.Int128, pl.Boolean, pl.Decimal(9, 2))),
    *(pa.array([1, None, 0]).cast(t) for t in (pa.int16(), pa.bool_(), pa.float16(), pa.decimal128(30, 2))),
]
TEXT = ["b", None, "a", "b"]
CATEGORIES = [
    *(pd.Series(TEXT, dtype=t) for t in (object, "str", "string[python]", "category", pd.ArrowDtype(pa.string()))),
    pd.Series(TEXT, dtype=pd.CategoricalDtype(["unused", "b", "a"], ordered=True)),
    pd.Series(TEXT, dtype=pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
    *(pl.Series(TEXT, dtype=t) for t in (pl.String, pl.Categorical, pl.Enum(["b", "unused", "a"]))),
    *(pa.array(TEXT, t) for t in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())),
    pa.chunked_array([pa.array(TEXT[:2]).dictionary_encode(), pa.array(TEXT[2:]).dictionary_encode()]),
]
AWARE = pd.Series([NOON, None]).dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
INSTANTS = [
    *(pd.Series([NOON, None], dtype=t) for t in ("M8[ns]", "M8[s]", object, "timestamp[ms][pyarrow]")),
    AWARE,
    AWARE.astype(object),
    pd.Series([NOON, None]).dt.to_period("h"),
    pl.from_pandas(AWARE),
    pa.array(AWARE),
    *(pl.Series([NOON, None], dtype=pl.Datetime(unit)) for unit in ("ms", "ns")),
    pa.array([NOON, None], pa.timestamp("s")),
]
DAY, HOUR = NOON.date(), dt.timedelta(hours=1)
DATES = [pd.Series([DAY, None]), pl.Series([DAY, None]), *(pa.array([DAY, None], t) for t in ("date32", "date64"))]
DURATIONS = [
    *(pd.Series([HOUR, None], dtype=t) for t in ("m8[ns]", "m8[s]", object, "duration[ms][pyarrow]")),
    *(make([value, None]) for make in (pl.Series, pa.array) for value in (HOUR, dt.time(1))),
]
CASES = [
    *((column, "numeric", [1, NAN, 0]) for column in NUMBERS),
    *((column, "category", [1, NAN, 0, 1]) for column in CATEGORIES),
    *((column, "datetime", [NOON_US, NAN]) for column in INSTANTS),
    *((column, "datetime", [NOON_US - 12 * 3600e6, NAN]) for column in DATES),
    *((column, "duration", [3600e6, NAN]) for column in DURATIONS),
    *((make(np.array([-1, 1999], "M8[ns]")), "datetime", [-1, 1]) for make in (pd.Series, pl.Series, pa.array)),
    *((make([None, None]), "empty", [NAN, NAN]) for make in (pd.Series, pl.Series, pa.array)),
]


@pytest.mark.parametrize("column, kind, expected", CASES)
def test_each_column_type(column, kind, expected):
    X = table_of(column)
    schema = schema_of(X)
    assert schema == Schema(("a",), (kind,), {0: ("a", "b")} if kind == "category" else {})
    assert_encodes(schema, X, expected)


@pytest.mark.parametrize("fit", LIBRARIES)
@pytest.mark.parametrize("predict", LIBRARIES)
def test_columns_match_by_name_and_categories_by_value(fit, predict):
    schema = schema_of(fit({"n": [1.5, 2.5], "c": ["z", "y"]}))
    assert (schema.names, schema.is_categorical.tolist(), schema.levels(1)) == (("n", "c"), [False, True], ["y", "z"])
    X = predict({"extra": [[1], [2], [3]], "c": ["new", "z", None], "n": [1, 2, 3]})
    assert_encodes(schema, X, [[1, 2], [2, 1], [3, NAN]])
    assert_refused(schema, predict({"n": [1.0]}), "lacks.*'c'")


def test_duplicate_names_are_named():
    for X in pd.DataFrame([[1, 2, 3]], columns=["a", "b", "b"]), pa.table([[1], [2], [3]], names=["a", "b", "b"]):
        with pytest.raises(ValueError, match="duplicate.*'b'"):
            schema_of(X)
        assert_refused(schema_of(pd.DataFrame({"b": [1]})), X, "duplicate.*'b'")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "fit, predict, expected",
    [
        (["1", "2", "x"], [2, 7, None], [1, 3, NAN]),
        (["1", "2", "x"], [2.0, None], [1, NAN]),
        (["False", "True"], [True, False], [1, 0]),
        (["a", "b"], [None, None], [NAN, NAN]),
        (["a", "b"], [NAN], [NAN]),
        (["a", "b"], [0, 1], "'a'.*none of them"),
        (["a", "b"], [NOON], "'a'.*none of them"),
        (["01", "1"], [1], "'a'.*several"),
        (["7", "8"], ["07"], [2]),
        (["2024-03-31 12:00:00", "x"], [NOON], [0]),
        ([1.5, 2.5], [" 2.5", "", "true", None], [2.5, NAN, 1, NAN]),
        ([1.5, 2.5], ["2,5"], "'a' held numbers.*'2,5'"),
        ([1.5, 2.5], [NOON], "'a' held numbers"),
        ([NOON], ["2024-03-31T14:00+02:00", None], [NOON_US, NAN]),
        ([NOON], ["01/02/2024"], "'a' held dates.*01/02/2024"),
        ([NOON], [1711886400], "'a' held dates"),
        ([NOON], [HOUR], "'a' held dates"),
        ([NOON], [NAN], [NAN]),
        ([NAN, NAN], ["text"], [NAN]),
        ([None, None], [2.5], [2.5]),
    ],
)
def test_a_column_that_changes_type(library, fit, predict, expected):
    check = assert_refused if isinstance(expected, str) else assert_encodes
    check(schema_of(library({"a": fit})), library({"a": predict}), expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_numbers_as_categories(library):
    schema = schema_of(library({"a": [10.0, 2.0, 0.5, np.inf]}), ["a"])
    assert [repr(level) for level in schema.levels(0)] == ["0.5", "2", "10", "'inf'"]
    assert_encodes(schema, library({"a": [10, 3]}), [2, 4])
    assert_encodes(schema, library({"a": ["2", "10.0", "x", "inf"]}), [1, 2, 4, 3])


@pytest.mark.parametrize("make", [lambda ids: pd.Series(ids, dtype="Int64"), pl.Series, pa.array])
def test_ids_beyond_floats_stay_distinct_categories(make):
    X = table_of(make([2**60 + 1, None, 2**60]))
    assert_encodes(schema_of(X, "a"), X, [1, NAN, 0])


def test_a_large_id_beside_a_float_in_one_row():
    X = pd.DataFrame({"id": [2**60 + 1, 2**60], "x": [0.5, 1.5]})
    assert_encodes(schema_of(X, "id"), X, [[1, 0.5], [0, 1.5]])


def test_other_objects_as_levels():
    X = pd.DataFrame({"cut": pd.cut([1, 7], [0, 5, 10]), "day": pd.Categorical([DAY, DAY]), "b": [True, False]})
    schema = schema_of(X, "b")
    assert [schema.levels(j) for j in range(3)] == [["(0, 5]", "(5, 10]"], ["2024-03-31"], [False, True]]
    assert_encodes(schema, X.assign(day=pd.Timestamp(DAY)), [[0, 0, 1], [1, 0, 0]])


def test_arrays_are_not_copied_or_widened():
    schema = schema_of(np.zeros((2, 3)))
    assert (schema.names, schema.labels) == (None, ("x0", "x1", "x2"))
    for X in np.ones((50, 3)), np.ones((50, 3), np.float32, order="F"):
        assert schema.encode(X) is X
    assert schema.encode(np.ones((50, 6))[:, ::2]).flags.c_contiguous
    for dtype, expected in (bool, "f4"), ("i2", "f4"), ("i4", "f8"), (">f8", "f8"), (jnp.bfloat16, "f4"):
        assert schema.encode(np.ones((50, 3), dtype)).dtype == expected
    assert schema.encode(pd.DataFrame(np.ones((50, 3), np.int8))).dtype == np.float32
    assert schema.encode(np.ones((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("order", "CF")
def test_a_frame_of_floats_is_read_in_place_and_by_name(dtype, order):
    values = np.array(10 * np.random.default_rng(0).integers(3, size=(50, 3)), dtype, order=order)
    values[::7, 1] = np.nan
    frame = pd.DataFrame(values, columns=list("abc"), copy=False)
    assert np.shares_memory(schema_of(frame).encode(frame), values)
    for X in frame, frame[list("cba")], frame.assign(d="text")[list("bdac")], pd.DataFrame(dict(frame)):
        assert_array_equal(schema_of(frame).encode(X), values, strict=True)
        assert_array_equal(schema_of(frame, ["b"]).encode(X), values / [1, 10, 1])


@pytest.mark.parametrize(
    "X",
    [
        [[1, None], [3, 4]],
        np.array([[1, NAN], [3, 4]], object),
        np.ma.masked_equal([[1, -9], [3, 4]], -9),
        np.array([(1, NAN), (3, 4)], [("a", int), ("b", float)]),
        jnp.array([[1, NAN], [3, 4]]),
    ],
)
def test_other_arrays(X):
    assert_array_equal(schema_of(X).encode(X), [[1, NAN], [3, 4]])


def test_arrays_and_tables_stand_in_for_each_other_by_position():
    frame = pd.DataFrame({"n": [1.5, 2.5], "c": ["z", "y"]})
    assert_encodes(schema_of(frame), frame.to_numpy(), [[1.5, 1], [2.5, 0]])
    assert_encodes(schema_of([[1.5, "z"], [2.5, "y"]]), frame, [[1.5, 1], [2.5, 0]])
    assert_refused(schema_of(frame), np.zeros((1, 2)), "'c'.*not their codes")
    assert_refused(schema_of(frame), np.zeros((1, 3)), "3 features.*expecting 2")


def test_sparse_stays_sparse_even_with_categories():
    X = np.array([[0, -1, 5.0], [2, 0, 0], [0, 3, 0]])
    schema = schema_of(scipy.sparse.csc_matrix(X), [False, True, False])
    encoded = schema.encode(scipy.sparse.coo_array(X))
    assert encoded.format == "csr" and encoded.has_canonical_format
    assert_array_equal(encoded.toarray(), [[0, 0, 5], [2, 1, 0], [0, 2, 0]])
    dummies = pd.get_dummies(pd.Series(list("ab") * 20), sparse=True)
    assert_array_equal(schema_of(dummies).encode(dummies[["b", "a"]]).toarray(), [[1, 0], [0, 1]] * 20)


def test_index():
    schema = schema_of(pd.DataFrame([[0, 0, 0]], columns=["age", 2, 50]))
    assert [schema.index(key) for key in ("age", 0, np.int64(1), -1, "2", 50)] == [0, 0, 1, 2, 1, 2]
    for key, message in (2, "ambiguous"), ("agee", "Did you mean 'age'"), (3, "no column 3"), (1.0, "name or its"):
        with pytest.raises((TypeError, ValueError), match=message):
            schema.index(key)


@pytest.mark.parametrize(
    "X, message",
    [
        (pl.LazyFrame({"a": [1]}), "collect"),
        (pd.DataFrame({"a": [1.5, "?"]}), "'a' mixes.*'\\?'"),
        (pd.DataFrame({"a": [[1], [2]]}), "column 'a'"),
        (pl.DataFrame({"a": [{"b": 1}, {"b": 2}]}), "column 'a'"),
        (pd.DataFrame({"a": [1j, 2j]}), "column 'a'"),
        (np.ones((2, 2), complex), "Complex"),
        (np.ones(2), "Reshape"),
        (pd.Series([1, 2]), "Reshape"),
        (np.ones((2, 0)), "0 feature"),
        ([[1, 2], [3]], "same length"),
        ({"a": [1, 2]}, "type dict"),
        (scipy.sparse.csr_array((2, 2**25)), "up to"),
    ],
)
def test_bad_tables(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(X, [0, 0]).binned()


@pytest.mark.parametrize("form", ["{}.5", "{},5", "${}", "2024-01-{:02}", "{} March 2024"])
def test_text_that_looks_like_figures_warns_unless_declared(form, recwarn):
    X = pd.DataFrame({"a": [form.format(i) for i in range(1, 30)] + ["n/a"]})
    schema_of(X, "a"), schema_of(X.astype("category"))
    assert not recwarn
    with pytest.warns(UserWarning, match="'a' is text"):
        schema_of(X)


def test_json_and_pickle_round_trip():
    schema = schema_of(pd.DataFrame({"a\n$": ["é", 1, 0.5], "t": NOON, "b": True, "e": NAN}), ["a\n$", "b"])
    assert Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False))) == schema
    assert pickle.loads(pickle.dumps(schema)) == schema


@pytest.mark.parametrize(
    "change",
    [
        *({"names": names} for names in ([], ["a"], ["a", "a"], ["a", 1], "ab", [[], []])),
        *({"kinds": kinds} for kinds in ([], None, ["numeric", "other"], ["numeric", {}], ["numeric"] * 2)),
        *({"levels": levels} for levels in ([], {}, [None], [[1, 1.0]], [[NAN]], [[None]], [[[]]], [[10**400]])),
        {"more": 1},
    ],
)
def test_malformed_json(change):
    good = {"names": ["a", "b"], "kinds": ["numeric", "category"], "levels": [["x"]]}
    assert Schema.from_json(good).levels(1) == ["x"]
    with pytest.raises(ValueError, match="malformed"):
        Schema.from_json(good | change)


@pytest.mark.parametrize("spelling", ["ZÜRICH", " Zürich", "Zu\u0308rich"])
def test_a_respelled_level_is_unseen_with_a_warning(spelling):
    with pytest.warns(UserWarning, match="'a'.*only in case"):
        assert_encodes(schema_of(pd.DataFrame({"a": ["Zürich"]})), pd.DataFrame({"a": [spelling]}), [1])
