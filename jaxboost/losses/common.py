"""The pieces that several families of losses share."""

import math
from numbers import Integral

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def defined_for(condition: ArrayLike, loss: jax.Array) -> jax.Array:
    """``loss`` where ``condition`` holds, and NaN elsewhere."""
    return jnp.where(condition, loss, jnp.nan)


def check_count(name: str, count: object, least: int) -> None:
    """Refuse a factory's argument unless it is a whole number of at least ``least``."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but it is {count!r:.60}.")


def columns(y: jax.Array, count: int) -> jax.Array:
    """One row's targets as a vector, refusing any other number of them than ``count``, which would broadcast."""
    if jnp.size(y) != count:
        raise ValueError(f"This loss needs y of shape (n, {count}), but each row of y has {jnp.size(y)} values.")
    return jnp.reshape(y, count)


def log_gamma(x: ArrayLike) -> jax.Array:
    """``log Γ(x)`` for ``0 < x < 1e50``, within 1e-11: Stirling's series at ``x + 6``, stepped back down to ``x``.

    Its derivatives are plain arithmetic, while those of ``jax.lax.lgamma`` are special functions, many times slower.
    """
    x = jnp.asarray(x, float)
    z = x + 6
    r = 1 / (z * z)
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / z
    steps = x * (x + 1) * (x + 2) * (x + 3) * (x + 4) * (x + 5)
    return (z - 0.5) * jnp.log(z) - z + HALF_LOG_TWO_PI + series - jnp.log(steps)
