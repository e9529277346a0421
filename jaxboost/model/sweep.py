"""Sweep blocks of dense rows through a forest: the fast way to predict for many rows.

A walk pays for one row at each split on its path. A sweep pays for every split, but tests 32 or 64 rows with one
instruction. `sweep_plan` describes the columns and labels. Rows that leave a large tree's swept part finish on foot.
"""

import numpy as np
from numba import uint64
from numpy import ndarray

from jaxboost.compiling import kernel
from jaxboost.model.sweep_plan import SLOTS
from jaxboost.model.vectors import BLOCK, FAN, count_all_below, count_below, run_tests
from jaxboost.model.walk import add_leaves, descend, load_line, piece

PITCH = BLOCK + 8  # lines a power of two apart would compete for the same cache sets
SHORT_LADDER = 32  # up to here, comparing with every rung beats a search in two stages
LARGEST, SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


@piece
def rank(
    line: ndarray,
    is_float32: bool,
    rungs: ndarray,
    rough_rungs: ndarray,
    first: int,
    n_rungs: int,
    rough: ndarray,
    ranks: ndarray,
    columns: ndarray,
) -> None:
    """Fill a ladder's two columns. Ranks are found in float32, where twice as many values fit in a register."""
    for i in range(BLOCK):
        x = line[i]
        if not is_float32:  # stay below x, so that the rank can only come out too low
            x = LARGEST if x > LARGEST else x - abs(x) * 2.0**-23 - SMALLEST
        rough[i] = x
    if n_rungs <= SHORT_LADDER:
        count_all_below(rough_rungs, first, first + n_rungs, 1, rough, ranks)
    else:
        count_all_below(rough_rungs, first + FAN - 1, first + n_rungs, FAN, rough, ranks)
        for i in range(BLOCK):
            ranks[i] = FAN * ranks[i] + count_below(rough_rungs, first + FAN * ranks[i], rough[i])
    if not is_float32:
        for i in range(BLOCK):
            while line[i] > rungs[uint64(first + ranks[i])]:
                ranks[i] += 1
    for i in range(BLOCK):
        code = np.int8(127 - ranks[i])
        columns[i], columns[BLOCK + i] = code, code if rough[i] == rough[i] else np.int8(-128)


@piece
def mark_slots(line: ndarray, columns: ndarray) -> None:
    """Fill a categorical feature's columns."""
    for i in range(len(columns)):
        columns[i] = 127
    for i in range(BLOCK):
        slot = line[i] + 1 if line[i] == line[i] else 0.0
        listed = (slot >= 0) & (slot < SLOTS * (len(columns) // BLOCK))
        whole = uint64(slot if listed else 0.0)
        columns[whole // uint64(SLOTS) * uint64(BLOCK) + uint64(i)] = 127 - (listed << np.int64(whole % uint64(SLOTS)))


@piece
def add_exits(exit_value: ndarray, labels: ndarray, count: int, scores: ndarray, start: int) -> None:
    for i in range(count):
        scores[uint64(start + i), 0] += exit_value[labels[uint64(i)]]


@kernel
def sweep(
    rows: tuple, start: int, stop: int, forest: tuple, plan: tuple, first_tree: int, last_tree: int, scores: ndarray
) -> None:
    """For rows ``start:stop``, add the trees' values to ``scores``."""
    features, _, nodes, words, _, value = forest
    line_ladders, line_columns, n_rungs, first_rung, rungs, rough_rungs = plan[:6]
    tree_tests, tests, tree_exits, exits, exit_value, whole = plan[6:]
    pitch = np.int64(0)  # only a walk needs the lines again
    for tree in range(first_tree, last_tree):
        pitch |= PITCH * (not whole[tree])
    buffer, rough = np.empty(len(features) * pitch + BLOCK, np.float64), np.empty(BLOCK, np.float32)
    memory, lanes = np.empty((line_columns[-1] + 2) * BLOCK, np.uint8), np.empty(3 * BLOCK, np.uint32)
    aligned = memory[-np.int64(memory.ctypes.data) % 64 :]
    labels, columns = aligned[:BLOCK], aligned[BLOCK:]
    at, scratch = lanes[:BLOCK], (lanes[BLOCK : 2 * BLOCK], lanes[2 * BLOCK :])
    for row in range(start, stop, BLOCK):
        count = min(BLOCK, stop - row)
        for j in range(len(features)):
            line = buffer[j * pitch :]
            load_line(rows, row, count, features[j], line)
            for ladder in range(line_ladders[j], line_ladders[j + 1]):
                own = columns[2 * ladder * BLOCK :]
                rank(
                    line, rows[0].itemsize == 4, rungs, rough_rungs, first_rung[ladder], n_rungs[ladder], rough, at, own
                )
            if line_columns[j] < line_columns[j + 1]:
                mark_slots(line, columns[line_columns[j] * BLOCK : line_columns[j + 1] * BLOCK])
        for tree in range(first_tree, last_tree):
            run_tests(
                tests, tree_tests[tree], tree_tests[tree + 1], line_columns[0] < line_columns[-1], columns, labels
            )
            if whole[tree] and value.shape[1] == 1:
                add_exits(exit_value[tree_exits[tree] :], labels, count, scores, row)
                continue
            for i in range(count):
                at[i] = exits[uint64(tree_exits[tree] + labels[i])]
            if not whole[tree]:
                descend(nodes, words, buffer, pitch, np.int64(BLOCK - 1), at, count, scratch)
            add_leaves(value, at, count, scores, row)
