"""Lay a table out for summing: panels of row-major codes whose histogram fits the L1 cache."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from jaxboost.compiling import kernel
from jaxboost.data.bins import Bins, SparseCodes
from jaxboost.learner.cpu.accumulate import COLUMN_STRIDE, dense_kernel, pass_columns, sparse_kernel
from jaxboost.learner.cpu.state import State
from jaxboost.learner.cpu.vectors import BLOCK
from jaxboost.memory import CACHE_LINE
from jaxboost.native.structs import address_of
from jaxboost.threads import spread

L1_BYTES = 32 * 1024
CACHED_TABLE_BYTES = 4 * 2**20
SPARSE_PANEL_BYTES = 4 * 2**20
MIN_COLUMNS = 4  # fewer would spend more on fetching the rows than the cache saves
PACKED_BYTES = 16 * 1024  # the most that the cells of one packed column may take
ROWS_PER_JOINT_VALUE = 64  # with fewer rows, unpacking would cost more than packing saves
MAX_PACKED_BINS = 64
ROW_SHARING_ROWS = 2**15  # with fewer rows, threads share the work by panels, so each wants one
COPY_ROWS = 2**16


@dataclass
class Column:
    """The codes of one feature, or of the joint values that several features with few bins take."""

    codes: np.ndarray
    features: list[int]
    n_cells: int
    bins: np.ndarray | None = None  # packed: (n_cells, features), what each joint value stands for
    offset: int = 0  # added to its codes in a panel


@kernel(_nrt=False)
def _join(first: np.ndarray, second: np.ndarray, joint: np.ndarray, code_of: np.ndarray, limit: int) -> int:
    """Number the pairs of two columns as they first occur. Gives their number, or stops with 0 past the limit."""
    count = 0
    for row in range(len(first)):
        pair = np.uint64(first[row]) * np.uint64(MAX_PACKED_BINS) + np.uint64(second[row])
        if code_of[pair] < 0:
            if count == limit:
                return 0
            code_of[pair] = count
            count += 1
        joint[row] = code_of[pair]
    return count


def _joined(column: Column, other: Column, limit: int) -> Column | None:
    codes, code_of = np.empty_like(column.codes), np.full(256 * MAX_PACKED_BINS, -1, np.int16)
    if not (count := _join(column.codes, other.codes, codes, code_of, limit)):
        return None
    pairs = np.flatnonzero(code_of >= 0)
    first, second = np.divmod(pairs[np.argsort(code_of[pairs])], MAX_PACKED_BINS)
    bins = np.column_stack([first if column.bins is None else column.bins[first], second])
    return Column(codes, column.features + other.features, count, bins)


def _pack(columns: list[Column], limit: int) -> list[Column]:
    """Join columns, fewest bins first, while they take at most ``limit`` joint values."""
    packed: list[Column] = []
    few = [column for column in columns if column.n_cells <= min(limit // 2, MAX_PACKED_BINS)]
    for column in sorted(few, key=lambda column: column.n_cells):
        if packed and (joined := _joined(packed[-1], column, limit)):
            packed[-1] = joined
        else:
            packed.append(column)
    return packed + [column for column in columns if column.n_cells > min(limit // 2, MAX_PACKED_BINS)]


def _divide(columns: list[Column], width: int, passes: int, wanted: int) -> list[list[Column]]:
    """Panels of so many ``passes`` that each fit the L1 cache, about equal in columns, for ``wanted`` threads."""
    size = 4 * width * sum(min(column.n_cells, 256) for column in columns)
    fewest = -(-len(columns) // pass_columns(width))
    for_speed = -(-max(-(-size // L1_BYTES), fewest) // wanted) * wanted
    n_passes = max(fewest, min(for_speed, len(columns) // MIN_COLUMNS))
    n_panels = -(-n_passes // passes)
    panels: list[list[Column]] = []
    for first in range(n_panels):
        panels.append([])
        for column in columns[first::n_panels]:
            if sum(other.n_cells for other in panels[-1]) + column.n_cells > 2**16:  # what a wide code can address
                panels.append([])
            panels[-1].append(column)
    return panels


def _place_cells(s: State, panels: list[list[Column]], n_bins: list[int], is_narrow: bool) -> int:
    """Give each column its cells in the scratch, and each packed feature cells to unpack to. Gives the most cells."""
    first_cell, n_cells = np.zeros(s.n_features, np.int64), 0
    sources, targets, unpack_offsets = [np.zeros(0, int)], [np.zeros(0, int)], [0]
    for panel in panels:
        *places, end = accumulate((COLUMN_STRIDE if is_narrow else column.n_cells for column in panel), initial=0)
        for column, place in zip(panel, places):
            first_cell[column.features[0]], column.offset = place, 0 if is_narrow else place
            if column.bins is not None:
                for feature in column.features:
                    first_cell[feature], end = end, end + n_bins[feature]
                sources.append(np.repeat(place + np.arange(column.n_cells), len(column.features)))
                targets.append((first_cell[column.features] + column.bins).ravel())
        unpack_offsets.append(sum(map(len, sources)))
        n_cells = max(n_cells, end)
    s.update(unpack_offsets=unpack_offsets, unpack_from=np.concatenate(sources), unpack_to=np.concatenate(targets))
    s.first_cell = first_cell
    return n_cells


@kernel(_nrt=False)
def _interleave(column: np.ndarray, panel: np.ndarray, position: int, offset: int) -> None:
    for row in range(len(column)):
        panel[row, np.uint64(position)] = column[row] + offset


def _copy_codes(s: State, panels: list[list[Column]], dtype: np.dtype) -> None:
    # A row of a power of two bytes lies in one cache line. Summing reads a word and some rows more than it uses.
    row_bytes = [dtype.itemsize << (len(panel) - 1).bit_length() for panel in panels]
    starts = -(-s.n_shards * s.shard_rows // CACHE_LINE) * CACHE_LINE * np.cumsum([0, *row_bytes])
    s.update(panel_start=starts, panel_row_bytes=row_bytes, panel_columns=list(map(len, panels)))
    s.allocate(panel_codes=starts[-1] + CACHE_LINE)

    def copy(task: int) -> None:
        block, p = divmod(task, len(panels))
        rows = slice(block * COPY_ROWS, (block + 1) * COPY_ROWS)
        target = s.panel_codes[starts[p] : starts[p + 1]].reshape(-1, row_bytes[p]).view(dtype)[rows]
        for position, column in enumerate(panels[p]):
            _interleave(column.codes[rows], target, position, column.offset)

    spread(copy, len(panels) * -(-s.n_rows // COPY_ROWS), s.n_threads if s.n_rows > COPY_ROWS else 1)


def _lay_out_dense(s: State, codes: np.ndarray, n_bins: list[int]) -> tuple[list[list[int]], int]:
    limit = min(256, PACKED_BYTES // (4 * s.width), s.n_rows // ROWS_PER_JOINT_VALUE)
    columns = _pack([Column(codes[j], [j], n_bins[j]) for j in np.flatnonzero(s.usable).tolist()], limit)
    # With narrow cells and a table beyond the caches, fetching a row costs most, so two passes share each fetch.
    is_fetch_bound = s.width <= 4 and s.n_rows * (len(columns) * codes.itemsize + 4 * s.width) > CACHED_TABLE_BYTES
    panels = _divide(columns, s.width, 2 if is_fetch_bound else 1, s.n_threads if s.n_rows < ROW_SHARING_ROWS else 1)
    n_cells = _place_cells(s, panels, n_bins, codes.itemsize == 1)
    _copy_codes(s, panels, codes.dtype)
    s.update(row_cost=len(columns) * -(-s.width // 8), accumulate=address_of(dense_kernel(s.width, 8 * codes.itemsize)))
    return [[feature for column in panel for feature in column.features] for panel in panels], n_cells


def _lay_out_sparse(s: State) -> tuple[list[list[int]], int]:
    """Ranges of features with about equal numbers of bins. The table itself is read as it is."""
    offsets = s.bin_offsets
    n_panels = s.n_threads * -(-4 * s.width * int(offsets[-1]) // (SPARSE_PANEL_BYTES * s.n_threads))
    cuts = np.unique(np.searchsorted(offsets, np.linspace(0, offsets[-1], n_panels + 1)))
    s.update(panel_columns=np.diff(cuts), first_cell=offsets[:-1] - np.repeat(offsets[cuts[:-1]], np.diff(cuts)))
    s.update(row_cost=4 * len(s.entries) // max(s.n_rows, 1) + 1, accumulate=address_of(sparse_kernel(s.width)))
    return [panel.tolist() for panel in np.split(np.arange(s.n_features), cuts[1:-1])], np.diff(offsets[cuts]).max()


def lay_out(s: State, bins: Bins) -> int:
    """Set the state's panels and the shape of its histograms. Gives the number of cells that a thread needs."""
    n_bins = bins.binning.n_bins
    if isinstance(bins.codes, SparseCodes):
        panels, n_cells = _lay_out_sparse(s)
    else:
        panels, n_cells = _lay_out_dense(s, np.ascontiguousarray(bins.codes), n_bins.tolist())
    s.update(n_panels=len(panels), panel_offsets=np.cumsum([0] + list(map(len, panels))))
    # From the last cell to the first: a feature is cleared before the one below it reads past its own end.
    s.panel_features = np.concatenate([[], *(np.take(panel, np.argsort(-s.first_cell[panel])) for panel in panels)])
    # In feature order, not panel order: processes pack their own rows differently, and must still sum alike.
    plane = -(-(n_bins - 1) // BLOCK) * BLOCK
    ends = np.cumsum(np.concatenate([[0], plane * s.usable * s.n_lanes]))
    s.update(plane=plane, first_plane=ends, histogram_size=ends[-1])
    return n_cells + BLOCK
