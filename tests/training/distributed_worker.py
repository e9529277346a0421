"""One process of the distributed tests: python distributed_worker.py SCENARIO PORT RANK SIZE FOLDER."""

import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxboost as jb


def squared(pred, y):
    return (pred - y) ** 2


def l1(pred, y):
    return jnp.abs(pred - y)


@jb.objective(n_outputs=2)
def gaussian(pred, y):
    return 2 + pred[1] + 0.5 * ((y - pred[0]) * jnp.exp(-pred[1])) ** 2


@jb.objective(params={"log_scale": 0.0})
def scaled(pred, y, params):
    return 2 + params["log_scale"] + 0.5 * ((y - pred) * jnp.exp(-params["log_scale"])) ** 2


@jb.objective(scope="group")
def centred(pred, y, mask):
    residual = y - pred
    return jnp.sum((residual - residual.mean(where=mask)) ** 2, where=mask)


def worst(pred, y):
    return np.abs(pred - y).max()


FITS = {
    "squared": (squared, {"metrics": [worst, jb.metric(l1, scope="row")]}),
    "l1": (l1, {}),
    "gaussian": (gaussian, {}),
    "params": (scaled, {}),
    "group": (centred, {}),
    "xla": (squared, {"max_depth": 2, "n_estimators": 5}),
}


def problem():
    """Sorted by the target, so that shards differ and some lack a category."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=6000), "b": rng.integers(50, size=6000) / 10.0})
    frame["c"] = rng.choice(list("pqrs"), 6000)
    y = np.sin(2 * frame.a) + 0.3 * frame.b + 20 * (frame.c == "s") + 0.5 * rng.normal(size=6000)
    frame.loc[::17, "a"] = np.nan
    order = np.argsort(y.to_numpy())
    return frame.iloc[order], y.to_numpy()[order], np.arange(6000) // 500


def fit(name, rows, **more):
    frame, y, group = problem()
    loss, settings = FITS[name]
    data = jb.Dataset(frame.iloc[rows], y[rows], group=group[rows] if name == "group" else None)
    device = jax.local_devices()[0] if name == "xla" else "cpu"
    return jb.train(loss, data, **{"n_estimators": 20, "n_jobs": 1, "device": device, **settings, **more})


def shard(rank, size):
    cuts = {2: [0, 1500, 6000], 3: [0, 4000, 4000, 6000]}[size]
    return slice(cuts[rank], cuts[rank + 1])


def train_all(rank, size, folder):
    models = {name: fit(name, shard(rank, size), distributed=True) for name in FITS}
    models["inside"] = fit("squared", shard(rank, size), distributed=True, early_stopping_rounds=3, n_estimators=5)
    frame, y, _ = problem()
    rows = shard(rank, size)
    models["cv"] = jb.cv(squared, frame.iloc[rows], y[rows], folds=2, n_estimators=5, distributed=True).models[0]
    return {name: (model.predict(frame), model.history) for name, model in models.items()}


def fail_on_one(rank, size, folder):
    frame, y, group = (part[shard(rank, size)] for part in problem())
    odd = rank == 1

    def raising(state):
        raise OSError("the disk is full")

    cases = {
        "nan": (squared, frame, np.where(odd, np.nan, y), {}),
        "columns": (squared, frame.rename(columns={"a": "z"} if odd else {}), y, {}),
        "setting": (squared, frame, y, {"max_depth": 3 + odd}),
        "typo": (squared, frame, y, {"max_dept": 3} if odd else {}),
        "domain": (lambda pred, y: (pred - jnp.log(y)) ** 2, frame, np.abs(y) * (-1 if odd else 1), {}),
        "callback": (squared, frame, y, {"callbacks": [raising] if odd else None}),
        "group": (centred, jb.Dataset(frame, y, group=group % 2), None, {}),
        "all": (jb.objective(lambda pred, y: jnp.mean((pred - y) ** 2), scope="all"), frame, y, {}),
    }
    messages = {}
    for name, (loss, features, targets, settings) in cases.items():
        try:
            jb.train(loss, features, targets, n_estimators=2, distributed=True, **settings)
        except Exception as error:
            messages[name] = str(error)
    return messages


def die_midway(rank, size, folder):
    def checkpoint(state):
        if rank == 0 and state.iteration % 10 == 0:
            state.model.save(folder / "checkpoint")
        if rank == 1 and state.iteration == 15:
            os.kill(os.getpid(), signal.SIGKILL)

    fit("l1", shard(rank, size), distributed=True, callbacks=[checkpoint])


def resume(rank, size, folder):
    saved, frame = jb.load(folder / "checkpoint"), problem()[0]
    resumed = fit("l1", shard(rank, size), distributed=True, init_model=saved, n_estimators=20 - saved.n_estimators)
    return saved.n_estimators, resumed.predict(frame), fit("l1", shard(rank, size), distributed=True).predict(frame)


if __name__ == "__main__":
    scenario, (port, rank, size), folder = sys.argv[1], map(int, sys.argv[2:5]), Path(sys.argv[5])
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        size,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=20,
    )
    (folder / f"{scenario}{rank}").write_bytes(pickle.dumps(globals()[scenario](rank, size, folder)))
