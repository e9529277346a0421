"""Whom does a treatment help? The varying-coefficient model y = level(x) + effect(x) * treated.

Sicker patients are treated more often, so the level and the effect are tied together: the full Hessian moves them
jointly. The baseline subtracts one model per arm. The patients are simulated, so the true effect is known.
"""

import numpy as np
from scipy.special import expit

import jaxboost as jb


@jb.objective(outputs=("level", "effect"))
def varying_coefficient(pred, y, treated):
    return (y - pred[0] - pred[1] * treated) ** 2


def patients(n, rng):
    X = rng.normal(size=(n, 6))
    severity, effect = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] / 2, 1 + np.tanh(2 * X[:, 4])
    treated = rng.random(n) < expit(severity)
    return X, -2 * severity + effect * treated + rng.normal(size=n), treated, effect


def main(small=False):
    rng, n = np.random.default_rng(0), 2_000 if small else 20_000
    settings = {"n_estimators": 60, "max_depth": 3} if small else {}
    (X, y, treated, _), (X_new, _, _, effect) = patients(n, rng), patients(n, rng)

    model = jb.train(varying_coefficient, jb.Dataset(X, y, extras={"treated": treated}), hessian="full", **settings)
    with_it, without = (
        jb.train(jb.losses.squared, X[arm], y[arm], **settings).predict(X_new) for arm in (treated, ~treated)
    )

    ours, baseline = (np.sqrt(np.mean((e - effect) ** 2)) for e in (model.predict(X_new)[:, 1], with_it - without))
    print(f"Held-out RMSE of the effect: {ours:.3f}, against {baseline:.3f} with one model for each arm")
    return ours, baseline


if __name__ == "__main__":
    main()
