"""Run a jaxpr on NumPy arrays of entries. NumPy does what only moves entries about, and the rest emits instructions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxboost.rowwise import indexing
from jaxboost.rowwise.entries import Entries, Entry, Unsupported, constant_of, item_type
from jaxboost.rowwise.functions import FUNCTIONS

_FLOAT64 = np.dtype(np.float64)
_LARGEST_ARRAY = 2**16
_WHOLE = set(range(-16, 17))  # powers that are taken by multiplying
_TOGETHER = 5  # entries whose polynomials take turns, so that none waits for its own last step
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
_CALLS |= dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr")
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}


def _broadcast(x: np.ndarray, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Sequence[tuple[int, int, int]]) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        x, size = np.moveaxis(x, axis, 0), x.shape[axis]
        padded = np.full((before + size + between * max(size - 1, 0) + after, *x.shape[1:]), value, object)
        places = before + np.arange(size) * (between + 1)
        is_kept = (places >= 0) & (places < len(padded))
        padded[places[is_kept]] = x[is_kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "copy": lambda x: x,
    "device_put": lambda *arrays, **_: arrays,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "stop_gradient": lambda x: x,
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


@functools.cache
def _traced(name: str, n_operands: int, size: int) -> Any:
    return jax.make_jaxpr(jax.vmap(FUNCTIONS[name]))(*[jax.ShapeDtypeStruct((size,), _FLOAT64)] * n_operands)


def each(function: Callable[..., Entry], *arrays: Any) -> np.ndarray:
    """``function`` of each entry of the broadcast ``arrays``."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _fold(combine: Callable[[Entry, Entry], Entry], items: np.ndarray) -> Entry:
    """By halves, so that few instructions wait for each other."""
    half = len(items) // 2
    return combine(_fold(combine, items[:half]), _fold(combine, items[half:])) if half else items[0]


