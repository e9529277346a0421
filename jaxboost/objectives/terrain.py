"""What the loss looks like around the current scores, measured on a sample of rows in the problem's own units."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxboost.objectives.loss import Context
from jaxboost.objectives.passes import TIE, Dials
from jaxboost.objectives.sample import Sample

BLEND = 0.3  # the share of the mean curvature in a row's curvature, where h alone misleads
KNEE = 4.0  # in reaches: beyond it a leaf's penalty grows linearly, so that a distant leaf can travel
_CEILING = 30.0  # in mean curvatures: a spike of h at a rounded kink must not pin its leaf
# Splits on a smooth loss see this share of the mean curvature in every row, and this multiple of |g| / radius, so
# that many flat rows, or a few far-off ones, weigh enough for a leaf of their own.
_PADDING, _DAMPING = 0.1, 0.15
_PULL = 0.05  # in mean slopes: enough to move a leaf that has no other, too little to shift an optimum
_ROUGH_BEND, _ROUGH_CONCAVE = 2.5, 0.05


@dataclass(frozen=True, eq=False)
class Terrain:
    """Arrays are (K,). Slopes and curvatures are per unit of weight."""

    reach: np.ndarray  # the move that changes g by half of its size
    radius: np.ndarray  # how far the quadratic model is trusted
    slope: np.ndarray  # the mean |g|
    curvature: np.ndarray  # the mean |h|, with spikes cut off
    cap: np.ndarray  # a low quantile of |g| where most rows are concave, else inf
    pull: np.ndarray  # the slope toward y that rows stranded in a flat tail need, else 0
    rough: bool  # kinked or non-convex: h does not tell how g changes over the reach
    even: bool  # h is the same on every row, before and after a move: the loss is quadratic, or piecewise linear
    loss_unit: float  # a typical row's change of loss over the reach

    @classmethod
    def assumed(cls, reach: np.ndarray) -> "Terrain":
        return cls(reach, KNEE * reach, 1 / reach, 0 * reach, np.full(len(reach), np.inf), 0 * reach, True, False, 1.0)

    @cached_property
    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def change_since(self, before: "Terrain") -> float:
        """The mean change of the reach and the slope as a logarithm, or inf if the terrain is of another kind."""
        ratios = np.concatenate([self.reach / before.reach, self.slope / before.slope])
        return float(np.abs(np.log(ratios)).mean()) if self.rough == before.rough else np.inf

    @cached_property
    def dials(self) -> Dials:
        mean, share = self.slope / (2 * self.reach), np.where(np.isfinite(self.cap), 0.0, 1 - BLEND)
        # A tree that serves several outputs fits each less closely, which twice the secant step makes up for.
        wanted = mean if len(mean) == 1 else mean / 2
        floor = np.maximum(wanted - share * self.curvature, (1 - share) * mean)
        ceiling, padding, damping = _CEILING * mean, _PADDING * mean, _DAMPING / self.radius
        scale, nudge = np.full(len(mean), 1 / self.loss_unit), TIE * self.reach
        return Dials(self.reach, scale, nudge, self.cap, self.pull, share, ceiling, floor, padding, damping)

    @cached_property
    def first_order_dials(self) -> Dials:
        """For Friedman's step: every row has the same curvature per unit of weight."""
        return self.dials._replace(share=0 * self.reach, floor=self.slope / (2 * self.reach))

    @property
    def is_quadratic(self) -> bool:
        return self.even and not self.rough

    @cached_property
    def bend(self) -> float:
        """The reach over the radius: 0 for a quadratic loss."""
        return float((self.reach / self.radius).mean())


