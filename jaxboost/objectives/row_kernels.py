"""Numba kernels for the loops over rows that surround a pass of the loss.

With one output each has a flat loop, which the compiler vectorises.
"""

import numpy as np

from jaxboost.compiling import kernel, subkernel

_REORDER = {"reassoc", "nsz"}  # sums may be vectorised; NaN and inf keep their meaning
_RUN = 256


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


@subkernel(fastmath=_REORDER)
def _add_sizes(values: np.ndarray, sizes: np.ndarray) -> float:
    """Add each column's absolute values to ``sizes``, and return the sum of squares."""
    width, squares = values.shape[1], 0.0
    partial = np.empty(-(-_RUN // width) * width, np.float64)  # several rows side by side, so that the loop is long
    for i in range(len(partial)):
        partial[i] = 0.0
    for start in range(0, values.size, len(partial)):
        for i in range(min(len(partial), values.size - start)):
            value = np.float64(values.flat[np.uint64(start + i)])
            partial[i] += abs(value)
            squares += value * value
    for i in range(len(partial)):
        sizes[i % width] += partial[i]
    return squares


@kernel(_nrt=False, fastmath=_REORDER)
def add_terms(terms: np.ndarray, n_rows: int, sums: np.ndarray) -> None:
    total = 0.0
    for i in range(min(len(terms), n_rows)):
        total += terms[i]
    sums[0] += total


@kernel(fastmath=_REORDER)
def add_sizes(terms: np.ndarray, grad: np.ndarray, hess: np.ndarray, sums: np.ndarray) -> None:
    """Add a block's loss, |g|, |h| and g^2 to ``sums``."""
    add_terms(terms, len(grad), sums)
    sums[-1] += _add_sizes(grad, sums[1:])
    _add_sizes(hess, sums[1 + grad.shape[1] :])


@subkernel(_nrt=False, forceinline=True)
def _slot(leaf: np.ndarray, i: int) -> np.uint64:
    """Rows take turns, so that those of a large leaf do not each wait for the sum before."""
    return np.uint64(2 * leaf[i] + (i & 1))


@kernel(_nrt=False)
def add_derivatives(leaf: np.ndarray, grad: np.ndarray, hess: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's g, |g| and h to one of its leaf's two rows of ``sums``."""
    width = grad.shape[1]
    if width == 1:
        for i in range(len(leaf)):
            at, g = 3 * _slot(leaf, i), grad.flat[i]
            sums.flat[np.uint64(at)] += g
            sums.flat[np.uint64(at + 1)] += abs(g)
            sums.flat[np.uint64(at + 2)] += hess.flat[i]
        return
    for i in range(len(leaf)):
        row = sums[_slot(leaf, i)]
        for k in range(width):
            row[k] += grad[i, k]
            row[np.uint64(width + k)] += abs(grad[i, k])
        for k in range(hess.shape[1]):
            row[np.uint64(2 * width + k)] += hess[i, k]


@kernel(_nrt=False)
def add_slopes(leaf: np.ndarray, terms: np.ndarray, g: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's term and g to one of its leaf's two rows of ``sums``. A coupled term goes to any leaf."""
    if g.shape[1] == 1 and len(terms) >= len(leaf):
        for i in range(len(leaf)):
            at = 2 * _slot(leaf, i)
            sums.flat[np.uint64(at)] += terms[i]
            sums.flat[np.uint64(at + 1)] += g.flat[i]
        return
    for i in range(len(leaf)):
        row = sums[_slot(leaf, i)]
        if i < len(terms):
            row[0] += terms[i]
        for k in range(g.shape[1]):
            row[np.uint64(1 + k)] += g[i, k]
