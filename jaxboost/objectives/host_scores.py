"""`Scores` in NumPy arrays. A program sees one block of rows at a time, on each of our threads, and Numba adds up."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.objectives import passes, row_kernels
from jaxboost.objectives.host_passes import Buffer, HostPasses, Pass
from jaxboost.objectives.loss import Context, Loss, flattened, shaped_like
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.scores import Move
from jaxboost.threads import spread

_STRIPES = 64  # blocks are summed in this many fixed stripes, so that no sum depends on the number of threads
_VALUES = Pass(passes.values)

Add = Callable[[slice, Sequence[np.ndarray], np.ndarray], None]  # adds a pass's results for some rows to the sums


def _add_terms(rows: slice, results: Sequence[np.ndarray], sums: np.ndarray) -> None:
    sums[0] += row_kernels.total(results[0], rows.stop - rows.start)


def _add_sizes(_: slice, results: Sequence[np.ndarray], sums: np.ndarray) -> None:
    row_kernels.add_sizes(results[0], results[1], results[2], sums)


class HostScores:
    def __init__(self, loss: Loss, n_threads: int, cluster: Cluster | None = None) -> None:
        self.loss, self._n_threads, self.cluster = loss, n_threads, cluster or Cluster()
        self._passes, self._shift = HostPasses(loss), row_kernels.shifter(loss.k)
        self._rows, self._scores, self._trial = self._passes.rows, Buffer(self._passes), Buffer(self._passes)
        self._dials: Dials | None = None
        self._stacked, self._steers, self._needs_care = np.empty((len(Dials._fields), loss.k)), False, False
        self._derivatives: dict[int, list[np.ndarray]] = {}  # by the width of the Hessian
        self.grad = self.hess = self._curvature = np.empty((0, 0), np.float32)
        counts = self.cluster.of_all(np.array([loss.n, loss.divisor]))
        self.n_rows, self.divisor = int(counts[0]), float(counts[1])

    @property
    def context(self) -> Context:
        return self._passes.context

    @context.setter
    def context(self, context: Context) -> None:
        self._passes.use(context)

    def reset(self, raw: np.ndarray) -> None:
        self._scores.rows[:] = raw

    def raw(self, rows: np.ndarray | None = None) -> np.ndarray:
        return self._scores.rows.copy() if rows is None else self._scores.rows.take(rows, axis=0)

    def root(self) -> np.ndarray:
        return np.zeros(self.loss.n, np.int32)

    def commit(self) -> None:
        self._scores, self._trial = self._trial, self._scores

    def value(self, move: Move | None = None) -> float:
        return float(self.cluster.of_all(self._run(_VALUES, move, _add_terms, (1,)))[0])

    def terms(self, move: Move | None = None) -> np.ndarray:
        terms = np.empty(min(self.loss.n, 1) if self.loss.coupled else self.loss.n)

        def keep(rows: slice, results: Sequence[np.ndarray], _: np.ndarray) -> None:
            terms[rows] = results[0][: rows.stop - rows.start]

        self._run(_VALUES, move, keep, (0,))
        return terms

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> np.ndarray:
        n, k = self.loss.n, self.loss.k
        width = k * (k + 1) // 2 if kind == "full" else k
        if width not in self._derivatives:
            self._derivatives[width] = [np.empty((n, size), np.float32) for size in (k, width, width)]
        out = self._derivatives[width][: 1 + passes.n_curvatures(kind, treatment)]
        self.grad, self.hess, self._curvature = out[0], out[1], out[-1]
        sums = self._derived(passes.derivatives, (kind, treatment), move, dials, _add_sizes, (2 + k + width,), out)
        return self.cluster.of_all(sums)

    def leaf_sums(self, leaf: np.ndarray, n_nodes: int) -> np.ndarray:
        grad, curvature, k = self.grad, self._curvature, self.loss.k
        add_derivatives = row_kernels.derivative_adder(k, curvature.shape[1])

        def add(block: int, sums: np.ndarray) -> None:
            rows = self._rows[block]
            add_derivatives(leaf[rows], grad[rows], curvature[rows], sums)

        sums = self._sum(add, (2, n_nodes, 2 * k + curvature.shape[1]))
        return self.cluster.of_all(sums[0] + sums[1])

    def probe(self, move: Move, dials: Dials) -> np.ndarray:
        def add(rows: slice, results: Sequence[np.ndarray], sums: np.ndarray) -> None:
            row_kernels.slope_adder(self.loss.k)(move.leaf[rows], *results, sums)

        sums = self._derived(passes.slopes, (), move, dials, add, (2, len(move.values), 1 + self.loss.k))
        return self.cluster.of_all(sums[0] + sums[1])

    def parameter_gradient(self) -> Any:
        def add(block: int, sums: np.ndarray) -> None:
            which, n_real = Pass(passes.parameter_gradient), np.int64(len(self._scores.parts[block]))
            sums += flattened(self._passes.xla.run(which, self._scores, block, (n_real,), self.context))

        params = self.context.params
        return shaped_like(params, self.cluster.of_all(self._sum(add, flattened(params).shape)))

    def _derived(
        self,
        fn: Callable[..., Any],
        options: tuple[str, ...],
        move: Move | None,
        dials: Dials,
        add: Add,
        shape: tuple[int, ...],
        out: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Sum a pass that differentiates, with care only if that turns out to be needed."""
        if self._dials is not dials:  # many passes share them
            self._dials, self._stacked[:] = dials, dials
            self._steers = bool(np.isfinite(dials.cap).any() or dials.pull.any())
        # The test of a full Hessian's blocks would hide a NaN.
        careful = self._needs_care or "full" in options or (self._steers and (fn is passes.slopes or "rough" in options))
        hasty, more = Pass(fn, options, False), (self._stacked,)
        if is_tried := not careful and self._passes.has_program(hasty, more):
            sums = self._run(hasty, move, add, shape, more, out)
            if row_kernels.are_below(sums.ravel(), passes.LARGEST):
                return sums
        sums = self._run(Pass(fn, options), move, add, shape, more, out)
        self._needs_care |= is_tried and bool(np.isfinite(sums).all())  # else the move just left the domain
        return sums

    def _run(self, which: Pass, move: Move | None, add: Add, shape: tuple[int, ...], *arrays: Any) -> np.ndarray:
        scores, trial = self._scores, self._trial
        calls = self._passes.calls(which, scores if move is None else trial, *arrays)

        def run(block: int, sums: np.ndarray) -> None:
            rows = self._rows[block]
            if move is not None:
                self._shift(scores.parts[block], move.leaf[rows], move.values, trial.parts[block])
            add(rows, calls[block](), sums)

        return self._sum(run, shape)

    def _sum(self, add: Callable[[int, np.ndarray], None], shape: tuple[int, ...]) -> np.ndarray:
        """Over the blocks of this process's rows."""
        n_blocks = len(self._rows)
        if n_blocks == 1:
            add(0, sums := np.zeros(shape))
            return sums
        stripes = [np.zeros(shape) for _ in range(max(1, min(n_blocks, _STRIPES)))]

        def run_stripe(stripe: int) -> None:
            for block in range(stripe, n_blocks, len(stripes)):
                add(block, stripes[stripe])

        spread(run_stripe, len(stripes), self._n_threads)
        with np.errstate(all="ignore"):
            return sum(stripes[1:], stripes[0])
