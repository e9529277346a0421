"""The kernels that surround a pass of the loss on a block of rows: one moves the scores, and the others add up.

Each is compiled for its number of outputs, since a loop over so few would cost more than its additions. An adder gets
the addresses of a pass's ``results``, and ``sums`` with two halves of ``size`` numbers and then `spare` ones.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.compiling import subkernel
from jaxboost.native.structs import F32, F64, I32, I64, address_of, callee, caster, clear
from jaxboost.simd import call

_REORDER = {"reassoc", "nsz"}  # sums may be vectorised; NaN and inf keep their meaning
_RUN, _CHUNK = 128, 4
_floats, _doubles = caster(F32), caster(F64)


class Adder(NamedTuple):
    address: int
    size: int  # how many sums it keeps, in all or ``by_leaf``
    by_leaf: bool = False


NO_ADDER = Adder(0, 1)


def spare(size: int) -> int:
    """Room for whole rows side by side, which make a long loop."""
    return _RUN + 16 * size


@intrinsic(prefer_literal=True)
def _add_row(_: Any, out: Any, first: Any, second: Any, count: Any, absolute: Any) -> Any:
    """For a constant ``count``: ``out = first + second``, or ``first + abs(second)``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def emit(position: Any, size: int) -> None:
            target, own, added = (
                builder.bitcast(builder.gep(items, [position]), ir.VectorType(items.type.pointee, size).as_pointer())
                for items in args[:3]
            )
            value = builder.fpext(builder.load(added, align=4), target.type.pointee)
            value = call(builder, "llvm.fabs", value) if absolute.literal_value else value
            builder.store(builder.fadd(builder.load(own, align=8), value), target, align=8)

        rest, index = count.literal_value % _CHUNK, cgutils.intp_t
        whole = index(count.literal_value - rest)
        with cgutils.for_range_slice(builder, index(0), whole, index(_CHUNK)) as (position, _):
            emit(position, _CHUNK)
        if rest:
            emit(whole, rest)

    return types.none(out, first, second, count, absolute), generate


@functools.cache
def shifter(k: int) -> int:
    def shift(scores: F64, leaf: I32, values: F64, n: int, out: F64) -> None:
        """``out = scores + values[leaf]``."""
        for i in range(n):
            _add_row(out + i * k, scores + i * k, values + leaf[i] * k, k, False)

    return address_of(callee(shift, k))


@subkernel(_nrt=False, fastmath=_REORDER)
def _total(terms: F64, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += terms[i]
    return total


@subkernel(_nrt=False, fastmath=_REORDER)
def _add_sizes(values: F32, n: int, width: int, sizes: F64, partial: F64, run: int) -> float:
    """Add each column's absolute values to ``sizes``, and return the sum of squares."""
    squares = 0.0
    clear(partial, run)
    for start in range(0, n * width, run):
        for i in range(min(run, n * width - start)):
            partial[i] += abs(values[start + i])
            squares += values[start + i] * values[start + i]
    for i in range(width):
        sizes[i] += _column(partial + i, run // width, width)
    return squares


@subkernel(_nrt=False)
def _column(values: F64, n: int, step: int) -> float:
    total = 0.0
    for i in range(n):
        total += values[i * step]
    return total


@functools.cache
def term_adder() -> Adder:
    def add_terms(results: I64, leaf: I32, n: int, sums: F64, size: int) -> None:
        sums[0] += _total(_doubles(results[0]), n)

    return Adder(address_of(callee(add_terms)), 1)


@functools.cache
def size_adder(k: int, n_hessians: int) -> Adder:
    g_run, h_run = (16 * width * -(-_RUN // (16 * width)) for width in (k, n_hessians))

    def add_sizes(results: I64, leaf: I32, n: int, sums: F64, size: int) -> None:
        """Add the terms, |g| and |h| by column, and g^2."""
        sums[0] += _total(_doubles(results[0]), n)
        sums[size - 1] += _add_sizes(_floats(results[1]), n, int(k), sums + 1, sums + 2 * size, int(g_run))
        _add_sizes(_floats(results[2]), n, int(n_hessians), sums + (1 + k), sums + 2 * size, int(h_run))

    return Adder(address_of(callee(add_sizes, k, n_hessians)), 2 + k + n_hessians)


@functools.cache
def derivative_adder(k: int, n_hessians: int) -> Adder:
    def add_derivatives(results: I64, leaf: I32, n: int, sums: F64, size: int) -> None:
        """Add each row's g, |g| and h to its leaf's. Rows take turns between the halves, so that few wait."""
        grad, hess = _floats(results[0]), _floats(results[1])
        for i in range(n):
            own = sums + ((i & 1) * size + leaf[i] * (2 * k + n_hessians))
            _add_row(own, own, grad + i * k, k, False)
            _add_row(own + k, own + k, grad + i * k, k, True)
            _add_row(own + 2 * k, own + 2 * k, hess + i * n_hessians, n_hessians, False)

    return Adder(address_of(callee(add_derivatives, k, n_hessians)), 2 * k + n_hessians, by_leaf=True)


@functools.cache
def slope_adder(k: int) -> Adder:
    def add_slopes(results: I64, leaf: I32, n: int, sums: F64, size: int) -> None:
        """The same for each row's term and g."""
        terms, grad = _doubles(results[0]), _doubles(results[1])
        for i in range(n):
            own = sums + ((i & 1) * size + leaf[i] * (1 + k))
            own[0] += terms[i]
            _add_row(own + 1, own + 1, grad + i * k, k, False)

    return Adder(address_of(callee(add_slopes, k)), 1 + k, by_leaf=True)
