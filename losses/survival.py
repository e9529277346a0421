"""A cure model: some patients never relapse, and the others do so after a Weibull time.

One output is the chance of cure and one is the time scale; the Weibull shape is a learned parameter. The baseline
is a Weibull model in which everyone relapses in the end. The cohort is simulated.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxboost as jb


@jb.objective(outputs=("cure", "time"), link=lambda raw: jax.nn.sigmoid(raw[0]), params={"log_shape": 0.0})
def cure(pred, y, relapsed, params):
    cured, not_cured = jax.nn.log_sigmoid(pred[0]), jax.nn.log_sigmoid(-pred[0])
    z = jnp.exp(params["log_shape"]) * (jnp.log(y) - pred[1])
    log_density = not_cured + params["log_shape"] - jnp.log(y) + z - jnp.exp(z)
    log_survival = jnp.logaddexp(cured, not_cured - jnp.exp(z))
    return -jnp.where(relapsed, log_density, log_survival)


def cohort(n, rng):
    """The same patients twice: as times with events, and as the bounds that `aft` takes."""
    X = rng.normal(size=(n, 5))
    is_cured = rng.random(n) < expit(1.5 * X[:, 0] - (X[:, 1] > 0))
    relapse = np.where(is_cured, np.inf, rng.weibull(2, n) * np.exp(0.5 * np.tanh(X[:, 2] * X[:, 1])))
    time = np.minimum(relapse, rng.uniform(0.5, 8, n))
    relapsed = relapse == time
    return jb.Dataset(X, time, extras={"relapsed": relapsed}), jb.Dataset(
        X, np.c_[time, np.where(relapsed, time, np.inf)]
    )


def main(small=False):
    rng, n = np.random.default_rng(0), 2_000 if small else 20_000
    settings = {"n_estimators": 60, "max_depth": 3} if small else {}
    (train, train_bounds), (test, test_bounds) = cohort(n, rng), cohort(n, rng)

    model = jb.train(cure, train, **settings)
    weibull = jb.train(jb.losses.aft, train_bounds, loss_kwargs={"noise": "extreme"}, **settings)

    ours, baseline = model.evaluate(test)["loss"], weibull.evaluate(test_bounds)["loss"]
    print(f"Share cured: {model.predict(test).mean():.0%}; Weibull shape: {np.exp(model.loss_params['log_shape']):.2f}")
    print(f"Held-out negative log-likelihood: {ours:.3f}, against {baseline:.3f} without a cure")
    return ours, baseline


if __name__ == "__main__":
    main()
