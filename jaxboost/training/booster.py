"""One model in the making: its rows, its scores, and the round that adds to it."""

import functools
import operator
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.learner.interface import Learner
from jaxboost.model.forest import Forest
from jaxboost.objectives import diagnosis
from jaxboost.objectives.host_scores import HostScores
from jaxboost.objectives.loss import row_weight
from jaxboost.objectives.parameters import Parameters
from jaxboost.objectives.passes import Hessian
from jaxboost.objectives.safe_step import SafeStep
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.scoring import Scorer
from jaxboost.objectives.sketch import n_mixtures
from jaxboost.objectives.start import Start
from jaxboost.objectives.step import NewtonStep
from jaxboost.objectives.tuning import Penalties
from jaxboost.training.assembly import Grown, assemble, first_trees
from jaxboost.training.constraints import tree_kinds
from jaxboost.training.job import Job, Rows
from jaxboost.training.settings import Settings
from jaxboost.training.stride import Stride, compile_stride, parts_of

_SKETCHED_RATE = 0.3  # a sketch is right only on average, so no one tree may count for more

Record = dict[str, dict[str, float]]  # the loss and the metrics after a round, by set of rows


class Origin(NamedTuple):
    """Where training starts."""

    base: np.ndarray  # (K,): 0 if a model is continued, whose scores hold its start value
    kind: Hessian
    state: dict[str, Any]  # of the step


class Round(NamedTuple):
    n_trees: int
    params: Any
    record: Record
    state: dict[str, Any]  # all that a fit continued from here needs, beside the trees


def _context(job: Job, scores: Scores, params: Any, iteration: int) -> None:
    scores.context = scores.loss.context(params, iteration, job.settings.random_state ^ scores.cluster.rank)


def _start(job: Job, rows: Rows, scores: Scores) -> Start:
    return Start(scores, rows.raw, job.settings.hessian, exact=job.settings.step == "newton")


def find_origin(job: Job, rows: Rows, scores: Scores | None = None) -> Origin:
    """The start value for these rows, and what the step must know there."""
    settings, prior = job.settings, job.prior
    scores = scores or job.engine.scores(job.loss.on(rows.targets))
    _context(job, scores, prior and prior.loss_params, max(prior.n_estimators - 1, 0) if prior else 0)
    start = _start(job, rows, scores)
    if prior is not None:
        start.move_to(start.base)
        saved, total = prior.state, float(scores.value())
        same_way = saved.get("way") == [settings.step, settings.hessian]
        if same_way and abs(total - saved["total"]) <= 1e-12 * abs(total):  # the same loss on the same rows
            return Origin(start.base, saved["kind"], saved)
        terrain = start.given(start.base, "at the scores of init_model")
    elif settings.base_score is not None:
        terrain = start.given(_base_score(settings.base_score, job.k), f"at base_score={settings.base_score}")
    else:
        terrain = start.best()
    return Origin(start.base, start.kind, {"terrain": terrain.as_dict})


def _base_score(given: Any, k: int) -> np.ndarray:
    base = np.asarray(given)
    if base.dtype.kind not in "fiu" or base.shape not in ((), (k,)) or not np.isfinite(base).all():
        raise ValueError(f"base_score must be a finite number, or one per output ({k}), but it is {given!r}.")
    return base + np.zeros(k)


