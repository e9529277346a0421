"""Turn the cells that one task has summed into a node's histogram of running sums, a plane per lane."""

# mypy: allow-untyped-defs

import functools
import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.search import inherited_span
from jaxboost.learner.cpu.state import State, scratch_of
from jaxboost.learner.cpu.vectors import BLOCK, INTEGERS, integers_at
from jaxboost.native.jobs import Member, lock, unlock
from jaxboost.native.structs import call, callee, clear
from jaxboost.simd import shuffle, splat

HALF = BLOCK // 2
_HALVES, _index = ir.VectorType(cgutils.int32_t, HALF), cgutils.intp_t


def _in_halves(builder, first, second, positions):
    """Shuffle each half of the vectors on its own, which is cheap. Positions 4 to 7 are in ``second``."""
    low = [position + position // HALF * HALF for position in positions]
    return shuffle(builder, first, second, low + [position + HALF for position in low])


def _running_sums(builder, vectors, carry):
    """From 8 cells of 2 or 4 lanes, to a vector of running sums per lane, and the next carry.

    The low halves of ``vectors`` hold the first four cells, and the high halves the others.
    """
    zeros, is_narrow = INTEGERS(None), len(vectors) == 2

    def last_cell(vector):
        return _in_halves(builder, vector, vector, (2, 3, 2, 3)) if is_narrow else vector

    if is_narrow:
        vectors = [builder.add(vector, _in_halves(builder, zeros, vector, (0, 1, 4, 5))) for vector in vectors]
    vectors = list(itertools.accumulate(vectors, lambda before, own: builder.add(own, last_cell(before))))
    totals = last_cell(vectors[-1])
    swapped = shuffle(builder, totals, totals, (4, 5, 6, 7, 0, 1, 2, 3))
    earlier = builder.add(carry, shuffle(builder, zeros, swapped, (0, 1, 2, 3, 12, 13, 14, 15)))
    vectors = [builder.add(vector, earlier) for vector in vectors]
    for _ in range(1 if is_narrow else 2):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [_in_halves(builder, a, b, range(odd, BLOCK, 2)) for odd in (0, 1) for a, b in pairs]
    return vectors, builder.add(carry, builder.add(totals, swapped))


@intrinsic(prefer_literal=True)
def _cumulate(typing_context, planes, plane, cells, n_cells, n_lanes, keep, width):
    """Add the running sums of ``cells`` to ``planes & keep``. ``n_cells`` is a multiple of `BLOCK`."""
    lanes = width.literal_value
    group, step = min(lanes, HALF), max(lanes, HALF)

    def generate(context, builder, signature, args):
        planes, plane, cells, n_cells, n_lanes, keep = args[:6]

        def two_halves(source, offset):
            places = (builder.gep(source, [_index(offset + later)]) for later in (0, HALF * lanes))
            low, high = (builder.load(builder.bitcast(place, _HALVES.as_pointer()), align=4) for place in places)
            return shuffle(builder, low, high, range(BLOCK))

        with cgutils.for_range_slice(builder, _index(0), n_lanes, _index(group)) as (first_lane, _):
            carry = cgutils.alloca_once_value(builder, INTEGERS(None))
            with cgutils.for_range_slice(builder, _index(0), n_cells, _index(BLOCK)) as (first_bin, _):
                source = builder.gep(cells, [builder.add(builder.mul(first_bin, _index(lanes)), first_lane)])
                vectors = [two_halves(source, i * step) for i in range(group)]
                sums, carried = _running_sums(builder, vectors, builder.load(carry))
                builder.store(carried, carry)
                for i, vector in enumerate(sums):
                    lane = builder.add(first_lane, _index(i))
                    with builder.if_then(builder.icmp_signed("<", lane, n_lanes), likely=True):
                        place = builder.gep(planes, [builder.add(builder.mul(lane, plane), first_bin)])
                        target = integers_at(builder, place)
                        kept = builder.and_(builder.load(target), splat(builder, keep, BLOCK))
                        builder.store(builder.add(kept, vector), target)

    return types.none(planes, types.int64, cells, types.int64, types.int64, types.int32, width), generate


@functools.cache
def build_kernel(width: int) -> Any:
    def build_piece(s: State, m: Member, task: int) -> None:
        """Add one piece of a node's rows to one panel of its histogram. Whoever adds the last searches the panel."""
        index = task // s.n_panels if s.by_rows else task % s.n_build_pieces
        piece, panel = s.pieces + 3 * index, task % s.n_panels if s.by_rows else task // s.n_build_pieces
        node, w = piece[0], scratch_of(s, m)
        call(s.accumulate, s, w, node, panel, piece[1], piece[2])
        histogram, gate = s.histograms + s.slot[node] * s.histogram_size, panel * s.n_slots + s.slot[node]
        lock(m, s.panel_locks + gate)
        done = s.pieces_done[gate]
        for i in range(s.panel_offsets[panel], s.panel_offsets[panel + 1]):
            feature = s.panel_features[i]
            cells, n_bins = w.cells + s.first_cell[feature] * width, s.bin_offsets[feature + 1] - s.bin_offsets[feature]
            if node == 0 and i == 0:  # any one feature's bins sum to the root
                for b in range(n_bins):
                    for lane in range(s.n_lanes):
                        s.sums[lane] += cells[b * width + lane]
            first, end = inherited_span(s, node, feature)
            planes, values = histogram + (s.first_plane[feature] + first), cells + (1 + first) * width
            if s.tree_features[feature] and first < end:
                _cumulate(planes, s.plane[feature], values, end - first, s.n_lanes, -(done > 0), width)
            clear(cells, width)
            clear(values, (min(max(end, first + BLOCK), n_bins - 1) - first) * width)
        is_last = done + 1 == s.n_pieces[node]
        s.pieces_done[gate] = 0 if is_last else done + 1
        unlock(s.panel_locks + gate)
        if is_last and node > 0 and not s.is_distributed:
            call(s.search_panel, s, w, node, panel)

    return callee(build_piece, width)
