"""Search a categorical feature: every subset of a few levels, or the cuts of many levels sorted by their mean step.

Missing values count as a level. The bin of unknown levels is in no subset, so its rows, if it has any, go right.
"""

import math

from jaxboost.learner.cpu.search import draft_of, offer
from jaxboost.learner.cpu.state import Scratch, State
from jaxboost.learner.cpu.vectors import BLOCK
from jaxboost.learner.policy import (
    DOUBT_ALLOWED,
    FEW_LEVELS,
    LEFT,
    LEVEL_COST,
    NOISE_SPREAD,
    POWER_STEPS,
    PRIOR_ROWS,
    RARE_ROWS,
    RIGHT,
    UNSEEN,
)
from jaxboost.native.structs import F64, I32, I64, callee, clear, helper

RARE = -1  # stands for the rare levels in a list of bins


def levels_needed(n_bins: int, n_outputs: int) -> int:
    """The size of ``Scratch.levels``: per bin a curvature, a key and two numbers an output; then a direction."""
    return n_bins * (2 + 2 * n_outputs) + n_outputs


@helper
def _bin_sum(s: State, node: int, planes: I32, plane: int, lane: int, b: int) -> int:
    sums = planes + lane * plane
    return s.sums[node * s.n_lanes + lane] - sums[plane - 1] if b == 0 else sums[b - 1] - (sums[b - 2] if b > 1 else 0)


@helper
def _sort(keys: F64, items: I64, n: int) -> None:
    """Shell sort of ``items`` by ``keys``."""
    gap = n
    while gap > 1:
        gap = 1 if gap < 12 else gap * 3 // 8 | 1
        for i in range(gap, n):
            key, item, j = keys[i], items[i], i
            while j >= gap and keys[j - gap] > key:
                keys[j], items[j] = keys[j - gap], items[j - gap]
                j -= gap
            keys[j], items[j] = key, item


@helper
def _refine_keys(keys: F64, steps: F64, excess: F64, direction: F64, n: int, k: int, size: float) -> None:
    """Turn one output's steps into the steps along the direction in which levels differ most, by power iteration."""
    for _ in range(POWER_STEPS):
        clear(direction, k)
        for i in range(n):
            for j in range(k):
                direction[j] += keys[i] * excess[j * n + i] / size
        clear(keys, n)
        for j in range(k):
            for i in range(n):
                keys[i] += direction[j] * steps[j * n + i]


@helper
def _set_keys(s: State, node: int, planes: I32, plane: int, levels: I64, n: int, keys: F64, prior: float) -> float:
    """Set each level's key to its shrunken step. Gives the gain of a leaf for every level."""
    k, total = s.n_outputs, s.sums + node * s.n_lanes
    steps, excess, spread, top, top_spread = keys + n, keys + (k + 1) * n, 0.0, 0, 0.0
    for j in range(k):
        h_lane, g_lane = j * s.hessian_step, s.first_gradient + j
        h, g, shrunken_spread = total[h_lane], total[g_lane], 0.0
        scale = s.unit[s.n_hessians + j] / math.sqrt(h * s.unit[j] + s.reg_lambda[j])
        for i in range(n):
            share = _bin_sum(s, node, planes, plane, h_lane, levels[i]) / h
            extra = (_bin_sum(s, node, planes, plane, g_lane, levels[i]) - g * share) * scale
            excess[j * n + i], steps[j * n + i] = extra, extra / (share + prior)
            spread += extra * extra / share
            shrunken_spread += extra * steps[j * n + i]
        if shrunken_spread > top_spread:
            top, top_spread = j, shrunken_spread
    for i in range(n):
        keys[i] = steps[top * n + i]
    if k > 1 and top_spread > 0:
        _refine_keys(keys, steps, excess, excess + k * n, n, k, top_spread)
    return spread


