"""`Scores` in NumPy arrays. A program sees one block of rows at a time, on each of our threads, and Numba adds up."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.memory import aligned_zeros, shared_with_jax
from jaxboost.objectives import passes, row_kernels
from jaxboost.objectives.loss import Context, Loss, flattened, shaped_like
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.programs import padded_size
from jaxboost.objectives.row_programs import RowPrograms
from jaxboost.objectives.scores import Move
from jaxboost.threads import spread

_BLOCK = 65536  # scores per call: few enough to stay in cache, many enough to hide the cost of a call
_STRIPES = 64  # blocks are summed in this many fixed stripes, so that no sum depends on the number of threads

Pass = Callable[..., Sequence[np.ndarray]]  # from a block's number, and arrays for its last results, to its results
Add = Callable[[Pass, int, slice, np.ndarray], None]  # adds what a pass gives for a block to the sums


class _Buffer:
    """One piece of memory, which Numba writes as ``rows`` and XLA reads as ``blocks``."""

    def __init__(self, n_blocks: int, size: int, loss: Loss) -> None:
        self._blocks, self._device = aligned_zeros((n_blocks, size, loss.k), np.dtype(np.float64)), loss.device
        self.rows = self._blocks.reshape(-1, loss.k)

    @cached_property
    def blocks(self) -> list[jax.Array]:
        return shared_with_jax(list(self._blocks), self._device)


class HostScores:
    def __init__(self, loss: Loss, n_threads: int, cluster: Cluster | None = None) -> None:
        self.loss, self.context, self._n_threads, self.cluster = loss, loss.context(), n_threads, cluster or Cluster()
        n, most = loss.n, max(256, min(_BLOCK, 2 * _BLOCK // loss.k))
        n_blocks = 1 if n <= most // 3 else 2 * math.ceil(n / most / 2)
        self._size = max(n, 1) if loss.coupled else padded_size(math.ceil(n / n_blocks))
        if n_blocks == 1 and not loss.coupled:  # a fold reuses the programs of the whole, if few rows are wasted
            self._size = min((size for size in loss.sizes if 0 <= (size - n) * loss.k <= 2048), default=self._size)
        loss.sizes.add(self._size)
        self._rows = [slice(start, min(start + self._size, n)) for start in range(0, n, self._size)]
        self._scores, self._trial = (_Buffer(len(self._rows), self._size, loss) for _ in range(2))
        self._programs, self._needs_care = RowPrograms(loss, self._size), False
        self._held: tuple[Any, np.ndarray, bool] = None, np.empty(0), False
        self.grad = self.hess = self._curvature = self._spare = np.empty((0, 0), np.float32)
        counts = self._of_all(np.array([n, loss.divisor]))
        self.n_rows, self.divisor = int(counts[0]), float(counts[1])

    @property
    def context(self) -> Context:
        return self._context

    @context.setter
    def context(self, context: Context) -> None:
        self._context, self._context_leaves = context, [np.asarray(leaf) for leaf in jax.tree.leaves(context)]

    def reset(self, raw: np.ndarray) -> None:
        n = self.loss.n
        self._scores.rows[:n] = raw
        self._scores.rows[n:] = self._trial.rows[n:] = self._scores.rows[n - 1 : n]

    def raw(self, rows: np.ndarray | None = None) -> np.ndarray:
        return self._scores.rows[: self.loss.n].copy() if rows is None else self._scores.rows[rows]

    def root(self) -> np.ndarray:
        return np.zeros(self.loss.n, np.int32)

    def commit(self) -> None:
        self._scores, self._trial = self._trial, self._scores

    def value(self, move: Move | None = None) -> float:
        def add(run: Pass, block: int, rows: slice, sums: np.ndarray) -> None:
            row_kernels.add_terms(run(block)[0], rows.stop - rows.start, sums)

        return float(self._of_all(self._sum(add, self._pass(passes.values, (), move), (1,)))[0])

    def terms(self, move: Move | None = None) -> np.ndarray:
        run, terms = (
            self._pass(passes.values, (), move),
            np.empty(min(self.loss.n, 1) if self.loss.coupled else self.loss.n),
        )
        spread(lambda block: run(block, terms[self._rows[block]]), len(self._rows), self._n_threads)
        return terms

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> np.ndarray:
        n, k = self.loss.n, self.loss.k
        width = k * (k + 1) // 2 if kind == "full" else k
        if self.hess.shape != (n, width):
            self.grad, self.hess, self._spare = (np.empty((n, size), np.float32) for size in (k, width, width))
        arrays = [self.grad, self.hess, self._spare][: 1 + passes.n_curvatures(kind, treatment)]
        self._curvature = arrays[-1]

        def add(run: Pass, block: int, rows: slice, sums: np.ndarray) -> None:
            out = [array[rows] for array in arrays]
            row_kernels.add_sizes(run(block, *out)[0], out[0], out[1], sums)

        return self._of_all(self._derived(add, passes.derivatives, (kind, treatment), move, dials, (2 + k + width,)))

    def leaf_sums(self, leaf: np.ndarray, n_nodes: int) -> np.ndarray:
        def add(_: Any, block: int, rows: slice, sums: np.ndarray) -> None:
            row_kernels.add_derivatives(leaf[rows], self.grad[rows], self._curvature[rows], sums)

        sums = self._sum(add, None, (2 * n_nodes, 2 * self.loss.k + self.hess.shape[1]))
        return self._of_all(sums[::2] + sums[1::2])

    def probe(self, move: Move, dials: Dials) -> np.ndarray:
        def add(run: Pass, block: int, rows: slice, sums: np.ndarray) -> None:
            row_kernels.add_slopes(move.leaf[rows], *run(block), sums)

        sums = self._derived(add, passes.slopes, (), move, dials, (2 * len(move.values), 1 + self.loss.k))
        return self._of_all(sums[::2] + sums[1::2])

    def parameter_gradient(self) -> Any:
        def add(_: Any, block: int, rows: slice, sums: np.ndarray) -> None:
            n_real = np.int64(rows.stop - rows.start)
            sums += flattened(self._by_xla(passes.parameter_gradient, (), self._scores, block, n_real))

        params = self.context.params
        return shaped_like(params, self._of_all(self._sum(add, None, flattened(params).shape)))

    def _derived(
        self, add: Add, fn: Callable[..., Any], options: tuple[str, ...], move: Move | None, dials: Dials, shape: Any
    ) -> np.ndarray:
        """Sum a pass that differentiates, with care only if that turns out to be needed."""
        if self._held[0] is not dials:  # many passes share them
            self._held = dials, np.array(dials), bool(np.isfinite(dials.cap).any() or dials.pull.any())
        _, stacked, steers = self._held
        # The test of a full Hessian's blocks would hide a NaN.
        careful = self._needs_care or "full" in options or (steers and (fn is passes.slopes or "rough" in options))
        is_tried = not careful and self._programs.find(fn, options, (stacked, self.context), careful=False) is not None
        if is_tried:
            sums = self._sum(add, self._pass(fn, options, move, stacked, careful=False), shape)
            if np.abs(sums).max() < passes.LARGEST:
                return sums
        sums = self._sum(add, self._pass(fn, options, move, stacked), shape)
        self._needs_care |= is_tried and bool(np.isfinite(sums).all())  # else the move just left the domain
        return sums

    def _pass(
        self, fn: Callable[..., Any], options: tuple[str, ...], move: Move | None, *more: Any, careful: bool = True
    ) -> Pass:
        program = self._programs.find(fn, options, (*more, self.context), careful)
        shared, buffer = (*more, *self._context_leaves), self._scores if move is None else self._trial

        def run(block: int, *out: np.ndarray) -> Sequence[np.ndarray]:
            rows = self._rows[block]
            scores = buffer.rows[rows]
            if move is not None:
                row_kernels.shift(self._scores.rows[rows], move.leaf[rows], move.values, scores)
            if program is not None:
                return program(self._programs.inputs(scores, rows), shared, out)
            results = self._by_xla(fn, options, buffer, block, *more)
            for target, result in zip(out[::-1], results[::-1]):
                target[:] = result[: len(target)]
            return results

        return run

    def _by_xla(self, fn: Callable[..., Any], options: tuple[str, ...], buffer: _Buffer, block: int, *more: Any) -> Any:
        with jax.enable_x64(True), jax.debug_nans(False):  # the settings are per thread
            results = self.loss.run(fn, options, buffer.blocks[block], *more, self._data[block], self.context)
        return [np.asarray(result) for result in jax.tree.leaves(results)]

    @cached_property
    def _data(self) -> list[Any]:
        return [self.loss.data(rows, self._size) for rows in self._rows]

    def _sum(self, add: Add, run: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Over this process's rows."""
        n_blocks = len(self._rows)
        if n_blocks == 1:
            add(run, 0, self._rows[0], sums := np.zeros(shape))
            return sums
        stripes = [np.zeros(shape) for _ in range(max(1, min(n_blocks, _STRIPES)))]

        def run_stripe(stripe: int) -> None:
            for block in range(stripe, n_blocks, len(stripes)):
                add(run, block, self._rows[block], stripes[stripe])

        spread(run_stripe, len(stripes), self._n_threads)
        with np.errstate(all="ignore"):
            return sum(stripes[1:], stripes[0])

    def _of_all(self, sums: np.ndarray) -> np.ndarray:
        return sums if self.cluster.total is None else self.cluster.total(sums)
