"""Score a list of candidate splits of a node, `BLOCK` at a time.

A scan gets ``planes`` of ``n`` left sums per lane, to which ``w.added`` is added. It fills ``w.scores``, with -inf
where a split is not allowed, and returns the largest. A split's gain is ``(its score - baseline) * gain_unit``.
The plain pair of kernels serves a diagonal Hessian without monotone constraints; the general pair serves everything.
"""

import functools
from typing import Any

import numpy as np
from numba.extending import register_jitable

from jaxboost.learner.cpu.native import I32, callee, helper
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.learner.cpu.vectors import (
    BLOCK,
    Vectors,
    keep_if_both,
    largest,
    load_sides,
    load_wide_sides,
    maximum,
    narrow,
    repeat,
)
from jaxboost.learner.gain import (
    bounded_step,
    centered_score,
    coupling,
    eliminate,
    order,
    score_at,
    shrink,
    triangle_row,
)

for _formula in (bounded_step, coupling, eliminate, order, centered_score, score_at, shrink, triangle_row):
    register_jitable(_nrt=False, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)(_formula)

TINY = 1e-37  # a child must have rows, whatever min_child_weight is


def vectors_needed(n_outputs: int, n_hessians: int) -> int:
    """The size of ``Scratch.vectors``: a node's bounds, and for each side its Hessian, gradient and value."""
    return 2 * n_outputs + 2 * (n_hessians + 2 * n_outputs)


@helper
def _if_enough_rows(s: State, w: Scratch, node: int, planes: I32, n: int, score: Any) -> Any:
    lane = s.n_lanes - 1
    left, right = load_sides(planes + lane * n, w.added[lane], s.sums[node * s.n_lanes + lane])
    return keep_if_both(score, left, right, s.min_samples_leaf)


