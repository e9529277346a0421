"""Time SHAP values against XGBoost and LightGBM, each on its own model: python benchmarks/explain.py"""

from dataclasses import replace
from functools import partial

import xgboost
from peers import PEERS, jaxboost_model
from speed import timed
from tasks import TASKS, simulated

if __name__ == "__main__":
    print("| model | rows | ours, s | XGBoost / ours | LightGBM / ours |\n|---|---|---|---|---|")
    for label, task, n_rows in [
        ("depth 6, 28 features", simulated(50_000, 28, "squared"), 5000),
        ("255 leaves", simulated(50_000, 28, leaves=255), 1000),
        ("`covertype_50k`, 7 classes", replace(TASKS["covertype_50k"][0](), rounds=50), 2000),
    ]:
        X, (theirs, lightgbm) = (
            task.X_test[:n_rows],
            (PEERS[name](task).func.__self__ for name in ("XGBoost", "LightGBM")),
        )
        ours, *peers = (
            timed(call)[1]
            for call in (
                partial(jaxboost_model(task).shap_values, X),
                partial(theirs.predict, xgboost.DMatrix(X), pred_contribs=True),
                partial(lightgbm.predict, X, pred_contrib=True, num_threads=task.threads),
            )
        )
        print(f"| {label} | {n_rows:,} | {ours:.2f} | {peers[0] / ours:.1f} | {peers[1] / ours:.1f} |", flush=True)
