"""A user's loss joined to its rows: one function of a block of raw scores, whatever the scope."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import check_jaxpr

from jaxboost.data.targets import Targets
from jaxboost.objectives import grouping, jaxprs, programs
from jaxboost.objectives.arguments import loss_arguments
from jaxboost.objectives.spec import Objective
from jaxboost.objectives.trace_errors import explained, past_narrowed_arrays, require_no_broadcast, require_one_number

_PAIRS_AT_ONCE = 1 << 21  # bounds the memory of a group loss that compares every pair of rows
POSITION = "#"  # in the data of a row program: each row's position in its block


class Context(NamedTuple):
    """What a loss reads besides its rows. All of it is traced, so a change compiles nothing."""

    kwargs: list[Any]  # the floats and arrays among the leaves of loss_kwargs
    params: Any
    iteration: Any
    seed: Any


def is_traced(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating | np.ndarray | jax.Array)


def _widened(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def flattened(params: Any) -> np.ndarray:
    """All the numbers in a pytree."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def shaped_like(params: Any, numbers: np.ndarray) -> Any:
    """The inverse of `flattened`. JAX's own ``ravel_pytree`` would compile."""
    leaves, structure = jax.tree.flatten(params)
    parts = np.split(numbers, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])


def row_weight(targets: Targets) -> np.ndarray | None:
    """Each row's weight times its group's."""
    if targets.group_weight is None:
        return targets.weight
    return targets.group_weight if targets.weight is None else targets.group_weight * targets.weight


def weighted_rows(targets: Targets) -> np.ndarray | None:
    """The rows whose weight is not 0, or None if that is all of them."""
    weight = row_weight(targets)
    return None if weight is None or weight.all() else np.flatnonzero(weight)


def weighted_targets(targets: Targets) -> Targets:
    rows = weighted_rows(targets)
    return targets if rows is None else targets.take(rows)


