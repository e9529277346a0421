"""Losses that break other boosters, with default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import minimize

import jaxboost as jb

N = 300
SIDE = np.repeat([0, 1], N)
X = SIDE[:, None].astype(float)
BOTH = np.array([[0.0], [1.0]])


def squared(pred, y):
    return (pred - y) ** 2


def l1(pred, y):
    return jnp.abs(y - pred)


def pinball(pred, y, level=0.9):
    return jnp.maximum(level * (y - pred), (level - 1) * (y - pred))


def cauchy(pred, y):
    return jnp.log1p((y - pred) ** 2)


def logistic(pred, y):
    return jnp.logaddexp(0.0, pred) - y * pred


def poisson(pred, y):
    return jnp.exp(pred) - y * pred


def gamma(pred, y):
    return y * jnp.exp(-pred) + pred


def tweedie(pred, y):
    return 2 * y * jnp.exp(-0.5 * pred) + 2 * jnp.exp(0.5 * pred)


@jb.objective(n_outputs=2)
def gaussian(pred, y):
    return pred[1] + 0.5 * ((y - pred[0]) * jnp.exp(-pred[1])) ** 2


def noise(seed=0, size=2 * N):
    return np.random.default_rng(seed).normal(size=size)


def by_group(statistic, y):
    return np.array([statistic(y[:N]), statistic(y[N:])])


def smooth_problem(n=2000, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(n, 4))
    return features, 2 * np.sin(features[:, 0]) + features[:, 1] * features[:, 2] + 0.5 * rng.normal(size=n)


def changes(model):
    return np.diff(model.history["train"]["loss"])


@pytest.mark.parametrize("step", ["auto", "gradient"])
@pytest.mark.parametrize(("loss", "level"), [(l1, 0.5), (pinball, 0.9)])
def test_kinked_losses_reach_each_groups_quantile(loss, level, step):
    y = np.where(SIDE, 5000 + 100 * noise(), 10 + noise())
    pred = jb.train(loss, X, y, n_estimators=150, step=step).predict(BOTH)
    assert np.all(pred >= by_group(lambda v: np.quantile(v, level - 0.02), y))
    assert np.all(pred <= by_group(lambda v: np.quantile(v, level + 0.02), y))


def test_hinge_reaches_each_groups_majority():
    y = np.where((noise() > -0.8) == SIDE, 1.0, -1.0)
    model = jb.train(lambda pred, y: jnp.maximum(0.0, 1 - y * pred), X, y, n_estimators=100)
    np.testing.assert_allclose(model.predict(BOTH), [-1, 1], atol=0.01)


@pytest.mark.parametrize(
    ("loss", "binary"),
    [(cauchy, False), (lambda p, y: 2 * jnp.log1p((y - p) ** 2 / 0.03), False), (optax.sigmoid_focal_loss, True)],
)
def test_non_convex_losses_fall_in_every_round(loss, binary):
    features, y = smooth_problem()
    assert np.all(changes(jb.train(loss, features, 1.0 * (y > 0) if binary else 3 * y, n_estimators=80)) < 0)


@pytest.mark.parametrize(
    ("loss", "measure"), [(cauchy, cauchy), (optax.log_cosh, l1), (lambda p, y: jnp.sqrt(1 + (y - p) ** 2), l1)]
)
def test_unit_scale_losses_on_house_prices_match_l1(table, loss, measure):
    frame = table("california_housing").sample(8000, random_state=0)
    y = frame.pop("median_house_value").to_numpy(float)

    def held_out(loss):
        model = jb.train(loss, frame[:6000], y[:6000], n_estimators=100)
        assert np.all(changes(model) <= 0)
        return float(measure(model.predict(frame[6000:]), y[6000:]).mean())

    assert held_out(loss) <= (held_out(l1) + 0.1 if measure is cauchy else held_out(l1) * 1.02)


@pytest.mark.parametrize("loss", [poisson, gamma, tweedie])
def test_means_of_very_different_size_are_both_reached(loss):
    rng, means = np.random.default_rng(1), np.where(SIDE, 50_000, 0.01)
    y = rng.gamma(2, means / 2) if loss is gamma else rng.poisson(means)
    pred = np.exp(jb.train(loss, X, y, n_estimators=200).predict(BOTH))
    np.testing.assert_allclose(pred, by_group(np.mean, y), rtol=0.01)


@pytest.mark.parametrize("base", [squared, l1, pinball, cauchy, optax.huber_loss])
def test_results_do_not_depend_on_scale_or_units(base):
    features, y = smooth_problem(600)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))

    def loss(pred, y, factor, unit):
        return factor * base(pred / unit, y / unit)

    def fit(factor=1.0, unit=1.0, times=1.0):
        data = jb.Dataset(features, y * unit, weight=weight * times)
        model = jb.train(loss, data, n_estimators=30, loss_kwargs={"factor": factor, "unit": unit})
        return model.predict(features) / unit

    for change in ({"factor": 1e-8}, {"factor": 1e8}, {"times": 1e6}, {"unit": 1e-7}, {"unit": 3e8}):
        np.testing.assert_allclose(fit(**change), fit(), atol=1e-4, err_msg=str(change))


def test_targets_that_float32_cannot_tell_apart():
    pred = jb.train(squared, X, 1e9 + SIDE, n_estimators=100).predict(BOTH)
    np.testing.assert_allclose(pred - 1e9, [0, 1], atol=1e-3)


def test_small_signal_beside_huge_residuals():
    features = np.column_stack([np.tile(SIDE, 10), np.arange(20 * N) < 6]).astype(float)
    y = features[:, 0] + 0.1 * noise(size=20 * N) + 1e6 * features[:, 1] * noise(1, 20 * N)
    pred = jb.train(squared, features, y, n_estimators=200).predict(np.array([[0.0, 0], [1, 0]]))
    np.testing.assert_allclose(pred, [0, 1], atol=0.02)


def test_quantile_starting_on_a_tie():
    side = np.arange(2000) >= 1800
    y = side * (10 + noise(size=2000))
    model = jb.train(pinball, side[:, None], y, n_estimators=100, loss_kwargs={"level": 0.7})
    assert abs(model.base_score) < 1e-4
    np.testing.assert_allclose(model.predict(BOTH), [0, np.quantile(y[side], 0.7)], atol=0.05)


def test_stable_log_loss_with_a_false_kink_at_the_start():
    def stable(p, y):
        return jnp.maximum(p, 0) - p * y + jnp.log1p(jnp.exp(-jnp.abs(p)))

    features, y = smooth_problem()
    y = 1.0 * (y > np.median(y))
    ours, smooth = (jb.train(loss, features, y, n_estimators=30) for loss in (stable, logistic))
    np.testing.assert_allclose(ours.history["train"]["loss"], smooth.history["train"]["loss"], rtol=2e-3)


@pytest.mark.parametrize("n_outputs", [None, 5])
def test_nan_in_the_unused_branch_of_where(n_outputs):
    def deviance(pred, y):
        mu = jnp.exp(pred)
        return jnp.sum(jnp.where(y > 0, y * jnp.log(y / mu), 0) - y + mu)

    y = np.random.default_rng(0).poisson(np.where(SIDE, 3, 0.3))
    pred = jb.train(jb.objective(deviance, n_outputs=n_outputs), X, y, n_estimators=100).predict(BOTH)
    np.testing.assert_allclose(np.exp(pred).reshape(2, -1)[:, -1], by_group(np.mean, y), rtol=0.01)


def test_root_and_norm_at_a_residual_of_zero():
    y = np.round(noise()) + 5 * SIDE
    pred = jb.train(lambda p, y: jnp.sqrt((y - p) ** 2), X, y, n_estimators=100).predict(BOTH)
    np.testing.assert_allclose(pred, [0, 5], atol=0.01)
    points = np.where(np.arange(2 * N)[:, None] < 400, 0.0, [3.0, -4.0])
    norm = jb.objective(lambda p, y: jnp.linalg.norm(y - p), n_outputs=2)
    np.testing.assert_allclose(jb.train(norm, X, points, n_estimators=100).predict(BOTH), points[[0, -1]], atol=0.01)


@pytest.mark.parametrize("rounds", [{"n_estimators": 300, "learning_rate": 1.0}, {}])
def test_naive_log_loss_on_separable_classes(rounds):
    def naive(p, y):
        return -y * jnp.log(jax.nn.sigmoid(p)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(p))

    model = jb.train(naive, X, SIDE, **rounds)
    pred = model.predict(BOTH)
    assert np.isfinite(pred).all() and np.isfinite(model.history["train"]["loss"]).all()
    assert pred[0] < -5 and pred[1] > 5


@pytest.mark.parametrize("hessian", ["auto", "full", "diagonal"])
def test_gaussian_with_large_targets(hessian):
    y = 1e6 + np.where(SIDE, 5e4 + 3e4 * noise(), 1e4 * noise())
    pred = jb.train(gaussian, X, y, n_estimators=150, hessian=hessian).predict(BOTH)
    np.testing.assert_allclose(pred[:, 0], by_group(np.mean, y), atol=100)
    np.testing.assert_allclose(np.exp(pred[:, 1]), by_group(np.std, y), rtol=0.01)


def test_early_stopping_keeps_the_scale_on_pure_noise():
    features = noise(1, (4 * N, 5))
    pred = jb.train(gaussian, features[: 2 * N], 1e6 + 1e4 * noise()).predict(features[2 * N :])
    assert np.all(np.abs(pred[:, 1] - np.log(1e4)) < 0.3)


def test_a_loss_defined_only_for_positive_predictions():
    y = np.random.default_rng(0).gamma(2, np.where(SIDE, 100, 0.001))
    model = jb.train(lambda p, y: p - y * jnp.log(p), X, y, n_estimators=300)
    assert all((stage > 0).all() for stage in model.staged_predict(BOTH))
    np.testing.assert_allclose(model.predict(BOTH), by_group(np.mean, y), rtol=0.01)


def test_a_domain_that_a_single_row_sets():
    y = noise(size=5000)
    y[1234] = 50
    model = jb.train(lambda p, y: p - jnp.log(p - y), np.zeros((5000, 1)), y, n_estimators=1)
    assert 50 < model.base_score < 50.01


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, bool])
def test_integer_and_boolean_targets(dtype):
    y = SIDE.astype(dtype)
    np.testing.assert_allclose(
        jb.train(lambda p, y: (y - 1 - p) ** 2, X, y, n_estimators=99).predict(BOTH), [-1, 0], atol=1e-3
    )
    softmax = jb.objective(lambda p, y: jax.nn.logsumexp(p) - p[y], n_outputs=2)
    assert jb.train(softmax, X, y, n_estimators=5).predict(BOTH).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("kind", [float, np.atleast_1d, jnp.atleast_1d])
def test_a_captured_value_that_changes_between_fits(kind):
    captured = {}

    def loss(pred, y):
        return jnp.sum((pred - y - captured["shift"]) ** 2)

    for shift in (1.0, 7.0):
        captured["shift"] = kind(shift)
        assert jb.train(loss, X, 0.0 * SIDE, n_estimators=1).base_score == pytest.approx(shift)


def test_custom_derivative_rules_and_while_loops():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

    def looped(pred, y):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * (pred - y)), (0, jnp.ones(())))[1]

    for loss in (lambda p, y: square(p - y), looped):
        np.testing.assert_allclose(jb.train(loss, X, 3.0 * SIDE, n_estimators=99).predict(BOTH), [0, 3], atol=1e-3)


@pytest.mark.parametrize("loss", [squared, l1, cauchy])
@pytest.mark.parametrize("rounds", [20, None])
def test_weight_zero_equals_a_dropped_row(loss, rounds):
    features, y = smooth_problem(400)
    weight = np.random.default_rng(0).integers(0, 3, len(y)).astype(float)
    kept = weight > 0
    whole = jb.train(loss, jb.Dataset(features, np.where(kept, y, 1e300), weight=weight), n_estimators=rounds)
    dropped = jb.train(loss, jb.Dataset(features[kept], y[kept], weight=weight[kept]), n_estimators=rounds)
    np.testing.assert_array_equal(whole.predict(features), dropped.predict(features))
    assert whole.history == dropped.history


def test_weights_reach_the_start_the_step_and_the_history():
    y = noise() + 3 * SIDE
    weight = np.exp(noise())
    model = jb.train(l1, jb.Dataset(X, y, weight=weight), n_estimators=150)

    def median(rows):
        return np.quantile(y[rows], 0.5, weights=weight[rows], method="inverted_cdf")

    assert model.base_score == pytest.approx(median(slice(None)), abs=1e-4)
    np.testing.assert_allclose(model.predict(BOTH), [median(SIDE == 0), median(SIDE == 1)], atol=0.02)
    assert model.history["train"]["loss"][-1] == pytest.approx(np.average(abs(y - model.predict(X)), weights=weight))


def test_offset_is_used_in_the_start_in_training_and_in_validation():
    exposure = np.exp(noise())
    y = np.random.default_rng(1).poisson(exposure * (1 + 2 * SIDE))
    data = jb.Dataset(X, y, offset=np.log(exposure))
    model = jb.train(poisson, data, valid=data, n_estimators=100)
    assert model.base_score == pytest.approx(np.log(y.sum() / exposure.sum()), abs=1e-7)
    np.testing.assert_allclose(np.exp(model.predict(BOTH)), by_group(np.sum, y) / by_group(np.sum, exposure), rtol=1e-3)
    np.testing.assert_allclose(model.history["valid"]["loss"], model.history["train"]["loss"], rtol=1e-12)


def test_time_is_not_quadratic_in_outputs_because_the_diagonal_is_estimated():
    k = 100
    y = np.arange(2 * N) % 50 + 50 * SIDE
    softmax = jb.objective(lambda p, y: jax.nn.logsumexp(p) - p[y], n_outputs=k, link=jax.nn.softmax)
    model = jb.train(softmax, X, y, n_estimators=60)
    assert model.state["kind"] == "probe"
    assert model.history["train"]["loss"][-1] < np.log(50) + 0.03


@pytest.mark.parametrize(
    "shape",
    [
        lambda r: 1 - jnp.maximum(1 - (r / 4.685) ** 2, 0) ** 3,
        lambda r: r**2 / (1 + r**2),
        lambda r: jnp.sqrt(jnp.abs(r)),
    ],
)
def test_groups_stranded_in_a_flat_tail_still_arrive(shape):
    group, centres = np.repeat(np.arange(4), 150), np.array([0, 5, 30, 1000])
    model = jb.train(lambda pred, y: shape(pred - y), group[:, None], centres[group] + noise(), n_estimators=150)
    np.testing.assert_allclose(model.predict(np.arange(4)[:, None]), centres, atol=0.5)
    assert np.all(changes(model) <= 0)


def test_strongly_correlated_parameters_of_a_likelihood():
    @jb.objective(n_outputs=2, link=jnp.exp)
    def shape_and_rate(pred, y):
        return -jax.scipy.stats.gamma.logpdf(y, jnp.exp(pred[0]), scale=jnp.exp(-pred[1]))

    y = np.random.default_rng(0).gamma(np.where(SIDE, 100, 0.5), 1e-6)
    fitted = [stats.gamma.fit(part, floc=0) for part in (y[:N], y[N:])]
    pred = jb.train(shape_and_rate, X, y, n_estimators=200).predict(BOTH)
    np.testing.assert_allclose(pred, [(shape, 1 / scale) for shape, _, scale in fitted], rtol=0.02)


FAMILIES = {
    "power": lambda r, a: jnp.abs(r) ** (1 + 3 * a),
    "asymmetric": lambda r, a: jnp.where(r > 0, 0.02 + a, 1.02 - a) * r**2,
    "kinked": lambda r, a: jnp.maximum((0.05 + 0.9 * a) * r, (0.9 * a - 0.95) * r),
    "insensitive": lambda r, a: jnp.maximum(jnp.abs(r) - 2 * a, 0.0),
    "linex": lambda r, a: jnp.exp((0.1 + a) * r) - (0.1 + a) * r,
    "cauchy": lambda r, a: jnp.log1p((r / (0.3 + 2 * a)) ** 2),
    "geman_mcclure": lambda r, a: r**2 / (1 + 8 * a + r**2),
    "welsch": lambda r, a: -jnp.exp(-(r**2) / (4 + 8 * a)),
    "normal": lambda r, a: 0.5 * r**2,
    "laplace": lambda r, a: jnp.abs(r),
    "student": lambda r, a: (1.5 + 4 * a) * jnp.log1p(r**2 / (2 + 8 * a)),
}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=4, phases=[Phase.generate])
@given(st.floats(0, 1), st.floats(-9, 9), st.floats(-9, 9), st.integers(0, 1000))
def test_drawn_losses_reach_the_per_group_optimum(family, shape, log_unit, log_factor, seed):
    has_scale, rng, unit = family in ("normal", "laplace", "student"), np.random.default_rng(seed), 10.0**log_unit

    @jb.objective(n_outputs=1 + has_scale)
    def loss(pred, y, shape, unit, factor):
        log_scale = pred[1] if has_scale else jnp.log(unit)
        return factor * (FAMILIES[family]((y - pred[0]) * jnp.exp(-log_scale), shape) + has_scale * log_scale)

    group = np.repeat(np.arange(4), 100)
    y = (rng.normal(0, 3, 4) + [0, 0, 0, 2])[group] + rng.uniform(0.5, 1.5, 4)[group] * rng.normal(size=400)
    kwargs = {"shape": shape, "unit": unit, "factor": 10.0**log_factor}
    model = jb.train(loss, group[:, None], y * unit, n_estimators=150, loss_kwargs=kwargs)

    with jax.enable_x64(True):
        total = jax.jit(lambda pred, y: jax.vmap(lambda y: loss(pred, y, shape, 1.0, 1.0))(y).sum())

        def best(y):
            start = [np.median(y), np.log(y.std())][: 1 + has_scale]
            return minimize(lambda pred: float(total(pred, y)), start, method="Nelder-Mead").fun

        pred = model.predict(np.arange(4)[:, None])
        pred = np.column_stack([pred[:, 0] / unit, pred[:, 1:] - np.log(unit)])
        ours = sum(float(total(pred[g], y[group == g])) for g in range(4))
        constant, optimum = best(y), sum(best(y[group == g]) for g in range(4))
    assert constant - ours >= 0.99 * (constant - optimum)
    assert np.all(changes(model) <= 0)


def test_huge_residuals_leave_no_shift_behind_with_no_settings():
    features = np.column_stack([np.tile(SIDE, 10), np.arange(20 * N) < 6]).astype(float)
    y = features[:, 0] + 0.1 * noise(size=20 * N) + 1e6 * features[:, 1]
    np.testing.assert_allclose(jb.train(squared, features, y).predict(np.array([[0.0, 0], [1, 0]])), [0, 1], atol=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_the_start_of_rare_counts_beside_large_ones(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(6000, 8))
    y = rng.poisson(np.exp(X + 2 * np.arange(8) - 6))
    loss = jb.objective(lambda pred, y: (jnp.exp(pred) - y * pred).sum(), n_outputs=8)
    np.testing.assert_allclose(jb.train(loss, X, y, n_estimators=1).base_score, np.log(y.mean(0)), atol=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_a_loss_that_only_a_few_rows_feel_is_not_flat(seed):
    rng = np.random.default_rng(seed)
    y = np.where(rng.random((6000, 1)) < 0.002, 3.0 + rng.normal(size=(6000, 8)), -99)
    loss = jb.objective(lambda pred, y: jnp.where(y > -90, (pred - y) ** 2, 0).sum(), n_outputs=8)
    model = jb.train(loss, rng.normal(size=(6000, 2)), y, n_estimators=1)
    np.testing.assert_allclose(model.base_score, y[y[:, 0] > -90].mean(0), atol=0.05)
