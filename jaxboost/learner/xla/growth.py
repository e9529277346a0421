"""The programs that grow a tree, a level at a time. No shape and no loop depends on the data.

Nodes are numbered as in a heap: the children of i are 2i + 1 and 2i + 2. A level is known by its ``first`` node. A row
outside the sample is in node -1. Histograms are (devices, width, cells, words): each device keeps the sums of its own
rows, and they are added up only to be searched.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.learner.interface import Array, Tree
from jaxboost.learner.policy import LEFT, UNSEEN
from jaxboost.learner.xla import histogram
from jaxboost.learner.xla.histogram import Rows
from jaxboost.learner.xla.placement import BY_ROWS, WHOLE, Placement, resized
from jaxboost.learner.xla.plan import Features, Plan, Rules
from jaxboost.learner.xla.search import Limits, Split, best_split
from jaxboost.learner.xla.sums import by_slot, floats_by_slot


class Nodes(NamedTuple):
    """An entry for every node of a full tree."""

    splits: Split
    limits: Limits


def unsplit(plan: Plan, features: Features) -> Nodes:
    """The nodes before the first split."""
    m, sets = 2 ** (plan.max_depth + 1) - 1, features.interactions
    zeros, categories = np.zeros(m, np.int32), np.zeros((m, 2, plan.n_category_words), np.uint32)
    bounds = None if features.monotone is None else np.tile([[-np.inf], [np.inf]], (m, 1, plan.n_outputs))
    limits = Limits(bounds, None if sets is None else np.ones((m, len(sets)), bool))
    return Nodes(Split(zeros - 1, np.zeros(m), zeros, zeros, categories, zeros > 0), limits)


def _on_each_device(plan: Plan, fn: Callable[..., jax.Array], shared: Any, own: Any) -> jax.Array:
    specs: dict[str, Any] = {"in_specs": (WHOLE, BY_ROWS), "out_specs": BY_ROWS, "check_vma": False}
    return jax.shard_map(lambda shared, own: fn(*shared, *own)[None], mesh=plan.placement.mesh, **specs)(shared, own)


@partial(jax.jit, static_argnums=0)
def start(
    plan: Plan, first_cell: Array, unit: Array, seed: Array, codes: Array, grad: Array, hess: Array, chosen: Array
) -> tuple[Rows, jax.Array]:
    """Put the ``chosen`` rows in the root, and sum them. The rows come back without ``codes``, to spare a copy."""
    words, node = plan.placement.keep_by_rows((histogram.quantise(plan, unit, seed, grad, hess), chosen - jnp.int32(1)))
    histograms = _on_each_device(plan, partial(histogram.of_root, plan), [first_cell], [Rows(codes, words, node)])
    return Rows(None, words, node), histograms


@partial(jax.jit, static_argnums=(0, 1))
def descend(plan: Plan, width: int, first_cell: Array, first: Array, rows: Rows, above: Array) -> jax.Array:
    """The histograms of a level, from its rows and the histograms of the level ``above``."""

    def sum_level(first_cell: Array, first: Array, rows: Rows, above: Array) -> jax.Array:
        return histogram.of_children(plan, first_cell, rows, rows.node - first, resized(above[0], width // 2))

    return _on_each_device(plan, sum_level, [first_cell, first], [rows, above])


@partial(jax.jit, static_argnums=0)
def search(plan: Plan, features: Features, rules: Rules, first: Array, histograms: Array, nodes: Nodes) -> Nodes:
    """Fill in the splits of a level, and the limits of the next. Surplus histograms are empty, and split nothing."""
    summed, width = plan.placement.keep_whole(histograms.sum(0)), histograms.shape[1]
    batch = min(1 << max((plan.words_at_once // summed[0].size).bit_length() - 1, 0), width)
    limits = jax.tree.map(lambda field: jax.lax.dynamic_slice_in_dim(field, first, width), nodes.limits)
    level = summed, limits, first + jnp.arange(width)
    # In JAX 0.10, lax.map's own batching fails on an empty result, which the categories of a numeric table are.
    batches = jax.tree.map(lambda field: field.reshape(width // batch, batch, *field.shape[1:]), level)
    found = jax.lax.map(lambda nodes: jax.vmap(partial(best_split, plan, features, rules))(*nodes), batches)
    splits, below = jax.tree.map(lambda field: field.reshape(width, *field.shape[2:]), found)

    def written(at: Array, field: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(field, part, at, axis=0)

    splits = jax.tree.map(partial(written, first), nodes.splits, splits)
    limits = jax.tree.map(
        lambda field, pairs: written(2 * first + 1, field, jax.lax.collapse(pairs, 0, 2)), nodes.limits, below
    )
    return plan.placement.keep_whole(Nodes(splits, limits))


def _tree(splits: Split, left_is_heavier: Array) -> Tree:
    """The fields that route a row. What a node never saw goes to its heavier child."""
    is_split, is_swapped = splits.feature >= 0, splits.may_swap & left_is_heavier
    first_child = 2 * jnp.arange(len(is_split), dtype=jnp.int32) + 1
    return Tree(
        left=jnp.where(is_split, first_child + is_swapped, -1),
        right=jnp.where(is_split, first_child + ~is_swapped, -1),
        feature=splits.feature,
        threshold=splits.threshold,
        missing_left=jnp.where(splits.missing == UNSEEN, left_is_heavier, splits.missing == LEFT) ^ is_swapped,
        categories=jnp.where(is_swapped[:, None], splits.categories[:, 1], splits.categories[:, 0]),
        gain=splits.gain,
        count=None,
        weight=None,
        bounds=None,
    )


def _step_down(tree: Tree, is_categorical: Array, codes: Array, node: Array) -> jax.Array:
    """Each row's child, or its own node at a leaf. Node -1 reads the last node, which is always a leaf."""
    feature = jnp.maximum(tree.feature, 0)
    code = jnp.take_along_axis(codes, feature[node][:, None], axis=1, mode="clip")[:, 0].astype(jnp.int32)
    is_left = code <= tree.threshold[node]
    if tree.categories.size:
        bit = tree.categories[node, (code - 1) >> 5] >> ((code - 1) & 31).astype(jnp.uint32) & 1
        is_left = jnp.where(is_categorical[feature][node], bit == 1, is_left)
    is_left = jnp.where(code == 0, tree.missing_left[node], is_left)
    return jnp.maximum(jnp.where(is_left, tree.left[node], tree.right[node]), node)