@functools.cache
def plain_scan(is_single: bool, is_shared: bool, is_counted: bool) -> Any:
    def scan_plain(s: State, w: Scratch, node: int, feature: int, planes: I32, n: int) -> float:
        """The outputs' scores are added up in float32, each in its own integer units.

        Gradients are taken about the node's own step. That changes all scores by one constant, and keeps them accurate
        where the gain is a tiny part of the node's score.
        """
        n_outputs, first_gradient = 1 if is_single else s.n_outputs, 1 if is_single or is_shared else s.n_outputs
        total, added, centers = s.sums + node * s.n_lanes, w.added, s.centers + node * n_outputs
        scores, best, least = w.scores, narrow(repeat(-np.inf)), max(s.min_child_weight * s.per_curvature, TINY)
        is_running = not is_single and not s.is_categorical[feature] and not s.random_thresholds
        for start in range(0, n, BLOCK):
            if is_running and start and planes[start - 1] == planes[start + BLOCK - 1]:  # no row is in these bins
                scores[start // BLOCK] = narrow(repeat(-np.inf))
                continue
            h_left, h_right = load_sides(planes + start, added[0], total[0])
            score = h_lefts = h_rights = narrow(repeat(0.0))
            for k in range(n_outputs):
                lane, ridge, alpha = first_gradient + k, s.ridge[k], s.alpha[k]
                if not is_single and not is_shared:
                    h_left, h_right = load_sides(planes + (k * n + start), added[k], total[k])
                g_left, g_right = load_sides(planes + (lane * n + start), added[lane], total[lane])
                own = centered_score(g_left, h_left + ridge, g_right, h_right + ridge, centers[k], alpha, alpha > 0)
                if is_single:
                    score, h_lefts, h_rights = own, h_left, h_right
                else:
                    score = score + own * s.worth[k]
                    h_lefts, h_rights = h_lefts + h_left * s.h_worth[k], h_rights + h_right * s.h_worth[k]
            score = keep_if_both(score, h_lefts, h_rights, least)
            if is_counted:
                score = _if_enough_rows(s, w, node, planes + start, n, score)
            best, scores[start // BLOCK] = maximum(best, score), score
        return largest(best)

    return callee(scan_plain, is_single, is_shared, is_counted)


@callee
def score_plain(s: State, w: Scratch, node: int) -> None:
    """Set a node's score, and what a scan gives for a split that gains nothing."""
    total, score, baseline = s.sums + node * s.n_lanes, 0.0, 0.0
    for k in range(s.n_outputs):
        g, h = largest(shrink(repeat(total[s.first_gradient + k]), s.alpha[k])), total[k * s.hessian_step] + s.ridge[k]
        s.centers[node * s.n_outputs + k] = center = g / h
        score += s.worth[k] * g * center
        baseline += s.worth[k] * center * (center * s.ridge[k] - 2 * (total[s.first_gradient + k] - g))
    s.score[node], s.baseline[node] = score * s.gain_unit, baseline


@helper
def _solve(s: State, w: Scratch, side: Vectors) -> Any:
    """Penalise and eliminate the sums in ``side``, and put the bounded step after them. Gives the unbounded score."""
    k, g = s.n_outputs, side + s.n_hessians
    for i in range(k):
        side[i], g[i] = side[i] + s.reg_lambda[i], shrink(g[i], s.reg_alpha[i])
    score = eliminate(g, side, k, s.n_hessians > k)
    if s.is_monotone:
        bounded_step(g, side, g + k, w.vectors, w.vectors + k, k, s.n_hessians > k)
    return score


@helper
def _bounded_score(s: State, side: Vectors) -> Any:
    g = side + s.n_hessians
    return score_at(g, side, g + s.n_outputs, s.n_outputs, s.n_hessians > s.n_outputs)


@helper
def _sides(s: State, w: Scratch, node: int) -> tuple[Vectors, Vectors]:
    """Load a node's bounds, and give the working space of its left and right sides."""
    k = s.n_outputs
    for i in range(2 * k * s.is_monotone):
        w.vectors[i] = repeat(s.bounds[2 * k * node + i])
    return w.vectors + 2 * k, w.vectors + (4 * k + s.n_hessians)


@helper
def _solve_node(s: State, w: Scratch, node: int, side: Vectors) -> Any:
    for lane in range(s.n_hessians + s.n_outputs):
        side[lane] = repeat(s.sums[node * s.n_lanes + lane] * s.unit[lane])
    return _solve(s, w, side)


@callee
def scan_general(s: State, w: Scratch, node: int, feature: int, planes: I32, n: int) -> float:
    k, n_sums, total = s.n_outputs, s.n_hessians + s.n_outputs, s.sums + node * s.n_lanes
    (left, right), best, direction = _sides(s, w, node), narrow(repeat(-np.inf)), s.monotone[feature]
    low, high = (left + n_sums, right + n_sums) if direction > 0 else (right + n_sums, left + n_sums)
    for i in range(0, n, BLOCK):
        h_lefts = h_rights = repeat(0.0)
        for lane in range(n_sums):
            sums = load_wide_sides(planes + (lane * n + i), w.added[lane], total[lane])
            left[lane], right[lane] = sums[0] * s.unit[lane], sums[1] * s.unit[lane]
        for lane in range(k):
            h_lefts, h_rights = h_lefts + left[lane], h_rights + right[lane]
        score = _solve(s, w, left) + _solve(s, w, right)
        if s.is_monotone:
            for j in range(k if direction else 0):
                low[j], high[j], _ = order(low[j], high[j])
            score = _bounded_score(s, left) + _bounded_score(s, right)
        score = keep_if_both(score, h_lefts, h_rights, max(s.min_child_weight, TINY / s.per_curvature))
        gain = narrow((score - s.score[node]) * (1 / s.gain_unit))
        if s.min_samples_leaf > 1:
            gain = _if_enough_rows(s, w, node, planes + i, n, gain)
        w.scores[i // BLOCK] = gain
        best = maximum(best, gain)
    return largest(best)


@callee
def score_general(s: State, w: Scratch, node: int) -> None:
    """Set a node's bounds, which meet its sibling's halfway between their values, and its score."""
    k, parent = s.n_outputs, s.parent[node]
    bounds = s.bounds + 2 * k * node
    for i in range(2 * k * s.is_monotone):
        bounds[i] = s.bounds[2 * k * parent + i] if node else -np.inf if i < k else np.inf
    left, right = _sides(s, w, node)
    direction = s.monotone[s.feature[parent]] if node else 0
    if direction:
        _solve_node(s, w, s.left[parent], left)
        _solve_node(s, w, s.right[parent], right)
        is_low = (direction > 0) == (node == s.left[parent])
        for i in range(k):
            bounds[k * is_low + i] = largest(order(left[s.n_hessians + k + i], right[s.n_hessians + k + i])[2])
        _sides(s, w, node)
    score = _solve_node(s, w, node, left)
    s.score[node] = largest(_bounded_score(s, left) if s.is_monotone else score)