@helper
def _list_cuts(s: State, w: Scratch, node: int, planes: I32, plane: int, unknown: int, n_seen: int) -> int:
    """Sort the levels into ``w.order``, and make each cut of it a candidate. Gives their number."""
    levels, curvatures, keys, total = w.order, w.levels, w.levels + unknown, s.sums + node * s.n_lanes
    n, curvature, prior, rare = 0, 0.0, PRIOR_ROWS * s.row_hess, RARE_ROWS * s.row_hess
    clear(curvatures, unknown)
    for j in range(s.n_outputs):
        curvature += total[j * s.hessian_step] * s.unit[j]
        for b in range(unknown):
            curvatures[b] += _bin_sum(s, node, planes, plane, j * s.hessian_step, b) * s.unit[j]
    for b in range(unknown):
        levels[n] = b
        n += curvatures[b] > rare
    spread = _set_keys(s, node, planes, plane, levels, n, keys, prior / curvature)
    allowed = DOUBT_ALLOWED * max(1.0, spread / (NOISE_SPREAD * s.noise_gain * max(n - 1, 1))) ** 2
    if n < n_seen:
        levels[n], keys[n] = RARE, 0.0
        n += 1
    _sort(keys, levels, n)

    size, doubt = -(-n // BLOCK) * BLOCK, 0.0
    clear(w.candidates, size * s.n_lanes)
    for i in range(n):
        doubt += 0.0 if levels[i] == RARE else prior / (prior + curvatures[levels[i]])
        keys[i] = doubt
    for lane in range(s.n_lanes):
        left, rest = 0, total[lane] - _bin_sum(s, node, planes, plane, lane, unknown)
        for i in range(n):
            rest -= 0 if levels[i] == RARE else _bin_sum(s, node, planes, plane, lane, levels[i])
        for i in range(n):
            left += rest if levels[i] == RARE else _bin_sum(s, node, planes, plane, lane, levels[i])
            w.candidates[lane * size + i] = left if min(keys[i], doubt - keys[i]) <= allowed else 0
    return n


@helper
def _list_subsets(s: State, w: Scratch, node: int, planes: I32, plane: int, n_levels: int) -> int:
    """Candidate i has the levels of ``w.order`` at the bits of i. Gives the number of candidates."""
    size = max(1 << n_levels, BLOCK)
    clear(w.candidates, size * s.n_lanes)
    for lane in range(s.n_lanes):
        sums = w.candidates + lane * size
        for bit in range(n_levels):
            level = _bin_sum(s, node, planes, plane, lane, w.order[bit])
            for i in range(1 << bit):
                sums[(1 << bit) + i] = sums[i] + level
    return size


@helper
def _record_sides(s: State, node: int, draft: int, planes: I32, plane: int, unknown: int, goes_left: F64) -> None:
    left, right = s.categories + draft * s.n_words, s.other_categories + draft * s.n_words
    clear(left, s.n_words)
    clear(right, s.n_words)
    s.threshold[draft], s.missing_left[draft] = 0, UNSEEN
    if _bin_sum(s, node, planes, plane, 0, 0):
        s.missing_left[draft] = LEFT if goes_left[0] else RIGHT
    for code in range(unknown - 1):
        is_seen = _bin_sum(s, node, planes, plane, 0, code + 1) > 0
        (left if goes_left[code + 1] else right)[code >> 5] |= is_seen << (code & 31)


@callee
def search_categories(s: State, w: Scratch, node: int, feature: int, planes: I32, bonus: float) -> None:
    plane, unknown, n_seen = s.plane[feature], s.bin_offsets[feature + 1] - s.bin_offsets[feature] - 1, 0
    may_swap = _bin_sum(s, node, planes, plane, 0, unknown) == 0
    for b in range(unknown):
        w.order[n_seen] = b
        n_seen += _bin_sum(s, node, planes, plane, 0, b) > 0
    is_few = n_seen <= FEW_LEVELS
    if is_few:
        n = n_seen - may_swap  # a subset and its complement are one split, so the last level can stay right
        size = _list_subsets(s, w, node, planes, plane, max(n, 0))
    else:
        n = _list_cuts(s, w, node, planes, plane, unknown, n_seen)
        size = -(-n // BLOCK) * BLOCK
    clear(w.added, s.n_lanes)
    bonus -= LEVEL_COST * s.noise_gain * min(max(n - 1, 0), FEW_LEVELS)
    best = offer(s, w, node, feature, w.candidates, size, size, bonus)
    if best < 0:
        return
    goes_left, rare_go_left = w.levels, False
    for i in range(0 if is_few else best + 1):
        rare_go_left |= w.order[i] == RARE
    for b in range(unknown):
        goes_left[b] = rare_go_left
    for i in range(n):
        if w.order[i] != RARE:
            goes_left[w.order[i]] = best >> i & 1 if is_few else int(i <= best)
    draft = draft_of(s, w.rank, node)
    _record_sides(s, node, draft, planes, plane, unknown, goes_left)
    s.may_swap[draft] = may_swap
