"""Score all the candidate splits of one node at once, with the formulas of `gain`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.learner import gain
from jaxboost.learner.xla.histogram import unpack
from jaxboost.learner.xla.plan import Plan, Rules


class Offer(NamedTuple):
    """One feature's best split of a node."""

    gain: jax.Array  # -inf if it has none
    cost: jax.Array  # taken from the gain when features are compared
    left: jax.Array  # (words,): the sums of the left side
    threshold: jax.Array
    missing: jax.Array
    categories: jax.Array  # (2, category words): the levels that go left, and those that go right
    may_swap: jax.Array  # the two sides may change places


class _Side:
    """The eliminated Newton system of some sums, and its bounded step.

    A diagonal Hessian is a system of one equation, whose arrays have the outputs as their last axis.
    """

    def __init__(self, plan: Plan, rules: Rules, words: jax.Array, bounds: jax.Array | None) -> None:
        k, self._full = plan.n_outputs, plan.full_hessian
        self.lanes = unpack(plan, words)
        sums = self.lanes[..., : len(rules.unit)] * rules.unit
        self.curvature = sums[..., :k].sum(-1)
        self._g = self._entries(gain.shrink(sums[..., -k:], rules.reg_alpha))
        self._h = self._entries(sums[..., :k] + rules.reg_lambda) + list(jnp.unstack(sums[..., k:-k], axis=-1))
        self._score = gain.eliminate(self._g, self._h, len(self._g), self._full)
        self._bounded = bounds is not None
        self.value = list(self._g)
        if bounds is not None:
            lower, upper = map(self._entries, bounds)
            gain.bounded_step(self._g, self._h, self.value, lower, upper, len(self._g), self._full)

    def score(self) -> jax.Array:
        score = gain.score_at(self._g, self._h, self.value, len(self._g), self._full) if self._bounded else self._score
        return score if self._full else score.sum(-1)

    def _entries(self, by_output: jax.Array) -> list[jax.Array]:
        return list(jnp.unstack(by_output, axis=-1)) if self._full else [by_output]


class Node:
    """A node with the sums ``total``, (words,), whose values are within ``bounds``, (2, K) or None."""

    def __init__(self, plan: Plan, rules: Rules, total: jax.Array, bounds: jax.Array | None) -> None:
        self.plan, self.rules, self.total, self._bounds = plan, rules, total, bounds
        self._score = _Side(plan, rules, total, bounds).score()

    def gains(self, left: jax.Array, direction: jax.Array) -> jax.Array:
        """The gain of each split with the left sums ``left``, (..., words), or -inf if it is not allowed."""
        rules, sides = self.rules, self._sides(left)
        for i in range(0 if self._bounds is None else len(sides[0].value)):
            a, b = sides[0].value[i], sides[1].value[i]
            low, high, _ = gain.order(direction * a, direction * b)
            sides[0].value[i] = jnp.where(direction == 0, a, direction * low)
            sides[1].value[i] = jnp.where(direction == 0, b, direction * high)
        gains = sides[0].score() + sides[1].score() - self._score
        allowed = gains > jnp.maximum(rules.gamma, gain.GAIN_TOLERANCE * jnp.abs(self._score))
        for side in sides:
            allowed &= (side.lanes[..., 0] > 0) & (side.curvature >= rules.min_child_weight)
            if self.plan.is_counted:
                allowed &= side.lanes[..., -1] >= rules.min_samples_leaf
        return jnp.where(allowed, gains, -jnp.inf)

    def child_bounds(self, left: jax.Array, direction: jax.Array) -> jax.Array | None:
        """(2, 2, K): the children's bounds, which in a monotone split meet halfway between their values."""
        if self._bounds is None:
            return None
        middle = gain.order(*(jnp.hstack(side.value) for side in self._sides(left)))[2]
        is_moved = direction * jnp.array([[-1, 1], [1, -1]]) > 0
        return jnp.where(is_moved[:, :, None], middle, self._bounds)

    def _sides(self, left: jax.Array) -> list[_Side]:
        return [_Side(self.plan, self.rules, sums, self._bounds) for sums in (left, self.total - left)]
