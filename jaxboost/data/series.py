"""One column of any library, as NumPy data."""

import sys
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.values import CATEGORY, DATETIME, DURATION, NUMERIC, classify, microseconds

EXACT_INTEGERS = 2**53  # float64 holds every integer up to here
_PLAIN_NUMBERS = {float, int, type(None)}


class Column(NamedTuple):
    """Numbers in their own dtype with NaN where missing, or codes into ``levels`` with -1 where missing."""

    kind: str | None  # None: whatever the levels are, which is text for a column of strings
    values: np.ndarray
    levels: list[Any] | None = None  # Python objects; some may be unused, equal, or stand for a missing value

    def coded(self) -> tuple[np.ndarray, list[Any]]:
        """Codes and levels, whichever form the column has."""
        if self.levels is not None:
            return self.values, self.levels
        distinct = np.unique(self.values)
        codes = np.searchsorted(distinct, self.values).astype(np.int32)
        if self.kind == NUMERIC:
            return codes, distinct.tolist()
        return codes, list(distinct.astype("M8[us]" if self.kind == DATETIME else "m8[us]"))


def is_pandas(data: Any, class_name: str) -> bool:
    return "pandas" in sys.modules and isinstance(data, getattr(sys.modules["pandas"], class_name))


def float_type(dtype: np.dtype) -> np.dtype:
    """float32 if it holds every value of ``dtype``, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def read_series(series: Any, what: str) -> Column:
    """Read a one-dimensional NumPy array, or a pandas, Polars or Arrow series. Errors call it ``what``."""
    try:
        if isinstance(series, np.ndarray):
            return _from_numpy(series)
        if is_pandas(series, "Series") and isinstance(series.dtype, np.dtype | sys.modules["pandas"].SparseDtype):
            return _from_numpy(series.to_numpy())
        return _from_narwhals(series)
    except TypeError as error:
        raise TypeError(f"Cannot read {what}: {error}. Convert it, or leave it out.") from None


def _from_numpy(array: np.ndarray) -> Column:
    if array.dtype.kind in "biuf":
        return Column(NUMERIC, array)
    if array.dtype.kind in "Mm":
        return Column(DATETIME if array.dtype.kind == "M" else DURATION, microseconds(array))
    return _from_objects(array.tolist())


def _from_objects(objects: list[Any]) -> Column:
    types = set(map(type, objects))
    if types <= _PLAIN_NUMBERS:
        numbers = np.array(objects, np.float64)
        if int not in types or not (np.abs(numbers) >= EXACT_INTEGERS).any():
            return Column(NUMERIC, numbers.astype(np.int64) if types == {int} else numbers)
    for value in dict(zip(map(type, objects), objects, strict=True)).values() if types != {str} else ():
        classify(value)  # refuses lists, dicts and complex numbers
    codes = {level: code for code, level in enumerate(dict.fromkeys(objects))}
    return Column(None, np.fromiter(map(codes.__getitem__, objects), np.int32, len(objects)), list(codes))


def _from_narwhals(native: Any) -> Column:
    import narwhals as nw

    series = nw.from_native(native, series_only=True)
    dtype, n_missing = series.dtype, series.null_count()
    if n_missing == len(series):  # an empty shard of class ids must stay integers
        whole = dtype.is_integer() and not n_missing
        return Column(NUMERIC, np.empty(0, np.int64) if whole else np.full(n_missing, np.nan, np.float32))
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        return Column(None if dtype == nw.String else CATEGORY, *_factorize(series))
    if dtype == nw.Datetime and dtype.time_zone:  # type: ignore[attr-defined]
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    elif dtype == nw.Date:
        series = series.cast(nw.Datetime("ms"))
    elif dtype.is_decimal() or dtype in (nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    elif n_missing and (dtype.is_numeric() or dtype == nw.Boolean):
        if dtype.is_integer() and max(-int(series.min()), int(series.max())) >= EXACT_INTEGERS:
            return Column(None, *_factorize(series))  # ids that floats would merge
        narrow = dtype in (nw.Boolean, nw.Int8, nw.UInt8, nw.Int16, nw.UInt16, nw.Float32)
        series = series.cast(nw.Float32 if narrow else nw.Float64)
    elif not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Datetime, nw.Duration)):
        return _from_objects(series.to_list())
    return _from_numpy(series.to_numpy())


def _factorize(series: Any) -> tuple[np.ndarray, list[Any]]:
    """Codes and levels from the library's own hash table, for which narwhals has no common name."""
    native = series.to_native()
    if series.implementation.is_polars():
        import polars as pl

        levels = coded_levels = native.unique().drop_nulls()
        if native.dtype not in (pl.Categorical, pl.Enum):
            enum = pl.Enum(levels.cast(pl.String))
            native, coded_levels = (each.cast(pl.String).cast(enum) for each in (native, levels))
        numbers = coded_levels.to_physical().to_numpy()  # with gaps, as columns share their categories
        lookup = np.full(int(numbers.max()) + 2, -1, np.int32)
        lookup[numbers] = np.arange(len(numbers))
        return lookup.take(native.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()), levels.to_list()
    if series.implementation.is_pyarrow():
        native = native.dictionary_encode().combine_chunks()
        return native.indices.cast("int32").fill_null(-1).to_numpy(), native.dictionary.to_pylist()
    if native.dtype == "category":
        return native.array.codes, native.dtype.categories.tolist()
    codes, levels = native.factorize()
    return codes.astype(np.int32), levels.tolist()
