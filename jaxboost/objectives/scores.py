"""The raw scores of a set of rows, and the sums that a pass of the loss over them gives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.learner.interface import Array
from jaxboost.objectives import passes, row_kernels
from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.programs import padded_size
from jaxboost.threads import spread

_BLOCK = 65536  # scores per call of XLA: few enough to stay in cache, many enough to hide the cost of a call
_STRIPES = 64  # blocks are summed in this many fixed stripes, so that no sum depends on the number of threads


class Move(NamedTuple):
    """A trial step: row i gains ``values[leaf[i]]``."""

    leaf: Array  # (n,) int32
    values: Array  # (m, K) float64


class Scores(Protocol):
    """Every sum is over the rows of all processes. A pass with a `Move` leaves the scores as they are."""

    loss: Loss
    context: Context
    cluster: Cluster
    n_rows: int  # in all processes
    divisor: float  # turns the total loss into the figure in `history`
    grad: Array  # (n, K) float32, from the last `derive`
    hess: Array

    def reset(self, raw: np.ndarray) -> None:
        """Set the scores to ``raw``, which broadcasts to (n, K)."""

    def raw(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The scores of this process's rows, on the host."""

    def root(self) -> Array:
        """The leaf of every row in a tree with one node."""

    def commit(self) -> None:
        """Make the last move permanent."""

    def value(self, move: Move | None = None) -> Array:
        """The total loss."""

    def terms(self, move: Move | None = None) -> np.ndarray:
        """The weighted loss of each of this process's rows, on the host."""

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> Array:
        """Fill `grad` and `hess`; return the loss, the sums of |grad| and |hess| by column, and that of grad**2."""

    def leaf_sums(self, leaf: Array, n_nodes: int) -> Array:
        """Each leaf's sums of grad, |grad| and the curvature for leaves, side by side."""

    def probe(self, move: Move, dials: Dials) -> Array:
        """(m, 1 + K): each leaf's steered loss and gradient. For coupled rows only the sum of the losses counts."""

    def parameter_gradient(self) -> Any:
        """The gradient of the total loss with respect to the loss's parameters, on the host."""


class _Buffer:
    """One piece of memory, which Numba writes as ``rows`` and XLA reads as ``blocks``."""

    def __init__(self, n_blocks: int, size: int, loss: Loss) -> None:
        memory = np.zeros(n_blocks * size * loss.k + 8)
        start = -memory.ctypes.data % 64 // 8  # XLA shares only what starts on a 64-byte boundary
        blocks = memory[start : start - 8].reshape(n_blocks, size, loss.k)
        self.rows, self.blocks = blocks.reshape(-1, loss.k), jax.device_put(list(blocks), loss.device, may_alias=True)
        assert [block.unsafe_buffer_pointer() for block in self.blocks] == [block.ctypes.data for block in blocks]


