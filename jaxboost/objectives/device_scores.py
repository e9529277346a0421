"""`Scores` that stay on the devices, with their derivatives. Arrays of rows are padded, as `Placement` says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.learner.interface import Array
from jaxboost.learner.xla.placement import Placement, resized
from jaxboost.learner.xla.sums import float_totals, floats_by_slot
from jaxboost.objectives import passes
from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.passes import Dials, Hessian
from jaxboost.objectives.scores import Move


def _visible(loss: Loss, placement: Placement, scores: jax.Array) -> jax.Array:
    """The scores as the loss must see them. Every device works out all of a coupled loss, which is never padded."""
    return placement.keep_whole(scores)[: loss.n] if loss.coupled else scores


def _by_row(
    loss: Loss, placement: Placement, fn: Callable[..., Any], options: Any, scores: jax.Array, n: jax.Array, *more: Any
) -> list[jax.Array]:
    """The results of a pass as columns, which are 0 on the padding. Coupled rows have their one term in row 0."""
    results = jax.tree.leaves(fn(loss, *options, _visible(loss, placement, scores), *more))
    if loss.coupled:
        results = [resized(result, len(scores)) for result in placement.keep_whole(results)]
    is_real = (jnp.arange(len(scores)) < n)[:, None]
    return placement.keep_by_rows([jnp.where(is_real, result.reshape(len(scores), -1), 0) for result in results])


def _parameter_gradient(loss: Loss, placement: Placement, scores: jax.Array, *more: Any) -> Any:
    return passes.parameter_gradient(loss, _visible(loss, placement, scores), *more)


@partial(jax.jit, static_argnums=(0, 1))
def _filled(placement: Placement, shape: tuple[int, int], row: jax.Array) -> jax.Array:
    return placement.keep_by_rows(jnp.broadcast_to(row, shape))


@partial(jax.jit, static_argnums=0)
def _shifted(placement: Placement, scores: jax.Array, move: Move) -> jax.Array:
    return placement.keep_by_rows(scores + move.values[move.leaf])


@jax.jit
def _total(n: jax.Array, terms: jax.Array) -> jax.Array:
    return float_totals(terms, n)[0]


@jax.jit
def _sizes(n: jax.Array, terms: jax.Array, grad: jax.Array, hess: jax.Array) -> jax.Array:
    squares = (grad.astype(jnp.float64) ** 2).sum(1, keepdims=True)
    return float_totals(jnp.hstack([terms, jnp.abs(grad), jnp.abs(hess), squares]), n)


@partial(jax.jit, static_argnums=0)
def _leaf_sums(n_nodes: int, n: jax.Array, leaf: jax.Array, grad: jax.Array, hess: jax.Array) -> jax.Array:
    return floats_by_slot(jnp.hstack([grad, jnp.abs(grad), hess]), leaf, n_nodes, n)


@partial(jax.jit, static_argnums=(0, 1))
def _leaf_slopes(n_nodes: int, coupled: bool, n: jax.Array, leaf: jax.Array, terms: jax.Array, g: jax.Array) -> Any:
    if coupled:
        return jnp.hstack([resized(terms[:1], n_nodes), floats_by_slot(g, leaf, n_nodes, n)])
    return floats_by_slot(jnp.hstack([terms, g]), leaf, n_nodes, n)


class DeviceScores:
    """`Scores` in JAX arrays. Sums are JAX arrays too, so nothing waits for them, unless processes must add them up."""

    def __init__(self, loss: Loss, placement: Placement, cluster: Cluster) -> None:
        self.loss, self.context, self.cluster, self._placement = loss, loss.context(), cluster, placement
        self._size, self._n = placement.size(loss.n), placement.put(np.int64(loss.n))
        data = loss.data(slice(None), self._size if loss.n else 0)
        self._data = placement.put(data) if loss.coupled else jax.tree.map(self._put_rows, data)
        self.reset(np.zeros((1, loss.k)))
        self._trial = self._scores
        self.grad: Array = np.empty((0, 0), np.float32)
        self.hess = self._curvature = self.grad
        counts = self.cluster.of_all(np.array([loss.n, loss.divisor]))
        self.n_rows, self.divisor = int(counts[0]), float(counts[1])

    def reset(self, raw: np.ndarray) -> None:
        raw, shape = np.asarray(raw, np.float64), (self._size, self.loss.k)
        if raw.ndim == 2 and len(raw) != 1:
            self._scores = self._put_rows(np.broadcast_to(raw, (self.loss.n, self.loss.k)))
        else:
            self._scores = _filled(self._placement, shape, self._placement.put(raw))

    def raw(self, rows: np.ndarray | None = None) -> np.ndarray:
        return np.array(self._scores)[: self.loss.n] if rows is None else np.array(self._scores.take(rows, axis=0))

    def root(self) -> jax.Array:
        return jnp.zeros(self._size, jnp.int32, device=self._placement.by_rows)

    def commit(self) -> None:
        self._scores = self._trial

    def value(self, move: Move | None = None) -> Array:
        return self.cluster.of_all(_total(self._n, *self._pass(passes.values, (), move)))

    def terms(self, move: Move | None = None) -> np.ndarray:
        return np.array(self._pass(passes.values, (), move)[0])[: 1 if self.loss.coupled else self.loss.n, 0]

    def derive(self, kind: Hessian, treatment: str, dials: Dials, move: Move | None = None) -> Array:
        terms, self.grad, *curvatures = self._pass(passes.derivatives, (kind, treatment), move, np.stack(dials))
        self.hess, self._curvature = curvatures[0], curvatures[-1]
        return self.cluster.of_all(_sizes(self._n, terms, self.grad, self.hess))

    def leaf_sums(self, leaf: Array, n_nodes: int) -> Array:
        return self._by_leaf(_leaf_sums(n_nodes, self._n, leaf, self.grad, self._curvature))

    def probe(self, move: Move, dials: Dials) -> Array:
        results = self._pass(passes.slopes, (), move, np.stack(dials))
        return self._by_leaf(_leaf_slopes(len(move.values), self.loss.coupled, self._n, move.leaf, *results))

    def parameter_gradient(self) -> Any:
        arguments = self._scores, self._n, self._data, self._context()
        gradient = self.loss.run(_parameter_gradient, (self._placement,), *arguments)
        return jax.tree.map(lambda leaf: np.asarray(self.cluster.of_all(leaf)), gradient)

    def _pass(self, fn: Callable[..., Any], options: tuple[str, ...], move: Move | None, *more: Any) -> list[Array]:
        scores, placement = self._scores, self._placement
        if move is not None:
            scores = self._trial = _shifted(placement, scores, move._replace(leaf=self._put_rows(move.leaf)))
        return self.loss.run(_by_row, (placement, fn, options), scores, self._n, *more, self._data, self._context())

    def _context(self) -> Context:
        return self._placement.put(self.context)

    def _put_rows(self, array: Array) -> jax.Array:
        return self._placement.put_rows(array, self._size)

    def _by_leaf(self, sums: jax.Array) -> Array:
        # A single leaf is the search for the start value. It must go on until it is precise, so it runs on the host.
        return self.cluster.of_all(np.asarray(sums) if len(sums) == 1 else sums)
