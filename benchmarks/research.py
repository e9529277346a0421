"""Survival, ranking, learned parameters and many quantiles, beside the peers at equal settings.

python benchmarks/research.py [--data FOLDER] [cox | cox_memory | ranking | parameters | quantiles ...]
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GroupKFold, RepeatedKFold, train_test_split

import jaxboost as jb
from jaxboost import losses

UNSAMPLED = {"subsample": 1.0, "colsample_bytree": 1.0, "colsample_bynode": 1.0, "verbose": False}
SUPPORT_LEAKS = "hospdead slos sfdm2 charges totcst totmcst avtisst dnr dnrday surv2m surv6m prg2m prg6m aps sps"


@jb.objective(scope="all")
def typed_cox(pred, y, event):
    """Breslow's partial likelihood per event, as a user would type it."""
    order = jnp.argsort(-y)
    last_tied = jnp.searchsorted(-y[order], -y, side="right") - 1
    log_at_risk = jnp.log(jnp.cumsum(jnp.exp(pred[order])))[last_tied]
    return jnp.sum(event * (log_at_risk - pred)) / event.sum()


def cox(folder):
    for name, dropped in (("metabric", "split"), ("support2", SUPPORT_LEAKS)):
        frame = pd.read_parquet(folder / f"{name}.parquet").drop(columns=dropped.split())
        y, event = frame.pop("time").to_numpy(float) + 1, frame.pop("event").to_numpy(bool)  # XGBoost needs y > 0
        X, scores = pd.get_dummies(frame).to_numpy(float), []
        data = jb.Dataset(X, y, extras={"event": event})
        for train, test in RepeatedKFold(n_splits=5, n_repeats=3, random_state=0).split(X):
            settings = {"n_estimators": 100, "learning_rate": 0.05, "max_depth": 3}
            ours = jb.train(typed_cox, data.take(train), verbose=False, **settings).predict(X[test])
            peer = xgboost.XGBRegressor(objective="survival:cox", **settings)
            theirs = peer.fit(X[train], np.where(event, y, -y)[train]).predict(X[test], output_margin=True)
            with jax.enable_x64(True):
                scores.append([float(typed_cox(p.astype(float), y[test], event[test])) for p in (ours, theirs)])
        yield f"Cox, `{name}`: negative log partial likelihood per event", *np.mean(scores, axis=0), "XGBoost"


