"""Find a node's best split. Threads search different panels; the best draft wins, and of equals the first feature."""

import numpy as np

from jaxboost.learner.cpu.sampling import THRESHOLDS, mix, split_noise, uniform
from jaxboost.learner.cpu.state import Scratch, State, scratch_of
from jaxboost.learner.cpu.vectors import BLOCK, gather, is_either, subtract
from jaxboost.learner.gain import GAIN_TOLERANCE
from jaxboost.learner.policy import UNSEEN
from jaxboost.native.jobs import Member
from jaxboost.native.structs import I32, call, call_for_float, callee, helper


@helper
def draft_of(s: State, rank: int, node: int) -> int:
    """The place in the node arrays where one thread keeps its best split for a node."""
    return s.capacity + rank * s.n_slots + s.slot[node]


@helper
def _beats(s: State, merit: float, feature: int, other: int) -> bool:
    return merit > s.merit[other] or (merit == s.merit[other] and feature < s.feature[other])


@helper
def offer(s: State, w: Scratch, node: int, feature: int, planes: I32, plane: int, n: int, bonus: float) -> int:
    """Scan candidates. If one beats this thread's draft, begin a new draft and give its position; else give -1."""
    score, draft = call_for_float(s.scan, s, w, node, feature, planes, plane, n), draft_of(s, w.rank, node)
    gain = (score - s.baseline[node]) * s.gain_unit
    if not (_beats(s, gain + bonus, feature, draft) and gain > max(s.gamma, GAIN_TOLERANCE * abs(s.score[node]))):
        return -1
    best = w.best
    s.merit[draft], s.gain[draft], s.feature[draft] = gain + bonus, gain, feature
    for lane in range(s.n_lanes):
        s.left_sums[draft * s.n_lanes + lane] = planes[lane * plane + best] + w.added[lane]
    return best


@helper
def adopt_best_draft(s: State, node: int) -> None:
    best = node
    for rank in range(s.n_threads):
        draft = draft_of(s, rank, node)
        if _beats(s, s.merit[draft], s.feature[draft], node):
            s.merit[node], s.feature[node], best = s.merit[draft], s.feature[draft], draft
        s.merit[draft] = -np.inf
    s.gain[node], s.threshold[node] = s.gain[best], s.threshold[best]
    s.missing_left[node], s.may_swap[node] = s.missing_left[best], s.may_swap[best]
    for lane in range(s.n_lanes):
        s.left_sums[node * s.n_lanes + lane] = s.left_sums[best * s.n_lanes + lane]
    for i in range(s.n_words):
        s.categories[node * s.n_words + i] = s.categories[best * s.n_words + i]
        s.other_categories[node * s.n_words + i] = s.other_categories[best * s.n_words + i]


@helper
def _span_of(s: State, node: int, feature: int) -> I32:
    return s.spans + 2 * (s.slot[node] * s.n_features + feature)


@helper
def inherited_span(s: State, built: int, feature: int) -> tuple[int, int]:
    """The span of the parent of a node that is summed from its rows, until that feature has been searched."""
    if s.sibling[built] < 0 or not s.tree_features[feature] or s.is_categorical[feature]:
        return 0, s.plane[feature]
    span = _span_of(s, s.sibling[built], feature)
    return span[0], span[1]


@helper
def _narrow_span(span: I32, hessians: I32, first: int, end: int, total: int) -> None:
    """Leave out the blocks at both ends that have no rows. Missing values keep a candidate that has them alone."""
    present = hessians[end - 1]
    while first + BLOCK < end and hessians[first + BLOCK - (present == total)] == 0:
        first += BLOCK
    while end - BLOCK > first and hessians[end - BLOCK - 1] == present:
        end -= BLOCK
    span[0], span[1] = first, end


@helper
def _threshold(s: State, hessians: I32, span: I32, n_values: int, position: int, missing_left: int) -> int:
    """Choose among the thresholds that part the node's rows as the running sum at ``position`` does."""
    first = last = position
    while first > span[0] and hessians[first - 1] == hessians[position]:
        first -= 1
    while last + 1 < span[1] and hessians[last + 1] == hessians[position]:
        last += 1
    first, last = first if hessians[position] else 0, n_values - 1 if last + 1 == span[1] else last
    if not s.center_thresholds:
        return 1 + (last if missing_left else first)
    return n_values if last + 1 == n_values else 1 + (first + last) // 2


