"""The settings that a user leaves open, as rules of the data's size and shape. docs/defaults.md gives the reasons."""

from dataclasses import replace
from typing import Any

from jaxboost.training.job import Job
from jaxboost.training.settings import Settings

MOST_ROUNDS = 10_000
_PLAIN = {
    "learning_rate": 0.1,
    "max_depth": 6,
    "min_samples_leaf": 1,
    "subsample": 1.0,
    "colsample_bytree": 1.0,
    "colsample_bynode": 1.0,
    "split_noise": 0.0,
    "random_thresholds": 0,
}
_RIDGE_ROWS, _ROWS_PER_THRESHOLD, _MOST_THRESHOLDS = 25.0, 4000, 16


def count_rows(job: Job) -> int:
    """The training rows of all processes."""
    return sum(job.engine.cluster.gather(len(job.rows)))


def is_automatic(settings: Settings) -> bool:
    """Whether the user left the fit to us: a number of rounds, or a textbook step, asks for plain boosting."""
    return settings.n_estimators is None and settings.step == "auto"


def filled(job: Job, **preferred: Any) -> Settings:
    """The job's settings. Each one left open gets its ``preferred`` value, or else its default."""
    settings, values = job.settings, dict[str, Any](_PLAIN)
    if settings.stops_early:
        values |= {"n_estimators": MOST_ROUNDS, "early_stopping_rounds": 50}
    if is_automatic(settings):
        values |= _smooth_trees(job)
    values |= preferred
    if settings.max_leaves is not None:
        values["max_depth"] = 0
    return replace(settings, **{name: value for name, value in values.items() if getattr(settings, name) is None})


def _smooth_trees(job: Job) -> dict[str, Any]:
    """Deep trees with random thresholds, whose small leaves move slowly."""
    n_rows = count_rows(job)
    # A categorical feature offers its best split, so a numeric one needs several draws to compete.
    fewest = 4 if job.rows.bins.binning.is_categorical.any() else 1
    thresholds = min(max(n_rows // _ROWS_PER_THRESHOLD, fewest), _MOST_THRESHOLDS)
    return {"max_depth": 8, "random_thresholds": thresholds, "reg_lambda": min(_RIDGE_ROWS, n_rows / 40)}
