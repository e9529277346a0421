"""Sums over rows, made in integers: they have the same bits in any order, and so on any number of devices."""

import jax
import jax.numpy as jnp

_SPREAD = 4096  # rows add to about this many places, since atomic adds to one place wait for each other
_NOT_FINITE = 2047  # the exponent field of inf and NaN


def by_slot(values: jax.Array, slot: jax.Array, n_slots: int, largest: bool = False) -> jax.Array:
    """The sum, or the ``largest``, of the integer rows in each slot. Rows of other slots are left out."""
    copies = max(1, _SPREAD // n_slots)
    at = jnp.where(slot < 0, n_slots, slot) * copies + jnp.arange(len(slot), dtype=jnp.int32) % copies
    places = jnp.zeros((n_slots * copies, *values.shape[1:]), values.dtype).at[at]
    spread = (places.max if largest else places.add)(values, mode="drop").reshape(n_slots, copies, *values.shape[1:])
    return spread.max(1) if largest else spread.sum(1, dtype=values.dtype)


def _exponent(values: jax.Array) -> jax.Array:
    return (jax.lax.bitcast_convert_type(values, jnp.int64) >> 52 & _NOT_FINITE).astype(jnp.int32)


def _scale(exponent: jax.Array, n_rows: jax.Array) -> jax.Array:
    """The largest power of two by which ``n_rows`` values of this exponent can be multiplied, and sum within int64."""
    shift = jax.lax.clz(n_rows.astype(jnp.int64)) - 2 - (exponent - 1022)
    return jax.lax.bitcast_convert_type(jnp.minimum(shift + 1023, 2000) << 52, jnp.float64)


def floats_by_slot(values: jax.Array, slot: jax.Array, n_slots: int, n_rows: jax.Array) -> jax.Array:
    """The float64 sums of the (n, c) ``values`` in each slot, or NaN where one of them is not finite.

    Each sum has its own unit, so a huge value in one slot costs the others no precision.
    """
    values = values.astype(jnp.float64)
    exponent = by_slot(_exponent(values), slot, n_slots, largest=True)
    scale = _scale(exponent, n_rows)
    sums = by_slot(jnp.rint(values * scale[slot]).astype(jnp.int64), slot, n_slots)
    return jnp.where(exponent == _NOT_FINITE, jnp.nan, sums / scale)


def float_totals(values: jax.Array, n_rows: jax.Array) -> jax.Array:
    """The float64 sum of each column. What rounding takes from each row is summed too, in a finer unit."""
    values = values.astype(jnp.float64)
    exponent = _exponent(values).max(0)
    scale, finer = _scale(exponent, n_rows), _scale(jnp.int32(1022), n_rows)
    coarse = jnp.rint(values * scale)
    fine = jnp.rint((values * scale - coarse) * finer)
    sums = coarse.astype(jnp.int64).sum(0) + fine.astype(jnp.int64).sum(0) / finer
    return jnp.where(exponent == _NOT_FINITE, values.sum(0), sums / scale)
