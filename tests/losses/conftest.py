import functools

import jax
import numpy as np
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rows(x64):
    """``rows(loss, pred, y, **kwargs)``: the loss of each row."""
    return lambda loss, pred, y, **kwargs: np.asarray(jax.jit(jax.vmap(functools.partial(loss, **kwargs)))(pred, y))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
