"""Losses and a metric for the rows of one query. ``y >= 0`` is the relevance, and higher raw scores rank first.

A row's weight scales the terms that it is in, and a row of weight 0 is left out.
"""

import jax
import jax.numpy as jnp

from jaxboost.losses.common import check_count, defined_for
from jaxboost.objectives.spec import Metric, metric, objective


def _row_weights(mask: jax.Array, weight: jax.Array | None) -> jax.Array:
    return jnp.where(mask, 1.0 if weight is None else weight, 0.0)


def _pair_weights(y: jax.Array, weight: jax.Array) -> jax.Array:
    """At ``[i, j]``, the geometric mean of the two weights if row i should rank above row j, and else 0."""
    return jnp.where(y[:, None] > y, jnp.sqrt(weight)[:, None] * jnp.sqrt(weight), 0.0)


def _pair_loss(pred: jax.Array, pair_weights: jax.Array) -> jax.Array:
    """The weighted sum of ``log(1 + exp(pred[j] - pred[i]))``, with one exponential per row and none per pair."""
    score = jnp.maximum(pred - jax.lax.stop_gradient(pred.max()), -300)  # any lower, and second derivatives overflow
    odds = jnp.exp(score)
    return (pair_weights * jnp.log(odds + odds[:, None])).sum() - pair_weights.sum(axis=1) @ score


def _divide(total: jax.Array, size: jax.Array) -> jax.Array:
    return total / jnp.where(size > 0, size, 1)


def _discounts(score: jax.Array, is_real: jax.Array, k: int | None) -> jax.Array:
    """The worth of each row's rank. Rows with equal scores share their ranks, so input order does not matter."""
    first, end = ((ahead & is_real).sum(axis=1) for ahead in (score > score[:, None], score >= score[:, None]))
    rank = jnp.arange(len(score))
    worth = jnp.where(rank < (len(score) if k is None else k), 1 / jnp.log2(rank + 2.0), 0.0)
    total = jnp.cumulative_sum(worth, include_initial=True)
    return jnp.where(is_real, _divide(total[end] - total[first], end - first), 0.0)


@objective(scope="group")
def pairwise(pred: jax.Array, y: jax.Array, mask: jax.Array, weight: jax.Array | None = None) -> jax.Array:
    """RankNet: the mean of ``log(1 + exp(pred[j] - pred[i]))`` over the pairs with ``y[i] > y[j]``."""
    pairs = _pair_weights(y, _row_weights(mask, weight))
    return _divide(_pair_loss(pred, pairs), (pairs > 0).sum())


@objective(scope="group")
def listwise(pred: jax.Array, y: jax.Array, mask: jax.Array, weight: jax.Array | None = None) -> jax.Array:
    """The cross-entropy between each row's share of the relevance and the softmax of the scores."""
    import optax

    weight = _row_weights(mask, weight)
    loss = optax.losses.ranking_softmax_loss(pred, y, where=weight > 0, weights=weight)
    return defined_for(jnp.all(y >= 0), _divide(loss, jnp.sum(y, where=weight > 0)))


@objective(scope="group")
def ndcg_weighted(
    pred: jax.Array, y: jax.Array, mask: jax.Array, weight: jax.Array | None = None, k: int | None = None
) -> jax.Array:
    """The pairwise loss, with each pair weighted by the NDCG@k that the ideal ranking loses if its two rows swap.

    LambdaRank takes these weights from the current ranking. Taken from the ideal one, they make a convex loss.
    """
    weight, gain = _row_weights(mask, weight), 2.0**y - 1
    ideal = _discounts(y, weight > 0, k)
    swap = (gain[:, None] - gain) * (ideal[:, None] - ideal)
    return defined_for(jnp.all(y >= 0), _divide(_pair_loss(pred, _pair_weights(y, weight) * swap), gain @ ideal))


def ndcg(k: int | None = None) -> Metric:
    """The metric NDCG@k, with the gain ``2 ** y - 1``. A query with no relevant row scores 1, as in LightGBM."""
    if k is not None:
        check_count("k", k, 1)

    def ndcg(pred: jax.Array, y: jax.Array, mask: jax.Array, weight: jax.Array | None = None) -> jax.Array:
        gain, is_real = 2.0**y - 1, _row_weights(mask, weight) > 0
        best = gain @ _discounts(y, is_real, k)
        return jnp.where(best > 0, gain @ _discounts(pred, is_real, k) / best, 1.0)

    return metric(ndcg, scope="group", maximize=True, raw=True, name="ndcg" if k is None else f"ndcg@{k}")
