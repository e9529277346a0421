"""Choose the bins of every feature, so that all processes agree."""

import bisect
from typing import Any

import numpy as np

from jaxboost.data.bins import Binning
from jaxboost.data.inference import Gather
from jaxboost.data.schema import Schema
from jaxboost.data.sketch import Sketch, merge, sketch
from jaxboost.data.tables import is_sparse

MAX_BIN = 65_535
WIDE = 4096  # a table with more columns shares a budget of bins among them
BIN_BUDGET = 2**20
_NONZEROS_PER_BIN = 16
_FINER = 8  # summaries that are to be merged have this many intervals per bin, and no fewer for fewer than 255 bins


def find_binning(
    data: Any, rows: np.ndarray | None, n_rows: int, schema: Schema, max_bin: int, n_threads: int, gather: Gather
) -> Binning:
    """Bins for the ``n_rows`` rows ``rows`` (None for all) of the encoded ``data`` of every process."""
    nonzeros = gather(_count_nonzeros(data, rows) if schema.n_features > WIDE else None)
    limits = np.full(schema.n_features, max_bin) if nonzeros[0] is None else _share(np.sum(nonzeros, 0), max_bin)
    limits[schema.is_categorical] = 0
    finer = _FINER * (max(255 // max_bin, 1) if nonzeros[0] is None else 1)
    local = sketch(data, rows, n_rows, limits * (finer if len(nonzeros) > 1 else 1), n_threads)
    return _binning(merge(gather(local), limits), schema)


def _count_nonzeros(data: Any, rows: np.ndarray | None) -> np.ndarray:
    chosen = slice(None) if rows is None else rows
    if isinstance(data, list):
        return np.array([np.count_nonzero(feature(chosen)) for feature in data])
    if is_sparse(data):
        data = data if rows is None else data[rows]
        return np.bincount(data.indices if data.data.all() else data.indices[data.data != 0], minlength=data.shape[1])
    return (data != 0)[chosen].sum(axis=0)


def _share(nonzeros: np.ndarray, max_bin: int) -> np.ndarray:
    """Bins in proportion to each feature's non-zeros, with as high a floor as the budget allows."""

    def limits(floor: int) -> np.ndarray:
        return np.minimum(np.maximum(nonzeros // _NONZEROS_PER_BIN, floor), np.minimum(nonzeros + 1, max_bin))

    budget = max(BIN_BUDGET, nonzeros.sum() // _NONZEROS_PER_BIN)
    least = 3  # negative, zero, positive
    return limits(least + bisect.bisect_right(range(least + 1, max_bin + 1), budget, key=lambda f: limits(f).sum()))


def _midway(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Edges with ``below <= edge < above``, or ``below`` itself where no float lies between the two."""
    largest = np.finfo(np.float64).max
    with np.errstate(under="ignore"):
        middle = np.clip(below, -largest, largest) / 2 + np.clip(above, -largest, largest) / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _binning(merged: Sketch, schema: Schema) -> Binning:
    n_values = np.maximum(merged.sizes, 1)
    for j, levels in schema.categories.items():
        n_values[j] = len(levels) + 1
    offsets = np.concatenate([[0], np.cumsum(n_values + 1)])
    upper = np.arange(offsets[-1]) - np.repeat(offsets[:-1] + 0.5, n_values + 1)  # between the codes of categories
    low, high, _ = merged.intervals
    first = np.cumsum(merged.sizes) - merged.sizes
    upper[np.arange(len(low)) + np.repeat(offsets[:-1] + 1 - first, merged.sizes)] = _midway(high, np.roll(low, -1))
    upper[offsets[:-1]], upper[offsets[1:] - 1] = -np.inf, np.inf
    zero_bin = np.add.reduceat(upper < 0, offsets[:-1], dtype=np.int32)
    return Binning(offsets, upper, schema.is_categorical.copy(), zero_bin)
