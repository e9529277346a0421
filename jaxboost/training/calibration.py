"""Correct a model's over-confidence on held-out rows, from nothing but the loss's values.

Trees fit their own rows too well, so a learned scale comes out too small and a probability too extreme. Each output's
sum of trees is therefore shrunk and shifted. Both numbers follow the held-out loss while the trees grow, so early
stopping judges the corrected model, and a mean may go on improving after its scale has begun to collapse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from jaxboost.model.forest import Forest
from jaxboost.training.booster import Booster

EVERY = 8  # rounds
FEW_OUTPUTS = 4  # more outputs share one factor and get no shifts of their own
_LEAST_FACTOR = 0.5  # and none is above 1, since a step outwards could leave the loss's domain
# Moves are in reaches, the loss's own unit. A mean of n rows is uncertain by about _NOISE / sqrt(n) of them.
_TRIAL, _LONGEST, _FURTHEST, _NOISE = 0.25, 1.0, 16.0, 2.5
_LARGEST_TRIAL_FACTOR = 0.1


class Correction(NamedTuple):
    """The sum of trees f becomes ``factor * f + shift``. Both are (K,)."""

    factor: np.ndarray
    shift: np.ndarray

    def of(self, f: np.ndarray) -> np.ndarray:
        return self.factor * f + self.shift

    def part(self, share: float | np.ndarray) -> "Correction":
        return Correction(1 - share * (1 - self.factor), share * self.shift)


class Calibration:
    """One correction for all the boosters, whose validation scores it keeps corrected."""

    def __init__(self, boosters: Sequence[Booster]) -> None:
        job = boosters[0].job
        self._boosters, self._k, self._cluster = boosters, job.k, job.engine.cluster
        self._now = Correction(np.ones(job.k), np.zeros(job.k))
        self._by_round = [self._now]
        # Of all their validation rows in a line. NumPy is fast along adjacent rows, so the order is Fortran's.
        self._held = [slice(*ends) for ends in pairwise(accumulate((len(b.valid or ()) for b in boosters), initial=0))]
        self._start = self._sums = np.empty((self._held[-1].stop, job.k), order="F")  # and the trees', uncorrected
        for booster, rows in zip(boosters, self._held, strict=True):
            assert booster.valid is not None
            self._start[rows] = booster.valid.raw + booster.origin.base
        self._total = np.nan
        self.drift = np.zeros(job.k)  # how far the latest correction moves each output's mean, in reaches

    def before_rounds(self, done: int, most: int) -> int:
        """Choose the next rounds' correction, and give how many it holds for. A refit finds it chosen already."""
        if done + 1 < len(self._by_round):
            return most
        if done > 1 and done % EVERY == 1 and self._boosters[0].settings.step != "newton":
            self._update()  # just after the slow outputs have moved
        n_rounds = min(most, -done % EVERY + 1)
        self._by_round += [self._now] * n_rounds
        return n_rounds

    def corrected(self, forest: Forest) -> Forest:
        """Apply the correction of the forest's last round. The leaves share the shift, so the start value stays."""
        factor, shift = self._by_round[forest.n_rounds]
        shares = forest.moves / np.maximum(forest.moves.sum(0), 1)
        added = (shares * shift)[forest.tree_of_node] * ~forest.is_split[:, None]
        return replace(forest, value=forest.value * factor + added)

    def keep_share(self, share: float) -> None:
        """Make only this share of every correction."""
        self._by_round = [correction.part(share) for correction in self._by_round]

    def held_out_scores(self, n_rounds: int) -> Iterator[np.ndarray]:
        """Each booster's validation scores after that many rounds, corrected."""
        sums = np.concatenate([booster.rewind_valid(n_rounds) for booster in self._boosters]) - self._start
        scores = self._start + self._by_round[n_rounds].of(sums)
        yield from (scores[rows] for rows in self._held)

    def keep_in_domain(self, refit: Booster) -> None:
        """Give up the corrections if they take any row of ``refit`` to where the loss is not finite."""
        job, start = refit.job, refit.rows.raw + refit.origin.base
        scores = job.engine.scores(job.loss.on(refit.rows.targets))
        scores.context = scores.loss.context(refit.params(len(refit.rounds)))
        scores.reset(start + self._by_round[len(refit.rounds)].of(refit.train_scores() - start))
        if not np.isfinite(float(scores.value())):
            self._by_round = self._by_round[:1] * len(self._by_round)

    def _update(self) -> None:
        """One step of coordinate descent for each number."""
        boosters, now = self._boosters, self._now
        scores = np.asfortranarray(np.concatenate([booster.valid_scores() for booster in boosters]))
        self._sums = sums = (scores - self._start - now.shift) / now.factor
        moments = np.stack([np.full(self._k, len(sums)), sums.sum(0), np.square(sums).sum(0)])
        n, total, squares = np.sum(self._cluster.gather(moments), axis=0)
        mean, noise = total / n, _NOISE / np.sqrt(n[0])
        reach = np.mean([booster.rounds[-1].state["terrain"]["reach"] for booster in boosters], axis=0)
        variance = np.maximum(squares / n - mean**2, 0) / reach**2
        # What helped while residuals were large must not outlive them: it shrinks with the reach, or is given up.
        extent = np.abs(now.of(mean) - mean) / reach + (1 - now.factor) * np.sqrt(variance)
        kept = _FURTHEST / np.maximum(extent if self._k <= FEW_OUTPUTS else extent.mean(), _FURTHEST)
        options = [self._by_round[0], now.part(kept)]
        totals = np.nan_to_num([self._try(option) for option in options], nan=np.inf, posinf=np.inf)
        self._now, self._total = options[totals.argmin()], totals.min()
        is_few = self._k <= FEW_OUTPUTS
        for chosen in np.eye(self._k) if is_few else np.ones((1, self._k)):
            if is_few:
                self._descend(Correction(0 * chosen, chosen * reach), _TRIAL, noise, -_LONGEST, _LONGEST)
            spread = np.sqrt(variance @ chosen / chosen.sum())
            if spread > noise:  # shrink about the mean, which leaves the best shift as it is
                factor, trial = self._now.factor[chosen.argmax()], min(_TRIAL, _LARGEST_TRIAL_FACTOR * spread)
                low, high = max((_LEAST_FACTOR - factor) * spread, -_LONGEST), min((1 - factor) * spread, _LONGEST)
                self._descend(Correction(chosen / spread, -chosen * mean / spread), trial, noise, low, high)
        self._try(self._now)
        self.drift = np.abs(self._now.of(mean) - mean) / reach
        for booster in boosters:
            booster.valid_factor = self._now.factor

    def _descend(self, direction: Correction, trial: float, noise: float, low: float, high: float) -> None:
        """Move towards the minimum of a parabola, but stop short by as much as noise could explain."""

        def moved(length: float) -> Correction:
            return Correction(*(now + length * change for now, change in zip(self._now, direction, strict=True)))

        below, above = (self._try(moved(length)) - self._total for length in (-trial, trial))
        # A coupled loss may ignore a shift altogether, and then all that is left is rounding.
        if not 1e-10 * abs(self._total) < abs(below - above) < np.inf:
            return
        best = trial * (below - above) / (2 * max(below + above, 1e-3 * abs(below - above)))
        length = float(min(max(best - min(max(best, -noise), noise), low), high))
        if length and -np.inf < (total := self._try(moved(length))) < self._total:
            self._now, self._total = moved(length), total

    def _try(self, correction: Correction) -> float:
        scores = self._start + correction.of(self._sums)
        return sum([booster.reset_valid(scores[rows]) for booster, rows in zip(self._boosters, self._held)])
