"""Read and check the per-row arguments: targets, weights, offsets, extras and ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxboost.data.series import Column, is_pandas, read_series
from jaxboost.data.tables import as_array, as_frame, column_names, frame_series, is_sparse, locate
from jaxboost.data.values import EMPTY, NOUNS, NUMERIC, Level, as_level, classify, level_order

_CLASSIFIER = "For class labels, use jaxboost.sklearn.JaxBoostClassifier, or code the classes as 0, 1, 2..."


def read_y(y: Any, n: int) -> np.ndarray:
    """(n, ...) float64 or int64 without NaN; a single column is (n,)."""
    if y is None:
        raise ValueError("y is missing: a Dataset needs a target for every row of X.")
    y = _read_numbers(y, "y", n, _CLASSIFIER)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    _refuse(np.isnan(y), y, "y must not hold NaN or missing values", "Drop those rows, or fill them in.")
    return y.astype(np.int64) if y.dtype == bool else y


def read_weight(weight: Any, n: int) -> np.ndarray | None:
    """(n,) float64, finite and not negative."""
    if weight is None:
        return None
    weight = _one_column(_read_numbers(weight, "weight", n), "weight").astype(np.float64, copy=False)
    _refuse_bad_weights(weight, "weight")
    return weight


def read_offset(offset: Any, n: int) -> np.ndarray | None:
    """(n,) or (n, K) float64, finite. One number stands for every row."""
    if offset is None:
        return None
    offset = _read_numbers(_repeated(offset, n), "offset", n).astype(np.float64, copy=False)
    if offset.ndim > 2:
        raise ValueError(f"offset must have shape (n,) or (n, n_outputs), but it has {offset.shape}.")
    _refuse(~np.isfinite(offset), offset, "offset must be finite", "Correct those rows, or drop them.")
    return offset[:, 0] if offset.shape[1:] == (1,) else offset


def read_extras(extras: Any, n: int) -> dict[str, np.ndarray]:
    """A dict or a table as (n, ...) float64, int64 or bool arrays by name. One number stands for every row."""
    if extras is None:
        return {}
    if (frame := as_frame(extras, "extras")) is not None:
        names = column_names(frame)
        extras = dict(zip(names, frame_series(frame, locate(names, None, "extras")), strict=True))
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise TypeError('extras must be a table, or a dict from names to columns such as {"exposure": exposure}.')
    return {name: _read_numbers(_repeated(column, n), f"extras[{name!r}]", n) for name, column in extras.items()}


def read_ids(ids: Any, what: str, n: int) -> tuple[np.ndarray, list[Level]]:
    """One id per row as (n,) int64 codes, and the id of each code, in sorted order."""
    if (frame := as_frame(ids, what)) is not None and frame.shape[1] == 1:
        ids = frame_series(frame, [0])[0]
    if not _is_series(ids):
        ids = as_array(ids, what)
    _check_length(ids.shape if isinstance(ids, np.ndarray) else (len(ids),), what, n, " Give one id per row.")
    codes, values = read_series(_one_column(ids, what) if isinstance(ids, np.ndarray) else ids, what).coded()
    levels = [as_level(value) for value in values]
    ordered = sorted({level for level in levels if level is not None}, key=level_order)
    rank: dict[Level | None, int] = {level: code for code, level in enumerate(ordered)}
    codes = np.array([rank.get(level, -1) for level in levels] + [-1], np.int64)[codes]
    if (codes < 0).any():
        raise ValueError(f"{what} must give every row an id, but that of row {np.argmax(codes < 0)} is missing.")
    return codes, ordered


def read_group_weight(weights: Any, group: np.ndarray, ids: list[Level]) -> np.ndarray:
    """The weight of each row's group, from a dict or a pandas series that is indexed by id."""
    if not isinstance(weights, Mapping) and not is_pandas(weights, "Series"):
        raise TypeError("group_weight must map group ids to weights, as in dict(zip(ids, weights)).")
    by_id = {as_level(key): weight for key, weight in weights.items()}
    absent = np.array([key not in by_id for key in ids], bool)[group]
    if absent.any():
        row = np.argmax(absent)
        raise ValueError(f"group_weight has no weight for the group {ids[group[row]]!r} of row {row}.")
    per_group = _read_numbers([by_id.get(key, 0) for key in ids], "group_weight", len(ids))
    per_row = _one_column(per_group, "group_weight").astype(np.float64)[group]
    _refuse_bad_weights(per_row, "group_weight")
    return per_row


