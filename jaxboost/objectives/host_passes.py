"""Run a pass of the loss on one block of rows in host memory: as a row program if there is one, else on XLA."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.memory import aligned_zeros, shared_with_jax
from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.programs import padded_size
from jaxboost.objectives.row_programs import RowPrograms

_BLOCK = 65536  # scores per call: few enough to stay in cache, many enough to hide the cost of a call

Call = Callable[[], Sequence[np.ndarray]]


class Pass(NamedTuple):
    """A function in `passes`, and its arguments before the scores. See `Loss.careful`."""

    fn: Callable[..., Any]
    options: tuple[str, ...] = ()
    careful: bool = True


class Buffer:
    """The scores as one piece of memory, which Numba writes as ``rows`` or ``parts``, and XLA reads by `block`."""

    def __init__(self, passes: "HostPasses") -> None:
        loss = passes.loss
        self._blocks, self._device = aligned_zeros((len(passes.rows), passes.size, loss.k), np.dtype(float)), loss.device
        self.rows = self._blocks.reshape(-1, loss.k)[: loss.n]
        self.parts = [self.rows[rows] for rows in passes.rows]

    def block(self, block: int) -> jax.Array:
        """Padded by repeating its last row."""
        part = self.parts[block]
        self._blocks[block, len(part) :] = part[-1]
        return self._shared[block]

    @cached_property
    def _shared(self) -> list[jax.Array]:
        return shared_with_jax(list(self._blocks), self._device)


class HostPasses:
    """Cuts the rows of ``loss`` into blocks, and keeps the calls of each pass on them ready."""

    def __init__(self, loss: Loss) -> None:
        n, most = loss.n, max(256, min(_BLOCK, 2 * _BLOCK // loss.k))
        n_blocks = 1 if n <= most // 3 else 2 * math.ceil(n / most / 2)
        self.loss, self.size = loss, max(n, 1) if loss.coupled else padded_size(math.ceil(n / n_blocks))
        if n_blocks == 1 and not loss.coupled:  # a fold reuses the programs of the whole, if few rows are wasted
            self.size = min((size for size in loss.sizes if 0 <= (size - n) * loss.k <= 2048), default=self.size)
        loss.sizes.add(self.size)
        self.rows = [slice(start, min(start + self.size, n)) for start in range(0, n, self.size)]
        self._programs, self.xla = RowPrograms(loss, self.size), XlaPasses(loss, self.rows, self.size)
        self._calls: dict[Hashable, list[Call]] = {}
        self.use(loss.context())

    def use(self, context: Context) -> None:
        """Have later passes read this context."""
        self.context = context
        self._calls.clear()

    def has_program(self, which: Pass, more: tuple[np.ndarray, ...]) -> bool:
        return self._program(which, more) is not None

    def calls(
        self, which: Pass, buffer: Buffer, more: tuple[np.ndarray, ...] = (), out: Sequence[np.ndarray] = ()
    ) -> list[Call]:
        """One for each block. They give the results, of which the last are written to the rows of ``out``.

        ``more`` are the arguments after the scores. They and ``out`` must be the same arrays whenever ``which`` is.
        """
        calls = self._calls.get((which, buffer))
        if calls is None:
            program, shared = self._program(which, more), (*more, *map(np.asarray, jax.tree.leaves(self.context)))
            calls = self._calls[which, buffer] = []
            for block, rows in enumerate(self.rows):
                own = [array[rows] for array in out]
                if program is None:
                    calls.append(partial(self.xla.run, which, buffer, block, more, self.context, own))
                else:
                    calls.append(program.bind(self._programs.inputs(buffer.parts[block], rows), shared, own))
        return calls

    def _program(self, which: Pass, more: tuple[np.ndarray, ...]) -> Any:
        return self._programs.find(which.fn, which.options, (*more, self.context), which.careful)


class XlaPasses:
    """Apart from `HostPasses`, whose calls would else hold it in a cycle, and its memory with it."""

    def __init__(self, loss: Loss, rows: list[slice], size: int) -> None:
        self._loss, self._rows, self._size = loss, rows, size

    def run(
        self, which: Pass, buffer: Buffer, block: int, more: Sequence[Any], context: Context, out: Sequence[Any] = ()
    ) -> list[np.ndarray]:
        """The results for a padded block. The last ones go to ``out``, without the padding."""
        with jax.enable_x64(True), jax.debug_nans(False):  # the settings are per thread
            tree = self._loss.run(which.fn, which.options, buffer.block(block), *more, self._data[block], context)
        results = [np.asarray(result) for result in jax.tree.leaves(tree)]
        for place, target in enumerate(out, len(results) - len(out)):
            target[:] = results[place][: len(target)]
            results[place] = target
        return results

    @cached_property
    def _data(self) -> list[Any]:
        return [self._loss.data(rows, self._size) for rows in self._rows]
