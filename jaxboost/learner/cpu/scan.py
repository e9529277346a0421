"""Score a list of candidate splits of a node, `BLOCK` at a time.

A scan gets ``n`` left sums per lane, in ``planes`` that are ``plane`` apart, and adds ``w.added`` to them. It returns
the largest score, or -inf if no split is allowed, and sets ``w.best``. The gain is ``(score - baseline) * gain_unit``.
The plain pair of kernels serves a diagonal Hessian without monotone constraints; the general pair serves everything.
"""

import functools
from typing import Any

import numpy as np
from numba.extending import register_jitable

from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.learner.cpu.vectors import (
    BLOCK,
    Vectors,
    keep_best,
    keep_if_both,
    largest,
    load_sides,
    load_wide_sides,
    narrow,
    positions_of,
    repeat,
)
from jaxboost.learner.gain import (
    bounded_step,
    centered_square,
    coupling,
    eliminate,
    order,
    pair_score,
    score_at,
    shrink,
    triangle_row,
)
from jaxboost.native.structs import I32, callee, helper

for _formula in (bounded_step, coupling, eliminate, order, centered_square, pair_score, score_at, shrink, triangle_row):
    register_jitable(_nrt=False, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)(_formula)

UNROLLED_OUTPUTS = 3  # up to here, each number of outputs has a scan of its own
TINY = 1e-37  # a child must have rows, whatever min_child_weight is


def vectors_needed(n_outputs: int, n_hessians: int) -> int:
    """The size of ``Scratch.vectors``: a node's bounds, and for each side its Hessian, gradient and value."""
    return 2 * n_outputs + 2 * (n_hessians + 2 * n_outputs)


@helper
def _if_enough_rows(s: State, w: Scratch, node: int, planes: I32, plane: int, score: Any) -> Any:
    lane = s.n_lanes - 1
    left, right = load_sides(planes + lane * plane, w.added[lane], s.sums[node * s.n_lanes + lane])
    return keep_if_both(score, left, right, s.min_samples_leaf)


@helper
def _winner(w: Scratch, best: Any, starts: Any) -> float:
    score = largest(best)
    w.best = int(-largest(positions_of(best, starts, score)))
    return score


@functools.cache
def plain_scan(fixed: int, is_shared: bool, is_counted: bool) -> Any:
    """For a ``fixed`` number of outputs, or any if 0. If ``is_shared`` they have one Hessian and one ridge."""
    is_single = fixed == 1

    def scan_plain(s: State, w: Scratch, node: int, feature: int, planes: I32, plane: int, n: int) -> float:
        """The outputs' scores are added up in float32, each in its own integer units.

        Gradients are taken about the node's own step. That changes all scores by one constant, and keeps them accurate
        where the gain is a tiny part of the node's score.
        """
        n_outputs, first_gradient = fixed if fixed else s.n_outputs, 1 if is_shared else s.n_outputs
        total, added, centers = s.sums + node * s.n_lanes, w.added, s.centers + node * n_outputs
        best, least = narrow(repeat(-np.inf)), max(s.min_child_weight * s.per_curvature, TINY)
        is_running = not fixed and not s.is_categorical[feature] and not s.random_thresholds
        h_worth, ridges, alphas, worth, has_alpha = 0.0, s.ridge, s.alpha, s.worth, s.has_alpha
        for k in range(n_outputs if is_shared else 0):
            h_worth += s.h_worth[k]
        least = max(least / h_worth, TINY) if is_shared else least
        starts = here = narrow(repeat(-BLOCK))
        for start in range(0, n, BLOCK):
            here = here + BLOCK
            if is_running and start and planes[start - 1] == planes[start + BLOCK - 1]:  # no row is in these bins
                continue
            h_lefts, h_rights = load_sides(planes + start, added[0], total[0])
            h_left, h_right = h_lefts + ridges[0], h_rights + ridges[0]
            score = lefts = rights = narrow(repeat(0.0))
            if not is_shared:
                h_lefts = h_rights = score
            for k in range(n_outputs):
                lane, alpha = first_gradient + k, alphas[k]
                if not is_shared:
                    h_left, h_right = load_sides(planes + (k * plane + start), added[k], total[k])
                    h_lefts, h_rights = h_lefts + h_left * s.h_worth[k], h_rights + h_right * s.h_worth[k]
                    h_left, h_right = h_left + ridges[k], h_right + ridges[k]
                g_left, g_right = load_sides(planes + (lane * plane + start), added[lane], total[lane])
                left = centered_square(g_left, h_left, centers[k], alpha, has_alpha)
                right = centered_square(g_right, h_right, centers[k], alpha, has_alpha)
                if is_single:
                    lefts, rights = left, right
                elif is_shared:
                    lefts, rights = lefts + left * worth[k], rights + right * worth[k]
                else:
                    score = score + pair_score(left, h_left, right, h_right) * worth[k]
            score = pair_score(lefts, h_left, rights, h_right) if is_shared else score
            score = keep_if_both(score, h_lefts, h_rights, least)
            if is_counted:
                score = _if_enough_rows(s, w, node, planes + start, plane, score)
            best, starts = keep_best(best, starts, score, here)
        return _winner(w, best, starts)

    return callee(scan_plain, fixed, is_shared, is_counted)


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
def scan_general(s: State, w: Scratch, node: int, feature: int, planes: I32, plane: int, n: int) -> float:
    k, n_sums, total = s.n_outputs, s.n_hessians + s.n_outputs, s.sums + node * s.n_lanes
    (left, right), best, direction = _sides(s, w, node), narrow(repeat(-np.inf)), s.monotone[feature]
    low, high = (left + n_sums, right + n_sums) if direction > 0 else (right + n_sums, left + n_sums)
    starts = narrow(repeat(0.0))
    for i in range(0, n, BLOCK):
        h_lefts = h_rights = repeat(0.0)
        for lane in range(n_sums):
            sums = load_wide_sides(planes + (lane * plane + i), w.added[lane], total[lane])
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
            gain = _if_enough_rows(s, w, node, planes + i, plane, gain)
        best, starts = keep_best(best, starts, gain, i)
    return _winner(w, best, starts)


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
