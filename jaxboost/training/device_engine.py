"""Run a fit on JAX devices, and decide when to. docs/devices.md gives the rules."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Assign, Dataset
from jaxboost.data.tables import is_sparse, read_table
from jaxboost.learner.interface import Learner, TreeSpec
from jaxboost.learner.xla.binning import bins_on_device
from jaxboost.learner.xla.learner import MAX_DEPTH, MAX_FULL_OUTPUTS, XlaLearner
from jaxboost.learner.xla.placement import Placement
from jaxboost.objectives.device_scores import DeviceScores
from jaxboost.objectives.loss import Loss
from jaxboost.objectives.scores import Scores
from jaxboost.training.engine import Engine
from jaxboost.training.settings import Settings

# Rows x features x outputs, per thread that the CPU learner would have. A GPU must win back seconds of compiling, and
# some milliseconds of launches in each round.
LEAST_CELLS_PER_THREAD = 5_000_000


class DeviceEngine(Engine):
    """The vectorised learner, with the scores beside it."""

    def __init__(self, n_threads: int, cluster: Cluster, devices: tuple[Any, ...]) -> None:
        super().__init__(n_threads, cluster)
        self.device, self._placement = devices[0], Placement(devices)

    def scores(self, loss: Loss) -> Scores:
        return DeviceScores(loss, self._placement, self.cluster)

    def learner(self, bins: Bins, weight: np.ndarray | None, spec: TreeSpec) -> Learner:
        return XlaLearner(bins, weight, spec, self._placement, self.cluster)

    def assign(self, X: Any) -> Assign | None:
        return bins_on_device if isinstance(X, jax.Array) and X.devices() <= set(self._placement.devices) else None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
            raise MemoryError(
                f'The fit ran out of memory on {self.device}. Train in host memory with device="cpu", share the rows '
                "among devices with device=jax.local_devices(), or lower max_depth or max_bin. JAX takes 75% of a "
                "GPU's memory unless the environment variable XLA_PYTHON_CLIENT_MEM_FRACTION gives another share."
            ) from error


def device_engine(settings: Settings, data: Dataset, n_outputs: int, n_threads: int, cluster: Cluster) -> Engine | None:
    """The engine that ``settings.device`` asks for, or None for the CPU learner."""
    table, is_auto = read_table(data.X), isinstance(settings.device, str) and settings.device == "auto"
    lacking = "sparse X" if is_sparse(table.data) else _lacking(settings, n_outputs)
    if is_auto:
        gpus, is_large = _gpus()[:1], len(data) * table.shape[1] * n_outputs >= LEAST_CELLS_PER_THREAD * n_threads
        # Processes add up each other's histograms, so all must have the same learner.
        able, gaining = zip(*cluster.gather((bool(gpus) and not lacking, is_large)), strict=True)
        return DeviceEngine(n_threads, cluster, gpus) if all(able) and any(gaining) else None
    devices = _devices(settings.device)
    if lacking:
        raise ValueError(
            f'The learner for device={settings.device!r} does not support {lacking}. Use device="cpu" or "auto", '
            "which do, or do without it."
        )
    return DeviceEngine(n_threads, cluster, devices)


def _lacking(settings: Settings, n_outputs: int) -> str | None:
    """The first setting that the vectorised learner does not have."""
    per_output = [own for own in (settings.per_output or {}).values() if isinstance(own, dict)]
    for given in (vars(settings), *per_output):
        if given.get("max_leaves") is not None:
            return "max_leaves (best-first growth)"
        if given.get("max_depth") not in (None, *range(1, MAX_DEPTH + 1)):
            return f"a max_depth beyond {MAX_DEPTH}"
    if settings.hessian == "full" and n_outputs > MAX_FULL_OUTPUTS:
        return f'hessian="full" with more than {MAX_FULL_OUTPUTS} outputs'
    return None


def _gpus() -> tuple[Any, ...]:
    return tuple(device for device in jax.local_devices() if device.platform == "gpu")


def _devices(given: Any) -> tuple[Any, ...]:
    if isinstance(given, str) and given in ("gpu", "cuda"):
        if not _gpus():
            raise ValueError(
                f'device="{given}", but JAX sees only {jax.local_devices()}. Install its CUDA build, as with '
                'pip install "jax[cuda13]", or use device="auto".'
            )
        return _gpus()[:1]
    devices = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise ValueError(f'device must be "auto", "cpu", "gpu", a jax.Device or a list of them, but it is {given!r}.')
    own = jax.local_devices(backend=devices[0].client)
    if len(set(devices)) < len(devices) or not set(devices) <= set(own):
        raise ValueError(f"device must list distinct devices of one kind in this process, from {own}, not {given!r}.")
    return devices
