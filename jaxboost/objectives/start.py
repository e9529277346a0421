"""The start value: the constant that minimises the loss, from a search that assumes no scale."""

from functools import cached_property

import numpy as np

from jaxboost.data.targets import Targets
from jaxboost.objectives import diagnosis
from jaxboost.objectives.passes import Hessian
from jaxboost.objectives.safe_step import SETTLED, SafeStep
from jaxboost.objectives.sample import Sample
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.terrain import Terrain, survey
from jaxboost.objectives.tuning import Penalties

_POWERS = 10.0 ** np.arange(-20, 20.1, 0.5)
_LEVELS = np.array([0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9, 0.03, 0.97, 0.0, 1.0])
_EXACT_OUTPUTS, _AUTO_FULL_OUTPUTS, _FULL_OUTPUTS = 3, 6, 32
_NEAR = 0.05  # in reaches: after a shorter move, smooth terrain is what it was
_CANCELLING = 20.0  # from this logarithm on, a difference of large terms may be mere rounding
_COORDINATE_OUTPUTS = 16  # with more outputs than this, the coarse search moves them together


def start_offset(targets: Targets, k: int) -> np.ndarray:
    """The rows' offsets, in a shape that broadcasts to (n, K)."""
    offset = targets.offset
    if offset is None:
        return np.zeros((1, k))
    if offset.shape[1:] not in ((), (k,)):
        raise ValueError(f"offset must have one column or one per output ({k}), but it has shape {offset.shape}.")
    return offset[:, None] if offset.ndim == 1 else offset


def _rare_rows(y: np.ndarray, k: int) -> np.ndarray:
    """A row of each class, or each column's largest: a sample without them would send their output far away."""
    if not (1 < k <= _COORDINATE_OUTPUTS and len(y)):
        return np.empty(0, int)
    if y.shape[1:] == (k,):
        return np.unique([column.argmax() for column in y.T])
    is_class = y.ndim == 1 and y.min() >= 0 and y.max() < k
    return np.unique([(y == label).argmax() for label in range(k if is_class else 0)]).astype(int)


