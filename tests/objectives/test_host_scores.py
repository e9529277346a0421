"""A pass gives the same sums as a row program, with or without care, as it does on XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.data.targets import Targets
from jaxboost.objectives import passes, programs
from jaxboost.objectives.host_scores import HostScores
from jaxboost.objectives.loss import Loss
from jaxboost.objectives.row_programs import RowPrograms
from jaxboost.objectives.sample import Sample
from jaxboost.objectives.scores import Move
from jaxboost.objectives.terrain import Terrain, survey

CASES = {
    "softmax": (lambda p, y: jax.nn.logsumexp(p) - p[y], 5, "probe", "smooth"),
    "unused NaN": (lambda p, y: jnp.where(y > 0, y * jnp.log(y / jnp.exp(p[0])), 0), 1, "diagonal", "two-sided"),
    "infinite bound": (lambda p, y: jnp.where(jnp.isfinite(1 / y), p - y, p).sum() ** 2, 2, "diagonal", "exact"),
    "full": (lambda p, y: p.sum() ** 2 + jnp.where(y > 0, (p[0] - jnp.log(y)) ** 2, 0), 2, "full", "smooth"),
    "overflow": (lambda p, y: jnp.exp(40 * p[0]) - y * p[0], 1, "diagonal", "smooth"),
    "kinked": (lambda p, y: jnp.sqrt((p - y) ** 2).sum(), 2, "diagonal", "rough"),
}


@pytest.fixture(autouse=True)
def precise():
    with programs.precise(), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_row_programs_agree_with_xla(name, monkeypatch):
    (fn, k, kind, treatment), rng, n = CASES[name], np.random.default_rng(0), 45_001
    loss = Loss(jb.objective(fn, n_outputs=k), Targets(rng.integers(0, 3, n), rng.uniform(1, 2, n)), {})
    raw, move = (
        rng.normal(size=(n, k)).round(),
        Move(rng.integers(0, 3, n, np.int32), np.outer([0, 1, -0.3], np.ones(k))),
    )
    assert RowPrograms(loss, n).find(passes.values, (), (loss.context(),))

    def results():
        scores, dials = HostScores(loss, 2), Terrain.assumed(np.ones(k)).dials
        scores.reset(raw)
        sums = scores.derive(kind, treatment, dials, move)
        return sums, scores.grad, scores.hess, scores.leaf_sums(move.leaf, 3), scores.probe(move, dials)

    ours = results()
    monkeypatch.setattr(RowPrograms, "find", lambda *_, **__: None)
    for actual, expected in zip(ours, results(), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("guess", [1e-3, 0.04, 12.0])
def test_a_survey_finds_the_reach_of_a_log_scale_from_any_guess(guess):
    y = np.random.default_rng(0).normal(size=300) * 0.05  # a scale of 1 is far too large, so g grows only far below it
    loss = Loss(jb.objective(lambda pred, y: pred + (y * jnp.exp(-pred)) ** 2 / 2), Targets(y), {})
    reach = survey(Sample(loss), np.zeros((300, 1)), Terrain.assumed(np.array([guess])), loss.context()).reach[0]
    exact = np.arcsinh(0.5 / np.mean(y**2)) / 2
    assert exact / 1.6 < reach < 1.6 * exact
