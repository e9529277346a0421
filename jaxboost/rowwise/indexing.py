"""Gather and scatter within a row's arrays. An index differs from lane to lane, so each entry is compared with it."""

from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxboost.rowwise.entries import Entries, Entry, Unsupported

_INDEX = np.dtype(np.int64)


def _windows(
    entries: Entries, shape: tuple[int, ...], indices: np.ndarray, numbers: Any, sizes: Any, listed: tuple[int, ...]
) -> Any:
    """Locate the window that each int64 vector of ``indices`` picks from an array of ``shape``.

    ``numbers`` are the dimension numbers, whose fields gather and scatter have in the same order. For each entry of
    the ``listed`` array, the result or the updates, this yields its place there; whether its window lay inside before
    it was clamped; and for each flat position that it may stand for, whether it does.
    """
    window_axes, dropped, indexed, batched, batched_in_indices = numbers
    builder, kept = entries.builder, [axis for axis in range(len(shape)) if axis not in (*dropped, *batched)]
    for place in np.ndindex(listed):
        batch = tuple(at for axis, at in enumerate(place) if axis not in window_axes)
        first = np.zeros(len(shape), int)
        first[kept] = [place[axis] for axis in window_axes]
        first[list(batched)] = [batch[axis] for axis in batched_in_indices]
        is_inside = entries.constant(True, bool)
        options = {int(np.ravel_multi_index(tuple(first), shape)): is_inside}
        for axis, start in zip(indexed, indices[batch], strict=True):
            last, stride = shape[axis] - sizes[axis], int(np.prod(shape[axis + 1 :]))
            entries.spend(4 * len(options) * (last + 1))
            clamped = entries.clamp(_INDEX, entries.constant(0, _INDEX), start, entries.constant(last, _INDEX))
            is_inside = builder.and_(is_inside, entries.compare("==", _INDEX, clamped, start))
            options = {
                flat + at * stride: builder.and_(
                    holds, entries.compare("==", _INDEX, clamped, entries.constant(at, int))
                )
                for flat, holds in options.items()
                for at in range(last + 1)
            }
        yield place, is_inside, options


def gather(entries: Entries, eqn: Any, operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
    params, wanted = eqn.params, eqn.outvars[0].aval
    result = np.empty(wanted.shape, object)
    windows = _windows(
        entries, operand.shape, indices, params["dimension_numbers"], params["slice_sizes"], wanted.shape
    )
    for place, is_inside, options in windows:
        chosen: Entry = operand.flat[next(iter(options))]
        for flat, holds in options.items():
            chosen = entries.builder.select(holds, operand.flat[flat], chosen)
        if params["mode"] == GatherScatterMode.FILL_OR_DROP:
            chosen = entries.builder.select(is_inside, chosen, entries.constant(params["fill_value"], wanted.dtype))
        result[place] = chosen
    return result


def scatter(entries: Entries, eqn: Any, operand: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Add the updates, or with the primitive "scatter" put them in place."""
    numbers, dtype, result = eqn.params["dimension_numbers"], eqn.outvars[0].aval.dtype, operand.copy()
    if dtype.kind == "b" or (eqn.primitive.name == "scatter" and getattr(eqn.params["update_jaxpr"], "eqns", None)):
        raise Unsupported(eqn.primitive)
    window = iter(updates.shape[axis] for axis in numbers[0])
    sizes = [1 if axis in (*numbers[1], *numbers[3]) else next(window) for axis in range(operand.ndim)]
    combine = entries.rule("add", dtype, dtype, {}) if eqn.primitive.name == "scatter-add" else lambda _, new: new
    for place, is_inside, options in _windows(entries, operand.shape, indices, numbers, sizes, updates.shape):
        for flat, holds in options.items():
            holds = holds if eqn.params["mode"] == GatherScatterMode.CLIP else entries.builder.and_(holds, is_inside)
            result.flat[flat] = entries.builder.select(
                holds, combine(result.flat[flat], updates[place]), result.flat[flat]
            )
    return result