def _along(x: np.ndarray, axes: Sequence[int], function: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Replace the entries along ``axes`` by ``function`` of them."""
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    result = np.empty(x.shape[: x.ndim - len(axes)], object)
    for place in np.ndindex(result.shape):
        result[place] = function(x[(*place, ...)].ravel())
    return result


def _needed(jaxpr: Any) -> list[Any]:
    live, eqns = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]


class Arrays:
    """Use it where float64 is on."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._emitted: dict[tuple, Entry] = {}

    def run(self, traced: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr = getattr(traced, "jaxpr", traced)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        consts = zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True)
        known |= {var: self._constant(value, var.aval.dtype) for var, value in consts}

        def read(variables: Sequence[Any]) -> list[np.ndarray]:
            return [self._constant(v.val, v.aval.dtype) if hasattr(v, "val") else known[v] for v in variables]

        for eqn in _needed(jaxpr):
            results = self._apply(eqn, read(eqn.invars))
            for var, result in zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True):
                known[var] = np.asarray(result, object)
                if known[var].shape != var.aval.shape:
                    raise Unsupported(eqn.primitive)
        return read(jaxpr.outvars)

    def _constant(self, value: Any, dtype: np.dtype) -> np.ndarray:
        item_type(dtype)
        self._entries.spend(np.size(value) // 4)
        return each(lambda number: self._entries.constant(number, dtype), np.asarray(value))

    def _apply(self, eqn: Any, inputs: list[np.ndarray]) -> Any:
        name, params, entries = eqn.primitive.name, eqn.params, self._entries
        if name in _CALLS:
            return self.run(params[_CALLS[name]], inputs)
        if name == "cond":
            return self._branch(inputs[0], inputs[1:], params["branches"], params.get("branches_platforms"))
        if eqn.effects or any(var.aval.size > _LARGEST_ARRAY for var in eqn.outvars):
            raise Unsupported(name)
        if name in _MOVES:
            try:
                return _MOVES[name](*inputs, **params)
            except TypeError as error:  # a later JAX has given the primitive another parameter
                raise Unsupported(name) from error
        if eqn.primitive.multiple_results or not all(x.size for x in inputs):
            raise Unsupported(name)
        dtypes, result = [var.aval.dtype for var in eqn.invars], eqn.outvars[0].aval
        if name == "iota":
            return self._constant(np.indices(result.shape)[params["dimension"]], result.dtype)
        if name in ("empty", "empty2", "platform_index"):  # their values are never used
            return self._constant(np.zeros(result.shape), result.dtype)
        if name == "pow" and len(exponents := set(map(constant_of, inputs[1].flat))) == 1 and exponents <= _WHOLE:
            name, params, dtypes = "integer_pow", {"y": int(exponents.pop())}, dtypes[:1]
            inputs = [np.broadcast_to(inputs[0], result.shape)]
        if name in FUNCTIONS:
            wide = np.broadcast_arrays(*map(self._converted, inputs, dtypes))
            return self._converted(self._function(name, wide), _FLOAT64, result.dtype)
        if name in ("gather", "scatter", "scatter-add"):
            inputs[1] = self._converted(inputs[1], dtypes[1], np.dtype(np.int64))
            return (indexing.gather if name == "gather" else indexing.scatter)(entries, eqn, *inputs)
        if name == "dot_general" and result.dtype.kind != "b":
            left, right = (self._converted(x, dtype, result.dtype) for x, dtype in zip(inputs, dtypes, strict=True))
            return self._dot(left, right, params["dimension_numbers"], result.dtype)
        if (operation := _REDUCTIONS.get(name.removeprefix("reduce_"))) and name.startswith("reduce_"):
            combine = self._rule(operation, result.dtype)
            return _along(inputs[0], params["axes"], lambda items: _fold(combine, items))
        if (operation := _REDUCTIONS.get(name.removeprefix("cum"))) and name.startswith("cum"):
            return self._running(self._rule(operation, result.dtype), inputs[0], **params)
        if name in ("argmax", "argmin"):
            find = functools.partial(entries.position, ">" if name == "argmax" else "<", dtypes[0], result.dtype)
            return _along(inputs[0], params["axes"], find)
        if name != "select_n" and len(set(dtypes)) != 1:
            raise Unsupported(name)
        rule = entries.rule(name, dtypes[-1], result.dtype, params)
        return each(
            self._once((name, dtypes[-1], result.dtype, params.get("y"), params.get("rounding_method")), rule), *inputs
        )

    def _branch(self, index: np.ndarray, inputs: list[np.ndarray], branches: Any, platforms: Any) -> list[np.ndarray]:
        if platforms:
            return self.run(branches[[own is None or "cpu" in own for own in platforms].index(True)], inputs)
        by_branch = [self.run(branch, inputs) for branch in branches]
        return [each(self._entries.select, index, *cases) for cases in zip(*by_branch, strict=True)]

    def _once(self, name: Any, rule: Callable[..., Entry]) -> Callable[..., Entry]:
        """``rule``, emitted once for each set of operands."""

        def emit(*operands: Entry) -> Entry:
            key = name, self._entries.flags, *map(id, operands)
            if key not in self._emitted:
                self._entries.spend(1)
                self._emitted[key] = rule(*operands)
            return self._emitted[key]

        return emit

    def _rule(self, name: str, dtype: np.dtype) -> Callable[..., Entry]:
        return self._once((name, dtype, dtype, None, None), self._entries.rule(name, dtype, dtype, {}))

    def _converted(self, x: np.ndarray, dtype: np.dtype, result: np.dtype = _FLOAT64) -> np.ndarray:
        return x if dtype == result else each(functools.partial(self._entries.convert, dtype, result), x)

    def _function(self, name: str, operands: Sequence[np.ndarray]) -> np.ndarray:
        """Only here may a product and a sum be fused, so that a loss has the same value in every program."""
        self._entries.flags = ("contract",)
        groups = np.array_split(np.stack([x.ravel() for x in operands]), -(-operands[0].size // _TOGETHER), axis=1)
        result = np.concatenate([self.run(_traced(name, *group.shape), list(group))[0] for group in groups])
        self._entries.flags = ()
        return result.reshape(operands[0].shape)

    def _dot(self, left: np.ndarray, right: np.ndarray, numbers: Any, dtype: np.dtype) -> np.ndarray:
        (summed, batch), add, multiply = numbers, *(self._rule(op, dtype) for op in ("add", "mul"))
        n_batch, n_summed = len(batch[0]), len(summed[0])
        left, right = (
            np.moveaxis(x, [*batch[side], *summed[side]], [*range(n_batch), *range(-n_summed, 0)])
            for side, x in enumerate((left, right))
        )
        n_left, n_right = (x.ndim - n_batch - n_summed for x in (left, right))
        left = np.expand_dims(left, tuple(range(n_batch + n_left, n_batch + n_left + n_right)))
        right = np.expand_dims(right, tuple(range(n_batch, n_batch + n_left)))
        return _along(each(multiply, left, right), range(-n_summed, 0), lambda items: _fold(add, items))

    @staticmethod
    def _running(combine: Callable[[Entry, Entry], Entry], x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
        x = np.flip(x, axis) if reverse else x
        sums = itertools.accumulate(np.split(x, x.shape[axis], axis), lambda before, new: each(combine, before, new))
        result = np.concatenate(list(sums), axis)
        return np.flip(result, axis) if reverse else result
