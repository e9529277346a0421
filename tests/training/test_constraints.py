"""Monotone and interaction constraints, settings for single outputs, and the choice of Hessian."""

import numpy as np
import pandas as pd
import pytest
from problems import NOISE, X_NEW, X, Y, gaussian, l1, squared

import jaxboost as jb

FRAME = pd.DataFrame(X, columns=list("abcd"))


def along(model, column):
    """(rows, grid, K): raw scores as one column sweeps its range."""
    rows = np.repeat(X_NEW[:40, None], 60, axis=1)
    rows[:, :, column] = np.linspace(-3, 3, 60)
    return model.predict(pd.DataFrame(rows.reshape(-1, 4), columns=FRAME.columns), raw=True).reshape(40, 60, -1)


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        (squared, {"step": "newton"}),
        (squared, {"step": "gradient", "max_leaves": 12}),
        (squared, {"n_estimators": None}),
        (l1, {}),
        (l1, {"subsample": 0.5, "learning_rate": 1.0, "reg_alpha": 1.0}),
        (gaussian, {"hessian": "diagonal"}),
        (gaussian, {"hessian": "full"}),
    ],
)
def test_monotone_with_any_step_and_vector_leaves(loss, settings):
    y = Y + X[:, 0] - X[:, 3]
    model = jb.train(loss, FRAME, y, monotone_constraints={"a": 1, 3: -1}, **{"n_estimators": 40} | settings)
    for column, sign in ((0, 1), (3, -1)):
        steps = sign * np.diff(along(model, column), axis=1)
        assert steps.min() >= -1e-12 and steps[..., 0].sum(1).mean() > 1.5


def paths(model):
    """The set of features above each leaf."""
    forest, found = model.forest, set()
    for root in forest.tree_offsets[:-1]:
        stack = [(root, frozenset())]
        while stack:
            node, above = stack.pop()
            found.add(above)
            if forest.left[node] >= 0:
                stack += [(root + side[node], above | {forest.feature[node]}) for side in (forest.left, forest.right)]
    return found


def test_interaction_constraints_leave_an_unlisted_column_on_its_own():
    found = paths(jb.train(squared, FRAME, Y, n_estimators=30, interaction_constraints=[["b", "c"], [2, 3]]))
    assert all(path <= {1, 2} or path <= {2, 3} or path == {0} for path in found)
    assert {1, 2} in found and {0} in found


def test_one_output_is_monotone_and_the_other_sees_one_feature():
    y = Y + NOISE * 3 * (X[:, 3] > 0)
    per_output = {"mean": {"monotone_constraints": {"a": 1}}, "log_scale": {"features": ["d"], "max_depth": 1}}
    model = jb.train(gaussian, FRAME, y, n_estimators=40, per_output=per_output)
    assert np.diff(along(model, 0)[..., 0], axis=1).min() >= 0
    assert [np.ptp(along(model, j)[..., 1], axis=1).max() > 0 for j in range(4)] == [False, False, False, True]
    assert model.forest.n_trees == 80


def test_outputs_with_equal_settings_share_trees():
    per_output = {"mean": {"features": ["a", "b"]}, 1: {"features": [1, 0]}}
    assert jb.train(gaussian, FRAME, Y, n_estimators=3, per_output=per_output).forest.n_trees == 3


def test_no_features_leave_a_learned_constant():
    model = jb.train(gaussian, X, Y, n_estimators=100, max_depth=1, per_output={"log_scale": {"features": []}})
    mean, log_scale = model.predict(X).T
    assert np.ptp(log_scale) == 0
    assert np.exp(log_scale[0]) == pytest.approx(np.std(Y - mean), rel=0.03)


def test_the_full_hessian_separates_a_confounded_slope_from_the_intercept():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    dose, slope = 3 + x[:, 0] + 0.5 * rng.normal(size=2000), 1.0 + (x[:, 1] > 0)
    data = jb.Dataset(x, 3 * np.tanh(x[:, 0]) + slope * dose + 0.3 * rng.normal(size=2000), extras={"dose": dose})
    loss = jb.objective(lambda p, y, dose: (p[0] + p[1] * dose - y) ** 2, n_outputs=2)
    error = {
        hessian: np.abs(jb.train(loss, data, n_estimators=60, max_depth=3, hessian=hessian).predict(x)[:, 1] - slope)
        for hessian in ("auto", "full", "diagonal")
    }
    assert error["auto"].mean() == error["full"].mean() < error["diagonal"].mean() / 2


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"monotone_constraints": {"z": 1}}, "no column 'z'"),
        ({"monotone_constraints": {"a": 2}}, "must be 1, -1 or 0"),
        ({"monotone_constraints": [1, 0]}, "each of the 5 columns"),
        ({"monotone_constraints": {"kind": 1}}, "categorical"),
        ({"interaction_constraints": ["a", "b"]}, "list of column names"),
        ({"interaction_constraints": 3}, "list of lists"),
        ({"per_output": {"scale": {}}}, r"outputs are \['mean', 'log_scale'\]"),
        ({"per_output": {"mean": {"learning_rate": 0.1}}}, "keys among"),
        ({"per_output": {"mean": {"max_depth": 0.5}}}, "max_depth must be"),
        ({"per_output": {"mean": {}, 0: {}}}, "twice"),
    ],
)
def test_bad_constraints(settings, match):
    with pytest.raises(ValueError, match=match):
        jb.train(gaussian, FRAME.assign(kind=np.where(Y > 0, "u", "v")), Y, n_estimators=1, **settings)
