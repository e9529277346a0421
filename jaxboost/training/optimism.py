"""Correct a loss's learned parameters for what the trees have overfitted.

Training residuals are too small, so a dispersion that is learned on them is too. Held-out residuals also hold the
model's own error, which makes it about as much too large. The parameters are therefore moved half of the way. Both
kinds of residual are taken on the same rows, so that the luck of those rows cancels.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxboost.data.targets import Targets
from jaxboost.objectives.loss import flattened, shaped_like
from jaxboost.objectives.scores import Scores
from jaxboost.training.booster import Booster

_MOST_NUMBERS = 16  # more are a model of their own, such as a neural head, which each booster learns differently
_NUDGE = 1e-5


def corrected_params(refit: Booster, folds: Iterable[tuple[Booster, np.ndarray, np.ndarray]]) -> Any:
    """The last parameters of ``refit``. Each fold is a booster, the rows that it held out, and its scores for them."""
    job, n_rounds, raw = refit.job, len(refit.rounds), refit.train_scores()
    params = refit.params(n_rounds)
    here = flattened(params)
    if len(here) > _MOST_NUMBERS:
        return params

    def scores_of(targets: Targets) -> Scores:
        scores = job.engine.scores(job.loss.on(targets))
        scores.context = scores.loss.context(params, refit.first + n_rounds - 1, job.settings.random_state)
        return scores

    optimism, weight = np.zeros(len(here)), 0.0
    for booster, rows, held_raw in folds:
        held = scores_of(refit.rows.targets.take(rows))
        optimism += _gradient(held, held_raw, booster.params(n_rounds)) - _gradient(held, raw[rows], params)
        weight += held.divisor
    scores, nudges = scores_of(refit.rows.targets), _NUDGE * (1 + np.abs(here))
    slope, *nudged = (_gradient(scores, raw, shaped_like(params, here + move)) for move in (0, *np.diag(nudges)))
    hessian = (nudged - slope) / nudges[:, None] / scores.divisor
    if not np.isfinite([*hessian, optimism]).all() or np.linalg.eigvalsh(hessian)[0] <= 0:
        return params
    move = -np.linalg.solve(hessian, optimism / weight) / 2
    before, after = (
        float(_at(scores, shaped_like(params, numbers)).value()) / scores.divisor for numbers in (here, here + move)
    )
    expected = slope @ move / scores.divisor + move @ hessian @ move / 2
    return shaped_like(params, here + move) if abs(after - before - expected) <= move @ hessian @ move / 2 else params


def _gradient(scores: Scores, raw: np.ndarray, params: Any) -> np.ndarray:
    scores.reset(raw)
    return flattened(_at(scores, params).parameter_gradient())


def _at(scores: Scores, params: Any) -> Scores:
    scores.context = scores.context._replace(params=scores.loss.put(params))
    return scores
