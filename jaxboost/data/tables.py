"""The feature table ``X`` of any library, in one of three forms: a matrix, compressed rows, or columns."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.series import Column, float_type, is_pandas, read_series

MAX_ROWS = 2**31 - 1
MAX_FEATURES = 2**24


class Table(NamedTuple):
    """n rows of d features. The data is shared with the user's, so it must not be written to."""

    names: tuple[str, ...] | None
    shape: tuple[int, int]
    data: Any  # an (n, d) array of real numbers, a canonical CSR array of floats, or a list of d `Column`

    def column(self, j: int) -> Column:
        if isinstance(self.data, list):
            return self.data[j]
        return read_series(self.data[:, [j]].toarray()[:, 0] if is_sparse(self.data) else self.data[:, j], "X")


def is_sparse(data: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def quote(names: Iterable[Any]) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def as_frame(data: Any, what: str) -> Any:
    """``data`` as a pandas or narwhals data frame, or None if it is not a table with named columns."""
    if is_pandas(data, "DataFrame"):
        return data
    if isinstance(data, np.ndarray | list | tuple | Mapping) or is_sparse(data) or hasattr(data, "dtype"):
        return None
    import narwhals as nw

    if nw.dependencies.is_pyarrow_chunked_array(data):
        return None
    if "pyarrow" in sys.modules and isinstance(data, sys.modules["pyarrow"].RecordBatch | sys.modules["pyarrow"].Table):
        locate(data.column_names, None, what)  # narwhals would refuse duplicates with an error of its own type
        data = sys.modules["pyarrow"].table(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{what} is a lazy table. Load it first, as with {what}.collect() in Polars.")
    return frame if isinstance(frame, nw.DataFrame) else None


def column_names(frame: Any) -> tuple[str, ...]:
    return tuple(map(str, frame.columns.tolist() if is_pandas(frame, "DataFrame") else frame.columns))


def frame_series(frame: Any, positions: Sequence[int]) -> list[Any]:
    """The columns at ``positions``, as series of the frame's own library."""
    if is_pandas(frame, "DataFrame"):
        every = [series for _, series in frame.items()]
        return [every[j] for j in positions]
    names = frame.columns
    return [frame.get_column(names[j]).to_native() for j in positions]


def locate(names: Sequence[str], wanted: Sequence[str] | None, what: str) -> Sequence[int]:
    """The position in ``names`` of each wanted column, or of all; each must be there exactly once."""
    position = {name: j for j, name in enumerate(names)}
    wanted = names if wanted is None else wanted
    if len(position) < len(names):
        counts = Counter(names)
        if repeated := [name for name in dict.fromkeys(wanted) if counts[name] > 1]:
            raise ValueError(f"{what} has duplicate column names: {quote(repeated)}. Rename or drop the copies.")
    if absent := [name for name in wanted if name not in position]:
        raise ValueError(f"{what} lacks columns that the model was fitted on: {quote(absent)}. It has {quote(names)}.")
    return [position[name] for name in wanted]


def as_array(data: Any, what: str) -> np.ndarray:
    """A plain NumPy array, where numbers beside text stay numbers and masked entries are missing."""
    if isinstance(data, np.ma.MaskedArray):
        if not np.ma.is_masked(data):
            return np.asarray(data.data)
        if data.dtype.kind in "biuf":
            return np.asarray(np.ma.filled(data.astype(float_type(data.dtype)), np.nan))
        return np.where(np.ma.getmaskarray(data), np.array(None), np.asarray(data.data).astype(object))
    try:
        array = np.asarray(data)
    except ValueError:
        raise ValueError(f"The rows of {what} must all have the same length, but they differ.") from None
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {what} must hold real numbers.")
    if array.dtype.kind == "V" and array.dtype.names is None:  # JAX's bfloat16 and its kin
        return array.astype(np.float32)
    return np.array(data, object) if array.dtype.kind in "US" and not isinstance(data, np.ndarray) else array


def read_table(X: Any, wanted: Sequence[str] | None = None, for_matrix: bool = False) -> Table:
    """Read ``X``; if its columns have names, only the ``wanted`` ones, in that order.

    ``for_matrix`` lets pandas join columns of one float type. It often holds them as one matrix, and copies nothing.
    """
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        names = X.dtype.names
        fields = [names[j] for j in locate(names, wanted, "X")]
        return Table(tuple(fields), _checked_shape((len(X), len(fields))), _read_all([X[f] for f in fields], fields))
    if (frame := as_frame(X, "X")) is not None:
        return _read_frame(frame, wanted, for_matrix)
    if is_sparse(X):
        return Table(None, _checked_shape(X.shape), _canonical(X))
    array = as_array(X, "X")
    if array.ndim == 0 or (array.ndim == 1 and len(array) and isinstance(array[0], Mapping)):
        raise TypeError(
            "X must be an array, a SciPy sparse matrix, or a pandas, Polars or Arrow table, but it is of type "
            f"{type(X).__name__}. Build a table from records or a dict of columns, as with pandas.DataFrame(X)."
        )
    shape = _checked_shape(array.shape)
    return Table(None, shape, array if array.dtype.kind in "biuf" else _read_all(array.T, range(shape[1])))


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """The rows of ``X`` at the positions ``rows``; a table stays one of its own library."""
    if (frame := as_frame(X, "X")) is not None:
        return frame.take(rows) if is_pandas(frame, "DataFrame") else frame[rows].to_native()
    return X.tocsr()[rows] if is_sparse(X) else as_array(X, "X")[rows]


def _read_all(columns: Iterable[Any], names: Iterable[Any]) -> list[Column]:
    return [read_series(series, f"column {name!r} of X") for series, name in zip(columns, names, strict=True)]


def _read_frame(frame: Any, wanted: Sequence[str] | None, for_matrix: bool) -> Table:
    names = column_names(frame)
    positions = locate(names, wanted, "X")
    names, shape = tuple(names[j] for j in positions), _checked_shape((len(frame), len(positions)))
    if is_pandas(frame, "DataFrame"):
        frame = frame if positions == list(range(frame.shape[1])) else frame.take(positions, axis=1)
        positions, dtypes = range(len(names)), set(frame.dtypes.tolist())
        if all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
            return Table(names, shape, _canonical(frame.sparse.to_coo()))
        if for_matrix and dtypes in ({np.dtype(np.float32)}, {np.dtype(np.float64)}):
            return Table(names, shape, frame.to_numpy())
    return Table(names, shape, _read_all(frame_series(frame, positions), names))


def _checked_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(
            f"X must have two dimensions, rows and features, but its shape is {shape}. Reshape your data: "
            "X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row."
        )
    if shape[1] == 0:
        raise ValueError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if shape[0] > MAX_ROWS or shape[1] > MAX_FEATURES:
        raise ValueError(f"X may have up to {MAX_ROWS:,} rows and {MAX_FEATURES:,} columns, but its shape is {shape}.")
    return int(shape[0]), int(shape[1])


def _canonical(matrix: Any) -> Any:
    """Compressed rows of floats with sorted, distinct and valid indices, since kernels do not check bounds."""
    import scipy.sparse

    if matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported: X must hold real numbers.")
    rows = scipy.sparse.csr_array(matrix)
    rows.check_format(full_check=True)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows.astype(float_type(rows.dtype), copy=False)
