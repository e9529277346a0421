"""Run a forest on an encoded matrix, in threads."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxboost.model.forest import Forest
from jaxboost.model.row import lay_out_for_row, walk_row
from jaxboost.model.sweep import sweep
from jaxboost.model.sweep_plan import plan_sweep
from jaxboost.model.vectors import BLOCK
from jaxboost.model.walk import lay_out, rows_of, walk
from jaxboost.threads import spread, thread_count

TASK_WORK = 50_000  # rows times trees: less than this does not pay for waking a thread
PLAN_ROWS = 4096  # planning a sweep takes about as long as walking this many rows
LINES_PER_TREE = 12  # walking a tree takes about as long as ranking this many features
NO_SCORES, NO_LEAVES = np.zeros((0, 1)), np.zeros((0, 1), np.int32)


def over_rows(task: Callable[[int, int], object], n_rows: int, work: int, n_jobs: int | None, unit: int = 1) -> None:
    """Call ``task(start, stop)`` on ranges that cover the rows, each a multiple of ``unit``. A row costs ``work``."""
    n_threads = thread_count(n_jobs)
    size = min(max(TASK_WORK, n_rows * work // (8 * n_threads)), 100 * TASK_WORK) // max(work, 1)
    size = max(1, -(-size // unit)) * unit
    spread(lambda i: task(i * size, min((i + 1) * size, n_rows)), -(-n_rows // size), n_threads)


class Predictor:
    """A forest and the tables that kernels read it from."""

    def __init__(self, forest: Forest, n_features: int) -> None:
        self.forest = forest
        self.walk = lay_out(forest, n_features)
        self._walk = tuple(self.walk)  # a plain tuple reaches a kernel sooner
        self._work_done = 0

    def add(self, X: Any, scores: np.ndarray, first: int, last: int, n_jobs: int | None) -> None:
        """Add the values of the trees ``first:last``, in order, to ``scores``, which is (n, K) and C-ordered."""
        n_rows, n_trees = len(scores), last - first
        if n_rows == 1 and isinstance(X, np.ndarray):
            nodes, words, value, roots = self.row_tables
            return walk_row(X, scores[0], nodes, words, value, roots[first:last])
        rows = rows_of(X)
        if n_rows >= BLOCK // 4 and isinstance(X, np.ndarray) and (plan := self._plan_for(n_rows, n_trees)):
            over_rows(lambda *span: sweep(rows, *span, plan, first, last, scores), n_rows, n_trees, n_jobs, BLOCK)
        elif n_rows * n_trees <= TASK_WORK:
            walk(rows, 0, n_rows, self._walk, first, last, scores, NO_LEAVES)
        else:
            over_rows(
                lambda *span: walk(rows, *span, self._walk, first, last, scores, NO_LEAVES), n_rows, n_trees, n_jobs
            )

    def leaves(self, X: Any, n_jobs: int | None) -> np.ndarray:
        """(n, T) int32: each row's leaf, as a position within its tree."""
        rows, n_trees = rows_of(X), self.forest.n_trees
        leaves = np.empty((X.shape[0], n_trees), np.int32)
        over_rows(
            lambda *span: walk(rows, *span, self._walk, 0, n_trees, NO_SCORES, leaves), len(leaves), n_trees, n_jobs
        )
        leaves -= self.forest.roots.astype(np.int32)
        return leaves

    @functools.cached_property
    def row_tables(self) -> tuple[np.ndarray, ...]:
        return lay_out_for_row(self.forest, self.walk)

    def _plan_for(self, n_rows: int, n_trees: int) -> tuple | None:
        """The plan of a sweep, if that is the faster way. A sweep of a few trees must still rank every feature."""
        if LINES_PER_TREE * n_trees <= len(self.walk.features):
            return None
        self._work_done += n_rows * n_trees
        return self._plan if self._work_done >= PLAN_ROWS * self.forest.n_trees else None

    @functools.cached_property
    def _plan(self) -> tuple | None:
        plan, speed_up = plan_sweep(self.forest, self.walk)
        return tuple(map(tuple, plan)) if speed_up > 1 else None
