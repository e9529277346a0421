"""How derivatives are handed to a learner, and the plain second-order step that gives a tree its values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxboost.learner.interface import Array, Derivatives
from jaxboost.objectives.leaves import Scales, Shrinkage, newton_step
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


class _View(NamedTuple):
    """All that follows from the dials and from which outputs a tree moves."""

    dials: Dials
    gradients: slice | np.ndarray  # its columns of the derivatives
    hessians: slice | np.ndarray
    reg_alpha: np.ndarray
    scales: np.ndarray


class Problem(NamedTuple):
    """The arguments of `Leaves`."""

    by_leaf: tuple[Array, ...]
    shared: tuple[Array, ...]


class NewtonStep:
    """The textbook second-order step and nothing else. It holds the derivatives at the current scores."""

    def __init__(self, scores: Scores, kind: Hessian, penalties: Penalties) -> None:
        self.scores, self.kind, self.penalties = scores, kind, penalties
        self.n_rows, self._k = scores.n_rows, scores.loss.k
        self._ridge = np.full(self._k, 1.0 if penalties.reg_lambda is None else penalties.reg_lambda)
        self.total = np.nan  # the loss at the current scores
        self._sizes, self._squares = np.empty(0), 0.0
        self._dials, self._radius = Dials(*np.ones((len(Dials._fields), self._k))), np.full(self._k, np.inf)
        self._views: dict[bytes, _View] = {}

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

    @property
    def may_sketch(self) -> bool:
        """Whether splits may be chosen on a sketch of many outputs."""
        return False

    def begin_round(self, iteration: int) -> None:
        """Look around, before the round's trees are grown."""

    def derivatives(self, outputs: np.ndarray, seed: int, in_sample: Array | None) -> Derivatives:
        """The input of a learner whose tree moves ``outputs``."""
        k, view, scores, sizes = self._k, self._view(outputs), self.scores, self._sizes.tolist()
        hess_size = self._sizes[k:][view.hessians]
        row_hess = sum(hess_size.tolist()[: len(outputs)]) / self.n_rows
        least_hess, least_gain = self._limits(row_hess, len(outputs))
        return Derivatives(
            grad=scores.grad if len(outputs) == k else scores.grad[:, view.gradients],
            hess=scores.hess if len(outputs) == k else scores.hess[:, view.hessians],
            grad_size=self._sizes[view.gradients],
            hess_size=hess_size,
            reg_lambda=self._ridge[view.gradients],
            reg_alpha=view.reg_alpha,
            gamma=max(self.penalties.gamma / self.gain_unit, least_gain),
            min_child_weight=least_hess,
            row_hess=row_hess,
            noise_gain=len(outputs) * self._squares / max(sum(sizes[k : 2 * k]), 1e-30),
            seed=seed,
            in_sample=in_sample,
        )

    def advance(self, leaf: Array, weight: Array, bounds: Array | None, outputs: np.ndarray, rate: float) -> Array:
        """Give a tree its (m, K) values and add them to the scores."""
        shrinkage = Shrinkage(rate, self.penalties.reg_alpha)
        values = newton_step(*self._problem(leaf, weight, bounds, outputs, shrinkage))[0]
        self._keep(self.scores.derive(self.kind, "exact", self._dials, Move(leaf, values)))
        if not np.isfinite(self.total):
            raise LossError(
                f'The training loss became {self.total} with step="newton", which takes -G/H whatever it leads to. '
                'Use step="auto", which is safe on any loss.'
            )
        self.scores.commit()
        return values

    def _limits(self, row_hess: float, n_outputs: int) -> tuple[float, float]:
        """The learner's least child weight and least gain."""
        least = self.penalties.min_child_weight
        return 1.0 if least is None else least, _XGBOOST_LEAST_GAIN

    def _keep(self, sums: Array) -> None:
        sums = np.asarray(sums)
        self.total, self._sizes, self._squares = float(sums[0]), sums[1:-1], float(sums[-1])

    def _problem(
        self, leaf: Array, weight: Array, bounds: Array | None, outputs: np.ndarray, shrinkage: Shrinkage
    ) -> Problem:
        by_leaf: tuple[Array, ...] = self.scores.leaf_sums(leaf, len(weight)), weight
        if bounds is not None:
            own = np.searchsorted(outputs, np.arange(self._k)).clip(max=len(outputs) - 1)
            by_leaf += (bounds[:, :, own] * self._dials.unit,)
        return Problem(by_leaf, (self._view(outputs).scales, np.array(shrinkage, float), self._ridge, weight[:1]))

    def _view(self, outputs: np.ndarray) -> _View:
        view, dials, k = self._views.get(outputs.tobytes()), self._dials, self._k
        if view is None or view.dials is not dials:
            hessians, moves, per_grad = outputs, np.zeros(k), 1 / (dials.scale * dials.unit)
            moves[outputs] = 1.0
            if self.kind == "full":
                hessians = np.concatenate([outputs, k + np.flatnonzero(np.isin(np.triu_indices(k, 1), outputs).all(0))])
            alpha, scales = self.penalties.reg_alpha / per_grad, Scales(per_grad, dials.unit, self._radius, moves)
            view = _View(dials, _as_slice(outputs), _as_slice(hessians), alpha[outputs], np.array(scales))
            self._views[outputs.tobytes()] = view
        return view


def _as_slice(ascending: np.ndarray) -> slice | np.ndarray:
    """A slice is copied several times faster."""
    first, last = int(ascending[0]), int(ascending[-1])
    return slice(first, last + 1) if last - first == len(ascending) - 1 else ascending
