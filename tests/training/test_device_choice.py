"""Which engine a fit gets, and what it is told when it cannot have one."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxboost as jb
from jaxboost.cluster import Cluster
from jaxboost.training import device_engine
from jaxboost.training.device_engine import DeviceEngine
from jaxboost.training.engine import choose_engine
from jaxboost.training.settings import Settings

DEVICE = jax.local_devices()[0]
X, Y = np.arange(200.0).reshape(100, 2), np.arange(100.0)
LACKING = [
    (X, {"max_leaves": 8}, "max_leaves"),
    (X, {"max_depth": 13}, "max_depth beyond 12"),
    (X, {"max_depth": 0}, "max_depth beyond 12"),
    (X, {"per_output": {0: {"max_leaves": 4}}}, "max_leaves"),
    (X, {"hessian": "full"}, "more than 8 outputs"),
    (scipy.sparse.csr_array(X), {}, "sparse X"),
]


@pytest.fixture
def mock_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(device_engine, "_gpus", lambda: (DEVICE,))
    monkeypatch.setattr(device_engine, "LEAST_CELLS_PER_THREAD", 1000)


def is_on_device(X=X, k=10, cluster=None, **settings):
    engine = choose_engine(Settings.of({"n_jobs": 1} | settings), jb.Dataset(X, Y), k, cluster or Cluster())
    return isinstance(engine, DeviceEngine)


def test_auto_takes_a_gpu_only_for_a_large_job(mock_gpu):
    assert is_on_device(k=5)
    assert not is_on_device(k=4)
    assert not is_on_device(device="cpu")
    assert is_on_device(k=1, device="gpu") and is_on_device(k=1, device="cuda")


def test_processes_choose_alike(mock_gpu):
    def beside(other):
        cluster = Cluster()
        cluster.gather = lambda own: [own, other]
        return cluster

    assert is_on_device(k=1, cluster=beside((True, True)))
    assert not is_on_device(cluster=beside((False, True)))


@pytest.mark.parametrize(("X", "settings", "named"), LACKING)
def test_a_lacking_setting_is_left_to_the_host_or_refused(mock_gpu, X, settings, named):
    assert not is_on_device(X, **settings)
    with pytest.raises(ValueError, match=f'{named}.*device="cpu"'):
        is_on_device(X, device=DEVICE, **settings)


@pytest.mark.parametrize("device", ["tpu:0", 0, [], ["cpu"], [DEVICE, DEVICE]])
def test_other_devices_are_refused(device):
    with pytest.raises(ValueError, match="device must"):
        is_on_device(device=device)


def test_a_missing_gpu_is_explained(monkeypatch):
    monkeypatch.setattr(device_engine, "_gpus", tuple)
    assert not is_on_device()
    with pytest.raises(ValueError, match="CUDA build"):
        is_on_device(device="gpu")


@pytest.mark.parametrize(
    ("message", "expected", "match"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.", MemoryError, 'device="cpu"'),
        ("INTERNAL: something else", jax.errors.JaxRuntimeError, "something else"),
    ],
)
def test_running_out_of_memory_names_the_remedy(monkeypatch, message, expected, match):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(device_engine, "DeviceScores", fail)
    with pytest.raises(expected, match=match):
        jb.train(jb.losses.squared, X, Y, n_estimators=1, device=DEVICE)
