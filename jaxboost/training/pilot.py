"""Short fits at a high rate on held-out folds, which choose the trees' shape and the rate of the real fit."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxboost.training.calibration import EVERY
from jaxboost.training.defaults import filled
from jaxboost.training.folds import Folds, Plan

_TRIAL_RATE, _TRIAL_ROUNDS, _TRIAL_FOLDS = 0.4, 80, 2
_TRIAL_PATIENCE, _CALIBRATING_PATIENCE = 10, 26  # a scale takes a few corrections to settle
_SHALLOW, _DEEP, _ROWS_FOR_DEEP = 4, 11, 8000
_DEEP_MARGIN = 0.01  # of a trial's gain: deep trees learn sooner, and a smaller lead does not last
_LEAST_DRIFT, _MOST_DOUBT = 0.1, 4.0  # in reaches
_SLOW_LEAF_ROWS, _SMALL_ROWS = 100, 3000  # a slow output's trees are shallow, and on a small table rarer still
_NOISY_ROUNDS = 16  # a trial that peaks by then has met more noise than signal
_AIMED_ROUNDS, _LEAST_RATE, _PATIENCE = 280, 0.03, 60
_MOST_ROUNDS, _MOST_ROUNDS_IN_ALL = 1000, 3000  # of one booster, and of the folds and the refit together
_LARGE_ROWS = 10_000  # from here on a round is dear, and the rate grows with the rows


class _Trial(NamedTuple):
    loss: float
    gain: float  # since the first round
    peak: int  # the best round
    drift: np.ndarray
    shape: dict[str, Any]
    slow: tuple[int, ...]


def piloted(folds: Folds) -> Plan:
    """The plan for a fit whose number of rounds is left open. What the user has set stays as it is."""
    given, best = folds.job.settings, _best_trial(folds)
    n_folds = folds.needed(is_noisy=best.peak <= _NOISY_ROUNDS)
    rate = _TRIAL_RATE * best.peak / _AIMED_ROUNDS * max(1.0, folds.n_rows / _LARGE_ROWS) ** 0.25
    most = min(_MOST_ROUNDS, _MOST_ROUNDS_IN_ALL // (n_folds + 1))
    if folds.job.k == 1 and folds.origin.state["terrain"]["rough"]:  # every round pays for a line search
        rate, most = 2 * rate, most // 3
    chosen = {"learning_rate": min(max(rate, _LEAST_RATE), _TRIAL_RATE), "early_stopping_rounds": _PATIENCE}
    # The limit suits our rate and depth, but would cut short a user's slower ones.
    if given.learning_rate is given.early_stopping_rounds is given.max_depth is given.max_leaves is None:
        chosen["n_estimators"] = most
    if best.slow:  # beside a learned scale, the precise rows make up the average row, and would hold back the others
        chosen["reg_lambda"] = filled(folds.job).reg_lambda / 4
    every = EVERY * (2 if folds.n_rows < _SMALL_ROWS else 1)
    return Plan(filled(folds.job, **best.shape, **chosen), n_folds, dict.fromkeys(best.slow, every))


def _best_trial(folds: Folds) -> _Trial:
    job, best = folds.job, _trial(folds, ())
    # An output that held-out rows pull far back, such as a scale, may be running ahead of the others.
    ahead = np.flatnonzero(best.drift > max(best.drift.max() / 4, _LEAST_DRIFT)).tolist()
    # A short trial holds the slow output back too much, so a loss within the noise counts as a win. A scale that runs
    # far ahead makes more noise: it gains a little on most rows, and is ruined by a rare one.
    bar = best.loss + 3 * best.drift.clip(1.0, _MOST_DOUBT) * best.gain / math.sqrt(folds.n_rows)
    slowed = [_trial(folds, (output,)) for output in ahead if folds.is_calibrating]
    if winners := [trial for trial in slowed if trial.loss < bar[trial.slow[0]]]:
        slow = min(winners, key=lambda trial: trial.loss)
        best = slow._replace(peak=max(slow.peak, best.peak))
        if folds.n_rows < _SMALL_ROWS:  # a learned scale on so few rows makes a race of depths a lottery
            return best
    if job.settings.max_depth is job.settings.max_leaves is None:
        shallow = _trial(folds, best.slow, max_depth=_SHALLOW, random_thresholds=4 * filled(job).random_thresholds)
        if shallow.loss < best.loss:
            return shallow
        if best.loss < shallow.loss and folds.n_rows >= _ROWS_FOR_DEEP:
            deep = _trial(folds, best.slow, max_depth=_DEEP)
            return deep if deep.loss < best.loss - _DEEP_MARGIN * best.gain else best
    return best


def _trial(folds: Folds, slow: tuple[int, ...], **shape: Any) -> _Trial:
    job = folds.job
    if slow and job.settings.max_depth is job.settings.max_leaves is None:
        depth = min(max(round(math.log2(folds.n_rows / _SLOW_LEAF_ROWS)), 2), filled(job, **shape).max_depth)
        shape["per_output"] = {output: {"max_depth": depth} for output in slow}
    settings = replace(
        filled(job, **shape),
        learning_rate=_TRIAL_RATE,
        n_estimators=_TRIAL_ROUNDS,
        early_stopping_rounds=_CALIBRATING_PATIENCE if folds.is_calibrating else _TRIAL_PATIENCE,
        callbacks=None,
        verbose=False,
    )
    n_folds = min(folds.needed(is_noisy=False), _TRIAL_FOLDS)
    loop, calibration = folds.run(Plan(settings, n_folds, dict.fromkeys(slow, EVERY)))
    loss = loop.watched[loop.n_kept - 1]
    return _Trial(loss, loop.watched[0] - loss, loop.n_kept, calibration.drift, shape, slow)
