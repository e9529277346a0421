"""How derivatives are handed to a learner, and the plain second-order step that gives a tree its values."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxboost.learner.interface import Array, Derivatives
from jaxboost.native.jobs import ALONE
from jaxboost.native.structs import address_of
from jaxboost.objectives.leaves import Scales, Shrinkage, newton_step
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.programs import ByRow
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.sketch import chooser
from jaxboost.objectives.trace_errors import LossError
from jaxboost.objectives.tuning import NORMALS, Penalties, Tuning, tune

_XGBOOST_LEAST_GAIN = 1e-6


class View:
    """The step as the trees that move ``outputs`` see it."""

    def __init__(self, step: "NewtonStep", outputs: np.ndarray) -> None:
        k, columns, penalties = step.scores.loss.k, outputs, step.penalties
        if step.kind == "full":
            columns = np.concatenate([outputs, k + np.flatnonzero(np.isin(np.triu_indices(k, 1), outputs).all(0))])
        self._outputs, self._alpha, self._moves = outputs, penalties.reg_alpha, np.bincount(outputs, minlength=k)
        self._chooser = chooser(tuple(outputs.tolist()), tuple(columns.tolist()))
        t = self.tuning = Tuning(n_rows=step.n_rows, k=k, sums=step.sums, n_sums=len(step.sums), normals=NORMALS)
        t.update(n_outputs=len(outputs), n_hessians=len(columns), columns=columns, counts_rows=step.counts_rows)
        default = math.nan if step.counts_rows else 1.0
        t.update(given_lambda=default if penalties.reg_lambda is None else penalties.reg_lambda)
        t.update(given_child=default if penalties.min_child_weight is None else penalties.min_child_weight)
        t.allocate(ridge=k, grad_size=len(outputs), hess_size=len(columns), reg_lambda=len(outputs))
        self.dials: Dials | None = None

    def set_units(self, dials: Dials, radius: np.ndarray) -> None:
        self.dials, per_grad = dials, 1 / (dials.scale * dials.unit)
        self.reg_alpha = (self._alpha / per_grad)[self._outputs]
        self.scales = np.array(Scales(per_grad, dials.unit, radius, self._moves))

    def set_mixtures(self, count: int) -> None:
        if count != self.tuning.n_mixtures:
            self.tuning.update(n_mixtures=count, mixtures=np.empty((len(self._outputs), count), np.float32))

    def choice(self) -> tuple[ByRow | None, tuple[np.ndarray, ...]]:
        """What makes the learner's columns of the derivatives, unless it takes them all, and its shared arrays."""
        t = self.tuning
        if t.n_mixtures:
            return self._chooser, (t.mixtures,)
        return self._chooser if t.n_outputs < t.k else None, ()


class Problem(NamedTuple):
    """The arguments of `Leaves`."""

    by_leaf: tuple[Array, ...]
    shared: tuple[Array, ...]


class NewtonStep:
    """The textbook second-order step and nothing else. It holds the derivatives at the current scores."""

    counts_rows = False  # as in `Tuning`

    def __init__(self, scores: Scores, kind: Hessian, penalties: Penalties) -> None:
        self.scores, self.kind, self.penalties, k = scores, kind, penalties, scores.loss.k
        self.n_rows, self._k = scores.n_rows, k
        self.total = np.nan  # the loss at the current scores
        self.sums = np.zeros(2 + k + (k * (k + 1) // 2 if kind == "full" else k))  # as `Scores.derive` gave them there
        self._dials, self._radius = Dials(*np.ones((len(Dials._fields), k))), np.full(k, np.inf)
        self._views: dict[bytes, View] = {}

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
    def gamma(self) -> float:
        """In that unit."""
        return max(self.penalties.gamma / self.gain_unit, 0.0 if self.counts_rows else _XGBOOST_LEAST_GAIN)

    @property
    def has_slope(self) -> bool:
        return bool(self.sums[1 : 1 + self._k].any())

    @property
    def has_curvature(self) -> bool:
        return bool(self.sums[1 + self._k : -1].any())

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

    def derivatives(self, outputs: np.ndarray, n_mixtures: int, seed: int, in_sample: Array | None) -> Derivatives:
        """The input of a learner whose tree moves ``outputs``, as a sketch unless ``n_mixtures`` is 0."""
        view = self.view(outputs)
        view.set_mixtures(n_mixtures)
        t, rows, (choose, shared) = view.tuning, (self.scores.grad, self.scores.hess), view.choice()
        t.seed = seed
        ALONE.run(address_of(tune), t)
        grad, hess = rows if choose is None else choose(rows, [array.copy() for array in shared])
        width = slice(n_mixtures or None)
        return Derivatives(
            grad=grad,
            hess=hess,
            grad_size=t.grad_size[width].copy(),  # a device may read them later
            hess_size=t.hess_size[width].copy(),
            reg_lambda=t.reg_lambda[width].copy(),
            reg_alpha=view.reg_alpha[width],
            gamma=self.gamma,
            min_child_weight=t.min_child_weight,
            row_hess=t.row_hess,
            noise_gain=t.noise_gain,
            seed=seed,
            in_sample=in_sample,
        )

    def advance(self, leaf: Array, weight: Array, bounds: Array | None, outputs: np.ndarray, rate: float) -> Array:
        """Give a tree its (m, K) values and add them to the scores."""
        values = newton_step(*self._problem(leaf, weight, bounds, outputs, rate))[0]
        self._keep(self.scores.derive(self.kind, "exact", self._dials, Move(leaf, values)))
        if not np.isfinite(self.total):
            raise LossError(
                f'The training loss became {self.total} with step="newton", which takes -G/H whatever it leads to. '
                'Use step="auto", which is safe on any loss.'
            )
        self.scores.commit()
        return values

    def plain_rounds(self, iteration: int) -> int:
        """How many rounds from this one on need nothing but `newton_step`, as long as that is accepted."""
        return 2**62

    def resume(self, total: float, is_refused: bool) -> None:
        """Go on after such rounds. A step that ``is_refused`` has left its own derivatives."""
        if is_refused:
            self.refresh()
        self.total = total

    def shrinkage(self, rate: float, tuning: Tuning) -> Shrinkage:
        return Shrinkage(rate, self.penalties.reg_alpha, tuning.own_share)

    def view(self, outputs: np.ndarray) -> View:
        view = self._views.get(outputs.tobytes()) or self._views.setdefault(outputs.tobytes(), View(self, outputs))
        if view.dials is not self._dials:
            self._update(view)
        return view

    def _update(self, view: View) -> None:
        view.set_units(self._dials, self._radius)

    def _keep(self, sums: Array) -> None:
        self.sums[:] = sums
        self.total = float(self.sums[0])

    def _problem(self, leaf: Array, weight: Array, bounds: Array | None, outputs: np.ndarray, rate: float) -> Problem:
        view = self.view(outputs)
        ALONE.run(address_of(tune), view.tuning)
        by_leaf: tuple[Array, ...] = self.scores.leaf_sums(leaf, len(weight)), weight
        if bounds is not None:
            own = np.searchsorted(outputs, np.arange(self._k)).clip(max=len(outputs) - 1)
            by_leaf += (bounds[:, :, own] * self._dials.unit,)
        shrinkage = np.array(self.shrinkage(rate, view.tuning), float)
        return Problem(by_leaf, (view.scales, shrinkage, view.tuning.ridge.copy(), weight[:1]))
