"""Forecast the progression of diabetes when guessing too low is much worse than guessing too high.

The data are the 442 patients of Efron, Hastie, Johnstone and Tibshirani (2004), as shipped with scikit-learn.
"""

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold

import jaxboost as jb

SCALE = 50.0


def linex(pred, y):
    """The cost of one forecast: exponential in a shortfall, and linear in an excess."""
    shortfall = (y - pred) / SCALE
    return jnp.exp(shortfall) - shortfall - 1


def main(small=False):
    X, y = load_diabetes(return_X_y=True)
    settings = {"n_estimators": 20, "max_depth": 3} if small else {}
    ours, squared, constant = np.empty((3, len(y)))
    for train, test in KFold(2 if small else 5, shuffle=True, random_state=0).split(X):
        ours[test] = jb.train(linex, X[train], y[train], **settings).predict(X[test])
        usual = HistGradientBoostingRegressor(early_stopping=True, random_state=0)
        squared[test] = usual.fit(X[train], y[train]).predict(X[test])
        constant[test] = SCALE * logsumexp(y[train] / SCALE, b=1 / len(train))

    costs = [float(linex(pred, y).mean()) for pred in (ours, constant, squared)]
    print("Mean LinEx cost on held-out diabetes patients (lower is better)")
    print(f"  jaxboost, trained on that cost        {costs[0]:.3f}")
    print(f"  the best constant forecast            {costs[1]:.3f}")
    print(f"  scikit-learn's booster, squared error {costs[2]:.3f}")
    return costs[0], min(costs[1:])


if __name__ == "__main__":
    main()
