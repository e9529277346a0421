"""A few rows as one block, for questions about the loss that need no full pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.targets import Targets
from jaxboost.objectives import passes
from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.row_programs import RowPrograms

_SHARED_GROUP_ROWS = 2048
_ROUNDING = 1e-5  # a loss may compute in float32
_MOVES = 176  # scans are padded to this many moves, so that all share one program


def joined(parts: list[Targets]) -> Targets:
    """The rows of several processes, whose groups differ."""
    if len(parts) == 1:
        return parts[0]
    parts = [p if p.group is None else replace(p, group=p.group * len(parts) + rank) for rank, p in enumerate(parts)]
    names = [name for name in ("y", "weight", "group", "group_weight") if getattr(parts[0], name) is not None]
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    extras = {name: np.concatenate([part.extras[name] for part in parts]) for name in parts[0].extras}
    positions = [np.arange(len(part)) if part.position is None else part.position for part in parts]
    return Targets(**columns, extras=extras, position=np.concatenate(positions))


class Sample:
    """Every process holds the same sample and gets the same answers. Methods take the scores of its own `rows`.

    Coupled rows are not sampled, except that processes share only some whole groups. A sample that is
    ``for_scans``, which try hundreds of moves for each output, is smaller with many outputs.
    """

    def __init__(
        self, loss: Loss, cluster: Cluster | None = None, include: np.ndarray | None = None, for_scans: bool = False
    ) -> None:
        self._cluster = cluster = cluster or Cluster()
        counts = cluster.gather(loss.n)
        n, n_all, first = loss.n, sum(counts), sum(counts[: cluster.rank])
        if loss.coupled:
            self.rows = np.arange(n) if cluster.size == 1 else _whole_groups(loss.targets, _SHARED_GROUP_ROWS / n_all)
        else:
            most = max(2**13 // loss.k**2, 128) if for_scans else 512
            self._size, drawn = min(max(2**17 // loss.k**2, 64), most, 512), np.arange(min(n_all, 512))
            if n_all > self._size:  # from all processes' rows in a line, so the sample is that of a single process
                drawn = _drawn(n_all, self._size)
                if include is not None:
                    wanted = np.concatenate(cluster.gather(include + first))
                    drawn = np.concatenate([wanted, drawn[~np.isin(drawn, wanted)]])[: self._size]
            self.rows = drawn[(drawn >= first) & (drawn < first + n)] - first
        is_all = len(self.rows) == n and (loss.coupled or n_all <= self._size)
        parts = cluster.gather(loss.targets if is_all else loss.targets.take(self.rows))
        self.loss, self._first = loss.on(joined(parts)), sum(map(len, parts[: cluster.rank]))
        self._size = self.loss.n if loss.coupled else self._size
        self.is_whole, self._programs = self.loss.n == n_all, RowPrograms(self.loss, self.loss.n)
        self.weight = np.ones(self.loss.n) if self.loss.weight is None else self.loss.weight

    def scan(self, moves: np.ndarray, scores: np.ndarray, context: Context) -> np.ndarray:
        """(C, rows): the terms at the ``scores`` plus each of the (C, K) moves."""
        size = -(-len(moves) // _MOVES) * _MOVES
        return self._cluster.agreed(self._for_each(passes.moved, moves, size, scores, context))

    def surroundings(self, scores: np.ndarray, reach: np.ndarray, context: Context) -> np.ndarray:
        """(5, rows, K): see `passes.surroundings`."""
        each = self._for_each(passes.surroundings, np.eye(len(reach), dtype=bool), len(reach), scores, reach, context)
        by_row = np.ascontiguousarray(each.transpose(2, 0, 1))  # NumPy is fast along adjacent rows
        return self._cluster.agreed(by_row).transpose(0, 2, 1)

    def require_one_loss(self, scores: np.ndarray) -> None:
        """Refuse processes whose losses give different values on these same rows."""
        if self._cluster.size == 1:
            return
        terms = self._for_each(passes.moved, np.zeros((1, self.loss.k)), 1, scores, self.loss.context())
        first, *others = self._cluster.gather(np.abs(terms[np.isfinite(terms)]).sum())
        for rank, other in enumerate(others, 1):
            if abs(other - first) > _ROUNDING * (first + 1e-9 * self.weight.sum()):
                raise ValueError(
                    f"The loss {self.loss.objective.name} gives other values in process {rank} than in process 0, on "
                    "the same rows. Give it the same constants in each: not ones worked out from a process's own rows."
                )

    def outputs_are_coupled(self, scores: np.ndarray, context: Context) -> bool:
        """Whether the full Hessian should pay: the rows tie their outputs together, and pin them jointly."""
        scores = self._shared(scores)
        if program := self._programs.find(passes.blocks, (), (context,)):
            results = program(self._programs.inputs(scores, slice(None)), jax.tree.leaves(context))
        else:
            results = self.loss.run(passes.blocks, (), self._padded(scores), self._data, context)
        blocks, convex = (np.asarray(result)[: self.loss.n] for result in results)
        scale = np.sqrt(np.abs(np.diagonal(blocks.mean(0))))
        if not scale.all():
            return False
        blocks = blocks / np.outer(scale, scale)
        # In convex rows, couplings count even if they cancel over the table, since they may not within a leaf.
        cross = (np.abs(blocks).mean(0) if convex.mean() > 0.9 else np.abs(blocks.mean(0))) - np.eye(len(scale))
        return bool(cross.max() > 0.3 and np.linalg.eigvalsh(blocks.mean(0))[0] > 1e-6)

    def _for_each(self, fn: Callable[..., Any], items: np.ndarray, size: int, scores: np.ndarray, *more: Any) -> Any:
        """For XLA, the ``items`` are padded to ``size``. The last of ``more`` is the context."""
        scores = self._shared(scores)
        if program := self._programs.find(fn, (), (items[0], *more)):
            rows = self._programs.inputs(scores, slice(None))
            return program.for_each(items, rows, jax.tree.leaves(more), self.loss.n_threads)
        padded = np.resize(items, (size, items.shape[1])), self._padded(scores)
        results = self.loss.run(passes.for_each, (fn,), *padded, *more[:-1], self._data, more[-1])
        return np.asarray(results)[: len(items), : self.loss.n]

    @cached_property
    def _data(self) -> Any:
        return self.loss.data(slice(None), self._size)

    def _shared(self, scores: np.ndarray) -> np.ndarray:
        """The scores of the whole sample."""
        if self._cluster.size == 1:
            return scores
        whole = np.zeros((self.loss.n, self.loss.k))
        whole[self._first : self._first + len(scores)] = scores
        return self._cluster.of_all(whole)

    def _padded(self, scores: np.ndarray) -> np.ndarray:
        return scores if len(scores) == self._size else scores.take(np.arange(self._size), axis=0, mode="clip")


@lru_cache(maxsize=16)
def _drawn(n_rows: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).choice(n_rows, size, replace=False)


def _whole_groups(targets: Targets, share: float) -> np.ndarray:
    assert targets.group is not None
    ids = np.random.default_rng(0).permutation(np.unique(targets.group))
    return np.flatnonzero(np.isin(targets.group, ids[: int(np.ceil(share * len(ids)))]))
