"""Turn the cells that one task has summed into a node's histogram of running sums, a plane per lane."""

# mypy: allow-untyped-defs

import functools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.jobs import lock
from jaxboost.learner.cpu.native import atomic_write, call, callee, clear
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.learner.cpu.vectors import BLOCK, INTEGERS, emit_repeat, shuffle

_index = cgutils.intp_t


def _block_at(builder, pointer, offset):
    return builder.bitcast(builder.gep(pointer, [offset]), INTEGERS.as_pointer())


def _transpose(builder, vectors):
    """From n vectors that hold 8 cells of n lanes, to a vector per lane."""
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(builder, a, b, range(odd, 2 * BLOCK, 2)) for odd in (0, 1) for a, b in pairs]
    return vectors


def _running_sums(builder, vector):
    # Index 8 is a zero. The first two steps stay within 128-bit halves, where shuffles are cheap.
    for indices in ((8, 0, 1, 2, 8, 4, 5, 6), (8, 8, 0, 1, 8, 8, 4, 5), (8, 8, 8, 8, 3, 3, 3, 3)):
        vector = builder.add(vector, shuffle(builder, vector, INTEGERS(None), indices))
    return vector


@intrinsic(prefer_literal=True)
def _cumulate(typing_context, planes, cells, n_cells, n_lanes, keep, width):
    """Add the running sums of ``cells`` to ``planes & keep``."""
    lanes = width.literal_value
    group = min(lanes, BLOCK)

    def generate(context, builder, signature, args):
        planes, cells, n_cells, n_lanes, keep = args[:5]
        plane = builder.and_(builder.add(n_cells, _index(BLOCK - 1)), _index(-BLOCK))
        carries = [cgutils.alloca_once(builder, INTEGERS) for _ in range(group)]
        with cgutils.for_range_slice(builder, _index(0), n_lanes, _index(group)) as (first_lane, _):
            for carry in carries:
                builder.store(INTEGERS(None), carry)
            with cgutils.for_range_slice(builder, _index(0), plane, _index(BLOCK)) as (first_bin, _):
                source = builder.gep(cells, [builder.add(builder.mul(first_bin, _index(lanes)), first_lane)])
                blocks = [_block_at(builder, source, _index(i * max(lanes, BLOCK))) for i in range(group)]
                remaining = emit_repeat(builder, builder.trunc(builder.sub(n_cells, first_bin), cgutils.int32_t))
                is_real = builder.icmp_signed("<", INTEGERS(list(range(BLOCK))), remaining)
                for i, vector in enumerate(_transpose(builder, [builder.load(block, align=4) for block in blocks])):
                    lane = builder.add(first_lane, _index(i))
                    with builder.if_then(builder.icmp_signed("<", lane, n_lanes), likely=True):
                        sums = _running_sums(builder, builder.select(is_real, vector, INTEGERS(None)))
                        carry = builder.load(carries[i])
                        builder.store(builder.add(carry, shuffle(builder, sums, sums, [BLOCK - 1] * BLOCK)), carries[i])
                        target = _block_at(builder, planes, builder.add(builder.mul(lane, plane), first_bin))
                        kept = builder.and_(builder.load(target), emit_repeat(builder, keep))
                        builder.store(builder.add(kept, builder.add(sums, carry)), target)

    return types.none(planes, cells, types.int64, types.int64, types.int32, width), generate


@functools.cache
def build_kernel(width: int) -> Any:
    def build_piece(s: State, w: Scratch, task: int) -> None:
        """Add one piece of a node's rows to one panel of its histogram. Whoever adds the last searches the panel."""
        piece, panel = s.pieces + 3 * (task // s.n_panels), task % s.n_panels
        node = piece[0]
        call(s.accumulate, s, w, node, panel, piece[1], piece[2])
        histogram, gate = s.histograms + s.slot[node] * s.histogram_size, s.slot[node] * s.n_panels + panel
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
        atomic_write(s.panel_locks + gate, 0)
        if is_last and node > 0 and not s.is_distributed:
            call(s.search_panel, s, w, piece[0], panel)

    return callee(build_piece, width)
