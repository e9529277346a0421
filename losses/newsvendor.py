"""How many loaves to bake: learn the order itself, from the cost of waste and of lost sales.

Each product has its own margin, so each row wants another quantile of demand. The baseline is the textbook rule:
forecast the mean, then add a safety stock for normal errors. The bakery is simulated.
"""

import jax.numpy as jnp
import numpy as np
from scipy.stats import norm

import jaxboost as jb


def regret(order, demand, cost, margin):
    return cost * jnp.maximum(order - demand, 0) + margin * jnp.maximum(demand - order, 0)


def bakery(n, rng):
    weekday, heat, promoted = rng.integers(7, size=n), rng.normal(15, 8, n), rng.random(n) < 0.2
    cost, margin = rng.uniform(0.5, 2, n), rng.choice([0.2, 1, 4], n)
    mean = 30 * (1 + (weekday >= 5)) * (1 + promoted) * np.exp(-(((heat - 12) / 25) ** 2))
    demand = rng.poisson(mean * rng.lognormal(0, 0.1 + 0.5 * promoted))
    return np.c_[weekday, heat, promoted, margin / (cost + margin)], demand, {"cost": cost, "margin": margin}


def main(small=False):
    rng, n = np.random.default_rng(0), 3_000 if small else 30_000
    settings = {"n_estimators": 60, "max_depth": 3} if small else {}
    (X, demand, prices), (X_new, demand_new, prices_new) = bakery(n, rng), bakery(n, rng)

    learned = jb.train(regret, jb.Dataset(X, demand, extras=prices), **settings).predict(X_new)

    forecast = jb.train(jb.losses.squared, X, demand, **settings)
    textbook = forecast.predict(X_new) + np.std(demand - forecast.predict(X)) * norm.ppf(X_new[:, -1])

    ours, baseline = (float(regret(np.maximum(q, 0), demand_new, **prices_new).mean()) for q in (learned, textbook))
    print(f"Held-out cost per day: {ours:.2f}, against {baseline:.2f} for a forecast plus safety stock")
    return ours, baseline


if __name__ == "__main__":
    main()
