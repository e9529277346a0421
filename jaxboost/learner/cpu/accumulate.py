"""The innermost loop: add each row's cell to the bins that the row falls in."""

# mypy: allow-untyped-defs

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.native import CACHE_LINE, callee, clear, emit_prefetch, prefetch
from jaxboost.learner.cpu.rows import ROWS_AHEAD, first_entry
from jaxboost.learner.cpu.state import Scratch, State

# Cells from one column of byte codes to the next. More than 256, so that the columns' first bins share no cache set.
COLUMN_STRIDE = 264
CLOSE_ROWS = 4
PASS_ROWS = 4096  # their codes and cells stay in L2 between passes
_index = cgutils.intp_t


def cell_width(n_lanes: int) -> int:
    """Pad a cell to what one instruction adds, or to a multiple of the widest."""
    return 2 if n_lanes == 2 else 4 if n_lanes <= 4 else -(-n_lanes // 8) * 8


def max_columns(width: int, bits: int) -> int:
    return 256 // bits if width == 2 else 16 if width == 4 and bits == 8 else 8


def _add_cell(builder, width, source, targets):
    """Emit ``target += source`` for each of the int32 pointers that ``targets()`` yields."""
    # Two lanes take one scalar addition: the low half is the Hessian, which never carries.
    chunk = (_index if width == 2 else ir.VectorType(cgutils.int32_t, min(width, 8))).as_pointer()
    with cgutils.for_range(builder, _index(max(width // 8, 1))) as loop:
        value = builder.load(builder.gep(builder.bitcast(source, chunk), [loop.index]), align=4)
        for target in targets():
            place = builder.gep(builder.bitcast(target, chunk), [loop.index])
            builder.store(builder.add(builder.load(place, align=4), value), place, align=4)


@intrinsic(prefer_literal=True)
def add_cell(typing_context, target, source, width):
    """``target[:width] += source[:width]``, for a constant ``width``."""

    def generate(context, builder, signature, args):
        _add_cell(builder, width.literal_value, args[1], lambda: [args[0]])

    return types.none(target, source, width), generate


@intrinsic(prefer_literal=True)
def _add_rows(typing_context, cells, codes, row_bytes, values, rows, n_rows, n_columns, width, bits):
    """One loop for each number of columns, so that the columns are unrolled and their offsets are constants.

    A row's codes are read as whole words, and a row early: many CPUs let no load pass a store whose address is unknown.
    """
    lanes, code_bits = width.literal_value, bits.literal_value
    stride = COLUMN_STRIDE if code_bits == 8 else 0  # wider codes include their column's offset

    def generate(context, builder, signature, args):
        cells, codes, row_bytes, values, rows, n_rows, n_columns = args[:7]

        def locate(position, ahead):
            row = builder.zext(builder.load(builder.gep(rows, [builder.add(position, _index(ahead))])), _index)
            return [
                builder.gep(p, [builder.mul(row, size)]) for p, size in ((codes, row_bytes), (values, _index(lanes)))
            ]

        def read_ahead(places, position, ahead):
            row_codes, value = locate(position, ahead)
            builder.store(value, places[0])
            for i, place in enumerate(places[1:]):
                word = builder.gep(builder.bitcast(row_codes, _index.as_pointer()), [_index(i)])
                builder.store(builder.load(word, align=1), place)

        def targets(words, count):
            for column in range(count):
                word, shift = divmod(column * code_bits, 64)
                code = builder.and_(builder.lshr(words[word], _index(shift)), _index(2**code_bits - 1))
                yield builder.gep(cells, [builder.mul(builder.add(code, _index(column * stride)), _index(lanes))])

        end = builder.append_basic_block()
        switch = builder.switch(n_columns, end)
        for count in range(1, max_columns(lanes, code_bits) + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(count, builder.block)
            places = [
                cgutils.alloca_once(builder, kind) for kind in [values.type] + -(-count * code_bits // 64) * [_index]
            ]
            read_ahead(places, _index(0), 0)
            with cgutils.for_range(builder, n_rows) as loop:
                far_codes, far_value = locate(loop.index, ROWS_AHEAD)
                emit_prefetch(builder, far_codes, 0)
                emit_prefetch(builder, far_codes, count * code_bits // 8 - 1)
                for offset in range(0, min(4 * lanes, 256), CACHE_LINE):
                    emit_prefetch(builder, far_value, offset)
                value, *words = map(builder.load, places)
                read_ahead(places, loop.index, 1)
                _add_cell(builder, lanes, value, functools.partial(targets, words, count))
            builder.branch(end)
        builder.position_at_end(end)

    return types.none(cells, codes, row_bytes, values, rows, n_rows, n_columns, width, bits), generate


@functools.cache
def dense_kernel(width: int, bits: int) -> Any:
    def accumulate_dense(s: State, w: Scratch, node: int, panel: int, first_shard: int, end_shard: int) -> None:
        """Sum a node's rows in some shards into ``w.cells``, for the features of one panel."""
        n_columns, row_bytes = s.panel_columns[panel], s.panel_row_bytes[panel]
        for shard in range(first_shard, end_shard):
            first, segment = shard * s.shard_rows, shard * s.capacity + node
            codes, values = s.panel_codes + (s.panel_start[panel] + first * row_bytes), s.values + first * width
            rows, size = s.rows + (2 * first + s.segment_start[segment]), s.segment_size[segment]
            for i in range(min(size, ROWS_AHEAD)):
                prefetch(codes + rows[i] * row_bytes)
                prefetch(values + rows[i] * width)
            # Where rows are close together, memory keeps up, and two passes over half the columns stay in L1.
            is_halved = s.panel_is_large[panel] and size * CLOSE_ROWS > s.shard_rows
            step = (n_columns + 1) // 2 if is_halved else n_columns
            for start in range(0, size, PASS_ROWS):
                for j in range(0, n_columns, step):
                    cells, count = w.cells + j * width * COLUMN_STRIDE * (bits == 8), min(step, n_columns - j)
                    n_rows = min(PASS_ROWS, size - start)
                    _add_rows(cells, codes + j * bits // 8, row_bytes, values, rows + start, n_rows, count, width, bits)
        cells, sources, targets = w.cells, s.unpack_from, s.unpack_to
        start, end = s.unpack_offsets[panel], s.unpack_offsets[panel + 1]
        for i in range(start, end):
            add_cell(cells + targets[i] * width, cells + sources[i] * width, width)
        for i in range(start, end):
            clear(cells + sources[i] * width, width)

    return callee(accumulate_dense, width, bits)


@functools.cache
def sparse_kernel(width: int) -> Any:
    def accumulate_sparse(s: State, w: Scratch, node: int, panel: int, first_shard: int, end_shard: int) -> None:
        """The same for a sparse table, where a panel is a range of features."""
        features, n_features = s.panel_features + s.panel_offsets[panel], s.panel_columns[panel]
        low, high = s.bin_offsets[features[n_features - 1]], s.bin_offsets[features[0] + 1]
        cells, entries, total = w.cells, s.entries, w.cells + (high - low) * width
        for shard in range(first_shard, end_shard):
            first, segment = shard * s.shard_rows, shard * s.capacity + node
            rows = s.rows + (2 * first + s.segment_start[segment])
            for i in range(s.segment_size[segment]):
                row = first + rows[i]
                value, end = s.values + row * width, s.indptr[row + 1]
                add_cell(total, value, width)
                at = first_entry(entries, s.indptr[row], end, low)
                while at < end and entries[at] < high:
                    add_cell(cells + (entries[at] - low) * width, value, width)
                    at += 1
        for i in range(n_features):
            feature = features[i]
            bins, stored = cells + s.first_cell[feature] * width, total + width
            for b in range(s.bin_offsets[feature + 1] - s.bin_offsets[feature]):
                add_cell(stored, bins + b * width, width)
            for lane in range(width):
                bins[s.zero_bin[feature] * width + lane] += total[lane] - stored[lane]
            clear(stored, width)
        clear(total, width)

    return callee(accumulate_sparse, width)
