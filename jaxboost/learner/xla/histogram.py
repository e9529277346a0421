"""Derivatives as packed integers, and their sums by node and cell over one device's rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.learner.interface import Array
from jaxboost.learner.policy import DITHER_BELOW
from jaxboost.learner.xla import draws
from jaxboost.learner.xla.placement import resized
from jaxboost.learner.xla.plan import Plan
from jaxboost.learner.xla.sums import by_slot

_MOST_COPIES = 32


class Rows(NamedTuple):
    codes: Array  # (n, d): a row's bins are side by side, since a level reads only some of the rows
    words: Array  # (n, words) int64
    node: Array  # (n,) int32


def quantise(plan: Plan, unit: Array, seed: Array, grad: Array, hess: Array) -> jax.Array:
    """(n, words): each row's lanes, rounded as the compiled learner rounds them."""
    (n, k), per_unit = grad.shape, (1 / unit).astype(jnp.float32)
    h, g = jnp.rint(hess * per_unit[:-k]), grad * per_unit[-k:]
    # At least 1 on the diagonal, so that a bin's sum is positive exactly if it has rows.
    h = jnp.where(jnp.arange(plan.n_hessians) < k, jnp.maximum(h, 1), h)
    bits = draws.stream(seed, draws.ROUNDING, jnp.arange(n)[:, None] * k + jnp.arange(k))
    dither = ((bits >> 16).astype(jnp.float32) - 32767.5) * 2.0**-16
    g = jnp.rint(g + jnp.where(jnp.abs(g) < DITHER_BELOW, dither, 0))
    ones = jnp.ones((n, 2 * plan.n_words - plan.n_hessians - k), jnp.float32)  # the count, and any spare lane
    low, high = jnp.split(jnp.concatenate([h, g, ones], axis=1).astype(jnp.int64), 2, axis=1)
    return low + (high << 32)


def unpack(plan: Plan, words: Array) -> jax.Array:
    """The int32 lanes of words, or of any sum of them, along the last axis."""
    low = words.astype(jnp.int32)
    return jnp.concatenate([low, ((words - low) >> 32).astype(jnp.int32)], axis=-1)[..., : plan.n_lanes]


def _accumulate(plan: Plan, first_cell: Array, rows: Rows, chosen: Array, slot: Array, width: int) -> jax.Array:
    """(width, cells, words): the histograms of the ``chosen`` rows, each in its ``slot``. Slot ``width`` is left out.

    Rows come in blocks, so that no temporary has an entry for every row and feature. Neighbouring rows add to different
    copies of a small histogram, since atomic adds to one place wait for each other.
    """
    n_blocks = -(-len(chosen) // max(1, plan.words_at_once // (len(first_cell) * plan.n_words)))
    block = -(-len(chosen) // n_blocks)
    copies = min(max(plan.words_at_once // 16 // (width * plan.n_cells * plan.n_words), 1), _MOST_COPIES)
    copy = jnp.arange(block, dtype=jnp.int32) % copies

    def add(sums: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        chosen, slot = part
        cells = ((slot * copies + copy) * plan.n_cells)[:, None] + first_cell + rows.codes[chosen]
        return sums.at[cells].add(rows.words[chosen][:, None], mode="drop", wrap_negative_indices=False), None

    slot = jnp.pad(slot, (0, n_blocks * block - len(chosen)), constant_values=width)
    parts = resized(chosen, n_blocks * block).reshape(n_blocks, block), slot.reshape(n_blocks, block)
    sums = jax.lax.scan(add, jnp.zeros((width * copies * plan.n_cells, plan.n_words), jnp.int64), parts)[0]
    return sums.reshape(width, copies, plan.n_cells, plan.n_words).sum(1)


def of_root(plan: Plan, first_cell: Array, rows: Rows) -> jax.Array:
    """The histograms of the first level."""
    every = jnp.arange(len(rows.node), dtype=jnp.int32)
    return resized(_accumulate(plan, first_cell, rows, every, -rows.node, 1), plan.width(0))


def of_children(plan: Plan, first_cell: Array, rows: Rows, child: Array, parents: Array) -> jax.Array:
    """The histograms of the children ``2 * p`` and ``2 * p + 1`` of each parent p. A negative ``child`` is none.

    Each device sums the child of which it holds fewer rows, which makes at most half of its rows however they are
    dealt out, and gets the other by subtraction.
    """
    n, width = len(child), len(parents)
    counts = by_slot(jnp.ones_like(child), child, 2 * width).reshape(width, 2)
    smaller = (counts[:, 1] < counts[:, 0]).astype(jnp.int32)
    is_summed = (child >= 0) & (child & 1 == smaller[child >> 1])
    position = jnp.where(is_summed, jnp.cumsum(is_summed, dtype=jnp.int32) - 1, n)
    chosen = jnp.full(n // 2, n, jnp.int32).at[position].set(jnp.arange(n, dtype=jnp.int32), mode="drop")
    small = _accumulate(plan, first_cell, rows, chosen, jnp.where(chosen < n, child[chosen] >> 1, width), width)
    large = jnp.where(counts.any(1)[:, None, None], parents - small, 0)  # a leaf hands nothing down
    is_small = (jnp.arange(2) == smaller[:, None])[:, :, None, None]
    return jnp.where(is_small, small[:, None], large[:, None]).reshape(2 * width, *parents.shape[1:])
