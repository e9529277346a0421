"""The settings that a user leaves open, as rules of the data's size and shape."""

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
    "early_stopping_rounds": 50,
}


def filled(job: Job) -> Settings:
    """The job's settings with a value for each one left open."""
    settings = job.settings
    values: dict[str, Any] = dict(_PLAIN)
    if settings.max_leaves is not None:
        values["max_depth"] = 0
    if not settings.stops_early:
        del values["early_stopping_rounds"]
    values["n_estimators"] = MOST_ROUNDS
    return replace(settings, **{name: value for name, value in values.items() if getattr(settings, name) is None})
