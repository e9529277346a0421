"""One loop over all rows in host memory: move the scores, run a row program, and add up what it gives.

A block of rows goes through all three while it is in the cache. Threads take fixed stripes of blocks, so that no sum
depends on their number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.memory import CACHE_LINE, aligned_zeros, data_address
from jaxboost.native.jobs import Member, Team, run_job
from jaxboost.native.structs import F64, I32, I64, Struct, address_of, call, call_rows, callee, caster, clear
from jaxboost.objectives import row_kernels
from jaxboost.objectives.programs import BLOCK_STEP
from jaxboost.objectives.row_kernels import NO_ADDER, Adder
from jaxboost.objectives.scores import Move
from jaxboost.rowwise.program import Program

_BLOCK_SCORES, _STRIPE_SCORES, _MOST_STRIPES = 4096, 4096, 64
_LINE = CACHE_LINE // 8
_doubles = caster(F64)


class State(Struct):
    n_rows: int
    n_outputs: int
    block_rows: int
    n_stripes: int
    cycles: int

    buffers: I64  # the addresses of the scores, and of the trial scores that a move gives
    is_moved: int
    leaf: I32
    values: F64

    # The program's arrays, of which the first is the scores. An adder reads those from `first_result` on.
    n_arrays: int
    first_result: int
    arrays: I64
    row_bytes: I64  # 0 if every block has the same
    thread_bytes: I64  # not 0 for results that are only added up, for which each thread has its own room
    tables: I64  # per thread: where its block's part of each array is

    n_nodes: int
    node_size: int
    stripe_size: int
    stripes: F64
    sums: F64  # (n_nodes, node_size)

    # Addresses of code. The program and the adder may be 0.
    shift: int
    program: int
    add: int
    run_stripe: int
    run: int


@callee
def _run_stripe(s: State, m: Member, stripe: int) -> None:
    size, table = s.n_nodes * s.node_size, s.tables + m.rank * (s.n_arrays + _LINE)
    sums, start = s.stripes + stripe * s.stripe_size, s.n_rows * stripe // s.n_stripes & -BLOCK_STEP
    last = s.n_rows * (stripe + 1) // s.n_stripes & (-BLOCK_STEP if stripe + 1 < s.n_stripes else -1)
    clear(sums, 2 * size)
    while start < last:
        n = s.block_rows if last - start >= s.block_rows + BLOCK_STEP else last - start
        for i in range(s.n_arrays):
            table[i] = s.arrays[i] + start * s.row_bytes[i] + m.rank * s.thread_bytes[i]
        offset = 8 * start * s.n_outputs
        table[0] = s.buffers[s.is_moved] + offset
        if s.is_moved:
            call(s.shift, _doubles(s.buffers[0] + offset), s.leaf + start, s.values, n, _doubles(table[0]))
        if s.program and not call_rows(s.program, n, table):
            sums[0] = np.nan
        if s.add:
            call(s.add, table + s.first_result, s.leaf + start, n, sums, size)
        start += n


@callee
def _run(s: State, m: Member) -> None:
    run_job(s, m, s.run_stripe, s.n_stripes, s.cycles)
    size, sums = s.n_nodes * s.node_size, s.sums
    clear(sums, size)
    for stripe in range(s.n_stripes):
        own = s.stripes + stripe * s.stripe_size
        for i in range(size):
            sums[i] += own[i] + own[size + i]


class Operand(NamedTuple):
    """An array of a row program or an adder, which must be C-ordered and of the type that those expect."""

    array: np.ndarray
    row_bytes: int = 0
    thread_bytes: int = 0

    @staticmethod
    def by_row(array: np.ndarray) -> "Operand":
        return Operand(array, array[:1].nbytes)


class Rows(NamedTuple):
    """What all the loops over one set of scores have in common."""

    n: int
    k: int
    n_threads: int
    buffers: np.ndarray  # as in `State`

    @property
    def longest_block(self) -> int:
        return min(max(_BLOCK_SCORES // self.k // BLOCK_STEP, 1) * BLOCK_STEP + BLOCK_STEP, max(self.n, 2 * BLOCK_STEP))

    def room(self, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        """For a result with rows of that ``shape``, which is only added up."""
        array = aligned_zeros((self.n_threads, self.longest_block + CACHE_LINE, *shape), dtype)
        return Operand(array, 0, array[0].nbytes)


class RowLoop:
    """``inputs`` follow the scores. The ``adder`` reads the ``results``."""

    def __init__(
        self,
        rows: Rows,
        program: Program | None = None,
        inputs: Sequence[Operand] = (),
        results: Sequence[Operand] = (),
        adder: Adder = NO_ADDER,
    ) -> None:
        operands = [Operand(rows.buffers), *inputs, *results]
        self._kept = operands, program  # the state has only their addresses
        wanted = min(rows.n * rows.k // _STRIPE_SCORES, rows.n // BLOCK_STEP, _MOST_STRIPES)
        if adder.by_leaf:  # each stripe has its own sums for every leaf
            wanted = min(wanted, max(rows.n // _STRIPE_SCORES, 2))
        s = self.state = State(n_rows=rows.n, n_outputs=rows.k, buffers=rows.buffers, node_size=adder.size, n_nodes=1)
        s.update(n_stripes=1 << max(wanted.bit_length() - 1, 0), cycles=rows.n * rows.k * (20 if program else 4))
        s.update(block_rows=(rows.longest_block - 1) // BLOCK_STEP * BLOCK_STEP, add=adder.address)
        s.program = 0 if program is None else program.address
        s.update(n_arrays=len(operands), first_result=1 + len(inputs), shift=row_kernels.shifter(rows.k))
        s.update(arrays=[data_address(each.array) for each in operands], run_stripe=address_of(_run_stripe))
        s.update(row_bytes=[each.row_bytes for each in operands], thread_bytes=[each.thread_bytes for each in operands])
        s.update(run=address_of(_run), tables=np.zeros(rows.n_threads * (len(operands) + _LINE), np.int64))
        self._team, self._capacity = Team(min(rows.n_threads, s.n_stripes), s.cycles), 0

    def reserve(self, n_nodes: int) -> None:
        """Make room for the sums of so many nodes."""
        if n_nodes > self._capacity:
            s, self._capacity = self.state, max(n_nodes, 2 * self._capacity)
            needed = 2 * self._capacity * s.node_size + row_kernels.spare(s.node_size)
            s.stripe_size = (needed // _LINE + 2) * _LINE
            s.allocate(stripes=s.n_stripes * s.stripe_size, sums=self._capacity * s.node_size)

    def run(self, move: Move | None = None, n_nodes: int = 1, leaf: np.ndarray | None = None) -> np.ndarray:
        """The flat sums. ``leaf`` is for an adder by leaf, if there is no move."""
        s = self.state
        self.reserve(n_nodes)
        if move is not None:
            s.update(is_moved=1, leaf=move.leaf, values=move.values, n_nodes=n_nodes)
        elif leaf is not None or s.is_moved:
            s.update(is_moved=0, leaf=leaf, n_nodes=n_nodes)
        self._team.run(s.run, s)
        if s.leaf is not None:
            s.update(leaf=None)  # it is as long as the rows
        return s.sums[: n_nodes * s.node_size].copy()
