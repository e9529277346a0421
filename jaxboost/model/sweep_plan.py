"""Lay a forest out for `sweep`: the busiest splits of each tree as a list of tests, and the rest as steps.

Each row carries a label, 0 at the root. At a test, the rows of one child move to a new label and the others keep
theirs, so the label after the last test names the node at which a row leaves the swept part: its exit. The rows that
move are those that go right at a numeric split, and left at a categorical one.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.model.forest import Forest, offsets_of, spans
from jaxboost.model.sweep_columns import SLOTS, WIDE, Columns, lay_out_columns, slot_groups, slot_sets
from jaxboost.model.vectors import BLOCK
from jaxboost.model.walk import Walk

MAX_SPLITS = 255  # a label is a byte
MAX_COLUMNS = 2**20
# Costs for one row, in tests.
STEP_COST, WALK_COST, LADDER_COST = 80, 160, 120
WHOLE_TREE_COST = 400  # up to this, a tree is swept whole, which saves the steps' overhead


class Tests(NamedTuple):
    tree_tests: np.ndarray  # (T + 1,) int64
    tests: np.ndarray  # (tests, 2) int32, as `run_tests` reads them
    masked: bool  # whether any test is on categories
    tree_exits: np.ndarray  # (T + 1,) int64
    exits: np.ndarray  # uint32 seats, by tree and label
    exit_value: np.ndarray  # float64: that node's value for the first output
    n_steps: np.ndarray  # (T,) int64: the most steps from an exit to a leaf


class Steps(NamedTuple):
    """The nodes by seat, where the child that rows move to sits just after its sibling."""

    steps: (
        np.ndarray
    )  # (N,) int64: from the top, 32 bits of that sibling's seat (a leaf's own), 24 of column, 8 of limit
    words: np.ndarray  # uint32: sets of slots
    first_word: np.ndarray  # (N,) uint32
    value: np.ndarray  # (N, K)


def plan_sweep(forest: Forest, walk: Walk) -> tuple[tuple[Columns, Tests, Steps], float]:
    """The plan, and how many times faster than a walk it should be."""
    tree, categorical = forest.tree_of_node, forest.is_categorical
    stay, move = np.where(categorical, forest.children().T[::-1], forest.children().T)
    share = forest.count / forest.count[forest.roots][tree]
    swept = _choose(forest, share)
    n_swept = np.bincount(tree[swept], minlength=forest.n_trees)
    label, exits = _label(forest, stay, move, swept, n_swept)

    numeric, sets = np.flatnonzero(~categorical[swept]), np.flatnonzero(categorical[swept])
    of_set, group, mask = slot_groups(forest, swept[sets])
    n_groups = np.zeros(len(walk.features), np.int64)
    np.maximum.at(n_groups, walk.nodes["line"][swept[sets[of_set]]], group + 1)
    columns, column, limit = lay_out_columns(forest, walk, n_groups)
    turn = np.concatenate([numeric, sets[of_set]])
    node = swept[turn]
    starts = (column[node] + np.concatenate([0 * numeric, WIDE + group])) * BLOCK
    masks, limits = np.concatenate([np.full_like(numeric, -1), mask]), np.concatenate([limit[swept[numeric]], mask])
    fields = np.stack([label[node], masks, limits, label[move[node]]], axis=1).astype(np.uint8).view(np.int32)
    tests = np.column_stack([starts.astype(np.int32), fields])[np.argsort(turn, kind="stable")]

    splits, height = np.flatnonzero(forest.is_split), np.zeros(len(tree), np.int64)
    for level in reversed(list(forest.levels())):
        height[level] = 1 + np.maximum(height[stay[level]], height[move[level]])
    seated = np.concatenate([forest.roots, np.column_stack([stay[splits], move[splits]]).ravel()])
    seat = np.empty_like(seated)
    seat[seated] = np.arange(len(seated))
    words, first_word = slot_sets(forest, walk, columns)
    steps = Steps(
        (seat[stay] << 32 | column << 8 | limit & 255)[seated], words, first_word[seated], forest.value[seated]
    )

    tree_tests, tree_exits = offsets_of(np.bincount(tree[node], minlength=forest.n_trees)), offsets_of(n_swept + 1)
    n_steps = np.maximum.reduceat(height[exits], tree_exits[:-1])
    listed = Tests(
        tree_tests, tests, len(mask) > 0, tree_exits, seat[exits].astype(np.uint32), forest.value[exits, 0], n_steps
    )
    n_columns, path = columns.line_columns[-1], share[splits].sum()
    cost = len(tests) + n_columns + LADDER_COST * len(columns.n_rungs) + STEP_COST * (path - share[swept].sum())
    return (columns, listed, steps), WALK_COST * path / max(cost, 1) * (n_columns <= MAX_COLUMNS)


def _choose(forest: Forest, share: np.ndarray) -> np.ndarray:
    """The splits to sweep, by tree and parents first: those that enough rows reach to pay for their tests."""
    tree, is_split = forest.tree_of_node, forest.is_split
    members = np.diff(offsets_of(np.bitwise_count(forest.category_words))[forest.category_offsets])
    cost = is_split * (1 + np.minimum(members, np.diff(forest.category_offsets) * 32 // SLOTS))
    small = np.bincount(tree, cost, forest.n_trees) <= WHOLE_TREE_COST
    pays = is_split & (small[tree] | (share * STEP_COST >= cost))
    splits = np.concatenate([np.zeros(0, np.int64), *forest.levels(pays)])
    splits = splits[np.argsort(2 * tree[splits] - share[splits], kind="stable")]
    return splits[np.arange(len(splits)) - np.searchsorted(tree[splits], tree[splits]) < MAX_SPLITS]


def _label(forest: Forest, stay: np.ndarray, move: np.ndarray, swept: np.ndarray, n_swept: np.ndarray) -> tuple:
    """The label of the rows at each node that the sweep reaches, and the exits by tree and label."""
    is_swept, label = np.zeros(len(stay), bool), np.zeros(len(stay), np.int64)
    is_swept[swept] = True
    first_exit, exits = offsets_of(n_swept + 1)[:-1], np.empty(len(swept) + forest.n_trees, np.int64)
    exits[first_exit], exits[spans(first_exit + 1, n_swept)] = forest.roots, move[swept]
    labels, sinking = spans(np.zeros_like(n_swept), n_swept + 1), np.arange(len(exits))
    while sinking.size:
        label[exits[sinking]] = labels[sinking]
        sinking = sinking[is_swept[exits[sinking]]]
        exits[sinking] = stay[exits[sinking]]
    return label, exits
