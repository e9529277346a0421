"""Find out, before training, why a loss cannot be trained."""

from dataclasses import replace

import numpy as np

from jaxboost.objectives.loss import Context, Loss
from jaxboost.objectives.sample import Sample
from jaxboost.objectives.scores import Move, Scores
from jaxboost.objectives.trace_errors import LossError

_LADDER = 10.0 ** np.arange(-20, 31, 0.5)
_OUTPUTS_CHECKED = 3  # on every row; the others are checked on the sample


def describe_row(loss: Loss, row: int) -> str:
    targets = loss.targets
    columns = {"y": targets.y} | {name: targets.extras[name] for name in loss.names if name in targets.extras}
    shown = ", ".join(f"{name} = {np.array2string(column[row], threshold=8)}" for name, column in columns.items())
    return f"row {row if targets.position is None else targets.position[row]} ({shown})"


def not_finite(scores: Scores, when: str) -> LossError:
    """The error for a loss that is not finite at the current scores."""
    loss = scores.loss
    if loss.coupled:
        columns = [loss.targets.y, *loss.targets.extras.values()]
        bad = np.flatnonzero(np.any([~np.isfinite(c).all(tuple(range(1, c.ndim))) for c in columns], axis=0))
        where = f", perhaps because of {describe_row(loss, bad[0])}" if len(bad) else ""
    else:
        terms = scores.terms()
        bad = np.flatnonzero(~np.isfinite(terms))
        where = ""
        if len(bad):
            where = f": it is {terms[bad[0]]} on {describe_row(loss, bad[0])}, one of {len(bad):,} such rows"
    places = scores.cluster.gather(where)
    where = max(places, key=bool) + (f" in process {places.index(max(places, key=bool))}" if len(places) > 1 else "")
    return LossError(
        f"The loss {loss.objective.name} is not finite {when}{where}. Correct or drop such rows, guard the formula "
        "with jnp.where, or pass a base_score at which it is finite."
    )


def _endless(terms: np.ndarray) -> np.ndarray:
    """Which columns of losses along the ladder fall all the way, and no more slowly at the end than a logarithm."""
    finite, top, column = np.isfinite(terms), len(terms) - 1, np.arange(terms.shape[1])
    last = np.where(finite.all(0), top, np.maximum(finite.argmin(0) - 1, 2))  # the last finite rung
    end = terms[np.maximum(last + np.arange(-6, 1)[:, None], 0), column]
    falls = -np.diff(end, axis=0)
    steady = (falls >= -1e-12 * np.abs(end[1:])).all(0)
    ended_well = (last == top) | (terms[np.minimum(last + 1, top), column] == -np.inf)
    large = falls[-1] > 1e-6 * np.abs(end[-1])
    return steady & ended_well & large & (falls[-1] >= 0.99 * falls[-2]) & (end[-1] < terms[0])


def require_trainable(scores: Scores, sample: Sample) -> None:
    """Refuse a loss that is unbounded below, does not depend on pred, or takes only two values."""
    loss, k = scores.loss, scores.loss.k
    if loss.coupled:
        return _require_trainable_coupled(scores)
    directions = np.concatenate([np.eye(k), -np.eye(k)])[np.arange(2 * k) % k < _OUTPUTS_CHECKED]
    if not sample.is_whole:  # one row is enough to fall without end, or not to be flat: add those that go furthest
        root = scores.root()
        ends = [end for each in directions for end in _extremes(scores.terms(Move(root, _LADDER[-1] * each[None])))]
        sample = Sample(loss, scores.cluster, np.unique(np.array(ends, int)), for_scans=True)
    at, seen = scores.raw(sample.rows), []
    if k > 1:  # a row that is fitted exactly may be unbounded in its scale, which no leaf of real data is
        at = at * (1 + 1e-3) + 1e-3 * (at == 0)
    for direction in [*directions, *([np.ones(k)] if k > _OUTPUTS_CHECKED else [])]:
        terms = sample.scan(_LADDER[:, None] * direction, at, scores.context)
        seen.append(terms)
        endless = np.flatnonzero(_endless(terms))
        if len(endless):
            output = f"[{np.abs(direction).argmax()}]" if k > 1 else ""
            raise LossError(
                f"The loss {loss.objective.name} is unbounded below: on "
                f"{describe_row(sample.loss, endless[0])} it falls without end as pred{output} goes to "
                f"{'+' if direction.sum() > 0 else '-'}infinity, so training would diverge. Check its sign (it must be "
                "lower for better predictions) and that y is in its range, or add a penalty such as 1e-3 * pred**2."
            )
    low, high = (np.asarray(end.reduce([end.reduce(terms) for terms in seen])) for end in (np.fmin, np.fmax))  # by row
    if not (low < high).any():
        raise _flat(scores)
    if (low < high).mean() > 0.5 and not any(((low < terms) & (terms < high)).any() for terms in seen):
        raise _no_slope(scores, "other predictions")
    return None


def _extremes(terms: np.ndarray) -> list[np.intp]:
    """The rows with the lowest and the highest term, which it overwrites."""
    terms[np.isnan(terms)] = 0.0
    return [terms.argmin(), terms.argmax()] if len(terms) else []


def _flat(scores: Scores) -> LossError:
    return LossError(
        f"The loss {scores.loss.objective.name} does not depend on pred: it is flat wherever it was tried, so there "
        "is nothing to learn. Check that it is written as loss(pred, y) and uses its first argument."
    )


