"""The rows that a fit holds out for itself, and boosters that stop on them."""

from typing import NamedTuple

import numpy as np

from jaxboost.training.booster import Booster, find_origin
from jaxboost.training.calibration import FEW_OUTPUTS, Calibration
from jaxboost.training.defaults import count_rows
from jaxboost.training.job import Job
from jaxboost.training.loop import Loop
from jaxboost.training.settings import Settings
from jaxboost.training.splits import count_units, fold_of_rows

_FEW_ROWS, _FEW_COUPLED_ROWS = 10, 40  # below these, nothing is held out
_MANY_ROWS = 20_000  # from here on a fold is a tenth of the rows, not a fifth
# Folds are added until they hold this many rows: to stop on, to calibrate a few outputs on, or to see through noise.
_HELD_ROWS, _HELD_TO_CALIBRATE, _HELD_IF_NOISY = 300, 600, 1200


class Plan(NamedTuple):
    settings: Settings  # with every default filled in
    n_folds: int
    slow: dict[int, int] | None = None  # as `Booster` takes it


class Folds:
    """Up to five folds, or none if the rows are too few. A process's share of a fold may be empty."""

    def __init__(self, job: Job) -> None:
        self.job, self.n_rows, self.origin = job, count_rows(job), find_origin(job, job.rows)
        targets, cluster = job.rows.targets, job.engine.cluster
        n_units = cluster.gather(count_units(targets))
        n_parts = min(10 if self.n_rows >= _MANY_ROWS else 5, sum(n_units))
        self.is_calibrating = 1 < job.k <= FEW_OUTPUTS  # one of a few outputs is often a scale, which depends on it
        self._sizes: dict[int, int] = {}
        if n_parts > 1 and self.n_rows >= (_FEW_COUPLED_ROWS if job.loss.coupled else _FEW_ROWS):
            self._fold = fold_of_rows(targets, n_parts, job.settings.random_state, n_units, cluster.rank)
            sizes = np.sum(cluster.gather(np.bincount(self._fold, minlength=n_parts)), axis=0)
            self._sizes = {fold: size for fold, size in enumerate(sizes) if 0 < size < self.n_rows}

    def __len__(self) -> int:
        return len(self._sizes)

    def needed(self, is_noisy: bool) -> int:
        """How many of the folds to use."""
        n_held = _HELD_IF_NOISY if is_noisy else _HELD_TO_CALIBRATE if self.is_calibrating else _HELD_ROWS
        return min(int(np.searchsorted(np.cumsum(list(self._sizes.values())), n_held)) + 1, len(self))

    def held_rows(self, n_folds: int) -> list[np.ndarray]:
        """The positions that each of the first folds holds out."""
        return [np.flatnonzero(self._fold == fold) for fold in list(self._sizes)[:n_folds]]

    def run(self, plan: Plan) -> tuple[Loop, Calibration]:
        """Train a booster for each fold, all in step, until they stop."""
        job, settings, boosters = self.job, plan.settings, []
        for fold in list(self._sizes)[: plan.n_folds]:
            kept, held = (job.rows.take(np.flatnonzero(mask)) for mask in (self._fold != fold, self._fold == fold))
            boosters.append(Booster(job, settings, kept, held, self.origin, 1 + fold, plan.slow))
        calibration = Calibration(boosters)
        return Loop(boosters, settings.n_estimators, settings.early_stopping_rounds, calibration).run(), calibration
