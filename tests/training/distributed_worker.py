"""One process of the distributed tests: python distributed_worker.py SCENARIO PORT RANK SIZE FOLDER."""

import itertools
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import jaxboost as jb
from jaxboost.cluster import Processes
from jaxboost.sklearn import JaxBoostClassifier, JaxBoostRegressor
from jaxboost.training.booster import Booster

EXCHANGED = [
    (0, "i4"),
    (1, "f8"),
    (2044, "i4"),
    (2045, "i4"),
    (70_001, "i4"),
    (1023, "f8"),
    (40_000, "i8"),
    (40_000, "f8"),
]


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


def noisy(pred, y, key):
    return (pred - y + 0.1 * jax.random.normal(key)) ** 2


def worst(pred, y):
    return np.abs(pred - y).max()


FITS = {
    "squared": (squared, {"metrics": [worst, jb.metric(l1, scope="row")]}),
    "l1": (l1, {}),
    "gaussian": (gaussian, {}),
    "params": (scaled, {}),
    "group": (centred, {}),
    "key": (noisy, {}),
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


def classifier(rows, **more):
    """The first shard of two has one class."""
    frame, y, _ = problem()
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [2, 21])]
    estimator = JaxBoostClassifier(n_estimators=5, class_weight="balanced", **more)
    return estimator.fit(frame.iloc[rows], labels[rows])


def shard(rank, size):
    cuts = {2: [0, 1500, 6000], 3: [0, 4000, 4000, 6000]}[size]
    return slice(cuts[rank], cuts[rank + 1])


def train_all(rank, size, folder):
    if size == 3 and rank == 1:  # later than gloo would wait
        time.sleep(35)
    models = {name: fit(name, shard(rank, size), distributed=True) for name in FITS}
    models["inside"] = fit("squared", shard(rank, size), distributed=True, early_stopping_rounds=3, n_estimators=5)
    frame, y, _ = problem()
    rows = shard(rank, size)
    models["cv"] = jb.cv(squared, frame.iloc[rows], y[rows], folds=2, n_estimators=5, distributed=True).models[0]
    # As on unlike machines, the loss and what is worked out from its sums differ in the last bits.
    off, rate = 1 + rank * 2.0**-50, Booster._rate
    with mock.patch.object(Booster, "_rate", lambda *given: off * rate(*given)):
        unlike = jb.train(
            lambda pred, y: off * l1(pred, y), frame.iloc[rows], y[rows], n_estimators=9, distributed=True
        )
    models["unlike"] = unlike
    sites = jb.Dataset(frame.iloc[rows], y[rows], cluster=problem()[2][rows])
    models["cv by site"] = jb.cv(squared, sites, folds=12, n_estimators=1, distributed=True).models[11]
    models["splitter"] = fit("squared", rows, distributed=True, valid=KFold(3), n_estimators=2)
    models["classes"] = classifier(rows, distributed=True).model_
    awkward = {  # settings that are hard to compare
        "learning_rate": [0.3, 0.2].__getitem__,
        "monotone_constraints": {"b": 1, 0: 0},
        "loss_kwargs": {"thing": object()},
    }
    columns = frame.columns[:: -1 if rank else 1]
    models["awkward"] = jb.train(
        lambda pred, y, thing: (pred - y) ** 2,
        frame.iloc[rows][columns],
        y[rows],
        n_estimators=2,
        distributed=True,
        **awkward,
    )
    return {name: (model.predict(frame), model.history) for name, model in models.items()}, exchanges(rank, size)


def fail_on_one(rank, size, folder):
    frame, y, group = (part[shard(rank, size)] for part in problem())
    odd = rank == 1

    def raising(state):
        raise OSError("the disk is full")

    def schedule(iteration):
        return -1.0 if odd and iteration == 3 else 0.1

    ranked, scale = jb.Dataset(frame, y, group=group), {"weight": y**2} if odd else {}
    earlier = jb.train(squared, *problem()[:2], n_estimators=2, learning_rate=0.1 + odd)
    cases = {
        "dataset": (squared, jb.Dataset(frame, y, weight=np.full(len(y), 1 - 2 * odd)), None, {}),
        "offset": (squared, jb.Dataset(frame, y, offset=y if odd else None), None, {}),
        "init_model": (squared, frame, y, {"init_model": earlier}),
        "rates": (squared, frame, y, {"learning_rate": lambda iteration: 0.1 + odd * iteration}),
        "metric": (squared, frame, y, {"metrics": jb.metric(worst, maximize=odd)}),
        "valid group": (centred, ranked, None, {"valid": jb.Dataset(frame, y, group=group % 2)}),
        "valid weight": (squared, frame, y, {"valid": jb.Dataset(frame, y, **scale)}),
        "valid empty": (squared, frame, y, {"valid": (frame[:0], y[:0])}),
        "nan": (squared, frame, np.where(odd, np.nan, y), {}),
        "columns": (squared, frame.rename(columns={"a": "z"} if odd else {}), y, {}),
        "setting": (squared, frame, y, {"max_depth": 3 + odd}),
        "typo": (squared, frame, y, {"max_dept": 3} if odd else {}),
        "domain": (lambda pred, y: (pred - jnp.log(y)) ** 2, frame, np.abs(y) * (-1 if odd else 1), {}),
        "callback": (squared, frame, y, {"callbacks": [raising] if odd else None}),
        "schedule": (squared, frame, y, {"learning_rate": schedule}),
        "constant": (lambda pred, y: (pred - y - odd) ** 2, frame, y, {}),
        "group": (centred, jb.Dataset(frame, y, group=group % 2), None, {}),
        "cluster": (squared, jb.Dataset(frame, y, cluster=frame.c), None, {}),
        "no cluster": (squared, jb.Dataset(frame, y, cluster=group if odd else None), None, {}),
        "all": (jb.objective(lambda pred, y: jnp.mean((pred - y) ** 2), scope="all"), frame, y, {}),
    }
    messages = {}
    for name, (loss, features, targets, settings) in cases.items():
        try:
            jb.train(loss, features, targets, n_estimators=5, distributed=True, **settings)
        except Exception as error:
            messages[name] = repr(error)
    try:
        JaxBoostRegressor(distributed=True).fit(frame, None if odd else y)
    except ValueError as error:
        messages["estimator"] = str(error)
    return messages | {"interrupted": interrupted(frame, y, odd)}


def interrupted(frame, y, is_pressed):
    """The predictions of the model that a Ctrl-C in the middle of a tree leaves."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    add_up, calls = Processes.add_up, itertools.count()

    def pressing(self, *arrays, more=False):
        if more and next(calls) == 20 and is_pressed:
            signal.raise_signal(signal.SIGINT)
        add_up(self, *arrays, more=more)

    with mock.patch.object(Processes, "add_up", pressing):
        try:
            jb.train(squared, frame, y, n_estimators=50, distributed=True)
        except KeyboardInterrupt as interrupt:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            return interrupt.model.n_estimators, interrupt.model.predict(problem()[0]).tolist()


def exchanges(rank, size):
    """Sums and gathers of sizes around a packet's, and around that at which a reduction takes over."""
    cluster, results = Processes(), []
    with cluster.together():
        for n, dtype in EXCHANGED:
            parts = np.array_split(numbers(n, dtype, rank), 3)
            cluster.add_up(*parts)
            results.append((np.concatenate(parts), cluster.gather("é" * (n * rank)), cluster.agreed([rank] * n)))
    return results


def numbers(n, dtype, rank):
    return (1e6 * np.random.default_rng([n, rank]).normal(size=n)).astype(dtype)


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
