"""Learnable parameters, hyper-parameters, `iteration` and `key`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import gammaln
from problems import NOISE, N, X, Y, jittered, scaled

import jaxboost as jb

SIDE = np.arange(N)[:, None] % 2


def test_a_dispersion_is_recovered():
    @jb.objective(params=0.0)
    def negative_binomial(pred, y, params):
        size = jnp.exp(params)
        return gammaln(size) - gammaln(y + size) - size * params - y * pred + (size + y) * jnp.logaddexp(pred, params)

    side = np.arange(20_000) % 2
    y = np.random.default_rng(0).negative_binomial(0.4, 0.4 / (0.4 + 2 + 8 * side))
    model = jb.train(negative_binomial, side[:, None], y, n_estimators=60)
    assert np.exp(model.loss_params) == pytest.approx(0.4, rel=0.05)
    assert np.all(np.diff(model.history["train"]["loss"]) <= 1e-15)


def test_cut_points_stay_in_order_and_are_recovered():
    @jb.objective(params={"cuts": np.array([0.1, 0.2])})
    def ordinal(pred, y, params):
        below = jnp.concatenate([jnp.zeros(1), jax.nn.sigmoid(jnp.append(0.0, params["cuts"]) - pred), jnp.ones(1)])
        return -jnp.log(below[y + 1] - below[y])

    side = np.arange(20_000) % 2
    y = np.digitize(2 * side + np.random.default_rng(0).logistic(size=len(side)), [0, 1, 3])
    model = jb.train(ordinal, side[:, None], y, n_estimators=100)
    np.testing.assert_allclose(model.loss_params["cuts"], [1, 3], rtol=0.05)


@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_the_default_optimizer_finds_the_scale_of_a_parameter(unit):
    loss = jb.objective(lambda p, y, params, dose: (p + params * dose - y) ** 2, params=0.0)
    data = jb.Dataset(SIDE, SIDE[:, 0] + X[:, 0], extras={"dose": X[:, 0] / unit})
    assert jb.train(loss, data, n_estimators=100).loss_params == pytest.approx(unit, rel=0.02)


def test_a_neural_head_learns_with_the_trees():
    def head(raw, params, dose):
        return jnp.tanh(jnp.append(raw, dose) @ params["hidden"] + params["bias"]) @ params["out"]

    rng = np.random.default_rng(0)
    start = {"hidden": rng.normal(size=(3, 8)) / 2, "bias": np.zeros(8), "out": rng.normal(size=8) / 2}
    loss = jb.objective(
        lambda p, y, params, dose: (head(p, params, dose) - y) ** 2, n_outputs=2, params=start, link=head
    )
    y = np.tanh(2 * X[:, 0]) * np.where(SIDE[:, 0], 1.0, -1.0)
    data = jb.Dataset(SIDE, y, extras={"dose": X[:, 0]})
    model = jb.train(loss, data, n_estimators=150)
    error = np.mean((model.predict(data) - y) ** 2)
    assert error == pytest.approx(model.history["train"]["loss"][-1]) and error < 0.05 * y.var()


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(0.3), optax.lbfgs(linesearch=None), optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())],
    ids=["sgd", "lbfgs", "plateau"],
)
def test_a_users_optimizer(optimizer):
    model = jb.train(jb.objective(scaled, optimizer=optimizer), SIDE, SIDE[:, 0] + 3 * NOISE, n_estimators=60)
    assert np.exp(model.loss_params["log_scale"]) == pytest.approx(3 * NOISE.std(), rel=0.02)


def test_an_optimizer_with_its_own_line_search_is_refused():
    with pytest.raises(ValueError, match=r"optax.lbfgs\(linesearch=None\)"):
        jb.train(jb.objective(scaled, optimizer=optax.lbfgs()), X, Y, n_estimators=1)


def test_a_sweep_compiles_once():
    def pinball(pred, y, level):
        return jnp.maximum(level * (y - pred), (level - 1) * (y - pred))

    def listener(event, duration, **_):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    compiles, counts = [], []
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for level in np.linspace(0.5, 0.99, 50).tolist():
            model = jb.train(pinball, X, Y, n_estimators=2, loss_kwargs={"level": level})
            assert np.mean(model.base_score > Y) == pytest.approx(level, abs=0.005)
            counts.append(len(compiles))
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert counts[0] == counts[-1]


def test_other_hyper_parameters_stay_python_values():
    def loss(pred, y, mode, n_terms, table):
        return (pred - y - (sum(table["shifts"][i] for i in range(n_terms)) if mode == "on" else 0)) ** 2

    for mode, n_terms, expected in (("on", 2, 3), ("off", 2, 0)):
        loss_kwargs = {"mode": mode, "n_terms": n_terms, "table": {"shifts": np.array([1.0, 2.0, 4.0])}}
        model = jb.train(loss, X, Y, n_estimators=0, loss_kwargs=loss_kwargs)
        assert model.base_score == pytest.approx(Y.mean() + expected)


def test_iteration_counts_rounds_from_zero():
    settings = {"n_estimators": 4, "learning_rate": 1.0, "reg_lambda": 0}
    model = jb.train(lambda p, y, iteration: (p - y - iteration) ** 2, SIDE, np.zeros(N), **settings)
    np.testing.assert_allclose([pred[0] for pred in model.staged_predict(SIDE)], [0, 1, 2, 3], atol=0.01)


def test_the_key_is_fresh_for_each_row_round_and_seed():
    def draws(seed):
        """With two rows to a leaf, a full step lands on the mean of their jitter."""
        settings = {"learning_rate": 1.0, "reg_lambda": 0, "max_depth": 0, "random_state": seed}
        model = jb.train(jittered, rows, np.zeros(N), n_estimators=3, **settings)
        return np.array(list(model.staged_predict(rows[:250]))) * np.arange(1, 4)[:, None]

    rows = np.arange(N)[:, None] % 250
    values = np.concatenate([draws(0), draws(1)])
    np.testing.assert_allclose(2 * np.cov(values), np.eye(6), atol=0.3)
