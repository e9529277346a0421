"""Choose a tree's splits on a few random mixtures of many outputs. Its leaves still get values from every output.

With proportional Hessians a split's gain is a squared length, which a random projection keeps on average. It is
cheaper, and since it varies from tree to tree, the trees do not all fit the same noise.
"""

from collections.abc import Sequence

import numpy as np

from jaxboost.learner.interface import Array, Derivatives
from jaxboost.objectives.programs import by_row

_OFFSETS = 2**13
_NORMALS = np.random.default_rng(0).standard_normal(2 * _OFFSETS)  # seeding a generator would cost more than its use


def n_mixtures(n_outputs: int) -> int:
    """About half as many, so that they and one Hessian fill a power of two. Up to three outputs stay as they are."""
    return min(n_outputs, max(3, 2 ** (n_outputs - 1).bit_length() // 2 - 1))


@by_row
def _mixed(rows: Sequence[Array], shared: Sequence[Array]) -> tuple[Array, Array]:
    (grad, hess), (matrix,) = rows, shared
    return grad @ matrix, hess[:, :1].repeat(matrix.shape[1], axis=1)


def sketched(d: Derivatives) -> Derivatives:
    """`n_mixtures` outputs that each have the first one's Hessian. ``reg_alpha`` must be 0."""
    k = len(d.grad_size)
    r, first = n_mixtures(k), d.hess_size[0]
    normals = _NORMALS.take(np.arange(k * r) + d.seed % _OFFSETS, mode="wrap").reshape(k, r)
    matrix = (normals * np.sqrt(first / r / d.hess_size)[:, None]).astype(np.float32)
    grad, hess = _mixed((d.grad, d.hess), (matrix,))
    share = r * float(first) / sum(d.hess_size.tolist())
    return d._replace(
        grad=grad,
        hess=hess,
        grad_size=(d.grad_size[:, None] * np.abs(matrix)).sum(0),
        hess_size=np.full(r, first),
        reg_lambda=np.full(r, d.reg_lambda[0]),
        reg_alpha=d.reg_alpha[:r],
        min_child_weight=d.min_child_weight * share,
        row_hess=d.row_hess * share,
    )
