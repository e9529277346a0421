"""Walk rows down trees: the way to predict that suits any forest and any number of rows.

Rows are copied block by block into a small float64 buffer, with one line per feature in use. A lane is one row in one
tree. All lanes step together and without branches, so that their loads overlap. A lane's place is twice its node, plus
1 at a split. Indices are unsigned because Numba tests a signed one for being negative.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy import ndarray

from jaxboost.compiling import kernel, subkernel
from jaxboost.model.forest import Forest

LANES = 512
BUFFER_SIZE = 32_768  # values in the buffer, unless one row alone has more
piece = functools.partial(subkernel, _nrt=False)  # it allocates nothing, so threads need not count references
NO_INDICES, NO_INDPTR = np.zeros(0, np.int32), np.zeros(0, np.int64)

NODE = np.dtype(
    [
        ("threshold", np.float64),  # -inf at a categorical split
        ("next", np.uint32, 3),  # the place for a value that goes left, goes right or is missing; a leaf's own
        ("line", np.uint32),
        ("first_word", np.uint32),
        ("n_codes", np.uint32),  # the bits in the node's words
    ],
    align=True,
)


def rows_of(X: Any) -> tuple:
    """A dense or CSR matrix as ``(values, row_step, column_step, indices, indptr)``; the last two are empty if dense.

    With this one form, a kernel is compiled for each float type and no more.
    """
    if isinstance(X, ndarray):
        by_column = X.flags.fnc
        values = X.ravel("F" if by_column else "C")
        layout = (1, len(X), NO_INDICES, NO_INDPTR) if by_column else (X.shape[1], 1, NO_INDICES, NO_INDPTR)
    else:
        values = X.data.ravel()
        layout = (0, 0, np.require(X.indices, np.int32, ["C", "W"]), np.require(X.indptr, np.int64, ["C", "W"]))
    values.setflags(write=False)
    return values, *layout


class Walk(NamedTuple):
    """A forest, laid out for walking. Nodes keep their positions."""

    features: ndarray  # (lines,) int64: the features in use
    line_of: ndarray  # (d,) uint32: the inverse; the other features share one spare line
    nodes: ndarray  # (N,) NODE
    words: ndarray  # uint32: empty without categorical splits
    roots: ndarray  # (T,) uint32: places
    value: ndarray  # (N, K)


def lay_out(forest: Forest, n_features: int) -> Walk:
    is_split, children = forest.is_split, forest.children()
    features = np.flatnonzero(np.bincount(forest.feature[is_split], minlength=n_features))
    line_of = np.full(n_features, len(features), np.uint32)
    line_of[features] = np.arange(len(features))
    places = (2 * np.arange(len(children)) + is_split).astype(np.uint32)
    nodes = np.zeros(len(children), NODE)
    nodes["threshold"] = np.where(forest.is_categorical, -np.inf, forest.threshold)
    nodes["next"][:, :2] = places[children]
    nodes["next"][:, 2] = places[np.where(forest.missing_left, *children.T)]
    nodes["line"] = line_of[forest.feature] * is_split
    nodes["first_word"] = np.where(forest.is_categorical, forest.category_offsets[:-1], 0)
    nodes["n_codes"] = 32 * np.diff(forest.category_offsets)
    words, value = (
        np.require(forest.category_words, np.uint32, ["C", "W"]),
        np.require(forest.value, np.float64, ["C", "W"]),
    )
    return Walk(features, line_of, nodes, words, places[forest.roots], value)


@piece
def load_line(rows: tuple, start: int, count: int, feature: int, line: ndarray) -> None:
    """Copy one feature of ``count`` dense rows to ``line``."""
    values, row_step, column_step, _, _ = rows
    source = start * row_step + feature * column_step
    for i in range(count):
        line[uint64(i)] = values[uint64(source + i * row_step)]


@piece
def load(rows: tuple, start: int, count: int, features: ndarray, line_of: ndarray, buffer: ndarray, pitch: int) -> None:
    """Set ``buffer[line * pitch + i]`` to row ``start + i``'s value. For sparse rows it must hold zeros before."""
    values, _, _, indices, indptr = rows
    if len(indptr):
        for i in range(count):
            for entry in range(uint64(indptr[start + i]), uint64(indptr[start + i + 1])):
                buffer[uint64(line_of[uint64(indices[entry])] * pitch + i)] += values[entry]
    else:
        for line in range(len(features)):
            load_line(rows, start, count, features[line], buffer[line * pitch :])


