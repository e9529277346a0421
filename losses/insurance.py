"""Claim frequency when claims are not proportional to exposure.

Policies often end because of a claim, so short ones have more claims than their share. The usual Poisson model fixes
the exponent of exposure at 1; this one learns it along with the trees. The portfolio is simulated.
"""

import jax.numpy as jnp
import numpy as np
from sklearn.metrics import mean_poisson_deviance

import jaxboost as jb


def expected_claims(pred, exposure, params):
    return jnp.exp(pred) * exposure ** params["exponent"]


@jb.objective(link=expected_claims, params={"exponent": 1.0})
def claims(pred, y, exposure, params):
    mean = expected_claims(pred, exposure, params)
    return mean - y * jnp.log(mean)


def portfolio(n, rng):
    age, power, density = rng.uniform(18, 85, n), rng.integers(4, 13, n), rng.lognormal(6, 1.5, n)
    exposure = np.minimum(rng.exponential(0.7, n) + 0.01, 1)
    rate = 0.1 * (1 + 3 * np.exp((18 - age) / 6) * power / 8) * density**0.1
    return np.c_[age, power, density], rng.poisson(rate * exposure**0.5), exposure


def main(small=False):
    rng, n = np.random.default_rng(0), 10_000 if small else 100_000
    settings = {"n_estimators": 60, "max_depth": 3} if small else {}
    (X, y, exposure), (X_new, y_new, exposure_new) = portfolio(n, rng), portfolio(n, rng)

    model = jb.train(claims, jb.Dataset(X, y, extras={"exposure": exposure}), **settings)
    usual = jb.train(jb.losses.poisson, jb.Dataset(X, y, offset=np.log(exposure)), **settings)

    ours = mean_poisson_deviance(y_new, model.predict(X_new, extras={"exposure": exposure_new}))
    baseline = mean_poisson_deviance(y_new, usual.predict(X_new, offset=np.log(exposure_new)))
    print(f"Exponent of exposure: {model.loss_params['exponent']:.2f} learned, 0.50 true")
    print(f"Held-out deviance: {ours:.4f}, against {baseline:.4f} with claims proportional to exposure")
    return ours, baseline


if __name__ == "__main__":
    main()
