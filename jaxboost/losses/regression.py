"""Losses for a real target. The raw score is the prediction."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxboost.losses.common import defined_for
from jaxboost.objectives.links import stored_link
from jaxboost.objectives.spec import Objective, objective


@objective
def squared(pred: jax.Array, y: jax.Array) -> jax.Array:
    """Half the squared error, ``(y - pred)² / 2``, as in XGBoost. It predicts the mean."""
    import optax

    return optax.l2_loss(pred, y)


@objective
def l1(pred: jax.Array, y: jax.Array) -> jax.Array:
    """The absolute error, ``|y - pred|``. It predicts the median."""
    return jnp.abs(y - pred)


@objective
def huber(pred: jax.Array, y: jax.Array, delta: float = 1.0) -> jax.Array:
    """Half the squared error up to an error of ``delta``, in the units of ``y``, and linear beyond."""
    import optax

    return optax.huber_loss(pred, y, delta=delta)


@objective
def log_cosh(pred: jax.Array, y: jax.Array, scale: float = 1.0) -> jax.Array:
    """``log cosh((y - pred) / scale)``: a smooth loss that is quadratic for small errors and linear for large ones."""
    import optax

    return optax.log_cosh((y - pred) / scale)


@objective
def cauchy(pred: jax.Array, y: jax.Array, scale: float = 1.0) -> jax.Array:
    """``log(1 + ((y - pred) / scale)²)``. The further an outlier lies beyond ``scale``, the less it pulls."""
    return jnp.log1p(((y - pred) / scale) ** 2)


@objective
def expectile(pred: jax.Array, y: jax.Array, level: float = 0.5) -> jax.Array:
    """The squared error, times ``level`` where ``y`` is above ``pred`` and ``1 - level`` where it is below."""
    return defined_for((level > 0) & (level < 1), jnp.where(y > pred, level, 1 - level) * (y - pred) ** 2)


@objective
def quantile(pred: jax.Array, y: jax.Array, level: ArrayLike = 0.5) -> jax.Array:
    """The pinball loss: ``|y - pred|``, times ``level`` where ``y`` is above ``pred`` and ``1 - level`` below."""
    level = jnp.asarray(level)
    return defined_for((level > 0) & (level < 1), jnp.where(y > pred, level, level - 1) * (y - pred))


@stored_link
def sorted_outputs(raw: Any) -> Any:
    return raw.__array_namespace__().sort(raw, axis=-1)


def quantiles(levels: Sequence[float]) -> Objective:
    """The mean pinball loss of one output per level. ``predict`` returns ``(n, len(levels))`` and never crosses.

    The link sorts each row's raw scores, which can only lower its mean pinball loss.
    """
    at = np.asarray(levels, float)
    if at.ndim != 1 or not at.size or not np.all(np.diff(at, prepend=0, append=1) > 0):
        raise ValueError(f"levels must be increasing numbers between 0 and 1, such as [0.1, 0.5, 0.9], not {levels!r}.")

    def quantiles(pred: jax.Array, y: jax.Array) -> jax.Array:
        return quantile(pred, y, at).mean()

    return objective(quantiles, outputs=[f"q{level:.12g}" for level in at], link=sorted_outputs)
