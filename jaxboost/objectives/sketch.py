"""The columns of the derivatives that a tree's splits are chosen on: those of its outputs, or a sketch of them.

With proportional Hessians a split's gain is a squared length, which random mixtures of the outputs keep on average.
They are cheaper, and since they vary from tree to tree, the trees do not all fit the same noise. Leaves still get
their values from every output.
"""

import functools
from collections.abc import Sequence

from jaxboost.learner.interface import Array
from jaxboost.objectives.programs import ByRow

_BUDGET = 3000  # instructions; beyond it NumPy multiplies, whose threads compete with ours


def n_mixtures(n_outputs: int) -> int:
    """About half as many, so that they and one Hessian fill a power of two. 0 for up to three outputs."""
    return max(3, 2 ** (n_outputs - 1).bit_length() // 2 - 1) if n_outputs > 3 else 0


@functools.cache
def chooser(gradients: tuple[int, ...], hessians: tuple[int, ...]) -> ByRow:
    """From ``(grad, hess)`` to these columns of them. The gradients are mixed if a matrix is shared."""

    def chosen(rows: Sequence[Array], shared: Sequence[Array]) -> tuple[Array, Array]:
        grad, hess = map(_columns, rows, (gradients, hessians))
        return (grad @ shared[0], hess[:, :1].repeat(shared[0].shape[1], axis=1)) if shared else (grad, hess)

    return ByRow(chosen, _BUDGET)


def _columns(array: Array, ascending: tuple[int, ...]) -> Array:
    first, last = ascending[0], ascending[-1]
    return array[:, first : last + 1] if last - first == len(ascending) - 1 else array[:, list(ascending)]
