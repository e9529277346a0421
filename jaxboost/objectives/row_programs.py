"""The passes of a loss on independent rows as `rowwise` programs, where those can express it."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxboost.objectives import passes, programs
from jaxboost.objectives.loss import POSITION, Loss
from jaxboost.rowwise.entries import Unsupported
from jaxboost.rowwise.program import Program

# In instructions. A longer program takes longer to compile than XLA does, as would the derivatives of a longer value.
_BUDGET, _VALUE_BUDGET = 6000, 2000


class RowPrograms:
    """Finds the programs for the rows of ``loss``, which are passed to them up to ``size`` at a time."""

    def __init__(self, loss: Loss, size: int) -> None:
        self._loss, self._columns = loss, loss.columns()
        self._positions = np.arange(0 if loss.coupled else size, dtype=np.uint32)
        self._found: dict[Hashable, Program | None] = {}

    def find(self, fn: Callable[..., Any], options: tuple[str, ...], shared: Any, careful: bool = True) -> Any:
        """``fn(loss, *options, scores, *more, data, context)`` for ``shared = (*more, context)``, or else None.

        Unless it is ``careful``, see `Loss.careful`.
        """
        name = fn, options, careful
        if name not in self._found:
            is_possible = not self._loss.coupled and (fn is passes.values or self.find(passes.values, (), shared[-1:]))
            self._found[name] = self._compile(fn, options, shared, careful) if is_possible else None
        return self._found[name]

    def inputs(self, scores: np.ndarray, rows: slice) -> list[np.ndarray]:
        """What a program reads by row."""
        return [scores, self._positions[: len(scores)], *[column[rows] for column in self._columns.values()]]

    def _compile(self, fn: Callable[..., Any], options: tuple[str, ...], shared: Any, careful: bool) -> Program | None:
        loss, (leaves, structure) = copy.copy(self._loss), jax.tree.flatten(shared)
        loss.careful, budget = careful, _VALUE_BUDGET if fn is passes.values else _BUDGET

        def flat(by_row: list[jax.Array], leaves: list[jax.Array]) -> list[jax.Array]:
            (scores, *columns), (*more, context) = by_row, jax.tree.unflatten(structure, leaves)
            data = dict(zip([POSITION, *self._columns], columns, strict=True))
            return jax.tree.leaves(fn(loss, *options, scores, *more, data, context))

        def build() -> Program | None:
            try:
                with programs.precise():
                    return Program(flat, self.inputs(np.empty((0, loss.k)), slice(0)), leaves, budget, not careful)
            except Unsupported:
                return None

        kinds = tuple(self._columns), structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return programs.kept((loss.key, fn, options, careful, kinds), build)
