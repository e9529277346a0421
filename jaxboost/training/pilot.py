"""Short fits at a high rate on held-out folds, which choose the trees' shape and the rate of the real fit."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxboost.training.calibration import FEW_OUTPUTS
from jaxboost.training.defaults import filled
from jaxboost.training.folds import Folds, Plan

_HASTY = {"learning_rate": 0.4, "n_estimators": 80, "early_stopping_rounds": 10, "callbacks": None, "verbose": False}
_MOST_FOLDS = 2
_SHALLOW, _DEEP, _ROWS_FOR_DEEP = 4, 11, 8000
_LEAST_DRIFT = 0.1  # in reaches
_SLOW_LEAF_ROWS = 128
_NOISY_ROUNDS = 16  # a trial that peaks by then has met more noise than signal
_AIMED_ROUNDS, _MOST_ROUNDS, _PATIENCE, _LEAST_RATE = 280, 1000, 80, 0.025
_LARGE_ROWS = 10_000  # from here on a round is dear, and the rate grows with the rows


class _Trial(NamedTuple):
    loss: float
    peak: int  # the best round
    drift: np.ndarray
    shape: dict[str, Any]
    slow: tuple[int, ...]


def piloted(folds: Folds) -> Plan:
    """The plan for a fit whose number of rounds is left open. What the user has set stays as it is."""
    job, given, best = folds.job, folds.job.settings, _best_trial(folds)
    rate = _HASTY["learning_rate"] * best.peak / _AIMED_ROUNDS * max(1.0, folds.n_rows / _LARGE_ROWS) ** 0.25
    chosen = best.shape | {"learning_rate": np.clip(rate, _LEAST_RATE, _HASTY["learning_rate"]).item()}
    # The limit suits our rate and depth, but would cut short a user's slower ones.
    if all(
        value is None for value in (given.learning_rate, given.early_stopping_rounds, given.max_depth, given.max_leaves)
    ):
        chosen["n_estimators"] = _MOST_ROUNDS
    settings = filled(job, early_stopping_rounds=_PATIENCE, **chosen)
    return Plan(settings, folds.needed(is_noisy=best.peak <= _NOISY_ROUNDS), best.slow)


def _best_trial(folds: Folds) -> _Trial:
    job, n_folds = folds.job, min(folds.needed(is_noisy=False), _MOST_FOLDS)

    is_depth_open = job.settings.max_depth is None and job.settings.max_leaves is None

    def trial(slow: tuple[int, ...], **shape: Any) -> _Trial:
        if slow and is_depth_open:
            depth = min(max(round(math.log2(folds.n_rows / _SLOW_LEAF_ROWS)), 2), filled(job, **shape).max_depth)
            shape["per_output"] = {output: {"max_depth": depth} for output in slow}
        loop, calibration = folds.run(Plan(replace(filled(job, **shape), **_HASTY), n_folds, slow))
        return _Trial(loop.best_loss, loop.best, calibration.drift, shape, slow)

    def better(old: _Trial, new: _Trial) -> _Trial:
        return new if new.loss < old.loss else old

    best = trial(())
    # An output that held-out rows pull back far more than the others, such as a scale, may be running ahead of them.
    ahead = best.drift > max(best.drift.max() / 2, _LEAST_DRIFT)
    if ahead.any() and not ahead.all() and job.k <= FEW_OUTPUTS:
        best = better(best, trial(tuple(np.flatnonzero(ahead).tolist())))
    if is_depth_open:
        best = better(best, trial(best.slow, max_depth=_SHALLOW, random_thresholds=4 * filled(job).random_thresholds))
        if "max_depth" not in best.shape and folds.n_rows >= _ROWS_FOR_DEEP:
            best = better(best, trial(best.slow, max_depth=_DEEP))
    return best
