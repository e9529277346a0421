"""`derivatives` against finite differences, and what `check_loss` says."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxboost as jb

PRED, Y, EXPOSURE = np.random.default_rng(0).uniform(0.2, 2, (3, 12))
WIDE = np.column_stack([PRED, EXPOSURE - 1])
NOISE = np.random.default_rng(1).normal(size=200)


def finite_differences(total, pred, size=1e-4):
    """The gradient of ``total``, and the blocks of its Hessian that belong to one row."""
    units = size * np.eye(pred.size).reshape(len(pred), -1, *pred.shape)

    def slope(at, unit):
        return (total(at + unit) - total(at - unit)) / (2 * size)

    grad = [[slope(pred, a) for a in row] for row in units]
    hess = [[[(slope(pred + b, a) - slope(pred - b, a)) / (2 * size) for b in row] for a in row] for row in units]
    return np.reshape(grad, pred.shape), np.reshape(hess, pred.shape + pred.shape[1:])


def assert_matches(derived, total, pred):
    for ours, expected in zip(derived, finite_differences(total, pred), strict=True):
        assert ours.shape == expected.shape and ours.dtype == np.float64
        np.testing.assert_allclose(ours, expected, atol=1e-5, rtol=1e-5)


def test_a_row_loss_with_an_extra_a_constant_params_and_weights():
    @jb.objective(params={"shift": 0.0})
    def loss(pred, y, exposure, power, params):
        return exposure * jnp.log1p((y - pred - params["shift"]) ** 2) ** power

    derived = jb.derivatives(loss, PRED, Y, exposure=EXPOSURE, power=1.0, params={"shift": 0.3}, weight=Y)
    assert derived[1].min() < 0  # h as it is, not as training uses it
    assert_matches(derived, lambda p: np.sum(Y * EXPOSURE * np.log1p((Y - p - 0.3) ** 2)), PRED)


def test_several_outputs_give_blocks():
    def gaussian(pred, y):
        return pred[..., 1] + 0.5 * (y - pred[..., 0]) ** 2 * np.e ** (-2 * pred[..., 1])

    assert_matches(jb.derivatives(gaussian, WIDE, Y), lambda p: gaussian(p, Y).sum(), WIDE)


def test_coupled_rows_give_the_diagonal():
    whole = jb.objective(lambda p, y: jax.nn.logsumexp(p * y), scope="all")
    assert_matches(jb.derivatives(whole, PRED, Y), lambda p: np.log(np.exp(p * Y).sum()), PRED)
    grouped, group = jb.objective(lambda p, y, where: jax.nn.logsumexp(p * y, where=where), scope="group"), Y > 1
    derived = jb.derivatives(grouped, PRED, Y, group=group)
    assert_matches(derived, lambda p: np.log(np.bincount(group, np.exp(p * Y))).sum(), PRED)


def test_optax_losses_work_as_they_are():
    grad, hess = jb.derivatives(optax.huber_loss, PRED, Y, delta=0.5)
    np.testing.assert_allclose(grad, np.clip(PRED - Y, -0.5, 0.5))
    np.testing.assert_array_equal(hess, abs(PRED - Y) < 0.5)


def test_pred_must_match_y():
    with pytest.raises(ValueError, match=r"pred must have shape \(12,\)"):
        jb.derivatives(optax.huber_loss, PRED[:5], Y)


def test_a_column_of_pred_is_one_output():
    grad, hess = jb.derivatives(lambda p, y: (p - y) ** 2, PRED[:, None], Y[:, None])
    np.testing.assert_allclose(grad[:, 0], 2 * (PRED - Y))
    assert hess.shape == (12, 1, 1)


@pytest.mark.parametrize(
    ("loss", "ok", "words"),
    [
        (lambda p, y: (p - y) ** 2, True, "smooth and convex"),
        (lambda p, y: jnp.abs(y - p), True, "kinked"),
        (lambda p, y: jnp.log1p((y - p) ** 2), True, "non-convex"),
        (lambda p, y: -((p - y) ** 2), False, "unbounded below"),
        (lambda p, y: jnp.sum(y**2), False, "flat"),
        (lambda p, y: (jnp.log(y) - p) ** 2, False, "on row 3 (y = -1.3"),
        (lambda p, y: np.abs(p - y), False, "jax.numpy"),
        (lambda p, y, exposure: p * exposure, False, "needs the argument 'exposure'"),
    ],
)
def test_check_loss_says_what_is_wrong_or_notable(loss, ok, words):
    report = jb.check_loss(loss, NOISE)
    assert report.ok is ok and words in str(report)
    assert ("cannot be trained" in str(report)) is not ok


def test_check_loss_finds_the_start_with_all_that_belongs_to_the_rows():
    def claims(pred, y, exposure, factor):
        return factor * (exposure * jnp.exp(pred) - y * pred)

    expected = np.log(PRED @ Y / (PRED @ EXPOSURE)) - 1
    columns = {"weight": PRED, "offset": np.ones(12)}
    data = jb.Dataset(WIDE, Y, extras={"exposure": EXPOSURE}, **columns)
    for report in (
        jb.check_loss(claims, data, loss_kwargs={"factor": 2.0}),
        jb.check_loss(claims, Y, exposure=EXPOSURE, factor=2.0, **columns),
        jb.check_loss(claims, Y, extras={"exposure": EXPOSURE}, factor=2.0, **columns),
    ):
        assert report.base_score == pytest.approx(expected, abs=1e-6)
