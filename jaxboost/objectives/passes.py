"""The passes of a loss over a block of rows, as JAX functions for `Loss.run` to compile."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.objectives.jaxprs import guarded_gradient
from jaxboost.objectives.loss import POSITION, Context, Loss
from jaxboost.objectives.programs import BLOCK_STEP

# "diagonal" costs K derivatives of the gradient, and "probe" estimates it from one.
Hessian = Literal["diagonal", "probe", "full"]
TIE = 1e-6  # in reaches: a row this close to a kink sits in it
LARGEST = 1e30  # leaves room to add up float32 values


class Dials(NamedTuple):
    """How raw derivatives become the ones to train on. Each is (K,), and they travel as one stacked array."""

    unit: Any  # the move in pred that counts as 1 in the float32 derivatives
    scale: Any  # 1 / the amount of loss that counts as 1, the same for every output
    nudge: Any  # how far to each side a two-sided gradient looks
    cap: Any  # the largest |g| per unit of weight
    pull: Any  # the slope of an L1 distance to y that is added to the loss, to steer by
    share: Any  # on rough terrain, the curvature is share * min(|h|, ceiling * weight) + floor * weight
    ceiling: Any
    floor: Any
    padding: Any  # on smooth terrain, splits are judged on |h| plus padding * weight + damping * |g|
    damping: Any


def _finite(x: jax.Array, guard: bool = True) -> jax.Array:
    return jnp.clip(jnp.where(jnp.isnan(x), 0.0, x), -LARGEST, LARGEST) if guard else x


def _weight(loss: Loss, data: Any) -> Any:
    return data["weight"][:, None] if not loss.coupled and "weight" in data else 1.0


def _random_signs(loss: Loss, data: Any, n_rows: int, width: int) -> jax.Array:
    """Fixed signs from a hash of the position, far cheaper than jax.random.

    Those of independent rows repeat, so that a row gets the same however the rows are cut into blocks.
    """
    row = jnp.arange(n_rows, dtype=jnp.uint32) if loss.coupled or POSITION not in data else data[POSITION]
    row = row[:, None] if loss.coupled else row[:, None] & np.uint32(BLOCK_STEP - 1)
    word, bit = np.divmod(np.arange(width, dtype=np.uint32), np.uint32(16))
    x = row * (word[-1] + 1) + word + 1
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * np.uint32(factor)
    return jnp.where(x.astype(np.int64) << (32 + bit.astype(np.int64)) < 0, 1.0, -1.0)


def _second_order(loss: Loss, kind: Hessian, scores: jax.Array, unit: jax.Array, data: Any, context: Context) -> Any:
    """The terms, g, and h with shape (m, K), or (m, K, K) if full."""

    def along(direction: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        tangent = jnp.broadcast_to(direction, scores.shape)
        (terms, g), (_, change) = jax.jvp(lambda s: loss.gradient(s, data, context), (scores,), (tangent,))
        return terms, g, change

    if kind == "probe":  # Hutchinson: the off-diagonal entries get random signs and cancel over a leaf's rows
        signs = _random_signs(loss, data, *scores.shape)
        terms, g, change = along(signs * unit)
        return terms, g, change * (signs * (1 / unit))
    if loss.k == 1:
        return along(jnp.ones(1))
    terms, g, blocks = jax.vmap(along, out_axes=(None, None, 1))(jnp.eye(loss.k))
    return terms, g, blocks if kind == "full" else jnp.diagonal(blocks, axis1=1, axis2=2)


def _nudged(loss: Loss, scores: jax.Array, nudge: jax.Array, data: Any) -> jax.Array:
    # Unequal moves, since a common shift does not leave a kink in a difference of outputs or of rows.
    pattern = 1 + np.arange(loss.k) / loss.k
    if loss.coupled:
        pattern = pattern * _random_signs(loss, data, *scores.shape) * (1 + jnp.arange(loss.n) * 0.618 % 1)[:, None]
    return jnp.maximum(nudge, 4e-16 * jnp.abs(scores)) * pattern


def _two_sided(loss: Loss, kind: Hessian, scores: jax.Array, dials: Dials, data: Any, context: Context) -> Any:
    """g and h from just left and right of the scores. A row that sits in its kink gets g = 0: it wants to stay."""
    nudge = _nudged(loss, scores, dials.nudge, data)
    _, above, h = _second_order(loss, kind, scores + nudge, dials.unit, data, context)
    _, below = loss.gradient(scores - nudge, data, context)
    is_tied = ((above <= 0) & (below >= 0)) | ((above >= 0) & (below <= 0))
    return jnp.where(is_tied, 0.0, (above + below) * 0.5), h


def is_semidefinite(blocks: jax.Array) -> jax.Array:
    """Which of the (m, K, K) blocks are positive semi-definite, by elimination on their correlations."""
    root = jnp.sqrt(jnp.abs(jnp.diagonal(blocks, axis1=1, axis2=2))) + 1e-150
    rest, verdict = blocks / root[:, :, None] / root[:, None, :] + 1e-6 * jnp.eye(blocks.shape[1]), jnp.array(True)
    while rest.shape[1]:
        pivot = rest[:, :1, :1]
        verdict, rest = verdict & (pivot[:, 0, 0] > 0), rest[:, 1:, 1:] - rest[:, 1:, :1] * rest[:, :1, 1:] / pivot
    return verdict


def values(loss: Loss, scores: jax.Array, data: Any, context: Context) -> jax.Array:
    return loss.terms(scores, data, context)


def _from_y(loss: Loss, scores: jax.Array, data: Any) -> jax.Array:
    """How far each score is above its row's y, or 0 where that has no meaning."""
    if loss.coupled or data[""].shape[1:] not in ((), (loss.k,)):
        return jnp.zeros_like(scores)
    distance = scores - data[""].reshape(len(scores), -1)
    return jnp.where(jnp.isfinite(distance), distance, 0.0)


