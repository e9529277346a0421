"""The numbers that an exported model takes.

An array of numbers goes in as it is, categorical columns included. In a table, a level becomes its code, and a date or
a duration its microseconds.
"""

from typing import Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.data.values import DATETIME, DURATION
from jaxboost.model.forest import Forest

UNITS = {DATETIME: "microseconds since 1970-01-01 UTC", DURATION: "microseconds"}


def keeps_values(schema: Schema, j: int) -> bool:
    return schema.names is None and not any(isinstance(level, str) for level in schema.categories[j])


def level_numbers(schema: Schema, j: int) -> np.ndarray:
    """The ascending numbers that stand for a categorical feature's levels and, last, for any other level."""
    levels = schema.categories[j]
    if not levels or not keeps_values(schema, j):
        return np.arange(len(levels) + 1.0)
    return np.array([*levels, max(levels[-1] + 1, np.nextafter(levels[-1], np.inf))], np.float64)  # type: ignore


def takes_array_as_is(schema: Schema) -> bool:
    """Whether an array of numbers means the same to `Model.predict` and to an exported model."""
    return not UNITS.keys() & schema.kinds and all(keeps_values(schema, j) for j in schema.categories)


def encode(schema: Schema, X: Any) -> Any:
    coded = schema.encode(X)
    if not isinstance(coded, np.ndarray):
        return (X.tocsr() if takes_array_as_is(schema) else coded).astype(np.float64)
    matrix = np.array(coded, np.float64, order="C")
    for j in schema.categories:
        present = ~np.isnan(matrix[:, j])
        matrix[present, j] = level_numbers(schema, j)[matrix[present, j].astype(np.int64)]
    return matrix


def describe(schema: Schema) -> list[dict[str, Any]]:
    columns: list[dict[str, Any]] = [{"name": name, "kind": kind} for name, kind in zip(schema.labels, schema.kinds)]
    for j, column in enumerate(columns):
        if j in schema.categories:
            *numbers, unknown = level_numbers(schema, j).tolist()
            column.update(levels=schema.levels(j), numbers=numbers, unknown=unknown)
        elif column["kind"] in UNITS:
            column["unit"] = UNITS[column["kind"]]
    return columns


def left_masks(forest: Forest, schema: Schema) -> dict[int, np.ndarray]:
    """For each categorical split, whether each code goes left. The last code is that of unknown levels."""
    nodes = np.flatnonzero(forest.is_categorical)
    owner, codes = forest.left_codes(nodes)
    masks = {}
    for node, own in zip(nodes.tolist(), np.split(codes, np.searchsorted(owner, np.arange(1, len(nodes))))):
        masks[node] = np.zeros(len(schema.categories[forest.feature[node]]) + 1, bool)
        masks[node][own[own < len(masks[node])]] = True
    return masks
