"""Solve a tree's `Leaves` on the true loss, with passes over the rows."""

from typing import Any

import numpy as np

from jaxboost.learner.interface import Array
from jaxboost.objectives.leaves import Leaves
from jaxboost.objectives.passes import Dials
from jaxboost.objectives.programs import fused
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.search import line_search

_DEVICE_TRIALS = 8


@fused
def _penalised(sums: Array, values: Array, ridge: Array, alpha: float, radius: Array, moves: Array) -> Any:
    """Each leaf's objective and its gradient at ``values``, from the sums of a probe there."""
    xp = sums.__array_namespace__()
    inner = xp.minimum(xp.maximum(values, -radius), radius)
    penalty = (ridge * inner * (values - inner / 2) + alpha * xp.abs(values)).sum(1)
    return sums[:, 0] + penalty, (sums[:, 1:] + ridge * inner + alpha * xp.sign(values)) * moves


def searched(
    leaves: Leaves, scores: Scores, leaf: Array, dials: Dials, tolerance: float, n_directions: int, by_value: bool
) -> tuple[Array, Array]:
    """Line-search the loss along conjugate directions. Returns the values, and their length in Newton steps.

    Independent rows give each leaf its own search, and coupled rows give the tree one. Without ``by_value`` only
    slopes steer it, as when g is capped.
    """
    xp = leaves.xp

    def per_search(by_leaf: Array) -> Array:
        return by_leaf.sum(keepdims=True) if scores.loss.coupled else by_leaf

    def measure(values: Array) -> tuple[Array, Array]:
        sums = scores.probe(Move(leaf, values), dials)
        value, grad = _penalised(sums, values, leaves.ridge, leaves.alpha, leaves.radius, leaves.moves)
        value = per_search(value)
        return value if by_value else 0 * value, grad

    def along(start: Array, direction: Array, value: Array, grad: Array) -> Array:
        def evaluate(t: Array) -> tuple[Array, Array]:
            value, grad = measure(start + t[:, None] * direction)
            return value, per_search((grad * direction).sum(1))

        slope = per_search((grad * direction).sum(1))
        smallest = 1 / per_search(xp.abs(direction / dials.nudge).sum(1))
        value = xp.where(xp.isfinite(value), value, xp.inf)
        return line_search(evaluate, value, slope, smallest, tolerance, None if xp is np else _DEVICE_TRIALS)

    grad, values = leaves.grad, xp.zeros_like(leaves.grad)
    direction = step = leaves.newton()
    multiple = along(values, direction, measure(values)[0], grad + leaves.alpha * xp.sign(direction))
    values = multiple[:, None] * direction
    first = per_search((leaves.grad * values).sum(1))
    for _ in range(n_directions - 1):
        old_grad, old_step, (value, grad) = grad, step, measure(values)
        step = leaves.newton(grad)
        new, old = (per_search(each.sum(1)) for each in ((grad - old_grad) * step, old_grad * old_step))
        direction = step + xp.where(old < 0, xp.maximum(new / old, 0.0), 0.0)[:, None] * direction  # Polak-Ribiere
        values = values + along(values, direction, value, grad)[:, None] * direction
    # Where the later directions gain most, the Newton step points the wrong way, whatever its length.
    astray = per_search((leaves.grad * values).sum(1)) < 2 * first
    return values, xp.where(astray, 10 * xp.maximum(multiple, 1.0), multiple) * xp.ones(len(values))


def changes(scores: Scores, move: Move, dials: Dials) -> Array:
    """(m,): how much each leaf's true loss changes. Only for independent rows."""
    xp, plain = move.values.__array_namespace__(), dials._replace(pull=0 * dials.pull)
    after, before = (scores.probe(Move(move.leaf, w), plain)[:, 0] for w in (move.values, 0 * move.values))
    return xp.where(xp.isfinite(after), after - before, xp.inf)
