"""Search a categorical feature: put its levels in order of their mean step, and scan that order like a number."""

import math

from jaxboost.learner.cpu.native import F64, I32, I64, atomic_write, callee, clear, helper
from jaxboost.learner.cpu.search import offer
from jaxboost.learner.cpu.state import LEFT, RIGHT, UNSEEN, Scratch, State
from jaxboost.learner.cpu.vectors import BLOCK

FEW_LEVELS = 8  # a node with no more levels than this orders them as they are, which is exact for one output
RARE_ROWS = 5.0  # otherwise levels with less curvature than this many average rows move as one,
PRIOR_ROWS = 10.0  # each mean is shrunk to the node's as if by this many rows,
LEVEL_COST = 0.0  # and each level beyond the few costs this many noise_gain when features are compared
POWER_STEPS = 3


def levels_needed(n_bins: int, n_outputs: int) -> int:
    """The size of ``Scratch.levels``: a key per group, the groups' sums, and a direction."""
    return (n_bins + 1) * (1 + 2 * n_outputs) + n_outputs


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
def _project(steps: F64, keys: F64, direction: F64, n: int, k: int) -> None:
    """Set each group's key to its step along the direction in which the groups differ most.

    ``steps`` has 2K numbers a group: its K steps, and its K excess gradients, both scaled as the gain scales them.
    """
    top, top_spread = 0, 0.0
    for j in range(k):
        spread = 0.0
        for i in range(n):
            spread += steps[2 * k * i + j] * steps[2 * k * i + k + j]
        if spread > top_spread:
            top, top_spread = j, spread
    for i in range(n):
        keys[i] = steps[2 * k * i + top]
    for _ in range(POWER_STEPS if k > 1 and top_spread > 0 else 0):
        clear(direction, k)
        for i in range(n):
            for j in range(k):
                direction[j] += keys[i] * steps[2 * k * i + k + j] / top_spread
        for i in range(n):
            keys[i] = 0.0
            for j in range(k):
                keys[i] += direction[j] * steps[2 * k * i + j]


@callee
def search_categories(s: State, w: Scratch, node: int, feature: int, planes: I32, bonus: float) -> None:
    k, plane, total = s.n_outputs, s.plane[feature], s.sums + node * s.n_lanes
    unknown = s.bin_offsets[feature + 1] - s.bin_offsets[feature] - 1  # its rows, if any, must stay on the right
    seen, group_of, groups = w.order, w.order + (unknown + 1), w.order + 2 * (unknown + 1)
    n_seen = 0
    for b in range(unknown):
        seen[n_seen] = b
        n_seen += _bin_sum(s, node, planes, plane, 0, b) > 0

    # A group is one level, or all the rare ones.
    is_many, n_groups, pool = n_seen > FEW_LEVELS, 0, -1
    keys, steps = w.levels, w.levels + (unknown + 1)
    clear(steps, 2 * k * n_seen)
    for i in range(n_seen):
        curvature, group = 0.0, n_groups
        for j in range(k):
            curvature += _bin_sum(s, node, planes, plane, j, seen[i]) * s.unit[j]
        if is_many and curvature < RARE_ROWS * s.row_hess:
            group = pool = n_groups if pool < 0 else pool
        group_of[i], groups[group] = group, group
        n_groups = max(n_groups, group + 1)
        for j in range(2 * k):
            steps[2 * k * group + j] += _bin_sum(s, node, planes, plane, j if j < k else s.n_hessians + j - k, seen[i])
    curvature = 0.0
    for j in range(k):
        curvature += total[j] * s.unit[j]
    prior_share = PRIOR_ROWS * s.row_hess / curvature if is_many else 0.0
    for j in range(k):
        h, g = total[j], total[s.n_hessians + j]
        scale = s.unit[s.n_hessians + j] / math.sqrt(h * s.unit[j] + s.reg_lambda[j])
        for group in range(n_groups):
            sums = steps + (2 * k * group + j)
            sums[k] = (sums[k] - g * sums[0] / h) * scale
            sums[0] = sums[k] / (sums[0] / h + prior_share)
    _project(steps, keys, steps + 2 * k * n_seen, n_groups, k)
    _sort(keys, groups, n_groups)

    rank, n = keys, -(-n_groups // BLOCK) * BLOCK
    for i in range(n_groups):
        rank[groups[i]] = i
    clear(w.candidates, n * s.n_lanes)
    for lane in range(s.n_lanes):
        sums, w.added[lane] = w.candidates + lane * n, 0
        for i in range(n_seen):
            sums[int(rank[group_of[i]])] += _bin_sum(s, node, planes, plane, lane, seen[i])
        for i in range(1, n):
            sums[i] += sums[i - 1]
    bonus -= LEVEL_COST * s.noise_gain * max(n_groups - FEW_LEVELS, 0)
    best = offer(s, w, node, feature, w.candidates, n, bonus)
    if best < 0:
        return

    left, right = s.categories + node * s.n_words, s.other_categories + node * s.n_words
    clear(left, s.n_words)
    clear(right, s.n_words)
    s.threshold[node], s.missing_left[node] = 0, UNSEEN
    s.may_swap[node] = _bin_sum(s, node, planes, plane, 0, unknown) == 0
    for i in range(n_seen):
        code, goes_left = seen[i] - 1, rank[group_of[i]] <= best
        if code < 0:
            s.missing_left[node] = LEFT if goes_left else RIGHT
        else:
            (left if goes_left else right)[code >> 5] |= 1 << (code & 31)
    atomic_write(s.node_locks + node, 0)