class Start:
    """Finds where to start, and leaves ``scores`` there. ``raw``, (n or 1, K), is the offset or a model's scores."""

    def __init__(self, scores: Scores, raw: np.ndarray, hessian: str, exact: bool) -> None:
        self._hessian, self._exact = hessian, exact
        self.scores, self.loss, self._raw = scores, scores.loss, raw
        self._suspects: np.ndarray | None = None  # rows that the samples must include
        self.base = np.zeros(self.loss.k)
        self.undefined = False  # no constant has a loss, as with a correlation

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.loss, self.scores.cluster, self._suspects)

    @cached_property
    def _scanned(self) -> Sample:
        rare = _rare_rows(self.loss.targets.y, self.loss.k)
        include = rare if self._suspects is None else np.concatenate([self._suspects, rare])
        return Sample(self.loss, self.scores.cluster, include, for_scans=True)

    def given(self, base: np.ndarray, why: str) -> Terrain:
        """Start from ``base``, after checking that training can."""
        diagnosis.require_known_classes(self.scores)
        self.move_to(base)
        if not np.isfinite(float(self.scores.value())):
            raise diagnosis.not_finite(self.scores, why)
        return self._checked_terrain()

    def best(self) -> Terrain:
        """Start from the constant that minimises the loss."""
        diagnosis.require_known_classes(self.scores)
        self._enter_domain()
        if self.undefined:
            return Terrain.assumed(np.ones(self.loss.k))
        coarse, context = self.base, self.scores.context
        terrain = self._checked_terrain()
        # The best constant of a bounded loss, such as an expected cost, may lie at infinity, where nothing has a slope.
        offsets = None if self.loss.coupled else self._at(self._scanned) - coarse
        if offsets is not None and diagnosis.is_plateau(self._scanned, offsets, coarse, context):
            self.move_to(1e-3 * coarse)
        else:
            refined = self._refine(terrain)
            if self.loss.coupled and self._is_no_worse_beyond(self.base - coarse):
                self.move_to(coarse)
            else:
                terrain = refined
        return survey(self.sample, self._at(self.sample), terrain, self.scores.context, blind=True)

    @cached_property
    def kind(self) -> Hessian:
        """Which second derivatives to train on, judged at the scores of the first time that it is asked."""
        k, loss = self.loss.k, self.loss
        if self._hessian == "full" and k > 1:
            if loss.coupled or k > _FULL_OUTPUTS:
                raise ValueError(
                    f'hessian="full" needs scope="row" and at most {_FULL_OUTPUTS} outputs, but this loss has '
                    f'scope="{loss.objective.scope}" and {k}. Use hessian="auto".'
                )
            return "full"
        if loss.coupled:
            return "probe"
        open_choice = self._hessian == "auto" and not self._exact and 1 < k <= _AUTO_FULL_OUTPUTS
        if open_choice and self.sample.outputs_are_coupled(self._at(self.sample), self.scores.context):
            return "full"
        return "diagonal" if k <= (_FULL_OUTPUTS if self._exact else _EXACT_OUTPUTS) else "probe"

    def move_to(self, base: np.ndarray) -> None:
        self.base = base
        self.scores.reset(self._raw + base)

    def _is_no_worse_beyond(self, move: np.ndarray) -> bool:
        here, far = (float(self.scores.value(Move(self.scores.root(), size * move[None]))) for size in (0.0, 1e3))
        return far <= here + 1e-9 * abs(here)

    def _at(self, sample: Sample) -> np.ndarray:
        rows = sample.rows
        return (self._raw[rows] if len(self._raw) > 1 else self._raw.repeat(len(rows), axis=0)) + self.base

    def _checked_terrain(self) -> Terrain:
        self._scanned.require_one_loss(self._at(self._scanned))
        diagnosis.require_trainable(self.scores, self._scanned)
        guess = Terrain.assumed(np.full(self.loss.k, self._hints()[1] / 64))
        return survey(self.sample, self._at(self.sample), guess, self.scores.context, blind=True)

    def _hints(self) -> tuple[np.ndarray, float]:
        """Values worth trying if pred is in the units of y, and the spread of y: results must follow y's units."""
        y = self._scanned.loss.targets.y.astype(np.float64)
        y = np.sort(y[np.isfinite(y)]) if np.isfinite(y).any() else np.zeros(1)
        quantiles = y[((len(y) - 1) * _LEVELS).astype(int)]
        return quantiles, float(np.abs(y - quantiles[0]).mean() or abs(quantiles[0]) or 1.0)

    def _enter_domain(self) -> None:
        """Find a good constant on the sample that has a finite loss on every row."""
        if self.loss.coupled:
            return self._enter_coupled()
        suspects = np.empty(0, int)
        for _ in range(4):
            self._coarse()
            self.move_to(self.base)
            if np.isfinite(float(self.scores.value())):
                return None
            bad, y = np.flatnonzero(~np.isfinite(self.scores.terms())), self.loss.targets.first_y
            by_y = bad[np.argsort(y[bad])]
            suspects = np.unique(np.concatenate([suspects, bad[:2], by_y[:4], by_y[-4:]]))
            self._suspects = suspects
            del self._scanned
        raise diagnosis.not_finite(self.scores, "at every start value that was tried")

    def _enter_coupled(self) -> None:
        quantiles, spread = self._hints()
        for value in (0.0, quantiles[0], 1.0, 0.5, spread, -1.0, quantiles[-1] + spread, quantiles[-2] - spread):
            self.move_to(np.full(self.loss.k, value))
            if np.isfinite(float(self.scores.value())) and not (value and self._is_singular()):
                return self._try_per_output([quantiles[0], np.log(spread), spread])
        self.base = np.zeros(self.loss.k)
        self.scores.reset(self._raw + np.random.default_rng(0).normal(size=(self.loss.n, self.loss.k)))
        self.undefined = bool(np.isfinite(float(self.scores.value())))
        if not self.undefined:
            raise diagnosis.not_finite(self.scores, "at every start value that was tried")

    def _is_singular(self) -> bool:
        """Whether the loss is finite here only by rounding, as the correlation with a constant other than 0 may be."""
        halves, size = np.arange(self.loss.n, dtype=np.int32) % 2, np.abs(self.base) * [[0.0], [1.0]]
        here, near, far = (float(self.scores.value(Move(halves, step * size))) for step in (0.0, 1e-10, 1e-4))
        return abs(near - here) > abs(far - here) / 2 + 1e-9 * abs(here)

    def _try_per_output(self, values: list[float]) -> None:
        """A brief coordinate search for coupled rows, where each trial costs a whole pass."""
        k, best, lowest = self.loss.k, self.base, float(self.scores.value())
        for output in [*range(k)] * 2 if 1 < k <= _COORDINATE_OUTPUTS else ():
            for value in values:
                self.move_to(np.where(np.arange(k) == output, value, best))
                if -np.inf < (total := float(self.scores.value())) < lowest - 1e-9 * abs(lowest):
                    best, lowest = self.base, total
        self.move_to(best)

    def _coarse(self) -> None:
        """Coordinate search over a signed log grid and the quantiles of y."""
        k, (quantiles, spread) = self.loss.k, self._hints()
        grid = spread * np.column_stack([_POWERS, -_POWERS]).ravel()
        directions = [*np.eye(k)] if k <= _COORDINATE_OUTPUTS else []
        together = [np.ones(k)] * (k > 1)
        for _ in range(8):
            improved = False
            for direction in directions or together:
                hints = quantiles - self.base @ direction / direction.sum()
                gained, finite = self._best_of(np.concatenate([[0], grid, hints]), direction)
                if not finite and together:
                    gained, finite = self._best_of(np.concatenate([[0], grid, hints]), together[0])
                improved |= gained
            if not improved or (k == 1 and finite):
                return

    def _best_of(self, steps: np.ndarray, direction: np.ndarray) -> tuple[bool, bool]:
        """Move by the best step. Returns whether that gained much, and whether all the sample's terms are finite."""
        sample, at, context = self._scanned, self._at(self._scanned), self.scores.context
        terms = sample.scan(steps[:, None] * direction, at, context)
        finite = np.isfinite(terms)
        n_bad = (~finite).sum(1)
        totals = np.where(n_bad == n_bad.min(), np.where(finite, terms, 0.0).sum(1), np.inf)
        for side in (totals[1 : 1 + 2 * len(_POWERS) : 2], totals[2 : 2 + 2 * len(_POWERS) : 2]):
            # Far out, rounding can make any loss look low, so follow the grid only while it keeps falling.
            far = np.abs(steps[1 : 1 + 2 * len(_POWERS) : 2]) >= max(1.0, abs(steps[1]) / _POWERS[0])
            ended = far[1:] & (np.diff(side) >= -1e-9 * np.abs(side[:-1])) & np.isfinite(side[:-1])
            side[1:][np.logical_or.accumulate(ended)] = np.inf
        if self.loss.k > 1 and abs(steps[totals.argmin()]) > _CANCELLING:
            again = sample.scan(steps[:, None] * direction * (1 + 1e-13), at, context)
            totals += 10 * np.where(finite, np.nan_to_num(np.abs(again - terms)), 0.0).sum(1)  # the rounding error
        for sign in (1, -1) if self.loss.k > 1 else ():
            # A shape or a log scale must not jump to the size of y, where cancellation hides the true loss.
            ray = np.flatnonzero(sign * steps >= 0)
            ray = ray[np.argsort(sign * steps[ray], kind="stable")]
            lowest = np.minimum.accumulate(totals[ray])
            totals[ray[np.logical_or.accumulate(totals[ray] > lowest + 1e-6 * np.abs(lowest))]] = np.inf
        # The shortest step that is almost the best: a class that the sample lacks must not pull the start far away.
        gain = min(totals[0] - totals.min(), np.abs(np.diff(np.sort(terms[totals.argmin()])[[0, -1]]))[0] or np.inf)
        margin = 1e-3 * gain if np.isfinite(gain) else 0.0
        good = np.flatnonzero(totals <= totals.min() + margin + 1e-12 * abs(totals.min()))
        # But keep away from a singular point, as 0 is for a loss on the direction of pred.
        aim = 0.0 if np.isfinite(totals[0]) or self.loss.k == 1 else abs(steps[1]) / _POWERS[0]
        choice = good[np.abs(np.abs(steps[good]) - aim).argmin()] if len(good) else 0
        self.base = self.base + steps[choice] * direction
        spread = np.abs(terms[choice] - terms[choice].mean()).sum()
        return bool(not totals[0] - totals[choice] <= 0.1 * spread and choice), bool(n_bad.min() == 0)

    def _refine(self, terrain: Terrain) -> Terrain:
        """Take full safe steps with a tree of one leaf, on every row, until they vanish."""
        k, scores, state = self.loss.k, self.scores, {"terrain": terrain.as_dict, "untried": False}
        step = SafeStep(scores, self.kind, Penalties(), self.sample, state, False, settling=True)
        step.refresh()
        leaf, weight, move = scores.root(), np.array([scores.divisor]), np.full(k, np.inf)
        for iteration in range(40):
            before = step.total
            if step.terrain.rough or (np.abs(move) > _NEAR * step.terrain.reach).any():
                step.begin_round(iteration)
            move = np.asarray(step.advance(leaf, weight, None, np.arange(k), 1.0))[0]
            self.base = self.base + move
            zigzag = k > 1 and step.terrain.rough and before - step.total < 1e-3 * step.gain_unit * scores.n_rows
            if zigzag or (np.abs(move) <= (SETTLED if k == 1 else 100 * SETTLED) * step.terrain.reach).all():
                break
        self.move_to(self.base)
        return step.terrain
