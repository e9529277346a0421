"""Turn the cells that one task has summed into a node's histogram of running sums, a plane per lane."""

# mypy: allow-untyped-defs

import functools
import itertools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.jobs import lock, unlock
from jaxboost.learner.cpu.native import call, callee, clear
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.learner.cpu.vectors import BLOCK, INTEGERS
from jaxboost.simd import shuffle, splat

_index = cgutils.intp_t


def _block_at(builder, pointer, offset):
    return builder.bitcast(builder.gep(pointer, [offset]), INTEGERS.as_pointer())


def _sum_narrow_cells(builder, vectors, carries):
    """From 8 cells of 2 or 4 lanes, laid end to end, to a vector of running sums per lane, and the next carries."""
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [shuffle(builder, a, b, range(odd, 2 * BLOCK, 2)) for odd in (0, 1) for a, b in pairs]
    # Index 8 is a zero. The first two steps stay within 128-bit halves, where shuffles are cheap.
    for indices in ((8, 0, 1, 2, 8, 4, 5, 6), (8, 8, 0, 1, 8, 8, 4, 5), (8, 8, 8, 8, 3, 3, 3, 3)):
        vectors = [builder.add(vector, shuffle(builder, vector, INTEGERS(None), indices)) for vector in vectors]
    totals = [shuffle(builder, vector, vector, [BLOCK - 1] * BLOCK) for vector in vectors]
    return list(map(builder.add, vectors, carries)), list(map(builder.add, totals, carries))


def _sum_wide_cells(builder, vectors, carries):
    """The same for 8 lanes of each cell: add the cells up, then transpose the 8 x 8 block."""
    vectors = list(itertools.accumulate(vectors, builder.add, initial=carries[0]))[1:]
    carry = vectors[-1]
    for low, step in (
        ((0, 8, 1, 9, 4, 12, 5, 13), 2),
        ((0, 1, 8, 9, 4, 5, 12, 13), 2),
        ((0, 1, 2, 3, 8, 9, 10, 11), 4),
    ):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [shuffle(builder, a, b, [i + shift for i in low]) for shift in (0, step) for a, b in pairs]
    return [vectors[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)], [carry]


@intrinsic(prefer_literal=True)
def _cumulate(typing_context, planes, cells, n_cells, n_lanes, keep, width):
    """Add the running sums of ``cells`` to ``planes & keep``. The cells up to the next block must be 0."""
    lanes = width.literal_value
    group, running_sums = (BLOCK, _sum_wide_cells) if lanes >= BLOCK else (lanes, _sum_narrow_cells)

    def generate(context, builder, signature, args):
        planes, cells, n_cells, n_lanes, keep = args[:5]
        plane = builder.and_(builder.add(n_cells, _index(BLOCK - 1)), _index(-BLOCK))
        with cgutils.for_range_slice(builder, _index(0), n_lanes, _index(group)) as (first_lane, _):
            carries = [cgutils.alloca_once_value(builder, INTEGERS(None)) for _ in range(group)]
            with cgutils.for_range_slice(builder, _index(0), plane, _index(BLOCK)) as (first_bin, _):
                source = builder.gep(cells, [builder.add(builder.mul(first_bin, _index(lanes)), first_lane)])
                blocks = [_block_at(builder, source, _index(i * max(lanes, BLOCK))) for i in range(group)]
                vectors = [builder.load(block, align=4) for block in blocks]
                sums, carried = running_sums(builder, vectors, list(map(builder.load, carries)))
                for value, carry in zip(carried, carries):
                    builder.store(value, carry)
                for i, vector in enumerate(sums):
                    lane = builder.add(first_lane, _index(i))
                    with builder.if_then(builder.icmp_signed("<", lane, n_lanes), likely=True):
                        target = _block_at(builder, planes, builder.add(builder.mul(lane, plane), first_bin))
                        kept = builder.and_(builder.load(target), splat(builder, keep, BLOCK))
                        builder.store(builder.add(kept, vector), target)

    return types.none(planes, cells, types.int64, types.int64, types.int32, width), generate


@functools.cache
def build_kernel(width: int) -> Any:
    def build_piece(s: State, w: Scratch, task: int) -> None:
        """Add one piece of a node's rows to one panel of its histogram. Whoever adds the last searches the panel."""
        index = task // s.n_panels if s.by_rows else task % s.n_build_pieces
        piece, panel = s.pieces + 3 * index, task % s.n_panels if s.by_rows else task // s.n_build_pieces
        node = piece[0]
        call(s.accumulate, s, w, node, panel, piece[1], piece[2])
        histogram, gate = s.histograms + s.slot[node] * s.histogram_size, panel * s.n_slots + s.slot[node]
        lock(s, s.panel_locks + gate)
        done = s.pieces_done[gate]
        for i in range(s.panel_offsets[panel], s.panel_offsets[panel + 1]):
            feature = s.panel_features[i]
            cells, n_bins = w.cells + s.first_cell[feature] * width, s.bin_offsets[feature + 1] - s.bin_offsets[feature]
            if node == 0 and i == 0:  # any one feature's bins sum to the root
                for b in range(n_bins):
                    for lane in range(s.n_lanes):
                        s.sums[lane] += cells[b * width + lane]
            if s.tree_features[feature]:
                _cumulate(histogram + s.first_plane[feature], cells + width, n_bins - 1, s.n_lanes, -(done > 0), width)
            clear(cells, n_bins * width)
        is_last = done + 1 == s.n_pieces[node]
        s.pieces_done[gate] = 0 if is_last else done + 1
        unlock(s.panel_locks + gate)
        if is_last and node > 0 and not s.is_distributed:
            call(s.search_panel, s, w, node, panel)

    return callee(build_piece, width)
