"""What a model remembers of its table, and how any later table becomes the same numbers."""

import difflib
import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.levels import LevelCoder
from jaxboost.data.series import Column, float_type, is_pandas
from jaxboost.data.tables import MAX_FEATURES, Table, is_sparse, locate, quote, read_table
from jaxboost.data.values import CATEGORY, EMPTY, KINDS, NOUNS, NUMERIC, Level, classify, parse

MAX_LEVELS = 65_534  # with a bin for missing values and one for unknown levels, a code fits in 16 bits
_FEW_ROWS = 16  # up to here, encoding entry by entry beats the fixed cost of reading each column


class Feature(NamedTuple):
    """An encoded column that is made floats only piece by piece."""

    values: np.ndarray
    lookup: np.ndarray | None = None  # if given, the values are positions in it

    @property
    def dtype(self) -> np.dtype:
        return float_type(self.values.dtype) if self.lookup is None else self.lookup.dtype

    def __call__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.values[rows] if self.lookup is None else self.lookup.take(self.values[rows])


@dataclass(frozen=True, repr=False)
class Schema:
    """The names, kinds and category levels of d features."""

    names: tuple[str, ...] | None  # None for an array
    kinds: tuple[str, ...]
    categories: dict[int, tuple[Level, ...]] = field(default_factory=dict, hash=False)  # levels, in code order

    @property
    def n_features(self) -> int:
        return len(self.kinds)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(f"x{j}" for j in range(self.n_features))

    @cached_property
    def is_categorical(self) -> np.ndarray:
        return np.isin(np.arange(self.n_features), list(self.categories))

    def kind(self, j: int) -> str:
        """One of "numeric", "category", "datetime", "duration", and "empty" for a column that had no values."""
        return self.kinds[j]

    def levels(self, j: int) -> list[Level]:
        """The levels of feature ``j`` in code order, numbers before text; none unless it is categorical."""
        return list(self.categories.get(j, ()))

    def index(self, key: str | int) -> int:
        """The position of a feature that is given by name or by position."""
        if isinstance(key, bool) or not isinstance(key, str | Integral):
            raise TypeError(f"A column is given by its name or its position, but got {key!r}.")
        named = self._positions.get(str(key))
        if not isinstance(key, str) and -self.n_features <= key < self.n_features:
            position = int(key) % self.n_features
            if named not in (None, position):
                raise ValueError(
                    f"Column {key} is ambiguous: it is the name of one column and the position of another, "
                    f"{self.labels[position]!r}. Give the name as a string."
                )
            return position
        if named is None:
            close = difflib.get_close_matches(key, self.labels[:10_000], 1) if isinstance(key, str) else []
            hint = f"Did you mean {close[0]!r}?" if close else f"Its {self.n_features} columns: {quote(self.labels)}."
            raise ValueError(f"X has no column {key!r}. {hint}")
        return named

    def encode(self, X: Any) -> Any:
        """``X`` as an (n, d) float32 or float64 matrix, which may be ``X`` itself; sparse input as canonical CSR.

        Columns are matched by name. Categories become their codes 0..L-1 and an unknown level L; missing values NaN;
        instants and durations microseconds.
        """
        fits = type(X) is np.ndarray and self._all_numeric and X.shape[1:] == (len(self.kinds),)
        if fits and X.dtype in (np.float64, np.float32) and X.flags.forc:
            return X
        if (rows := self._few_rows(X)) is not None:
            return np.array([self._encode_row(row) for row in rows], np.float64)
        encoded = self.encode_lazily(read_table(X, self.names, for_matrix=self._all_numeric))
        if isinstance(encoded, list):
            dtype = np.result_type(*{feature.dtype for feature in encoded})
            matrix = np.empty((len(encoded), len(encoded[0].values)), dtype)
            for j, feature in enumerate(encoded):
                matrix[j] = feature(slice(None))
            return matrix.T
        if is_sparse(encoded):
            return encoded
        matrix = encoded.astype(float_type(encoded.dtype), copy=False)
        return matrix if matrix.flags.forc else np.ascontiguousarray(matrix)

    def encode_lazily(self, table: Table) -> Any:
        """Like `encode`, without its copy: an array of any real dtype, CSR, or a list of d `Feature`."""
        if table.shape[1] != self.n_features:
            raise ValueError(f"X has {table.shape[1]} features, but the model is expecting {self.n_features} features.")
        if self._all_numeric and not isinstance(table.data, list):
            return table.data
        if not is_sparse(table.data):
            return [self._encode_column(j, table.column(j)) for j in range(self.n_features)]
        from scipy.sparse import csc_array, hstack

        table = table._replace(data=table.data.tocsc())
        special = [j for j, kind in enumerate(self.kinds) if kind not in (NUMERIC, EMPTY)]
        coded = [csc_array(self._encode_column(j, table.column(j))(slice(None))[:, None]) for j in special]
        order = np.arange(self.n_features)
        order[special] = self.n_features + np.arange(len(special))
        return hstack([table.data, *coded], format="csc")[:, order].tocsr()

    def to_json(self) -> dict[str, Any]:
        return {
            "names": None if self.names is None else list(self.names),
            "kinds": list(self.kinds),
            "levels": [list(self.categories[j]) for j in sorted(self.categories)],
        }

    @classmethod
    def from_json(cls, data: Any) -> "Schema":
        """The inverse of `to_json`. Anything that it could not have written is a ValueError."""

        def require(condition: bool, rule: str) -> None:
            if not condition:
                raise ValueError(f"The schema is malformed: {rule}.")

        def distinct(items: Any, *types: type) -> bool:
            return isinstance(items, list) and set(map(type, items)) <= set(types) and len(set(items)) == len(items)

        require(isinstance(data, dict) and set(data) == {"names", "kinds", "levels"}, "it needs names, kinds, levels")
        names, kinds, levels = data["names"], data["kinds"], data["levels"]
        require(isinstance(kinds, list) and 0 < len(kinds) <= MAX_FEATURES, "kinds must list the features")
        require(all(kind in KINDS for kind in kinds), f"a kind must be one of {KINDS}")
        require(names is None or (distinct(names, str) and len(names) == len(kinds)), "each feature needs its own name")
        categorical = [j for j, kind in enumerate(kinds) if kind == CATEGORY]
        require(isinstance(levels, list) and len(levels) == len(categorical), "each category needs a list of levels")
        for each in levels:
            require(distinct(each, str, int, float, bool), "levels must be distinct strings or numbers")
            require(
                all(type(level) is str or abs(level) <= sys.float_info.max for level in each), "levels must be finite"
            )
            require(len(each) <= MAX_LEVELS, f"a feature has at most {MAX_LEVELS} levels")
        return cls(names and tuple(names), tuple(kinds), dict(zip(categorical, map(tuple, levels), strict=True)))

    def __repr__(self) -> str:
        return f"Schema({self.n_features} features, {len(self.categories)} categorical)"

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {label: j for j, label in enumerate(self.labels)}

    @cached_property
    def _all_numeric(self) -> bool:
        return set(self.kinds) <= {NUMERIC, EMPTY}

    @cached_property
    def _coders(self) -> dict[int, LevelCoder]:
        return {j: LevelCoder(self.labels[j], levels) for j, levels in self.categories.items()}

    def _few_rows(self, X: Any) -> list[Any] | None:
        """The rows of a short table as Python values in feature order, where its library gives them cheaply."""
        if type(X) is np.ndarray:
            fits = not self._all_numeric and X.shape[1:] == (self.n_features,) and X.dtype.kind in "biufOU"
            return X.tolist() if fits and 0 < len(X) <= _FEW_ROWS else None
        if self.names is None or not hasattr(X, "shape") or not 0 < X.shape[0] <= _FEW_ROWS:
            return None
        if is_pandas(X, "DataFrame"):
            names, rows = tuple(map(str, X.columns.tolist())), _pandas_rows(X, bool(self.categories))
        elif hasattr(X, "iter_rows"):  # Polars
            names, rows = tuple(X.columns), X.rows()
        elif hasattr(X, "to_pydict"):  # Arrow
            names, rows = tuple(X.column_names), list(zip(*(column.to_pylist() for column in X.columns), strict=True))
        else:
            return None
        if names == self.names:
            return rows
        positions = locate(names, self.names, "X")
        return [[row[j] for j in positions] for row in rows]

    def _encode_row(self, row: Any) -> list[float]:
        return [
            value if kind == NUMERIC and type(value) in (float, int) else self._encode_value(j, value)
            for j, (kind, value) in enumerate(zip(self.kinds, row, strict=True))
        ]

    def _encode_column(self, j: int, column: Column) -> Feature:
        kind = self.kinds[j]
        if column.levels is None and column.kind == (NUMERIC if kind == EMPTY else kind):
            return Feature(column.values)
        codes, levels = column.coded()
        lookup = np.full(len(levels) + 1, np.nan, np.float32 if kind == CATEGORY else np.float64)
        used = np.zeros(len(lookup), bool)  # an unused level must not raise an error
        used[codes] = True
        lookup[:-1][used[:-1]] = [self._encode_value(j, levels[code]) for code in np.flatnonzero(used[:-1]).tolist()]
        return Feature(codes, lookup)

    def _encode_value(self, j: int, value: Any) -> float:
        expected = self.kinds[j]
        try:
            if expected == CATEGORY:
                return self._coders[j](value)
            kind, plain = classify(value)
        except TypeError as error:
            raise TypeError(f"Cannot read column {self.labels[j]!r} of X: {error}.") from None
        if kind in (expected, EMPTY) or (kind, expected) == (NUMERIC, EMPTY):
            return plain
        if expected == EMPTY:
            return math.nan
        if kind == CATEGORY and (number := parse(plain, expected)) is not None:
            return number
        raise ValueError(
            f"Column {self.labels[j]!r} held {NOUNS[expected]} when the model was fitted, but now it has "
            f"{value!r:.60}. Convert the column to {NOUNS[expected]}, with missing values as NaN or null."
        )


def _pandas_rows(frame: Any, has_categories: bool) -> list[Any]:
    if has_categories and len(frame) == 1:  # to_numpy would convert every level of each category
        row = frame.iloc[0]
        if row.dtype in (object, np.int64):  # so no integer was rounded to a float
            return [row.tolist()]
    return frame.to_numpy(object).tolist()
