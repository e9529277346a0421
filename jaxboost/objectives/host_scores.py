"""`Scores` in NumPy arrays, which a `RowLoop` for each kind of pass adds up."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.objectives import passes, row_kernels
from jaxboost.objectives.host_passes import HostPasses, Pass
from jaxboost.objectives.loss import Context, Loss, flattened, shaped_like
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.row_loop import Operand, RowLoop
from jaxboost.objectives.scores import Move
from jaxboost.threads import spread

VALUES = Pass(passes.values)


class HostScores:
    def __init__(self, loss: Loss, n_threads: int, cluster: Cluster | None = None) -> None:
        self.loss, self.cluster, self._passes = loss, cluster or Cluster(), HostPasses(loss, n_threads)
        self._dials: Dials | None = None
        self._stacked, self._steers, self._needs_care = np.empty((len(Dials._fields), loss.k)), False, False
        self._derivatives: dict[bool, list[np.ndarray]] = {}  # by whether the Hessian is full
        self._loops: dict[Pass, tuple[RowLoop, list[np.ndarray] | None]] = {}  # and what Python must fill for it
        self._leaf_loops: dict[int, RowLoop] = {}  # by the identity of the curvature
        self.grad = self.hess = self._curvature = np.empty((0, 0), np.float32)
        self.last: Pass = VALUES  # the pass that last differentiated
        counts = self.cluster.of_all(np.array([loss.n, loss.divisor]))
        self.n_rows, self.divisor = int(counts[0]), float(counts[1])

    @property
    def context(self) -> Context:
        return self._passes.context

    @context.setter
    def context(self, context: Context) -> None:
        self._passes.context = context

    def reset(self, raw: np.ndarray) -> None:
        self._passes.buffer().rows[:] = raw

    def raw(self, rows: np.ndarray | None = None) -> np.ndarray:
        scores = self._passes.buffer().rows
        return scores.copy() if rows is None else scores.take(rows, axis=0)

    def root(self) -> np.ndarray:
        return np.zeros(self.loss.n, np.int32)

    def commit(self) -> None:
        buffers = self._passes.rows.buffers
        buffers[1], buffers[0] = buffers.tolist()

    def value(self, move: Move | None = None) -> float:
        return float(self.cluster.of_all(self._run(VALUES, move))[0])

    def terms(self, move: Move | None = None) -> np.ndarray:
        terms = np.empty(self.loss.n)
        if program := self._passes.loop_program(VALUES, ()):
            self._passes.loop(program, (), [terms], row_kernels.NO_ADDER).run(move)
        else:
            self._passes.fill(VALUES, move, (), [terms])
        return terms[:1] if self.loss.coupled else terms

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> np.ndarray:
        self.grad, *curvatures = self._derivative_arrays(kind, treatment)
        self.hess, self._curvature = curvatures[0], curvatures[-1]
        sums, self.last = self._derived(passes.derivatives, (kind, treatment), move, dials, 1)
        return self.cluster.of_all(sums)

    def leaf_sums(self, leaf: np.ndarray, n_nodes: int) -> np.ndarray:
        return self.cluster.of_all(self.leaf_loop().run(None, n_nodes, leaf).reshape(n_nodes, -1))

    def probe(self, move: Move, dials: Dials) -> np.ndarray:
        n_nodes = len(move.values)
        return self.cluster.of_all(self._derived(passes.slopes, (), move, dials, n_nodes)[0].reshape(n_nodes, -1))

    def parameter_gradient(self) -> Any:
        blocks, params, which = self._passes.blocks, self.context.params, Pass(passes.parameter_gradient)
        parts = np.zeros((len(blocks), len(flattened(params))))

        def run(block: int) -> None:
            n_real = np.int64(blocks[block].stop - blocks[block].start)
            parts[block] = flattened(self._passes.by_xla(which, self._passes.buffer(), block, (n_real,)))

        spread(run, len(blocks), self._passes.rows.n_threads)
        with np.errstate(all="ignore"):
            return shaped_like(params, self.cluster.of_all(parts.sum(0)))

    def leaf_loop(self) -> RowLoop:
        """The one behind `leaf_sums`."""
        if id(self._curvature) not in self._leaf_loops:
            results = [*map(Operand.by_row, (self.grad, self._curvature))]
            adder = row_kernels.derivative_adder(self.loss.k, self.hess.shape[1])
            self._leaf_loops[id(self._curvature)] = RowLoop(self._passes.rows, None, (), results, adder)
        return self._leaf_loops[id(self._curvature)]

    def whole_loop(self, which: Pass) -> RowLoop | None:
        """The loop behind a pass that has been run, unless Python has a part in it."""
        loop, filled = self._loops[which]
        return loop if filled is None else None

    def _derivative_arrays(self, kind: Any, treatment: str) -> list[np.ndarray]:
        n, k, is_full = self.loss.n, self.loss.k, kind == "full"
        if is_full not in self._derivatives:
            width = k * (k + 1) // 2 if is_full else k
            self._derivatives[is_full] = [np.empty((n, size), np.float32) for size in (k, width, width)]
        return self._derivatives[is_full][: 1 + passes.n_curvatures(kind, treatment)]

    def _derived(
        self, fn: Callable[..., Any], options: tuple[str, ...], move: Move | None, dials: Dials, n_nodes: int
    ) -> tuple[np.ndarray, Pass]:
        """Sum a pass that differentiates, with care only if that turns out to be needed."""
        if self._dials is not dials:  # many passes share them
            self._dials, self._stacked[:] = dials, dials
            self._steers = bool(np.isfinite(dials.cap).any() or dials.pull.any())
        is_steered = self._steers and (fn is passes.slopes or "rough" in options)
        # The test of a full Hessian's blocks would hide a NaN.
        hasty, careful = Pass(fn, options, False), self._needs_care or "full" in options or is_steered
        if is_tried := not careful and self._passes.program(hasty, (self._stacked,)) is not None:
            sums = self._run(hasty, move, n_nodes)
            if np.abs(sums).max() < passes.LARGEST:
                return sums, hasty
        sums = self._run(Pass(fn, options), move, n_nodes)
        self._needs_care |= is_tried and bool(np.isfinite(sums).all())  # else the move just left the domain
        return sums, Pass(fn, options)

    def _run(self, which: Pass, move: Move | None, n_nodes: int = 1) -> np.ndarray:
        """The sums over this process's rows."""
        if which not in self._loops:
            self._loops[which] = self._new_loop(which)
        loop, filled = self._loops[which]
        if filled is None:
            return loop.run(move, n_nodes)
        self._passes.fill(which, move, () if which == VALUES else (self._stacked,), filled)
        return loop.run(None, n_nodes, None if move is None else move.leaf)

    def _new_loop(self, which: Pass) -> tuple[RowLoop, list[np.ndarray] | None]:
        n, k, more = self.loss.n, self.loss.k, () if which == VALUES else (self._stacked,)
        out: list[Any] = []  # after the terms
        if which == VALUES:
            adder = row_kernels.term_adder()
        elif which.fn is passes.slopes:
            out, adder = [None], row_kernels.slope_adder(k)
        else:
            out = [*self._derivative_arrays(*which.options)]
            adder = row_kernels.size_adder(k, out[1].shape[1])
        if program := self._passes.loop_program(which, more):
            return self._passes.loop(program, more, [None, *out], adder), None
        filled = [self._terms, *(np.empty((n, k)) if array is None else array for array in out)]
        return RowLoop(self._passes.rows, None, (), [*map(Operand.by_row, filled)], adder), filled

    @cached_property
    def _terms(self) -> np.ndarray:
        return np.zeros(self.loss.n)
