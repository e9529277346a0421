"""Infer a schema: each process describes its own rows, and all merge the same descriptions."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.schema import MAX_LEVELS, Schema
from jaxboost.data.series import Column
from jaxboost.data.tables import Table, is_sparse, quote
from jaxboost.data.values import CATEGORY, EMPTY, NOUNS, NUMERIC, Level, as_level, classify, level_order, parse

Gather = Callable[[Any], list[Any]]  # this process's value to those of all processes, in one order

_MONTH = re.compile("(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", re.IGNORECASE)
_FIGURES = re.compile(r"\W*\d[\d\W]*((?<=\d)[eET][\d\W]+Z?)?")  # digits and punctuation: 1,5  $3.20  2024-01-31
_SUSPECT_LEVELS = 20


class _Description(NamedTuple):
    """One process's columns. A column that it does not mention is numeric."""

    names: tuple[str, ...] | None
    n_features: int
    kinds: dict[int, dict[str, Any]]  # each kind that a column holds, with an example
    counts: dict[int, Counter[Level]]  # the rows of each level
    text: set[int]  # columns that are categorical only because they hold strings


def infer_schema(table: Table, rows: np.ndarray | None, categorical: Sequence[Any], gather: Gather) -> Schema:
    """The schema of the ``rows`` (None for all) of every process's table, with the ``categorical`` columns."""
    plain = Schema(table.names, (NUMERIC,) * table.shape[1])
    parts = gather(_describe(table, rows, _chosen(plain, categorical)))
    for part in parts:
        if (part.names, part.n_features) != (parts[0].names, parts[0].n_features):
            first, other = (quote(p.names) if p.names else f"{p.n_features} unnamed ones" for p in (parts[0], part))
            raise ValueError(f"Every process needs the same columns, but got {first}; and {other}.")
    kinds, categories = list(plain.kinds), {}
    for j in sorted({j for part in parts for j in part.kinds}):
        found = {kind: example for part in parts for kind, example in part.kinds.get(j, {NUMERIC: 0}).items()}
        if len(found) > 1:
            mixture = " with ".join(f"{NOUNS[kind]} such as {example!r:.40}" for kind, example in sorted(found.items()))
            raise ValueError(
                f"Column {plain.labels[j]!r} mixes {mixture}. Convert it to one type, with missing values as NaN or "
                "null, or list it in categorical_features."
            )
        kinds[j] = next(iter(found), EMPTY)
        if kinds[j] == CATEGORY:
            counts: Counter[Level] = Counter()
            for part in parts:
                counts.update(part.counts.get(j, {}))
            categories[j] = _frequent_levels(counts)
            if any(j in part.text for part in parts):
                _warn_of_figures(plain.labels[j], counts)
    return Schema(plain.names, tuple(kinds), categories)


def _chosen(schema: Schema, keys: Sequence[Any]) -> set[int]:
    """The positions that ``categorical_features`` gives, by name, by position or as a mask."""
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != schema.n_features:
            raise ValueError(f"As a mask, categorical_features needs {schema.n_features} entries, not {len(keys)}.")
        return set(np.flatnonzero(keys).tolist())
    try:
        return {schema.index(key) for key in keys}
    except (TypeError, ValueError) as error:
        raise type(error)(f"In categorical_features: {error}") from None


def _describe(table: Table, rows: np.ndarray | None, chosen: set[int]) -> _Description:
    result = _Description(table.names, table.shape[1], {}, {}, set())
    if chosen and is_sparse(table.data):
        table = table._replace(data=table.data.tocsc())
    for j in range(table.shape[1]) if isinstance(table.data, list) else chosen:
        column = table.column(j)
        column = column if rows is None else column._replace(values=column.values[rows])
        if column.levels is None and j not in chosen:
            values = column.values
            empty = np.isnan(values[:1]).all() and np.isnan(values).all()
            result.kinds[j] = {} if empty else {str(column.kind): np.fmax.reduce(values[:100]).item()}
            continue
        used = _used_levels(column)
        kinds = dict(classify(level) for level, _ in used)
        kinds.pop(EMPTY, None)
        if j in chosen or (kinds and column.kind == CATEGORY):
            kinds = {CATEGORY: next(iter(kinds.values()), None)}
        elif CATEGORY in kinds:
            result.text.add(j)
        result.kinds[j] = kinds
        if CATEGORY in kinds:
            counts = result.counts[j] = Counter()
            for value, count in used:
                if (level := as_level(value)) is not None:
                    counts[level] += count
    return result


def _used_levels(column: Column) -> list[tuple[Any, int]]:
    codes, levels = column.coded()
    counts = np.bincount(np.add(codes, 1, dtype=np.intp), minlength=len(levels) + 1)[1:]
    return [(level, count) for level, count in zip(levels, counts.tolist(), strict=True) if count]


def _frequent_levels(counts: Counter[Level]) -> tuple[Level, ...]:
    """All levels in order, or the most frequent if they are too many; the others count as unknown."""
    levels = sorted(counts, key=level_order)
    if len(levels) > MAX_LEVELS:
        levels = sorted(sorted(levels, key=counts.__getitem__, reverse=True)[:MAX_LEVELS], key=level_order)
    return tuple(levels)


def _warn_of_figures(label: str, counts: Counter[Level]) -> None:
    """One stray word or a decimal comma makes a reader take numbers for text, and their order would be lost."""
    levels = [str(level) for level, _ in counts.most_common(1000)]
    figures = [level for level in levels if _FIGURES.fullmatch(_MONTH.sub("", level))]
    if len(figures) >= _SUSPECT_LEVELS and len(figures) >= 0.8 * len(levels):
        odd = next((level for level in levels if parse(level, NUMERIC) is None), figures[0])
        warnings.warn(
            f"Column {label!r} is text, so it is used as unordered categories, but it looks like numbers or dates "
            f"(it has {odd!r:.40}). Convert it if it is; if not, list it in categorical_features.",
            stacklevel=2,
        )
