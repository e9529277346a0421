"""What `train` and `cv` were asked to do, checked and binned."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Dataset
from jaxboost.data.targets import Targets
from jaxboost.model.model import Model
from jaxboost.objectives import programs
from jaxboost.objectives.arguments import require_all_used
from jaxboost.objectives.loss import Loss, weighted_rows, weighted_targets
from jaxboost.objectives.spec import objective
from jaxboost.objectives.start import start_offset
from jaxboost.training.agreement import require_agreement
from jaxboost.training.engine import Engine, choose_engine
from jaxboost.training.settings import Settings


@dataclass(frozen=True, eq=False)
class Rows:
    """Binned rows, none of weight 0."""

    bins: Bins
    targets: Targets
    raw: np.ndarray  # broadcasts to (n, K): the offset, or all of a continued model's scores

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.bins.take(rows), self.targets.take(rows), self.raw[rows] if len(self.raw) > 1 else self.raw)


def as_dataset(X: Any, y: Any) -> Dataset:
    if isinstance(X, Dataset):
        if y is not None:
            raise TypeError("X is a Dataset, which holds its own y. Leave y out, and pass settings by name.")
        return X
    if y is None:
        raise TypeError("y is missing. Pass the targets, or a jb.Dataset that holds them.")
    return Dataset(X, y)


class Job:
    """A loss, its settings and its training rows. Build it inside `programs.precise` and `Cluster.together`.

    The processes must agree on the kind of rows in ``valid``, and on the number of folds.
    """

    def __init__(
        self,
        loss: Any,
        data: Dataset,
        settings: Settings,
        cluster: Cluster,
        valid: Dataset | None = None,
        n_folds: int = 0,
    ) -> None:
        self.objective, self.settings, self.k = objective(loss), settings, objective(loss).n_outputs or 1
        require_agreement(cluster, self.objective, settings, data, valid, n_folds)
        require_all_used(self.objective, settings.metrics, data.extras, settings.loss_kwargs)
        self.prior: Model | None = settings.init_model
        if self.prior is not None:
            self.prior = self.prior.with_loss(self.objective)
        self.engine: Engine = choose_engine(settings, data, self.k, cluster)
        # Before binning, so that a loss that cannot be traced is refused at once.
        targets, engine = weighted_targets(data.targets), self.engine
        self.loss = Loss(self.objective, targets, settings.loss_kwargs, engine.device, engine.n_threads)
        schema = self.prior.schema if self.prior else None
        gather = cluster.gather if cluster.size > 1 else None
        self.schema, bins = data.binned(
            settings.max_bin,
            settings.categorical_features,
            self.engine.n_threads,
            schema,
            gather,
            self.engine.assign(data.X),
        )
        self.rows = self._rows(data, bins)
        self._own_settings = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the training itself, where trial steps overflow as a matter of course."""
        with self._own_settings, self.engine.guard(), self.engine.cluster.busy(self.engine.n_threads):
            self._use_own_settings()
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within `running`, give the caller's JAX and NumPy settings back for a while."""
        self._own_settings.close()
        try:
            yield
        finally:
            self._use_own_settings()

    def _use_own_settings(self) -> None:
        self._own_settings.enter_context(programs.precise())
        self._own_settings.enter_context(np.errstate(all="ignore"))

    def validation(self, data: Dataset) -> Rows:
        """Other rows, binned like the training rows."""
        data.require_rows(self.engine.cluster.gather, "valid")
        ours, theirs = self.rows.targets, data.targets
        if ours.y.shape[1:] != theirs.y.shape[1:]:
            raise ValueError(f"y has shape {theirs.y.shape} in valid, but {ours.y.shape} in the training data.")
        lacking = [name for name in ours.extras if name not in theirs.extras]
        lacking += ["offset"] * (ours.offset is not None and theirs.offset is None)
        lacking += ["group"] * (self.objective.scope == "group" and theirs.group is None)
        if lacking:
            raise ValueError(f"The training data has {lacking}, but valid has not. Pass valid as a Dataset with them.")
        if surplus := [name for name in theirs.extras if name not in ours.extras]:
            raise ValueError(f"valid has {surplus} in its extras, but the training data has not. Give both the same.")
        return self._rows(data, data.binned_like(self.schema, self.rows.bins.binning, self.engine.n_threads))

    def _rows(self, data: Dataset, bins: Bins) -> Rows:
        raw = start_offset(data.targets, self.k)
        if self.prior is not None:
            raw = self.prior.predict(data, raw=True).reshape(len(data), self.k)
        rows, kept = Rows(bins, data.targets, raw), weighted_rows(data.targets)
        return rows if kept is None else rows.take(kept)
