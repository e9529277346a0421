"""One tree's leaves as a small optimisation problem. The same code runs on NumPy and JAX arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.learner.interface import Array
from jaxboost.objectives.passes import Dials
from jaxboost.objectives.programs import fused
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.search import line_search

_DEVICE_TRIALS = 8


@fused
def _penalised(sums: Array, values: Array, ridge: Array, alpha: float, radius: Array, moves: Array) -> Any:
    """Each leaf's objective and its gradient at ``values``, from the sums of a probe there."""
    xp = sums.__array_namespace__()
    inner = xp.clip(values, -radius, radius)
    penalty = (ridge * inner * (values - inner / 2) + alpha * xp.abs(values)).sum(1)
    return sums[:, 0] + penalty, (sums[:, 1:] + ridge * inner + alpha * xp.sign(values)) * moves


@dataclass(eq=False)
class Leaves:
    """Minimise the loss after adding w to each leaf's rows, plus ``ridge * huber(w, radius) + alpha * |w|``.

    Arrays are (m, K) for m nodes, in the loss's own units. Outputs that the tree does not move have ``grad`` 0.
    """

    scores: Scores
    leaf: Array  # (n,) each row's node
    weight: Array  # (m,)
    grad: Array
    hess: Array  # the diagonal
    cross: Array | None  # (m, K(K-1)/2): the rest of a full Hessian
    ridge: Array
    alpha: float
    radius: np.ndarray  # (K,)
    moves: np.ndarray  # (K,) bool

    def __post_init__(self) -> None:
        self.xp = self.grad.__array_namespace__()

    def newton(self, grad: Array | None = None) -> Array:
        """The minimiser of the quadratic model, or 0 where it has none."""
        xp, grad, diagonal = self.xp, self.grad if grad is None else grad, self.hess + self.ridge
        if self.alpha:
            grad = grad - xp.clip(grad, -self.alpha, self.alpha)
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
        bent = self.hess * values
        if self.cross is not None:
            bent = bent + (self._off_diagonal() * values[:, None, :]).sum(2)
        return -((self.grad + bent / 2) * values).sum()

    def searched(self, dials: Dials, tolerance: float, n_directions: int, by_value: bool) -> tuple[Array, Array]:
        """Line-search the loss along conjugate directions. Returns the values, and their length in Newton steps.

        Independent rows give each leaf its own search, and coupled rows give the tree one. Without ``by_value`` only
        slopes steer it, as when g is capped.
        """
        xp = self.xp

        def measure(values: Array) -> tuple[Array, Array]:
            sums = self.scores.probe(Move(self.leaf, values), dials)
            value, grad = _penalised(sums, values, self.ridge, self.alpha, self.radius, self.moves)
            value = self._per_search(value)
            return value if by_value else 0 * value, grad

        def along(start: Array, direction: Array, value: Array, grad: Array) -> Array:
            def evaluate(t: Array) -> tuple[Array, Array]:
                value, grad = measure(start + t[:, None] * direction)
                return value, self._per_search((grad * direction).sum(1))

            slope = self._per_search((grad * direction).sum(1))
            smallest = 1 / self._per_search(xp.abs(direction / dials.nudge).sum(1))
            value = xp.where(xp.isfinite(value), value, xp.inf)
            return line_search(evaluate, value, slope, smallest, tolerance, None if xp is np else _DEVICE_TRIALS)

        grad, values = self.grad, xp.zeros_like(self.grad)
        direction = step = self.newton()
        multiple = along(values, direction, measure(values)[0], grad + self.alpha * xp.sign(direction))
        values = multiple[:, None] * direction
        first = self._per_search((self.grad * values).sum(1))
        for _ in range(n_directions - 1):
            old_grad, old_step, (value, grad) = grad, step, measure(values)
            step = self.newton(grad)
            new, old = (self._per_search(each.sum(1)) for each in ((grad - old_grad) * step, old_grad * old_step))
            direction = step + xp.where(old < 0, xp.maximum(new / old, 0.0), 0.0)[:, None] * direction  # Polak-Ribiere
            values = values + along(values, direction, value, grad)[:, None] * direction
        # Where the later directions gain most, the Newton step points the wrong way, whatever its length.
        astray = self._per_search((self.grad * values).sum(1)) < 2 * first
        return values, xp.where(astray, 10 * xp.maximum(multiple, 1.0), multiple) * xp.ones(len(values))

    def changes(self, values: Array, dials: Dials) -> Array:
        """(m,): how much each leaf's true loss changes. Only for independent rows."""
        plain = dials._replace(pull=0 * dials.pull)
        after, before = (self.scores.probe(Move(self.leaf, w), plain)[:, 0] for w in (values, 0 * values))
        return self.xp.where(self.xp.isfinite(after), after - before, self.xp.inf)

    def _per_search(self, by_leaf: Array) -> Array:
        return by_leaf.sum(keepdims=True) if self.scores.loss.coupled else by_leaf

    def _off_diagonal(self) -> Array:
        assert self.cross is not None
        k = len(self.moves)
        position = np.zeros((k, k), int)
        position[np.triu_indices(k, 1)] = np.arange(k * (k - 1) // 2)
        return self.cross[:, position + position.T] * (1 - np.eye(k))
