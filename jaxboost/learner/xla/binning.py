"""Look up the bins of a table that is on a device already."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.bins import MISSING_BIN, Binning, Bins


@partial(jax.jit, static_argnums=2)
def _codes(X: jax.Array, upper: jax.Array, dtype: type) -> jax.Array:
    def column(j: jax.Array) -> jax.Array:
        values = X[:, j].astype(jnp.float64)
        bins = 1 + jnp.searchsorted(upper[j], values, method="scan_unrolled")
        return jnp.where(jnp.isnan(values), MISSING_BIN, bins).astype(dtype)

    return jax.lax.map(column, jnp.arange(X.shape[1]))


def bins_on_device(X: jax.Array, binning: Binning) -> Bins:
    """The bins that the host would give the numeric columns ``X``, as a JAX array. It needs 64-bit types enabled."""
    n_bins = binning.n_bins
    positions = binning.offsets[:-1, None] + np.minimum(np.arange(1, n_bins.max()), n_bins[:, None] - 1)
    codes = _codes(X, binning.upper[positions], np.uint8 if n_bins.max() <= 256 else np.uint16)
    return Bins(binning, codes)
