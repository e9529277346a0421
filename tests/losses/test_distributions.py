"""Each distribution's loss, and the means, quantiles and samples of its predictions, describe the same distribution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from jaxboost import losses

N = 5


def mixture(raw):
    parts = [stats.Normal(mu=loc, sigma=np.exp(log_scale)) for loc, log_scale in zip(raw[2:4], raw[4:])]
    return stats.Mixture(parts, weights=special.softmax(raw[:2]))


def beta(raw):
    return stats.beta(special.expit(raw[0]) * np.exp(raw[1]), special.expit(-raw[0]) * np.exp(raw[1]))


CASES = {
    "normal": (losses.normal, losses.Normal, lambda raw: stats.norm(raw[0], np.exp(raw[1]))),
    "log": (losses.log_normal, losses.LogNormal, lambda raw: stats.lognorm(np.exp(raw[1]), scale=np.exp(raw[0]))),
    "t": (losses.student_t, losses.StudentT, lambda raw: stats.t(5, raw[0], np.exp(raw[1]))),
    "beta": (losses.beta, losses.Beta, beta),
    "mixture": (losses.normal_mixture(2), losses.NormalMixture, mixture),
}


@pytest.mark.parametrize("name", CASES)
def test_loss_and_prediction_match_scipy(name, rows, rng):
    loss, predictive, reference = CASES[name]
    raw, y = rng.normal(0, 0.5, (N, loss.n_outputs)), rng.uniform(0.1, 0.9, N)
    params = {"params": loss.params} if loss.params else {}
    expected, actual = [reference(row) for row in raw], predictive(loss.link(raw, **params))

    assert_allclose(rows(loss, raw, y, **params), [-d.logpdf(value) for d, value in zip(expected, y)])
    assert_allclose(actual.mean(), [d.mean() for d in expected])
    assert_allclose(actual.std(), [d.standard_deviation() if name == "mixture" else d.std() for d in expected])
    assert_allclose(actual.cdf(y), [d.cdf(value) for d, value in zip(expected, y)])
    assert_allclose([d.cdf(q) for d, q in zip(expected, actual.quantile([0.05, 0.8]))], [[0.05, 0.8]] * N)
    assert_allclose(actual.cdf(actual.quantile(0.3)), 0.3)
    samples = actual.sample(2000, random_state=0)
    assert np.array_equal(samples, actual.sample(2000, random_state=0))
    assert min(stats.kstest(row, d.cdf).pvalue for d, row in zip(expected, samples, strict=True)) > 1e-3


def test_crps_is_the_integral_of_the_squared_error_of_the_cdf(rows):
    d, y = stats.norm(1.0, 2.5), -0.7
    expected = integrate.quad(lambda x: d.cdf(x) ** 2, -30, y)[0] + integrate.quad(lambda x: d.sf(x) ** 2, y, 30)[0]
    assert_allclose(rows(losses.normal_crps, np.array([[1.0, np.log(2.5)]]), np.array([y])), expected)


@pytest.mark.parametrize("d", [2, 3, 7])
def test_multivariate_normal(d, rows, rng):
    loss = losses.multivariate_normal(d)
    raw, y = rng.normal(0, 0.4, (N, loss.n_outputs)), rng.normal(size=(N, d))
    actual = losses.MultivariateNormal(loss.link(raw))
    expected = [stats.multivariate_normal(mean, cov) for mean, cov in zip(actual.mean(), actual.covariance())]
    assert_allclose(rows(loss, raw, y), [-one.logpdf(value) for one, value in zip(expected, y)])
    samples = actual.sample(20_000, random_state=0)
    assert samples.shape == (N, 20_000, d)
    assert_allclose(np.cov(samples[0].T), actual.covariance()[0], atol=0.05 * actual.covariance()[0].max())
    assert_allclose((samples[:, :, None] < actual.quantile([0.1, 0.7])[:, None]).mean(axis=(0, 1, 3)), [0.1, 0.7], 0.03)


def test_wrong_predictions_and_levels_are_refused():
    with pytest.raises(ValueError, match=r"StudentT takes model.predict\(X\).*\(4, 2\)"):
        losses.StudentT(np.ones((4, 2)))
    with pytest.raises(ValueError, match="between 0 and 1"):
        losses.Normal(np.ones((4, 2))).quantile(95)
