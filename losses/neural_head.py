"""Smooth dose-response curves: trees describe the patient with two numbers, and a small network adds the dose.

The network's weights are `params`, learned between trees. The baseline gives the dose to the trees as one more
feature, so its curves are staircases. The patients are simulated.
"""

import jax.numpy as jnp
import numpy as np

import jaxboost as jb

WIDTH = 16


def head(pred, dose, params):
    hidden = jnp.tanh(pred @ params["from_trees"] + dose * params["from_dose"] + params["bias"])
    return hidden @ params["out"] + pred[0]


def squared_error(pred, y, dose, params):
    return (y - head(pred, dose, params)) ** 2


def patients(n, rng):
    """The features, the log dose and the mean response."""
    X, dose = rng.normal(size=(n, 6)), rng.uniform(-3, 3, n)
    level, tolerance = np.sin(X[:, 0]) + (X[:, 1] > 0), X[:, 2] + np.abs(X[:, 3]) - 1
    return X, dose, level + 3 * np.tanh(dose - tolerance)


def main(small=False):
    rng, n = np.random.default_rng(0), 2_000 if small else 10_000
    settings = {"n_estimators": 150, "max_depth": 3} if small else {}
    (X, dose, mean), (X_new, dose_new, mean_new) = patients(n, rng), patients(n, rng)
    y = mean + 0.5 * rng.normal(size=n)

    shapes = {"from_trees": (2, WIDTH), "from_dose": WIDTH, "bias": WIDTH, "out": WIDTH}
    params = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    loss = jb.objective(squared_error, n_outputs=2, link=head, params=params)
    model = jb.train(loss, jb.Dataset(X, y, extras={"dose": dose}), **settings)
    trees = jb.train(jb.losses.squared, np.c_[X, dose], y, **settings)

    predictions = model.predict(X_new, extras={"dose": dose_new}), trees.predict(np.c_[X_new, dose_new])
    ours, baseline = (np.sqrt(np.mean((pred - mean_new) ** 2)) for pred in predictions)
    print(f"Held-out RMSE from the true response: {ours:.3f}, against {baseline:.3f} for trees alone")
    return ours, baseline


if __name__ == "__main__":
    main()
