"""Early stopping on rows held out inside, and then the same fit on all rows."""

from dataclasses import replace

from jaxboost.model.model import Model
from jaxboost.training.booster import Booster
from jaxboost.training.defaults import is_automatic
from jaxboost.training.folds import Folds, Plan
from jaxboost.training.job import Job
from jaxboost.training.loop import Loop
from jaxboost.training.optimism import corrected_params
from jaxboost.training.pilot import piloted
from jaxboost.training.settings import Settings

_BLIND_ROUNDS = 100  # where the rows are too few to hold any out
_ONE_FOLD_SHARE = 0.4  # of the final model; several folds have half of it together
_BLEND_CORRECTION = 0.95  # a blend errs less than the folds' models, on which the correction was chosen


def train_with_inside_rows(job: Job, settings: Settings) -> Model:
    """A refit on all rows, blended with the folds' models, which give the history, the rounds and the calibration."""
    folds = Folds(job)
    if not folds:
        n_rounds = _BLIND_ROUNDS if job.settings.n_estimators is None else settings.n_estimators
        return Loop([Booster(job, settings, job.rows, None, folds.origin)], n_rounds, None).run().model()
    plan = piloted(folds) if is_automatic(job.settings) else Plan(settings, folds.needed(is_noisy=True))
    loop, calibration = folds.run(plan)
    # Callbacks have seen each round once already.
    refit = Booster(job, replace(plan.settings, callbacks=None), job.rows, None, folds.origin, slow=plan.slow)
    try:
        Loop([refit], loop.n_kept, None, calibration).run()
    except KeyboardInterrupt as interrupt:
        # The folds have all the rounds, unlike the refit.
        interrupt.model = loop.model(alone=True)  # type: ignore[attr-defined]
        raise
    calibration.keep_in_domain(refit)
    if "params" in job.loss.names and refit.rounds and job.settings.step != "newton":
        held = zip(loop.boosters, folds.held_rows(plan.n_folds), calibration.held_out_scores(loop.n_kept), strict=True)
        refit.rounds[-1] = refit.rounds[-1]._replace(params=corrected_params(refit, held))
    if not (is_automatic(job.settings) and _can_blend(refit)):
        return loop.model(shares={refit: 1.0})
    calibration.keep_share(_BLEND_CORRECTION)
    n_folds = len(loop.boosters)
    share = _ONE_FOLD_SHARE if n_folds == 1 else 0.5 / n_folds
    return loop.model(shares={refit: 1 - share * n_folds} | dict.fromkeys(loop.boosters, share))


def _can_blend(booster: Booster) -> bool:
    """Not if boosters may give their scores different meanings: by learned params, or as the parts of a mixture."""
    if "params" in booster.job.loss.names:
        return False
    return booster.job.k <= 2 or not any(each.state["terrain"]["rough"] for each in booster.rounds[-1:])
