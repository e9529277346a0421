"""Every booster behind one call, at equal settings: ``fit(task)`` returns a function from rows to raw scores.

The peers use their built-in loss. jaxboost gets the loss as a user would type it, and its default step.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

import jaxboost as jb

RATE, BINS = 0.1, 255
LOSSES = {
    "logistic": lambda pred, y: jnp.logaddexp(0.0, pred) - y * pred,
    "squared": lambda pred, y: jnp.sum((pred - y) ** 2),
    "poisson": lambda pred, y: jnp.exp(pred) - y * pred,
    "softmax": lambda pred, y: jax.nn.logsumexp(pred) - pred[y],
    "l1": lambda pred, y: jnp.abs(pred - y),
    "quantile": lambda pred, y: jnp.maximum(0.9 * (y - pred), -0.1 * (y - pred)),
}


class Unsupported(Exception):
    """The booster lacks what the task needs."""


@dataclass
class Task:
    loss: str
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    leaves: int | None = None  # best-first growth; otherwise depth 6
    rounds: int = 100
    threads: int = 2

    @property
    def outputs(self):
        return int(self.y.max()) + 1 if self.loss == "softmax" else self.y.shape[1] if self.y.ndim == 2 else None

    @property
    def categories(self):
        return list(self.X.select_dtypes("category")) if isinstance(self.X, pd.DataFrame) else []

    def score(self, raw):
        with jax.enable_x64(True):
            return float(jax.vmap(LOSSES[self.loss])(np.asarray(raw, np.float64), self.y_test).mean())


def builtin(task, **names):
    if task.loss not in names:
        raise Unsupported
    return names[task.loss]


def jaxboost_model(task, **more):
    shape = {"max_leaves": task.leaves} if task.leaves else {"max_depth": 6}
    loss = jb.objective(LOSSES[task.loss], n_outputs=task.outputs)
    return jb.train(
        loss,
        task.X,
        task.y,
        n_estimators=task.rounds,
        learning_rate=RATE,
        max_bin=BINS,
        n_jobs=task.threads,
        verbose=False,
        **shape,
        **more,
    )


def xgboost_settings(task, vector):
    if vector and not task.outputs:
        raise Unsupported
    objective = builtin(
        task,
        logistic="binary:logistic",
        squared="reg:squarederror",
        poisson="count:poisson",
        softmax="multi:softprob",
        l1="reg:absoluteerror",
        quantile="reg:quantileerror",
    )
    settings = {"objective": objective, "eta": RATE, "max_bin": BINS + 1, "nthread": task.threads, "max_depth": 6}
    settings |= {"max_depth": 0, "max_leaves": task.leaves, "grow_policy": "lossguide"} if task.leaves else {}
    settings |= {"softmax": {"num_class": task.outputs}, "quantile": {"quantile_alpha": 0.9}}.get(task.loss, {})
    return settings | ({"multi_strategy": "multi_output_tree"} if vector else {})


def fit_xgboost(task, vector=False):
    import xgboost

    settings = xgboost_settings(task, vector)
    data = xgboost.QuantileDMatrix(task.X, task.y, max_bin=BINS + 1, enable_categorical=True, nthread=task.threads)
    return partial(xgboost.train(settings, data, task.rounds).inplace_predict, predict_type="margin")


def fit_hessboost(task, vector=False):
    import hessboost

    settings = xgboost_settings(task, vector)
    model = hessboost.train(settings, hessboost.DMatrix(task.X, task.y), task.rounds, verbose_eval=False)
    return partial(model.predict, output_margin=True)


def column_by_column(fit, task):
    """One model per target, for the boosters that have no other way."""
    models = [fit(Task(**vars(task) | {"y": column})) for column in task.y.T.copy()]
    return lambda X: np.column_stack([predict(X) for predict in models])


def fit_lightgbm(task, quantized=False):
    import lightgbm

    if task.y.ndim == 2:
        return column_by_column(partial(fit_lightgbm, quantized=quantized), task)
    objective = builtin(
        task, logistic="binary", squared="l2", poisson="poisson", softmax="multiclass", l1="l1", quantile="quantile"
    )
    settings = {"objective": objective, "learning_rate": RATE, "max_bin": BINS, "num_threads": task.threads}
    settings |= {"num_leaves": task.leaves or 64, "max_depth": -1 if task.leaves else 6, "num_class": task.outputs or 1}
    settings |= {"use_quantized_grad": quantized, "alpha": 0.9, "verbose": -1}
    model = lightgbm.train(settings, lightgbm.Dataset(task.X, task.y), task.rounds)
    return partial(model.predict, raw_score=True, num_threads=task.threads)


def fit_catboost(task):
    import catboost

    squared = "MultiRMSE" if task.outputs else "RMSE"
    loss = builtin(
        task,
        logistic="Logloss",
        squared=squared,
        poisson="Poisson",
        softmax="MultiClass",
        l1="MAE",
        quantile="Quantile:alpha=0.9",
    )
    settings = {"loss_function": loss, "iterations": task.rounds, "learning_rate": RATE, "border_count": BINS - 1}
    settings |= {"grow_policy": "Lossguide", "max_leaves": task.leaves, "depth": 16} if task.leaves else {"depth": 6}
    settings |= {"bootstrap_type": "No", "thread_count": task.threads, "verbose": False, "allow_writing_files": False}
    model = catboost.CatBoost(settings).fit(task.X, task.y, cat_features=task.categories)
    return partial(model.predict, prediction_type="RawFormulaVal", thread_count=task.threads)


def fit_sklearn(task):
    from sklearn import ensemble
    from threadpoolctl import threadpool_limits

    if sparse.issparse(task.X):
        raise Unsupported
    if task.y.ndim == 2:
        return column_by_column(fit_sklearn, task)
    settings = {"max_iter": task.rounds, "learning_rate": RATE, "max_bins": BINS, "early_stopping": False}
    settings |= {"max_leaf_nodes": task.leaves, "max_depth": None if task.leaves else 6}
    with threadpool_limits(task.threads, "openmp"):
        if task.loss in ("logistic", "softmax"):
            return ensemble.HistGradientBoostingClassifier(**settings).fit(task.X, task.y).decision_function
        loss = builtin(task, squared="squared_error", poisson="poisson", l1="absolute_error", quantile="quantile")
        model = ensemble.HistGradientBoostingRegressor(loss, quantile=0.9, **settings).fit(task.X, task.y)
    return (lambda X: np.log(model.predict(X))) if task.loss == "poisson" else model.predict


def fit_bonsai(task):
    import bonsai

    if sparse.issparse(task.X) or task.categories:
        raise Unsupported
    if task.y.ndim == 2:
        return column_by_column(fit_bonsai, task)
    settings = {"n_iters": task.rounds, "learning_rate": RATE, "max_bin": BINS, "n_threads": task.threads}
    settings |= (
        {"grower": "leafwise", "max_leaves": task.leaves, "max_depth": 64}
        if task.leaves
        else {"grower": "depthwise", "max_leaves": 64}
    )
    if task.loss in ("logistic", "softmax"):
        probabilities = bonsai.BonsaiClassifier(**settings).fit(task.X, task.y).predict_proba
        weights = np.eye(task.outputs) if task.outputs else [-1, 1]
        return lambda X: np.log(probabilities(X).clip(1e-30)) @ weights
    objective = builtin(task, squared="mse", poisson="poisson", l1="mae", quantile="quantile")
    level = 0.9 if task.loss == "quantile" else None
    predict = bonsai.BonsaiRegressor(objective=objective, quantile_alpha=level, **settings).fit(task.X, task.y).predict
    return (lambda X: np.log(predict(X))) if task.loss == "poisson" else predict


PEERS = {
    "XGBoost": fit_xgboost,
    "XGBoost vector": partial(fit_xgboost, vector=True),
    "LightGBM": fit_lightgbm,
    "LightGBM quantized": partial(fit_lightgbm, quantized=True),
    "CatBoost": fit_catboost,
    "scikit-learn": fit_sklearn,
    "hessboost": fit_hessboost,
    "hessboost vector": partial(fit_hessboost, vector=True),
    "bonsai": fit_bonsai,
}
