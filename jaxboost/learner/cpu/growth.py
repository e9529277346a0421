"""The leader's loop: take a batch of open nodes, split their rows, sum and search their children, and repeat.

A batch is a level in depth-wise growth, as far as the pool of histograms allows, and one node in best-first growth.
"""

import numpy as np

from jaxboost.learner.cpu.quantise import choose_units
from jaxboost.learner.cpu.sampling import TREE_FEATURES, sample_features
from jaxboost.learner.cpu.search import adopt_best_draft
from jaxboost.learner.cpu.state import DONE, FINISH, OUT_OF_NODES, SEARCH, START, State, scratch_of
from jaxboost.learner.policy import UNSEEN
from jaxboost.native.jobs import MIN_SHARED_CYCLES, Member, run_job
from jaxboost.native.structs import call, callee, clear, helper

TASKS_PER_THREAD = 8
# A piece must take so many cycles for each number of the histogram that it is added to: to give a thread work, or to
# follow the other nodes through the rows.
PIECE_COST, STRETCH_COST = 2, 8
STRETCH_SHARDS = 3  # rows that stay in the last cache while the nodes of a batch, which share its lines, take turns


@helper
def _precedes(s: State, a: int, b: int) -> bool:
    return s.priority[a] > s.priority[b] or (s.priority[a] == s.priority[b] and a < b)


@helper
def _push(s: State, node: int) -> None:
    queue, at = s.queue, s.queue_size
    s.queue_size += 1
    while at > 0 and _precedes(s, node, queue[(at - 1) >> 1]):
        queue[at] = queue[(at - 1) >> 1]
        at = (at - 1) >> 1
    queue[at] = node


@helper
def _pop(s: State) -> int:
    s.queue_size -= 1
    queue, size, at = s.queue, s.queue_size, 0
    first, last = queue[0], queue[size]
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and _precedes(s, queue[child + 1], queue[child])
        if _precedes(s, last, queue[child]):
            break
        queue[at], at = queue[child], child
    queue[at] = last
    return first


@helper
def _release(s: State, node: int) -> None:
    if s.slot[node] >= 0:
        s.slot_owner[s.slot[node]], s.slot[node] = -1, -1


@helper
def _plan_build(s: State, node: int, sibling: int) -> None:
    """Give a node a free histogram, or else that of the waiting node that is least urgent, and have it summed."""
    slot = 0
    for other in range(s.n_slots):
        if s.slot_owner[other] < 0:
            slot = other
            break
        if s.priority[s.slot_owner[other]] < s.priority[s.slot_owner[slot]]:
            slot = other
    if s.slot_owner[slot] >= 0:
        _release(s, s.slot_owner[slot])
    s.slot_owner[slot], s.slot[node], s.sibling[node], s.builds[s.n_builds] = node, slot, sibling, node
    s.n_builds += 1


@helper
def _add_node(s: State, parent: int, is_right: int) -> int:
    node, lanes, curvature = s.n_nodes, s.n_lanes, 0.0
    s.n_nodes += 1
    s.left[node] = s.right[node] = s.feature[node] = s.slot[node] = -1
    s.parent[node], s.depth[node] = parent, s.depth[parent] + 1 if node else 0
    s.merit[node], s.priority[node], s.is_parted[node] = -np.inf, np.inf, 0
    sums, left = s.sums + node * lanes, s.left_sums + parent * lanes
    for lane in range(lanes):
        sums[lane] = 0 if node == 0 else s.sums[parent * lanes + lane] - left[lane] if is_right else left[lane]
    for k in range(s.n_outputs):
        curvature += sums[k * s.hessian_step] * s.unit[k]
    has_rows = s.min_samples_leaf == 1 or sums[lanes - 1] >= 2 * s.min_samples_leaf
    is_heavy = node == 0 or (has_rows and curvature >= 2 * s.min_child_weight)
    s.may_split[node] = is_heavy and s.depth[node] < s.max_depth
    return node


