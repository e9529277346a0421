"""Vectors of float64 and float32 with operators, so that `gain.py` scores several splits at once.

LLVM maps them to the registers that the CPU has. Every operation is exactly rounded, so all CPUs give the same bits.
"""

# mypy: allow-untyped-defs

import math
import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature as make_signature
from numba.core.typing.templates import AttributeTemplate, bound_function, infer_getattr
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from jaxboost.native.structs import Pointer
from jaxboost.simd import shuffle, splat

BLOCK = 8  # numbers in a vector
INTEGERS = ir.VectorType(cgutils.int32_t, BLOCK)


class _Vector(types.Type):
    def __init__(self, scalar: types.Float) -> None:
        self.scalar = scalar
        super().__init__(f"Vector({scalar})")


_wide, _narrow = _Vector(types.float64), _Vector(types.float32)
Vectors = Annotated[Any, Pointer(_wide)]


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.scalar).get_value_type(), BLOCK))


def _vector_among(*kinds):
    return next((kind for kind in kinds if isinstance(kind, _Vector)), None)


def _operands(context, builder, signature, args):
    """Every argument as a vector: a number is repeated."""
    vector = _vector_among(*signature.args, signature.return_type)
    for value, kind in zip(args, signature.args):
        yield value if kind == vector else splat(builder, context.cast(builder, value, kind, vector.scalar), BLOCK)


def _larger(builder, a, b):
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder, a, b):
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _define(operation, instruction):
    @type_callable(operation)
    def typer(context):
        return lambda a, b: _vector_among(a, b)

    @lower_builtin(operation, _Vector, _Vector)
    @lower_builtin(operation, _Vector, types.Number)
    @lower_builtin(operation, types.Number, _Vector)
    def generate(context, builder, signature, args):
        return instruction(builder, *_operands(context, builder, signature, args))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)


@type_callable(operator.neg)
def _type_negate(context):
    return lambda a: _vector_among(a)


@lower_builtin(operator.neg, _Vector)
def _negate(context, builder, signature, args):
    return builder.fneg(args[0])


@infer_getattr
class _Methods(AttributeTemplate):
    key = _Vector

    @bound_function("vector.clip")
    def resolve_clip(self, vector, args, keywords):
        return make_signature(vector, *args)


@lower_builtin("vector.clip", _Vector, types.Any, types.Any)
def _clip(context, builder, signature, args):
    value, lower, upper = _operands(context, builder, signature, args)
    return _smaller(builder, _larger(builder, value, lower), upper)


@intrinsic
def repeat(typing_context, number):
    def generate(context, builder, signature, args):
        return next(_operands(context, builder, signature, args))

    return _wide(number), generate


@intrinsic
def narrow(typing_context, vector):
    def generate(context, builder, signature, args):
        return builder.fptrunc(args[0], context.get_value_type(_narrow))

    return _narrow(vector), generate


def _side_loader(vector):
    def load_sides(typing_context, pointer, added, total):
        """The next `BLOCK` int32 plus ``added``, and what each lacks to ``total``."""

        def generate(context, builder, signature, args):
            block = builder.load(integers_at(builder, args[0]), align=4)
            left = builder.add(block, splat(builder, args[1], BLOCK))
            sides = left, builder.sub(splat(builder, args[2], BLOCK), left)
            floats = [builder.sitofp(side, context.get_value_type(vector)) for side in sides]
            return context.make_tuple(builder, signature.return_type, floats)

        return types.UniTuple(vector, 2)(pointer, types.int32, types.int32), generate

    return intrinsic(load_sides)


load_sides = _side_loader(_narrow)
load_wide_sides = _side_loader(_wide)


def integers_at(builder, pointer):
    return builder.bitcast(pointer, INTEGERS.as_pointer())


@intrinsic
def subtract(typing_context, target, source):
    """``target[:BLOCK] -= source[:BLOCK]``, for int32."""

    def generate(context, builder, signature, args):
        target, source = (integers_at(builder, pointer) for pointer in args)
        builder.store(builder.sub(builder.load(target, align=4), builder.load(source, align=4)), target, align=4)

    return types.none(target, source), generate


@intrinsic
def gather(typing_context, target, source, positions):
    """``target[:BLOCK] = source[positions[:BLOCK]]``, for int32. One store, since a load would wait for eight."""

    def generate(context, builder, signature, args):
        block = INTEGERS(None)
        for i in map(cgutils.int32_t, range(BLOCK)):
            position = builder.load(builder.gep(args[2], [i]))
            block = builder.insert_element(block, builder.load(builder.gep(args[1], [position])), i)
        builder.store(block, integers_at(builder, args[0]), align=4)

    return types.none(target, source, positions), generate


@intrinsic
def is_either(typing_context, pointer, a, b):
    """Whether each of the next `BLOCK` int32 is ``a`` or ``b``."""

    def generate(context, builder, signature, args):
        block, bits = builder.load(integers_at(builder, args[0]), align=4), ir.IntType(BLOCK)
        matches = builder.or_(*(builder.icmp_signed("==", block, splat(builder, x, BLOCK)) for x in args[1:]))
        return builder.icmp_signed("==", builder.bitcast(matches, bits), bits(-1))

    return types.boolean(pointer, types.int32, types.int32), generate


@intrinsic
def keep_if_both(typing_context, vector, a, b, least):
    """``vector`` where both ``a`` and ``b`` are at least ``least``, and -inf elsewhere."""

    def generate(context, builder, signature, args):
        vector, a, b, least = _operands(context, builder, signature, args)
        is_kept = builder.fcmp_ordered(">=", _smaller(builder, a, b), least)
        return builder.select(is_kept, vector, vector.type([-math.inf] * BLOCK))

    return vector(vector, a, b, least), generate


@intrinsic
def keep_best(typing_context, best, starts, scores, start):
    """In each place the larger of ``best`` and ``scores``, and ``start`` in ``starts`` where that is the latter."""

    def generate(context, builder, signature, args):
        best, starts, scores, start = _operands(context, builder, signature, args)
        kept = _larger(builder, scores, best), builder.select(builder.fcmp_ordered(">", scores, best), start, starts)
        return context.make_tuple(builder, signature.return_type, kept)

    return types.UniTuple(best, 2)(best, starts, scores, start), generate


@intrinsic
def positions_of(typing_context, best, starts, number):
    """Where ``best`` is ``number``, minus its place and its start, so that the first is the largest; else -inf."""

    def generate(context, builder, signature, args):
        best, starts, number = _operands(context, builder, signature, args)
        positions = builder.fsub(best.type([-float(place) for place in range(BLOCK)]), starts)
        return builder.select(builder.fcmp_ordered("==", best, number), positions, best.type([-math.inf] * BLOCK))

    return best(best, starts, number), generate


@intrinsic
def largest(typing_context, vector):
    """The largest number in a vector."""

    def generate(context, builder, signature, args):
        value = args[0]
        while (size := value.type.count) > 1:
            halves = (shuffle(builder, value, value, half) for half in (range(size // 2), range(size // 2, size)))
            value = _larger(builder, *halves)
        return context.cast(builder, builder.extract_element(value, cgutils.int32_t(0)), vector.scalar, types.float64)

    return types.float64(vector), generate
