"""`cv`: the same fit on several folds, with out-of-fold predictions."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from jaxboost.cluster import Cluster, join
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives import programs
from jaxboost.objectives.loss import weighted_rows
from jaxboost.objectives.spec import objective
from jaxboost.training.booster import Booster
from jaxboost.training.defaults import filled
from jaxboost.training.job import Job, as_dataset
from jaxboost.training.loop import History, Loop
from jaxboost.training.settings import Settings, takes_settings
from jaxboost.training.splits import Split, count_units, fold_of_rows, given_splits, splits_of


@dataclass(frozen=True, eq=False, repr=False)
class CVResult:
    """What `cv` returns. With early stopping the models keep ``best_iteration`` rounds, otherwise all."""

    history: History  # the mean over the folds, weighted by their held-out rows
    best_iteration: int  # the number of rounds with the best mean validation score
    best_score: float
    models: list[Model]
    splits: list[Split]  # each model's training and held-out positions
    oof: np.ndarray  # each row's prediction by the model that held it out: NaN if none did, the mean if several
    oof_raw: np.ndarray

    def __repr__(self) -> str:
        best = f"best_iteration={self.best_iteration}, best_score={self.best_score:.6g}"
        return f"CVResult({len(self.models)} folds, {best})"


@takes_settings
def cv(loss: Any, X: Any, y: Any = None, *, folds: Any = 5, **settings: Any) -> CVResult:
    """Cross-validate `train`'s settings. The folds advance together, and stop on their mean validation score.

    Args:
        loss, X, y, **settings: as for `train`.
        folds: a number of folds, which keep clusters and groups whole; a scikit-learn splitter; or pairs of
            training and held-out positions.
    """
    cluster = join(settings.get("distributed"))
    with cluster.together():
        with programs.precise():
            checked, data = Settings.of(settings), as_dataset(X, y)
            kept = weighted_rows(data.targets)
            kept = np.arange(len(data)) if kept is None else kept
            splits = _splits(folds, data, kept, checked.random_state, objective(loss).scope == "group", cluster)
            job = Job(loss, data, checked, cluster, n_folds=len(splits))
        with job.running():
            chosen, position = filled(job), np.full(len(data), -1)
            position[kept] = np.arange(len(kept))
            boosters = [_booster(job, chosen, *(position[part] for part in split)) for split in splits]
            loop = Loop(boosters, chosen.n_estimators, chosen.early_stopping_rounds).run()
            models = [loop.model(member) for member in range(len(boosters))]
    best, history = boosters[0].first + loop.best, loop.history()
    best_score = history["valid"][checked.early_stopping_metric or "loss"][best - 1] if loop.best else np.nan
    return CVResult(history, best, best_score, models, splits, *_out_of_fold(models, splits, data))


def _booster(job: Job, settings: Settings, own: np.ndarray, other: np.ndarray) -> Booster:
    """For one fold: its training and held-out positions among the job's rows, with -1 for a row of weight 0."""
    rows, held = (job.rows.take(part[part >= 0]) for part in (own, other))
    if not np.sum(job.engine.cluster.gather((len(rows), len(held))), axis=0).all():
        raise ValueError("A fold has no training rows or no held-out rows with a weight above 0.")
    return Booster(job, settings, rows, held, None)


def _splits(
    folds: Any, data: Dataset, kept: np.ndarray, seed: int, whole_groups: bool, cluster: Cluster
) -> list[Split]:
    targets = data.targets.take(kept)
    n_units = cluster.gather(count_units(targets))
    if not isinstance(folds, Integral):
        return given_splits(folds, data, "folds", whole_groups)
    if not (most := sum(n_units)) >= int(folds) >= 2:
        raise ValueError(f"folds must be from 2 to the number of rows, groups or clusters ({most}), not {folds}.")
    fold = np.zeros(len(data), np.int64)  # no model learns from a row of weight 0, so any may predict it
    fold[kept] = fold_of_rows(targets, int(folds), seed, n_units, cluster.rank)
    return splits_of(fold, int(folds))


def _out_of_fold(models: list[Model], splits: list[Split], data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    sums: list[np.ndarray] = []
    times = np.zeros(len(data))
    for model, (_, held) in zip(models, splits, strict=True):
        part = data.take(held)
        predictions = [model.predict(part), model.predict(part, raw=True)]
        sums = sums or [np.zeros((len(data), *each.shape[1:])) for each in predictions]
        for total, each in zip(sums, predictions, strict=True):
            total[held] += each
        times[held] += 1
    times[times == 0] = np.nan
    return (sums[0].T / times).T, (sums[1].T / times).T
