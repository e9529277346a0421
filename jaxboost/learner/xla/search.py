"""Find one node's best split from its histogram."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.learner.interface import Array
from jaxboost.learner.policy import UNSEEN
from jaxboost.learner.xla import draws
from jaxboost.learner.xla.categories import search_categories
from jaxboost.learner.xla.histogram import unpack
from jaxboost.learner.xla.plan import Features, Plan, Rules
from jaxboost.learner.xla.scoring import Node, Offer


class Limits(NamedTuple):
    """What the path from the root imposes on a node. Each is None without its constraint."""

    bounds: Array | None  # (2, K)
    open_sets: Array | None  # (sets,) bool: the interaction sets that hold the whole path


class Split(NamedTuple):
    """A node's chosen `Offer`. If it has none, ``feature`` is -1 and the rest is 0."""

    feature: Array
    gain: Array
    threshold: Array
    missing: Array
    categories: Array
    may_swap: Array


def _search_numbers(node: Node, cells: jax.Array, n_values: jax.Array, direction: jax.Array, seed: jax.Array) -> Offer:
    plan, missing = node.plan, cells[0]
    running = jnp.cumsum(cells, axis=0) - missing  # item t sums the bins 1..t
    filled, has_missing = unpack(plan, running)[:, 0], unpack(plan, missing)[0] > 0
    candidates = jnp.stack([running, running + missing])
    is_offered = jnp.arange(len(cells)) > 0
    if plan.random_thresholds:  # from the range of the node's values, and all of them against the missing ones
        low, high = (filled == 0).sum(), (filled < filled[-1]).sum() + has_missing
        drawn = low + (draws.uniform(seed, plan.random_thresholds) * jnp.maximum(high - low, 0)).astype(jnp.int64)
        is_drawn = jnp.zeros(len(cells), bool).at[drawn].set(True, mode="drop")
        is_offered &= is_drawn | (plan.random_thresholds >= n_values - 1)
    gains = jnp.where(is_offered, node.gains(candidates, direction), -jnp.inf)
    missing_left, best = jnp.divmod(gains.argmax(), len(cells))

    # All thresholds from first to last part the node's rows alike.
    first = jnp.maximum((filled < filled[best]).sum(), 1)
    last = jnp.minimum((filled <= filled[best]).sum() - 1, n_values)
    middle, edge = jnp.where(last == n_values, last, (first + last) // 2), jnp.where(missing_left, last, first)
    return Offer(
        gain=gains[missing_left, best],
        cost=jnp.float64(0),
        left=running[best] + missing_left * missing,
        threshold=jnp.where(node.rules.center_thresholds, middle, edge).astype(jnp.int32),
        missing=jnp.where(has_missing, missing_left, UNSEEN).astype(jnp.int32),
        categories=jnp.zeros((2, plan.n_category_words), jnp.uint32),
        may_swap=jnp.array(False),
    )


def _offers(node: Node, features: Features, histogram: jax.Array, directions: jax.Array, number: jax.Array) -> Offer:
    """Every feature's offer, in the order of the bands."""
    offers, first = [], 0
    for band in node.plan.bands:
        cells, histogram = jnp.split(histogram, [band.n_features * band.width])
        members, first = features.in_bands[first : first + band.n_features], first + band.n_features
        arguments = cells.reshape(band.n_features, band.width, -1), features.n_values[members]
        if band.is_categorical:
            offers.append(jax.vmap(partial(search_categories, node))(*arguments))
        else:
            seeds = draws.stream(node.rules.seed, draws.THRESHOLDS, number, members)
            offers.append(jax.vmap(partial(_search_numbers, node))(*arguments, directions[members], seeds))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *offers)


def _allowed(features: Features, rules: Rules, limits: Limits, number: jax.Array) -> jax.Array:
    allowed = features.usable
    if rules.colsample_bytree is not None:
        allowed = draws.subset(draws.stream(rules.seed, draws.TREE_FEATURES), allowed, rules.colsample_bytree)
    if limits.open_sets is not None:
        allowed &= (limits.open_sets[:, None] & features.interactions).any(0)
    if rules.colsample_bynode is not None:
        allowed = draws.subset(draws.stream(rules.seed, draws.NODE_FEATURES, number), allowed, rules.colsample_bynode)
    return allowed


def best_split(
    plan: Plan, features: Features, rules: Rules, histogram: jax.Array, limits: Limits, number: jax.Array
) -> tuple[Split, Limits]:
    """The split of the node with this ``number`` and this (cells, words) ``histogram``, and its children's limits."""
    d, position = len(features.usable), features.position
    node = Node(plan, rules, histogram[: plan.bands[0].width].sum(0), limits.bounds)
    directions = jnp.zeros(d, jnp.int8) if features.monotone is None else features.monotone
    offers = _offers(node, features, histogram, directions, number)
    merit = jnp.where(_allowed(features, rules, limits, number), (offers.gain - offers.cost)[position], -jnp.inf)
    if rules.split_noise is not None:
        merit += rules.split_noise * rules.noise_gain * draws.normal(draws.stream(rules.seed, draws.NOISE, number), d)
    feature = merit.argmax().astype(jnp.int32)
    best, is_split = position[feature], merit[feature] > -jnp.inf
    offer = jax.tree.map(lambda field: jnp.where(is_split, field[best], jnp.zeros((), field.dtype)), offers)
    open_sets = None
    if limits.open_sets is not None:
        open_sets = jnp.stack([limits.open_sets & features.interactions[:, feature]] * 2)
    split = Split(jnp.where(is_split, feature, -1), *(getattr(offer, name) for name in Split._fields[1:]))
    return split, Limits(node.child_bounds(offer.left, is_split * directions[feature]), open_sets)
