"""Early stopping on rows held out inside, and then the same fit on all rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxboost.model.model import Model
from jaxboost.training.booster import Booster, Origin, find_origin
from jaxboost.training.calibration import Calibration
from jaxboost.training.defaults import count_rows, filled, is_automatic
from jaxboost.training.job import Job, Rows
from jaxboost.training.loop import Loop
from jaxboost.training.settings import Settings
from jaxboost.training.splits import count_units, fold_of_rows, splits_of

Fold = tuple[Rows, Rows]  # to train on, and held out

_FEW_ROWS, _FEW_COUPLED_ROWS, _BLIND_ROUNDS = 10, 40, 100  # below these, nothing is held out
_MANY_ROWS = 20_000  # from here on a fold is a tenth, not a fifth
_HELD_ROWS, _HELD_NOISY_ROWS = 600, 2400  # folds are added until they hold this many
_PILOT_RATE, _PILOT_ROUNDS, _PILOT_PATIENCE, _PILOT_FOLDS = 0.4, 80, 10, 2
_NOISY_ROUNDS = 16  # a pilot that peaks by then has found more noise than signal
_SHALLOW, _DEEP, _ROWS_FOR_DEEP = 4, 11, 8000
_AIMED_ROUNDS, _MOST_ROUNDS, _LEAST_RATE = 300, 1000, 0.025


def train_with_inside_rows(job: Job, settings: Settings) -> Model:
    """A model of all rows, with the history, the number of rounds and the calibration of the held-out folds."""
    origin, n_rows = find_origin(job, job.rows), count_rows(job)
    folds = _folds(job, n_rows)
    if not folds:
        n_rounds = _BLIND_ROUNDS if job.settings.n_estimators is None else settings.n_estimators
        return Loop([Booster(job, settings, job.rows, None, origin)], n_rounds, None).run().model()
    n_folds = _folds_for(_HELD_ROWS, n_rows)
    if is_automatic(job.settings):
        settings, is_noisy = _piloted(job, folds[: min(n_folds, _PILOT_FOLDS)], origin, n_rows)
        n_folds = len(folds) if is_noisy else n_folds
    loop, calibration = _stopped(job, settings, folds[:n_folds], origin)
    n_rounds, history, best = loop.n_kept, loop.history(), loop.best
    booster = Booster(job, replace(settings, callbacks=None), job.rows, None, origin)
    model = Loop([booster], n_rounds, None, calibration).run().model()
    model.history = history
    if best:
        model.best_iteration = model.n_estimators
        model.best_score = history["valid"][settings.early_stopping_metric or "loss"][model.n_estimators - 1]
    return model


def _folds_for(n_held: int, n_rows: int) -> int:
    return -(-5 * n_held // n_rows)


def _folds(job: Job, n_rows: int) -> list[Fold]:
    """As many folds as may be needed. Every process has the same number, though its share of one may be empty."""
    rows, cluster = job.rows, job.engine.cluster
    n_parts = min(10 if n_rows >= _MANY_ROWS else 5, sum(cluster.gather(count_units(rows.targets))))
    if n_parts < 2 or n_rows < (_FEW_COUPLED_ROWS if job.loss.coupled else _FEW_ROWS):
        return []
    fold = fold_of_rows(rows.targets, n_parts, job.settings.random_state + cluster.rank)
    sizes = sum(cluster.gather(np.bincount(fold, minlength=n_parts)))
    splits = [split for split, size in zip(splits_of(fold, n_parts), sizes, strict=True) if 0 < size < n_rows]
    return [(rows.take(kept), rows.take(held)) for kept, held in splits[: _folds_for(_HELD_NOISY_ROWS, n_rows)]]


def _stopped(job: Job, settings: Settings, folds: list[Fold], origin: Origin) -> tuple[Loop, Calibration]:
    boosters = [Booster(job, settings, *fold, origin, member) for member, fold in enumerate(folds)]
    calibration = Calibration(boosters)
    return Loop(boosters, settings.n_estimators, settings.early_stopping_rounds, calibration).run(), calibration


def _piloted(job: Job, folds: list[Fold], origin: Origin, n_rows: int) -> tuple[Settings, bool]:
    """Choose the trees' shape and the rate from a few short fits at a high rate. Also tells if the data is noisy."""
    given = job.settings
    hasty = {"learning_rate": _PILOT_RATE, "n_estimators": _PILOT_ROUNDS, "early_stopping_rounds": _PILOT_PATIENCE}

    def pilot(**shape: Any) -> tuple[float, int, dict[str, Any]]:
        loop = _stopped(job, replace(filled(job, **shape), callbacks=None, verbose=False, **hasty), folds, origin)[0]
        return loop.best_loss, loop.best, shape

    pilots = [pilot()]
    if given.max_depth is None and given.max_leaves is None:
        pilots.append(pilot(max_depth=_SHALLOW, random_thresholds=4 * filled(job).random_thresholds))
        if n_rows >= _ROWS_FOR_DEEP and pilots[0][0] < pilots[1][0]:
            pilots.append(pilot(max_depth=_DEEP))
    _, peak, shape = min(pilots, key=lambda result: result[0])
    rate = max(_PILOT_RATE * peak / _AIMED_ROUNDS * max(1.0, n_rows / 10_000) ** 0.25, _LEAST_RATE)
    is_ours = all(
        getattr(given, name) is None for name in ("learning_rate", "early_stopping_rounds", "max_depth", "max_leaves")
    )
    limit = {"n_estimators": _MOST_ROUNDS} if is_ours else {}
    return filled(job, learning_rate=min(rate, _PILOT_RATE), **shape, **limit), peak <= _NOISY_ROUNDS
