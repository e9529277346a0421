"""Losses typed as plain functions, against the better of XGBoost's and LightGBM's built-ins; and the cost of safety.

python benchmarks/accuracy.py [builtins | step | hessian | sketch | seeds | exposure | categories ...]
"""

import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from jax.scipy.special import xlogy
from peers import fit_xgboost, jaxboost_model
from speed import timed
from tasks import DATA, divided, simulated

import jaxboost as jb

AMOUNTS = {
    "california_housing": ("median_house_value", []),
    "uci_concrete": ("target", []),
    "uci_protein": ("target", []),
    "bike_hour": ("cnt", ["casual", "registered", "instant", "dteday"]),
    "uci_power": ("target", []),
    "uci_kin8nm": ("target", []),
}
BINARY = {
    "adult": ("target", ["split"]),
    "bank_marketing": ("target", ["duration"]),
    "higgs_7k": ("target", ["split"]),
    "mammography": ("target", []),
    "covertype_binary": ("target", []),
}
CLASSES = {"letter": ("target", []), "covertype_50k": ("target", []), "uci_wine": ("target", [])}


def pinball(level, pred, y):
    return jnp.maximum(level * (y - pred), (level - 1) * (y - pred))


def quantile(level):
    xgb = {"objective": "reg:quantileerror", "quantile_alpha": level}
    return partial(pinball, level), xgb, {"objective": "quantile", "alpha": level}, AMOUNTS


def named(xgb, lgb):
    return {"objective": xgb}, {"objective": lgb}


def huber(pred, y):
    return jnp.where(abs(pred - y) < 0.9, (pred - y) ** 2 / 2, 0.9 * (abs(pred - y) - 0.45))


# Each loss is 0 for a perfect prediction, so that ratios mean something.
CASES = {
    "L1": (lambda p, y: jnp.abs(p - y), *named("reg:absoluteerror", "l1"), AMOUNTS),
    "quantile 0.1": quantile(0.1),
    "quantile 0.95": quantile(0.95),
    "Huber": (huber, *named("reg:pseudohubererror", "huber"), AMOUNTS),
    "Poisson": (lambda p, y: jnp.exp(p) - y * p - y + xlogy(y, y), *named("count:poisson", "poisson"), AMOUNTS),
    "gamma": (lambda p, y: y * jnp.exp(-p) + p - 1 - jnp.log(y), *named("reg:gamma", "gamma"), AMOUNTS),
    "Tweedie": (
        lambda p, y: (jnp.sqrt(y) - jnp.exp(p / 2)) ** 2 * jnp.exp(-p / 2),
        *named("reg:tweedie", "tweedie"),
        AMOUNTS,
    ),
    "logistic": (lambda p, y: jnp.logaddexp(0, p) - y * p, *named("binary:logistic", "binary"), BINARY),
    "softmax": (lambda p, y: jax.nn.logsumexp(p) - p[y], *named("multi:softprob", "multiclass"), CLASSES),
}
LIGHTGBM = {"learning_rate": 0.1, "max_depth": 6, "num_leaves": 64, "verbose": -1}


def mean_loss(loss, raw, y):
    with jax.enable_x64(True):
        return float(jax.vmap(loss)(np.asarray(raw, np.float64), y).mean())


def ratio(case, table, seed):
    loss, xgb, lgb, tables = CASES[case]
    target, dropped = tables[table]
    frame = pd.read_parquet(DATA / f"{table}.parquet").drop(columns=dropped).sample(frac=1, random_state=seed)[:15_000]
    frame = frame.apply(lambda column: column.cat.codes if column.dtype == "category" else column)
    y, X, n, k = frame.pop(target).to_numpy(float), frame.to_numpy(float), len(frame) * 7 // 10, None
    if case == "softmax":
        y = np.unique(y, return_inverse=True)[1]
        k = int(y.max()) + 1
    y = {"Huber": y / y.std(), "gamma": np.maximum(y, 0.01 * y.mean())}.get(case, y)
    classes = {"num_class": k} if k else {}
    first = xgboost.train(xgb | classes | {"eta": 0.1, "max_depth": 6}, xgboost.DMatrix(X[:n], y[:n]), 100)
    second = lightgbm.train(lgb | classes | LIGHTGBM, lightgbm.Dataset(X[:n], y[:n]), 100)
    peers = first.inplace_predict(X[n:], predict_type="margin"), second.predict(X[n:], raw_score=True)
    ours = jb.train(jb.objective(loss, n_outputs=k), X[:n], y[:n], n_estimators=100, verbose=False).predict(X[n:])
    return mean_loss(loss, ours, y[n:]) / np.nanmin([mean_loss(loss, raw, y[n:]) for raw in peers])


def mean_ratio(case, table):
    """The held-out loss of a small table is noisy, so it gets five splits."""
    seeds = range(2, 7) if table in ("uci_concrete", "uci_wine") else [2]
    return np.exp(np.mean([np.log(ratio(case, table, seed)) for seed in seeds]))


def builtins():
    """100 rounds at rate 0.1 and depth 6, on up to 15,000 rows, of which 30% are held out."""
    print("| loss | tables | geometric mean | worst |\n|---|---|---|---|")
    every = []
    for case, (*_, tables) in CASES.items():
        ratios = {table: mean_ratio(case, table) for table in tables}
        worst, mean = max(ratios, key=ratios.get), np.exp(np.log(list(ratios.values())).mean())
        print(f"| {case} | {len(ratios)} | {mean:.3f} | {ratios[worst]:.3f} (`{worst}`) |", flush=True)
        every += ratios.values()
    print(f"| all | {len(every)} | **{np.exp(np.log(every).mean()):.3f}** | {max(every):.3f} |")


