"""The innermost loop: add each row's cell to the bins that the row falls in."""

# mypy: allow-untyped-defs

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.rows import BLOCK_ROWS, first_entry, segment_rows
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.memory import CACHE_LINE
from jaxboost.native.structs import callee, clear, emit_prefetch, prefetch

# Cells from one column of byte codes to the next. More than 256, so that the columns' first bins share no cache set.
COLUMN_STRIDE = 264
ROWS_AHEAD = 24  # how early a row is fetched
REGISTERS = 12  # vector registers to spare
_index = cgutils.intp_t


def cell_width(n_lanes: int) -> int:
    """Pad a cell to what one instruction adds, or to a multiple of the widest."""
    return 2 if n_lanes == 2 else 4 if n_lanes <= 4 else -(-n_lanes // 8) * 8


def pass_columns(width: int) -> int:
    """The most columns that one pass over the rows adds to."""
    return 16 if width == 2 else 8


def _cell_adder(builder, width, source):
    """A function that emits ``target += source`` for a cell at ``target``. A cell that fits registers is read once."""
    # Two lanes take one scalar addition: the low half is the Hessian, which never carries.
    chunk = (_index if width == 2 else ir.VectorType(cgutils.int32_t, min(width, 8))).as_pointer()
    n_chunks = max(width // 8, 1)

    def chunk_at(cell, index):
        return builder.gep(builder.bitcast(cell, chunk), [index])

    def add(place, value):
        builder.store(builder.add(builder.load(place, align=4), value), place, align=4)

    held = [builder.load(chunk_at(source, _index(i)), align=4) for i in range(n_chunks) if n_chunks <= REGISTERS]

    def add_to(target):
        for i, value in enumerate(held):
            add(chunk_at(target, _index(i)), value)
        if not held:
            with cgutils.for_range(builder, _index(n_chunks)) as loop:
                add(chunk_at(target, loop.index), builder.load(chunk_at(source, loop.index), align=4))

    return add_to


@intrinsic(prefer_literal=True)
def add_cell(typing_context, target, source, width):
    """``target[:width] += source[:width]``, for a constant ``width``."""

    def generate(context, builder, signature, args):
        _cell_adder(builder, width.literal_value, args[1])(args[0])

    return types.none(target, source, width), generate


@intrinsic(prefer_literal=True)
def _add_rows(
    typing_context, cells, codes, row_bytes, values, rows, n_rows, n_columns, later_codes, later, width, bits
):
    """Add ``rows`` to the cells of some columns, and meanwhile fetch the ``later_codes`` of as many ``later`` rows.

    There is a loop for each number of columns, so that the columns are unrolled and their offsets are constants.
    A row's codes are read as whole words, and a row early: many CPUs let no load pass a store whose address is unknown.
    """
    lanes, code_bits = width.literal_value, bits.literal_value
    stride = COLUMN_STRIDE if code_bits == 8 else 0  # wider codes include their column's offset

    def generate(context, builder, signature, args):
        cells, codes, row_bytes, values, rows, n_rows, n_columns, later_codes, later = args[:9]

        def locate(table, size, rows, position, ahead=0):
            row = builder.load(builder.gep(rows, [builder.add(position, _index(ahead))]))
            return builder.gep(table, [builder.mul(builder.zext(row, _index), size)])

        def read(position, ahead, n_words):
            words = builder.bitcast(locate(codes, row_bytes, rows, position, ahead), _index.as_pointer())
            value = locate(values, _index(lanes), rows, position, ahead)
            return [value] + [builder.load(builder.gep(words, [_index(i)]), align=1) for i in range(n_words)]

        def emit_loop(count):
            n_words = -(-count * code_bits // 64)
            carried = [cgutils.alloca_once_value(builder, item) for item in read(_index(0), 0, n_words)]
            with cgutils.for_range(builder, n_rows) as loop:
                emit_prefetch(builder, locate(later_codes, row_bytes, later, loop.index))
                later_value = locate(values, _index(lanes), rows, loop.index, ROWS_AHEAD)
                for lane in range(0, min(lanes, 64), CACHE_LINE // 4):
                    emit_prefetch(builder, builder.gep(later_value, [_index(lane)]))
                value, *words = map(builder.load, carried)
                for item, variable in zip(read(loop.index, 1, n_words), carried):
                    builder.store(item, variable)
                add_to = _cell_adder(builder, lanes, value)
                for column in range(count):
                    word, shift = divmod(column * code_bits, 64)
                    code = builder.and_(builder.lshr(words[word], _index(shift)), _index(2**code_bits - 1))
                    add_to(builder.gep(cells, [builder.mul(builder.add(code, _index(column * stride)), _index(lanes))]))

        end = builder.append_basic_block()
        switch = builder.switch(n_columns, end)
        for count in range(1, pass_columns(lanes) + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(count, builder.block)
            emit_loop(count)
            builder.branch(end)
        builder.position_at_end(end)

    return types.none(
        cells, codes, row_bytes, values, rows, n_rows, n_columns, later_codes, later, width, bits
    ), generate


@functools.cache
def dense_kernel(width: int, bits: int) -> Any:
    column_size, one_pass = COLUMN_STRIDE * width if bits == 8 else 0, pass_columns(width)

    def accumulate_dense(s: State, w: Scratch, node: int, panel: int, first_shard: int, end_shard: int) -> None:
        """Sum a node's rows in some shards into ``w.cells``, for the features of one panel.

        A large panel takes two passes over each block of rows, so that the cells of a pass stay in L1. Memory is busy
        in both: the first fetches the block's derivatives, and the second the next block's codes.
        """
        n_columns, row_bytes = s.panel_columns[panel], s.panel_row_bytes[panel]
        step = n_columns if n_columns <= one_pass else (n_columns + 1) // 2
        for shard in range(first_shard, end_shard):
            first, rows, size = (
                shard * s.shard_rows,
                segment_rows(s, node, shard),
                s.segment_size[shard * s.capacity + node],
            )
            codes, values = s.panel_codes + (s.panel_start[panel] + first * row_bytes), s.values + first * width
            for i in range(min(size, ROWS_AHEAD)):
                prefetch(codes + rows[i] * row_bytes)
                prefetch(values + rows[i] * width)
            n_blocks = -(-size // BLOCK_ROWS)
            for block in range(n_blocks):
                start, end = size * block // n_blocks, size * (block + 1) // n_blocks
                later_codes, later = codes, rows + (start + ROWS_AHEAD)
                for j in range(0, n_columns, step):
                    if j and end < size:
                        later = rows + end
                    elif j and shard + 1 < end_shard:
                        later_codes, later = codes + s.shard_rows * row_bytes, segment_rows(s, node, shard + 1)
                    cells, own, count = w.cells + j * column_size, codes + j * bits // 8, min(step, n_columns - j)
                    _add_rows(
                        cells, own, row_bytes, values, rows + start, end - start, count, later_codes, later, width, bits
                    )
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
            rows, size = segment_rows(s, node, shard), s.segment_size[shard * s.capacity + node]
            for i in range(size):
                row, later = shard * s.shard_rows + rows[i], shard * s.shard_rows + rows[min(i + 8, size - 1)]
                for entry in range(s.indptr[later], s.indptr[later + 1], CACHE_LINE // 4):
                    prefetch(entries + entry)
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
