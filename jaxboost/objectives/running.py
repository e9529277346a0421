"""A running log-sum-exp, the heart of a Cox loss, whose derivatives compile quickly on a CPU.

JAX differentiates its own by unrolling a parallel scan, which takes many seconds to compile for each pass.
"""

import jax
import jax.numpy as jnp


@jax.custom_jvp
def _forward(x: jax.Array) -> jax.Array:
    return jax.lax.cumlogsumexp(x)


@_forward.defjvp
def _forward_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Each tangent is a weighted mean of the one before and the new entry's."""

    def step(before: jax.Array, entry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (entry[0] * before + entry[1],) * 2

    total = _forward(primals[0])
    finite = jnp.where(jnp.isneginf(total), 0.0, total)  # leading entries may be masked with -inf
    kept = jnp.exp(jnp.concatenate([jnp.full_like(total[:1], -jnp.inf), total[:-1]]) - finite)
    added = jnp.exp(primals[0] - finite) * tangents[0]
    return total, jax.lax.scan(step, jnp.zeros_like(total[0]), (kept, added))[1]


def cumlogsumexp(x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """Stands in for the primitive of that name."""
    order = slice(None, None, -1 if reverse else 1)
    return jnp.moveaxis(_forward(jnp.moveaxis(x, axis, 0)[order])[order], 0, axis)
