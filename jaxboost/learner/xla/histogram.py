"""Derivatives as packed integers, and their sums by node and cell over one device's rows."""

import jax
import jax.numpy as jnp

from jaxboost.learner.cpu.quantise import DITHER_BELOW
from jaxboost.learner.xla import draws
from jaxboost.learner.xla.plan import Plan, Rules
from jaxboost.learner.xla.sums import by_slot

_MOST_COPIES = 32


def quantise(plan: Plan, rules: Rules, grad: jax.Array, hess: jax.Array) -> jax.Array:
    """(n, words): each row's lanes, rounded as the compiled learner rounds them."""
    (n, k), per_unit = grad.shape, (1 / rules.unit).astype(jnp.float32)
    h, g = jnp.rint(hess * per_unit[:-k]), grad * per_unit[-k:]
    # At least 1 on the diagonal, so that a bin's sum is positive exactly if it has rows.
    h = jnp.where(jnp.arange(plan.n_hessians) < k, jnp.maximum(h, 1), h)
    bits = draws.stream(rules.seed, draws.ROUNDING, jnp.arange(n)[:, None] * k + jnp.arange(k))
    dither = ((bits >> 16).astype(jnp.float32) - 32767.5) * 2.0**-16
    g = jnp.rint(g + jnp.where(jnp.abs(g) < DITHER_BELOW, dither, 0))
    ones = jnp.ones((n, 2 * plan.n_words - plan.n_hessians - k), jnp.float32)  # the count, and any spare lane
    low, high = jnp.split(jnp.concatenate([h, g, ones], axis=1).astype(jnp.int64), 2, axis=1)
    return low + (high << 32)


def unpack(plan: Plan, words: jax.Array) -> jax.Array:
    """The int32 lanes of words, or of any sum of them, along the last axis."""
    low = words.astype(jnp.int32)
    return jnp.concatenate([low, ((words - low) >> 32).astype(jnp.int32)], axis=-1)[..., : plan.n_lanes]


def resized(array: jax.Array, length: int) -> jax.Array:
    """The array cut, or padded with zeros, to a length."""
    return jnp.pad(array[:length], [(0, max(length - len(array), 0))] + [(0, 0)] * (array.ndim - 1))


def accumulate(
    plan: Plan, first_cell: jax.Array, codes: jax.Array, words: jax.Array, rows: jax.Array, slot: jax.Array, width: int
) -> jax.Array:
    """(width, cells, words): the histograms of ``rows``, each in its ``slot``. Slot ``width`` is left out.

    Rows come in blocks, so that no temporary has an entry for every row and feature. Neighbouring rows add to different
    copies of a small histogram, since atomic adds to one place wait for each other.
    """
    n_blocks = -(-len(rows) // max(1, plan.words_at_once // (codes.shape[1] * plan.n_words)))
    block = -(-len(rows) // n_blocks)
    copies = min(max(plan.words_at_once // 16 // (width * plan.n_cells * plan.n_words), 1), _MOST_COPIES)
    copy = jnp.arange(block, dtype=jnp.int32) % copies

    def add(sums: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        rows, slot = part
        cells = ((slot * copies + copy) * plan.n_cells)[:, None] + first_cell + codes[rows]
        return sums.at[cells].add(words[rows][:, None], mode="drop", wrap_negative_indices=False), None

    slot = jnp.pad(slot, (0, n_blocks * block - len(rows)), constant_values=width)
    parts = resized(rows, n_blocks * block).reshape(n_blocks, block), slot.reshape(n_blocks, block)
    sums = jax.lax.scan(add, jnp.zeros((width * copies * plan.n_cells, plan.n_words), jnp.int64), parts)[0]
    return sums.reshape(width, copies, plan.n_cells, plan.n_words).sum(1)


def of_children(
    plan: Plan, first_cell: jax.Array, codes: jax.Array, words: jax.Array, child: jax.Array, parents: jax.Array
) -> jax.Array:
    """The histograms of the children ``2 * p`` and ``2 * p + 1`` of each parent p. A negative ``child`` is none.

    Each device sums the child of which it holds fewer rows, which makes at most half of its rows however they are
    dealt out, and gets the other by subtraction.
    """
    n, width = len(child), len(parents)
    counts = by_slot(jnp.ones_like(child), child, 2 * width).reshape(width, 2)
    smaller = (counts[:, 1] < counts[:, 0]).astype(jnp.int32)
    is_summed = (child >= 0) & (child & 1 == smaller[child >> 1])
    position = jnp.where(is_summed, jnp.cumsum(is_summed, dtype=jnp.int32) - 1, n)
    rows = jnp.full(n // 2, n, jnp.int32).at[position].set(jnp.arange(n, dtype=jnp.int32), mode="drop")
    small = accumulate(plan, first_cell, codes, words, rows, jnp.where(rows < n, child[rows] >> 1, width), width)
    large = jnp.where(
        counts.any(1)[:, None, None], parents - small, 0
    )  # a parent that was not split hands nothing down
    is_small = (jnp.arange(2) == smaller[:, None])[:, :, None, None]
    return jnp.where(is_small, small[:, None], large[:, None]).reshape(2 * width, *parents.shape[1:])
