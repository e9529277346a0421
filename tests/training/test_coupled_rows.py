"""Losses of a group of rows, and of all rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import NOISE, WEIGHT, X_NEW, Y_NEW, N, X, Y, gaussian, signal
from scipy.optimize import minimize
from scipy.special import logsumexp

import jaxboost as jb
from jaxboost.objectives import programs

QUERY, GRADE = np.arange(N) // 10, np.digitize(Y, [0, 1, 2])


@jb.objective(scope="group")
def centred(pred, y, mask, weight):
    error = pred - y
    return jnp.sum(weight * (error - jnp.sum(weight * error) / weight.sum()) ** 2)


@jb.objective(scope="all")
def cox(pred, y, event):
    order = jnp.argsort(-y)
    return jnp.sum(event[order] * (jax.lax.cumlogsumexp(pred[order]) - pred[order])) / event.sum()


def test_groups_of_any_size_and_order_with_both_kinds_of_weight():
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(7), [1, 1, 2, 3, 17, 100, 5000]))
    x, weight = rng.integers(3, size=(len(group), 1)), rng.uniform(0.5, 2, len(group))
    y, by_group = x[:, 0] ** 2 + 10.0 * group + 0.1 * rng.normal(size=len(group)), 1.0 + np.arange(7)
    names = np.array(list("gfedcba"))
    data = jb.Dataset(x, y, weight=weight, group=names[group], group_weight=dict(zip(names, by_group, strict=True)))
    model = jb.train(centred, data, n_estimators=60)
    np.testing.assert_allclose(np.diff(model.predict(np.arange(3)[:, None])), [1, 3], atol=0.03)
    error = model.predict(x) - y
    error -= (np.bincount(group, weight * error) / np.bincount(group, weight))[group]
    expected = np.average(np.bincount(group, weight * error**2), weights=by_group)
    assert model.history["train"]["loss"][-1] == pytest.approx(expected)


def test_a_group_arrives_in_input_order():
    @jb.objective(scope="group")
    def first_row(pred, y, where, place):
        return (pred[0] - y[0]) ** 2 + 1e6 * jnp.sum((jnp.diff(place) < 0) & where[1:])

    group = np.random.default_rng(0).integers(100, size=N)
    model = jb.train(first_row, jb.Dataset(X, Y, group=group, extras={"place": np.arange(N)}), n_estimators=1)
    first = np.unique(group, return_index=True)[1]
    assert model.base_score == pytest.approx(Y[first].mean(), abs=1e-3)
    assert model.history["train"]["loss"][0] == pytest.approx(np.mean((model.predict(X) - Y)[first] ** 2))


def test_a_splitter_may_not_divide_a_group():
    with pytest.raises(ValueError, match="divides a group"):
        jb.cv(centred, jb.Dataset(X, Y, group=QUERY), folds=[(np.arange(255), np.arange(255, N))])


def test_a_typed_lambdarank_leaves_its_tied_start():
    @jb.objective(scope="group")
    def lambdarank(pred, y, mask):
        rank = jnp.argsort(jnp.argsort(jnp.where(mask, -pred, jnp.inf)))
        gain, discount = 2.0**y - 1, 1 / jnp.log2(2.0 + rank)
        swap = jnp.maximum(gain[:, None] - gain, 0) * jnp.abs(discount[:, None] - discount)
        return jnp.sum(swap * jax.nn.softplus(pred - pred[:, None]), where=mask[:, None] & mask)

    data, valid = jb.Dataset(X, GRADE, group=QUERY), jb.Dataset(X_NEW, np.digitize(Y_NEW, [0, 1, 2]), group=QUERY)
    for settings in ({"n_estimators": 40, "max_depth": 3}, {"valid": valid}):
        assert np.corrcoef(jb.train(lambdarank, data, **settings).predict(X_NEW), signal(X_NEW))[0, 1] > 0.7


def test_cox_reaches_the_optimum_of_the_partial_likelihood():
    rng = np.random.default_rng(0)
    level, event = rng.integers(3, size=N), rng.random(N) < 0.7
    time = rng.exponential(np.exp(-1.0 * level))

    def partial(effects):
        pred = np.append(0, effects)[level]
        return np.mean((logsumexp(np.where(time >= time[:, None], pred, -np.inf), axis=1) - pred)[event])

    model = jb.train(cox, jb.Dataset(level[:, None], time, extras={"event": event}), n_estimators=80)
    pred, best = model.predict(np.arange(3)[:, None]), minimize(partial, [1, 2])
    np.testing.assert_allclose(pred[1:] - pred[0], best.x, atol=0.01)
    assert model.history["train"]["loss"][-1] == pytest.approx(best.fun, abs=1e-5)


def test_no_pass_holds_a_matrix_of_all_pairs(monkeypatch):
    def compiled(*arguments, **options):
        program = original(*arguments, **options)
        sizes.append(program.memory_analysis().temp_size_in_bytes)
        return program

    sizes, original = [], programs.compiled
    monkeypatch.setattr(programs, "compiled", compiled)
    jb.train(cox, jb.Dataset(X, np.exp(Y), extras={"event": NOISE < 1}), n_estimators=10)
    assert 0 < max(sizes) < 4 * N**2  # bytes: half of one n x n matrix


@pytest.mark.parametrize("stiffness", [1.0, 1e4])
def test_a_fairness_penalty_closes_the_gap_and_still_learns(stiffness):
    @jb.objective(scope="all")
    def fair(pred, y, weight, side, stiffness):
        gap = jnp.mean(pred, where=side) - jnp.mean(pred, where=~side)
        return jnp.average((pred - y) ** 2, weights=weight) + stiffness * gap**2

    cell = np.digitize(X[:, 0], [-0.7, 0, 0.7]) + 4 * (X[:, 1] > 0)
    side, y, cells = X[:, 0] + NOISE > 0, cell % 4 + 2 * (cell > 3) + 0.3 * X[:, 2], np.eye(8)[cell]
    data = jb.Dataset(np.column_stack([cell % 4, cell > 3]), y, weight=WEIGHT, extras={"side": side})
    losses = jb.train(fair, data, n_estimators=100, loss_kwargs={"stiffness": stiffness}).history["train"]["loss"]
    share, gap = WEIGHT / WEIGHT.sum(), cells[side].mean(0) - cells[~side].mean(0)
    best = np.linalg.solve(np.diag(share @ cells) + stiffness * np.outer(gap, gap), share * y @ cells)
    optimum, constant = share @ (cells @ best - y) ** 2 + stiffness * (gap @ best) ** 2, share @ (y - share @ y) ** 2
    assert constant - losses[-1] >= 0.99 * (constant - optimum) and np.all(np.diff(losses) <= 0)


@pytest.mark.parametrize("settings", [{"n_estimators": 50, "max_depth": 3}, {"valid": (X_NEW, Y_NEW)}])
def test_a_correlation_that_is_nan_at_every_constant(settings):
    model = jb.train(jb.objective(lambda p, y: -jnp.corrcoef(p, y)[0, 1], scope="all"), X, Y, **settings)
    assert np.corrcoef(model.predict(X_NEW), signal(X_NEW))[0, 1] > 0.7
    last = model.history["train"]["loss"][model.n_estimators - 1]
    assert last == pytest.approx(-np.corrcoef(model.predict(X), Y)[0, 1])


def test_a_location_and_a_scale_far_from_zero():
    loss = jb.objective(lambda p, y: jnp.mean(gaussian(p.T, y)), scope="all", n_outputs=2)
    model = jb.train(loss, X, 1e6 + 1e4 * Y, n_estimators=20)
    np.testing.assert_allclose(model.base_score, [1e6 + 1e4 * Y.mean(), np.log(1e4 * Y.std())], rtol=1e-3)
    assert np.corrcoef(model.predict(X_NEW)[:, 0], signal(X_NEW))[0, 1] > 0.7