def _steered(loss: Loss, g: jax.Array, scores: jax.Array, dials: Dials, data: Any) -> jax.Array:
    if not loss.careful:
        return g
    weight = _weight(loss, data)
    pull = dials.pull * weight * jnp.sign(_from_y(loss, scores, data))
    return jnp.clip(jnp.where(jnp.isnan(g), 0.0, g), -dials.cap * weight, dials.cap * weight) + pull


def slopes(loss: Loss, scores: jax.Array, stacked: jax.Array, data: Any, context: Context) -> tuple[Any, Any]:
    """The terms and the gradient that a line search steers by."""
    dials, (terms, g) = Dials(*stacked), loss.gradient(scores, data, context)
    if loss.careful and not loss.coupled:
        terms += (dials.pull * _weight(loss, data) * jnp.abs(_from_y(loss, scores, data))).sum(1)
    return terms, _steered(loss, g, scores, dials, data)


def n_curvatures(kind: Hessian, treatment: str) -> int:
    """1 if splits and leaves have the same curvature, else 2."""
    return 1 if treatment == "exact" or (treatment == "rough" and kind != "full") else 2


def derivatives(
    loss: Loss, kind: Hessian, treatment: str, scores: jax.Array, stacked: jax.Array, data: Any, context: Context
) -> tuple[jax.Array, ...]:
    """The terms; then, in float32 and the layout of `Derivatives`, g, the curvature for splits and that for leaves.

    The last is left out where the two are the same. ``treatment`` is "exact" for h as it is; "smooth" for |h|, padded
    for splits; "two-sided" for that with a gradient that sees kinks; and "rough" for all else that the dials can do.
    """
    dials, weight = Dials(*stacked), _weight(loss, data)
    if treatment in ("two-sided", "rough"):
        terms, (g, h) = loss.terms(scores, data, context), _two_sided(loss, kind, scores, dials, data, context)
    else:
        terms, g, h = _second_order(loss, kind, scores, dials.unit, data, context)
    diagonal = jnp.diagonal(h, axis1=1, axis2=2) if kind == "full" else h
    curvature = diagonal if treatment == "exact" else jnp.abs(diagonal)
    kept = jnp.ones_like(diagonal)
    if treatment == "rough":
        g = _steered(loss, g, scores, dials, data)
        used = dials.share * jnp.minimum(_finite(curvature, loss.careful), dials.ceiling * weight)
        kept, curvature = jnp.sqrt(used / curvature), used + dials.floor * weight
    padded = curvature
    if treatment in ("smooth", "two-sided"):
        padded = curvature + dials.padding * weight + dials.damping * jnp.abs(_finite(g, loss.careful))
    both = [each * (dials.scale * dials.unit**2) for each in (padded, curvature)]
    if kind == "full":
        first, second = np.triu_indices(loss.k, 1)
        factor = kept * dials.unit
        cross = h[:, first, second] * factor[:, first] * factor[:, second] * dials.scale[0]
        # Splits need every row's block to be semi-definite, and leaves only their sum.
        safe = cross if treatment == "exact" else jnp.where(is_semidefinite(h)[:, None], cross, 0.0)
        both = [jnp.hstack(parts) for parts in zip(both, (safe, cross), strict=True)]
    both = both[: n_curvatures(kind, treatment)]
    return terms, *(_finite(x, loss.careful).astype(jnp.float32) for x in (g * (dials.scale * dials.unit), *both))