@partial(jax.jit, static_argnums=0)
def relabel(placement: Placement, splits: Split, is_categorical: Array, codes: Array, node: Array) -> jax.Array:
    """Move the rows of the nodes that were just split to the children."""
    return placement.keep_by_rows(_step_down(_tree(splits, False), is_categorical, codes, node))


@partial(jax.jit, static_argnums=0)
def route(placement: Placement, tree: Tree, is_categorical: Array, codes: Array) -> jax.Array:
    """The leaf of every row."""
    depth, root = len(tree.left).bit_length() - 1, jnp.zeros(len(codes), jnp.int32)
    leaf = jax.lax.fori_loop(0, depth, lambda _, node: _step_down(tree, is_categorical, codes, node), root)
    return placement.keep_by_rows(leaf)


@partial(jax.jit, static_argnums=(0, 1))
def weigh(placement: Placement, n_nodes: int, node: Array, weight: Array | None) -> tuple[jax.Array, jax.Array]:
    """(2, nodes): the number and the weight of the rows that ended in each node. And the rows' nodes, with 0 for -1."""
    count = by_slot(jnp.ones_like(node), node, n_nodes)
    weight = count if weight is None else floats_by_slot(weight[:, None], node, n_nodes, count.sum())[:, 0]
    sizes = jnp.stack([count, weight]).astype(jnp.float64)
    return placement.keep_whole(sizes), placement.keep_by_rows(jnp.maximum(node, 0))


@partial(jax.jit, static_argnums=0)
def finish(placement: Placement, splits: Split, leaf_sizes: Array) -> Tree:
    """The tree without its bounds."""
    m = len(splits.feature)

    def add_children(_: int, sizes: jax.Array) -> jax.Array:
        return leaf_sizes.at[:, : m // 2].add(sizes[:, 1::2] + sizes[:, 2::2])

    count, weight = jax.lax.fori_loop(1, m.bit_length(), add_children, leaf_sizes)
    tree = _tree(splits, resized(weight[1::2] > weight[2::2], m))
    return placement.keep_whole(tree._replace(count=count.astype(jnp.int64), weight=weight))
