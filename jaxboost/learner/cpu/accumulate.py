"""The innermost loop: add each row's cell to the bins that the row falls in."""

# mypy: allow-untyped-defs

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.native import callee, clear
from jaxboost.learner.cpu.rows import ROWS_AHEAD, first_entry
from jaxboost.learner.cpu.state import Scratch, State

# Cells from one column of byte codes to the next. More than 256, so that the columns' first bins share no cache set.
COLUMN_STRIDE = 264
_index = cgutils.intp_t


def cell_width(n_lanes: int) -> int:
    """Pad a cell to what one instruction adds, or to a multiple of the widest."""
    return 2 if n_lanes == 2 else 4 if n_lanes <= 4 else -(-n_lanes // 8) * 8


def max_columns(width: int) -> int:
    return 16 if width == 2 else 8


def _add_cell(builder, width, source, targets):
    """Emit ``target += source`` for each of the int32 pointers that ``targets()`` yields."""
    chunk = ir.VectorType(cgutils.int32_t, min(width, 8))
    with cgutils.for_range(builder, _index(max(width // 8, 1))) as loop:
        value = builder.load(builder.gep(builder.bitcast(source, chunk.as_pointer()), [loop.index]), align=4)
        for target in targets():
            place = builder.gep(builder.bitcast(target, chunk.as_pointer()), [loop.index])
            if width == 2:  # one scalar addition: the low half is the Hessian, which never carries
                place, value = builder.bitcast(place, _index.as_pointer()), builder.bitcast(value, _index)
            builder.store(builder.add(builder.load(place, align=4), value), place, align=4)


@intrinsic(prefer_literal=True)
def add_cell(typing_context, target, source, width):
    """``target[:width] += source[:width]``, for a constant ``width``."""

    def generate(context, builder, signature, args):
        _add_cell(builder, width.literal_value, args[1], lambda: [args[0]])

    return types.none(target, source, width), generate


def _prefetch(builder, pointer):
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + 3 * [cgutils.int32_t])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, keep, data = map(cgutils.int32_t, (0, 3, 1))
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), read, keep, data])


@intrinsic(prefer_literal=True)
def _add_rows(typing_context, cells, codes, values, rows, n_rows, n_columns, width, bits):
    """One loop for each number of columns, so that the columns are unrolled and their offsets are constants."""
    lanes, code_type = width.literal_value, ir.IntType(bits.literal_value)
    stride = COLUMN_STRIDE if code_type.width == 8 else 0  # wider codes include their column's offset

    def generate(context, builder, signature, args):
        cells, codes, values, rows, n_rows, n_columns = args[:6]
        codes = builder.bitcast(codes, code_type.as_pointer())

        def locate(position, count):
            row = builder.zext(builder.load(builder.gep(rows, [position])), _index)
            return (builder.gep(p, [builder.mul(row, _index(size))]) for p, size in ((codes, count), (values, lanes)))

        def targets(row_codes, count):
            for column in range(count):
                code = builder.zext(builder.load(builder.gep(row_codes, [_index(column)])), _index)
                yield builder.gep(cells, [builder.mul(builder.add(code, _index(column * stride)), _index(lanes))])

        end = builder.append_basic_block()
        switch = builder.switch(n_columns, end)
        for count in range(1, max_columns(lanes) + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(count, builder.block)
            with cgutils.for_range(builder, n_rows) as loop:
                for pointer in locate(builder.add(loop.index, _index(ROWS_AHEAD)), count):
                    _prefetch(builder, pointer)
                row_codes, value = locate(loop.index, count)
                _add_cell(builder, lanes, value, functools.partial(targets, row_codes, count))
            builder.branch(end)
        builder.position_at_end(end)

    return types.none(cells, codes, values, rows, n_rows, n_columns, width, bits), generate


@functools.cache
def dense_kernel(width: int, bits: int) -> Any:
    def accumulate_dense(s: State, w: Scratch, node: int, panel: int, first_shard: int, end_shard: int) -> None:
        """Sum a node's rows in some shards into ``w.cells``, for the features of one panel."""
        n_columns = s.panel_columns[panel]
        for shard in range(first_shard, end_shard):
            first, segment = shard * s.shard_rows, shard * s.capacity + node
            codes = s.panel_codes + (s.panel_start[panel] + first * n_columns * (bits // 8))
            rows, values = s.rows + (2 * first + s.segment_start[segment]), s.values + first * width
            _add_rows(w.cells, codes, values, rows, s.segment_size[segment], n_columns, width, bits)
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
        low, high = s.bin_offsets[features[0]], s.bin_offsets[features[n_features - 1] + 1]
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