def surroundings(
    loss: Loss, scores: jax.Array, chosen: jax.Array, reach: jax.Array, data: Any, context: Context
) -> Any:
    """(m, 5), for the output that the mask has ``chosen``: g and h; g a reach above, and below; the chord down to y."""
    # Coupled rows move against each other, since a common shift may leave the loss unchanged.
    signs = _random_signs(loss, data, len(scores), 1)[:, 0] if loss.coupled else jnp.ones(len(scores))
    direction, nudge = signs[:, None] * chosen * reach, _nudged(loss, scores, TIE * reach, data) * chosen

    def own(by_output: jax.Array) -> jax.Array:
        return jnp.where(chosen, by_output, 0.0).sum(-1)

    def slope(at: jax.Array) -> jax.Array:
        terms, g = loss.gradient(at, data, context)
        return jnp.where(jnp.isfinite(terms), own(g), jnp.nan)

    above, change = jax.jvp(slope, (scores + nudge,), (direction,))
    below, ahead, behind = jax.vmap(slope)(scores + jnp.stack([-nudge, nudge + direction, nudge - direction]))
    here = jnp.where(jnp.sign(above) * jnp.sign(below) > 0, above, 0.0)
    up, down = jnp.where(signs > 0, ahead, behind), jnp.where(signs > 0, behind, ahead)
    distance, chord = _from_y(loss, scores, data) * chosen, 0 * signs
    if not loss.coupled:
        at_y = scores - distance
        chord = (loss.terms(scores, data, context) - loss.terms(at_y, data, context)) / jnp.abs(own(distance))
        chord = jnp.where(jnp.abs(own(distance)) > 100 * own(nudge), chord, 0.0)  # so near, the slope says nothing
    return jnp.stack([here, change * signs / own(reach), up, down, chord], axis=1)


def blocks(loss: Loss, scores: jax.Array, data: Any, context: Context) -> tuple[jax.Array, jax.Array]:
    """Each row's K x K Hessian, and whether it is positive semi-definite."""
    h = _finite(_second_order(loss, "full", scores, jnp.ones(loss.k), data, context)[2])
    return h, is_semidefinite(h)


def moved(loss: Loss, scores: jax.Array, move: jax.Array, data: Any, context: Context) -> jax.Array:
    """The terms after one (K,) ``move`` of every row."""
    return loss.terms(scores + move, data, context)


def for_each(loss: Loss, fn: Callable[..., Any], items: jax.Array, scores: jax.Array, *more: Any) -> jax.Array:
    """The results of a pass, stacked, with each of the ``items`` in turn as its first argument after the scores."""
    batch_size = len(items) if fn is moved and not loss.coupled else None
    return jax.lax.map(lambda item: fn(loss, scores, item, *more), items, batch_size=batch_size)


def parameter_gradient(loss: Loss, scores: jax.Array, n_real: jax.Array, data: Any, context: Context) -> Any:
    """The gradient of the block's total with respect to ``context.params``."""

    def terms(params: Any) -> jax.Array:
        result = loss.terms(scores, data, context._replace(params=params))
        return jnp.where(jnp.arange(len(result)) < n_real, result, 0.0)

    return guarded_gradient(terms, context.params)[1]
