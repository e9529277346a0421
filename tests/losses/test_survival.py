import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from jaxboost import losses

N = 30


def slow_cox(pred, time, event, strata, weight, ties):
    total, risk = 0.0, weight * np.exp(pred)
    for stratum, t in set(zip(strata, time)):
        at_risk = (strata == stratum) & (time >= t)
        tied = at_risk & (time == t) & (event == 1) & (weight > 0)
        for gone in np.arange(tied.sum()) / max(tied.sum(), 1) * (ties == "efron"):
            total += weight[tied].mean() * np.log(risk[at_risk].sum() - gone * risk[tied].sum())
        total -= (weight * pred)[tied].sum()
    return total / weight.sum()


@functools.partial(jax.jit, static_argnames="ties")
def cox_and_derivatives(pred, time, event, strata, weight, ties):
    def fn(pred):
        return losses.cox(pred, time, event, strata, weight, ties)

    return fn(pred), *jax.jvp(jax.grad(fn), (pred,), (np.eye(len(pred))[0],))


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@given(seed=st.integers(0, 999), n_times=st.sampled_from([1, 4, 100]), n_strata=st.sampled_from([1, 3, 20]))
def test_cox_matches_a_loop_over_risk_sets(ties, seed, n_times, n_strata):
    rng = np.random.default_rng(seed)
    pred, step = rng.normal(size=N), 1e-4 * np.eye(N)[0]
    time, event, strata, weight = (rng.integers(size, size=N) for size in (n_times, 2, n_strata, 3))
    with jax.enable_x64(True):
        value, grad, hess = map(np.asarray, cox_and_derivatives(pred, time, event, strata, 1.0 * weight, ties))
    down, at, up = (slow_cox(pred + k * step, time, event, strata, weight, ties) for k in (-1, 0, 1))
    assert np.isfinite([grad, hess]).all()
    assert_allclose([value, grad[0], hess[0]], [at, (up - down) / 2e-4, (up - 2 * at + down) / 1e-8], atol=1e-6)


def test_cox_keeps_a_stratum_of_tiny_risks_apart_from_one_of_huge_risks(x64, rng):
    pred, time, event, strata = rng.normal(size=N), rng.random(N), np.ones(N, int), np.arange(N) % 2
    value = cox_and_derivatives(pred - 100 * strata, time, event, strata, np.ones(N), "efron")[0]
    assert value == pytest.approx(slow_cox(pred, time, event, strata, np.ones(N), "efron"))


def test_cox_matches_xgboost(x64, rng):
    xgboost = pytest.importorskip("xgboost")
    pred, time, event = rng.normal(size=N), 1 + rng.integers(8, size=N), rng.random(N) < 0.7
    data = xgboost.DMatrix(np.zeros((N, 1)), np.where(event, time, -time), base_margin=pred)
    log = {}
    xgboost.train({"objective": "survival:cox", "eta": 0}, data, 1, evals=[(data, "all")], evals_result=log)
    value = cox_and_derivatives(pred, time, event, None, None, "breslow")[0]
    assert value / event.mean() == pytest.approx(log["all"]["cox-nloglik"][0], rel=1e-5)


@pytest.mark.parametrize(
    ("noise", "times"),
    [
        ("normal", lambda scale: stats.lognorm(0.7, scale=scale)),
        ("logistic", lambda scale: stats.fisk(1 / 0.7, scale=scale)),
        ("extreme", lambda scale: stats.weibull_min(1 / 0.7, scale=scale)),
    ],
)
def test_aft_matches_scipy_for_every_kind_of_censoring(noise, times, rows, rng):
    pred, t = rng.normal(size=N), np.exp(rng.normal(size=N))
    d, never, start = times(np.exp(pred)), np.full(N, np.inf), np.zeros(N)
    for lower, upper, expected in [
        (t, t, d.logpdf(t)),
        (t, never, d.logsf(t)),
        (start, t, d.logcdf(t)),
        (t, 2 * t, np.log(d.sf(t) - d.sf(2 * t))),
        (start, never, start),
    ]:
        actual = rows(losses.aft, pred, np.c_[lower, upper], params={"log_scale": np.log(0.7)}, noise=noise)
        assert_allclose(-actual, expected, atol=1e-9)


def test_aft_keeps_an_interval_far_out_in_either_tail(rows):
    actual = rows(losses.aft, np.array([-100.0, 101.0]), np.exp([[0.0, 1.0]] * 2), params={"log_scale": 0.0})
    assert_allclose(-actual, stats.norm.logsf(100))
