"""One small table and a few losses, shared so that their programs are compiled once."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

N = 500
_rng = np.random.default_rng(0)
X, X_NEW = _rng.normal(size=(2, N, 4))
NOISE, NOISE_NEW = _rng.normal(size=(2, N))
WEIGHT = _rng.uniform(0.5, 2, N)


def signal(x):
    return 2 * np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]


Y, Y_NEW = signal(X) + NOISE, signal(X_NEW) + NOISE_NEW
VALID = (X_NEW, Y_NEW)


def squared(pred, y):
    return (pred - y) ** 2 / 2


def l1(pred, y):
    return jnp.abs(y - pred)


def jittered(pred, y, key, iteration):
    return (pred - y - jax.random.normal(key) / (1 + iteration)) ** 2


@jb.objective(link=jnp.exp)
def poisson(pred, y):
    return jnp.exp(pred) - y * pred


@jb.objective(outputs=("mean", "log_scale"))
def gaussian(pred, y):
    return pred[1] + 0.5 * ((y - pred[0]) * jnp.exp(-pred[1])) ** 2


@jb.objective(params={"log_scale": 0.0})
def scaled(pred, y, params):
    return params["log_scale"] + 0.5 * ((y - pred) * jnp.exp(-params["log_scale"])) ** 2
