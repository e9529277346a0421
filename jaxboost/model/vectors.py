"""The two inner loops of a sweep, as LLVM vectors. LLVM maps them to whatever registers the CPU has."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK = 256  # rows: eight AVX2 registers of bytes
FAN = 16  # thresholds that are compared at once
I32, I64 = ir.IntType(32), ir.IntType(64)


def _splat(builder, value, width):  # type: ignore[no-untyped-def]
    empty = ir.Constant(ir.VectorType(value.type, width), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, ir.VectorType(I32, width)(None))


def _address(context, builder, array_type, array, index, pointee):  # type: ignore[no-untyped-def]
    """The address of an array's entry, as a pointer to ``pointee``."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


@intrinsic
def count_below(_, bounds, first, x):  # type: ignore[no-untyped-def]
    """How many of the float32 values ``bounds[first:first + FAN]`` are below ``x``."""

    def generate(context, builder, signature, args):  # type: ignore[no-untyped-def]
        address = _address(context, builder, signature.args[0], args[0], args[1], ir.VectorType(ir.FloatType(), FAN))
        below = builder.fcmp_ordered("<", builder.load(address, align=4), _splat(builder, args[2], FAN))
        return builder.ctpop(builder.zext(builder.bitcast(below, ir.IntType(FAN)), I64))

    return types.int64(bounds, types.int64, types.float32), generate


@intrinsic
def run_tests(_, tests, first, last, columns, labels):  # type: ignore[no-untyped-def]
    """Start ``BLOCK`` labels at 0, pass them through ``tests[first:last]``, and store them.

    A test is two int32: where its column starts, and the bytes (label, mask, limit, new label). It is
    ``labels = where((labels == label) & (column & mask > limit), new label, labels)``, on signed bytes.
    """

    def generate(context, builder, signature, args):  # type: ignore[no-untyped-def]
        byte = ir.IntType(8)
        vector = ir.VectorType(byte, BLOCK)

        def address(argument, index, pointee):  # type: ignore[no-untyped-def]
            return _address(context, builder, signature.args[argument], args[argument], index, pointee)

        held = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, args[2], start=args[1]) as loop:
            test = builder.mul(loop.index, I64(2))
            start = builder.zext(builder.load(address(0, test, I32)), I64)
            column = builder.load(address(3, start, vector), align=1)
            fields = address(0, builder.add(test, I64(1)), byte)
            label, mask, limit, new = (
                _splat(builder, builder.load(builder.gep(fields, [I64(i)])), BLOCK) for i in range(4)
            )
            current = builder.load(held)
            passes = builder.icmp_signed(">", builder.and_(column, mask), limit)
            builder.store(
                builder.select(builder.and_(builder.icmp_signed("==", current, label), passes), new, current), held
            )
        builder.store(builder.load(held), address(4, I64(0), vector), align=1)
        return context.get_dummy_value()

    return types.void(tests, types.int64, types.int64, columns, labels), generate
