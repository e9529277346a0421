"""Rounds that run together in one kernel call give the very model that they give one by one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxboost as jb
from jaxboost.learner.cpu import learner
from jaxboost.model.forest import DTYPES
from jaxboost.training import loop
from jaxboost.training.booster import Booster
from jaxboost.training.stride import Stride

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9000, 6))
X[RNG.random(X.shape) < 0.05] = np.nan
X[:, 5] = RNG.integers(0, 12, len(X))
SIGNAL = np.nan_to_num(np.sin(2 * X[:, 0]) + X[:, 1] * (X[:, 5] % 3)) + RNG.normal(size=len(X)) / 3
COUNTS = RNG.poisson(np.exp(SIGNAL.clip(-3, 6)))
NORMAL = jb.objective(lambda p, y: ((y - p[0]) / jnp.exp(p[1])) ** 2 / 2 + p[1], n_outputs=2)


def logistic(pred, y):
    return jnp.logaddexp(0, pred) - y * pred


CASES = {
    "sampled": (logistic, SIGNAL > 0, dict(subsample=0.7, colsample_bynode=0.5, reg_alpha=0.1, gamma=0.01)),
    "newton": (logistic, SIGNAL > 0, dict(step="newton", learning_rate=optax.linear_schedule(0.3, 0.05, 30))),
    "stopped": (logistic, SIGNAL > 0, dict(learning_rate=0.8, early_stopping_rounds=7)),
    "refused": (lambda p, y: jnp.exp(p) - y * p, COUNTS, dict(learning_rate=lambda i: 2.1 if i % 9 == 5 else 0.2)),
    "classes": (jb.objective(lambda p, y: jax.nn.logsumexp(p) - p[y], n_outputs=4), COUNTS.clip(max=3), {}),
    "sketch": (jb.objective(lambda p, y: ((p - y) ** 2).sum(), n_outputs=4), SIGNAL[:, None] ** [1, 1, 2, 0], {}),
    "no settings": (NORMAL, SIGNAL, dict(n_estimators=None)),
}


def fit(name, n_jobs):
    loss, y, settings = CASES[name]
    settings = dict(n_estimators=45, categorical_features=[5], n_jobs=n_jobs) | settings
    if settings["n_estimators"] is None:
        return jb.train(loss, X[:1500], y[:1500], **settings)
    data = jb.Dataset(X[:8500], y[:8500], weight=1.0 + np.arange(8500) % 3)
    return jb.train(loss, data, valid=(X[8500:], y[8500:]), **settings)


@pytest.fixture
def strides(monkeypatch):
    """For each stride, the rounds that it was given and those that it did."""
    seen, run = [], Stride.run

    def watched(self, seeds, *more):
        grown, totals = run(self, seeds, *more)
        seen.append((len(seeds), len(totals)))
        return grown, totals

    monkeypatch.setattr(Stride, "run", watched)
    monkeypatch.setattr("jaxboost.training.loop._BRIEF_SECONDS", 1e6)
    return seen


def assert_same_model(actual, expected):
    for field in DTYPES:
        np.testing.assert_array_equal(getattr(actual.forest, field), getattr(expected.forest, field), err_msg=field)
    assert actual.history == expected.history
    np.testing.assert_equal(actual.state, expected.state)


@pytest.mark.parametrize("name", CASES)
def test_strides_change_no_bit(name, strides, monkeypatch):
    model = fit(name, 2)
    assert sum(done for _, done in strides) > 5
    assert name != "refused" or any(done < given for given, done in strides)
    monkeypatch.setattr(Booster, "_add_stride", lambda *_: 0)
    assert_same_model(model, fit(name, 1))


def test_a_schedule_is_asked_once_for_each_round(strides):
    asked, (loss, y, settings) = [], CASES["refused"]
    jb.train(loss, X, y, n_estimators=45, learning_rate=lambda i: asked.append(i) or settings["learning_rate"](i))
    assert any(done < given for given, done in strides)
    assert asked == list(range(45))


def test_ctrl_c_in_the_bookkeeping_counts_no_round_twice(strides, monkeypatch):
    calls, append = itertools.count(), loop._append

    def interrupted(history, record):
        append(history, record)
        if next(calls) == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_append", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        jb.train(logistic, X, SIGNAL > 0, n_estimators=45)
    assert_same_model(caught.value.model, jb.train(logistic, X, SIGNAL > 0, n_estimators=45))


def test_a_tree_that_outgrows_its_arrays_is_grown_again(strides, monkeypatch):
    settings = dict(n_estimators=20, step="newton", max_depth=12, colsample_bytree=0.1)
    table = np.column_stack([np.arange(2000)[:, None] >> np.arange(4) & 1, X[:2000, 0]])  # the last gives large trees
    monkeypatch.setattr(learner, "FIRST_CAPACITY", 7)
    model = jb.train(logistic, table, SIGNAL[:2000] > 0, **settings)
    assert any(done < given for given, done in strides)
    monkeypatch.setattr(Booster, "_add_stride", lambda *_: 0)
    assert_same_model(model, jb.train(logistic, table, SIGNAL[:2000] > 0, **settings))