class Booster:
    """Adds one round at a time. ``settings`` has every default filled in, and ``member`` varies the random draws.

    ``slow`` gives some outputs trees of their own, and says how many rounds apart they get one.
    """

    def __init__(
        self,
        job: Job,
        settings: Settings,
        rows: Rows,
        valid: Rows | None,
        origin: Origin | None,
        member: int = 0,
        slow: dict[int, int] | None = None,
    ) -> None:
        self.job, self.settings, self.rows, self.valid, self._member = job, settings, rows, valid, member
        self._slow = slow or {}
        self._kinds = tree_kinds(job.objective, settings, job.schema, tuple(self._slow))
        self._scores = job.engine.scores(job.loss.on(rows.targets))
        self.origin = origin = origin or find_origin(job, rows, self._scores)
        self.first = job.prior.n_estimators if job.prior else 0
        self.rounds: list[Round] = []
        self._grown: list[Grown] = []
        self._stride: Stride | None = None
        rate = settings.learning_rate  # a stride may ask for the rate of a round that it does not get to
        self._schedule = functools.cache(lambda iteration: rate(iteration)) if callable(rate) else lambda _: rate
        is_fixed = not (job.loss.changing or "params" in job.loss.names or settings.metrics)
        every_round = [outputs[0] not in self._slow for outputs, _ in self._kinds]
        is_local = job.engine.cluster.size == 1 and isinstance(self._scores, HostScores)
        can_stride = is_fixed and is_local and sum(every_round) == 1
        self._striding = every_round.index(True) if can_stride else None  # the kind of tree
        if can_stride:
            compile_stride()
        self.valid_factor = np.ones(job.k)  # the share of each tree that the validation scores get: see `Calibration`
        params = job.prior.loss_params if job.prior else job.objective.params
        self.start_params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
        self._parameters = None
        if "params" in job.loss.names:
            self._parameters = Parameters(self._scores, self.start_params, origin.state, settings.step != "newton")
        self._step = self._first_step(origin)
        self._learners: dict[int, tuple[tuple[bool, int], Learner]] = {}
        self._sets = {"train": self._scores}
        if valid is not None:
            self._sets["valid"] = self._validation_scores(valid)
        self._scorers = {
            name: Scorer(
                settings.metrics, job.objective.link, scores.loss.targets, settings.loss_kwargs, scores.cluster
            )
            for name, scores in self._sets.items()
        }

    def advance(self, n_rounds: int) -> None:
        """Add so many rounds."""
        end = len(self.rounds) + n_rounds
        while len(self.rounds) < end:
            if not self._add_stride(end - len(self.rounds)):
                self._add_round()

    def params(self, n_rounds: int) -> Any:
        """The loss's parameters after this many of the rounds."""
        return self.rounds[n_rounds - 1].params if n_rounds else self.start_params

    def forest(self, n_rounds: int) -> Forest:
        sizes = [each.n_trees for each in self.rounds[:n_rounds]]
        return assemble(self._grown, sizes, self.rows.bins.binning, self.job.k)

    @property
    def valid_weight(self) -> float:
        return self._sets["valid"].divisor

    def train_scores(self) -> np.ndarray:
        return self._scores.raw()

    def valid_scores(self) -> np.ndarray:
        return self._sets["valid"].raw()

    def rewind_valid(self, n_rounds: int) -> np.ndarray:
        """Take the validation scores back to this many rounds, uncorrected, and return them."""
        assert self.valid is not None
        scores, positions = self._sets["valid"], {outputs[0]: i for i, (outputs, _) in enumerate(self._kinds)}
        scores.reset(self.valid.raw + self.origin.base)
        for grown in first_trees(self._grown, sum(each.n_trees for each in self.rounds[:n_rounds])):
            learner = self._learner(positions[grown.outputs[0]])[0]
            for one in (grown.part(i, i + 1) for i in range(len(grown.sizes))):
                scores.value(Move(learner.route(one.tree, self.valid.bins), one.values))
                scores.commit()
        return scores.raw()

    def reset_valid(self, raw: np.ndarray) -> float:
        """Replace the validation scores, and return their total loss."""
        self._sets["valid"].reset(raw)
        return float(self._sets["valid"].value())

    def _add_round(self) -> None:
        iteration, step, valid = self.first + len(self.rounds), self._step, self._sets.get("valid")
        params, rate = self.params(len(self.rounds)), self._rate(iteration)
        if self._scores.loss.changing and self.rounds:
            _context(self.job, self._scores, params, iteration)
            step.refresh()
        step.begin_round(iteration)
        trees, valid_total = [], np.nan
        for position, (outputs, _) in enumerate(self._kinds):
            if len(self.rounds) % self._slow.get(outputs[0], 1):
                continue
            (learner, mixed), seed, gain_unit = self._learner(position), self._seed(iteration, position), step.gain_unit
            tree, leaf = learner.grow(step.derivatives(outputs, mixed, seed, self._in_sample(seed)))
            values = step.advance(leaf, tree.weight, tree.bounds, outputs, rate)
            trees.append(Grown(tree, values, outputs, gain_unit, [len(values)]))
            if valid is not None and self.valid is not None:
                valid_total = valid.value(Move(learner.route(tree, self.valid.bins), values * self.valid_factor))
                valid.commit()
        if self._parameters is not None and self._parameters.update(step.total):
            params = self._parameters.values
            step.refresh()
            if valid is not None:
                valid.context = valid.loss.context(params)
                valid_total = valid.value()
        self._grown += trees
        record = self._record((step.total, valid_total), params)
        self.rounds.append(Round(len(trees), params, record, self._state() | {"total": step.total}))

    def _add_stride(self, most: int) -> int:
        """Add up to so many rounds, if they are plain ones, and give their number."""
        done, position, step = len(self.rounds), self._striding, self._step
        if position is None or not done:
            return 0
        n = min(most, step.plain_rounds(self.first + done), *(-done % gap for gap in self._slow.values()))
        if n < 2 or (stride := self._ready_stride(position)) is None:
            return 0
        iterations = range(self.first + done, self.first + done + min(n, stride.most_rounds()))
        seeds = [self._seed(iteration, position) for iteration in iterations]
        masks = None if self.settings.subsample == 1 else np.array([self._in_sample(seed) for seed in seeds])
        grown, totals = stride.run(seeds, [self._rate(iteration) for iteration in iterations], masks, self.valid_factor)
        params, state = self.params(done), self._state()
        self._grown += [grown] if totals else []
        self.rounds += [Round(1, params, self._record(each, params), state | {"total": each[0]}) for each in totals]
        return len(totals)

    def _ready_stride(self, position: int) -> Stride | None:
        (outputs, _), (learner, mixed) = self._kinds[position], self._learner(position)
        parts = parts_of(self._step, outputs, learner, self._sets.get("valid"))
        if parts is None:
            return None
        parts.view.set_mixtures(mixed)
        if self._stride is None or any(map(operator.is_not, parts, self._stride.parts)):
            self._stride = Stride(self._step, outputs, parts, None if self.valid is None else self.valid.bins)
        return self._stride if self._stride.is_possible else None

    def _state(self) -> dict[str, Any]:
        state = {"way": [self.settings.step, self.settings.hessian], "kind": self._step.kind} | self._step.state()
        return state if self._parameters is None else state | self._parameters.state()

    def _record(self, totals: Sequence[Any], params: Any) -> Record:
        return {
            name: {"loss": float(total) / scores.divisor, **self._metrics(name, params)}
            for (name, scores), total in zip(self._sets.items(), totals)
        }

    def _learner(self, position: int) -> tuple[Learner, int]:
        """That of one kind of tree, and the size of its sketch or 0. It is built anew if the terrain calls for that."""
        outputs, spec = self._kinds[position]
        rate = self.settings.learning_rate
        is_gradual = callable(rate) or rate <= _SKETCHED_RATE
        is_sketched = self._step.may_sketch and is_gradual and spec.monotone is None and not spec.random_thresholds
        mixed = n_mixtures(len(outputs)) if is_sketched else 0
        way = len(outputs) > 1 and self._step.is_even, mixed
        if position not in self._learners or self._learners[position][0] != way:
            is_full = self.origin.kind == "full" and len(outputs) > 1
            spec = replace(spec, n_outputs=mixed or len(outputs), full_hessian=is_full, proportional_hessian=way[0])
            self._learners[position] = way, self.job.engine.learner(self.rows.bins, row_weight(self.rows.targets), spec)
        return self._learners[position][1], mixed

    def _first_step(self, origin: Origin) -> NewtonStep:
        settings, scores = self.settings, self._scores
        penalties = Penalties(settings.reg_lambda, settings.reg_alpha, settings.gamma, settings.min_child_weight)
        _context(self.job, scores, self.start_params, self.first)
        start = _start(self.job, self.rows, scores)
        start.move_to(origin.base)
        if settings.step == "newton":
            step = NewtonStep(scores, origin.kind, penalties)
        else:
            step = SafeStep(scores, origin.kind, penalties, start.sample, origin.state, settings.step == "gradient")
        step.refresh()
        if not scores.loss.changing:
            step.total = origin.state.get("total", step.total)
        if not step.has_slope:
            diagnosis.require_slope(scores, start.sample)
        elif settings.step == "newton" and not step.has_curvature:
            message = 'h is 0 on every row, so step="newton" will learn little or nothing. Use the default step="auto".'
            warnings.warn(message, stacklevel=2)
        return step

    def _validation_scores(self, valid: Rows) -> Scores:
        scores = self.job.engine.scores(self.job.loss.on(valid.targets))
        scores.reset(valid.raw + self.origin.base)
        scores.context = scores.loss.context(self.start_params)
        diagnosis.require_known_classes(scores)
        if np.isfinite(self._step.total) and not np.isfinite(float(scores.value())):
            raise diagnosis.not_finite(scores, "on the validation rows")
        return scores

    def _metrics(self, name: str, params: Any) -> dict[str, float]:
        if not self.settings.metrics:
            return {}
        raw = self._sets[name].raw()
        return self._scorers[name](raw[:, 0] if self.job.objective.n_outputs is None else raw, params)

    def _rate(self, iteration: int) -> float:
        rate = float(self._schedule(iteration))
        if not 0 <= rate < np.inf:
            raise ValueError(f"The learning_rate schedule gave {rate} in round {iteration}; it must be at least 0.")
        rates = self.job.engine.cluster.gather(rate) if callable(self.settings.learning_rate) else [rate]
        if max(rates) > min(rates) * (1 + 1e-6):  # more than rounding
            raise ValueError(
                f"The processes disagree on learning_rate in round {iteration}: {rates}. Give all the same."
            )
        return rates[0]

    def _seed(self, iteration: int, position: int) -> int:
        seed = 0
        for part in (self.settings.random_state, self._member, iteration, position):
            seed = (seed ^ seed >> 31 ^ part) * 0x9E3779B97F4A7C15 % 2**64 + 1
        return (seed ^ seed >> 32) % 2**32

    def _in_sample(self, seed: int) -> np.ndarray | None:
        share, n = self.settings.subsample, len(self.rows)
        if share == 1:
            return None
        draws = np.random.SFC64([seed, self._scores.cluster.rank]).random_raw(n // 4 + 1).view(np.uint16)[:n]
        return draws <= max(int(share * 2**16) - 1, int(draws.min(initial=2**16 - 1)))  # never empty