def peak_megabytes_of_cox(n):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, 10), np.float32)
    data = jb.Dataset(X, rng.exponential(np.exp(X[:, 0])), extras={"event": rng.random(n) < 0.7})
    jb.train(typed_cox, data, n_estimators=5, verbose=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def cox_memory(_):
    for n in (250_000, 500_000, 1_000_000):
        with multiprocessing.get_context("forkserver").Pool(1) as pool:  # a fresh process has its own peak
            yield f"Cox, {n:,} rows: peak MB of the process", pool.apply(peak_megabytes_of_cox, (n,)), None, ""


def ranking(folder):
    frame = pd.read_parquet(folder / "rank_lightgbm.parquet").drop(columns="split").sort_values("qid", kind="stable")
    y, query, X = frame.pop("target").to_numpy(int), frame.pop("qid").to_numpy(), frame.to_numpy(float)
    data, ours = jb.Dataset(X, y, group=query), (losses.ndcg_weighted, losses.pairwise, losses.listwise)
    settings, scores = {"n_estimators": 100, "learning_rate": 0.1, "max_depth": 12}, np.empty((len(ours) + 1, len(y)))
    for train, test in GroupKFold(5, shuffle=True, random_state=0).split(X, groups=query):
        for score, loss in zip(scores, ours):
            model = jb.train(loss, data.take(train), max_leaves=31, min_samples_leaf=20, **settings, **UNSAMPLED)
            score[test] = model.predict(X[test])
        peer = lightgbm.LGBMRanker(num_leaves=31, min_child_samples=20, verbose=-1, **settings)
        peer.fit(X[train], y[train], group=np.unique(query[train], return_counts=True)[1])
        scores[-1, test] = peer.predict(X[test])

    def ndcg(score, rows):
        return ndcg_score([2 ** y[rows] - 1], [score[rows]], k=10) if rows.sum() > 1 and y[rows].any() else 1.0

    means = [np.mean([ndcg(score, query == one) for one in np.unique(query)]) for score in scores]
    for loss, mean in zip(ours, means):
        yield f"`{loss.name}`, `rank_lightgbm`: NDCG@10", mean, means[-1], "LightGBM's lambdarank"


def parameters(_):
    rng, n = np.random.default_rng(0), 20_000
    X = rng.normal(size=(n, 5))
    score = 1 + 0.6 * X[:, 0] + 0.5 * np.sin(2 * X[:, 1]) + 0.4 * (X[:, 2] > 0) * X[:, 3]

    def learn(loss, y):
        return jb.train(loss, X, y, verbose=False).loss_params

    for dispersion in (0.2, 2.0):
        params = learn(losses.negative_binomial, rng.poisson(np.exp(score) * rng.gamma(1 / dispersion, dispersion, n)))
        yield "negative binomial: dispersion", np.exp(params["log_dispersion"]), dispersion, "truth"
    for power, unit in ((1.2, 1), (1.75, 1000)):
        n_amounts = rng.poisson(np.exp((2 - power) * score) / (2 - power) / 3)
        y = unit * rng.gamma(n_amounts * (2 - power) / (power - 1), 3 * (power - 1) * np.exp((power - 1) * score))
        yield "Tweedie: power", losses.tweedie_power(learn(losses.tweedie_likelihood, y)), power, "truth"
    cuts = [0, 0.6, 2.5, 3.0]
    learned = losses.ordinal_cuts(learn(losses.ordinal(5), np.digitize(score + rng.logistic(size=n), cuts)))
    yield from ((f"ordinal: cut point {k}", learned[k], cuts[k], "truth") for k in (1, 2, 3))


def quantiles(folder):
    levels, settings = np.arange(1, 20) / 20, {"n_estimators": 100, "learning_rate": 0.1, "max_depth": 6}
    loss = losses.quantiles(levels)
    for name, target in (
        ("california_housing", "median_house_value"),
        ("uci_power", "target"),
        ("uci_protein", "target"),
    ):
        frame = pd.read_parquet(folder / f"{name}.parquet")
        X, X_test, y, y_test = train_test_split(frame.drop(columns=target), frame[target].to_numpy(), random_state=0)
        jb.train(loss, X, y, min_samples_leaf=20, **settings | {"n_estimators": 5}, **UNSAMPLED)  # compile

        start = time.perf_counter()
        model = jb.train(loss, X, y, min_samples_leaf=20, **settings, **UNSAMPLED)
        middle, shared_bins = time.perf_counter(), lightgbm.Dataset(X, y)
        peer = {"objective": "quantile", "num_leaves": 64, "min_data_in_leaf": 20, "verbose": -1, **settings}
        peers = [lightgbm.train(peer | {"alpha": level}, shared_bins) for level in levels]
        seconds = middle - start, time.perf_counter() - middle

        both = model.predict(X_test), np.column_stack([peer.predict(X_test) for peer in peers])
        pinball = [np.maximum(levels * e, (levels - 1) * e).mean() for e in (y_test[:, None] - p for p in both)]
        crossing = [(np.diff(p) < 0).any(axis=1).mean() for p in both]
        for what, pair in (("pinball loss", pinball), ("share of rows that cross", crossing), ("fit, s", seconds)):
            yield f"19 quantiles, `{name}`: {what}", *pair, "19 LightGBM models"


def main():
    studies = {study.__name__: study for study in (cox, cox_memory, ranking, parameters, quantiles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    options = parser.parse_args()
    print("| held-out result | jaxboost | reference | which is |\n|---|---|---|---|")
    for name in options.studies:
        for what, ours, reference, source in studies[name](options.data):
            print(f"| {what} | {ours:.5g} | {'' if reference is None else f'{reference:.5g}'} | {source} |", flush=True)


if __name__ == "__main__":
    main()
