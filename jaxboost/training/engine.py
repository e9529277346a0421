"""Where a fit runs: which learner, and which kind of scores."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Assign, Dataset
from jaxboost.learner.cpu.learner import CpuLearner
from jaxboost.learner.interface import Learner, TreeSpec
from jaxboost.objectives import programs
from jaxboost.objectives.host_scores import HostScores
from jaxboost.objectives.loss import Loss
from jaxboost.objectives.scores import Scores
from jaxboost.threads import thread_count
from jaxboost.training.settings import Settings


class Engine:
    """The compiled kernels, on the host."""

    def __init__(self, n_threads: int, cluster: Cluster) -> None:
        self.n_threads, self.cluster = n_threads, cluster
        self.device: Any = programs.host()

    def scores(self, loss: Loss) -> Scores:
        return HostScores(loss, self.n_threads, self.cluster)

    def learner(self, bins: Bins, weight: np.ndarray | None, spec: TreeSpec) -> Learner:
        return CpuLearner(bins, weight, spec, self.n_threads, self.cluster)

    def assign(self, X: Any) -> Assign | None:
        """The engine's own way to look up the bins of ``X``, if it has one."""
        return None

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a fit, to explain failures that are particular to the engine."""
        return contextlib.nullcontext()


def choose_engine(settings: Settings, data: Dataset, n_outputs: int, cluster: Cluster) -> Engine:
    n_threads, device = thread_count(settings.n_jobs), settings.device
    no_gpu = cluster.size == 1 and jax.default_backend() == "cpu"
    if isinstance(device, str) and (device == "cpu" or (device == "auto" and no_gpu)):
        return Engine(n_threads, cluster)
    from jaxboost.training.device_engine import device_engine

    return device_engine(settings, data, n_outputs, n_threads, cluster) or Engine(n_threads, cluster)
