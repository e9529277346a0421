"""What a single entry of a table means, whichever library it comes from."""

import datetime as dt
import math
import re
from collections.abc import Hashable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

NUMERIC, CATEGORY, DATETIME, DURATION, EMPTY = KINDS = ("numeric", "category", "datetime", "duration", "empty")
NOUNS = dict(zip(KINDS, ("numbers", "text or categories", "dates", "durations", "no values"), strict=True))

Level = str | int | float | bool

_EPOCH = dt.datetime(1970, 1, 1)
_MICROSECOND = dt.timedelta(microseconds=1)
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")  # by name, so as not to import pandas
_INTEGER = re.compile(r"[+-]?\d{1,40}")
_WORDS = {"true": True, "false": False}


def microseconds(times: Any) -> np.ndarray:
    """NumPy datetimes or timedeltas of any unit as whole float64 microseconds, rounded down; NaT is NaN."""
    return np.where(np.isnat(times), np.nan, times.astype(f"{times.dtype.kind}8[us]", copy=False).view(np.int64))


def classify(value: Any) -> tuple[str, Any]:
    """The kind of a value, and the value as plain text or a plain number. Times are microseconds; naive ones UTC."""
    if isinstance(value, str):
        return CATEGORY, str.__str__(value)
    if type(value).__name__ in _MISSING_TYPES:
        return EMPTY, math.nan
    if isinstance(value, bool | np.bool_):
        return NUMERIC, bool(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        kind = DATETIME if isinstance(value, np.datetime64) else DURATION
        return EMPTY if np.isnat(value) else kind, float(microseconds(value))
    if isinstance(value, int | Integral):
        return NUMERIC, int(value)
    if isinstance(value, float | Real | Decimal):
        return EMPTY if math.isnan(value) else NUMERIC, float(value)
    if isinstance(value, dt.datetime):
        local = dt.datetime.combine(value.date(), value.time())
        return DATETIME, (local - _EPOCH - (value.utcoffset() or dt.timedelta())) // _MICROSECOND
    if isinstance(value, dt.date):
        return DATETIME, (value - _EPOCH.date()) // _MICROSECOND
    if isinstance(value, dt.timedelta):
        return DURATION, value // _MICROSECOND
    if isinstance(value, dt.time):
        return DURATION, classify(dt.datetime.combine(_EPOCH, value, None))[1]
    if type(value).__name__ == "Period":  # of pandas
        return classify(value.start_time)
    if isinstance(value, bytes):
        return CATEGORY, value.decode(errors="backslashreplace")
    if isinstance(value, complex | np.complexfloating) or not isinstance(value, Hashable):
        raise TypeError(f"an entry of this argument must be a string, a real number or a time, but it is {value!r:.60}")
    return CATEGORY, str(value)


def as_level(value: Any) -> Level | None:
    """The category that a value stands for, fit for JSON, or None if it is missing. 1 and 1.0 are one level."""
    if type(value) is str or type(value) is int:
        return value
    kind, plain = classify(value)
    if kind == EMPTY:
        return None
    if kind == DATETIME:
        return str(np.datetime_as_string(np.datetime64(int(plain), "us"), unit="auto"))
    if kind == DURATION:
        return str(int(plain) * _MICROSECOND)
    if isinstance(plain, float):
        return int(plain) if plain.is_integer() else plain if math.isfinite(plain) else str(plain)
    return plain


def level_order(level: Level) -> tuple[bool, Any]:
    """The key that sorts numbers before text."""
    return isinstance(level, str), level


def parse(text: str, kind: str) -> float | None:
    """The number or the ISO 8601 instant that ``text`` spells, if it spells one of that kind. A blank is NaN."""
    text = text.strip()
    try:
        if not text:
            return math.nan
        if kind == DATETIME:
            return classify(dt.datetime.fromisoformat(text))[1]
        if kind == NUMERIC and "_" not in text:  # Python alone reads 1_2 as twelve
            return int(text) if _INTEGER.fullmatch(text) else float(_WORDS.get(text.lower(), text))
    except ValueError:
        pass
    return None
