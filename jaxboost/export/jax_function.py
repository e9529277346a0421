"""A model as a pure JAX function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.export.encoding import level_numbers
from jaxboost.model.code import MissingLink
from jaxboost.model.forest import round_down
from jaxboost.model.model import Model
from jaxboost.objectives.arguments import wanted


def to_jax(model: Model, raw: bool, constants: dict[str, Any]) -> Callable[..., jax.Array]:
    """``constants`` are what the link may take by name."""
    link = None if raw else model.link
    if isinstance(link, MissingLink):
        link()
    n_features, n_outputs = model.schema.n_features, len(model.base)

    @functools.cache
    def tables(input_type: np.dtype, score_type: np.dtype) -> dict[str, Any]:
        with jax.ensure_compile_time_eval():
            return jax.tree.map(jnp.asarray, _tables(model, input_type))

    def predict(x: Any, offset: Any = None, **extras: Any) -> jax.Array:
        x, score_type = jnp.asarray(x), jnp.result_type(float)
        if x.shape[-1:] != (n_features,):
            raise ValueError(f"The last axis must hold the model's {n_features} features, but the shape is {x.shape}.")
        batch = x.shape[:-1]
        rows = x.reshape(-1, n_features).astype(np.float32 if x.dtype == np.float32 else score_type)
        scores = jnp.broadcast_to(jnp.asarray(model.base), (*batch, n_outputs))
        if offset is not None:
            scores += jnp.asarray(offset) if jnp.ndim(offset) > len(batch) else jnp.asarray(offset)[..., None]
        scores = scores.reshape(-1, n_outputs)
        if model.forest.n_trees:
            scores = _add_trees(tables(rows.dtype, score_type), jax.lax.stop_gradient(rows), scores)
        scores = scores[:, 0] if model.scalar else scores
        if link is not None:
            by_row = {name: jnp.reshape(v, (len(rows), *jnp.shape(v)[len(batch) :])) for name, v in extras.items()}
            scores = _apply_link(link, scores, by_row, constants)
        return scores.reshape(batch + scores.shape[1:])

    return predict


def _apply_link(link: Callable[..., Any], scores: jax.Array, extras: dict, constants: dict) -> jax.Array:
    names, lacking = wanted(link, 1, [*constants, *extras])
    if lacking:
        raise TypeError(f"The link needs {lacking}. Pass each by name, with a value for every row.")
    fixed = jax.tree.map(lambda v: jnp.asarray(v) if isinstance(v, np.ndarray | np.generic) else v, constants)
    return jax.vmap(lambda score, own: link(score, **{name: (fixed | own)[name] for name in names}))(scores, extras)


def _order(x: Any) -> Any:
    """Integers in the order of the floats ``x``. XLA would compare subnormal floats as 0."""
    bits = x.view(f"int{8 * x.dtype.itemsize}")
    sign = bits >> (8 * x.dtype.itemsize - 1)
    return ((bits & np.iinfo(bits.dtype).max) ^ sign) - sign


def _tables(model: Model, input_type: np.dtype) -> dict[str, Any]:
    forest, schema = model.forest, model.schema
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


@jax.jit
def _add_trees(tables: dict[str, Any], rows: jax.Array, scores: jax.Array) -> jax.Array:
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

    return jax.lax.scan(add_tree, scores, (tables["roots"], tables["heights"]))[0]
