"""90% intervals for delivery times, trained on the interval score itself.

The score is the width, plus a penalty for the distance by which the truth falls outside. The baseline adds the same
held-out residual quantiles to every point forecast (split conformal prediction). The deliveries are simulated.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

MISS_RATE = 0.1


@jb.objective(outputs=("lower", "upper"), link=jnp.sort)
def interval_score(pred, y):
    lower, upper = pred
    return upper - lower + 2 / MISS_RATE * (jnp.maximum(lower - y, 0) + jnp.maximum(y - upper, 0))


def deliveries(n, rng):
    distance, hour, rain = rng.uniform(1, 20, n), rng.uniform(6, 22, n), rng.random(n) < 0.2
    rush = np.exp(-((hour - 8) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3)
    delay = rng.gamma(2, 0.5 + distance * (0.05 + 0.5 * rush) * (1 + rain))
    return np.c_[distance, hour, rain], 5 + 1.5 * distance + delay


def main(small=False):
    rng, n = np.random.default_rng(0), 2_000 if small else 20_000
    settings = {"n_estimators": 60, "max_depth": 3} if small else {}
    (X, y), (X_new, y_new) = deliveries(n, rng), deliveries(n, rng)

    learned = jb.train(interval_score, X, y, **settings).predict(X_new)

    cut = n * 4 // 5
    point = jb.train(jb.losses.squared, X[:cut], y[:cut], **settings)
    margins = np.quantile(y[cut:] - point.predict(X[cut:]), [MISS_RATE / 2, 1 - MISS_RATE / 2])
    conformal = point.predict(X_new)[:, None] + margins

    scores = []
    for name, bounds in (("interval score", learned), ("split conformal", conformal)):
        scores.append(float(jax.vmap(interval_score)(bounds, y_new).mean()))
        covered = np.mean((bounds[:, 0] <= y_new) & (y_new <= bounds[:, 1]))
        print(f"{name:16} held-out score {scores[-1]:.2f}, width {np.diff(bounds).mean():.1f}, coverage {covered:.1%}")
    return scores


if __name__ == "__main__":
    main()
