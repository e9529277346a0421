"""Race the vectorised learner against XGBoost on one GPU: python benchmarks/gpu.py [tall | wide | outputs ...]

It needs the CUDA builds of both: pip install "jax[cuda13]" xgboost (not xgboost-cpu). The goal is twice XGBoost's speed
at a held-out loss within 1%. Both start from a NumPy table in host memory, so binning and copying are timed.
`--dry-run` checks the script on a CPU with tiny tables; its times mean nothing.
"""

import argparse
import os
import time
from functools import partial

import jax
import numpy as np
import optax
import xgboost

import jaxboost as jb

CASES = {"tall": (10_000_000, 28, 1), "wide": (1_000_000, 500, 1), "outputs": (1_000_000, 50, 10)}
SETTINGS = {"max_depth": 6, "learning_rate": 0.1, "max_bin": 255, "subsample": 1.0, "colsample_bytree": 1.0}


def make_rows(n, d, k, seed):
    """Classes whose logits are a fixed random network of the first 20 features."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    X = rng.standard_normal((n, d), np.float32)
    first = fixed.normal(size=(20, 16)) * (fixed.random((20, 16)) < 0.2)
    logits = np.tanh(X[:, :20] @ first.astype(np.float32)) @ fixed.normal(size=(16, max(k, 2))) / 2
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def loss_for(k):
    if k == 1:
        return optax.sigmoid_binary_cross_entropy
    return jb.objective(optax.softmax_cross_entropy_with_integer_labels, n_outputs=k)


def fit_ours(X, y, k, rounds, device):
    model = jb.train(loss_for(k), X, y, n_estimators=rounds, device=device, verbose=False, **SETTINGS)
    return partial(model.predict, raw=True)


def fit_xgboost(X, y, k, rounds, device, strategy):
    goal = {"objective": "binary:logistic"} if k == 1 else {"objective": "multi:softprob", "num_class": k}
    settings = SETTINGS | goal | {"tree_method": "hist", "device": device, "multi_strategy": strategy}
    model = xgboost.train(settings, xgboost.QuantileDMatrix(X, y, max_bin=SETTINGS["max_bin"]), rounds)
    return lambda X: model.predict(xgboost.DMatrix(X), output_margin=True)


def measure(fit, k, train, held_out, rounds, repeats):
    """The seconds of the first fit, the median of the later ones, and the held-out loss."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        predict = fit(*train, k, rounds)
        seconds.append(time.perf_counter() - start)
    X, y = held_out
    loss = optax.sigmoid_binary_cross_entropy if k == 1 else optax.softmax_cross_entropy_with_integer_labels
    return seconds[0], np.median(seconds[1:]), float(loss(np.asarray(predict(X), np.float32), y).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    if not set(options.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX starts lazily; leave XGBoost some memory
    device, theirs = (jax.devices("cpu")[0], "cpu") if options.dry_run else (jax.devices()[0], "cuda")
    if not options.dry_run and not (device.platform == "gpu" and xgboost.build_info()["USE_CUDA"]):
        parser.error("JAX and XGBoost must both be CUDA builds, and see a GPU")
    rounds, repeats, shrink = (2, 1, 2000) if options.dry_run else (options.rounds, options.repeats, 1)

    print(f"{device.device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}, XGBoost {xgboost.__version__}")
    print(f"{rounds} rounds, {SETTINGS}\n")
    print("| rows x features x outputs | booster | first fit, s | later fits, s | held-out loss ", end="")
    print("| its time / ours | our loss / its |\n|---|---|---|---|---|---|---|")
    for name in options.cases or CASES:
        n, d, k = CASES[name]
        train, held_out = make_rows(n // shrink, d, k, seed=1), make_rows(200_000 // shrink, d, k, seed=2)
        fits = {"jaxboost": partial(fit_ours, device=device)}
        for strategy in ["one_output_per_tree", "multi_output_tree"][: min(k, 2)]:
            fits[f"XGBoost, {strategy}"] = partial(fit_xgboost, device=theirs, strategy=strategy)
        ours = None
        for booster, fit in fits.items():
            first, later, loss = result = measure(fit, k, train, held_out, rounds, repeats)
            ours = ours or result
            cells = f"{first:.2f} | {later:.2f} | {loss:.4f} | {later / ours[1]:.2f} | {ours[2] / loss:.3f}"
            print(f"| {n // shrink:,} x {d} x {k} | {booster} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
