"""The loop over rows around a function's entries, as machine code that runs without the GIL."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import binding, ir

from jaxboost.compiling import kernel
from jaxboost.memory import data_address
from jaxboost.native.structs import call_rows
from jaxboost.rowwise.arrays import Arrays
from jaxboost.rowwise.entries import Entries, Entry, Unsupported, item_type
from jaxboost.simd import shuffle, splat
from jaxboost.threads import spread

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WIDEST_ROW = 128  # LLVM's time grows faster than the number of loads and stores
_WORTH_A_THREAD = 10_000  # numbers read
_TILE = 8  # columns
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_void_p)


class Program:
    """``fn(rows, shared)``, where ``rows`` and the results have an axis of rows, and no row depends on another.

    Args:
        fn: takes two lists of arrays, and returns arrays. Build the program where float64 is on.
        rows: arrays like those that it will get, with any number of rows.
        shared: arrays like those that every row reads.
        budget: about the most instructions that it may unroll to.
        hopeful: take ``jnp.isfinite`` to be true, which lets a log-sum-exp and its derivative share their
            exponentials. If it is false on some row, every result of the call is NaN.

    Raises:
        Unsupported: only XLA can compile ``fn``.
    """

    def __init__(
        self, fn: Callable[..., Any], rows: Sequence[Any], shared: Sequence[Any], budget: int, hopeful: bool = False
    ) -> None:
        one_row = [jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype) for array in rows]
        traced = jax.make_jaxpr(fn)(one_row, [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in shared])
        if any(aval.size > _WIDEST_ROW for aval in (*one_row, *traced.out_avals)):
            raise Unsupported("a wide row")
        self.results = [(aval.shape[1:], aval.dtype) for aval in traced.out_avals]
        self._inputs = [aval.dtype for aval in traced.in_avals]
        # A short function has little to do while it waits for a result, so several registers of rows take turns.
        for n_registers, most in ((4, 400), (2, 700), (1, budget)):
            self.lanes = n_registers * _register_lanes()
            try:
                self._engine = _machine_code(_module(traced, len(rows), self.lanes, most, hopeful))
                break
            except Unsupported:
                if n_registers == 1:
                    raise
        self.address = self._engine.get_function_address("rows")  # see `_module`
        self._function = _SIGNATURE(self.address)
        self._table = ctypes.c_size_t * (len(self._inputs) + len(self.results))

    def __call__(self, rows: Sequence[Any], shared: Sequence[Any], out: Sequence[Any] = ()) -> list[np.ndarray]:
        """The results. The last ones go to the C-ordered arrays ``out``."""
        n = len(rows[0])
        results = [np.empty((n, *shape), dtype) for shape, dtype in self.results[: len(self.results) - len(out)]]
        results += out
        if n >= self.lanes:
            arrays = [*self.converted((*rows, *shared)), *results]
            if not self._function(n, self._table(*map(data_address, arrays))):
                for result in results:
                    result.fill(np.nan)
        elif n:
            for result, longer in zip(results, self(self._padded(rows), shared), strict=True):
                result[:] = longer[:n]
        return results

    def for_each(self, items: np.ndarray, rows: Sequence[Any], shared: Sequence[Any], n_threads: int = 1) -> np.ndarray:
        """The one result, stacked, with each of the ``items`` in turn as the first shared array."""
        n, ((shape, dtype),) = len(rows[0]), self.results
        arrays = self.converted((*self._padded(rows), items, *shared))
        items, result = arrays[len(rows)], np.empty((len(items), len(arrays[0]), *shape), dtype)
        n_parts = max(1, min(n_threads, len(items), len(items) * arrays[0].size // _WORTH_A_THREAD))

        def run(part: int) -> None:
            own = slice(len(items) * part // n_parts, len(items) * (part + 1) // n_parts)
            table = np.array([*map(data_address, (*arrays, result[own]))])
            table[len(rows)], sizes = data_address(items[own]), (items[0].nbytes, result[0].nbytes)
            _repeat(self.address, len(arrays[0]), table, len(rows), len(items[own]), *sizes)

        spread(run, n_parts, n_threads)
        return result[:, :n]

    def converted(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """In the types and the order that the machine code reads. Those that are so already are not copied."""
        return [*map(np.ascontiguousarray, inputs, self._inputs)]

    def _padded(self, rows: Sequence[Any]) -> Sequence[Any]:
        return rows if len(rows[0]) >= self.lanes else [a.take(np.arange(self.lanes), 0, mode="clip") for a in rows]


@kernel(_nrt=False)
def _repeat(function: int, n_rows: int, table: np.ndarray, item: int, count: int, item_bytes: int, step: int) -> None:
    for _ in range(count):
        call_rows(function, n_rows, table.ctypes.data)
        table[item] += item_bytes
        table[-1] += step


def _module(traced: Any, n_by_row: int, lanes: int, budget: int, hopeful: bool) -> ir.Module:
    """The function ``rows(n_rows, the addresses of the inputs and results)``, for at least ``lanes`` rows.

    It returns whether it got to the end, which it does unless a hope fails.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_I32, [_I64, _I8.as_pointer().as_pointer()]), "rows")
    (n_rows, table), start = function.args, function.append_basic_block()
    builder, avals, n_inputs = ir.IRBuilder(start), [*traced.in_avals, *traced.out_avals], len(traced.in_avals)
    entries = Entries(builder, lanes, budget, hopeful)
    entries.spend(3 * sum(aval.size for aval in avals))
    arrays = [
        _Memory(builder, builder.load(builder.gep(table, [_I64(i)])), aval, lanes) for i, aval in enumerate(avals)
    ]
    shared = [array.read_shared() for array in arrays[n_by_row:n_inputs]]
    last, loop, end = builder.sub(n_rows, _I64(lanes)), function.append_basic_block(), function.append_basic_block()
    builder.branch(loop)

    builder.position_at_end(loop)
    row = builder.phi(_I64)
    results = Arrays(entries).run(traced, [array.read(row) for array in arrays[:n_by_row]] + shared)
    for array, result in zip(arrays[n_inputs:], results, strict=True):
        array.write(row, result)
    following = builder.add(row, _I64(lanes))  # the last vector overlaps the one before it
    row.add_incoming(_I64(0), start)
    row.add_incoming(builder.select(builder.icmp_signed("<", following, last), following, last), loop)
    holds = builder.icmp_signed("==", builder.bitcast(entries.hopes_hold, ir.IntType(lanes)), ir.IntType(lanes)(-1))
    builder.cbranch(builder.and_(holds, builder.icmp_signed("<", row, last)), loop, end)
    builder.position_at_end(end)
    builder.ret(builder.zext(holds, _I32))
    return module