@helper
def _count(s: State, node: int) -> int:
    """Count a node's rows in this process."""
    count = 0
    for shard in range(s.n_shards):
        count += s.segment_size[shard * s.capacity + node]
    s.count[node] = count
    return count


@callee
def split_batch(s: State, m: Member) -> None:
    """Split the most urgent nodes, and plan the histograms of their children."""
    s.batch_size = n_rows = 0
    while s.queue_size and s.batch_size < s.max_batch and s.n_nodes + 2 <= s.capacity:
        node = _pop(s)
        s.priority[node] = np.inf
        s.left[node] = left = _add_node(s, node, 0)
        s.right[node] = right = _add_node(s, node, 1)
        call(s.score_node, s, scratch_of(s, m), left)
        call(s.score_node, s, scratch_of(s, m), right)
        if (s.may_split[left] or s.may_split[right]) and s.n_nodes < 2 * s.max_leaves - 1:
            s.batch[s.batch_size], s.is_parted[node] = node, 1
            s.batch_size += 1
            n_rows += s.count[node]
        else:
            _release(s, node)
    s.batch_chunks = min(s.batch_size, -(-2 * m.n_threads // s.n_shards))
    run_job(s, m, s.partition_batch, s.n_shards * s.batch_chunks, 3 * n_rows)

    for i in range(s.batch_size):
        node = s.batch[i]
        small, large, slot = s.left[node], s.right[node], s.slot[node]
        is_swapped = _count(s, small) > _count(s, large)
        if s.is_distributed:  # counts are local, and all processes must choose alike
            is_swapped = s.sums[small * s.n_lanes] > s.sums[large * s.n_lanes]
        if is_swapped:
            small, large = large, small
        if slot >= 0 and s.may_split[large]:
            s.slot_owner[slot], s.slot[large], s.slot[node] = large, slot, -1
            _plan_build(s, small, large)
            continue
        _release(s, node)
        for child in range(s.left[node], s.left[node] + 2):
            if s.may_split[child]:
                _plan_build(s, child, -1)


@helper
def _build(s: State, m: Member) -> None:
    """Sum the planned histograms, in pieces that keep all threads busy and their rows in the cache."""
    n_rows, n_builds, n_shards, n_threads = 0, s.n_builds, s.n_shards, m.n_threads
    for i in range(n_builds):
        n_rows += s.count[s.builds[i]]
        if s.n_sets or s.colsample_bynode < 1:
            call(s.choose_features, s, s.builds[i])
            if s.sibling[s.builds[i]] >= 0:
                call(s.choose_features, s, s.sibling[s.builds[i]])
    # Threads keep to their own rows or to their own panels, whichever leaves less memory to pass between their caches.
    s.by_rows = s.n_panels < n_threads or n_rows * (s.width + 1) > 2 * n_builds * s.histogram_size
    wanted = TASKS_PER_THREAD * n_threads if n_threads > 1 and s.by_rows else 0
    for i in range(n_builds):
        count = s.count[s.builds[i]]
        parts = -(-wanted * count // max(n_rows * s.n_panels * n_threads, 1)) * n_threads
        parts = min(parts, count * s.row_cost // (PIECE_COST * s.histogram_size + MIN_SHARED_CYCLES), n_shards)
        if n_builds > 1 and s.by_rows:
            affordable = count * s.row_cost // (STRETCH_COST * s.histogram_size + MIN_SHARED_CYCLES)
            parts = max(parts, min(n_shards // STRETCH_SHARDS, affordable))
        s.n_pieces[s.builds[i]] = max(parts - parts % n_threads if parts > n_threads else parts, 1)
    s.n_build_pieces = 0
    for shard in range(n_shards):
        for i in range(n_builds):
            parts = s.n_pieces[s.builds[i]]
            part = -(-shard * parts // n_shards) if parts > 1 else 0
            if shard == (n_shards * part // parts if parts > 1 else n_shards * i // n_builds):
                piece = s.pieces + 3 * s.n_build_pieces
                piece[0], piece[1], piece[2] = s.builds[i], n_shards * part // parts, n_shards * (part + 1) // parts
                s.n_build_pieces += 1
    run_job(s, m, s.build_piece, s.n_build_pieces * s.n_panels, n_rows * s.row_cost + 2 * n_builds * s.histogram_size)


@helper
def _enqueue(s: State, node: int) -> None:
    """Queue a node that was searched, if it has a split. Its histogram is of use only if its children are searched."""
    adopt_best_draft(s, node)
    if s.feature[node] >= 0:
        s.priority[node] = s.gain[node] if s.best_first else s.depth[node]
        _push(s, node)
    if s.feature[node] < 0 or s.depth[node] + 1 == s.max_depth:
        _release(s, node)


@callee
def start_tree(s: State, m: Member) -> None:
    choose_units(s)
    sample_features(s, s.usable, s.tree_features, s.colsample_bytree, TREE_FEATURES)
    run_job(s, m, s.quantise, s.n_shards, 2 * s.n_rows * s.width)
    s.n_nodes = s.queue_size = s.n_builds = 0
    for slot in range(s.n_slots):
        s.slot_owner[slot] = -1
    root = _add_node(s, 0, 0)
    _count(s, root)
    _plan_build(s, root, -1)


@callee
def count_rows(s: State, m: Member) -> None:
    """Label the sampled rows, and give each node their number and weight."""
    run_job(s, m, s.label_shard, s.n_shards, 4 * s.n_rows)
    for node in range(s.n_nodes - 1, -1, -1):
        s.weight[node] = _count(s, node)
        if s.left[node] >= 0:
            s.weight[node] = s.weight[s.left[node]] + s.weight[s.right[node]]
        elif s.is_weighted:
            s.weight[node] = 0.0
            for shard in range(s.n_shards):
                s.weight[node] += s.segment_weight[shard * s.capacity + node]


@callee
def finish_tree(s: State, m: Member) -> None:
    """Send what a node never saw to its heavier child, and route the rows outside the sample."""
    for node in range(s.n_nodes):
        left, right, words = s.left[node], s.right[node], s.categories + node * s.n_words
        if left < 0:
            s.feature[node], s.threshold[node], s.missing_left[node], s.gain[node] = -1, 0, 0, 0.0
            clear(words, s.n_words)
            continue
        left_is_heavier = s.weight[left] > s.weight[right]
        if s.missing_left[node] == UNSEEN:
            s.missing_left[node] = left_is_heavier
        if not s.is_categorical[s.feature[node]]:
            clear(words, s.n_words)
        elif left_is_heavier and s.may_swap[node]:
            s.left[node], s.right[node], s.missing_left[node] = right, left, 1 - s.missing_left[node]
            for i in range(s.n_words):
                words[i] = s.other_categories[node * s.n_words + i]
    if s.is_sampled:
        run_job(s, m, s.route_shard, s.n_shards, 8 * s.n_rows)


@callee
def advance(s: State, m: Member) -> None:
    """Grow the tree to its end, or in distributed training to the next sum over processes."""
    while s.stage < DONE:
        if s.stage == FINISH:
            call(s.finish_tree, s, m)
            s.stage = DONE
            break
        if s.stage == START:
            call(s.start_tree, s, m)
        else:
            if s.n_nodes == 1:
                call(s.score_node, s, scratch_of(s, m), 0)
            if s.n_nodes == 1 or s.is_distributed:
                run_job(s, m, s.search_builds, s.n_builds * s.n_panels, 2 * s.n_builds * s.histogram_size)
            for i in range(2 * s.n_builds):
                node = s.sibling[s.builds[i >> 1]] if i & 1 else s.builds[i >> 1]
                if node >= 0:
                    _enqueue(s, node)
            s.n_builds = 0
            call(s.split_batch, s, m)
        if s.n_builds:
            _build(s, m)
            s.stage = SEARCH
        elif s.queue_size and s.n_nodes < 2 * s.max_leaves - 1:
            s.stage = OUT_OF_NODES
        else:
            call(s.count_rows, s, m)
            s.stage = FINISH
        if s.is_distributed:
            break
