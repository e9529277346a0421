"""Losses for times to an event, some of them censored."""

import math

import jax
import jax.numpy as jnp

from jaxboost.losses.common import HALF_LOG_TWO_PI, columns, defined_for
from jaxboost.objectives.links import exp
from jaxboost.objectives.spec import objective


@objective(scope="all", link=exp)
def cox(
    pred: jax.Array,
    y: jax.Array,
    event: jax.Array,
    strata: jax.Array | None = None,
    weight: jax.Array | None = None,
    ties: str = "efron",
) -> jax.Array:
    """Cox's negative log partial likelihood, per row. The raw score is the log of the relative hazard.

    ``y`` is the time. The extra ``event`` is 1 where the event was seen and 0 where the time is censored; with the
    extra ``strata``, rows are compared only within their stratum. ``ties`` is ``"efron"`` or ``"breslow"``.
    """
    if ties not in ("efron", "breslow"):
        raise ValueError(f"ties must be 'efron' or 'breslow', but it is {ties!r}.")
    if y.ndim != 1:
        raise ValueError("For cox, y is the time alone. Pass the events as Dataset(X, time, extras={'event': event}).")
    n = len(y)
    order = jnp.lexsort((-y,) if strata is None else (-y, strata))  # latest first: a risk set is a running sum
    weight = jnp.ones(n) if weight is None else weight[order]
    is_event = (event[order] == 1) & (weight > 0)
    new_stratum = jnp.arange(n) == 0 if strata is None else _changes(strata[order])
    tie = jnp.cumsum(new_stratum | _changes(y[order])) - 1
    last_tied = jax.ops.segment_max(jnp.arange(n), tie, n, indices_are_sorted=True)[tie]

    def over_tied_events(values: jax.Array | float) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(is_event, values, 0.0), tie, n, indices_are_sorted=True)[tie]

    score = pred[order] - jax.lax.stop_gradient(pred.max())
    risk = weight * jnp.exp(score)
    at_risk = (jnp.cumsum(risk) if strata is None else _restarting_sum(risk, new_stratum))[last_tied]
    share = weight
    if ties == "efron":  # tied events leave the risk set in equal parts, and share their weight equally
        n_tied, seen = jnp.maximum(over_tied_events(1.0), 1), jnp.cumsum(is_event)
        at_risk -= (seen[last_tied] - seen) / n_tied * over_tied_events(risk)
        share = over_tied_events(weight) / n_tied
    terms = jnp.where(is_event, share * jnp.log(jnp.where(is_event, at_risk, 1.0)) - weight * score, 0.0)
    return defined_for(jnp.all((event == 0) | (event == 1)), terms.sum() / weight.sum())


def _changes(values: jax.Array) -> jax.Array:
    return jnp.append(True, values[1:] != values[:-1])


def _restarting_sum(values: jax.Array, restart: jax.Array) -> jax.Array:
    """The running sum of ``values``, begun anew wherever ``restart`` is set.

    The difference of two cumulative sums would lose a small stratum behind a large one. This scans √n blocks side by
    side, then carries the sums from block to block.
    """

    def scan(values: jax.Array, keep: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda total, x: (total * x[1] + x[0],) * 2, jnp.zeros_like(values[0]), (values, keep))[1]

    n, side = len(values), math.isqrt(len(values)) + 1
    blocks, keep = (jnp.pad(x, (0, side * side - n)).reshape(side, side).T for x in (values, 1.0 - restart))
    within, unbroken = scan(blocks, keep), jnp.cumprod(keep, axis=0)
    carried = jnp.append(0.0, scan(within[-1], unbroken[-1])[:-1])
    return (within + unbroken * carried).T.ravel()[:n]


def _extreme_log_tail(z: jax.Array, is_upper: jax.Array) -> jax.Array:
    hazard = jnp.exp(jnp.clip(z, -30, 300))  # below -30 the lower tail is z itself; above 300 the square overflows
    return jnp.where(is_upper, -hazard, jnp.where(z < -30, z, jnp.log(-jnp.expm1(-hazard))))


# The log density of the noise at z, and the log probability of the upper or the lower tail from z.
_NOISES = {
    "normal": (
        lambda z: -z * z / 2 - HALF_LOG_TWO_PI,
        lambda z, is_upper: jax.scipy.special.log_ndtr(jnp.where(is_upper, -z, z)),
    ),
    "logistic": (
        lambda z: z - 2 * jax.nn.softplus(z),
        lambda z, is_upper: -jax.nn.softplus(jnp.where(is_upper, z, -z)),
    ),
    "extreme": (lambda z: z - jnp.exp(jnp.minimum(z, 300)), _extreme_log_tail),
}


@objective(link=exp, params={"log_scale": 0.0})
def aft(pred: jax.Array, y: jax.Array, params: dict[str, jax.Array], noise: str = "normal") -> jax.Array:
    """The accelerated failure time likelihood: ``log(time) = pred + scale * noise``, with a learned scale.

    ``y`` has two columns, the bounds of the time: ``(t, t)`` if it was seen, ``(t, inf)`` if it is right-censored,
    ``(0, t)`` if left-censored, or any interval. ``noise`` is ``"normal"``, ``"logistic"`` or ``"extreme"``, for
    log-normal, log-logistic or Weibull times. ``predict`` returns the median time, or the Weibull scale.
    """
    if noise not in _NOISES:
        raise ValueError(f"noise must be one of {tuple(_NOISES)}, but it is {noise!r}.")
    log_density, log_tail = _NOISES[noise]
    lower, upper = columns(y, 2)
    has_lower, has_upper, is_exact = lower > 0, upper < jnp.inf, lower == upper
    # Each unused branch gets a harmless input, since reverse mode would carry its NaN into the derivative.
    log_lower, log_upper = jnp.log(jnp.where(has_lower, lower, 1.0)), jnp.log(jnp.where(has_upper, upper, 1.0))
    a, b = ((bound - pred) * jnp.exp(-params["log_scale"]) for bound in (log_lower, log_upper))

    # An interval is the difference of two tails, taken on the side where they are small.
    is_upper, is_interval = ~has_upper | has_lower & (a + b > 0), has_lower & has_upper & ~is_exact
    near, far = log_tail(jnp.where(is_upper, a, b), is_upper), log_tail(jnp.where(is_upper, b, a), is_upper)
    gap = jnp.where(is_interval, jnp.minimum(far - near, -1e-100), -1.0)
    censored = jnp.where(has_lower | has_upper, near, 0.0) + jnp.where(is_interval, jnp.log(-jnp.expm1(gap)), 0.0)
    loss = -jnp.where(is_exact, log_density(a) - params["log_scale"] - log_lower, censored)
    return defined_for((lower >= 0) & (lower <= upper) & (lower < jnp.inf) & (upper > 0), loss)
