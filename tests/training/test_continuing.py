"""Training in two parts gives the model of training in one."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import VALID, WEIGHT, X_NEW, N, X, Y, gaussian, jittered, l1, scaled, squared

import jaxboost as jb


@jb.objective(scope="all")
def spread(pred, y):
    return jnp.mean((pred - y) ** 2) + jnp.var(pred)


CASES = {
    "smooth": (squared, {}),
    "kinked": (l1, {}),
    "newton": (squared, {"step": "newton"}),
    "gradient": (l1, {"step": "gradient"}),
    "sampled": (squared, {"subsample": 0.5, "colsample_bytree": 0.7, "colsample_bynode": 0.7, "random_state": 3}),
    "schedule": (squared, {"learning_rate": optax.linear_schedule(0.3, 0.01, 100)}),
    "outputs": (gaussian, {"per_output": {"log_scale": {"max_depth": 1}}}),
    "params": (scaled, {}),
    "key": (jittered, {}),
    "coupled": (spread, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_fifty_and_fifty_rounds_are_a_hundred(case, tmp_path):
    loss, settings = CASES[case]
    settings = {"max_depth": 3, "valid": VALID, **settings}
    whole, half = (jb.train(loss, X, Y, n_estimators=n, **settings) for n in (100, 50))
    half.save(tmp_path / "half")
    for start in (half, jb.load(tmp_path / "half")):
        continued = jb.train(loss, X, Y, n_estimators=50, init_model=start, **settings)
        np.testing.assert_array_equal(continued.predict(X_NEW), whole.predict(X_NEW))
        assert continued.history == whole.history
        assert continued.loss_params == whole.loss_params
    assert half.n_estimators == 50


def test_continuing_with_offsets_and_weights_from_a_pickle():
    data = jb.Dataset(X, Y, weight=WEIGHT * (np.arange(N) > 5), offset=X[:, 3])
    half = pickle.loads(pickle.dumps(jb.train(l1, data, n_estimators=7)))
    continued, whole = jb.train(l1, data, n_estimators=8, init_model=half), jb.train(l1, data, n_estimators=15)
    np.testing.assert_array_equal(continued.predict(X_NEW), whole.predict(X_NEW))


def test_continuing_on_other_rows_with_another_loss():
    first = jb.train(squared, X, Y, n_estimators=5)
    second = jb.train(l1, *VALID, n_estimators=20, init_model=first, valid=(X, Y))
    np.testing.assert_array_equal(second.predict(X, n_estimators=5), first.predict(X))
    assert second.evaluate(VALID)["loss"] == pytest.approx(second.history["train"]["loss"][-1])
    assert np.isnan(second.history["valid"]["loss"]).tolist() == [True] * 5 + [False] * 20


def test_continuing_a_stopped_model_starts_from_its_best_round():
    stopped = jb.train(squared, X, Y, valid=VALID, early_stopping_rounds=5, learning_rate=0.3)
    more = jb.train(squared, X, Y, valid=VALID, n_estimators=3, init_model=stopped)
    assert more.n_estimators == len(more.history["valid"]["loss"]) == stopped.best_iteration + 3
    assert more.best_iteration is None


def test_continuing_with_rows_held_out_inside():
    first = jb.train(squared, X, Y, n_estimators=3)
    second = jb.train(squared, X, Y, init_model=first)
    np.testing.assert_array_equal(second.predict(X, n_estimators=3), first.predict(X))
    assert second.evaluate(VALID)["loss"] < 0.7 * first.evaluate(VALID)["loss"]


def test_a_model_that_does_not_fit_the_job():
    first = jb.train(squared, X, Y, n_estimators=1)
    for loss, x, match in ((gaussian, X, "n_outputs"), (scaled, X, "params"), (squared, X[:, :2], "features|columns")):
        with pytest.raises(ValueError, match=match):
            jb.train(loss, x, Y, n_estimators=1, init_model=first)
