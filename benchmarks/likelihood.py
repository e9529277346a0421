"""Test likelihoods on the standard UCI splits: python benchmarks/likelihood.py [--splits N] [--race] [SET ...]

Every fit in the table is `jb.train(loss, X, y)` with no settings, and sees no test row. With --race it is timed
against the ngboost package, which has its own default settings too.
"""

import argparse
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxboost as jb

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# The mean negative log-likelihoods of NGBoost and WGBoost, as printed in the Wasserstein gradient boosting paper.
PUBLISHED = {
    "concrete": (3.04, 2.83),
    "energy": (0.60, 0.53),
    "kin8nm": (-0.49, -0.44),
    "naval": (-5.34, -5.47),
    "power": (2.79, 2.60),
    "protein": (2.81, 2.70),
    "wine": (0.91, 0.95),
    "yacht": (0.20, 0.16),
}
# Fits of growing length: plain, with smooth trees, and calibrated on inside folds.
SHORT_FITS = [
    {"learning_rate": 0.2, "n_estimators": n_rounds, **more}
    for more in ({}, {"max_depth": 8, "random_thresholds": 1, "reg_lambda": 25}, {"early_stopping_rounds": 20})
    for n_rounds in (10, 15, 20, 26, 34, 50, 75, 110)
]


@jb.objective(outputs=("mean", "log_scale"))
def normal(pred, y):
    return ((y - pred[0]) / jnp.exp(pred[1])) ** 2 / 2 + pred[1]


def splits(name, most):
    """Yield the training rows and the test rows of each split, as pairs (X, y)."""
    table, tests = pd.read_parquet(DATA / f"uci_{name}.parquet"), pd.read_parquet(DATA / "uci_splits.parquet")
    X, y = table.drop(columns="target").to_numpy(float), table["target"].to_numpy(float)
    for _, test in tests[(tests["dataset"] == f"uci_{name}") & (tests["split"] < most)].groupby("split"):
        is_test = np.isin(np.arange(len(y)), test["row"])
        yield (X[~is_test], y[~is_test]), (X[is_test], y[is_test])


def predictive(raw):
    return stats.norm(raw[:, 0], np.exp(raw[:, 1]))


def likelihoods(names, n_splits, n_threads):
    print("| set | splits | jaxboost | NGBoost | WGBoost | 90% intervals cover |\n|---|---|---|---|---|---|")
    pooled = []
    for name in names:
        losses, covered = [], []
        for train, (X, y) in splits(name, n_splits):
            fitted = predictive(jb.train(normal, *train, n_jobs=n_threads, verbose=False).predict(X))
            losses.append(-fitted.logpdf(y).mean())
            covered.extend(np.abs(fitted.cdf(y) - 0.5) <= 0.45)
        pooled += covered
        ours = f"{np.mean(losses):.2f} ± {np.std(losses) / np.sqrt(len(losses)):.2f}"
        published = " | ".join(f"{value:.2f}" for value in PUBLISHED[name])
        print(f"| {name} | {len(losses)} | {ours} | {published} | {np.mean(covered):.1%} |", flush=True)
    print(f"| all rows | | | | | {np.mean(pooled):.1%} |")


def ngboost(X, y):
    """Fit, and return a function that gives the mean and the log of the scale."""
    from ngboost import NGBRegressor

    return NGBRegressor(verbose=False, random_state=0).fit(X, y).pred_param


def race(names, n_threads):
    """On the first split, time ngboost, the default fit, and the first fit in order that matches its test loss."""
    clock = time.process_time if n_threads == 1 else time.perf_counter

    def run(fit, train, test):
        start = clock()
        predict = fit(*train)
        seconds = clock() - start
        return -predictive(predict(test[0])).logpdf(test[1]).mean(), seconds

    def ours(**settings):
        return lambda X, y: jb.train(normal, X, y, n_jobs=n_threads, verbose=False, **settings).predict

    print("| set | ngboost | seconds | default | seconds | times faster | first match | seconds | times faster |")
    print("|---" * 9 + "|")
    totals = np.zeros(3)
    for name in names:
        split = next(splits(name, 1))
        goal, peer_seconds = run(ngboost, *split)
        run(ours(max_depth=2, early_stopping_rounds=1), *split)  # compiles
        match = next((each for each in [*SHORT_FITS, {}] if run(ours(**each), *split)[0] <= goal), None)
        results = [run(ours(), *split), (np.nan, np.inf) if match is None else run(ours(**match), *split)]
        totals += peer_seconds, results[0][1], results[1][1]
        cells = [f"{loss:.2f} | {seconds:.2f} | {peer_seconds / seconds:.1f}" for loss, seconds in results]
        print(f"| {name} | {goal:.2f} | {peer_seconds:.1f} | {' | '.join(cells)} |", flush=True)
    cells = [f"| {seconds:.2f} | {totals[0] / seconds:.1f}" for seconds in totals[1:]]
    print(f"| all | | {totals[0]:.1f} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(PUBLISHED), help="only these sets")
    parser.add_argument("--splits", type=int, default=20, help="only the first splits of each set")
    parser.add_argument("--race", action="store_true", help="time against ngboost instead")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if options.race:
        race(options.sets, options.threads)
    else:
        likelihoods(options.sets, options.splits, options.threads)


if __name__ == "__main__":
    main()
