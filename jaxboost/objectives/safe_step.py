"""The step that is safe on any loss. docs/method.md derives it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numba.extending import register_jitable

from jaxboost.learner.interface import Array
from jaxboost.objectives.leaf_search import changes, searched
from jaxboost.objectives.leaves import Leaves, Shrinkage, newton_step
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.sample import Sample
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.step import NewtonStep, Problem, View
from jaxboost.objectives.terrain import Terrain, survey
from jaxboost.objectives.tuning import Penalties, Tuning

# While the Newton step is trusted, surveys are this many rounds apart: the longer, the less the last one changed.
_SHORTEST_GAP, _LONGEST_GAP, _SMALL_CHANGE = 8, 32, 0.15
_FEW_OUTPUTS = 4  # as many as three conjugate directions can sort out
SETTLED = 2e-6  # in reaches: a step toward the start value that is this short is the last


@register_jitable(_nrt=False, no_cfunc_wrapper=True)
def wanted_decrease(predicted: float, far_to_go: float) -> float:
    """What a Newton step must achieve, from the sums of the two numbers that `newton_step` gives."""
    return math.inf if far_to_go > 0 else max(predicted / 2, 0.0)


@register_jitable(_nrt=False, no_cfunc_wrapper=True)
def is_accepted(before: float, after: float, wanted: float) -> bool:
    return not after > before - wanted + 1e-15 * abs(before)  # that much is rounding


class SafeStep(NewtonStep):
    """A Newton step where it does what it predicts, and a line search on the true loss where it does not.

    With ``gradient`` it is Friedman's step: equal curvature for every row, and always the search. With ``settling``
    it looks for the start value, where several outputs need the search to converge quickly.
    """

    counts_rows = True

    def __init__(
        self,
        scores: Scores,
        kind: Hessian,
        penalties: Penalties,
        sample: Sample,
        state: dict[str, Any],
        gradient: bool,
        settling: bool = False,
    ) -> None:
        super().__init__(scores, kind, penalties)
        self._sample, self._gradient = sample, gradient
        self._settling, self._settles_several = settling, settling and scores.loss.k > 1
        self._always_search = gradient or self._settles_several or (settling and scores.loss.coupled)
        self.terrain = self._upcoming = Terrain(**state["terrain"])  # of the derivatives held, and of the next ones
        self._misled: bool = state.get("misled", False)  # the last search ended far from the Newton step
        self._untried: bool = state.get("untried", True)  # no step yet: the start value may sit in a kink
        self._audit = False  # this round checks the Newton step against a search, if the terrain is rough
        self._stalled: bool = state.get("stalled", False)  # the last search gained next to nothing
        self._jumpy: bool = state.get("jumpy", False)  # the loss's value does not follow its gradient
        self._surveyed: int = state.get("surveyed", 1 - _SHORTEST_GAP)  # the round of the last audit
        self._gap: int = state.get("gap", _SHORTEST_GAP)
        self._is_trusted = False  # the last step was Newton's

    def state(self) -> dict[str, Any]:
        flags = {"misled": self._misled, "untried": self._untried, "stalled": self._stalled, "jumpy": self._jumpy}
        return {"terrain": self.terrain.as_dict, "surveyed": self._surveyed, "gap": self._gap, **flags}

    def refresh(self) -> None:
        self._keep(self._derive(None))
        self._settle()

    @property
    def is_even(self) -> bool:
        return self._gradient or self.terrain.even

    @property
    def may_sketch(self) -> bool:
        return self.terrain.is_quadratic and not (self._gradient or self.kind == "full" or self.penalties.reg_alpha)

    def begin_round(self, iteration: int) -> None:
        self._gap = _SHORTEST_GAP if self._misled else self._gap
        self._audit = iteration >= self._surveyed + self._gap and not self._untried
        due = self._audit or (self._searching and not self.scores.loss.coupled)
        if due and not self._untried and np.isfinite(self.total):
            self._upcoming = survey(self._sample, self.scores.raw(self._sample.rows), self.terrain, self.scores.context)
            if self._stalled and np.isfinite(self._upcoming.cap).any():  # the true loss decides the fine detail
                self._upcoming = replace(self._upcoming, cap=self.terrain.cap + np.inf)
        if self._audit:
            is_steady = iteration > _SHORTEST_GAP and self._upcoming.change_since(self.terrain) < _SMALL_CHANGE
            is_steady |= self._upcoming.is_quadratic and self.terrain.is_quadratic  # the reach is then a mere unit
            self._surveyed, self._gap = iteration, min(2 * self._gap, _LONGEST_GAP) if is_steady else _SHORTEST_GAP

    def advance(self, leaf: Array, weight: Array, bounds: Array | None, outputs: np.ndarray, rate: float) -> Array:
        problem, searching, self._untried = self._problem(leaf, weight, bounds, outputs, rate), self._searching, False
        values = None if searching else self._newton(problem, leaf)
        self._is_trusted = values is not None
        return self._search(Leaves(*problem), leaf, rate) if values is None else values

    def plain_rounds(self, iteration: int) -> int:
        is_plain = self._is_trusted and not (self._jumpy or (self.terrain.rough and self._k == 1))
        return self._surveyed + self._gap - iteration if is_plain else 0

    def resume(self, total: float, is_refused: bool) -> None:
        super().resume(total, is_refused)
        self._is_trusted = not is_refused

    def shrinkage(self, rate: float, tuning: Tuning) -> Shrinkage:
        return super().shrinkage(rate, tuning)._replace(hess_counts=not self.terrain.rough, least_share=0.0)

    def _update(self, view: View) -> None:
        super()._update(view)
        view.tuning.update(is_rough=self.terrain.rough, bend=self.terrain.bend)

    @property
    def _searching(self) -> bool:
        # One length for several outputs fits them worse than the secant curvature does, so that is only audited.
        rough = self.terrain.rough and (self._audit or self.scores.loss.k == 1)
        return self._always_search or self._misled or self._untried or rough

    def _newton(self, problem: Problem, leaf: Array) -> Array | None:
        values, decrease, far_to_go = newton_step(*problem)
        if self._settling and bool((abs(values) <= SETTLED * self.terrain.reach).all()):
            return values  # the last step: the loss is too coarse to check it
        sums = self._derive(Move(leaf, values))  # first, so that a device is waited for only once
        return values if self._accept(sums, wanted_decrease(float(decrease.sum()), float(far_to_go.sum()))) else None

    def _search(self, leaves: Leaves, leaf: Array, rate: float) -> Array:
        xp, coupled, dials = leaves.xp, self.scores.loss.coupled, self._dials
        # A shrunken step needs no precise length, nor does one of many toward the start value.
        tolerance = 0.2 if rate <= 0.5 or self._settles_several else max(0.2 * (1 - rate), 1e-3)
        entangled = self._misled if coupled else self.terrain.rough and 1 < leaves.moves.sum() <= _FEW_OUTPUTS
        entangled |= self._settles_several and not (coupled or self.terrain.rough)
        n_directions, before = 3 if entangled and not self._gradient else 1, self.total
        by_value = not (self._jumpy or np.isfinite(dials.cap).any())
        values, multiple = searched(leaves, self.scores, leaf, dials, tolerance, n_directions, by_value)
        gains = xp.abs(leaves.grad * values).sum(1)
        stretch = xp.maximum(xp.nan_to_num((gains * multiple).sum() / gains.sum()), 1e-30)
        values = self._descend(Move(leaf, leaves.shrunken(values, stretch)), separately=not (coupled or leaves.bounds))
        self._stalled = not before - self.total > 1e-3 * rate * self.gain_unit * self.n_rows
        if coupled and not self.total < before and not self._jumpy:
            self._jumpy = self._jumps(leaves, leaf)
        most = 4.0 if self.terrain.rough else 2.5
        off = (gains > 0) & ((multiple < 1 / most) | (multiple > most))
        rows = leaves.weight * (gains > 0)
        self._misled = bool(((gains * off).sum() > gains.sum() / 2) | ((rows * off).sum() > rows.sum() / 3))
        return values

    def _jumps(self, leaves: Leaves, leaf: Array) -> bool:
        """Whether a tiny step raises the loss by far more than any slope explains, as LambdaRank's weights do."""
        tiny = 1e-5 * leaves.newton()
        rise = float(self.scores.value(Move(leaf, tiny))) - self.total
        return rise > 1e3 * float(leaves.predicted_decrease(tiny).sum()) + 1e-9 * abs(self.total)

    def _descend(self, move: Move, separately: bool) -> Array:
        """Take as much of a step as does not raise the loss. Shrinking can undo descent on a non-convex loss."""
        values, xp = move.values, move.values.__array_namespace__()
        if self._accept(self._derive(move)):
            return values
        if separately:  # hold back the worst leaves, and no more than needed: choosing by luck is overfitting
            change = changes(self.scores, move, self._dials)
            ordered = xp.sort(change)
            worst_kept = xp.where(xp.cumsum(ordered) < 0, ordered, 0.0).max()
            options = [xp.where((change <= worst_kept)[:, None], values, 0.0)]
        else:
            options = [values * factor for factor in (0.25, 1 / 32, 1 / 1024)]
        for option in options:
            if self._accept(self._derive(Move(move.leaf, option))):
                return option
        self.resume(self.total, is_refused=True)
        return xp.zeros_like(values)

    def _accept(self, sums: Array, wanted: float = 0.0) -> bool:
        """Take the step just derived if it lowers the loss by ``wanted``. So that pass gives the next derivatives."""
        sums, before = np.asarray(sums), self.total
        if not (math.isfinite(sums[0]) and (self._jumpy or is_accepted(before, float(sums[0]), wanted))):
            return False
        self.scores.commit()
        self._keep(sums)
        self._settle()
        self.total = self.total if self._jumpy else min(self.total, before)
        return True

    def _derive(self, move: Move | None) -> Array:
        treatment = "rough" if self._upcoming.rough or self._gradient else "two-sided" if self._untried else "smooth"
        return self.scores.derive(self.kind, treatment, self._upcoming_dials(), move)

    def _upcoming_dials(self) -> Dials:
        return self._upcoming.first_order_dials if self._gradient else self._upcoming.dials

    def _settle(self) -> None:
        self.terrain, self._dials, self._radius = self._upcoming, self._upcoming_dials(), self._upcoming.radius
