"""Sweep blocks of dense rows through a forest: the fast way to predict for many rows.

A walk pays for one row at each split on its path. A sweep pays for every split, but tests 32 or 64 rows with one
instruction. `sweep_plan` describes the columns and labels. Rows that leave a large tree's swept part finish on foot.
"""

import numpy as np
from numba import uint64

from jaxboost.compiling import kernel, subkernel
from jaxboost.model.sweep_plan import SLOTS
from jaxboost.model.vectors import BLOCK, FAN, count_below, run_tests
from jaxboost.model.walk import add_leaves, descend, load_line

PITCH = BLOCK + 8  # lines a power of two apart would compete for the same cache sets
FEW_RUNGS = 6


@subkernel
def rank(buffer, first, plan, ladder, ranks, columns):
    """Fill a ladder's two columns from the line at ``buffer[first:]``."""
    _, _, n_rungs, first_rung, rungs, rough_rungs, pivots = plan
    base = first_rung[ladder]
    if n_rungs[ladder] <= FEW_RUNGS:
        for i in range(BLOCK):
            ranks[i] = 0
        for j in range(n_rungs[ladder]):
            rung = rungs[base + j]
            for i in range(BLOCK):
                ranks[i] += buffer[uint64(first + i)] > rung
    else:
        for i in range(BLOCK):
            ranks[i] = FAN * count_below(pivots, ladder * FAN, np.float32(buffer[uint64(first + i)]))
        for i in range(BLOCK):
            x = buffer[uint64(first + i)]
            below = ranks[i] + count_below(rough_rungs, base + ranks[i], np.float32(x))
            while x > rungs[uint64(base + below)]:  # rounding to float32 made a tie
                below += 1
            ranks[i] = below
    for i in range(BLOCK):
        x, code = buffer[uint64(first + i)], np.int8(ranks[i] - 128)
        columns[uint64(2 * ladder * BLOCK + i)] = code
        columns[uint64((2 * ladder + 1) * BLOCK + i)] = code if x == x else np.int8(127)


@subkernel
def mark_slots(buffer, first, first_column, last_column, columns):
    """Fill a categorical line's columns."""
    for i in range(uint64(first_column * BLOCK), uint64(last_column * BLOCK)):
        columns[i] = 0
    n_slots = SLOTS * (last_column - first_column)
    for i in range(BLOCK):
        x = buffer[uint64(first + i)]
        slot = x + 1 if x == x else 0.0
        listed = (slot >= 0) & (slot < n_slots)
        group, bit = divmod(np.uint32(slot if listed else 0.0), np.uint32(SLOTS))
        columns[uint64((first_column + np.int64(group)) * BLOCK + i)] = listed << np.int64(bit)


@kernel
def sweep(rows, start, stop, forest, plan, first_tree, last_tree, scores):
    """For rows ``start:stop``, add the trees' values to ``scores``."""
    features, _, nodes, words, _, value = forest
    line_ladders, line_columns = plan[:2]
    tree_tests, tests, tree_exits, exits, exit_value, whole = plan[7:]
    pitch = 0  # only a walk needs the lines again
    for tree in range(first_tree, last_tree):
        pitch |= PITCH * (not whole[tree])
    buffer, columns = np.empty(len(features) * pitch + BLOCK, np.float64), np.empty(line_columns[-1] * BLOCK, np.uint8)
    ranks, labels = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.uint8)
    at, active = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.uint32)
    for row in range(start, stop, BLOCK):
        count = min(BLOCK, stop - row)
        for line in range(len(features)):
            load_line(rows, row, count, features[line], buffer, line * pitch)
            for ladder in range(line_ladders[line], line_ladders[line + 1]):
                rank(buffer, line * pitch, plan[:7], ladder, ranks, columns)
            if line_columns[line] < line_columns[line + 1]:
                mark_slots(buffer, line * pitch, line_columns[line], line_columns[line + 1], columns)
        for tree in range(first_tree, last_tree):
            run_tests(tests, tree_tests[tree], tree_tests[tree + 1], columns, labels)
            first_exit = tree_exits[tree]
            if whole[tree] and value.shape[1] == 1:
                for i in range(count):
                    scores[uint64(row + i), 0] += exit_value[uint64(first_exit + labels[uint64(i)])]
                continue
            n_active = 0
            for i in range(count):
                node = exits[uint64(first_exit + labels[uint64(i)])]
                at[uint64(i)], active[uint64(n_active)] = node, i
                n_active += node >= 0
            descend(nodes, words, buffer, pitch, BLOCK - 1, at, active, n_active)
            add_leaves(value, at, 0, count, scores, row)
