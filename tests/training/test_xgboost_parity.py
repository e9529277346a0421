"""`step="newton"` grows XGBoost's trees, on data whose binning is exact."""

import jax.numpy as jnp
import numpy as np
import pytest
from problems import N, squared

import jaxboost as jb

xgboost = pytest.importorskip("xgboost")


def logistic(pred, y):
    return jnp.logaddexp(0.0, pred) - y * pred


def quartic(pred, y):
    return (pred - y) ** 2 / 2 + (pred - y) ** 4 / 48


def quartic_by_hand(pred, data):
    residual, weight = pred - data.get_label(), data.get_weight()
    return weight * (residual + residual**3 / 12), weight * (1 + residual**2 / 4)


PEERS = {squared: ("reg:squarederror", 0.0, None), logistic: ("binary:logistic", 0.5, None)}
PEERS[quartic] = ("reg:squarederror", 0.0, quartic_by_hand)


def differences(loss, seed, penalties):
    """The absolute differences of raw scores on the training rows, and on new rows."""
    rng = np.random.default_rng(seed)
    x = rng.integers(12, size=(2 * N, 4)).astype(float)
    y = (np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 50 - 0.6 + 0.5 * rng.normal(size=2 * N))[:N].astype(np.float32)
    y = 1.0 * (y > 0) if loss is logistic else y
    x[:, :2][rng.random((2 * N, 2)) < 0.15] = np.nan
    weight = rng.uniform(0.5, 2, N).astype(np.float32)
    settings = {"learning_rate": 0.3, "max_depth": 4, **penalties}
    name, base, by_hand = PEERS[loss]
    options = settings | {"objective": name, "base_score": base, "tree_method": "hist", "nthread": 1}
    theirs = xgboost.train(options, xgboost.DMatrix(x[:N], y, weight=weight, nthread=1), 15, obj=by_hand)
    data = jb.Dataset(x[:N], y, weight=weight)
    ours = jb.train(loss, data, step="newton", n_estimators=15, base_score=0.0, **settings)
    return np.abs(ours.predict(x) - theirs.predict(xgboost.DMatrix(x, nthread=1), output_margin=True)).reshape(2, N)


@pytest.mark.parametrize("loss", PEERS)
@pytest.mark.parametrize(
    "penalties",
    [
        {},
        {"reg_lambda": 0.0},
        {"reg_lambda": 7.0},
        {"reg_alpha": 1.5},
        {"gamma": 0.8},
        {"min_child_weight": 12.0},
        {"reg_lambda": 3.0, "reg_alpha": 0.5, "gamma": 0.3, "min_child_weight": 4.0},
    ],
    ids="+".join,
)
def test_raw_scores_are_xgboosts(loss, penalties):
    for seed in range(3):
        on_training_rows, on_new_rows = differences(loss, seed, penalties)
        assert on_training_rows.max() < 1e-3
        # Two splits may part a node's rows alike, and a node that saw no missing value sends one to its heavier child.
        assert np.mean(on_new_rows < 1e-3) > 0.95


def test_newton_warns_where_it_cannot_learn():
    with pytest.warns(UserWarning, match='h is 0 on every row.*step="auto"'):
        jb.train(lambda pred, y: jnp.abs(y - pred), np.eye(5), np.arange(5.0), step="newton", n_estimators=1)