def _is_series(data: Any) -> bool:
    """Whether ``data`` is a pandas or Polars series or an Arrow chunked array, whose types NumPy may not keep."""
    return is_pandas(data, "Series") or hasattr(data, "n_chunks") or hasattr(data, "num_chunks")


def _repeated(data: Any, n: int) -> Any:
    return np.full(n, data) if isinstance(data, int | float) or getattr(data, "shape", None) == () else data


def _read_numbers(data: Any, what: str, n: int, remedy: str = "Convert it to numbers.") -> np.ndarray:
    """A new (n, ...) array of float64, int64 or bool, with NaN where a value is missing."""
    if (frame := as_frame(data, what)) is not None and frame.shape[1]:
        columns = zip(column_names(frame), frame_series(frame, range(frame.shape[1])), strict=True)
        return np.stack([_read_numbers(series, f"column {name!r} of {what}", n, remedy) for name, series in columns], 1)
    if _is_series(data) and len(data) and np.ndim(np.asarray(getattr(data, "iloc", data)[:1])[0]):  # arrays as entries
        data = list(np.asarray(data))
    if _is_series(data):
        array = _numbers(read_series(data, what), what, remedy)
    else:
        array = as_array(data.toarray() if is_sparse(data) else data, what)
        if array.dtype.kind not in "biuf" and array.ndim:
            array = _numbers(read_series(array.ravel(), what), what, remedy).reshape(array.shape)
    _check_length(array.shape, what, n)
    if 0 in array.shape[1:]:
        raise ValueError(f"{what} has no columns: its shape is {array.shape}.")
    whole = array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max(initial=0) < 2**63)
    return np.array(array, bool if array.dtype == bool else np.int64 if whole else np.float64, order="C")


def _numbers(column: Column, what: str, remedy: str) -> np.ndarray:
    if column.levels is None and column.kind == NUMERIC:
        return column.values
    codes, levels = column.coded()
    used, codes = np.unique(codes, return_inverse=True)
    values = [levels[code] if code >= 0 else None for code in used.tolist()]
    kinds, plain = zip(*map(classify, values), strict=True) if values else ((), ())
    wrong = np.array([kind not in (NUMERIC, EMPTY) for kind in kinds], bool)[codes]
    if wrong.any():
        row = np.argmax(wrong)
        value, noun = values[codes[row]], NOUNS[kinds[codes[row]]]
        raise ValueError(f"{what} must hold numbers, but it holds {noun}: row {row} has {value!r:.60}. {remedy}")
    return np.array(plain)[codes]


def _check_length(shape: tuple[int, ...], what: str, n: int, remedy: str = "") -> None:
    if not shape:
        raise TypeError(f"{what} must be an array or a column with one entry per row of X.")
    if shape[0] != n:
        raise ValueError(f"{what} has {shape[0]} rows, but X has {n}: their lengths must be equal.{remedy}")


def _one_column(array: np.ndarray, what: str) -> np.ndarray:
    if array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{what} must have one entry per row, but its shape is {array.shape}.")
    return array.reshape(len(array))


def _refuse_bad_weights(weight: np.ndarray, what: str) -> None:
    bad = ~np.isfinite(weight) | (weight < 0)
    _refuse(bad, weight, f"{what} must be finite and not negative", "Correct it, or set it to 0 to ignore a row.")


def _refuse(bad: np.ndarray, values: np.ndarray, rule: str, remedy: str) -> None:
    if bad.any():
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
        raise ValueError(f"{rule}, but row {rows[0]} has {values[rows[0]]} ({len(rows)} of {len(bad)} rows). {remedy}")
