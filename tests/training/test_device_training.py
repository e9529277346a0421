"""Whole fits with the vectorised learner, on a GPU if there is one and otherwise on JAX's CPU device."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost import losses
from jaxboost.learner.xla.binning import bins_on_device

DEVICE = jax.local_devices()[0]
SETTINGS = {"n_estimators": 8, "max_depth": 3, "learning_rate": 0.3}


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    y = X[:, 0] + np.abs(X[:, 1]) + 0.3 * rng.normal(size=len(X))
    X[rng.random(X.shape) < 0.1] = np.nan
    return X, y


@pytest.mark.parametrize(
    ("name", "target", "loss"),
    [
        ("california_housing", "median_house_value", losses.l1),
        ("uci_protein", "target", losses.squared),
        ("adult", "target", losses.logistic),
        ("bike_hour", "cnt", losses.poisson),
        ("covertype_50k", "target", losses.softmax(7)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_held_out_loss_is_the_compiled_learners(table, name, target, loss):
    frame = table(name).sample(12_000, random_state=0)
    X = frame.drop(columns=[target, "split", "casual", "registered"], errors="ignore")
    data = jb.Dataset(X, frame[target])
    train, valid = data.take(slice(8000)), data.take(slice(8000, None))
    settings = {"n_estimators": 20, "max_depth": 4, "learning_rate": 0.2, "valid": valid}
    settings |= {"colsample_bytree": 1.0, "colsample_bynode": 1.0, "split_noise": 0.0, "random_thresholds": 0}
    expected, model = (jb.train(loss, train, device=device, **settings) for device in ("cpu", DEVICE))
    held_out = model.evaluate(valid)["loss"]
    assert held_out == pytest.approx(expected.evaluate(valid)["loss"], rel=0.005)
    assert held_out == pytest.approx(model.history["valid"]["loss"][-1], rel=1e-9)


@jb.objective(params={"log_scale": 0.0})
def laplace(pred, y, params):
    return jnp.sqrt((y - pred) ** 2 + 1) * jnp.exp(-params["log_scale"]) + params["log_scale"]


@jb.objective(scope="group")
def centered(pred, y, mask):
    residual = (pred - y) * mask
    return jnp.sum((residual - residual.sum() / mask.sum() * mask) ** 2)


@jb.objective(scope="all")
def root_mean_square(pred, y):
    return jnp.sqrt(jnp.mean((pred - y) ** 2))


@jb.objective(n_outputs=2)
def line(pred, y, slope):
    return (pred[0] + pred[1] * slope - y) ** 2


CASES = {
    "weights and offset": (losses.huber, {"weight": np.arange(1500) % 3, "offset": np.arange(1500) % 2}, {}),
    "newton": (losses.squared, {}, {"step": "newton", "reg_alpha": 1.0, "subsample": 0.7}),
    "monotone": (losses.l1, {}, {"monotone_constraints": {1: 1}}),
    "parameters": (laplace, {}, {}),
    "group": (centered, {"group": np.arange(1500) % 200}, {}),
    "all": (root_mean_square, {}, {}),
    "full": (line, {"extras": {"slope": 1 + np.arange(1500) % 2.0}}, {"hessian": "full"}),
    "per_output": (losses.normal, {}, {"per_output": {1: {"features": []}}}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_loss_trains_as_on_the_host(rows, case):
    loss, columns, settings = CASES[case]
    data = jb.Dataset(*rows, **columns)
    expected, model = (jb.train(loss, data, device=device, **SETTINGS, **settings) for device in ("cpu", DEVICE))
    np.testing.assert_allclose(model.history["train"]["loss"], expected.history["train"]["loss"], rtol=0.005)
    assert model.evaluate(data)["loss"] == pytest.approx(model.history["train"]["loss"][-1], rel=1e-9)


def test_a_device_array_is_binned_there_as_on_the_host(rows, monkeypatch):
    X, y = rows[0].astype(np.float32), rows[1]
    X[:60, 0], X[:, 2] = [np.inf, -np.inf, 0.0, -0.0] * 15, X[:, 2].round()
    expected = jb.train(losses.squared, X, y, device=DEVICE, **SETTINGS)
    bins = jb.Dataset(X, y).binned()[1]
    with jax.enable_x64(True):
        np.testing.assert_array_equal(bins_on_device(jnp.asarray(X), bins.binning).codes, bins.codes, strict=True)
    monkeypatch.delattr("jaxboost.data.dataset.assign_bins")
    model = jb.train(losses.squared, jax.device_put(X, DEVICE), y, device=DEVICE, **SETTINGS)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))


def test_errors_name_the_row(rows):
    X, y = rows
    with pytest.raises(ValueError, match="row 1499"):
        jb.train(lambda pred, y: (pred - jnp.log(y)) ** 2, X, np.r_[np.exp(y[:-1]), -1], device=DEVICE, **SETTINGS)


@pytest.mark.parametrize("loss", [losses.squared, losses.l1], ids=["newton step", "line search"])
def test_later_rounds_and_later_fits_compile_nothing(rows, loss):
    compiles, by_round = [], []

    def listen(event, seconds, **_):
        compiles.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(2):
            settings = SETTINGS | {"max_depth": 2, "callbacks": lambda state: by_round.append(sum(compiles))}
            jb.train(loss, rows[0][:700], rows[1][:700], device=DEVICE, **settings)
        jax.jit(lambda x: x + 1)(1.0)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert set(by_round[1:]) == {sum(compiles) - 1}


SHARDED = """
import jax, numpy as np, jaxboost as jb

rng = np.random.default_rng(0)
X = np.c_[rng.normal(size=(1100, 2)), rng.integers(20, size=1100)]
y = X[:, 0] + np.cos(X[:, 2]) + rng.normal(size=1100)
data = jb.Dataset(X[y.argsort()], np.sort(y), weight=rng.random(1100))
settings = dict(n_estimators=4, max_depth=3, subsample=0.8, categorical_features=[2])
for loss in (jb.losses.squared, jb.losses.l1, jb.losses.normal):
    host, one, three = (jb.train(loss, data, device=d, **settings) for d in ("cpu", jax.devices()[1], jax.devices()))
    np.testing.assert_array_equal(three.predict(X, raw=True), one.predict(X, raw=True))
    assert three.history == one.history
    np.testing.assert_allclose(three.history["train"]["loss"], host.history["train"]["loss"], rtol=0.005)
"""


def test_sharding_over_devices_changes_no_bit():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    result = subprocess.run([sys.executable, "-c", SHARDED], env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(DEVICE.platform != "gpu", reason="needs a GPU")
def test_a_gpu_gives_the_same_model_twice(rows):
    first, second = (jb.train(losses.l1, *rows, device="gpu", **SETTINGS).predict(rows[0]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
