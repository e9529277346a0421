"""Look up the bin of every entry of a table."""

from typing import Any

import numpy as np

from jaxboost.compiling import kernel, subkernel
from jaxboost.data.bins import Binning, Bins, SparseCodes
from jaxboost.data.sketch import read_only
from jaxboost.data.tables import is_sparse
from jaxboost.threads import spread

_TASK_ROWS, _TASK_FEATURES, _TASK_ENTRIES = 2**16, 32, 2**18
_TILE = 256  # rows that are searched together


def assign_bins(data: Any, n_rows: int, binning: Binning, n_threads: int) -> Bins:
    """The bins of encoded ``data``: a float matrix, CSR, or a list of features."""
    if is_sparse(data):
        return Bins(binning, _sparse_codes(data, binning, n_threads))
    d, offsets, upper = binning.n_features, binning.offsets, binning.upper
    codes = np.empty((d, n_rows), np.uint8 if binning.n_bins.max() <= 256 else np.uint16)
    width = 1 if isinstance(data, list) else _TASK_FEATURES
    height = min(_TASK_ROWS, max(_TILE, -(-n_rows // n_threads))) if width > 1 else _TASK_ROWS
    n_groups = -(-d // width)

    def run(index: int) -> None:
        start, j = index // n_groups * height, index % n_groups * width
        stop = min(start + height, n_rows)
        if isinstance(data, list):
            piece = read_only(np.ascontiguousarray(data[j](slice(start, stop)), np.float64)[:, None])
            _fill_dense(piece, 0, stop - start, 0, 1, offsets[j:], upper, codes[j : j + 1, start:stop])
        else:
            _fill_dense(read_only(data), start, stop, j, min(j + width, d), offsets, upper, codes)

    spread(run, n_groups * -(-n_rows // height), n_threads)
    return Bins(binning, codes)


@subkernel
def _search(values: np.ndarray, tree: np.ndarray, depth: int, nodes: np.ndarray, out: np.ndarray) -> None:
    """Descend two levels per pass over the values, so that no step branches or waits for the one before it."""
    a, b, c = tree[1], tree[2], tree[3]
    for i in range(len(out)):
        nodes[i] = 4 + (a < values[i]) + (b < values[i]) + (c < values[i])
    for _ in range(depth // 2 - 1):
        for i in range(len(out)):
            k, value = nodes[i], values[i]
            k += k + np.uint64(tree[k] < value)
            nodes[i] = k + k + np.uint64(tree[k] < value)
    for i in range(len(out)):
        out[i] = np.int64(nodes[i]) - (1 << depth) + (values[i] == values[i])


@kernel
def _fill_dense(
    matrix: np.ndarray,
    start: int,
    stop: int,
    first: int,
    last: int,
    offsets: np.ndarray,
    upper: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Write ``codes[first:last, start:stop]``, by search trees of edges where node k has the children 2k and 2k + 1."""
    roots, depths = np.empty(last - first + 1, np.int64), np.empty(last - first, np.int64)
    roots[0] = 0
    for f, j in enumerate(range(first, last)):
        depth = 2
        while 1 << depth < offsets[j + 1] - offsets[j] - 1:
            depth += 2
        depths[f], roots[f + 1] = depth, roots[f] + (1 << depth)
    trees, values, nodes = np.empty(roots[-1], np.float64), np.empty(_TILE, np.float64), np.empty(_TILE, np.uint64)
    for f, j in enumerate(range(first, last)):
        for level in range(depths[f]):
            for k in range(1 << level):
                edge = offsets[j] + ((2 * k + 1) << (depths[f] - 1 - level))
                trees[roots[f] + (1 << level) + k] = upper[edge] if edge < offsets[j + 1] else np.inf
    for top in range(start, stop, _TILE):
        n = _TILE if top + _TILE < stop else stop - top
        for f, j in enumerate(range(first, last)):
            for i in range(n):
                values[i] = matrix[np.uint64(top + i), np.uint64(j)]
            _search(values, trees[roots[f] :], depths[f], nodes, codes[j][top : top + n])


def _sparse_codes(matrix: Any, binning: Binning, n_threads: int) -> SparseCodes:
    n = matrix.shape[0]
    indptr, indices, values = matrix.indptr.astype(np.int64), read_only(matrix.indices), read_only(matrix.data)
    cuts = np.unique([0, *np.searchsorted(indptr, np.arange(0, indptr[-1], _TASK_ENTRIES)), n])
    cells, lengths = np.empty(indptr[-1], np.uint32), np.zeros(n + 1, np.int64)
    kept = [cells[:0]] * len(cuts)

    def run(index: int) -> None:
        start, stop = cuts[index : index + 2]
        bounds, out = indptr[start : stop + 1], cells[indptr[start] :]
        size = _fill_sparse(
            bounds, indices, values, binning.offsets, binning.upper, binning.zero_bin, out, lengths[start + 1 :]
        )
        kept[index] = out[:size]

    spread(run, len(cuts) - 1, n_threads)
    ends = np.cumsum(lengths)
    return SparseCodes(ends, cells if ends[-1] == len(cells) else np.concatenate(kept))


@kernel
def _fill_sparse(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    upper: np.ndarray,
    zero_bin: np.ndarray,
    cells: np.ndarray,
    lengths: np.ndarray,
) -> int:
    """Write the cells outside the zero bins and the number in each row; return the number in all."""
    size = 0
    for row in range(len(indptr) - 1):
        before = size
        for entry in range(indptr[row], indptr[row + 1]):
            j, value = indices[entry], values[entry]
            cell, n = offsets[j], offsets[j + 1] - offsets[j] - 1
            while n > 1:  # the last bin whose bound is below the value, or the missing bin
                half = n >> 1
                cell += half * (upper[np.uint64(cell + half)] < value)
                n -= half
            cell += value == value
            cells[size] = cell
            size += cell != offsets[j] + zero_bin[j]
        lengths[row] = size - before
    return size