def step():
    """The time of step="auto" over that of step="newton"."""
    for loss, n in [("squared", 10_000), ("logistic", 10_000), ("squared", 300_000), ("logistic", 300_000)]:
        task = simulated(n, 28, loss)
        fits = [partial(jaxboost_model, task, step=step) for step in ("auto", "newton")]
        auto, newton = (timed(fit, 6.0)[1] for fit in fits)
        print(f"{loss}, {n:,} rows: {auto / newton:.2f}")


def hessian():
    """A varying-coefficient model whose treatment is confounded: the error of the learned effect."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 5))
    dose, effect = 2 * X[:, 0] + 0.5 * rng.normal(size=len(X)), 1 + (X[:, 1] > 0)
    y = np.sin(X[:, 0]) + effect * dose + 0.5 * rng.normal(size=len(X))
    loss = jb.objective(lambda pred, y, dose: (y - pred[0] - pred[1] * dose) ** 2, n_outputs=2)
    data = jb.Dataset(X[:10_000], y[:10_000], extras={"dose": dose[:10_000]})
    for kind in ("diagonal", "full", "auto"):
        learned = jb.train(loss, data, n_estimators=100, max_depth=4, hessian=kind).predict(X[10_000:])[:, 1]
        print(f"{kind}: RMSE {np.sqrt(np.mean((learned - effect[10_000:]) ** 2)):.2f}")


def sketch():
    """Several targets: the held-out squared error with sketched splits over that with exact ones, on three splits."""
    tables = {"sarcos_4k": (7, []), "letter": (6, ["target"]), "higgs_7k": (7, ["target", "split"])}
    for name, (k, dropped) in tables.items():
        table, ratios = pd.read_parquet(DATA / f"{name}.parquet").drop(columns=dropped), []
        targets = [f"y{j}" for j in range(k)] if name == "sarcos_4k" else list(table.columns[-k:])
        for seed in range(3):
            rows = table.sample(frac=1, random_state=seed)
            X, y = rows.drop(columns=targets).to_numpy(float), rows[targets].to_numpy(float)
            task = replace(divided("squared", X, y, len(y) * 4 // 5), rounds=300)
            models = jaxboost_model(task), jaxboost_model(task, reg_alpha=1e-30)  # any reg_alpha makes them exact
            errors = [[task.score(m.predict(task.X_test, n_estimators=n)) for n in (30, 100, 300)] for m in models]
            ratios.append(np.divide(*errors))
        print(f"{name}, after 30, 100 and 300 rounds: {np.mean(ratios, axis=0).round(2)}")


def seeds():
    """On the small speed task, one table's loss depends on the luck of early splits: ours over XGBoost's, on twenty."""
    for step in ("auto", "newton"):
        tasks = (simulated(10_000, 20, seed=seed) for seed in range(20))
        pairs = ((t, (jaxboost_model(t, step=step).predict, fit_xgboost(t))) for t in tasks)
        ratios = [np.divide(*(task.score(predict(task.X_test)) for predict in both)) for task, both in pairs]
        print(f"{step}: mean {np.mean(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


def exposure():
    """Claim counts with exposure, on the numeric columns: our held-out deviance over LightGBM's."""
    frame = pd.read_parquet(DATA / "fremtpl2.parquet").sample(frac=1, random_state=0)
    y, years, n = frame.ClaimNb.to_numpy(float), frame.Exposure.to_numpy(), len(frame) * 4 // 5
    X = frame[["VehPower", "VehAge", "DrivAge", "BonusMalus", "Density"]].to_numpy(float)
    claims = jb.objective(lambda pred, y, exposure: exposure * jnp.exp(pred) - y * pred, link=jnp.exp)
    ours = jb.train(claims, jb.Dataset(X[:n], y[:n], extras={"exposure": years[:n]}), n_estimators=100, verbose=False)
    peer = lightgbm.train(
        LIGHTGBM | {"objective": "poisson"}, lightgbm.Dataset(X[:n], (y / years)[:n], weight=years[:n]), 100
    )
    deviances = [mean_loss(CASES["Poisson"][0], np.log(m.predict(X[n:]) * years[n:]), y[n:]) for m in (ours, peer)]
    print(f"fremtpl2 with exposure: {deviances[0] / deviances[1]:.4f}")


def categories():
    """Tables as read from their files, at equal settings: our held-out loss over LightGBM's with native categories."""
    leaks = ["IDpol", "ClaimAmount", "ClaimNbWithAmount"]
    for name, case, target, dropped in [
        ("adult", "logistic", "target", ["split"]),
        ("amazon_access", "logistic", "target", []),
        ("fremtpl2", "Poisson", "ClaimNb", leaks),
    ]:
        X = pd.read_parquet(DATA / f"{name}.parquet").drop(columns=dropped).sample(frac=1, random_state=7)
        y, n, (loss, _, settings, _) = X.pop(target).to_numpy(float), len(X) * 4 // 5, CASES[case]
        ours = jb.train(loss, X[:n], y[:n], n_estimators=100, verbose=False).predict(X[n:])
        peer = lightgbm.train(LIGHTGBM | settings, lightgbm.Dataset(X[:n], y[:n]), 100).predict(X[n:], raw_score=True)
        print(f"{name}: {mean_loss(loss, ours, y[n:]) / mean_loss(loss, peer, y[n:]):.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (builtins, step, hessian, sketch, seeds, exposure, categories)}
    for name in sys.argv[1:] or parts:
        parts[name]()
