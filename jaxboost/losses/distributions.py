"""Losses that fit a whole distribution to each row. All but the CRPS are exact negative log-likelihoods.

``predict`` returns each row's parameters, and the class of the same name in `jaxboost.losses.predictive` turns them
into means, quantiles and samples.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.losses.common import HALF_LOG_TWO_PI, check_count, columns, defined_for, log_gamma
from jaxboost.objectives.links import exp, sigmoid, softmax, stored_link
from jaxboost.objectives.spec import Objective, objective


@stored_link
def loc_scale(raw: Any) -> Any:
    return raw.__array_namespace__().stack([raw[..., 0], exp(raw[..., 1])], axis=-1)


def _normal_loss(error: jax.Array, log_scale: jax.Array) -> jax.Array:
    return (error * jnp.exp(-log_scale)) ** 2 / 2 + log_scale + HALF_LOG_TWO_PI


@objective(outputs=("loc", "scale"), link=loc_scale)
def normal(pred: jax.Array, y: jax.Array) -> jax.Array:
    """The normal likelihood. The raw scores are the mean and the log of the standard deviation."""
    return _normal_loss(y - pred[0], pred[1])


@objective(outputs=("loc", "scale"), link=loc_scale)
def normal_crps(pred: jax.Array, y: jax.Array) -> jax.Array:
    """The continuous ranked probability score of `normal`, in the units of ``y``. Outliers move it less."""
    error, scale = y - pred[0], jnp.exp(pred[1])
    z = error * jnp.exp(-pred[1]) / math.sqrt(2)
    return error * jax.lax.erf(z) + scale * (math.sqrt(2) * jnp.exp(-z * z) - 1) / math.sqrt(math.pi)


@objective(outputs=("loc", "scale"), link=loc_scale)
def log_normal(pred: jax.Array, y: jax.Array) -> jax.Array:
    """The log-normal likelihood for ``y > 0``. The raw scores are those of `normal` for ``log(y)``."""
    return defined_for(y > 0, normal(pred, jnp.log(y)) + jnp.log(y))


@stored_link
def loc_scale_df(raw: Any, params: dict[str, Any]) -> Any:
    xp = raw.__array_namespace__()
    df = xp.full_like(raw[..., :1], 1 + xp.exp(params["log_excess_df"]))
    return xp.concat([loc_scale(raw), df], axis=-1)


@objective(outputs=("loc", "scale"), link=loc_scale_df, params={"log_excess_df": math.log(4)})
def student_t(pred: jax.Array, y: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
    """Student's t likelihood. The raw scores are the centre and the log of the scale.

    It learns the degrees of freedom, above 1 and the same for all rows. ``predict`` returns all three.
    """
    df, z = 1 + jnp.exp(params["log_excess_df"]), (y - pred[0]) * jnp.exp(-pred[1])
    normalizer = log_gamma(df / 2) - log_gamma((df + 1) / 2) + jnp.log(df * math.pi) / 2
    return (df + 1) / 2 * jnp.log1p(z * z / df) + pred[1] + normalizer


@stored_link
def mean_precision(raw: Any) -> Any:
    return raw.__array_namespace__().stack([sigmoid(raw[..., 0]), exp(raw[..., 1])], axis=-1)


@objective(outputs=("mean", "precision"), link=mean_precision)
def beta(pred: jax.Array, y: jax.Array) -> jax.Array:
    """The beta likelihood for ``0 < y < 1``. The raw scores are the logit of the mean and the log of ``a + b``."""
    precision = jnp.exp(pred[1])
    a, b = precision * jax.nn.sigmoid(pred[0]), precision * jax.nn.sigmoid(-pred[0])
    loss = log_gamma(a) + log_gamma(b) - log_gamma(precision) - (a - 1) * jnp.log(y) - (b - 1) * jnp.log1p(-y)
    return defined_for((y > 0) & (y < 1), loss)


def _regressions(raw: Any) -> tuple[Any, Any, Any]:
    """The d means, the d log scales, and the unit lower triangle that makes the d errors independent."""
    d = math.isqrt(2 * raw.shape[-1]) - 1  # there are d * (d + 3) / 2 outputs
    position = np.zeros((d, d), int)
    position[np.tril_indices(d, -1)] = np.arange(2 * d, raw.shape[-1])
    return raw[..., :d], raw[..., d : 2 * d], np.eye(d) - raw[..., position] * np.tri(d, k=-1)


@stored_link
def mean_covariance(raw: Any) -> Any:
    xp = raw.__array_namespace__()
    mean, log_scale, whiten = _regressions(raw)
    root = xp.linalg.inv(whiten) * exp(log_scale)[..., None, :]
    return xp.concat([mean[..., None, :], root @ root.mT], axis=-2)


def multivariate_normal(n_targets: int) -> Objective:
    """The joint normal likelihood of d targets, with a full covariance for each row.

    The raw scores are the means, then the log scale of each target given the earlier ones, then the slopes of its
    regression on them. ``predict`` returns ``(n, 1 + d, d)``: the mean, and below it the covariance.
    """
    check_count("n_targets", n_targets, 2)

    def multivariate_normal(pred: jax.Array, y: jax.Array) -> jax.Array:
        mean, log_scale, whiten = _regressions(pred)
        return _normal_loss((whiten * (columns(y, n_targets) - mean)).sum(axis=-1), log_scale).sum()

    names = [f"{part}{i}" for part in ("loc", "scale") for i in range(n_targets)]
    slopes = [f"slope{i}_{j}" for i in range(n_targets) for j in range(i)]
    return objective(multivariate_normal, outputs=names + slopes, link=mean_covariance)


@stored_link
def weights_locs_scales(raw: Any) -> Any:
    xp = raw.__array_namespace__()
    logit, loc, log_scale = xp.split(raw, 3, axis=-1)
    return xp.stack([softmax(logit), loc, exp(log_scale)], axis=-2)


def normal_mixture(n_components: int) -> Objective:
    """The likelihood of a mixture of normals. The raw scores are their logits, their means and their log scales.

    ``predict`` returns ``(n, 3, n_components)``: the weights, the means and the standard deviations.
    """
    check_count("n_components", n_components, 2)

    def normal_mixture(pred: jax.Array, y: jax.Array) -> jax.Array:
        logit, loc, log_scale = pred.reshape(3, n_components)
        return -jax.nn.logsumexp(jax.nn.log_softmax(logit) - _normal_loss(y - loc, log_scale))

    names = [f"{part}{i}" for part in ("weight", "loc", "scale") for i in range(n_components)]
    return objective(normal_mixture, outputs=names, link=weights_locs_scales)
