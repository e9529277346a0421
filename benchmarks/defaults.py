"""Untuned against untuned CatBoost: python benchmarks/defaults.py [--threads N] [--cache FILE] [TABLE ...]

Each table is split at random, 80% to train on and 20% to score; one below 2,500 rows is split three times. The score
is the RMSE or the log-loss. jaxboost gets a loss typed as one line, and its times include binning and JAX's compiling.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxboost as jb

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# A target and the columns to drop. The defaults were chosen on the first half.
CHOSEN_ON = {
    "uci_energy": ("target", ""),
    "uci_concrete": ("target", ""),
    "uci_wine": ("target", ""),
    "sarcos_4k": ("y0", "y1 y2 y3 y4 y5 y6"),
    "higgs_7k": ("target", "split"),
    "uci_kin8nm": ("target", ""),
    "uci_power": ("target", ""),
    "mammography": ("target", ""),
    "california_housing": ("median_house_value", ""),
    "amazon_access": ("target", ""),
    "letter": ("target", ""),
}
HELD_BACK = {
    "uci_yacht": ("target", ""),
    "metabric": ("event", "time split"),
    "support2": ("event", "time hospdead slos sfdm2 charges totcst totmcst avtisst dnr dnrday"),
    "uci_naval": ("target", ""),
    "bike_hour": ("cnt", "casual registered instant dteday"),
    "bank_marketing": ("target", "duration"),
    "uci_protein": ("target", ""),
    "adult": ("target", "split"),
    "covertype_50k": ("target", ""),
}
REGRESSIONS = ("uci_", "sarcos", "california", "bike")  # how their names begin


def read(name):
    """The features, the target, and the number of classes: 0 for a regression."""
    target, dropped = (CHOSEN_ON | HELD_BACK)[name]
    table = pd.read_parquet(DATA / f"{name}.parquet")
    X = table.drop(columns=[target, *dropped.split()])
    if name.startswith(REGRESSIONS):
        return X, table[target].to_numpy(float), 0
    classes, y = np.unique(table[target], return_inverse=True)
    return X, y, len(classes)


def ours(X, y, n_classes, n_threads):
    """Fit, and return a function that gives values or probabilities."""
    if n_classes > 2:
        loss = jb.objective(lambda pred, y: jax.nn.logsumexp(pred) - pred[y], n_outputs=n_classes, link=jax.nn.softmax)
    elif n_classes:
        loss = jb.objective(lambda pred, y: jax.nn.softplus(pred) - y * pred, link=jax.nn.sigmoid)
    else:
        loss = jb.objective(lambda pred, y: (pred - y) ** 2)
    return jb.train(loss, X, y, n_jobs=n_threads, verbose=False).predict


def catboost(X, y, n_classes, n_threads):
    from catboost import CatBoostClassifier, CatBoostRegressor

    categorical = list(X.select_dtypes("category"))

    def coded(X):
        return X.assign(**{name: X[name].cat.codes for name in categorical})

    kind = CatBoostClassifier if n_classes else CatBoostRegressor
    model = kind(cat_features=categorical, thread_count=n_threads, verbose=0, allow_writing_files=False)
    model.fit(coded(X), y)
    return lambda X: (model.predict_proba if n_classes else model.predict)(coded(X))


def score(pred, y, n_classes):
    if not n_classes:
        return np.sqrt(np.mean((pred - y) ** 2))
    pred = np.c_[1 - pred, pred] if pred.ndim == 1 else pred
    return -np.log(pred[np.arange(len(y)), y].clip(1e-15)).mean()


def measure(fit, name, n_threads):
    """The mean score and the mean seconds of a fit: on one thread those of the CPU, which other work disturbs less."""
    X, y, n_classes = read(name)
    clock, results = time.process_time if n_threads == 1 else time.perf_counter, []
    for seed in range(3 if len(y) < 2500 else 1):
        test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 5])
        start = clock()
        predict = fit(X.iloc[train], y[train], n_classes, n_threads)
        seconds = clock() - start
        results.append((score(predict(X.iloc[test]), y[test], n_classes), seconds))
    return np.mean(results, axis=0).tolist()


def summary(label, rows):
    loss, seconds, peer_loss, peer_seconds = np.array(rows).T
    ratios = loss / peer_loss
    ratio = f"{np.exp(np.log(ratios).mean()):.3f}, worst {ratios.max():.3f}"
    print(f"| **{label}** | | | {ratio} | {seconds.sum():.1f} | {peer_seconds.sum():.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="only these tables")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps CatBoost's results between runs")
    options = parser.parse_args()
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    jb.train(lambda pred, y: abs(pred - y), np.arange(100.0)[:, None], np.arange(100.0))  # loads the kernels

    print("| table | loss | CatBoost's | ratio | seconds | CatBoost's |\n|---|---|---|---|---|---|")
    every = []
    for label, half in [("chosen on", CHOSEN_ON), ("held back", HELD_BACK)]:
        rows = []
        for name in (name for name in half if name in (options.tables or half)):
            key = f"{name}, {options.threads} threads"
            peer = cache[key] = cache.get(key) or measure(catboost, name, options.threads)
            if options.cache:
                options.cache.write_text(json.dumps(cache))
            loss, seconds = measure(ours, name, options.threads)
            rows.append([loss, seconds, *peer])
            cells = f"{loss:.5g} | {peer[0]:.5g} | {loss / peer[0]:.3f} | {seconds:.1f} | {peer[1]:.1f}"
            print(f"| {name} | {cells} |", flush=True)
        if rows:
            summary(label, rows)
        every += rows
    summary("all", every)


if __name__ == "__main__":
    main()
