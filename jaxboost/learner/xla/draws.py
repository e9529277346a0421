"""Random numbers that depend only on a seed and a position: a hash, far cheaper to compile and run than jax.random."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.learner.interface import Array

# What a stream of random numbers is for.
ROUNDING, TREE_FEATURES, NODE_FEATURES, NOISE, THRESHOLDS = range(5)


def stream(seed: jax.Array, *positions: Array) -> jax.Array:
    """32 random bits for each position, which can seed further draws."""
    for position in positions:
        bits = (seed + jnp.asarray(position).astype(jnp.uint32)) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15) ^ seed) * np.uint32(0x85EBCA6B)
        seed = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return seed


def uniform(seed: jax.Array, n: int) -> jax.Array:
    """n numbers in (0, 1)."""
    return (stream(seed, jnp.arange(n)).astype(jnp.float64) + 0.5) * 2.0**-32


def normal(seed: jax.Array, n: int) -> jax.Array:
    radius, angle = uniform(seed, 2 * n).reshape(2, n)
    return jnp.sqrt(-2 * jnp.log(radius)) * jnp.cos(2 * np.pi * angle)


def subset(seed: jax.Array, offered: jax.Array, share: jax.Array) -> jax.Array:
    """Choose ``share`` of what is offered, rounded down but at least one, all subsets being equally likely."""
    keys = jnp.where(offered, uniform(seed, len(offered)), jnp.inf)
    needed = jnp.maximum((share * offered.sum() + 1e-9).astype(jnp.int32), 1)
    return offered & (keys <= jnp.sort(keys)[needed - 1])
