"""Numba kernels for the loops over rows that surround a pass of the loss. All arrays are C-ordered.

Most are compiled for a number of outputs, since a loop over so few would cost more than its additions.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.compiling import kernel, subkernel
from jaxboost.simd import call

_REORDER = {"reassoc", "nsz"}  # sums may be vectorised; NaN and inf keep their meaning
_RUN, _CHUNK = 128, 4


@intrinsic(prefer_literal=True)
def _add_row(_: Any, out: Any, first: Any, at: Any, second: Any, start: Any, count: Any, absolute: Any) -> Any:
    """For a constant ``count`` of flat positions: ``out[at:] = first[at:] + second[start:]``, or plus its ``abs``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = [
            builder.gep(context.make_array(signature.args[i])(context, builder, args[i]).data, [args[offset]])
            for i, offset in ((0, 2), (1, 2), (3, 4))
        ]

        def emit(position: Any, size: int) -> None:
            kinds = (ir.VectorType(items.type.pointee, size).as_pointer() for items in arrays)
            target, own, added = map(builder.bitcast, (builder.gep(items, [position]) for items in arrays), kinds)
            value = builder.fpext(builder.load(added, align=4), target.type.pointee)
            value = call(builder, "llvm.fabs", value) if absolute.literal_value else value
            builder.store(builder.fadd(builder.load(own, align=8), value), target, align=8)

        rest, index = count.literal_value % _CHUNK, cgutils.intp_t
        whole = index(count.literal_value - rest)
        with cgutils.for_range_slice(builder, index(0), whole, index(_CHUNK)) as (position, _):
            emit(position, _CHUNK)
        if rest:
            emit(whole, rest)

    return types.none(out, first, types.intp, second, types.intp, count, absolute), generate


@functools.cache
def shifter(width: int) -> Any:
    def shift(scores: np.ndarray, leaf: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
        """``out = scores + values[leaf]``."""
        for i in range(len(leaf)):
            _add_row(out, scores, i * width, values, leaf[i] * width, width, False)

    return kernel(shift, width, _nrt=False)


@subkernel(fastmath=_REORDER)
def _add_sizes(values: np.ndarray, sizes: np.ndarray) -> float:
    """Add each column's absolute values to ``sizes``, and return the sum of squares."""
    width, squares = values.shape[1], 0.0
    partial = np.empty(16 * -(-_RUN // (16 * width)) * width, np.float64)  # rows side by side, for a long loop
    for i in range(len(partial)):
        partial[i] = 0.0
    for start in range(0, values.size, len(partial)):
        for i in range(min(len(partial), values.size - start)):
            value = np.float64(values.flat[np.uint64(start + i)])
            partial[i] += abs(value)
            squares += value * value
    for start in range(0, len(partial), width):
        for i in range(width):
            sizes[i] += partial[np.uint64(start + i)]
    return squares


@kernel(_nrt=False, fastmath=_REORDER)
def total(terms: np.ndarray, n_rows: int) -> float:
    result = 0.0
    for i in range(min(len(terms), n_rows)):
        result += terms[i]
    return result


@kernel(_nrt=False)
def are_below(values: np.ndarray, limit: float) -> bool:
    """In size. NaN is not."""
    result = True
    for i in range(len(values)):
        result &= abs(values[i]) < limit
    return result


@kernel(fastmath=_REORDER)
def add_sizes(terms: np.ndarray, grad: np.ndarray, hess: np.ndarray, sums: np.ndarray) -> None:
    """Add a block's loss, |g|, |h| and g^2 to ``sums``."""
    sums[0] += total(terms, len(grad))
    sums[-1] += _add_sizes(grad, sums[1:])
    _add_sizes(hess, sums[1 + grad.shape[1] :])


@subkernel(_nrt=False, forceinline=True)
def _place(leaf: np.ndarray, i: int, sums: np.ndarray) -> int:
    """Rows take turns between two halves of ``sums``, so that those of a large leaf do not each wait for the last."""
    return leaf[i] + (i & 1) * sums.shape[1]


@functools.cache
def derivative_adder(width: int, n_hessians: int) -> Any:
    def add_derivatives(leaf: np.ndarray, grad: np.ndarray, hess: np.ndarray, sums: np.ndarray) -> None:
        """Add each row's g, |g| and h to its leaf's row in one of the two halves of ``sums``."""
        for i in range(len(leaf)):
            at = _place(leaf, i, sums) * (2 * width + n_hessians)
            _add_row(sums, sums, at, grad, i * width, width, False)
            _add_row(sums, sums, at + width, grad, i * width, width, True)
            _add_row(sums, sums, at + 2 * width, hess, i * n_hessians, n_hessians, False)

    return kernel(add_derivatives, width, n_hessians, _nrt=False)


@functools.cache
def slope_adder(width: int) -> Any:
    def add_slopes(leaf: np.ndarray, terms: np.ndarray, g: np.ndarray, sums: np.ndarray) -> None:
        """The same for each row's term and g. A coupled term goes to any leaf."""
        for i in range(len(leaf)):
            at = _place(leaf, i, sums) * (1 + width)
            if i < len(terms):
                _add_row(sums, sums, at, terms, i, 1, False)
            _add_row(sums, sums, at + 1, g, i * width, width, False)

    return kernel(add_slopes, width, _nrt=False)
