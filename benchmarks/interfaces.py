"""Time each interface that users call, from NumPy, pandas and Polars, on a small and a large table.

python benchmarks/interfaces.py
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from peers import LOSSES
from speed import timed

import jaxboost as jb
from jaxboost.sklearn import JaxBoostClassifier


def milliseconds(X, y, path):
    loss, settings = LOSSES["logistic"], {"n_estimators": 50, "verbose": False}
    model, row = jb.train(loss, X, y, **settings), X[:1]
    calls = {
        "train": lambda: jb.train(loss, X, y, **settings),
        "cv, 3 folds": lambda: jb.cv(loss, X, y, folds=3, **settings),
        "classifier": lambda: JaxBoostClassifier(**settings).fit(X, y),
        "predict": lambda: model.predict(X),
        "one row": lambda: model.predict(row),
        "save": lambda: model.save(path),
        "load": lambda: jb.load(path),
    }
    for call in calls.values():  # compile
        call()
    return {name: 1e3 * timed(call, 1.0)[1] for name, call in calls.items()}


if __name__ == "__main__":
    rng, table = np.random.default_rng(3), {}
    with tempfile.TemporaryDirectory() as folder:
        for n, d in ((3_000, 12), (300_000, 37)):
            X = rng.gamma(2, size=(n, d))
            y, names = (X[:, 0] * X[:, 1] - X[:, 2] > 2 + rng.logistic(size=n)).astype(int), [f"c{j}" for j in range(d)]
            sources = {"NumPy": X, "pandas": pd.DataFrame(X, columns=names), "Polars": pl.DataFrame(X, names)}
            for source, features in sources.items():
                table[f"{n:,} x {d}, {source}"] = milliseconds(features, y, Path(folder) / "model")
    columns = list(next(iter(table.values())))
    print("| ms | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for label, row in table.items():
        print(f"| {label} | " + " | ".join(f"{float(f'{value:.3g}'):g}" for value in row.values()) + " |")
