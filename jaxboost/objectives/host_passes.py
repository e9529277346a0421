"""The passes of a loss over rows in host memory: inside a `RowLoop` if there is a row program, else on XLA."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.memory import aligned_zeros, data_address, shared_with_jax
from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.programs import padded_size
from jaxboost.objectives.row_kernels import Adder
from jaxboost.objectives.row_loop import Operand, RowLoop, Rows
from jaxboost.objectives.row_programs import RowPrograms
from jaxboost.objectives.scores import Move
from jaxboost.rowwise.program import Program
from jaxboost.threads import spread

_XLA_BLOCK = 65536  # scores per call: few enough to stay in cache, many enough to hide the cost of a call


class Pass(NamedTuple):
    """A function in `passes`, and its arguments before the scores. See `Loss.careful`."""

    fn: Callable[..., Any]
    options: tuple[str, ...] = ()
    careful: bool = True


class Buffer:
    """Scores in one piece of memory, which kernels write as ``rows`` and XLA reads by `block`."""

    def __init__(self, loss: Loss, n_blocks: int, size: int) -> None:
        self._blocks, self._device = aligned_zeros((n_blocks, size, loss.k), np.dtype(float)), loss.device
        self.rows = self._blocks.reshape(-1, loss.k)[: loss.n]

    def block(self, block: int) -> jax.Array:
        """The last is padded by repeating its last row."""
        if block + 1 == len(self._blocks):
            self._blocks.reshape(-1, self.rows.shape[1])[len(self.rows) :] = self.rows[-1]
        return self._shared[block]

    @cached_property
    def _shared(self) -> list[jax.Array]:
        return shared_with_jax(list(self._blocks), self._device)


class HostPasses:
    """The scores of the rows of ``loss``, the trial scores that a move gives, and the context that passes read."""

    def __init__(self, loss: Loss, n_threads: int) -> None:
        n, most = loss.n, max(256, min(_XLA_BLOCK, 2 * _XLA_BLOCK // loss.k))
        n_blocks = 1 if n <= most // 3 else 2 * math.ceil(n / most / 2)
        self.loss, self._size = loss, max(n, 1) if loss.coupled else padded_size(math.ceil(n / n_blocks))
        if n_blocks == 1 and not loss.coupled:  # a fold reuses the programs of the whole, if few rows are wasted
            self._size = min((size for size in loss.sizes if 0 <= (size - n) * loss.k <= 2048), default=self._size)
        loss.sizes.add(self._size)
        self.blocks = [slice(start, min(start + self._size, n)) for start in range(0, n, self._size)]
        self._buffers = [Buffer(loss, len(self.blocks), self._size) for _ in range(2)]
        self._first = data_address(self._buffers[0].rows)
        self.rows = Rows(n, loss.k, n_threads, np.array([data_address(buffer.rows) for buffer in self._buffers]))
        self._programs, self._context = RowPrograms(loss, self.rows.longest_block), loss.context()
        self._copies: list[np.ndarray] | None = None  # of the context's leaves, which row programs are bound to

    @property
    def context(self) -> Context:
        return self._context

    @context.setter
    def context(self, context: Context) -> None:
        if self._copies is not None:
            for copy, old, new in zip(self._copies, *map(jax.tree.leaves, (self._context, context)), strict=True):
                if new is not old:
                    copy[...] = new
        self._context = context

    def buffer(self, is_trial: bool = False) -> Buffer:
        return self._buffers[is_trial != (int(self.rows.buffers[0]) != self._first)]

    def program(self, which: Pass, more: Sequence[np.ndarray]) -> Program | None:
        """``more`` are the arguments after the scores."""
        return self._programs.find(which.fn, which.options, (*more, self._context), which.careful)

    def loop_program(self, which: Pass, more: Sequence[np.ndarray]) -> Program | None:
        """The same, if there are enough rows for a `loop` with it."""
        program = self.program(which, more)
        return program if program is not None and self.loss.n >= program.lanes else None

    def loop(self, program: Program, more: Sequence[np.ndarray], out: Sequence[Any], adder: Adder) -> RowLoop:
        """It sees later writes to ``more``. Results go to the arrays in ``out``, or nowhere if that has None."""
        if self._copies is None:
            self._copies = [np.array(leaf, order="C") for leaf in jax.tree.leaves(self._context)]
        arrays = program.converted([*self._programs.inputs(self.buffer().rows, slice(None)), *more, *self._copies])
        n_by_row = len(arrays) - len(more) - len(self._copies)
        assert list(map(data_address, arrays[n_by_row:])) == list(map(data_address, (*more, *self._copies)))
        inputs = [Operand(arrays[1]), *map(Operand.by_row, arrays[2:n_by_row]), *map(Operand, (*more, *self._copies))]
        kinds = zip(out, program.results, strict=True)
        results = [self.rows.room(*kind) if array is None else Operand.by_row(array) for array, kind in kinds]
        return RowLoop(self.rows, program, inputs, results, adder)

    def fill(self, which: Pass, move: Move | None, more: Sequence[np.ndarray], out: Sequence[np.ndarray]) -> None:
        """Put a pass's results in ``out``, by way of Python. Coupled rows have their one term in row 0."""
        if move is not None:
            self._mover.run(move)
        buffer = self.buffer(move is not None)
        if program := self.program(which, more):
            program(self._programs.inputs(buffer.rows, slice(None)), (*more, *jax.tree.leaves(self._context)), out)
            return

        def run(block: int) -> None:
            for target, result in zip(out, self.by_xla(which, buffer, block, more), strict=True):
                own = target[self.blocks[block]]
                own[: len(result)] = result[: len(own)]

        spread(run, len(self.blocks), self.rows.n_threads)

    def by_xla(self, which: Pass, buffer: Buffer, block: int, more: Sequence[Any]) -> list[np.ndarray]:
        """The results for a padded block."""
        with jax.enable_x64(True), jax.debug_nans(False):  # the settings are per thread
            tree = self.loss.run(which.fn, which.options, buffer.block(block), *more, self._data[block], self._context)
        return [np.asarray(result) for result in jax.tree.leaves(tree)]

    @cached_property
    def _mover(self) -> RowLoop:
        return RowLoop(self.rows)

    @cached_property
    def _data(self) -> list[Any]:
        return [self.loss.data(rows, self._size) for rows in self.blocks]