class _Memory:
    """An array, read and written as entries. A tile of rows is moved whole, and shuffled into its columns."""

    def __init__(self, builder: ir.IRBuilder, address: Any, aval: Any, lanes: int) -> None:
        if not aval.size:
            raise Unsupported("an empty array")
        self._builder, self._shape, self._width, self._lanes = builder, aval.shape, aval.size, lanes
        self._item, self._stored = item_type(aval.dtype), _I8 if aval.dtype.kind == "b" else item_type(aval.dtype)
        self._pointer = builder.bitcast(address, self._stored.as_pointer())

    def read_shared(self) -> np.ndarray:
        items = [self._builder.load(self._builder.gep(self._pointer, [_I64(i)]), align=1) for i in range(self._width)]
        return self._entries([splat(self._builder, item, self._lanes) for item in items])

    def read(self, row: Any) -> np.ndarray:
        builder, vectors = self._builder, []
        for width, pointers in self._tiles(row):
            tile = self._joined([builder.load(pointer, align=1) for pointer in pointers])
            vectors += [shuffle(builder, tile, tile, range(i, self._lanes * width, width)) for i in range(width)]
        return self._entries(vectors)

    def write(self, row: Any, result: np.ndarray) -> None:
        builder, lanes, entries = self._builder, self._lanes, iter(result.ravel())
        for width, pointers in self._tiles(row):
            tile = self._joined([builder.zext(next(entries), ir.VectorType(self._stored, lanes)) for _ in range(width)])
            by_row = np.arange(width * lanes).reshape(width, lanes).T.reshape(len(pointers), -1)
            for pointer, positions in zip(pointers, by_row.tolist(), strict=True):
                builder.store(shuffle(builder, tile, tile, positions), pointer, align=1)

    def _tiles(self, row: Any) -> Iterator[tuple[int, list[Any]]]:
        """For each few columns, their number and the runs of memory that hold them. LLVM is slow on long vectors."""
        builder, lanes = self._builder, self._lanes
        first = builder.gep(self._pointer, [builder.mul(row, _I64(self._width))])
        for column in range(0, self._width, _TILE):
            width = min(_TILE, self._width - column)
            size, n_runs = (width * lanes, 1) if width == self._width else (width, lanes)
            runs = (builder.gep(first, [_I64(column + lane * self._width)]) for lane in range(n_runs))
            yield width, [builder.bitcast(run, ir.VectorType(self._stored, size).as_pointer()) for run in runs]

    def _joined(self, parts: list[Entry]) -> Entry:
        """Vectors of one length laid end to end, and maybe some more."""
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
            parts = [shuffle(self._builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]

    def _entries(self, vectors: list[Entry]) -> np.ndarray:
        array = np.empty(len(vectors), object)
        array[:] = [self._builder.trunc(vector, ir.VectorType(self._item, self._lanes)) for vector in vectors]
        return array.reshape(self._shape)


@functools.cache
def _processor() -> tuple[str, str]:
    """The name and the features of the CPU that Numba compiles for."""
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()[1:]


def _register_lanes() -> int:
    return 8 if "+avx512f" in _processor()[1] else 4


def _machine_code(module: ir.Module) -> Any:
    processor = _processor()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(*processor, jit=True)
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(parsed, passes)
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine
