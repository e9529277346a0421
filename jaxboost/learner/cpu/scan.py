"""Score a list of candidate splits of a node, `BLOCK` at a time.

A scan gets ``planes`` of ``n`` left sums per lane, to which ``w.added`` is added. It fills ``w.scores``, with 0 where a
split is not allowed, and returns the largest. The plain pair of kernels serves a diagonal Hessian without monotone
constraints, and the general pair serves everything.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from jaxboost.learner.cpu.native import F64, I32, callee, helper
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.learner.cpu.vectors import BLOCK, Vectors, keep_if_at_least, largest, load, maximum, repeat, store
from jaxboost.learner.gain import bounded_step, coupling, eliminate, order, pair_score, score_at, shrink, triangle_row

for _formula in (bounded_step, coupling, eliminate, order, pair_score, score_at, shrink, triangle_row):
    register_jitable(_nrt=False, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)(_formula)

TINY = 1e-300  # a child must have rows, whatever min_child_weight is


def vectors_needed(n_outputs: int, n_hessians: int) -> int:
    """The size of ``Scratch.vectors``: a node's bounds, and for each side its Hessian, gradient and value."""
    return 2 * n_outputs + 2 * (n_hessians + 2 * n_outputs)


@helper
def _allowed(s: State, w: Scratch, total: F64, planes: I32, n: int, score: Any, h_left: Any, h_right: Any) -> Any:
    least = max(s.min_child_weight, TINY)
    score = keep_if_at_least(keep_if_at_least(score, h_left, least), h_right, least)
    if s.min_samples_leaf > 1:
        lane = s.n_lanes - 1
        rows = load(planes + lane * n) + w.added[lane]
        score = keep_if_at_least(score, rows, s.min_samples_leaf)
        score = keep_if_at_least(score, total[lane] - rows, s.min_samples_leaf)
    return score


@callee
def scan_plain(s: State, w: Scratch, node: int, feature: int, planes: I32, n: int) -> float:
    n_outputs, unit, added, scores = s.n_outputs, s.unit, w.added, w.scores
    total, reg_lambda, reg_alpha, best = s.sums + node * s.n_lanes, s.reg_lambda, s.reg_alpha, repeat(0.0)
    for i in range(0, n, BLOCK):
        score = h_lefts = h_rights = repeat(0.0)
        for k in range(n_outputs):
            lane = n_outputs + k
            h_left = (load(planes + (k * n + i)) + added[k]) * unit[k]
            g_left = (load(planes + (lane * n + i)) + added[lane]) * unit[lane]
            h_right, g_right = total[k] * unit[k] - h_left, total[lane] * unit[lane] - g_left
            if reg_alpha[k] > 0:
                g_left, g_right = shrink(g_left, reg_alpha[k]), shrink(g_right, reg_alpha[k])
            score = score + pair_score(g_left, h_left + reg_lambda[k], g_right, h_right + reg_lambda[k])
            h_lefts, h_rights = h_lefts + h_left, h_rights + h_right
        score = _allowed(s, w, total, planes + i, n, score, h_lefts, h_rights)
        store(scores + i, score)
        best = maximum(best, score)
    return largest(best)


@callee
def score_plain(s: State, w: Scratch, node: int) -> None:
    """Set the score that a node's splits have to beat."""
    total, score = s.sums + node * s.n_lanes, repeat(0.0)
    for k in range(s.n_outputs):
        g = shrink(repeat(total[s.n_outputs + k] * s.unit[s.n_outputs + k]), s.reg_alpha[k])
        score = score + g * g / (total[k] * s.unit[k] + s.reg_lambda[k])
    s.score[node] = largest(score)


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
    (left, right), best, direction = _sides(s, w, node), repeat(0.0), s.monotone[feature]
    low, high = (left + n_sums, right + n_sums) if direction > 0 else (right + n_sums, left + n_sums)
    for i in range(0, n, BLOCK):
        h_lefts = h_rights = repeat(0.0)
        for lane in range(n_sums):
            left[lane] = (load(planes + (lane * n + i)) + w.added[lane]) * s.unit[lane]
            right[lane] = total[lane] * s.unit[lane] - left[lane]
        for lane in range(k):
            h_lefts, h_rights = h_lefts + left[lane], h_rights + right[lane]
        score = _solve(s, w, left) + _solve(s, w, right)
        if s.is_monotone:
            for j in range(k if direction else 0):
                low[j], high[j], _ = order(low[j], high[j])
            score = _bounded_score(s, left) + _bounded_score(s, right)
        score = _allowed(s, w, total, planes + i, n, score, h_lefts, h_rights)
        store(w.scores + i, score)
        best = maximum(best, score)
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
