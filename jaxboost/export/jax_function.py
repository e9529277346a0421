"""A model as a pure JAX function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.export.encoding import level_numbers
from jaxboost.model.code import MissingLink
from jaxboost.model.forest import Forest, round_down
from jaxboost.model.model import Model
from jaxboost.objectives.arguments import to_fill


class DeviceForest:
    """A forest, for rows that are JAX arrays."""

    def __init__(self, forest: Forest, schema: Schema) -> None:
        self._forest, self._schema = forest, schema
        self._tables: dict[tuple, dict[str, Any]] = {}

    def add(self, rows: jax.Array, scores: Any, n_trees: int) -> jax.Array:
        """The (n, K) ``scores`` plus the first trees' values, in the widest float type that JAX has on."""
        wide = jnp.result_type(float)
        rows = jax.lax.stop_gradient(rows.astype(np.float32 if rows.dtype == np.float32 else wide))
        if (types := (rows.dtype, wide)) not in self._tables:
            with jax.ensure_compile_time_eval():
                self._tables[types] = jax.tree.map(_to_device, _tables(self._forest, self._schema, rows.dtype))
        return _add_trees(self._tables[types], rows, scores, n_trees) if n_trees else scores


def to_jax(model: Model, raw: bool) -> Callable[..., jax.Array]:
    constants = model.loss_kwargs | ({} if model.params is None else {"params": model.loss_params})
    link, forest = None if raw else model.link, DeviceForest(model.forest, model.schema)
    if isinstance(link, MissingLink):
        link()
    n_features, n_outputs = model.schema.n_features, len(model.base)

    def predict(x: Any, offset: Any = None, **extras: Any) -> jax.Array:
        x = jnp.asarray(x)
        if x.shape[-1:] != (n_features,):
            raise ValueError(f"The last axis must hold the model's {n_features} features, but the shape is {x.shape}.")
        batch, rows = x.shape[:-1], x.reshape(-1, n_features)
        scores = jnp.broadcast_to(_to_device(model.base), (*batch, n_outputs))
        if offset is not None:
            scores += jnp.asarray(offset) if jnp.ndim(offset) > len(batch) else jnp.asarray(offset)[..., None]
        scores = forest.add(rows, scores.reshape(-1, n_outputs), model.forest.n_trees)
        scores = scores[:, 0] if model.scalar else scores
        if link is not None:
            by_row = {name: jnp.reshape(v, (len(rows), *jnp.shape(v)[len(batch) :])) for name, v in extras.items()}
            scores = _apply_link(link, scores, by_row, constants)
        return scores.reshape(batch + scores.shape[1:])

    return predict


def _to_device(array: np.ndarray | np.generic) -> jax.Array:
    """JAX may remember an array's 32-bit form and reuse it with 64 bits on, so it gets a copy."""
    return jnp.asarray(np.array(array))


def _apply_link(link: Callable[..., Any], scores: jax.Array, extras: dict, constants: dict) -> jax.Array:
    names = to_fill("link", link, 1, [*constants, *extras])
    fixed = jax.tree.map(lambda v: _to_device(v) if isinstance(v, np.ndarray | np.generic) else v, constants)
    return jax.vmap(lambda score, own: link(score, **{name: (fixed | own)[name] for name in names}))(scores, extras)


def _order(x: Any) -> Any:
    """Integers in the order of the floats ``x``. XLA would compare subnormal floats as 0."""
    bits = x.view(f"int{8 * x.dtype.itemsize}")
    sign = bits >> (8 * x.dtype.itemsize - 1)
    return ((bits & np.iinfo(bits.dtype).max) ^ sign) - sign


def _tables(forest: Forest, schema: Schema, input_type: np.dtype) -> dict[str, Any]:
    with np.errstate(over="ignore"):
        levels = {j: level_numbers(schema, j)[:-1].astype(input_type) for j in schema.categories}
    heights = np.zeros(forest.n_trees, np.int32)
    np.maximum.at(heights, forest.tree_of_node, forest.depths())
    return {
        "roots": forest.roots.astype(np.int32),
        "heights": heights,
        "children": forest.children().astype(np.int32).ravel(),
        "feature": np.maximum(forest.feature, 0),
        "threshold": _order(round_down(forest.threshold, input_type)),
        "missing_left": forest.missing_left,
        "word_offsets": forest.category_offsets.astype(np.int32),
        "words": forest.category_words,
        "levels": {j: _order(numbers) for j, numbers in levels.items() if len(numbers)},
        "value": forest.value,
    }


@functools.partial(jax.jit, static_argnums=3)
def _add_trees(tables: dict[str, Any], rows: jax.Array, scores: jax.Array, n_trees: int) -> jax.Array:
    """Add one tree after another, as `Model.predict` does."""
    keys = _order(rows)
    for j, levels in tables["levels"].items():
        code = jnp.searchsorted(levels, keys[:, j])
        keys = keys.at[:, j].set(jnp.where(levels[code] == keys[:, j], code, len(levels)).astype(keys.dtype))
    missing = jnp.iinfo(keys.dtype).max
    keys = jnp.where(jnp.isnan(rows), missing, keys)

    def step(_: jax.Array, node: jax.Array) -> jax.Array:
        key = keys[jnp.arange(len(keys)), tables["feature"][node]]
        left = key <= tables["threshold"][node]
        if len(tables["words"]):
            first, last = tables["word_offsets"][node], tables["word_offsets"][node + 1]
            word = first + (key >> 5)
            listed = (tables["words"][word] >> (key & 31).astype(np.uint32)) & 1 == 1
            left = jnp.where(first < last, listed & (word < last), left)
        left = jnp.where(key == missing, tables["missing_left"][node], left)
        return tables["children"][2 * node + ~left]

    def add_tree(scores: jax.Array, tree: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        leaves = jax.lax.fori_loop(0, tree[1], step, jnp.full(len(keys), tree[0]))
        return scores + tables["value"][leaves], None

    return jax.lax.scan(add_tree, scores, (tables["roots"][:n_trees], tables["heights"][:n_trees]))[0]
