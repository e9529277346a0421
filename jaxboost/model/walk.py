"""Walk rows down trees: the way to predict that suits any forest and any number of rows.

Rows are copied block by block into a small float64 buffer, with one line per feature in use. A lane is one row in one
tree. All lanes step together and without branches, so that their loads overlap, and those at a leaf drop out.
Indices are unsigned because Numba tests a signed one for being negative.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxboost.compiling import kernel, subkernel
from jaxboost.model.forest import Forest

LANES = 512
BUFFER_SIZE = 32_768  # values in the buffer, unless one row alone has more
NO_INDICES, NO_INDPTR = np.zeros(0, np.int32), np.zeros(0, np.int64)

NODE = np.dtype(
    [
        ("threshold", np.float64),  # -inf at a categorical split
        ("next", np.int32, 3),  # for a value that goes left, goes right or is missing: a split, or ~leaf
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
    if isinstance(X, np.ndarray):
        by_column = X.flags.fnc
        values = X.ravel("F" if by_column else "C")
        layout = (1, len(X), NO_INDICES, NO_INDPTR) if by_column else (X.shape[1], 1, NO_INDICES, NO_INDPTR)
    else:
        values = X.data.ravel()
        layout = (0, 0, np.require(X.indices, np.int32, "CW"), np.require(X.indptr, np.int64, "CW"))
    values.setflags(False)
    return values, *layout


class Walk(NamedTuple):
    """A forest, laid out for walking. Nodes keep their positions."""

    features: np.ndarray  # (lines,) int64: the features in use
    line_of: np.ndarray  # (d,) uint32: the inverse; the other features share one spare line
    nodes: np.ndarray  # (N,) NODE
    words: np.ndarray  # uint32: empty without categorical splits
    roots: np.ndarray  # (T,) int32: a split, or ~leaf
    value: np.ndarray  # (N, K)


def lay_out(forest: Forest, n_features: int) -> Walk:
    is_split, children = forest.is_split, forest.children()
    features = np.flatnonzero(np.bincount(forest.feature[is_split], minlength=n_features))
    line_of = np.full(n_features, len(features), np.uint32)
    line_of[features] = np.arange(len(features))
    ids = np.arange(len(children), dtype=np.int32)
    ids[~is_split] ^= -1
    nodes = np.zeros(len(children), NODE)
    nodes["threshold"] = np.where(forest.is_categorical, -np.inf, forest.threshold)
    nodes["next"][:, :2] = ids[children]
    nodes["next"][:, 2] = ids[np.where(forest.missing_left, *children.T)]
    nodes["line"] = line_of[forest.feature]
    nodes["first_word"] = np.where(forest.is_categorical, forest.category_offsets[:-1], 0)
    nodes["n_codes"] = 32 * np.diff(forest.category_offsets)
    words, value = np.require(forest.category_words, np.uint32, "CW"), np.require(forest.value, np.float64, "CW")
    return Walk(features, line_of, nodes, words, ids[forest.roots], value)


@subkernel
def load_line(rows, start, count, feature, buffer, first):
    """Copy one feature of ``count`` dense rows to ``buffer[first:]``."""
    values, row_step, column_step, _, _ = rows
    source = start * row_step + feature * column_step
    for i in range(count):
        buffer[uint64(first + i)] = values[uint64(source + i * row_step)]


@subkernel
def load(rows, start, count, features, line_of, buffer, pitch):
    """Set ``buffer[line * pitch + i]`` to row ``start + i``'s value. For sparse rows it must hold zeros before."""
    values, _, _, indices, indptr = rows
    if len(indptr):
        for i in range(count):
            for entry in range(uint64(indptr[start + i]), uint64(indptr[start + i + 1])):
                buffer[uint64(line_of[uint64(indices[entry])] * pitch + i)] += values[entry]
    else:
        for line in range(len(features)):
            load_line(rows, start, count, features[line], buffer, line * pitch)


@subkernel
def unload(rows, start, count, line_of, buffer, pitch):
    """Make the buffer ready for the next `load`."""
    _, _, _, indices, indptr = rows
    for i in range(count if len(indptr) else 0):
        for entry in range(uint64(indptr[start + i]), uint64(indptr[start + i + 1])):
            buffer[uint64(line_of[uint64(indices[entry])] * pitch + i)] = 0.0


@subkernel(forceinline=True)
def side(node, words, x):
    """0 if ``x`` goes left, 1 if it goes right, 2 if it is missing."""
    result = (x > node.threshold) + 2 * (x != x)
    if len(words):
        listed = (x >= 0) & (x < node.n_codes)
        code = np.int64(x if listed else 0.0)
        result -= (words[uint64(node.first_word + (code >> 5))] >> (code & 31)) & listed
    return uint64(result)


@subkernel
def descend(nodes, words, buffer, pitch, row_mask, at, active, n_active):
    """Move the lanes ``active[:n_active]`` from the split ``at[lane]`` to ``~leaf``. A lane's low bits are its row."""
    while n_active:
        n_kept = 0
        for j in range(n_active):
            lane = active[uint64(j)]
            node = nodes[np.uint32(at[lane])]
            reached = node.next[side(node, words, buffer[uint64(node.line * pitch + (lane & row_mask))])]
            at[lane] = reached
            active[uint64(n_kept)] = lane
            n_kept += reached >= 0
        n_active = n_kept


@subkernel
def add_leaves(value, at, first_lane, count, scores, start):
    """Add the values of the leaves that ``count`` lanes have reached to the scores of consecutive rows."""
    if value.shape[1] == 1:
        for i in range(count):
            scores[uint64(start + i), 0] += value[np.uint32(~at[uint64(first_lane + i)]), 0]
    else:
        for i in range(count):
            leaf = np.uint32(~at[uint64(first_lane + i)])
            for k in range(value.shape[1]):
                scores[uint64(start + i), uint64(k)] += value[leaf, uint64(k)]


@kernel
def walk(rows, start, stop, forest, first_tree, last_tree, scores, leaves):
    """For rows ``start:stop``, add the trees' values to ``scores`` or, if that is empty, note their ``leaves``."""
    features, line_of, nodes, words, roots, value = forest
    block = 1
    while block < stop - start and block < LANES // 8 and 2 * block * len(features) <= BUFFER_SIZE:
        block *= 2
    buffer = np.empty((len(features) + 1) * block, np.float64)
    for i in range(len(buffer)):
        buffer[i] = 0.0
    at, active = np.empty(LANES, np.int32), np.empty(LANES, np.uint32)
    for row in range(start, stop, block):
        count = min(block, stop - row)
        load(rows, row, count, features, line_of, buffer, block)
        for tree in range(first_tree, last_tree, LANES // block):
            n_trees, n_active = min(LANES // block, last_tree - tree), 0
            for t in range(n_trees):
                root = roots[tree + t]
                for i in range(count):
                    at[uint64(t * block + i)] = root
                    active[uint64(n_active + i)] = t * block + i
                n_active += count * (root >= 0)
            descend(nodes, words, buffer, block, block - 1, at, active, n_active)
            for t in range(n_trees):
                if len(scores):
                    add_leaves(value, at, t * block, count, scores, row)
                else:
                    for i in range(count):
                        leaves[row + i, tree + t] = ~at[t * block + i]
        unload(rows, row, count, line_of, buffer, block)