@callee
def draw_thresholds(s: State, w: Scratch, node: int, feature: int, planes: I32) -> None:
    """Fill the candidates with thresholds drawn from the range of the node's values."""
    plane, span, n = s.plane[feature], _span_of(s, node, feature), -(-s.random_thresholds // BLOCK) * BLOCK
    first, end = span[0], span[1]
    low, high, present = first, end - BLOCK, planes[end - 1]
    for i in range(BLOCK):
        low += planes[first + i] == 0
        high += planes[end - BLOCK + i] < present
    high += present < s.sums[node * s.n_lanes]  # all values against the missing ones
    stream, position = mix(mix(s.seed, 4 * node + THRESHOLDS), feature), 0
    for i in range(n):
        if i < s.random_thresholds:
            position = min(low + int(uniform(stream, i) * max(high - low, 0)), end - 1)
        w.order[i] = position
    for lane in range(s.n_lanes):
        for start in range(0, n, BLOCK):
            gather(w.candidates + (lane * n + start), planes + lane * plane, w.order + start)


@helper
def _search_numeric(s: State, w: Scratch, node: int, feature: int, planes: I32, bonus: float) -> None:
    plane, span, total = s.plane[feature], _span_of(s, node, feature), s.sums + node * s.n_lanes
    n_values, has_missing = s.bin_offsets[feature + 1] - s.bin_offsets[feature] - 1, planes[span[1] - 1] < total[0]
    candidates, apart, n = planes + span[0], plane, span[1] - span[0]
    if is_drawn := 0 < s.random_thresholds < n_values - 1:
        call(s.draw_thresholds, s, w, node, feature, planes)
        candidates, n = w.candidates, -(-s.random_thresholds // BLOCK) * BLOCK
        apart = n
    for missing_left in range(1 + has_missing):
        for lane in range(s.n_lanes):
            w.added[lane] = missing_left * (total[lane] - planes[lane * plane + span[1] - 1])
        best = offer(s, w, node, feature, candidates, apart, n, bonus)
        if best >= 0:
            draft, position = draft_of(s, w.rank, node), w.order[best] if is_drawn else span[0] + best
            s.threshold[draft] = _threshold(s, planes, span, n_values, position, missing_left)
            s.missing_left[draft] = missing_left if has_missing else UNSEEN


@callee
def search_panel(s: State, w: Scratch, built: int, panel: int) -> None:
    """Search a panel for a node that was summed from its rows, and for its sibling, which is the rest of the parent."""
    sibling, is_restricted = s.sibling[built], s.n_sets > 0 or s.colsample_bynode < 1
    for i in range(s.panel_offsets[panel], s.panel_offsets[panel + 1]):
        feature = s.panel_features[i]
        if not s.tree_features[feature]:
            continue
        own, plane = s.histograms + (s.slot[built] * s.histogram_size + s.first_plane[feature]), s.plane[feature]
        first, end = inherited_span(s, built, feature)
        if first == end:
            span = _span_of(s, built, feature)
            span[0] = span[1] = first
            continue
        for turn in range(1 + (sibling >= 0)):
            node = sibling if turn else built
            planes = s.histograms + (s.slot[node] * s.histogram_size + s.first_plane[feature])
            for lane in range(turn * s.n_lanes):
                for start in range(lane * plane + first, lane * plane + end, BLOCK):
                    subtract(planes + start, own + start)
            if not s.may_split[node]:
                continue
            span, total = _span_of(s, node, feature), s.sums[node * s.n_lanes]
            _narrow_span(span, planes, first, end, total)
            if span[1] - span[0] == BLOCK and is_either(planes + span[0], 0, total):
                span[1] = span[0]  # as in most features of a small node of a sparse table
                continue
            if is_restricted and not s.slot_features[s.slot[node] * s.n_features + feature]:
                continue
            bonus = split_noise(s, node, feature) if s.split_noise else 0.0
            if s.is_categorical[feature]:
                call(s.search_categories, s, w, node, feature, planes, bonus)
            else:
                _search_numeric(s, w, node, feature, planes, bonus)


@callee
def search_builds(s: State, m: Member, task: int) -> None:
    call(s.search_panel, s, scratch_of(s, m), s.builds[task % s.n_builds], task // s.n_builds)