class HostScores:
    """`Scores` in NumPy arrays. XLA sees one block at a time, on each of our threads, and Numba adds up."""

    def __init__(self, loss: Loss, n_threads: int, cluster: Cluster | None = None) -> None:
        self.loss, self.context, self._n_threads, self.cluster = loss, loss.context(), n_threads, cluster or Cluster()
        self._total = total = self.cluster.total
        n, most = loss.n, max(256, min(_BLOCK, 2 * _BLOCK // loss.k))
        n_blocks = 1 if n <= most // 3 else 2 * math.ceil(n / most / 2)
        self._size = max(n, 1) if loss.coupled else padded_size(math.ceil(n / n_blocks))
        if n_blocks == 1 and not loss.coupled:  # a fold reuses the programs of the whole, if few rows are wasted
            self._size = min((size for size in loss.sizes if 0 <= (size - n) * loss.k <= 2048), default=self._size)
        loss.sizes.add(self._size)
        self._rows = [slice(start, min(start + self._size, n)) for start in range(0, n, self._size)]
        self._data = [loss.data(rows, self._size) for rows in self._rows]
        self._scores, self._trial = (_Buffer(len(self._rows), self._size, loss) for _ in range(2))
        self._held: tuple[Dials, jax.Array] | None = None
        self.grad = self.hess = np.empty((0, 0), np.float32)
        self._curvature = [self.hess] * len(self._rows)
        counts = np.array([n, loss.divisor])
        counts = counts if total is None else total(counts)
        self.n_rows, self.divisor = int(counts[0]), float(counts[1])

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
        def add(block: int, rows: slice, sums: np.ndarray) -> None:
            with np.errstate(all="ignore"):
                sums += self._terms(block, move).sum()

        return float(self._sum(add, (1,))[0])

    def terms(self, move: Move | None = None) -> np.ndarray:
        parts = [np.empty(0)] * max(1, len(self._rows))
        spread(lambda block: parts.__setitem__(block, self._terms(block, move)), len(self._rows), self._n_threads)
        return np.concatenate(parts)

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> np.ndarray:
        n, k, how = self.loss.n, self.loss.k, (kind, treatment)
        width = k * (k + 1) // 2 if kind == "full" else k
        if self.hess.shape != (n, width):
            self.grad, self.hess = np.empty((n, k), np.float32), np.empty((n, width), np.float32)
        stacked = self._on_device(dials)

        def add(block: int, rows: slice, sums: np.ndarray) -> None:
            *results, self._curvature[block] = map(
                np.asarray, self._pass(passes.derivatives, how, block, move, stacked)
            )
            row_kernels.collect(*results, self.grad[rows], self.hess[rows], sums)

        return self._sum(add, (2 + k + width,))

    def leaf_sums(self, leaf: np.ndarray, n_nodes: int) -> np.ndarray:
        def add(block: int, rows: slice, sums: np.ndarray) -> None:
            row_kernels.add_derivatives(leaf[rows], self.grad[rows], self._curvature[block], sums)

        return self._sum(add, (n_nodes, 2 * self.loss.k + self.hess.shape[1]))

    def probe(self, move: Move, dials: Dials) -> np.ndarray:
        stacked = self._on_device(dials)

        def add(block: int, rows: slice, sums: np.ndarray) -> None:
            results = self._pass(passes.slopes, (), block, move, stacked)
            row_kernels.add_slopes(move.leaf[rows], *map(np.asarray, results), sums)

        return self._sum(add, (len(move.values), 1 + self.loss.k))

    def parameter_gradient(self) -> Any:
        leaves, structure = jax.tree.flatten(self.context.params)
        ends = np.cumsum([leaf.size for leaf in leaves])

        def add(block: int, rows: slice, sums: np.ndarray) -> None:
            gradient = self._pass(passes.parameter_gradient, (), block, None, np.int64(rows.stop - rows.start))
            sums += np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(gradient)])

        parts = np.split(self._sum(add, (ends[-1],)), ends[:-1])
        return jax.tree.unflatten(
            structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        )

    def _terms(self, block: int, move: Move | None) -> np.ndarray:
        rows = self._rows[block]
        return np.asarray(self._pass(passes.values, (), block, move))[: rows.stop - rows.start]

    def _pass(self, fn: Callable[..., Any], options: tuple[str, ...], block: int, move: Move | None, *more: Any) -> Any:
        rows, scores = self._rows[block], self._scores
        if move is not None:
            row_kernels.shift(scores.rows[rows], move.leaf[rows], move.values, self._trial.rows[rows])
            scores = self._trial
        with jax.enable_x64(True), jax.debug_nans(False):  # the settings are per thread
            return self.loss.run(fn, options, scores.blocks[block], *more, self._data[block], self.context)

    def _on_device(self, dials: Dials) -> jax.Array:
        """Many passes share the dials, and XLA takes an array that it holds much faster than a NumPy array."""
        if self._held is None or self._held[0] is not dials:
            self._held = dials, self.loss.put(np.array(dials))
        return self._held[1]

    def _sum(self, add: Callable[[int, slice, np.ndarray], None], shape: tuple[int, ...]) -> np.ndarray:
        n_blocks = len(self._rows)
        n_stripes = max(1, min(n_blocks, _STRIPES))
        stripes = [np.zeros(shape) for _ in range(n_stripes)]

        def run_stripe(stripe: int) -> None:
            for block in range(stripe, n_blocks, n_stripes):
                add(block, self._rows[block], stripes[stripe])

        if n_stripes == 1:
            run_stripe(0)
            sums = stripes[0]
        else:
            spread(run_stripe, n_stripes, self._n_threads)
            with np.errstate(all="ignore"):
                sums = np.sum(stripes, axis=0)
        return sums if self._total is None else self._total(sums)
