"""Sweep blocks of dense rows through a forest: the fast way to predict for many rows.

A walk pays for one row at each split on its path. A sweep pays for every split, but tests 32 or 64 rows with one
instruction. In a large tree it does so at the busiest splits only, and takes the other steps row by row.
See `sweep_columns` and `sweep_plan`.
"""

import numpy as np
from numba import uint64
from numpy import ndarray

from jaxboost.compiling import kernel
from jaxboost.model.sweep_columns import SLOTS, WIDE
from jaxboost.model.vectors import BLOCK, FAN, count_all_below, count_below, run_tests
from jaxboost.model.walk import add_leaves, load_line, piece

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
def mark_slots(line: ndarray, last_slot: int, slots: ndarray, groups: ndarray) -> None:
    """Fill a categorical feature's columns."""
    for i in range(BLOCK):
        x = line[i]
        slots[i] = np.int32(x + 1 if 0 <= x < last_slot else last_slot if x == x else 0.0)
    for i in range(len(groups)):
        groups[i] = 127
    for i in range(BLOCK):
        place = uint64(slots[i] // uint64(SLOTS) * uint64(BLOCK) + uint64(i))
        if place < len(groups):
            groups[place] = 127 - (1 << np.int64(slots[i] % uint64(SLOTS)))


@piece
def step_down(
    tables: tuple, columns: ndarray, slots: ndarray, n_steps: int, at: ndarray, n_rows: int, scratch: tuple
) -> None:
    """Move each row from its seat ``at[row]`` to that of its leaf."""
    (steps, words, first_word, _), (rows, seats) = tables, scratch
    for i in range(n_rows):
        rows[uint64(i)], seats[uint64(i)] = i, at[uint64(i)]
    while n_rows:
        n_moved = 0
        for j in range(uint64(n_rows)):
            seat, row = seats[j], np.int64(rows[j])
            step = steps[seat]
            start = step & 0xFFFFFF00
            moves = np.int64(np.int8(columns[uint64(start + row)]) < np.int8(step))
            if len(words) > 1:
                slot = np.int64(slots[uint64((start >> 2) + row)]) * (first_word[seat] > 0)
                moves += words[uint64(first_word[seat] + (slot >> 5))] >> (slot & 31) & 1
            seats[j] = (step >> 32) + moves
            n_moved += step >> 32 != seat
        n_steps -= 1
        if n_steps == 0:
            for j in range(uint64(n_rows)):
                at[rows[j]] = seats[j]
            return
        if 3 * n_moved <= 2 * n_rows:  # dropping the rows that have arrived costs as much as a step
            n_kept = 0
            for j in range(uint64(n_rows)):
                row, seat = rows[j], seats[j]
                at[row], rows[uint64(n_kept)], seats[uint64(n_kept)] = seat, row, seat
                n_kept += steps[seat] >> 32 != seat
            n_rows = n_kept


@piece
def add_exits(exit_value: ndarray, labels: ndarray, count: int, scores: ndarray, start: int) -> None:
    for i in range(count):
        scores[uint64(start + i), 0] += exit_value[labels[uint64(i)]]


@kernel
def sweep(rows: tuple, start: int, stop: int, plan: tuple, first_tree: int, last_tree: int, scores: ndarray) -> None:
    """For rows ``start:stop``, add the trees' values to ``scores``."""
    features, line_ladders, line_columns, last_slot, n_rungs, first_rung, rungs, rough_rungs = plan[0]
    tree_tests, tests, masked, tree_exits, exits, exit_value, n_steps = plan[1]
    value, is_float32 = plan[2][3], rows[0].itemsize == 4
    line, rough, lanes = np.empty(BLOCK, np.float64), np.empty(BLOCK, np.float32), np.empty(3 * BLOCK, np.uint32)
    at, scratch = lanes[:BLOCK], (lanes[BLOCK : 2 * BLOCK], lanes[2 * BLOCK :])
    size = (line_columns[-1] + WIDE) * BLOCK  # a step reads the slots even at a numeric split
    memory = np.empty(size + 2 * BLOCK, np.uint8)
    aligned = memory[-np.int64(memory.ctypes.data) % 64 :]
    labels, columns = aligned[:BLOCK], aligned[BLOCK : BLOCK + size]
    slots = columns.view(np.uint32)
    for row in range(start, stop, BLOCK):
        count = min(BLOCK, stop - row)
        for j in range(len(features)):
            load_line(rows, row, count, features[j], line)
            for ladder in range(line_ladders[j], line_ladders[j + 1]):
                own = columns[2 * ladder * BLOCK :]
                rank(line, is_float32, rungs, rough_rungs, first_rung[ladder], n_rungs[ladder], rough, at, own)
            if last_slot[j]:
                first, last = line_columns[j] * BLOCK, line_columns[j + 1] * BLOCK
                mark_slots(line, last_slot[j], slots[first // WIDE :], columns[first + WIDE * BLOCK : last])
        for tree in range(first_tree, last_tree):
            run_tests(tests, tree_tests[tree], tree_tests[tree + 1], masked, columns, labels)
            if not n_steps[tree] and value.shape[1] == 1:
                add_exits(exit_value[tree_exits[tree] :], labels, count, scores, row)
                continue
            for i in range(count):
                at[i] = exits[uint64(tree_exits[tree] + labels[i])]
            if n_steps[tree]:
                step_down(plan[2], columns, slots, n_steps[tree], at, count, scratch)
            add_leaves(value, at, count, scores, row)
