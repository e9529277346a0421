"""Splits for many targets of a quadratic loss are chosen on a few random mixtures of them."""

import numpy as np
import pytest

import jaxboost as jb
from jaxboost.data.targets import Targets
from jaxboost.objectives import programs
from jaxboost.objectives.host_scores import HostScores
from jaxboost.objectives.loss import Loss
from jaxboost.objectives.safe_step import SafeStep
from jaxboost.objectives.start import Start
from jaxboost.objectives.tuning import Penalties

PRICES = np.array([1, 100, 1, 0.01, 4.0])
SQUARED = jb.objective(lambda pred, y: (PRICES * (pred - y) ** 2).sum(), n_outputs=5)


@pytest.mark.parametrize("outputs", [[0, 1, 2, 3, 4], [0, 1, 3, 4]])
def test_a_sketch_keeps_the_gain_on_average(outputs):
    rng, outputs = np.random.default_rng(0), np.array(outputs)
    is_left = np.arange(200) < 60
    y = (rng.normal(size=(200, 5)) + np.outer(is_left, [1, -1, 0, 2, 1])) / PRICES**0.5
    with programs.precise(), np.errstate(all="ignore"):
        scores = HostScores(Loss(SQUARED, Targets(y), {}), 1)
        start = Start(scores, np.zeros((1, 5)), "diagonal", exact=False)
        state = {"terrain": start.best().as_dict}
        step = SafeStep(scores, start.kind, Penalties(3.0, min_child_weight=7.0), start.sample, state, False)
        step.refresh()
        exact, *sketches = (step.derivatives(outputs, 3 * bool(seed), 15 * seed, None) for seed in range(1000))

    def score(d):
        return sum(
            (d.grad[rows].sum(0) ** 2 / (d.hess[rows].sum(0) + d.reg_lambda)).sum() for rows in (is_left, ~is_left)
        )

    assert np.mean([score(d) for d in sketches]) == pytest.approx(score(exact), rel=0.08)
    for d in sketches[:20]:
        assert d.grad.shape == d.hess.shape == (200, 3)
        assert (np.abs(d.grad).sum(0) <= d.grad_size).all()
        np.testing.assert_allclose([d.row_hess, d.min_child_weight / 7], d.hess.sum() / 200, rtol=1e-5)


def test_few_trees_at_a_high_rate_are_not_sketched():
    X = np.random.default_rng(0).integers(0, 2, (300, 5))
    model = jb.train(SQUARED, X, X, n_estimators=1, learning_rate=1.0, reg_lambda=0.0)
    np.testing.assert_allclose(model.predict(X), X, atol=1e-4)


def test_every_target_is_learned_beside_a_few_outliers():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 2, (600, 5)), np.arange(600) < 3])
    truth = X[:, :5] / PRICES**0.5 + 1e4 * X[:, 5:]
    model = jb.train(SQUARED, X, truth, n_estimators=200, learning_rate=0.3)
    np.testing.assert_allclose(model.predict(X)[3:] * PRICES**0.5, truth[3:] * PRICES**0.5, atol=0.01)
    np.testing.assert_allclose(model.predict(X)[:3], truth[:3], rtol=0.05)
