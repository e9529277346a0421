"""Early stopping on rows held out inside, with a model that has learnt from them all in the end."""

from jaxboost.model.model import Model
from jaxboost.training.booster import Booster, find_origin
from jaxboost.training.job import Job
from jaxboost.training.loop import Loop
from jaxboost.training.settings import Settings
from jaxboost.training.splits import count_units, fold_of_rows, splits_of


def train_with_inside_rows(job: Job, settings: Settings) -> Model:
    rows, origin = job.rows, find_origin(job, job.rows)
    n_folds = min(5, max(job.engine.cluster.gather(count_units(rows.targets))))
    if n_folds < 2:
        return Loop([Booster(job, settings, rows, None, origin)], min(settings.n_estimators, 100), None).run().model()
    splits = splits_of(fold_of_rows(rows.targets, n_folds, settings.random_state), n_folds)
    boosters = [Booster(job, settings, rows.take(a), rows.take(b), origin, i) for i, (a, b) in enumerate(splits)]
    return Loop(boosters, settings.n_estimators, settings.early_stopping_rounds).run().model()
