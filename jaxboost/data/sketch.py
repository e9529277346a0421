"""Summarise the numeric columns of one process's rows as a few intervals each, and merge such summaries."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxboost.compiling import kernel
from jaxboost.data.intervals import COUNT, HIGH, cut_merged, cut_sorted
from jaxboost.data.tables import is_sparse
from jaxboost.threads import spread

SAMPLE_ROWS = 2**15
_BLOCK_ENTRIES = 2**19  # sorted in one call

# A task gives its features, their values as the rows of a new array padded with NaN, and the zeros left out of each.
_Task = Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]


class Sketch(NamedTuple):
    """Each feature's values as ascending intervals, feature after feature."""

    sizes: np.ndarray  # (d,) the number of intervals
    intervals: np.ndarray  # (3, sizes.sum()): lowest value, highest value, rows


class _Room:
    """Space for up to ``limits[j]`` intervals of each feature, as the kernels write them."""

    def __init__(self, limits: np.ndarray) -> None:
        self.starts = np.concatenate([[0], np.cumsum(limits)])
        self.intervals = np.zeros((3, self.starts[-1]))
        self.sizes = np.zeros((2, len(limits)), np.int64)

    def fill(self, tasks: list[_Task], n_threads: int) -> None:
        def run(index: int) -> None:
            features, block, zeros = tasks[index]()
            block.sort(axis=1)
            scratch = np.empty(block.shape[1], np.int64)
            cut_sorted(block, features, zeros, self.starts, self.intervals, self.sizes, scratch)

        spread(run, len(tasks), n_threads)

    def sketch(self) -> Sketch:
        used = np.arange(self.starts[-1]) < np.repeat(self.starts[:-1] + self.sizes[0], np.diff(self.starts))
        return Sketch(self.sizes[0], self.intervals.compress(used, axis=1))


def sketch(data: Any, rows: np.ndarray | None, n_rows: int, limits: np.ndarray, n_threads: int) -> Sketch:
    """At most ``limits[j]`` intervals of each feature, from the ``n_rows`` rows ``rows`` (None for all) of ``data``.

    A feature is read from a sample, and again from every row if the sample shows few distinct values. So values that
    fit within the limit each get their own interval, as do rare ones beside a dominant value.
    """
    limits = np.minimum(limits, n_rows)
    room, features = _Room(limits), np.flatnonzero(limits)
    make_tasks = _sparse_tasks if is_sparse(data) else _dense_tasks
    n_sample = max(SAMPLE_ROWS, 16 * int(limits.max()))
    sampled = np.zeros(len(limits), bool)
    if n_rows > 1.5 * n_sample:
        strata = np.arange(n_sample + 1) * n_rows // n_sample  # one row from each, so that no period goes unseen
        sample = np.random.default_rng(0).integers(strata[:-1], strata[1:])
        room.fill(make_tasks(data, sample if rows is None else rows[sample], features, n_threads), n_threads)
        sampled = room.sizes[1] > np.maximum(limits, 255)
        features = features[~sampled[features]]
    if len(features):
        room.fill(make_tasks(data, rows, features, n_threads), n_threads)
    result = room.sketch()
    result.intervals[COUNT, np.repeat(sampled, result.sizes)] *= n_rows / n_sample
    return result


def merge(sketches: list[Sketch], limits: np.ndarray) -> Sketch:
    """At most ``limits[j]`` intervals of each feature from those of all processes, which may overlap."""
    if len(sketches) == 1:
        return sketches[0]
    d = len(limits)
    feature = np.concatenate([np.repeat(np.arange(d), part.sizes) for part in sketches])
    intervals = np.concatenate([part.intervals for part in sketches], axis=1)
    order = np.lexsort((intervals[HIGH], feature))
    feature, (low, high, count) = feature[order], intervals[:, order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (feature[1:] != feature[:-1]) | (high[1:] != high[:-1])
    firsts = np.flatnonzero(is_first)
    low, high, count = np.minimum.reduceat(low, firsts), high[firsts], np.add.reduceat(count, firsts).astype(np.int64)
    bounds, room = np.searchsorted(feature[firsts], np.arange(d + 1)), _Room(limits)
    cut_merged(low, high, count, bounds, room.starts, room.intervals, room.sizes)
    return room.sketch()


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written to, so that a kernel is compiled once for arrays of either sort."""
    view = array.view()
    view.flags.writeable = False
    return view


@kernel
def _transpose(matrix: np.ndarray, rows: np.ndarray, features: np.ndarray, block: np.ndarray) -> None:
    """``block[:] = matrix[rows][:, features].T`` in tiles that stay in cache; no ``rows`` stands for all of them."""
    n = block.shape[1]
    for start in range(0, n, 64):
        for k in range(len(features)):
            j, out = np.uint64(features[k]), block[k]
            for i in range(np.uint64(start), np.uint64(start + 64 if start + 64 < n else n)):
                out[i] = matrix[np.uint64(rows[i]) if len(rows) else i, j]


def _dense_tasks(data: Any, rows: np.ndarray | None, features: np.ndarray, n_threads: int) -> list[_Task]:
    def of_columns(group: np.ndarray) -> Any:
        feature = data[group[0]]
        return group, np.array(feature(slice(None) if rows is None else rows), feature.dtype, ndmin=2), no_zeros

    def of_matrix(group: np.ndarray) -> Any:
        block = np.empty((len(group), n), data.dtype)
        _transpose(read_only(data), np.empty(0, np.int64) if rows is None else rows, group, block)
        return group, block, no_zeros

    no_zeros = np.zeros(len(features), np.int64)
    if isinstance(data, list):
        return [partial(of_columns, features[k : k + 1]) for k in range(len(features))]
    n = len(data) if rows is None else len(rows)
    # Neighbouring features share cache lines, but the blocks of all threads should stay below the size of the codes.
    width = max(_BLOCK_ENTRIES // n, min(16, data.shape[1] // (data.itemsize * n_threads)), 1)
    n_tasks = min(len(features), n_threads * -(-len(features) // (width * n_threads)))
    return [partial(of_matrix, group) for group in np.array_split(features, max(n_tasks, 1))]


def _sparse_tasks(data: Any, rows: np.ndarray | None, features: np.ndarray, n_threads: int) -> list[_Task]:
    def of_columns(group: np.ndarray) -> Any:
        stored = lengths[group]
        block = np.full((len(group), stored.max() + 1), np.nan, data.dtype)
        block[np.arange(block.shape[1]) < stored[:, None]] = columns[:, group].data
        absent = columns.shape[0] - stored
        block[absent > 0, -1] = 0
        return group, block, np.maximum(absent - 1, 0)

    columns = (data if rows is None else data[rows]).tocsc()
    lengths = np.diff(columns.indptr).astype(np.int64)
    size_class = np.ceil(np.log2(lengths[features] + 1)).astype(np.int64)  # within a class, padding at most doubles
    tasks: list[_Task] = []
    for bits in np.unique(size_class)[::-1].tolist():
        members, width = features[size_class == bits], max(_BLOCK_ENTRIES >> bits, 1)
        tasks += [partial(of_columns, members[k : k + width]) for k in range(0, len(members), width)]
    return tasks
