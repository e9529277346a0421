"""Losses for classes, numbered from 0. ``predict`` returns probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.losses.common import check_count, columns, defined_for
from jaxboost.objectives import links
from jaxboost.objectives.spec import Objective, objective


def _is_class(y: jax.Array, n_classes: int) -> jax.Array:
    return (y >= 0) & (y < n_classes) & (y == jnp.floor(y))


@objective(link=links.sigmoid)
def logistic(pred: jax.Array, y: jax.Array) -> jax.Array:
    """The log-loss for ``y`` of 0 or 1, or a probability between them. The raw score is the log-odds of class 1."""
    # This equals optax's sigmoid_binary_cross_entropy, and is quicker for needing only one softplus.
    is_one = y > 0.5
    loss = jax.nn.softplus(jnp.where(is_one, -pred, pred)) + (jnp.where(is_one, 1.0, 0.0) - y) * pred
    return defined_for((y >= 0) & (y <= 1), loss)


@objective(link=links.sigmoid)
def focal(pred: jax.Array, y: jax.Array, gamma: float = 2.0, alpha: float | None = None) -> jax.Array:
    """The log-loss times ``(1 - p) ** gamma``, where ``p`` is the probability given to the true class.

    ``alpha`` weighs class 1, and ``1 - alpha`` class 0. The probabilities are drawn toward a half, not calibrated.
    """
    import optax

    return defined_for((y >= 0) & (y <= 1), optax.sigmoid_focal_loss(pred, y, gamma=gamma, alpha=alpha))


def softmax(n_classes: int) -> Objective:
    """The cross-entropy of one logit per class. ``predict`` returns ``(n, n_classes)``."""
    check_count("n_classes", n_classes, 2)

    def softmax(pred: jax.Array, y: jax.Array) -> jax.Array:
        import optax

        return defined_for(_is_class(y, n_classes), optax.softmax_cross_entropy(pred, jnp.arange(n_classes) == y))

    return objective(softmax, n_outputs=n_classes, link=links.softmax)


def multilabel(n_labels: int) -> Objective:
    """The sum of one log-loss per label. ``y`` and what ``predict`` returns are ``(n, n_labels)``."""
    check_count("n_labels", n_labels, 1)

    def multilabel(pred: jax.Array, y: jax.Array) -> jax.Array:
        return logistic(pred, columns(y, n_labels)).sum()

    return objective(multilabel, n_outputs=n_labels, link=links.sigmoid)


def ordinal_cuts(params: dict[str, Any]) -> Any:
    """The increasing cut points that the ``loss_params`` of `ordinal` stand for. The first is always 0."""
    xp = params["log_gaps"].__array_namespace__()
    return xp.cumulative_sum(xp.exp(params["log_gaps"]), include_initial=True)


@links.stored_link
def ordinal_probabilities(raw: Any, params: dict[str, Any]) -> Any:
    at_most = links.sigmoid(ordinal_cuts(params) - raw[..., None])
    return at_most.__array_namespace__().diff(at_most, prepend=0.0, append=1.0)


def ordinal(n_classes: int) -> Objective:
    """Proportional odds for ordered classes: ``P(y <= k) = sigmoid(cut[k] - pred)``, with learned cut points.

    There is one raw score; ``predict`` returns ``(n, n_classes)``. See ``ordinal_cuts(model.loss_params)``.
    """
    check_count("n_classes", n_classes, 3)

    def ordinal(pred: jax.Array, y: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
        # sigmoid(a) - sigmoid(b) = sigmoid(a) * sigmoid(-b) * (1 - exp(b - a)), which no large score can round to 0.
        k, cuts = jnp.asarray(y, int), jnp.pad(ordinal_cuts(params), 1)
        below = jnp.where(k > 0, jax.nn.softplus(cuts[k] - pred), 0.0)
        above = jnp.where(k < n_classes - 1, jax.nn.softplus(pred - cuts[k + 1]), 0.0)
        log_widths = jnp.pad(jnp.log(-jnp.expm1(-jnp.exp(params["log_gaps"]))), 1)
        return defined_for(_is_class(y, n_classes), below + above - log_widths[k])

    return objective(ordinal, link=ordinal_probabilities, params={"log_gaps": np.zeros(n_classes - 2)})
