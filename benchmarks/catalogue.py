"""Time a round of every catalogue loss: python benchmarks/catalogue.py [--rows N] [NAME ...]"""

import argparse
import time

import numpy as np
from scipy.special import expit

import jaxboost as jb
from jaxboost import losses

ROUNDS, FEATURES, QUERY = 30, 20, 20


def cases(X):
    """Yield each loss with a target and the other columns that suit it."""
    rng, n = np.random.default_rng(1), len(X)
    real = (X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + rng.normal(size=n)) / 2
    positive, grade = np.exp(real), np.digitize(real, [-1, -0.3, 0.3, 1])
    count, event, several = rng.poisson(positive), rng.random(n) < 0.7, real[:, None] + rng.normal(size=(n, 5))
    for names, y, columns in [
        ("squared l1 huber log_cosh cauchy expectile quantile normal normal_crps student_t", real, {}),
        ("poisson negative_binomial zero_inflated_poisson", count, {}),
        ("tweedie tweedie_likelihood", rng.gamma(2 * count), {}),
        ("gamma log_normal", positive, {}),
        ("logistic focal", real > 0, {}),
        ("beta", expit(real), {}),
        ("cox", positive.round(2), {"extras": {"event": event}}),
        ("aft", np.c_[positive, np.where(event, positive, np.inf)], {}),
        ("pairwise listwise ndcg_weighted", grade, {"group": np.arange(n) // QUERY}),
    ]:
        yield from ((getattr(losses, name), y, columns) for name in names.split())
    yield losses.quantiles(np.arange(1, 20) / 20), real, {}
    yield losses.softmax(5), grade, {}
    yield losses.ordinal(5), grade, {}
    yield losses.multilabel(5), several > 0, {}
    yield losses.multivariate_normal(3), several[:, :3], {}
    yield losses.normal_mixture(3), real, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="time only these losses")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    X = np.random.default_rng(0).normal(size=(options.rows, FEATURES))

    print(f"{options.rows:,} rows, {FEATURES} features, depth 6; the first fit compiles, and the second is timed.\n")
    print("| loss | outputs | first fit, s | second fit, s | ms per round |\n|---|---|---|---|---|")
    for loss, y, columns in cases(X):
        if options.names and loss.name not in options.names:
            continue
        data, seconds = jb.Dataset(X, y, **columns), []
        for _ in range(2):
            start = time.perf_counter()
            jb.train(loss, data, n_estimators=ROUNDS, learning_rate=0.1, max_depth=6, verbose=False)
            seconds.append(time.perf_counter() - start)
        cells = f"{seconds[0]:.1f} | {seconds[1]:.2f} | {1000 * seconds[1] / ROUNDS:.1f}"
        print(f"| {loss.name} | {loss.n_outputs or 1} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
