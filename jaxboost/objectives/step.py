"""How derivatives are handed to a learner, and the plain second-order step that gives a tree its values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.learner.interface import Array, Derivatives
from jaxboost.objectives.leaves import Leaves
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.trace_errors import LossError

_XGBOOST_LEAST_GAIN = 1e-6


@dataclass(frozen=True)
class Penalties:
    reg_lambda: float | None = 0.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    min_child_weight: float | None = None


class NewtonStep:
    """The textbook second-order step and nothing else. It holds the derivatives at the current scores."""

    def __init__(self, scores: Scores, kind: Hessian, penalties: Penalties) -> None:
        self.scores, self.kind, self.penalties = scores, kind, penalties
        self.n_rows, self._ridge = scores.n_rows, 1.0 if penalties.reg_lambda is None else penalties.reg_lambda
        self.total = np.nan  # the loss at the current scores
        self._sizes, self._squares = np.empty(0), 0.0
        self._dials = Dials(*np.ones((len(Dials._fields), scores.loss.k)))

    def state(self) -> dict[str, Any]:
        """What a continued fit needs, to take the very steps that this one would."""
        return {}

    def refresh(self) -> None:
        """Derive at the current scores: at first, and when the loss has changed."""
        self._keep(self.scores.derive(self.kind, "exact", self._dials))

    @property
    def gain_unit(self) -> float:
        """The amount of loss that counts as 1 in the derivatives held."""
        return 1 / float(self._dials.scale[0])

    @property
    def has_slope(self) -> bool:
        return bool(self._sizes[: self.scores.loss.k].any())

    @property
    def has_curvature(self) -> bool:
        return bool(self._sizes[self.scores.loss.k :].any())

    @property
    def is_even(self) -> bool:
        """Whether each output's curvature is the same on every row, per unit of weight."""
        return False

    def begin_round(self, iteration: int) -> None:
        """Look around, before the round's trees are grown."""

    def derivatives(self, outputs: np.ndarray, seed: int, in_sample: Array | None) -> Derivatives:
        """The input of a learner whose tree moves ``outputs``."""
        k, dials, penalties = self.scores.loss.k, self._dials, self.penalties
        grad, hess, grad_size, hess_size = self.scores.grad, self.scores.hess, self._sizes[:k], self._sizes[k:]
        if len(outputs) < k:
            columns = outputs
            if self.kind == "full":
                pairs = np.isin(np.triu_indices(k, 1), outputs).all(0)
                columns = np.concatenate([outputs, k + np.flatnonzero(pairs)])
            grad, hess = grad.take(outputs, axis=1), hess.take(columns, axis=1)
            grad_size, hess_size = grad_size[outputs], hess_size[columns]
        mean_hess = hess_size[: len(outputs)] / self.n_rows
        ridge, least_hess, least_gain = self._limits(mean_hess)
        return Derivatives(
            grad=grad,
            hess=hess,
            grad_size=grad_size,
            hess_size=hess_size,
            reg_lambda=ridge,
            reg_alpha=penalties.reg_alpha * (dials.scale * dials.unit)[outputs],
            gamma=max(penalties.gamma / self.gain_unit, least_gain),
            min_child_weight=least_hess,
            row_hess=sum(mean_hess.tolist()),
            noise_gain=len(outputs) * self._squares / max(sum(self._sizes[k : 2 * k].tolist()), 1e-30),
            seed=seed,
            in_sample=in_sample,
        )

    def advance(self, leaf: Array, weight: Array, bounds: Array | None, outputs: np.ndarray, rate: float) -> Array:
        """Give a tree its (m, K) values and add them to the scores."""
        leaves = self._leaves(leaf, weight, outputs)[0]
        values = rate * self._bounded(leaves.newton(), bounds, outputs)
        self._keep(self.scores.derive(self.kind, "exact", self._dials, Move(leaf, values)))
        if not np.isfinite(self.total):
            raise LossError(
                f'The training loss became {self.total} with step="newton", which takes -G/H whatever it leads to. '
                'Use step="auto", which is safe on any loss.'
            )
        self.scores.commit()
        return values

    def _limits(self, mean_hess: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The learner's lambda, least child weight and least gain."""
        least = self.penalties.min_child_weight
        return np.full(len(mean_hess), self._ridge), 1.0 if least is None else least, _XGBOOST_LEAST_GAIN

    def _keep(self, sums: Array) -> None:
        sums = np.asarray(sums)
        self.total, self._sizes, self._squares = float(sums[0]), sums[1:-1], float(sums[-1])

    def _leaves(self, leaf: Array, weight: Array, outputs: np.ndarray) -> tuple[Leaves, Array]:
        """The leaves' problem in the loss's own units, and each leaf's sum of |g|."""
        k, dials, sums = self.scores.loss.k, self._dials, self.scores.leaf_sums(leaf, len(weight))
        moves = np.zeros(k, bool)
        moves[outputs] = True
        per_grad, cross = 1 / (dials.scale * dials.unit), None
        if self.kind == "full":
            first, second = np.triu_indices(k, 1)
            cross = sums[:, 3 * k :] * (per_grad[first] / dials.unit[second])
        grad, hess = sums[:, :k] * (per_grad * moves), sums[:, 2 * k : 3 * k] * (per_grad / dials.unit)
        ridge, alpha = self._ridge, self.penalties.reg_alpha
        leaves = Leaves(self.scores, leaf, weight, grad, hess, cross, ridge, alpha, np.full(k, np.inf), moves)
        return leaves, sums[:, k : 2 * k] * per_grad

    def _bounded(self, values: Array, bounds: Array | None, outputs: np.ndarray, stretch: Array = 1.0) -> Array:
        """Keep a monotone tree monotone."""
        if bounds is None:
            return values
        xp, every = values.__array_namespace__(), np.arange(values.shape[1])
        bounds = bounds[:, :, np.searchsorted(outputs, every).clip(max=len(outputs) - 1)] * self._dials.unit
        return xp.where(np.isin(every, outputs), xp.clip(values, stretch * bounds[:, 0], stretch * bounds[:, 1]), 0.0)
