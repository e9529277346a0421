"""Numba kernels for the loops over rows that surround a pass of the loss.

With one output each has a flat loop, which the compiler vectorises.
"""

import numpy as np

from jaxboost.compiling import kernel, subkernel

_REORDER = {"reassoc", "nsz"}  # sums may be vectorised; NaN and inf keep their meaning


@kernel(_nrt=False)
def shift(scores: np.ndarray, leaf: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """``out = scores + values[leaf]``."""
    if values.shape[1] == 1:
        for i in range(len(leaf)):
            out.flat[i] = scores.flat[i] + values.flat[np.uint32(leaf[i])]
        return
    for i in range(len(leaf)):
        for k in range(values.shape[1]):
            out[i, k] = scores[i, k] + values[np.uint32(leaf[i]), k]


@subkernel(_nrt=False, fastmath=_REORDER)
def _copy(source: np.ndarray, out: np.ndarray, sizes: np.ndarray) -> float:
    """Copy, add each column's absolute values to ``sizes``, and return the sum of squares."""
    size = squares = 0.0
    if out.shape[1] == 1:
        for i in range(len(out)):
            value = out.flat[i] = source.flat[i]
            size += abs(value)
            squares += np.float64(value) * value
        sizes[0] += size
        return squares
    for i in range(len(out)):
        for k in range(out.shape[1]):
            value = out[i, k] = source[i, k]
            sizes[k] += abs(value)
            squares += np.float64(value) * value
    return squares


@kernel(_nrt=False, fastmath=_REORDER)
def collect(
    terms: np.ndarray, g: np.ndarray, h: np.ndarray, grad: np.ndarray, hess: np.ndarray, sums: np.ndarray
) -> None:
    """Copy a block's derivatives to ``grad`` and ``hess``; add its loss, |g|, |h| and g^2 to ``sums``."""
    total = 0.0
    for i in range(min(len(terms), len(grad))):
        total += terms[i]
    sums[0] += total
    sums[-1] += _copy(g, grad, sums[1:])
    _copy(h, hess, sums[1 + grad.shape[1] :])


@kernel(_nrt=False)
def add_derivatives(leaf: np.ndarray, grad: np.ndarray, hess: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's g, |g| and h to its leaf's row of ``sums``."""
    width = grad.shape[1]
    if width == 1:
        for i in range(len(leaf)):
            at, g = 3 * np.uint64(leaf[i]), grad.flat[i]
            sums.flat[np.uint64(at)] += g
            sums.flat[np.uint64(at + 1)] += abs(g)
            sums.flat[np.uint64(at + 2)] += hess.flat[i]
        return
    for i in range(len(leaf)):
        row = sums[np.uint32(leaf[i])]
        for k in range(width):
            row[k] += grad[i, k]
            row[np.uint64(width + k)] += abs(grad[i, k])
        for k in range(hess.shape[1]):
            row[np.uint64(2 * width + k)] += hess[i, k]


@kernel(_nrt=False)
def add_slopes(leaf: np.ndarray, terms: np.ndarray, g: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's term and g to its leaf's row of ``sums``. The single term of coupled rows goes to any leaf."""
    if g.shape[1] == 1 and len(terms) >= len(leaf):
        for i in range(len(leaf)):
            at = 2 * np.uint64(leaf[i])
            sums.flat[np.uint64(at)] += terms[i]
            sums.flat[np.uint64(at + 1)] += g.flat[i]
        return
    for i in range(len(leaf)):
        row = sums[np.uint32(leaf[i])]
        if i < len(terms):
            row[0] += terms[i]
        for k in range(g.shape[1]):
            row[np.uint64(1 + k)] += g[i, k]
