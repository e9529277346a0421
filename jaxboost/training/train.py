"""`train`: one model from a loss and a table."""

from typing import Any

from jaxboost.cluster import join
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives import programs
from jaxboost.objectives.spec import objective
from jaxboost.training.booster import Booster
from jaxboost.training.defaults import filled
from jaxboost.training.inside import train_with_inside_rows
from jaxboost.training.job import Job, as_dataset
from jaxboost.training.loop import Loop
from jaxboost.training.settings import Settings, takes_settings
from jaxboost.training.splits import given_splits


@takes_settings
def train(loss: Any, X: Any, y: Any = None, *, valid: Any = None, **settings: Any) -> Model:
    """Fit gradient-boosted trees that minimise ``loss``.

    Args:
        loss: a JAX function ``loss(pred, y, ...)`` of one row, or what `objective` makes of one.
        X: a NumPy or JAX array, a SciPy sparse matrix, a pandas, Polars or Arrow table, or a `Dataset`.
        y: the targets, unless ``X`` is a Dataset.
        valid: rows to score after each round, and to stop on: a Dataset, ``(X, y)``, or a scikit-learn splitter,
            whose last split is used.
        **settings: see docs/settings.md. With ``n_estimators=None``, the default, early stopping decides the number
            of rounds, on ``valid`` or on rows held out inside.
    """
    cluster = join(settings.get("distributed"))
    with cluster.together():
        with programs.precise():
            checked = Settings.of(settings)
            data, valid = _with_validation(as_dataset(X, y), valid, whole_groups=objective(loss).scope == "group")
            job = Job(loss, data, checked, cluster, valid)
            held = None if valid is None else job.validation(valid)
        with job.running():
            chosen = filled(job)
            if held is None and checked.stops_early:
                return train_with_inside_rows(job, chosen)
            booster = Booster(job, chosen, job.rows, held, None)
            return Loop([booster], chosen.n_estimators, chosen.early_stopping_rounds).run().model()


def _with_validation(data: Dataset, valid: Any, whole_groups: bool) -> tuple[Dataset, Dataset | None]:
    if isinstance(valid, list) and len(valid) == 1:  # as XGBoost and LightGBM take it
        valid = valid[0]
    if valid is None or isinstance(valid, Dataset):
        return data, valid
    if isinstance(valid, tuple | list) and len(valid) == 2 and not isinstance(valid[0], tuple | Dataset):
        return data, Dataset(*valid)
    if hasattr(valid, "split") and not isinstance(valid, str):
        rows, held = given_splits(valid, data, "valid", whole_groups)[-1]
        return data.take(rows), data.take(held)
    raise TypeError(f"valid must be one Dataset, one pair (X, y) or a scikit-learn splitter, but it is {valid!r:.80}.")
