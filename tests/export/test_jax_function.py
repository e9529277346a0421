import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import random_model, random_rows

import jaxboost as jb
from jaxboost.data.schema import Schema
from jaxboost.model.forest import Forest


def as_float32(X):
    with np.errstate(over="ignore"):
        return X.astype(np.float32)


@settings(max_examples=8)
@given(st.integers(0, 10_000), st.sampled_from([(None, None), (0, 40, None)]), st.sampled_from([None, 3]))
def test_exact_with_64_bits(seed, levels, n_outputs):
    model = random_model(seed, levels, n_outputs)
    X = random_rows(seed, model.forest, levels)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(model.to_jax())(X), model.predict(X), strict=True)


def test_float32_rows_reach_the_same_leaves_and_one_function_serves_both_widths():
    model = random_model(0)
    X, function = as_float32(random_rows(0, model.forest)), model.to_jax()
    assert jax.jit(function)(X).dtype == np.float32
    np.testing.assert_allclose(jax.vmap(function)(X), model.predict(X), atol=1e-5)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(function(X), model.predict(X))


def test_link_offset_and_extras_in_any_batch_shape():
    def link(raw, params, exposure):
        return jnp.outer(raw, params) * exposure

    objective = jb.objective(lambda pred, y: pred.sum(), link=link)
    model = random_model(0, n_outputs=2, objective=objective, params=np.arange(21.0).reshape(7, 3))
    X, e, function = random_rows(0, model.forest, n_rows=6), np.arange(6.0), model.to_jax(raw=False)
    expected = model.predict(X, offset=e, extras={"exposure": e})
    with jax.enable_x64(True):
        batched = function(X.reshape(2, 3, 5), offset=e.reshape(2, 3), exposure=e.reshape(2, 3))
        np.testing.assert_allclose(batched, expected.reshape(2, 3, 2, 3))
        np.testing.assert_allclose(function(X[4], 4.0, exposure=4.0), expected[4])
    with pytest.raises(ValueError, match="exposure"):
        function(np.zeros(5))
    with pytest.raises(ValueError, match="5 features"):
        function(np.zeros(4))


def test_gradients_pass_through_the_offset_only():
    function = random_model(0).to_jax()
    by_row, by_offset = jax.grad(function, argnums=(0, 1))(jnp.ones(5), 0.0)
    assert by_row.tolist() == [0] * 5 and by_offset == 1


def test_categories_of_an_array_go_in_as_they_are():
    model = random_model(0, [4])
    model.schema = Schema(None, ("category",), {0: (-3, 0, 2.5, 1000)})
    X = np.array([[-3, -0.0, 2.5, 1000, 1, -9, 1e9, np.inf, np.nan]]).T
    np.testing.assert_allclose(model.to_jax()(X), model.predict(X), atol=1e-5)


def test_no_trees():
    model = random_model(0, forest=Forest.empty(1))
    np.testing.assert_allclose(model.to_jax()(np.zeros((2, 5), int)), [model.base_score] * 2)


def test_predict_keeps_rows_on_their_accelerator(monkeypatch):
    model = random_model(0, n_outputs=2, objective=jb.losses.normal)
    X, arguments = as_float32(random_rows(0, model.forest)), {"offset": np.arange(200.0), "n_estimators": 4}
    expected = model.predict(X, **arguments)
    np.testing.assert_array_equal(model.predict(jnp.asarray(X), **arguments), expected, strict=True)
    monkeypatch.setattr("jaxboost.model.model.on_accelerator", lambda X: True)
    monkeypatch.setattr(Schema, "encode", None)
    np.testing.assert_array_equal(model.predict(jnp.asarray(X), **arguments), expected, strict=True)
    assert not jax.config.jax_enable_x64
