"""The running log-sum-exp against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.objectives.running import cumlogsumexp


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, True)])
def test_value_gradient_and_hessian(axis, reverse):
    x = np.array([[0.3, -1.0, 2000.0], [1.0, 0.5, 2001.0], [-3000.0, 0.0, 0.1]])

    def derived(fn):
        def total(x):
            return jnp.sum(fn(x, axis=axis, reverse=reverse) * np.arange(9.0).reshape(3, 3))

        return jax.jit(lambda x: (total(x), jax.grad(total)(x), jax.hessian(total)(x)))(x)

    with jax.enable_x64(True):
        for ours, theirs in zip(derived(cumlogsumexp), derived(jax.lax.cumlogsumexp), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_masked_entries_have_no_gradient():
    last = jax.jit(jax.grad(lambda x: cumlogsumexp(x, axis=0, reverse=False)[-1]))
    np.testing.assert_allclose(last(np.array([-np.inf, -np.inf, 1, -np.inf, 1])), [0, 0, 0.5, 0, 0.5], atol=1e-6)
