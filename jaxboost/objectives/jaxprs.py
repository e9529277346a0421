"""Three operations on traced programs: fingerprint one, differentiate one past NaN, hoist what never changes."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxboost.objectives.running import cumlogsumexp


def fingerprint(traced: Any) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same thing, captured values included."""
    jaxpr = getattr(traced, "jaxpr", traced)
    number = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atoms(variables: Sequence[Any]) -> Hashable:
        return tuple(_contents(v.val) if isinstance(v, Literal) else number[v] for v in variables)

    parts: list[Hashable] = [tuple(v.aval for v in number), tuple(map(_contents, getattr(traced, "consts", ())))]
    for eqn in jaxpr.eqns:
        # A custom rule is a new object in every trace. Callers fingerprint the derivative, which holds its effect.
        custom = eqn.primitive.name.startswith("custom_")
        settings = {k: v for k, v in eqn.params.items() if not custom or _is_jaxpr(v)}
        parts.append((eqn.primitive, atoms(eqn.invars), _setting(tuple(settings.items()))))
        for var in eqn.outvars:
            number[var] = len(number)
    return (*parts, atoms(jaxpr.outvars))


def _is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def _setting(value: Any) -> Hashable:
    if _is_jaxpr(value):
        return fingerprint(value)
    return tuple(map(_setting, value)) if isinstance(value, tuple | list) else value


def _contents(value: Any) -> Hashable:
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()


def _read(known: dict[Any, Any], variables: Sequence[Any]) -> list[Any]:
    return [v.val if isinstance(v, Literal) else known[v] for v in variables]


def _apply(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _run(eqns: Sequence[JaxprEqn], known: dict[Any, Any], wanted: Sequence[Any], apply: Any = _apply) -> list[Any]:
    for eqn in eqns:
        known.update(zip(eqn.outvars, apply(eqn, _read(known, eqn.invars)), strict=True))
    return _read(known, wanted)


def _run_closed(closed: Any, inputs: Sequence[Any], apply: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))
    return _run(jaxpr.eqns, known, jaxpr.outvars, apply)


def _apply_on_cpu(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    if eqn.primitive.name == "jit":
        return _run_closed(eqn.params["jaxpr"], inputs, _apply_on_cpu)
    return [cumlogsumexp(*inputs, **eqn.params)] if eqn.primitive.name == "cumlogsumexp" else _apply(eqn, inputs)


def _apply_guarded(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    if eqn.primitive.name == "jit":
        return _run_closed(eqn.params["jaxpr"], inputs, _apply_guarded)
    results = _apply(eqn, inputs)
    if eqn.primitive.name in ("mul", "div"):
        return [jnp.where(jnp.isnan(result), 0, result) for result in results]
    return results


def guarded_gradient(fn: Callable[[Any], jax.Array], at: Any, guard: bool = True) -> tuple[jax.Array, Any]:
    """``fn(at)`` and the gradient of its sum, in reverse mode, with 0 times infinity taken as 0.

    Plain reverse mode sends a zero into the unused branch of a ``where``, and gets NaN back if that is not finite.
    """
    value, pull = jax.vjp(fn, at)
    if not guard:
        return value, pull(jnp.ones_like(value))[0]
    backward = jax.make_jaxpr(pull)(value)
    leaves = _run_closed(backward, [jnp.ones_like(value)], _apply_guarded)
    return value, jax.tree.unflatten(jax.tree.structure(at), leaves)


def hoist(fn: Callable[[Any, Any], jax.Array], varying: Any, fixed: Any, on_cpu: bool) -> tuple[Any, Any]:
    """Split ``fn(varying, fixed)`` into ``prepare(fixed)`` and ``finish(varying, prepared)``.

    An all-rows loss may sort by time; this lets a fit sort once, not in every pass.
    """
    closed = jax.make_jaxpr(fn)(varying, fixed)
    jaxpr, n_varying = closed.jaxpr, len(jax.tree.leaves(varying))
    late_variables, early, late = set(jaxpr.invars[:n_varying]), [], []
    for eqn in jaxpr.eqns:
        inputs = [v for v in eqn.invars if not isinstance(v, Literal)]
        if eqn.effects or not late_variables.isdisjoint(inputs):
            late_variables.update(eqn.outvars)
            late.append(eqn)
        elif eqn.primitive.name in ("broadcast_in_dim", "iota"):  # cheaper to redo than to store
            early.append(eqn)
            late.append(eqn)
        else:
            early.append(eqn)
    made_late = late_variables | {v for eqn in late for v in eqn.outvars}
    used = [v for eqn in late for v in eqn.invars] + list(jaxpr.outvars)
    bridge = list(dict.fromkeys(v for v in used if not isinstance(v, Literal) and v not in made_late))

    def prepare(fixed: Any) -> list[Any]:
        variables = [*jaxpr.constvars, *jaxpr.invars[n_varying:]]
        return _run(early, dict(zip(variables, [*closed.consts, *jax.tree.leaves(fixed)], strict=True)), bridge)

    def finish(varying: Any, prepared: list[Any]) -> jax.Array:
        variables = [*jaxpr.invars[:n_varying], *bridge]
        known = dict(zip(variables, [*jax.tree.leaves(varying), *prepared], strict=True))
        return _run(late, known, jaxpr.outvars, _apply_on_cpu if on_cpu else _apply)[0]

    return prepare, finish
