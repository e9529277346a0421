"""Trade a little log-loss for equal mean scores in two groups (demographic parity).

The penalty compares means over all rows, so it is no sum of row losses. The group is not a feature: it is needed in
training alone. The sweep over its strength compiles once. The loan applicants are simulated.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit
from sklearn.metrics import log_loss

import jaxboost as jb


def gap(probability, minority):
    return jnp.mean(probability, where=~minority) - jnp.mean(probability, where=minority)


@jb.objective(scope="all", link=jax.nn.sigmoid)
def fair_log_loss(pred, y, minority, strength):
    return optax.sigmoid_binary_cross_entropy(pred, y).mean() + strength * gap(jax.nn.sigmoid(pred), minority) ** 2


def applicants(n, rng):
    minority, X = rng.random(n) < 0.35, rng.normal(size=(n, 5))
    X[:, 0] -= 0.5 * minority  # income
    X[:, 1] += 2 * minority  # district: it gives the group away
    return X, rng.random(n) < expit(1.5 * X[:, 0] - 0.3 * X[:, 1] + X[:, 2] * (X[:, 3] > 0)), minority


def main(small=False):
    rng, n = np.random.default_rng(0), 3_000 if small else 30_000
    (X, y, minority), (X_new, y_new, minority_new) = applicants(n, rng), applicants(n, rng)
    train, gaps = jb.Dataset(X, y, extras={"minority": minority}), []

    print("strength  held-out log-loss  gap in mean score")
    for strength in (0.0, 1.0, 10.0):
        model = jb.train(fair_log_loss, train, loss_kwargs={"strength": strength}, n_estimators=100, max_depth=3)
        probability = model.predict(X_new)
        gaps.append(abs(float(gap(probability, minority_new))))
        print(f"{strength:8}  {log_loss(y_new, probability):17.3f}  {gaps[-1]:17.3f}")
    return gaps[-1], gaps[0]


if __name__ == "__main__":
    main()
