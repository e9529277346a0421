"""Early stopping on rows held out inside, and then the same fit on all rows."""

from dataclasses import replace

from jaxboost.model.model import Model
from jaxboost.training.booster import Booster
from jaxboost.training.defaults import is_automatic
from jaxboost.training.folds import Folds, Plan
from jaxboost.training.job import Job
from jaxboost.training.loop import Loop
from jaxboost.training.pilot import piloted
from jaxboost.training.settings import Settings

_BLIND_ROUNDS = 100  # where the rows are too few to hold any out


def train_with_inside_rows(job: Job, settings: Settings) -> Model:
    """A model of all rows, with the history, the number of rounds and the calibration of the held-out folds."""
    folds = Folds(job)
    if not folds:
        n_rounds = _BLIND_ROUNDS if job.settings.n_estimators is None else settings.n_estimators
        return Loop([Booster(job, settings, job.rows, None, folds.origin)], n_rounds, None).run().model()
    plan = piloted(folds) if is_automatic(job.settings) else Plan(settings, folds.needed(is_noisy=True))
    loop, calibration = folds.run(plan)
    # Callbacks have seen each round once already.
    booster = Booster(job, replace(plan.settings, callbacks=None), job.rows, None, folds.origin, slow=plan.slow)
    model = Loop([booster], loop.n_kept, None, calibration).run().model()
    model.history = loop.history()
    if loop.best:
        model.best_iteration = model.n_estimators
        model.best_score = model.history["valid"][settings.early_stopping_metric or "loss"][model.n_estimators - 1]
    return model
