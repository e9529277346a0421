"""One tree's leaves as a small optimisation problem. The same code runs on NumPy and JAX arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.learner.interface import Array
from jaxboost.objectives.programs import ByRow


class Scales(NamedTuple):
    """How the sums of the derivatives become the loss's own units. Each is (K,), and they travel as one array."""

    per_grad: Any
    unit: Any  # as in `Dials`
    radius: Any  # how far the quadratic model is trusted
    moves: Any  # 1 for the outputs that the tree moves, else 0


class Shrinkage(NamedTuple):
    """Numbers, which travel as one array."""

    rate: Any
    alpha: Any
    # A leaf's ridge is what its own curvature per weight gives in this share of the root's weight...
    own_share: Any
    hess_counts: Any = 0.0  # ...where 0 leaves h out of that curvature...
    least_share: Any = 1.0  # ...but between this share of the common ridge and all of it.


class Leaves:
    """Minimise the loss after adding w to each leaf's rows, plus ``ridge * huber(w, radius) + alpha * |w|``.

    Its arrays are (m, K) for m nodes, in the loss's own units. Outputs that the tree does not move have ``grad`` 0.

    Args:
        by_leaf: `Scores.leaf_sums`, each node's weight, and if the tree is monotone its (m, 2, K) bounds.
        shared: `Scales`, `Shrinkage`, the common ridge in the derivatives' units, and the root's weight.
    """

    def __init__(self, by_leaf: Sequence[Array], shared: Sequence[Array]) -> None:
        (sums, self.weight, *self.bounds), (scales, shrinkage, ridge, root_weight) = by_leaf, shared
        per_grad, unit, self.radius, self.moves = Scales(*scales)
        self.rate, self.alpha, own_share, hess_counts, least_share = Shrinkage(*shrinkage)
        xp, k, per_hess = sums.__array_namespace__(), len(unit), per_grad / unit
        self.xp, self.grad, hess = xp, sums[:, :k] * (per_grad * self.moves), sums[:, 2 * k : 3 * k]
        self.hess = hess * per_hess  # the diagonal
        self.cross = None  # (m, K(K-1)/2): the rest of a full Hessian
        if sums.shape[1] > 3 * k:
            first, second = np.triu_indices(k, 1)
            self.cross = sums[:, 3 * k :] * (per_grad[first] / unit[second])
        # With the mean curvature alone, a leaf of rare counts beside large ones would hardly move.
        own = xp.maximum(hess * hess_counts, sums[:, k : 2 * k] * (unit / self.radius))
        own = own * (own_share * root_weight) / xp.maximum(self.weight, 1e-300)[:, None]
        self.ridge = xp.minimum(xp.maximum(own, least_share * ridge), ridge) * per_hess

    def newton(self, grad: Array | None = None) -> Array:
        """The minimiser of the quadratic model, or 0 where it has none."""
        xp, grad, diagonal = self.xp, self.grad if grad is None else grad, self.hess + self.ridge
        grad = grad - xp.minimum(xp.maximum(grad, -self.alpha), self.alpha)
        if self.cross is None:
            return xp.where(diagonal > 0, -grad / diagonal, 0.0)
        # On correlations, since outputs differ in scale. A block may be singular or indefinite.
        scale = xp.where(diagonal > 0, diagonal**-0.5, 0.0) * self.moves
        identity = np.eye(len(self.moves))
        matrix = self._off_diagonal() * scale[:, :, None] * scale[:, None, :] + identity
        bends, axes = xp.linalg.eigh(xp.clip(matrix, -1.0, 1.0))
        along = (axes * (scale * grad)[:, :, None]).sum(1) / (xp.abs(bends) + 1e-6)
        return -scale * (axes * along[:, None, :]).sum(2)

    def predicted_decrease(self, values: Array) -> Array:
        """(m,), by the quadratic model."""
        bent = self.hess * values
        if self.cross is not None:
            bent = bent + (self._off_diagonal() * values[:, None, :]).sum(2)
        return -((self.grad + bent / 2) * values).sum(1)

    def shrunken(self, values: Array, stretch: Array = 1.0) -> Array:
        """Apply the learning rate, and keep a monotone tree monotone."""
        for bounds in self.bounds:
            values = self.xp.clip(values, stretch * bounds[:, 0], stretch * bounds[:, 1]) * self.moves
        return self.rate * values

    def _off_diagonal(self) -> Array:
        assert self.cross is not None
        k = len(self.moves)
        position = np.zeros((k, k), int)
        position[np.triu_indices(k, 1)] = np.arange(k * (k - 1) // 2)
        return self.cross[:, position + position.T] * (1 - np.eye(k))


@ByRow
def newton_step(by_leaf: Sequence[Array], shared: Sequence[Array]) -> tuple[Array, Array, Array]:
    """The shrunken Newton step of `Leaves`, clipped to the radius, and two numbers for each leaf.

    The first is the decrease that it predicts. The second is its gain, with a minus unless it has far to go.
    """
    leaves = Leaves(by_leaf, shared)
    xp, full = leaves.xp, leaves.newton()
    excess = xp.maximum(xp.abs(full) / leaves.radius, 1.0)
    if leaves.cross is not None:
        excess = excess.max(axis=1, keepdims=True)
    values = leaves.shrunken(full / excess)
    gains = -leaves.grad * values
    return values, leaves.predicted_decrease(values), xp.where(excess > 4, gains, -gains).sum(1)
