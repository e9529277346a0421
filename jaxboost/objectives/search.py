"""Many line searches at once, one per leaf, with no scale assumed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.learner.interface import Array
from jaxboost.objectives.programs import ByRow, fused

_MOST_TRIALS = 48


class _Bracket(NamedTuple):
    t: Array  # the next trial
    low: Array
    low_value: Array
    low_slope: Array
    high: Array
    high_slope: Array
    done: Array
    best: Array


def line_search(
    evaluate: Callable[[Array], tuple[Array, Array]],
    value: Array,
    slope: Array,
    smallest: Array,
    tolerance: float,
    n_trials: int | None = None,
) -> Array:
    """Minimise several functions of t >= 0, starting from t = 1.

    Each keeps a bracket: ``low`` still descends, and ``high`` is past the minimum, above ``low``, or outside the
    loss's domain. An open bracket is widened in ever longer strides, and a closed one is cut by the secant.

    Args:
        evaluate: maps every t to the functions' values and slopes.
        value: the values at 0.
        slope: the slopes at 0.
        smallest: a t below this counts as 0.
        tolerance: the relative precision in t. Above 0.1, a bracket within a factor of 4 is interpolated.
        n_trials: make exactly this many trials, so that a device never has to report back.
    """
    bracket = _opened(slope, value)
    for trial in range(n_trials or _MOST_TRIALS):
        narrow, stride = 3.0 if tolerance > 0.1 and trial >= 2 else tolerance, 2.0 ** min(2**trial, 16)
        margin = 0.5 if trial % 3 == 2 else 0.1  # the secant alone can creep
        rules = np.array([tolerance, narrow, stride, margin])
        bracket = _Bracket(*_narrowed((slope, smallest, *evaluate(bracket.t), *bracket), (rules,)))
        if n_trials is None and bracket.done.all():
            break
    return bracket.best


@fused
def _opened(slope: Array, value: Array) -> _Bracket:
    zeros, descends = slope.__array_namespace__().zeros_like(slope), slope < 0
    return _Bracket(zeros + descends, zeros, value, slope, zeros + float("inf"), zeros + float("nan"), ~descends, zeros)


@ByRow
def _narrowed(by_search: Sequence[Array], shared: Sequence[Array]) -> _Bracket:
    """Take in the value and the slope that were found at the trial, and choose the next."""
    slope, smallest, new_value, new_slope, t, low, low_value, low_slope, high, high_slope, done, best = by_search
    xp, (tolerance, narrow, stride, margin) = slope.__array_namespace__(), shared[0]
    # Rounding in a sum of large terms must not pass for a rise.
    higher = ~(xp.isfinite(new_value) & (new_value <= low_value + 1e-13 * xp.abs(low_value)))
    past = higher | ~(new_slope < 0)
    ahead = t + (t - low) * new_slope / (low_slope - new_slope)
    high = xp.where(past, t, high)
    high_slope = xp.where(past, xp.where(new_slope >= 0, new_slope, xp.nan), high_slope)
    low, low_value = xp.where(past, low, t), xp.where(past, low_value, new_value)
    low_slope = xp.where(past, low_slope, new_slope)

    closed, width = high < xp.inf, high - low
    crossing = low + width * low_slope / (low_slope - high_slope)
    root = xp.where(closed, xp.where(crossing >= low, crossing, low), xp.where(ahead >= t, ahead, xp.inf))
    near = ~higher & (xp.abs(root - t) <= tolerance * t) & (xp.abs(new_slope) <= -0.5 * slope)
    # Far past its minimum a redescending loss is flat again, which must not pass for the bottom.
    near &= ~past | (t <= 4 * low) | ((t == 1) & (new_value < low_value))
    best = xp.where(done, best, xp.where(near | (closed & (low > 0)), root, low))
    done = done | near | (width <= narrow * low) | (high <= smallest)

    outward = xp.minimum(xp.maximum(root, t * xp.maximum(1.25, stride / 2)), t * 4 * stride)
    inward = xp.maximum(xp.minimum(root, high * xp.minimum(0.9, 2 / stride)), high / (4 * stride))
    cut = xp.minimum(xp.maximum(root, low + margin * width), high - margin * width)
    inside = xp.where(low == 0, inward, xp.where(high > 8 * low, xp.sqrt(low * high), cut))
    t = xp.where(done, best, xp.where(closed, inside, outward))
    return _Bracket(t, low, low_value, low_slope, high, high_slope, done, best)