def survey(sample: Sample, scores: np.ndarray, terrain: Terrain, context: Context, blind: bool = False) -> Terrain:
    """Measure the terrain at the sample's ``scores``, looking again until the reach is about right.

    ``blind`` says that the reach is a mere guess, which may be wrong by many orders of magnitude.
    """
    reach, last_reach, last_ratio = terrain.reach, terrain.reach, np.full(sample.loss.k, np.nan)
    settled, too_short, too_long = np.zeros(len(reach), bool), np.zeros(len(reach)), np.full(len(reach), np.inf)
    for attempt in range(60):
        found, ratio = _look(sample, scores, reach, terrain, context)
        # Without a slope there is nothing to measure, unless the nudge is so long that every row seems tied.
        ratio = np.where(np.isnan(ratio), 2.0**-16 if blind and attempt < 8 else 1.0, ratio)
        saturated = ~settled & (reach > last_reach) & (ratio > 1) & np.isfinite(ratio) & (ratio > 0.95 * last_ratio)
        settled |= saturated
        ratio = np.where(settled, 1.0, ratio)
        is_off = (np.abs(np.log(ratio)) > np.log(1.5 if blind else 3)) & (too_long > 1.5 * too_short)
        if not (saturated | is_off).any():
            break
        # Where g grows exponentially, or jumps, following the ratio would swing from one side to the other for ever.
        too_short, too_long = np.where(ratio > 1, reach, too_short), np.where(ratio < 1, reach, too_long)
        step = np.clip(ratio, 2.0**-16, 4096) ** (0.5 if found.rough else 1.0)
        step = np.where((too_short > 0) & (too_long < np.inf) & ~settled, np.sqrt(too_short * too_long) / reach, step)
        reach, last_reach, last_ratio = np.where(saturated, last_reach, reach * step).clip(1e-100, 1e100), reach, ratio
    # Residuals shrink from round to round, so follow them down at once.
    return replace(found, reach=np.maximum(found.reach * np.sqrt(np.clip(ratio, 0.1, 1)), 1e-100))


def _look(
    sample: Sample, scores: np.ndarray, reach: np.ndarray, before: Terrain, context: Context
) -> tuple[Terrain, np.ndarray]:
    """The terrain as it seems over ``reach``, and the factor by which that is too short (NaN if g is 0)."""
    weight, looked = sample.weight[:, None], sample.surroundings(scores, reach, context)
    g, h = np.where(np.isfinite(looked[:2]), looked[:2], 0.0)
    sides = np.where(np.isfinite(looked[2:4]), looked[2:4], -g)  # the edge of the domain is a wall
    moving = g != 0
    concave = ((h * reach < -1e-6 * np.abs(g)) & moving).sum(0) / np.maximum(moving.sum(0), 1)
    cap = np.full(len(reach), np.inf)
    if (concave > 0.5).all() and not sample.loss.coupled:
        cap = _cap(g / weight)
        g, sides = np.clip(g, -cap * weight, cap * weight), np.clip(sides, -cap * weight, cap * weight)
    size, above, below = np.abs(g).sum(0), sides[0] - g, g - sides[1]
    untied = moving | (sides[0] * sides[1] >= 0)
    change = ((np.abs(above) + np.abs(below)) * untied).sum(0) / 2
    # How much h changes over the reach, as a multiple of h.
    bend = (np.abs(above - h * reach) + np.abs(below - h * reach)).sum(0) / (np.abs(h).sum(0) * reach)
    bend = np.where(size > 0, bend, 1.0)
    slope = np.where(size > 0, size / weight.sum(), before.slope)
    pull = _pull(np.abs(g) / weight, looked[4] / weight, slope)
    rough = not (bend <= _ROUGH_BEND).all() or bool((concave > _ROUGH_CONCAVE).any())
    rough = (rough if size.any() else before.rough) or bool(pull.any())
    radius = KNEE * reach if rough else 2 * reach / np.maximum(bend, 1e-30)
    loss_unit = max(float((slope * reach).mean() * weight.mean()), 1e-200)
    curvature = np.minimum(np.abs(h), _CEILING * slope / (2 * reach) * weight).sum(0) / weight.sum()
    even = not h.any() or bool(bend.max() < 1e-4 and (np.ptp(h / weight, axis=0) <= 1e-9 * h[0] / weight[0]).all())
    ratio = np.where(size > 0, size / 2 / change, np.nan)
    return Terrain(reach, radius, slope, curvature, cap, pull, rough, even, loss_unit), ratio


def _pull(size: np.ndarray, chord: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """A row is stranded if it has almost no slope, although it would be better off at its y, as every row would."""
    stranded = (chord > 1.5 * size + 1e-12 * slope) & (size < _PULL * slope)
    return _PULL * slope * (((chord < -1e-6 * slope).mean(0) < 0.01) & (stranded.mean(0) > 0.01))


def _cap(g: np.ndarray) -> np.ndarray:
    """In the tails of a redescending loss, the few rows near their minimum would drown the others."""
    return np.array([np.quantile(np.abs(column[column != 0]), 0.1) for column in g.T])
