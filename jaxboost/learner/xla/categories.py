"""Search a categorical feature: put its levels in order of their mean step, and scan that order like a number."""

import jax
import jax.numpy as jnp

from jaxboost.learner.cpu.categories import FEW_LEVELS, LEVEL_COST, POWER_STEPS, PRIOR_ROWS, RARE_ROWS
from jaxboost.learner.xla.histogram import resized, unpack
from jaxboost.learner.xla.scoring import UNSEEN, Node, Offer


def _keys(node: Node, groups: jax.Array, prior_rows: jax.Array) -> jax.Array:
    """Each group's smoothed step along the direction in which the groups differ most."""
    k, rules = node.plan.n_outputs, node.rules
    sums, total = (unpack(node.plan, words)[..., : len(rules.unit)] * rules.unit for words in (groups, node.total))
    share = sums[:, :k] / total[:k]
    excess = (sums[:, -k:] - total[-k:] * share) / jnp.sqrt(total[:k] + rules.reg_lambda)
    steps = jnp.where(share > 0, excess / (share + prior_rows * rules.row_hess / total[:k].sum()), 0.0)
    spread = (steps * excess).sum(0)
    keys = steps[:, spread.argmax()]
    for _ in range(POWER_STEPS if k > 1 else 0):
        keys = steps @ (keys @ excess / spread.max())
    return keys


def _bit_set(members: jax.Array, n_words: int) -> jax.Array:
    bits = resized(members, 32 * n_words).reshape(n_words, 32).astype(jnp.uint32)
    return (bits << jnp.arange(32, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32)


def search_categories(node: Node, cells: jax.Array, unknown: jax.Array) -> Offer:
    """The best split of the (bins, words) ``cells``. The rows of the bin ``unknown``, if any, stay on the right."""
    plan, rules, bins = node.plan, node.rules, jnp.arange(len(cells))
    curvature = (unpack(plan, cells)[:, : plan.n_outputs] * rules.unit[: plan.n_outputs]).sum(1)
    seen = (curvature > 0) & (bins < unknown)
    is_many = seen.sum() > FEW_LEVELS
    # A group is one level, or all the rare ones in the bin of the first.
    is_rare = seen & is_many & (curvature < RARE_ROWS * rules.row_hess)
    group_of = jnp.where(is_rare, is_rare.argmax(), bins)
    is_group = seen & (group_of == bins)
    groups = jnp.where(is_rare[:, None], (cells * is_rare[:, None]).sum(0), cells) * is_group[:, None]

    order = jnp.argsort(jnp.where(is_group, _keys(node, groups, is_many * PRIOR_ROWS), jnp.inf))
    left = jnp.cumsum(groups[order], axis=0)
    gains = node.gains(left, jnp.int8(0))
    best = gains.argmax()
    goes_left = jnp.zeros(len(cells), bool).at[order].set(bins <= best, unique_indices=True)[group_of]
    return Offer(
        gain=gains[best],
        cost=LEVEL_COST * rules.noise_gain * jnp.maximum(is_group.sum() - FEW_LEVELS, 0),
        left=left[best],
        threshold=jnp.int32(0),
        missing=jnp.where(seen[0], goes_left[0].astype(jnp.int32), UNSEEN),
        categories=jnp.stack([_bit_set((seen & side)[1:], plan.n_category_words) for side in (goes_left, ~goes_left)]),
        may_swap=curvature[unknown] == 0,
    )
