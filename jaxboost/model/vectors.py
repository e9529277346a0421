"""The inner loops of a sweep, as LLVM vectors. LLVM maps them to whatever registers the CPU has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.simd import splat

BLOCK = 256  # rows: their labels fill eight AVX2 registers
PART = 64  # rows in one vector. With a whole block in one, LLVM runs out of registers.
FAN = 16  # thresholds that one value is compared with at once
I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


def _addresses(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """A function from an array's position among the arguments, an index and a type, to a pointer of that type."""

    def address(position: int, index: Any, pointee: Any) -> Any:
        data = context.make_array(signature.args[position])(context, builder, args[position]).data
        return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())

    return address


@intrinsic
def count_below(_: Any, bounds: Any, first: Any, x: Any) -> Any:
    """How many of the float32 values ``bounds[first:first + FAN]`` are below ``x``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, half, count = _addresses(context, builder, signature, args), FAN // 2, I64(0)
        for start in (0, half):
            some = builder.load(address(0, builder.add(args[1], I64(start)), ir.VectorType(F32, half)), align=4)
            below = builder.fcmp_ordered("<", some, splat(builder, args[2], half))
            count = builder.add(count, builder.ctpop(builder.zext(builder.bitcast(below, ir.IntType(half)), I64)))
        return count

    return types.int64(bounds, types.int64, types.float32), generate


@intrinsic
def count_all_below(_: Any, bounds: Any, first: Any, last: Any, step: Any, xs: Any, counts: Any) -> Any:
    """For ``BLOCK`` float32 ``xs``, set the int32 ``counts`` to how many of ``bounds[first:last:step]`` are below."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, width = _addresses(context, builder, signature, args), PART // 2
        floats, integers = ir.VectorType(F32, width), ir.VectorType(I32, width)
        with cgutils.for_range_slice(builder, I64(0), I64(BLOCK), I64(width)) as (row, _):
            x, count = (
                builder.load(address(4, row, floats), align=4),
                cgutils.alloca_once_value(builder, integers(None)),
            )
            with cgutils.for_range_slice(builder, *args[1:4]) as (index, _):
                below = builder.fcmp_ordered("<", splat(builder, builder.load(address(0, index, F32)), width), x)
                builder.store(builder.sub(builder.load(count), builder.sext(below, integers)), count)
            builder.store(builder.load(count), address(5, row, integers), align=4)

    return types.void(bounds, types.int64, types.int64, types.int64, xs, counts), generate


@intrinsic
def run_tests(_: Any, tests: Any, first: Any, last: Any, masked: Any, columns: Any, labels: Any) -> Any:
    """Start ``BLOCK`` labels at 0, pass them through ``tests[first:last]``, and store them.

    A test is two int32: where its column starts, and the bytes (label, mask, limit, new label). It is
    ``labels = where((labels == label) & (column & mask < limit), new label, labels)``, on signed bytes.
    Masks are left out unless ``masked``.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, vector = _addresses(context, builder, signature, args), ir.VectorType(I8, PART)
        parts = {row: cgutils.alloca_once_value(builder, vector(None)) for row in range(0, BLOCK, PART)}

        def run(test: Any, with_mask: bool) -> None:
            start = builder.zext(builder.load(address(0, builder.mul(test, I64(2)), I32)), I64)
            fields = address(0, builder.add(builder.mul(test, I64(2)), I64(1)), I8)
            label, mask, limit, new = (
                splat(builder, builder.load(builder.gep(fields, [I64(i)])), PART) for i in range(4)
            )
            for row, part in parts.items():
                column, held = (
                    builder.load(address(4, builder.add(start, I64(row)), vector), align=1),
                    builder.load(part),
                )
                passes = builder.icmp_signed("<", builder.and_(column, mask) if with_mask else column, limit)
                builder.store(
                    builder.select(builder.and_(builder.icmp_signed("==", held, label), passes), new, held), part
                )

        with builder.if_else(args[3]) as branches:
            for branch, with_mask in zip(branches, (True, False)):
                with branch, cgutils.for_range(builder, args[2], start=args[1]) as loop:
                    run(loop.index, with_mask)
        for row, part in parts.items():
            builder.store(builder.load(part), address(5, I64(row), vector), align=1)

    return types.void(tests, types.int64, types.int64, types.boolean, columns, labels), generate
