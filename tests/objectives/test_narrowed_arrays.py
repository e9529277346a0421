"""A loss or a link may capture a NumPy array that a 32-bit `jit` has seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb


@pytest.mark.parametrize("scope", ["row", "all"])
def test_the_fit_gets_the_array_in_full_precision(scope):
    centre, x = np.array([1e9 + 1]), np.zeros((200, 1))

    def link(raw):
        return jnp.sum(raw - centre)

    def loss(pred, y):
        return jnp.sum((pred - y - centre) ** 2)

    jitted = jax.jit(loss)
    jitted(0.0, 0.0)
    model = jb.train(jb.objective(loss, scope=scope, link=link), x, x[:, 0], n_estimators=1)
    assert model.base_score == pytest.approx(1e9 + 1, abs=1e-3)
    assert jitted(1.0, 0.0).dtype == np.float32
    np.testing.assert_allclose(model.predict(x), 0, atol=1e-3)