@piece
def unload(rows: tuple, start: int, count: int, line_of: ndarray, buffer: ndarray, pitch: int) -> None:
    """Make the buffer ready for the next `load`."""
    _, _, _, indices, indptr = rows
    for i in range(count if len(indptr) else 0):
        for entry in range(uint64(indptr[start + i]), uint64(indptr[start + i + 1])):
            buffer[uint64(line_of[uint64(indices[entry])] * pitch + i)] = 0.0


@piece(forceinline=True)
def side(node: Any, words: ndarray, x: float) -> int:
    """0 if ``x`` goes left, 1 if it goes right, 2 if it is missing."""
    result = (x > node.threshold) + 2 * (x != x)
    if len(words):
        listed = (x >= 0) & (x < node.n_codes)
        code = np.int64(x if listed else 0.0)
        result -= (words[uint64(node.first_word + (code >> 5))] >> (code & 31)) & listed
    return uint64(result)


@piece
def descend(
    nodes: ndarray,
    words: ndarray,
    buffer: ndarray,
    pitch: int,
    row_mask: int,
    at: ndarray,
    n_lanes: int,
    scratch: tuple,
) -> None:
    """Move each lane from its place ``at[lane]`` to a leaf, and put that node there. A lane's low bits are its row."""
    lanes, places = scratch[0], scratch[1]
    for j in range(n_lanes):
        lanes[uint64(j)], places[uint64(j)] = j, at[uint64(j)]
    while n_lanes:
        n_moving = 0
        for j in range(uint64(n_lanes)):
            node = nodes[uint64(places[j] >> 1)]
            place = node.next[side(node, words, buffer[uint64(node.line * pitch + (lanes[j] & row_mask))])]
            places[j] = place
            n_moving += place & 1
        if 2 * n_moving <= n_lanes:  # dropping the lanes that have arrived costs as much as a step
            n_kept = uint64(0)
            for j in range(uint64(n_lanes)):
                lane, place = lanes[j], places[j]
                at[lane], lanes[n_kept], places[n_kept] = place >> 1, lane, place
                n_kept += uint64(place & 1)
            n_lanes = n_moving


@piece
def add_leaves(value: ndarray, at: ndarray, count: int, scores: ndarray, start: int) -> None:
    """Add the values of the leaves ``at[:count]`` to the scores of consecutive rows."""
    if value.shape[1] == 1:
        for i in range(count):
            scores[uint64(start + i), 0] += value[at[uint64(i)], 0]
    else:
        for i in range(count):
            leaf = at[uint64(i)]
            for k in range(uint64(value.shape[1])):
                scores[uint64(start + i), k] += value[leaf, k]


@kernel
def walk(
    rows: tuple, start: int, stop: int, forest: tuple, first_tree: int, last_tree: int, scores: ndarray, leaves: ndarray
) -> None:
    """For rows ``start:stop``, add the trees' values to ``scores`` or, if that is empty, note their ``leaves``."""
    features, line_of, nodes, words, roots, value = forest
    block: Any = np.int64(1)
    while 2 * block <= stop - start and block < LANES // 8 and 2 * block * len(features) <= BUFFER_SIZE:
        block *= 2
    buffer, lanes = np.empty((len(features) + 1) * block, np.float64), np.empty(3 * LANES, np.uint32)
    for i in range(len(buffer)):  # np.zeros is slow to compile
        buffer[i] = 0.0
    at, scratch = lanes[:LANES], (lanes[LANES : 2 * LANES], lanes[2 * LANES :])
    for row in range(start, stop, block):
        count = min(block, stop - row)
        load(rows, row, count, features, line_of, buffer, block)
        for tree in range(first_tree, last_tree, LANES // block):
            n_trees = min(LANES // block, last_tree - tree)
            for t in range(n_trees):
                for i in range(block):
                    at[uint64(t * block + i)] = roots[tree + t]
            descend(nodes, words, buffer, block, block - 1, at, n_trees * block, scratch)
            for t in range(n_trees):
                if len(scores):
                    add_leaves(value, at[t * block :], count, scores, row)
                else:
                    for i in range(count):
                        leaves[row + i, tree + t] = at[t * block + i]
        unload(rows, row, count, line_of, buffer, block)
