"""Test likelihoods on the standard UCI splits: python benchmarks/likelihood.py [--splits N] [--race] [SET ...]

Every fit in the table is `jb.train(loss, X, y)` with no settings, and sees no test row. With --race it is timed
against the ngboost package, which has its own default settings too.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxboost as jb
from jaxboost.training.loop import Loop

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
    """On the first split, time ngboost, our fit with no settings, and that fit until it has ngboost's test loss."""

    def timed(fit, *arguments, **settings):
        start = time.perf_counter()
        return fit(*arguments, **settings), time.perf_counter() - start

    def test_loss(predict):
        return -predictive(predict(test[0])).logpdf(test[1]).mean()

    def until_it_matches(goal):
        """The clock includes the pilot. The models are looked at afterwards, and the test rows steer nothing."""
        seen, start = [], time.perf_counter()
        # A callback would make the fit go one round at a time.
        with mock.patch.object(Loop, "_call_back", lambda loop: seen.append((time.perf_counter(), loop, loop.done))):
            ours(*train)
        folds = next(loop for _, loop, _ in reversed(seen) if loop is not seen[-1][1])  # the refit comes last
        times = (t for t, loop, done in seen if loop is folds and test_loss(loop.model(None, done).predict) <= goal)
        return next(times, np.inf) - start

    ngboost(np.arange(50.0)[:, None] % 5, np.arange(50.0))  # its imports are not timed
    print("| set | ngboost | seconds | whole fit | seconds | times faster | seconds to match | times faster |")
    print("|---" * 8 + "|")
    ours, totals = partial(jb.train, normal, n_jobs=n_threads, verbose=False), np.zeros(3)
    for name in names:
        train, test = next(splits(name, 1))
        (peer, peer_seconds), _ = timed(ngboost, *train), ours(*train)  # that compiles
        (model, seconds), goal = timed(ours, *train), test_loss(peer)
        loss = test_loss(model.predict)
        matched = min(until_it_matches(goal), seconds if loss <= goal else np.inf)
        totals += peer_seconds, seconds, matched
        cells = [f"{each:.2f} | {peer_seconds / each:.1f}" for each in (seconds, matched)]
        print(f"| {name} | {goal:.2f} | {peer_seconds:.1f} | {loss:.2f} | {' | '.join(cells)} |", flush=True)
    cells = [f"{each:.2f} | {totals[0] / each:.1f}" for each in totals[1:]]
    print(f"| all | | {totals[0]:.1f} | | {' | '.join(cells)} |")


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
