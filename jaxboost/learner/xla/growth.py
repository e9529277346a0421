"""The programs that grow a tree, a level at a time. No shape and no loop depends on the data.

Nodes are numbered as in a heap: the children of i are 2i + 1 and 2i + 2, so the level that begins with node ``first``
has ``first + 1`` nodes. A row outside the sample is in node -1. Histograms are (devices, width, cells, words): each
device keeps the sums of its own rows, and they are added up only to be searched.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.learner.interface import Tree
from jaxboost.learner.xla import histogram
from jaxboost.learner.xla.histogram import resized
from jaxboost.learner.xla.placement import BY_ROWS, WHOLE
from jaxboost.learner.xla.plan import Features, Plan, Rules
from jaxboost.learner.xla.scoring import LEFT, UNSEEN
from jaxboost.learner.xla.search import Limits, Split, best_split
from jaxboost.learner.xla.sums import by_slot, floats_by_slot


class Rows(NamedTuple):
    codes: jax.Array  # (n, d): a row's bins are side by side, since a level reads only some of the rows
    words: jax.Array  # (n, words)
    node: jax.Array  # (n,) int32


def _on_each_device(plan: Plan, fn: Callable[..., Any], shared: Any, own: Any) -> Any:
    return jax.shard_map(fn, mesh=plan.placement.mesh, in_specs=(WHOLE, BY_ROWS), out_specs=BY_ROWS, check_vma=False)(
        shared, own
    )


def _goes_left(features: Features, codes: jax.Array, at: jax.Array, splits: Any, missing_left: jax.Array) -> jax.Array:
    """Which way each row goes at the split ``at`` of ``splits``, whose ``categories`` are those that go left."""
    feature = jnp.maximum(splits.feature, 0)
    code = jnp.take_along_axis(codes, feature[at][:, None], axis=1, mode="clip")[:, 0].astype(jnp.int32)
    is_left = code <= splits.threshold[at]
    if splits.categories.size:
        bit = splits.categories[at, (code - 1) >> 5] >> ((code - 1) & 31).astype(jnp.uint32) & 1
        is_left = jnp.where(features.is_categorical[feature][at], bit == 1, is_left)
    return jnp.where(code == 0, missing_left[at], is_left)


@partial(jax.jit, static_argnums=0)
def start(
    plan: Plan, features: Features, rules: Rules, codes: jax.Array, grad: jax.Array, hess: jax.Array, chosen: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, Limits]:
    """Put the ``chosen`` rows in the root. Returns the rows' words and nodes, and the level's histograms and limits."""
    width, bounds, open_sets = plan.width(0), None, None
    rows = Rows(
        codes, *plan.placement.keep_by_rows((histogram.quantise(plan, rules, grad, hess), chosen - jnp.int32(1)))
    )

    def sum_root(first_cell: jax.Array, rows: Rows) -> jax.Array:
        every = jnp.arange(len(rows.node), dtype=jnp.int32)
        return resized(histogram.accumulate(plan, first_cell, rows.codes, rows.words, every, -rows.node, 1), width)[
            None
        ]

    if features.monotone is not None:
        bounds = jnp.broadcast_to(jnp.array([[-jnp.inf], [jnp.inf]]), (width, 2, plan.n_outputs))
    if features.interactions is not None:
        open_sets = jnp.ones((width, len(features.interactions)), bool)
    limits = plan.placement.keep_whole(Limits(bounds, open_sets))
    return rows.words, rows.node, _on_each_device(plan, sum_root, features.first_cell, rows), limits


@partial(jax.jit, static_argnums=0)
def search(
    plan: Plan, features: Features, rules: Rules, histograms: jax.Array, limits: Limits, first: jax.Array
) -> tuple[Split, Limits]:
    """The splits of a level, and the limits of the next."""
    summed, width = plan.placement.keep_whole(histograms.sum(0)), histograms.shape[1]
    batch = 1 << max((plan.words_at_once // summed[0].size).bit_length() - 1, 0)
    nodes = summed, limits, first + jnp.arange(width)
    splits, below = jax.lax.map(
        lambda node: best_split(plan, features, rules, *node), nodes, batch_size=min(batch, width)
    )
    return plan.placement.keep_whole((splits, jax.tree.map(lambda both: both.reshape(-1, *both.shape[2:]), below)))


@partial(jax.jit, static_argnums=0)
def relabel(plan: Plan, features: Features, codes: jax.Array, node: jax.Array, splits: Split, first: jax.Array) -> Any:
    """Move the rows of a level's split nodes to the children."""
    at = node - first
    is_left = _goes_left(
        features, codes, at, splits._replace(categories=splits.categories[:, 0]), splits.missing == LEFT
    )
    return plan.placement.keep_by_rows(jnp.where((at >= 0) & (splits.feature[at] >= 0), 2 * node + 2 - is_left, node))


