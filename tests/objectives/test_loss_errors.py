"""Losses that must be refused, with the cause and a remedy, and odd ones that must not be."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import special, stats

import jaxboost as jb

N = 200
X = np.repeat([[0.0], [1.0]], N // 2, axis=0)
REAL = 2 * X[:, 0] + np.random.default_rng(0).normal(size=N)
POSITIVE, BINARY, COUNTS = np.exp(REAL), 1.0 * (REAL > 1), np.floor(np.exp(REAL))


def refused(loss, y, match, **columns):
    with pytest.raises(ValueError, match=match):
        jb.train(loss, jb.Dataset(np.resize(X, (len(y), 1)), y, **columns), n_estimators=3)


def squared(pred, y):
    return (pred - y) ** 2


def gaussian(pred, y):
    return pred[1] + 0.5 * ((y - pred[0]) * jnp.exp(-pred[1])) ** 2


def masked(pred, y, mask):
    return jnp.sum(mask * (pred - y) ** 2)


FLIPPED = {
    "squared": (lambda p, y: -((p - y) ** 2), REAL),
    "l1": (lambda p, y: -jnp.abs(p - y), REAL),
    "cauchy": (lambda p, y: -jnp.log1p((p - y) ** 2), REAL),
    "poisson": (lambda p, y: y * p - jnp.exp(p), COUNTS),
    "logistic": (lambda p, y: y * p - jnp.logaddexp(0.0, p), BINARY),
    "naive_logistic": (lambda p, y: y * jnp.log(jax.nn.sigmoid(p)) + (1 - y) * jnp.log(1 - jax.nn.sigmoid(p)), BINARY),
    "signed_error": (lambda p, y: y - p, REAL),
    "gaussian": (jb.objective(lambda p, y: -gaussian(p, y), n_outputs=2), REAL),
    "softmax": (jb.objective(lambda p, y: jax.nn.log_softmax(p)[y], n_outputs=5), np.arange(N) % 5),
    "all_rows": (jb.objective(lambda p, y: -jnp.mean((p - y) ** 2), scope="all"), REAL),
    "all_rows_cauchy": (jb.objective(lambda p, y: -jnp.mean(jnp.log1p((p - y) ** 2)), scope="all"), REAL),
    "listwise": (jb.objective(lambda p, y: jnp.sum(y * jax.nn.log_softmax(p)), scope="all"), BINARY),
}


@pytest.mark.parametrize("name", FLIPPED)
def test_a_flipped_sign(name):
    refused(*FLIPPED[name], match="unbounded below.*sign")


def test_one_negative_tweedie_target_among_many_rows():
    y = np.resize(COUNTS, 100_000)
    y[54_321] = -0.5
    refused(lambda p, y: 2 * y * jnp.exp(-p / 2) + 2 * jnp.exp(p / 2), y, r"unbounded below: on row 54321 \(y = -0.5\)")


def test_an_unbounded_row_is_found_beside_rows_that_overflow():
    y = np.resize(COUNTS, 2000)
    y[1234] = -1
    refused(lambda p, y: jnp.exp(p) - y * p, y, r"unbounded below: on row 1234 \(y = -1")


@pytest.mark.parametrize("scope", ["row", "all"])
def test_a_loss_that_ignores_pred(scope):
    refused(jb.objective(lambda p, y: jnp.sum(y**2), scope=scope), REAL, "does not depend on pred")


@pytest.mark.parametrize("scope", ["row", "all"])
def test_a_loss_that_moves_in_steps(scope):
    refused(jb.objective(lambda p, y: jnp.mean((p > 0) != y), scope=scope), BINARY, "Every derivative.*smooth stand-in")


def test_a_relu_head_without_a_bias_trains():
    weights = np.array([[1.0, -0.5, 0.3], [0.2, 0.8, -1.0]])
    head = jb.objective(lambda p, y: (jax.nn.relu(p @ weights).sum() - y) ** 2, n_outputs=2)
    for base_score in (None, 0):
        model = jb.train(head, X, POSITIVE, n_estimators=60, base_score=base_score)
        fitted = np.maximum(model.predict(X[[0, -1]]) @ weights, 0).sum(1)
        np.testing.assert_allclose(fitted, POSITIVE.reshape(2, -1).mean(1), rtol=0.05)


def test_a_start_where_a_relu_is_flat():
    with pytest.raises(jb.LossError, match="Every derivative.*base_score"):
        jb.train(lambda p, y: (jax.nn.relu(p) + y) ** 2, X, -POSITIVE, n_estimators=3, base_score=-1)


def test_a_row_that_is_never_finite_is_named_by_its_place_in_the_input():
    def log_error(pred, y):
        return (jnp.log(y) - pred) ** 2

    y = np.where(np.arange(N) == 77, -2.0, POSITIVE)
    refused(log_error, y, r"log_error is not finite.*row 77 \(y = -2")
    refused(log_error, y, r"row 77 \(y = -2", weight=np.arange(N) >= 10)
    with pytest.raises(jb.LossError, match=r"validation rows.*row 77 \(y = -2"):
        jb.train(log_error, X, POSITIVE, valid=(X, y))
    with pytest.raises(jb.LossError, match=r"row 77 \(y = -2"):
        jb.cv(log_error, X, y)


def test_a_missing_extra_value_is_named():
    extras = {"scale": np.where(np.arange(N) == 5, np.nan, 1.0)}
    refused(lambda p, y, scale: scale * (p - y) ** 2, REAL, r"row 5 \(.*scale = nan", extras=extras)


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (lambda p, y: np.log(p) + y, "jnp.log for np.log"),
        (lambda p, y: p - y if p > y else y - p, "jnp.where"),
        (lambda p, y: max(p - y, 0), "jnp.maximum"),
        (lambda p, y: math.exp(p) - y * p, "jnp.log for math.log"),
        (lambda p, y: p[0] + p[1] * y, "n_outputs=K"),
        (lambda p, y: jnp.stack([p - y, p + y]), r"vector of shape \(2,\).*jnp.sum"),
        (lambda p, y: (p - y, 1.0), "returns tuple"),
        (lambda p, y: None, "returns NoneType"),
        (lambda p, y, exposure: p * exposure, "needs the argument 'exposure'.*extras="),
        (lambda p, y, weight: p * weight, "applies the weights itself"),
        (lambda p, y, params: p * params, r"jb.objective\(params="),
        (jb.objective(lambda p, y: (p - y) ** 2, scope="all"), r"vector of shape \(200,\)"),
        (jb.objective(lambda p, y: p[y > 0].sum(), scope="all"), "boolean mask"),
        (jb.objective(masked, scope="group"), "no groups"),
        (jb.objective(squared, params=1.0), "no argument `params`"),
    ],
)
def test_a_loss_that_cannot_be_called(loss, match):
    refused(loss, REAL, match)


def test_arguments_of_coupled_losses():
    group = np.arange(N) // 4
    refused(jb.objective(squared, scope="group"), REAL, "Add an argument `mask`", group=group)
    refused(jb.objective(masked, scope="group"), REAL, "no argument `weight`", group=group, weight=POSITIVE)
    refused(jb.objective(squared, scope="all"), REAL, "no argument `weight`", weight=POSITIVE)


def test_an_extra_that_nothing_reads():
    refused(squared, REAL, "extras has the key 'exposure'", extras={"exposure": POSITIVE})
    refused(lambda p, y, key: p, REAL, "fills itself", extras={"key": POSITIVE})


def test_arguments_in_scikit_learns_order_get_a_warning():
    with pytest.warns(UserWarning, match="prediction first"):
        jb.check_loss(lambda y_true, y_pred: (y_true - y_pred) ** 2, REAL)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"scope": "rows"}, "scope must be one of"),
        ({"n_outputs": 0}, "n_outputs must be"),
        ({"outputs": "mean"}, "not one string"),
        ({"outputs": ("a", "a")}, "different names"),
        ({"link": "exp"}, "link must be a function"),
        ({"optimizer": optax.sgd(0.1)}, "no params"),
        ({"params": 0.0, "optimizer": optax.adam}, r"optax.adam\(0.01\)"),
        ({"params": {"activation": jax.nn.relu}}, "params must hold numbers"),
        ({"params": {}}, "params must hold numbers"),
    ],
)
def test_a_bad_description(options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jb.objective(squared, **options)


@pytest.mark.parametrize(("loss", "match"), [("mse", "must be a function"), (jb.losses.softmax, "call it")])
def test_something_other_than_a_loss(loss, match):
    with pytest.raises(TypeError, match=match):
        jb.train(loss, X, REAL)


def test_a_single_column_is_a_plain_target_and_two_are_not():
    column, flat = (jb.train(squared, X, y, n_estimators=3).predict(X) for y in (REAL[:, None], REAL))
    np.testing.assert_array_equal(column, flat)
    refused(squared, np.column_stack([REAL, REAL]), "vector of shape.*n_outputs=K")


@pytest.mark.parametrize(
    "loss", [lambda p, y: -jax.nn.log_softmax(p)[y], optax.softmax_cross_entropy_with_integer_labels]
)
def test_class_ids_out_of_range(loss):
    loss, y = jb.objective(loss, n_outputs=3), np.arange(N) % 3
    refused(loss, y + 1, r"row 2 \(y = 3\) is out of range.*0 to 2")
    refused(loss, y - 1, r"row 0 \(y = -1\) is out of range")
    with pytest.raises(jb.LossError, match="out of range"):
        jb.train(loss, X, y, valid=(X, y + 1))


def test_class_ids_out_of_range_in_a_float_target():
    loss = jb.objective(lambda p, y: -jax.nn.log_softmax(p)[y.astype(int)], n_outputs=3)
    refused(loss, 1.0 + np.arange(N) % 3, "out of range")


def negative_binomial(p, y):
    size = jnp.exp(p[1])
    ways = special.gammaln(y + size) - special.gammaln(size)
    return -(ways + size * p[1] + y * p[0] - (size + y) * jnp.logaddexp(p[0], p[1]))


def soft_f1(pred, y):
    chosen = jax.nn.sigmoid(pred)
    return 1 - 2 * jnp.sum(chosen * y) / jnp.sum(chosen + y)


def two(fn):
    return jb.objective(fn, n_outputs=2)


LEGITIMATE = {
    "infimum_at_infinity": (lambda p, y: jnp.exp(-(2 * y - 1) * p), BINARY),
    "bounded_and_negative": (lambda p, y: -jax.nn.sigmoid((2 * y - 1) * p), BINARY),
    "expanded_square": (lambda p, y: p * p - 2 * p * y, 1e8 * REAL),
    "far_minimum": (lambda p, y: (1e-12 * p - y) ** 2, REAL),
    "binomial": (lambda p, y: -y * jnp.log(p) - (1 - y) * jnp.log1p(-p), BINARY),
    "rate": (lambda p, y: p * y - jnp.log(p), POSITIVE),
    "periodic": (lambda p, y: -jnp.cos(y - p), REAL),
    "normal_with_raw_scale": (two(lambda p, y: -stats.norm.logpdf(y, p[0], p[1])), np.round(REAL).astype(int)),
    "cosine": (two(optax.cosine_distance), np.column_stack([np.cos(REAL / 2), np.sin(REAL / 2)])),
    "hurdle": (two(lambda p, y: jnp.sum(jnp.logaddexp(0, p) - p * (y > jnp.arange(2) - 0.5))), COUNTS.astype(int) - 1),
    "soft_f1": (jb.objective(soft_f1, scope="all"), BINARY),
    "expected_cost": (jb.objective(lambda p, y: 1 - jax.nn.softmax(p)[y], n_outputs=3), np.digitize(REAL, [1, 4])),
    "ignored_label": (two(lambda p, y: jnp.where(y < 0, 0, -jax.nn.log_softmax(p)[y])), np.digitize(REAL, [-1, 1]) - 1),
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_no_false_alarm(name):
    loss, y = LEGITIMATE[name]
    losses = jb.train(loss, X, y, n_estimators=10).history["train"]["loss"]
    assert np.isfinite(losses).all() and losses[-1] < losses[0] - 1e-2 * abs(losses[0])


def test_the_start_is_not_lured_to_where_a_likelihood_is_all_rounding():
    for y in (COUNTS.astype(int), np.random.default_rng(0).binomial(10, 0.3 + 0.1 * X[:, 0])):
        model = jb.train(two(negative_binomial), X, y, n_estimators=40)
        assert model.base_score[1] < 30
        np.testing.assert_allclose(np.exp(model.predict(X[[0, -1]])[:, 0]), y.reshape(2, -1).mean(1), rtol=0.05)


def test_a_column_of_predictions_is_not_broadcast_against_y():
    loss = jb.objective(lambda pred, y: jnp.mean((pred - y) ** 2), n_outputs=1, scope="all")
    with pytest.raises(jb.LossError, match="20 x 20"):
        jb.train(loss, np.zeros((20, 1)), np.arange(20.0), n_estimators=1)
