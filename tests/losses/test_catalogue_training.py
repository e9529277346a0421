"""Every catalogue loss trains, and the learned parameters come out right."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxboost as jb
from jaxboost import losses

N = 600
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
REAL = X[:, 0] + 0.5 * rng.normal(size=N)
POSITIVE, GRADE, PAIR = np.exp(REAL), np.digitize(REAL, [-0.5, 0.5]), np.c_[REAL, REAL + rng.normal(size=N)]
COUNT, EVENT = rng.poisson(POSITIVE), rng.random(N) < 0.7
CASES = [
    *((loss, REAL, {}) for loss in (losses.squared, losses.l1, losses.huber, losses.log_cosh, losses.cauchy)),
    *((loss, REAL, {}) for loss in (losses.expectile, losses.quantile, losses.quantiles([0.1, 0.5, 0.9]))),
    *((loss, REAL, {}) for loss in (losses.normal, losses.normal_crps, losses.student_t, losses.normal_mixture(2))),
    *((loss, COUNT, {}) for loss in (losses.poisson, losses.negative_binomial, losses.zero_inflated_poisson)),
    *((loss, COUNT * POSITIVE, {}) for loss in (losses.tweedie, losses.tweedie_likelihood)),
    *((loss, POSITIVE, {}) for loss in (losses.gamma, losses.log_normal)),
    *((loss, REAL > 0, {}) for loss in (losses.logistic, losses.focal)),
    *((loss, GRADE, {}) for loss in (losses.softmax(3), losses.ordinal(3))),
    *(
        (loss, GRADE, {"group": np.arange(N) // 10})
        for loss in (losses.pairwise, losses.listwise, losses.ndcg_weighted)
    ),
    (losses.beta, special.expit(REAL), {}),
    (losses.multilabel(2), PAIR > 0, {}),
    (losses.multivariate_normal(2), PAIR, {}),
    (losses.cox, POSITIVE.round(1), {"extras": {"event": EVENT, "strata": X[:, 1] > 0}}),
    (losses.aft, np.c_[POSITIVE, np.where(EVENT, POSITIVE, np.inf)], {}),
]


def test_no_loss_is_left_out():
    helpers = {"ndcg", "ordinal_cuts", "tweedie_power"}
    assert {loss.name for loss, *_ in CASES} == {name for name in losses.__all__ if name.islower()} - helpers


@pytest.mark.parametrize(("loss", "y", "columns"), CASES, ids=[loss.name for loss, *_ in CASES])
def test_held_out_loss_falls_and_the_link_is_saved(loss, y, columns, tmp_path):
    data = jb.Dataset(X, y, **columns)
    train, valid = data.take(np.arange(N // 2)), data.take(np.arange(N // 2, N))
    model = jb.train(loss, train, valid=valid, n_estimators=15, learning_rate=0.1, max_depth=2)
    held_out = model.history["valid"]["loss"]
    assert held_out[-1] < held_out[0] - 0.01 * abs(held_out[0])
    model.save(tmp_path / "model")
    assert np.isfinite(model.predict(X)).all()
    assert_array_equal(jb.load(tmp_path / "model").predict(X), model.predict(X))


SHORT = {"n_estimators": 50, "learning_rate": 0.2, "max_depth": 3}


@pytest.fixture
def signal(rng):
    x = rng.integers(5, size=(20_000, 2))
    return x, 0.4 * x[:, 0] + (x[:, 1] > 2)


def test_negative_binomial_recovers_its_dispersion(signal, rng):
    x, score = signal
    model = jb.train(losses.negative_binomial, x, rng.poisson(np.exp(score) * rng.gamma(1 / 0.3, 0.3, len(x))), **SHORT)
    assert np.exp(model.loss_params["log_dispersion"]) == pytest.approx(0.3, rel=0.05)


def test_tweedie_recovers_its_power_and_dispersion(signal, rng):
    (x, score), power, dispersion = signal, 1.25, 2.0
    n_amounts = rng.poisson(np.exp((2 - power) * score) / (2 - power) / dispersion)
    y = rng.gamma(n_amounts * (2 - power) / (power - 1), dispersion * (power - 1) * np.exp((power - 1) * score))
    params = jb.train(losses.tweedie_likelihood, x, y, **SHORT).loss_params
    assert_allclose([losses.tweedie_power(params), np.exp(params["log_dispersion"])], [power, dispersion], rtol=0.05)


def test_ordinal_recovers_its_cut_points(signal, rng):
    (x, score), cuts = signal, [0, 0.6, 2.5, 3.0]
    model = jb.train(losses.ordinal(5), x, np.digitize(score + rng.logistic(size=len(x)), cuts), **SHORT)
    assert_allclose(losses.ordinal_cuts(model.loss_params), cuts, rtol=0.05)


def test_a_mixture_separates_its_components(signal, rng):
    x, score = signal[0][:2000], signal[1][:2000]
    y = score + np.where(rng.random(2000) < 0.3, -3, 3) + 0.5 * rng.normal(size=2000)
    forecast = losses.NormalMixture(jb.train(losses.normal_mixture(2), x, y, **SHORT).predict(x))
    assert_allclose(np.median(forecast.quantile([0.15, 0.65]) - score[:, None], axis=0), [-3, 3], atol=0.2)
    assert (forecast.cdf(score + 1) - forecast.cdf(score - 1)).mean() < 0.01
