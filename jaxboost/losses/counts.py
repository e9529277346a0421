"""Losses for counts and amounts. The raw score is the log of the mean, so ``offset=log(exposure)`` adds exposure."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxboost.losses.common import HALF_LOG_TWO_PI, defined_for, log_gamma
from jaxboost.objectives.links import exp, sigmoid, stored_link
from jaxboost.objectives.spec import objective

# The Tweedie series is summed term by term while it peaks before SERIES_PEAK, and has died out by SERIES_TERMS.
SERIES_PEAK, SERIES_TERMS = 12, 32


@objective(link=exp)
def poisson(pred: jax.Array, y: jax.Array) -> jax.Array:
    """Poisson loss for ``y >= 0``: ``exp(pred) - y * pred``, the negative log-likelihood without ``log(y!)``."""
    return defined_for(y >= 0, jnp.exp(pred) - y * pred)


@objective(link=exp)
def gamma(pred: jax.Array, y: jax.Array) -> jax.Array:
    """Gamma loss for ``y > 0``: ``y / exp(pred) + pred``, the negative log-likelihood at shape 1."""
    return defined_for(y > 0, y * jnp.exp(-pred) + pred)


@objective(link=exp)
def tweedie(pred: jax.Array, y: jax.Array, power: float = 1.5) -> jax.Array:
    """Tweedie loss for ``y >= 0`` and ``1 < power < 2``: half the deviance, without its terms in ``y`` alone."""
    loss = jnp.exp((2 - power) * pred) / (2 - power) + y * jnp.exp((1 - power) * pred) / (power - 1)
    return defined_for((y >= 0) & (power > 1) & (power < 2), loss)


def tweedie_power(params: dict[str, Any]) -> Any:
    """The power, between 1 and 2, that the ``loss_params`` of `tweedie_likelihood` stand for."""
    return 1 + sigmoid(params["logit_power"])


@objective(link=exp, params={"logit_power": 0.0, "log_dispersion": 0.0})
def tweedie_likelihood(pred: jax.Array, y: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
    """The full Tweedie negative log-likelihood for ``y >= 0``, which learns the power and the dispersion.

    The variance is ``dispersion * mean ** power``. Read the power with ``tweedie_power(model.loss_params)``.
    """
    power, log_dispersion = tweedie_power(params), params["log_dispersion"]
    log_y = jnp.log(jnp.where(y > 0, y, 1.0))
    normalizer = jnp.where(y > 0, _log_tweedie_series(log_y, power, log_dispersion) - log_y, 0.0)
    return tweedie(pred, y, power) * jnp.exp(-log_dispersion) - normalizer


def _log_tweedie_series(log_y: jax.Array, power: jax.Array, log_dispersion: jax.Array) -> jax.Array:
    """The log of the sum over j, the number of gamma amounts that add up to y. It peaks at j = ``peak``."""
    shape = (2 - power) / (power - 1)
    log_peak = (2 - power) * log_y - log_dispersion - jnp.log(2 - power)
    peak = jnp.exp(log_peak)

    def log_term(j: jax.Array) -> jax.Array:
        return j * ((1 + shape) * log_peak + shape * jnp.log(shape)) - log_gamma(j + 1) - log_gamma(j * shape)

    summed = jax.nn.logsumexp(log_term(jnp.arange(1.0, SERIES_TERMS + 1)))
    # Laplace's method, with its first correction: the terms form a bell of variance peak * (power - 1).
    bell = log_term(peak) + HALF_LOG_TWO_PI + (log_peak + jnp.log(power - 1)) / 2 - (power - 1) / (24 * peak)
    return jnp.where(peak < SERIES_PEAK, summed, bell)


@objective(link=exp, params={"log_dispersion": 0.0})
def negative_binomial(pred: jax.Array, y: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
    """The negative log-likelihood of counts with variance ``mean + dispersion * mean²``. It learns the dispersion."""
    size, log_odds = jnp.exp(-params["log_dispersion"]), pred + params["log_dispersion"]
    log_choose = log_gamma(y + size) - log_gamma(size) - log_gamma(y + 1)
    return defined_for(y >= 0, size * jax.nn.softplus(log_odds) + y * jax.nn.softplus(-log_odds) - log_choose)


@stored_link
def zero_inflated_mean(raw: Any) -> Any:
    return exp(raw[..., 0]) * sigmoid(-raw[..., 1])


@objective(outputs=("rate", "zero"), link=zero_inflated_mean)
def zero_inflated_poisson(pred: jax.Array, y: jax.Array) -> jax.Array:
    """A Poisson count that is replaced by 0 with some probability; the negative log-likelihood without ``log(y!)``.

    The raw scores are the log of the rate and the logit of that probability. ``predict`` returns the mean count.
    """
    count_loss = poisson(pred[0], y)
    return jax.nn.softplus(pred[1]) + jnp.where(y == 0, -jnp.logaddexp(pred[1], -count_loss), count_loss)
