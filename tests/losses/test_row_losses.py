"""The value of each row loss, against SciPy, scikit-learn or the definition."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn import metrics

from jaxboost import losses
from jaxboost.losses.common import log_gamma
from jaxboost.objectives.links import link_name

N = 40


def test_log_gamma_and_its_derivatives_match_scipy(x64):
    x = np.geomspace(1e-30, 1e30, 601)
    assert_allclose(jax.jit(log_gamma)(x), special.gammaln(x), rtol=1e-13, atol=1e-11)
    assert_allclose(jax.jit(jax.vmap(jax.grad(log_gamma)))(x), special.digamma(x), rtol=1e-12, atol=1e-10)
    assert_allclose(jax.jit(jax.vmap(jax.hessian(log_gamma)))(x[:400]), special.polygamma(1, x[:400]), rtol=1e-9)


@pytest.mark.parametrize(
    ("loss", "kwargs", "of_error"),
    [
        (losses.squared, {}, lambda e: stats.norm.logpdf(0) - stats.norm.logpdf(e)),
        (losses.l1, {}, lambda e: stats.laplace.logpdf(0) - stats.laplace.logpdf(e)),
        (losses.huber, {"delta": 0.7}, lambda e: special.huber(0.7, e)),
        (losses.log_cosh, {"scale": 2.0}, lambda e: stats.hypsecant.logpdf(0) - stats.hypsecant.logpdf(e / 2)),
        (losses.cauchy, {"scale": 2.0}, lambda e: stats.cauchy.logpdf(0) - stats.cauchy.logpdf(e / 2)),
        (losses.quantile, {"level": 0.9}, lambda e: [metrics.mean_pinball_loss([x], [0], alpha=0.9) for x in e]),
    ],
)
def test_regression(loss, kwargs, of_error, rows, rng):
    pred, y = rng.normal(size=(2, N))
    assert_allclose(rows(loss, pred, y, **kwargs), of_error(y - pred), atol=1e-12)


def test_expectile_is_least_at_scipys_expectile(rows, rng):
    y = rng.exponential(size=N)
    slopes = rows(jax.grad(losses.expectile), np.full(N, stats.expectile(y, 0.8)), y, level=0.8)
    assert abs(slopes.mean()) < 1e-8 < abs(slopes).mean()


def test_quantiles_average_the_pinball_losses_and_never_cross(rows, rng):
    levels, pred, y = [0.1, 0.5, 0.8], rng.normal(size=(N, 3)), rng.normal(size=N)
    loss = losses.quantiles(levels)
    expected = np.mean([metrics.mean_pinball_loss(y, p, alpha=level) for p, level in zip(pred.T, levels)])
    assert rows(loss, pred, y).mean() == pytest.approx(expected)
    assert np.all(np.diff(loss.link(pred)) >= 0)
    assert np.all(rows(loss, loss.link(pred), y) <= rows(loss, pred, y) + 1e-15)


@pytest.mark.parametrize(
    ("loss", "kwargs", "power"), [(losses.poisson, {}, 1), (losses.gamma, {}, 2), (losses.tweedie, {"power": 1.3}, 1.3)]
)
def test_deviances(loss, kwargs, power, rows, rng):
    pred, y = rng.normal(size=N), rng.exponential(size=N)
    half_deviance = rows(loss, pred, y, **kwargs) - rows(loss, np.log(y), y, **kwargs)
    assert 2 * half_deviance.mean() == pytest.approx(metrics.mean_tweedie_deviance(y, loss.link(pred), power=power))


@pytest.mark.parametrize("power", [1.05, 1.3, 1.6, 1.95])
def test_tweedie_likelihood_is_a_poisson_sum_of_gammas(power, rows):
    y, dispersion = np.r_[0, np.geomspace(1e-3, 1e3, 60)], 0.8
    mean = 1.2 * y + 0.1
    rate, scale = mean ** (2 - power) / (2 - power) / dispersion, dispersion * (power - 1) * mean ** (power - 1)
    j = np.arange(1, 3000)[:, None]
    terms = stats.poisson.logpmf(j, rate) + stats.gamma.logpdf(y, j * (2 - power) / (power - 1), scale=scale)
    expected = np.r_[rate[0], -special.logsumexp(terms[:, 1:], axis=0)]
    params = {"logit_power": special.logit(power - 1), "log_dispersion": np.log(dispersion)}
    assert losses.tweedie_power(params) == pytest.approx(power)
    assert_allclose(
        rows(losses.tweedie_likelihood, np.log(mean), y, params=params), expected, atol=3e-3 if power > 1.9 else 1e-3
    )


def test_negative_binomial(rows, rng):
    pred, y = 3 * rng.normal(size=N), rng.poisson(3, N)
    expected = -stats.nbinom.logpmf(y, 4, 4 / (4 + np.exp(pred)))
    assert_allclose(rows(losses.negative_binomial, pred, y, params={"log_dispersion": np.log(0.25)}), expected)


def test_zero_inflated_poisson(rows, rng):
    pred, y = rng.normal(size=(N, 2)), rng.poisson(1, N)
    rate, zero = np.exp(pred[:, 0]), special.expit(pred[:, 1])
    expected = -np.log(zero * (y == 0) + (1 - zero) * stats.poisson.pmf(y, rate))
    assert_allclose(rows(losses.zero_inflated_poisson, pred, y) + special.gammaln(y + 1), expected)
    assert_allclose(losses.zero_inflated_poisson.link(pred), (1 - zero) * rate)


def test_logistic_focal_and_multilabel(rows, rng):
    pred, y = rng.normal(size=(N, 3)), rng.integers(2, size=(N, 3))
    log_p = stats.bernoulli.logpmf(y, special.expit(pred))
    assert_allclose(rows(losses.logistic, pred[:, 0], y[:, 0]), -log_p[:, 0])
    assert_allclose(rows(losses.multilabel(3), pred, y), -log_p.sum(axis=1))
    soft = rng.random(N)
    assert_allclose(rows(losses.logistic, pred[:, 0], soft), optax.sigmoid_binary_cross_entropy(pred[:, 0], soft))
    focal = -np.where(y, 0.25, 0.75) * (1 - np.exp(log_p)) ** 1.5 * log_p
    assert_allclose(rows(losses.focal, pred[:, 0], y[:, 0], gamma=1.5, alpha=0.25), focal[:, 0])


@pytest.mark.parametrize("dtype", [int, float])
def test_softmax(dtype, rows, rng):
    pred, y = rng.normal(size=(N, 4)), rng.integers(4, size=N)
    assert_allclose(rows(losses.softmax(4), pred, y.astype(dtype)), -special.log_softmax(pred, axis=1)[range(N), y])


def test_ordinal(rows, rng):
    pred, y, params = 2 * rng.normal(size=N), rng.integers(4, size=N), {"log_gaps": np.log([0.5, 2.0])}
    expected = np.diff(stats.logistic.cdf([-np.inf, 0, 0.5, 2.5, np.inf], loc=pred[:, None]))
    assert_allclose(losses.ordinal_cuts(params), [0, 0.5, 2.5])
    assert_allclose(losses.ordinal(4).link(pred, params), expected)
    assert_allclose(rows(losses.ordinal(4), pred, y, params=params), -np.log(expected[range(N), y]))


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (losses.poisson, -1),
        (losses.gamma, 0.0),
        (losses.tweedie, -0.1),
        (losses.tweedie_likelihood, -0.1),
        (losses.negative_binomial, -1),
        (losses.zero_inflated_poisson, -1),
        (losses.logistic, -1),
        (losses.focal, 2),
        (losses.softmax(3), -1),
        (losses.softmax(3), 3),
        (losses.softmax(3), 0.5),
        (losses.ordinal(3), 3),
        (losses.log_normal, 0.0),
        (losses.beta, 1.0),
        (losses.aft, [2.0, 1.0]),
        (losses.aft, [0.0, 0.0]),
    ],
)
def test_a_target_out_of_range_gives_nan(loss, y, rows):
    kwargs = {} if loss.params is None else {"params": jax.tree.map(np.asarray, loss.params)}
    assert np.isnan(rows(loss, np.zeros((1, loss.n_outputs) if loss.n_outputs else 1), np.array([y]), **kwargs))


def test_factories_refuse_bad_arguments(rows):
    for levels in ([0.9, 0.1], [0.5, 1.0], [], 0.5):
        with pytest.raises(ValueError, match="increasing numbers between 0 and 1"):
            losses.quantiles(levels)
    for factory in (losses.softmax, losses.multilabel, losses.ordinal, losses.normal_mixture, losses.ndcg):
        with pytest.raises(ValueError, match="whole number"):
            factory(0)
    with pytest.raises(ValueError, match=r"y of shape \(n, 3\)"):
        rows(losses.multilabel(3), np.zeros((2, 3)), np.zeros(2))


COUNTS, REALS, INF = [0, 1, 5000], [-1e4, 0.0, 1.0], np.inf
BOUNDS = [[1, 1], [0, 1], [1, INF], [0, INF], [1, 2], [1e-9, 1e9], [1, 1 + 1e-9]]
EDGES = [
    *((loss, {}, REALS) for loss in (losses.squared, losses.l1, losses.huber, losses.log_cosh, losses.cauchy)),
    *((loss, {}, REALS) for loss in (losses.expectile, losses.quantile, losses.quantiles([0.1, 0.9]))),
    *((loss, {}, COUNTS) for loss in (losses.poisson, losses.tweedie, losses.tweedie_likelihood)),
    *((loss, {}, COUNTS) for loss in (losses.negative_binomial, losses.zero_inflated_poisson)),
    *((loss, {}, [1e-9, 1.0, 1e9]) for loss in (losses.gamma, losses.log_normal)),
    *((loss, {}, [0, 1]) for loss in (losses.logistic, losses.focal)),
    *((loss, {}, [0, 1, 2]) for loss in (losses.softmax(3), losses.ordinal(3))),
    *((loss, {}, REALS) for loss in (losses.normal, losses.normal_crps, losses.student_t, losses.normal_mixture(2))),
    *((loss, {}, [[0, 1], [1, 1]]) for loss in (losses.multilabel(2), losses.multivariate_normal(2))),
    (losses.beta, {}, [1e-9, 0.5, 1 - 1e-9]),
    *((losses.aft, {"noise": noise}, BOUNDS) for noise in ("normal", "logistic", "extreme")),
]


@pytest.mark.parametrize(("loss", "kwargs", "targets"), EDGES, ids=[loss.name for loss, *_ in EDGES])
def test_derivatives_are_finite_at_the_edges_in_both_modes(loss, kwargs, targets, x64, rng):
    y = np.repeat(targets, 50, axis=0)
    pred = rng.choice([-40.0, -1.0, 0.0, 1.0, 40.0], (len(y), loss.n_outputs) if loss.n_outputs else len(y))
    params = {} if loss.params is None else {"params": jax.tree.map(np.asarray, loss.params)}

    def everything(pred, y, params):
        def fn(pred, params=params):
            return loss(pred, y, **kwargs, **params)

        first = jax.jacfwd(fn)(pred), jax.grad(fn, (0, 1))(pred, params)
        return fn(pred), first, jax.jacfwd(jax.jacfwd(fn))(pred), jax.hessian(fn)(pred)

    results = jax.jit(jax.vmap(everything, (0, 0, None)))(pred, y, params)
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(results))


LINKED = {loss.link.__name__: loss for loss, *_ in EDGES if loss.link}


@pytest.mark.parametrize("name", LINKED)
def test_links_are_stored_and_agree_on_rows_and_batches(name, x64, rng):
    loss = LINKED[name]
    raw = rng.normal(size=(3, loss.n_outputs) if loss.n_outputs else 3)
    params = [jax.tree.map(np.asarray, loss.params)] if name in ("ordinal_probabilities", "loc_scale_df") else []
    batch = loss.link(raw, *params)
    assert link_name(loss.link) == name and isinstance(batch, np.ndarray)
    assert_allclose(loss.link(raw[0], *params), batch[0])
    assert_allclose(jax.jit(jax.vmap(lambda row: loss.link(row, *params)))(raw), batch)
