"""Rewrite the busiest splits of each tree as tests on columns of bytes, for `sweep`.

Each row carries a label, 0 at the root. At a split, the rows of one child get a new label and the others keep theirs,
so the label after the last test names the node at which a row leaves the swept part: its exit.

A numeric feature's column holds 127 minus the rank of the value among up to 254 of its thresholds (a ladder). It
comes twice, with missing values at the bottom and at the top. A categorical feature has a column for every 7 slots,
with one bit for each, which is clear for the row's own; slot 0 is for missing values, and slot c + 1 for code c.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.model.forest import Forest, offsets_of, round_down, spans
from jaxboost.model.vectors import BLOCK, FAN
from jaxboost.model.walk import Walk

MAX_SPLITS = 255  # a label is a byte
RUNGS = 254
SLOTS = 7  # the sign bit stays clear
# Costs for one row, in tests.
STEP_COST = 200
LADDER_COST = 120
WHOLE_TREE_COST = 500  # up to this, a tree is swept whole, which saves handing rows over to the walk


class SweepPlan(NamedTuple):
    line_ladders: np.ndarray  # (lines + 1,) int64: each line's ladders; ladder j fills the columns 2j and 2j + 1
    line_columns: np.ndarray  # (lines + 1,) int64: each line's categorical columns
    n_rungs: np.ndarray  # (ladders,) int64
    first_rung: np.ndarray  # (ladders,) int64
    rungs: np.ndarray  # float64: each ladder's ascending thresholds, padded with at least one inf to a multiple of FAN
    rough_rungs: np.ndarray  # the same, rounded down to float32
    tree_tests: np.ndarray  # (T + 1,) int64
    tests: np.ndarray  # (tests, 2) int32, as `run_tests` reads them
    tree_exits: np.ndarray  # (T + 1,) int64
    exits: np.ndarray  # uint32 places, by tree and label
    exit_value: np.ndarray  # float64: that node's value for the first output
    whole: np.ndarray  # (T,) bool: every exit is a leaf


def plan_sweep(forest: Forest, walk: Walk) -> tuple[SweepPlan, float]:
    """The plan, and the cost of a row without it over the cost with it."""
    tree, children, categorical = forest.tree_of_node, forest.children(), forest.is_categorical
    share = forest.count / forest.count[forest.roots][tree]
    swept = _choose(forest, share)
    n_swept = np.bincount(tree[swept], minlength=forest.n_trees)
    label, exits = _label(forest, children, swept, n_swept)
    moved = np.where(categorical[swept], *children[swept].T)
    line, n_lines = walk.nodes["line"][swept].astype(np.int64), len(walk.features)

    numeric = np.flatnonzero(~categorical[swept])
    ladders, ladder, rank = _ladders(line[numeric], forest.threshold[swept[numeric]], n_lines)
    sets = np.flatnonzero(categorical[swept])
    of_set, group, mask = _slot_groups(forest, swept[sets])
    n_groups = np.zeros(n_lines, np.int64)
    np.maximum.at(n_groups, line[sets[of_set]], group + 1)
    line_columns = 2 * len(ladders["n_rungs"]) + offsets_of(n_groups)

    split = np.concatenate([numeric, sets[of_set]])
    column = np.concatenate(
        [2 * ladder + ~forest.missing_left[swept[numeric]], line_columns[line[sets[of_set]]] + group]
    )
    masks, limits = np.concatenate([np.full_like(rank, -1), mask]), np.concatenate([127 - rank, mask])
    fields = np.stack([label[swept[split]], masks, limits, label[moved[split]]], axis=1).astype(np.uint8)
    tests = np.stack([(column * BLOCK).astype(np.int32), fields.view(np.int32)[:, 0]], axis=1)

    is_split = forest.is_split
    plan = SweepPlan(
        line_columns=line_columns,
        tree_tests=offsets_of(np.bincount(tree[swept[split]], minlength=forest.n_trees)),
        tests=tests[np.argsort(split, kind="stable")],
        tree_exits=offsets_of(n_swept + 1),
        exits=(2 * exits + is_split[exits]).astype(np.uint32),
        exit_value=forest.value[exits, 0],
        whole=n_swept == np.diff(forest.tree_offsets) // 2,
        **ladders,
    )
    walking = STEP_COST * share[is_split].sum()
    sweeping = (
        len(tests) + line_columns[-1] + LADDER_COST * len(plan.n_rungs) + walking - STEP_COST * share[swept].sum()
    )
    return plan, walking / max(sweeping, 1)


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


def _label(forest: Forest, children: np.ndarray, swept: np.ndarray, n_swept: np.ndarray) -> tuple[np.ndarray, ...]:
    """The label of the rows at each node that the sweep reaches, and the exits by tree and label."""
    is_swept, label = np.zeros(len(children), bool), np.zeros(len(children), np.int64)
    is_swept[swept] = True
    categorical = forest.is_categorical[swept]
    heir = np.arange(len(children))
    heir[swept] = np.where(categorical, *children[swept].T[::-1])
    first_exit = offsets_of(n_swept + 1)[:-1]
    exits = np.empty(len(swept) + forest.n_trees, np.int64)
    exits[first_exit] = forest.roots
    exits[spans(first_exit + 1, n_swept)] = np.where(categorical, *children[swept].T)
    labels, moving = spans(np.zeros_like(n_swept), n_swept + 1), np.arange(len(exits))
    while moving.size:
        label[exits[moving]] = labels[moving]
        moving = moving[is_swept[exits[moving]]]
        exits[moving] = heir[exits[moving]]
    return label, exits


def _ladders(line: np.ndarray, threshold: np.ndarray, n_lines: int) -> tuple[dict, np.ndarray, np.ndarray]:
    """The plan's fields for numeric splits, and each split's ladder and rank in it."""
    values, which = np.unique(threshold, return_inverse=True)
    pairs, pair = np.unique(line * len(values) + which, return_inverse=True)
    pair_line, pair_value = np.divmod(pairs, max(len(values), 1))
    per_line = np.bincount(pair_line, minlength=n_lines)
    line_ladders = offsets_of(-(-per_line // RUNGS))
    ladder, rank = np.divmod(np.arange(len(pairs)) - offsets_of(per_line)[pair_line], RUNGS)
    ladder += line_ladders[pair_line]
    n_rungs = np.bincount(ladder)
    bounds = offsets_of((n_rungs // FAN + 1) * FAN)
    rungs = np.full(bounds[-1], np.inf)
    rungs[bounds[ladder] + rank] = values[pair_value]
    fields = dict(n_rungs=n_rungs, first_rung=bounds[:-1], rungs=rungs, rough_rungs=round_down(rungs, np.float32))
    return fields | {"line_ladders": line_ladders}, ladder[pair], rank[pair]


def _slot_groups(forest: Forest, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each group of slots of which some go left: the position in ``splits``, the group, and the mask of those."""
    of_split, code = forest.left_codes(splits)
    missing = np.flatnonzero(forest.missing_left[splits])
    group, bit = np.divmod(np.concatenate([code + 1, np.zeros_like(missing)]), SLOTS)
    width = group.max(initial=0) + 1
    keys, key = np.unique(np.concatenate([of_split, missing]) * width + group, return_inverse=True)
    return keys // width, keys % width, np.bincount(key, 1 << bit).astype(np.int64)
