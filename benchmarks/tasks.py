"""The tables that the speed benchmarks train on."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from peers import Task
from scipy import sparse

DATA = Path(os.environ.get("JAXBOOST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def divided(loss, X, y, n_train, **more):
    return Task(loss, X[:n_train], y[:n_train], X[n_train:], y[n_train:], **more)


def simulated(n, d, loss="logistic", skewed=False, seed=0, **more):
    rng, size = np.random.default_rng(seed), n + 100_000
    X = rng.standard_normal((size, d), np.float32)
    signal = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + X[:, 3:].sum(1) / d**0.5 + rng.logistic(size=size)
    if skewed:
        X[:, 0::3] = np.exp(2 * X[:, 0::3])
        X[:, 1::3] = np.maximum(X[:, 1::3], 0.5)
        X[:, 2::3] = np.round(np.exp(X[:, 2::3]))
        X[rng.random(X.shape, np.float32) < 0.1] = np.nan
    return divided(loss, X, (signal > 0 if loss == "logistic" else signal).astype(np.float32), n, **more)


def scattered(n=200_000, d=50_000, per_row=50):
    """Column frequencies fall off as word counts do."""
    rng, size = np.random.default_rng(0), n + 20_000
    columns = (d * rng.random(size * per_row) ** 3).astype(np.int32)
    X = sparse.csr_matrix((rng.random(size * per_row, np.float32), columns, np.arange(size + 1) * per_row), (size, d))
    X.sum_duplicates()
    signal = X @ rng.normal(size=d)
    return divided("logistic", X, (signal - signal.mean() > rng.logistic(size=size)).astype(np.float32), n)


def real(name, loss, target="target", drop=()):
    frame = pd.read_parquet(DATA / f"{name}.parquet").drop(columns=list(drop)).sample(frac=1, random_state=0)
    y, X = frame[target], frame.drop(columns=target)
    y = pd.factorize(y, sort=True)[0] if loss == "softmax" else y.to_numpy(np.float32)
    if not len(X.select_dtypes("category").columns):
        X = np.ascontiguousarray(X.to_numpy(np.float32))
    return divided(loss, X, y, len(y) * 4 // 5)


# Each task, and the goal for the fastest peer's time over ours.
TASKS = {
    "dense": (partial(simulated, 1_000_000, 28), 2),
    "skewed": (partial(simulated, 1_000_000, 28, skewed=True), 2),
    "wide": (partial(simulated, 100_000, 500), 2),
    "covertype_binary": (partial(real, "covertype_binary", "logistic"), 2),
    "fremtpl2": (partial(real, "fremtpl2", "poisson", "ClaimNb", ["IDpol", "ClaimAmount", "ClaimNbWithAmount"]), 2),
    "letter": (partial(real, "letter", "softmax"), 3),
    "covertype_50k": (partial(real, "covertype_50k", "softmax"), 3),
    "sarcos_4k": (partial(real, "sarcos_4k", "squared", [f"y{j}" for j in range(7)]), 3),
    "best_first": (partial(simulated, 500_000, 28, leaves=255), 1.5),
    "sparse": (scattered, 1),
    "small": (partial(simulated, 10_000, 20), 1.5),
    "l1": (partial(simulated, 200_000, 28, "l1"), 1),
    "quantile": (partial(simulated, 200_000, 28, "quantile"), 1),
}