def _require_trainable_coupled(scores: Scores) -> None:
    """Look along two lines: against a constant, and along a fixed random pattern of rows."""
    loss, before = scores.loss, float(scores.value())
    halves = np.random.default_rng(0).integers(2, size=loss.n, dtype=np.int32)
    pattern, varies = np.stack([np.ones(loss.k), -np.arange(1.0, loss.k + 1)]), False
    for sign in (1.0, -1.0):
        far = [float(scores.value(Move(halves, sign * size * pattern))) for size in (1e-3, 1e10, 1e20, 1e30)]
        varies = varies or any(value != before for value in far)
        if far[0] > far[1] > far[2] + 1e-3 * abs(far[1]) and far[3] <= far[2] - 0.99 * (far[1] - far[2]):
            raise LossError(
                f"The loss {loss.objective.name} is unbounded below: it falls without end as predictions grow, so "
                "training would diverge. Check its sign (it must be lower for better predictions), or add a penalty "
                "such as 1e-3 * jnp.mean(pred**2)."
            )
    if not varies:
        raise _flat(scores)


def is_plateau(sample: Sample, raw: np.ndarray, base: np.ndarray, context: Context) -> bool:
    """Whether the scores ``raw + base`` lie so far out on a bounded loss that badly fitted rows have no slope left."""
    terms = sample.scan(_LADDER[:, None] * base, raw, context)
    near, here, far = terms[np.searchsorted(_LADDER, [0.9e-3, 0.9, 0.9e3])]
    return bool(np.isfinite(near).all() and np.abs(far - here).sum() < 0.05 * np.maximum(here - near, 0).sum())


def require_slope(scores: Scores, sample: Sample) -> None:
    """Called when every derivative is 0: refuse, unless that is because no row can do better."""
    better = _better_together(scores) if scores.loss.coupled else _better_row(scores, sample)
    if better:
        raise _no_slope(scores, better)


def _no_slope(scores: Scores, better: str) -> LossError:
    return LossError(
        f"Every derivative of the loss {scores.loss.objective.name} is 0 at the start value, although {better} could "
        "do better, so no tree can learn. If the loss is flat there (a ReLU or a clip), pass a base_score where it is "
        "not, or add a bias. If it moves in steps (round, sign, a comparison), use a smooth stand-in such as "
        "jax.nn.sigmoid."
    )


def _better_row(scores: Scores, sample: Sample) -> str | None:
    moves = np.concatenate([[0], _LADDER[:-40:2], -_LADDER[:-40:2]])[:, None] * (1 + np.arange(scores.loss.k))
    terms = sample.scan(moves, scores.raw(sample.rows), scores.context)
    gain = terms[0] - np.nanmin(terms, axis=0)
    better = np.flatnonzero(gain > 1e-9 * np.abs(terms[0]) + 1e-12 * sample.weight)
    return describe_row(sample.loss, better[0]) if len(better) else None


def _better_together(scores: Scores) -> str | None:
    """Pull the rows with a high y apart from the others."""
    loss, before = scores.loss, float(scores.value())
    y = loss.targets.first_y
    is_high, apart = (y > y.mean()).astype(np.int32), np.outer([-1, 1], 1.0 + np.arange(loss.k))
    tried = [float(scores.value(Move(is_high, sign * size * apart))) for size in _LADDER[:-40:6] for sign in (1, -1)]
    return "other predictions" if any(value < before - 1e-9 * abs(before) - 1e-12 for value in tried) else None


def require_known_classes(scores: Scores) -> None:
    """JAX clamps an index that is out of range, which would silently merge the classes from K - 1 upward."""
    loss, y, k = scores.loss, scores.loss.targets.y, scores.loss.k
    if loss.coupled or k == 1 or y.ndim > 1 or not loss.n:
        return
    for row in (int(y.argmax()), int(y.argmin())):
        if not 0 <= y[row] < k and y[row] % 1 == 0 and _is_misread_class(scores, row):
            raise LossError(
                f"The loss {loss.objective.name} uses y as an index into its {k} outputs, but "
                f"{describe_row(loss, row)} is out of range. Number the classes from 0 to {k - 1}, or raise n_outputs."
            )


def _is_misread_class(scores: Scores, row: int) -> bool:
    """Whether the loss takes y for a class id, and has no rule for this row's y, as it would for a label to skip."""
    loss, k, label = scores.loss, scores.loss.k, scores.loss.targets.y[row]
    labels = np.array([0, k - 1, label, label % k if -k <= label < 0 else np.clip(label, 0, k - 1)], label.dtype)
    moves = np.resize([np.zeros(k), *np.eye(k)[[0, -1]], np.linspace(0.1, 0.9, k)], (len(_LADDER), k))
    sample = Sample(loss.on(replace(loss.targets.take(np.full(4, row)), y=labels)))
    terms = sample.scan(moves, np.zeros((4, k)), scores.context)[:4]
    helps = terms[1:3, :2] < terms[0, :2]  # raising the first or the last output, on the first and the last class
    is_class = np.array_equal(helps, np.eye(2)) and (terms[1:3, :2] != terms[0, :2]).all()
    return bool(is_class and (label == k or np.isnan(terms[:, 2]).all() or np.array_equal(terms[:, 2], terms[:, 3])))
