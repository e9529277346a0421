"""A vector of float64 with operators, so that `gain.py` scores several splits at once.

LLVM maps it to the registers that the CPU has. Every operation is exactly rounded, so all CPUs give the same bits.
"""

# mypy: allow-untyped-defs

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature as make_signature
from numba.core.typing.templates import AttributeTemplate, bound_function, infer_getattr
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from jaxboost.learner.cpu.native import Pointer

BLOCK = 8  # numbers in a vector
_DOUBLES = ir.VectorType(ir.DoubleType(), BLOCK)


class _Vector(types.Type):
    scalar = types.float64


_vector = _Vector("Vector")
Vectors = Annotated[Any, Pointer(_vector)]


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, _DOUBLES)


def shuffle(builder, first, second, indices):
    """The items at ``indices`` of two LLVM vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(indices))(list(indices)))


def _operands(context, builder, signature, args):
    """Every argument as a vector: a number is repeated."""
    for value, kind in zip(args, signature.args, strict=True):
        if kind != _vector:
            number = context.cast(builder, value, kind, types.float64)
            first = builder.insert_element(_DOUBLES(None), number, cgutils.int32_t(0))
            value = shuffle(builder, first, first, [0] * BLOCK)
        yield value


def _larger(builder, a, b):
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _define(operation, instruction):
    @type_callable(operation)
    def typer(context):
        return lambda a, b: _vector if _vector in (a, b) else None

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
    return lambda a: _vector if a == _vector else None


@lower_builtin(operator.neg, _Vector)
def _negate(context, builder, signature, args):
    return builder.fneg(args[0])


@infer_getattr
class _Methods(AttributeTemplate):
    key = _Vector

    @bound_function("vector.clip")
    def resolve_clip(self, vector, args, keywords):
        return make_signature(_vector, *args)


@lower_builtin("vector.clip", _Vector, types.Any, types.Any)
def _clip(context, builder, signature, args):
    value, lower, upper = _operands(context, builder, signature, args)
    value = _larger(builder, value, lower)
    return builder.select(builder.fcmp_ordered("<", value, upper), value, upper)


@intrinsic
def repeat(typing_context, number):
    def generate(context, builder, signature, args):
        return next(_operands(context, builder, signature, args))

    return _vector(number), generate


@intrinsic
def load(typing_context, pointer):
    """The next `BLOCK` int32 as a vector."""

    def generate(context, builder, signature, args):
        block = builder.bitcast(args[0], ir.VectorType(cgutils.int32_t, BLOCK).as_pointer())
        return builder.sitofp(builder.load(block, align=4), _DOUBLES)

    return _vector(pointer), generate


@intrinsic
def store(typing_context, pointer, vector):
    """Write a vector to the next `BLOCK` float64."""

    def generate(context, builder, signature, args):
        builder.store(args[1], builder.bitcast(args[0], _DOUBLES.as_pointer()), align=8)

    return types.none(pointer, vector), generate


@intrinsic
def keep_if_at_least(typing_context, vector, amount, least):
    """``vector`` where ``amount >= least``, and 0 elsewhere."""

    def generate(context, builder, signature, args):
        vector, amount, least = _operands(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered(">=", amount, least), vector, _DOUBLES(None))

    return _vector(vector, amount, least), generate


@intrinsic
def maximum(typing_context, a, b):
    def generate(context, builder, signature, args):
        return _larger(builder, *args)

    return _vector(a, b), generate


@intrinsic
def largest(typing_context, vector):
    """The largest number in a vector."""

    def generate(context, builder, signature, args):
        value = args[0]
        while (size := value.type.count) > 1:
            halves = (shuffle(builder, value, value, half) for half in (range(size // 2), range(size // 2, size)))
            value = _larger(builder, *halves)
        return builder.extract_element(value, cgutils.int32_t(0))

    return types.float64(vector), generate
