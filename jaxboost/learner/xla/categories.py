"""Search a categorical feature by the rules of `policy`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.learner import policy
from jaxboost.learner.xla.histogram import unpack
from jaxboost.learner.xla.placement import resized
from jaxboost.learner.xla.scoring import Node, Offer


class _Candidates(NamedTuple):
    left: jax.Array  # (candidates, words): the left sums, or 0 for a candidate that is not offered
    n_levels: jax.Array  # that are free to go either way
    goes_left: Callable[[jax.Array], jax.Array]  # from a candidate to its bins


def _subsets(cells: jax.Array, seen: jax.Array, n_levels: jax.Array) -> _Candidates:
    """Candidate i has, of the first ``n_levels`` levels seen, those at the bits of i."""
    rank, bits, subsets = jnp.cumsum(seen) - 1, jnp.arange(policy.FEW_LEVELS), jnp.arange(2**policy.FEW_LEVELS)[:, None]
    levels = (
        jnp.zeros((policy.FEW_LEVELS, cells.shape[1]), cells.dtype).at[rank].add(cells * seen[:, None], mode="drop")
    )
    is_member = (subsets >> bits & 1) * (subsets < 1 << n_levels)
    return _Candidates((is_member[:, :, None] * levels).sum(1), n_levels, lambda best: best >> rank & 1 == 1)


def _keys(node: Node, cells: jax.Array, prior: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each level's shrunken step along the direction in which levels differ most, and the gain of a leaf for each."""
    k, rules = node.plan.n_outputs, node.rules
    sums, total = (unpack(node.plan, words)[..., : len(rules.unit)] * rules.unit for words in (cells, node.total))
    share = sums[:, :k] / total[:k]
    excess = (sums[:, -k:] - total[-k:] * share) / jnp.sqrt(total[:k] + rules.reg_lambda)
    steps = excess / (share + prior / total[:k].sum())
    spread = (steps * excess).sum(0)
    keys = steps[:, spread.argmax()]
    for _ in range(policy.POWER_STEPS if k > 1 else 0):
        keys = steps @ (keys @ excess / spread.max())
    return keys, jnp.where(share > 0, excess**2 / share, 0.0).sum()


def _cuts(node: Node, cells: jax.Array, seen: jax.Array, curvature: jax.Array) -> _Candidates:
    """Candidate i has the first i + 1 levels in order of their steps. The rare ones count as the first of them."""
    rules, bins, prior = node.rules, jnp.arange(len(cells)), policy.PRIOR_ROWS * node.rules.row_hess
    is_common = seen & (curvature > policy.RARE_ROWS * rules.row_hess)
    is_rare = seen & ~is_common
    stands_for = jnp.where(is_rare, is_rare.argmax(), bins)
    is_listed = seen & (stands_for == bins)
    keys, spread = _keys(node, cells * is_common[:, None], prior)
    order = jnp.argsort(jnp.where(is_listed, keys, jnp.inf))
    listed = jnp.where(is_rare[:, None], (cells * is_rare[:, None]).sum(0), cells) * is_listed[:, None]

    doubt = jnp.cumsum((is_common * prior / (prior + curvature))[order])
    noise = policy.NOISE_SPREAD * rules.noise_gain * jnp.maximum(is_common.sum() - 1, 1)
    is_offered = jnp.minimum(doubt, doubt[-1] - doubt) <= policy.DOUBT_ALLOWED * jnp.fmax(1.0, spread / noise) ** 2
    left = jnp.cumsum(listed[order], axis=0) * is_offered[:, None]
    rank = jnp.zeros_like(order).at[order].set(bins, unique_indices=True)
    return _Candidates(left, is_listed.sum(), lambda best: rank[stands_for] <= best)


def _bit_set(members: jax.Array, n_words: int) -> jax.Array:
    bits = resized(members, 32 * n_words).reshape(n_words, 32).astype(jnp.uint32)
    return (bits << jnp.arange(32, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32)


def search_categories(node: Node, cells: jax.Array, unknown: jax.Array) -> Offer:
    """The best split of the (bins, words) ``cells``. The rows of the bin ``unknown``, if any, stay on the right."""
    plan, k = node.plan, node.plan.n_outputs
    curvature = (unpack(plan, cells)[:, :k] * node.rules.unit[:k]).sum(1)
    seen, may_swap = (curvature > 0) & (jnp.arange(len(cells)) < unknown), curvature[unknown] == 0
    is_few = seen.sum() <= policy.FEW_LEVELS
    # A subset and its complement are one split, so the last level can stay right.
    subsets, cuts = _subsets(cells, seen, seen.sum() - may_swap), _cuts(node, cells, seen, curvature)
    size = max(len(subsets.left), len(cuts.left))
    left = jnp.where(is_few, resized(subsets.left, size), resized(cuts.left, size))
    gains = node.gains(left, jnp.int8(0))
    best = gains.argmax()
    goes_left = jnp.where(is_few, subsets.goes_left(best), cuts.goes_left(best))
    freedom = jnp.clip(jnp.where(is_few, subsets.n_levels, cuts.n_levels) - 1, 0, policy.FEW_LEVELS)
    return Offer(
        gain=gains[best],
        cost=policy.LEVEL_COST * node.rules.noise_gain * freedom,
        left=left[best],
        threshold=jnp.int32(0),
        missing=jnp.where(seen[0], goes_left[0].astype(jnp.int32), policy.UNSEEN),
        categories=jnp.stack([_bit_set((seen & side)[1:], plan.n_category_words) for side in (goes_left, ~goes_left)]),
        may_swap=may_swap,
    )