class Loss:
    """An objective, its rows and its hyper-parameters. Build and use it inside `programs.precise`.

    ``terms(scores, data, context)`` maps the (m, K) scores of a block, and the block's ``data``, to weighted losses
    that add up to the total: one per row in row scope, and a single one if rows are coupled. Coupled rows are
    always one block.

    A copy that is not ``careful`` leaves out what deals with NaN, infinity and steering, which doubles the length of a
    short pass. Its derivatives are the same wherever they come out finite.
    """

    def __init__(
        self,
        objective: Objective,
        targets: Targets,
        loss_kwargs: Mapping[str, Any],
        device: Any = None,
        n_threads: int = 1,
    ) -> None:
        self.n_threads = n_threads  # for its passes over a sample
        self.objective, self.loss_kwargs, self.device = objective, loss_kwargs, device or programs.host()
        self.k, self.coupled = objective.n_outputs or 1, objective.scope != "row"
        self._join(targets)
        self.changing = "iteration" in self.names or "key" in self.names
        used = {name: loss_kwargs[name] for name in self.names if name in loss_kwargs}
        self._kwarg_leaves, self._kwarg_structure = jax.tree.flatten(used)
        self._kwargs = self.put([_widened(leaf) for leaf in self._kwarg_leaves if is_traced(leaf)])
        self.terms: Callable[[jax.Array, Any, Context], jax.Array]
        self._programs: dict[Hashable, Any] = {}
        self.sizes: set[int] = set()  # of the blocks that programs were compiled for, also by `on`'s copies
        self._all_data: Any = None
        self._reverse, self.careful = True, True
        with explained(objective, targets):
            self.key = (past_narrowed_arrays(self._trace), self.device)

    def on(self, targets: Targets) -> "Loss":
        """The same loss on other rows. For independent rows it is not traced again."""
        if targets is self.targets:
            return self
        like = jax.tree.map(lambda column: (column.dtype, column.shape[1:]), self.columns())
        other = copy.copy(self)
        other._join(targets)
        if self.coupled or like != jax.tree.map(lambda column: (column.dtype, column.shape[1:]), other.columns()):
            return Loss(self.objective, targets, self.loss_kwargs, self.device, self.n_threads)
        return other

    def put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.device)

    def context(self, params: Any = None, iteration: int = 0, seed: int = 0) -> Context:
        """The context of one round. By default the parameters are at their start values."""
        params = self.objective.params if params is None else params
        params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params) if "params" in self.names else None
        return Context(self._kwargs, *self.put((params, *((iteration, seed) if self.changing else (None, None)))))

    def data(self, rows: slice | np.ndarray, size: int) -> Any:
        """What `terms` needs to know of these rows, padded to ``size`` by repeating the last. Coupled: every row."""
        if self.coupled:
            return self._all_data

        def padded(column: np.ndarray) -> np.ndarray:
            taken = column[rows]
            return taken if len(taken) == size else taken.take(np.arange(size), axis=0, mode="clip")

        return self.put(jax.tree.map(padded, self.columns()))

    def run(self, fn: Callable[..., Any], options: tuple[Hashable, ...], *arguments: Any) -> Any:
        """``fn(self, *options, *arguments)``, compiled once. The first argument's shape must determine the others'."""
        name = (fn, options, arguments[0].shape)
        program = self._programs.get(name)
        if program is None:
            with programs.precise(self.device):
                program = self._programs[name] = programs.compiled(
                    (self.key, fn, options),
                    lambda *values: fn(self, *options, *values),
                    *arguments,
                    serial=not self.coupled and self.device.platform == "cpu",
                )
        return program(*arguments)

    def gradient(self, scores: jax.Array, data: Any, context: Context, guard: bool = True) -> tuple[Any, Any]:
        """The terms, and the (m, K) gradient of their sum."""

        def terms(scores: jax.Array) -> jax.Array:
            return self.terms(scores, data, context)

        if self._reverse:
            return jaxprs.guarded_gradient(terms, scores, guard and self.careful)
        slopes = jax.vmap(lambda unit: jax.jvp(terms, (scores,), (jnp.broadcast_to(unit, scores.shape),))[1])
        return terms(scores), slopes(jnp.eye(self.k)).T

    def _join(self, targets: Targets) -> None:
        self.targets, self.n = targets, len(targets)
        self.weight = targets.weight if self.objective.scope == "group" else row_weight(targets)
        self.names = loss_arguments(self.objective, targets, self.loss_kwargs)
        self.divisor = float(self.n if self.weight is None else self.weight.sum())  # the total over this is the mean

    def columns(self) -> dict[str, np.ndarray]:
        """The per-row arguments, by name."""
        columns = {name: self.targets.extras[name] for name in self.names if name in self.targets.extras}
        if self.weight is not None:
            columns["weight"] = self.weight
        elif "weight" in self.names:
            columns["weight"] = np.ones(self.n)
        if "key" in self.names and self.objective.scope != "all":
            columns["key"] = np.arange(self.n) if self.targets.position is None else self.targets.position
        return {**columns, "": self.targets.y}  # no argument can be called ""

    def _call(self, pred: jax.Array, columns: dict[str, Any], context: Context) -> jax.Array:
        """The user's function on one row, one group or all rows."""
        traced = iter(context.kwargs)
        leaves = [next(traced) if is_traced(leaf) else leaf for leaf in self._kwarg_leaves]
        known = {"params": context.params, "iteration": context.iteration}
        known |= jax.tree.unflatten(self._kwarg_structure, leaves) | columns
        if "key" in self.names:
            key = jax.random.fold_in(jax.random.key(context.seed), context.iteration)
            known["key"] = jax.random.fold_in(key, columns["key"].ravel()[0]) if "key" in columns else key
        pred = pred[..., 0] if self.objective.n_outputs is None else pred
        value = self.objective.fn(pred, columns[""], **{name: known[name] for name in self.names})
        return require_one_number(value, self.objective, pred.shape, columns[""].shape)

    def _row_terms(self, scores: jax.Array, data: Any, context: Context) -> jax.Array:
        values = jax.vmap(lambda pred, row: self._call(pred, row, context))(scores, data)
        return values * data["weight"] if "weight" in data else values

    def _trace(self) -> Hashable:
        self.terms = self._row_terms
        if self.objective.scope == "group":
            self._lay_out_groups()
        elif self.objective.scope == "all":
            self._lay_out_all()
        return self._fingerprint()

    def _lay_out_groups(self) -> None:
        assert self.targets.group is not None
        buckets, columns = grouping.buckets(self.targets.group, self.targets.group_weight), self.columns()
        self.divisor = float(sum(bucket.weight.sum() for bucket in buckets))
        self._all_data = self.put([(b, {name: column[b.rows] for name, column in columns.items()}) for b in buckets])

        def terms(scores: jax.Array, data: Any, context: Context) -> jax.Array:
            def one_group(parts: tuple[Any, ...]) -> jax.Array:
                pred, mask, columns = parts
                if "weight" in columns:
                    columns = columns | {"weight": columns["weight"] * mask}
                return self._call(pred, columns | {"mask": mask, "where": mask}, context)

            total = jnp.zeros(1)
            for bucket, columns in data:
                parts, (n_groups, width) = (scores[bucket.rows], bucket.mask, columns), bucket.rows.shape
                if n_groups * width**2 <= _PAIRS_AT_ONCE:
                    values = jax.vmap(one_group)(parts)
                else:
                    batch = max(1, _PAIRS_AT_ONCE // width**2)
                    values = jax.lax.map(jax.checkpoint(one_group), parts, batch_size=batch)
                total += values @ bucket.weight
            return total

        self.terms = terms

    def _lay_out_all(self) -> None:
        def whole(varying: tuple[jax.Array, Context], columns: dict[str, Any]) -> jax.Array:
            return self._call(varying[0], columns, varying[1])

        columns = self.put(self.columns())
        varying = (self._example(self.n), self.context())
        prepare, finish = jaxprs.hoist(whole, varying, columns, on_cpu=self.device.platform == "cpu")
        key = (jaxprs.fingerprint(jax.make_jaxpr(prepare)(columns)), self.device)
        self._all_data, self.divisor = programs.compiled(key, prepare, columns)(columns), 1.0
        self.terms = lambda scores, data, context: finish((scores, context), data)[None]

    def _example(self, size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, self.k), np.float64)

    def _fingerprint(self) -> Hashable:
        size = self.n if self.coupled else 3
        rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype), self.columns())
        arguments = (self._example(size), self._all_data if self.coupled else rows, self.context())

        def trace() -> Any:
            return jax.make_jaxpr(lambda scores, data, context: self.gradient(scores, data, context, guard=False))(
                *arguments
            )

        try:
            traced = trace()
        except ValueError as error:
            if self.coupled or "Reverse-mode differentiation does not work" not in str(error):
                raise
            self._reverse = False  # a while loop
            traced = trace()
        if any(isinstance(const, np.ndarray) and const.itemsize == 4 for const in traced.consts):
            check_jaxpr(traced.jaxpr)  # see `past_narrowed_arrays`
        if self.objective.scope == "all" and self.objective.n_outputs == 1:
            require_no_broadcast(traced, self.objective, self.n)
        return jaxprs.fingerprint(traced)