@partial(jax.jit, static_argnums=(0, 1))
def descend(
    plan: Plan, width: int, features: Features, rows: Rows, above: jax.Array, limits: Limits, first: jax.Array
) -> tuple[jax.Array, Limits]:
    """The histograms of a level, from its rows and the histograms ``above``; and its limits, at the same width."""

    def sum_level(shared: tuple[jax.Array, jax.Array], own: tuple[Rows, jax.Array]) -> jax.Array:
        (first_cell, first), (rows, above) = shared, own
        parents = resized(above[0], width // 2)
        return histogram.of_children(plan, first_cell, rows.codes, rows.words, rows.node - first, parents)[None]

    histograms = _on_each_device(plan, sum_level, (features.first_cell, first), (rows, above))
    return histograms, plan.placement.keep_whole(jax.tree.map(lambda limit: resized(limit, width), limits))


@partial(jax.jit, static_argnums=0)
def weigh(plan: Plan, node: jax.Array, weight: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """(2, nodes): the number and the weight of the rows that ended in each node. And the rows' nodes, with 0 for -1."""
    n_nodes = 2 ** (plan.max_depth + 1) - 1
    count = by_slot(jnp.ones_like(node), node, n_nodes)
    weight = count if weight is None else floats_by_slot(weight[:, None], node, n_nodes, count.sum())[:, 0]
    sizes = jnp.stack([count, weight]).astype(jnp.float64)
    return plan.placement.keep_whole(sizes), plan.placement.keep_by_rows(jnp.maximum(node, 0))


@partial(jax.jit, static_argnums=0)
def finish(plan: Plan, levels: list[Split], bounds: list[jax.Array | None], sizes: jax.Array) -> Tree:
    """Join the levels, and send what a node never saw to its heavier child."""

    def joined(*parts: jax.Array) -> jax.Array:
        return jnp.concatenate([part[: 2**depth] for depth, part in enumerate(parts)])

    by_level = jnp.split(sizes, [2**depth - 1 for depth in range(1, plan.max_depth + 1)], axis=1)
    for depth in reversed(range(plan.max_depth)):
        by_level[depth] += by_level[depth + 1].reshape(2, -1, 2).sum(2)
    count, weight = jnp.concatenate(by_level, axis=1)
    splits = jax.tree.map(joined, *levels)
    is_split, left_is_heavier = splits.feature >= 0, weight[1::2] > weight[2::2]
    is_swapped, first_child = splits.may_swap & left_is_heavier, 2 * jnp.arange(len(is_split), dtype=jnp.int32) + 1

    def with_leaves(field: jax.Array, at_leaf: int = 0) -> jax.Array:
        return jnp.concatenate([field, jnp.full((len(field) + 1, *field.shape[1:]), at_leaf, field.dtype)])

    tree = Tree(
        left=with_leaves(jnp.where(is_split, first_child + is_swapped, -1), -1),
        right=with_leaves(jnp.where(is_split, first_child + ~is_swapped, -1), -1),
        feature=with_leaves(splits.feature, -1),
        threshold=with_leaves(splits.threshold),
        missing_left=with_leaves(
            jnp.where(splits.missing == UNSEEN, left_is_heavier, splits.missing == LEFT) ^ is_swapped
        ),
        categories=with_leaves(jnp.where(is_swapped[:, None], splits.categories[:, 1], splits.categories[:, 0])),
        gain=with_leaves(splits.gain),
        count=count.astype(jnp.int64),
        weight=weight,
        bounds=jax.tree.map(joined, *bounds),
    )
    return plan.placement.keep_whole(tree)


@partial(jax.jit, static_argnums=0)
def route(plan: Plan, features: Features, tree: Tree, codes: jax.Array) -> jax.Array:
    """The leaf of every row."""

    def step(_: int, node: jax.Array) -> jax.Array:
        child = jnp.where(_goes_left(features, codes, node, tree, tree.missing_left), tree.left[node], tree.right[node])
        return jnp.maximum(child, node)

    return plan.placement.keep_by_rows(jax.lax.fori_loop(0, plan.max_depth, step, jnp.zeros(len(codes), jnp.int32)))
