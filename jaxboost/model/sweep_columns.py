"""The columns of bytes that a sweep makes of each block of rows, and each split as a test on them.

A numeric feature's column holds 127 minus the value's rank among up to 254 of the feature's thresholds, a ladder. It
comes twice: with missing values ranked first, and last. A split sends right the bytes below its limit.

A categorical feature's value is a slot: 0 if it is missing, and c + 1 for code c. The first four columns hold the slots
as uint32. Each further one has a bit for each of 7 slots, which is clear for the row's own. Under a mask of the slots
that go left, such a byte is below the mask just for the rows that go left.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.model.forest import Forest, offsets_of, round_down, spans
from jaxboost.model.vectors import FAN
from jaxboost.model.walk import Walk

RUNGS = 254
SLOTS = 7  # the sign bit stays clear
WIDE = 4  # the columns that one of uint32 takes


class Columns(NamedTuple):
    features: np.ndarray  # (lines,) int64: the features in use
    line_ladders: np.ndarray  # (lines + 1,) int64: each line's ladders; ladder j fills the columns 2j and 2j + 1
    line_columns: np.ndarray  # (lines + 1,) int64: each line's categorical columns
    last_slot: np.ndarray  # (lines,) int64: the slot of all the codes that no split lists
    n_rungs: np.ndarray  # (ladders,) int64
    first_rung: np.ndarray  # (ladders,) int64
    rungs: np.ndarray  # float64: each ladder's ascending thresholds, padded with at least one inf to a multiple of FAN
    rough_rungs: np.ndarray  # the same, rounded down to float32


def lay_out_columns(forest: Forest, walk: Walk, n_groups: np.ndarray) -> tuple[Columns, np.ndarray, np.ndarray]:
    """The columns, given each line's number of groups of 7 slots; and each node's first column and its limit."""
    n_lines, line = len(walk.features), walk.nodes["line"].astype(np.int64)
    categorical = forest.is_categorical
    numeric = forest.is_split & ~categorical
    values, which = np.unique(forest.threshold[numeric], return_inverse=True)
    pairs, pair = np.unique(line[numeric] * len(values) + which, return_inverse=True)
    pair_line, pair_value = np.divmod(pairs, max(len(values), 1))
    per_line = np.bincount(pair_line, minlength=n_lines)
    line_ladders = offsets_of(-(-per_line // RUNGS))
    ladder, rank = np.divmod(np.arange(len(pairs)) - offsets_of(per_line)[pair_line], RUNGS)
    ladder += line_ladders[pair_line]
    n_rungs = np.bincount(ladder)
    bounds = offsets_of((n_rungs // FAN + 1) * FAN)
    rungs = np.full(bounds[-1], np.inf)
    rungs[bounds[ladder] + rank] = values[pair_value]

    last_slot = np.zeros(n_lines, np.int64)
    np.maximum.at(last_slot, line[categorical], walk.nodes["n_codes"][categorical] + 1)
    line_columns = 2 * len(n_rungs) + offsets_of(WIDE * (last_slot > 0) + n_groups)

    column, limit = np.zeros(len(line), np.int64), np.full(len(line), -128)
    column[numeric], limit[numeric] = 2 * ladder[pair] + ~forest.missing_left[numeric], 127 - rank[pair]
    column[categorical] = line_columns[line[categorical]]
    ladders = (n_rungs, bounds[:-1], rungs, round_down(rungs, np.float32))
    return Columns(walk.features, line_ladders, line_columns, last_slot, *ladders), column, limit


def slot_groups(forest: Forest, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each group of slots of which some go left: the position in ``splits``, the group, and the mask of those."""
    of_split, code = forest.left_codes(splits)
    missing = np.flatnonzero(forest.missing_left[splits])
    group, bit = np.divmod(np.concatenate([code + 1, np.zeros_like(missing)]), SLOTS)
    width = group.max(initial=0) + 1
    keys, key = np.unique(np.concatenate([of_split, missing]) * width + group, return_inverse=True)
    return keys // width, keys % width, np.bincount(key, 1 << bit).astype(np.int64)


def slot_sets(forest: Forest, walk: Walk, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Words with a bit for each slot that goes left, and each node's first word. Other nodes share an empty word."""
    splits, first_word = np.flatnonzero(forest.is_categorical), np.zeros(len(forest.left), np.uint32)
    bounds = 1 + offsets_of(columns.last_slot[walk.nodes["line"][splits]] // 32 + 1)
    by_code = np.zeros(bounds[-1], np.uint32)
    by_code[spans(bounds[:-1], np.diff(forest.category_offsets)[splits])] = forest.category_words
    words = by_code << 1 | np.roll(by_code, 1) >> 31
    words[bounds[:-1]] |= forest.missing_left[splits]
    first_word[splits] = bounds[:-1]
    return words, first_word
