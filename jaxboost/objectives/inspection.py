"""Look at a loss without training: its derivatives, the curvature that training would use, and what is notable."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxboost.data.columns import read_extras
from jaxboost.data.dataset import Dataset
from jaxboost.data.targets import Targets
from jaxboost.objectives import diagnosis, programs
from jaxboost.objectives.arguments import require_all_used
from jaxboost.objectives.host_scores import HostScores
from jaxboost.objectives.loss import Context, Loss, weighted_targets
from jaxboost.objectives.safe_step import SafeStep
from jaxboost.objectives.sample import Sample
from jaxboost.objectives.spec import Objective, objective
from jaxboost.objectives.start import Start, start_offset
from jaxboost.objectives.terrain import Terrain, survey
from jaxboost.objectives.trace_errors import LossError
from jaxboost.objectives.tuning import Penalties


def _targets(y: Any, **columns: Any) -> Targets:
    return y.targets if isinstance(y, Dataset) else Dataset(np.zeros((len(y), 1), np.float32), y, **columns).targets


def _by_length(named: dict[str, Any], n: int, loss_kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Extras, which have an entry per row, and constants."""
    extras = {name: value for name, value in named.items() if np.shape(value)[:1] == (n,)}
    return extras, {name: value for name, value in named.items() if name not in extras} | dict(loss_kwargs or {})


def _bound(loss: Any, pred: Any, y: Any, named: dict[str, Any]) -> tuple[Loss, np.ndarray]:
    """The loss on these rows, and ``pred`` as (n, K)."""
    pred, described = np.asarray(pred, np.float64), objective(loss)
    if described.n_outputs is None and pred.ndim == 2:
        described = objective(described, n_outputs=pred.shape[1])
    expected = (len(y),) if described.n_outputs is None else (len(y), described.n_outputs)
    if pred.shape != expected:
        raise ValueError(f"pred must have shape {expected}, a raw score per row of y, but it has {pred.shape}.")
    described = objective(described, params=named.pop("params", None))
    columns = {name: named.pop(name) for name in ("weight", "group") if name in named}
    extras, constants = _by_length(named, len(y), named.pop("loss_kwargs", None))
    require_all_used(described, [], extras, constants)
    return Loss(described, _targets(y, extras=extras, **columns), constants), pred.reshape(len(y), -1)


def _plain(loss: Loss, scores: jax.Array, data: Any, context: Context) -> tuple[jax.Array, jax.Array]:
    def of_row(pred: jax.Array, row: Any) -> jax.Array:
        return loss.terms(pred[None], jax.tree.map(lambda column: column[None], row), context)[0]

    if not loss.coupled:
        return jax.vmap(jax.grad(of_row))(scores, data), jax.vmap(jax.hessian(of_row))(scores, data)
    grad, product = jax.linearize(jax.grad(lambda s: loss.terms(s, data, context).sum()), scores)

    def block(row: jax.Array) -> jax.Array:
        return jax.vmap(lambda unit: product((0 * scores).at[row].set(unit))[row])(np.eye(loss.k))

    return grad, jax.lax.map(block, np.arange(loss.n))


def derivatives(loss: Any, pred: Any, y: Any, **extras: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient and Hessian, as ``jax.grad`` and ``jax.hessian`` give them, in float64.

    Their shapes are (n,) and (n,), or (n, K) and (n, K, K). Further arguments of the loss go by name: per-row
    columns, constants, ``params``, ``weight`` and ``group``. If the loss couples rows, the Hessians are the diagonal
    blocks of the whole, at the cost of a pass per row.
    """
    with programs.precise():
        bound, scores = _bound(loss, pred, y, extras)
        n, size = bound.n, bound.n if bound.coupled else programs.padded_size(bound.n)
        padded = scores.take(np.arange(size), axis=0, mode="clip")
        grad, hess = (
            np.array(a)[:n] for a in bound.run(_plain, (), padded, bound.data(slice(n), size), bound.context())
        )
    return (grad[:, 0], hess[:, 0, 0]) if bound.objective.n_outputs is None else (grad, hess)


def training_curvature(loss: Any, pred: Any, y: Any, **extras: Any) -> np.ndarray:
    """The curvature that the safe step would give each of these rows, (n,) or (n, K)."""
    with programs.precise(), np.errstate(all="ignore"):
        bound, raw = _bound(loss, pred, y, extras)
        scores, sample = HostScores(bound, 1), Sample(bound)
        scores.reset(raw)
        terrain = survey(sample, raw[sample.rows], Terrain.assumed(np.ones(bound.k)), scores.context, blind=True)
        scores.derive(
            "probe" if bound.coupled else "diagonal", "rough" if terrain.rough else "two-sided", terrain.dials
        )
    dials = terrain.dials
    curvature = scores.hess / (dials.scale * dials.unit**2)
    return curvature[:, 0] if bound.objective.n_outputs is None else curvature


@dataclass(frozen=True, repr=False)
class LossReport:
    """What `check_loss` found. Printing it says so in plain words."""

    name: str
    problems: list[str] = field(default_factory=list)  # why `train` would refuse it
    notes: list[str] = field(default_factory=list)
    base_score: float | np.ndarray | None = None  # where training would start

    @property
    def ok(self) -> bool:
        """Whether the loss can be trained."""
        return not self.problems

    def __repr__(self) -> str:
        verdict = f"The loss {self.name} {'can' if self.ok else 'cannot'} be trained."
        return "\n".join([verdict, *(f"- {line}" for line in self.problems + self.notes)])


def check_loss(
    loss: Any,
    y: Any,
    *,
    weight: Any = None,
    offset: Any = None,
    extras: Any = None,
    group: Any = None,
    loss_kwargs: Mapping[str, Any] | None = None,
    **named: Any,
) -> LossReport:
    """Report what is wrong or notable about a loss on the targets ``y``, or on a Dataset, before any training.

    Extras and constants may also be passed by name.
    """
    described = objective(loss)
    columns, constants = _by_length(named, len(y), loss_kwargs)
    targets = _targets(y, weight=weight, offset=offset, extras=extras, group=group)
    targets = replace(targets, extras=targets.extras | read_extras(columns, len(y)))
    require_all_used(described, [], targets.extras, constants)
    with programs.precise(), np.errstate(all="ignore"):
        try:
            return _report(described, weighted_targets(targets), constants)
        except LossError as error:
            return LossReport(described.name, problems=[str(error)])


def _report(described: Objective, targets: Targets, loss_kwargs: Mapping[str, Any]) -> LossReport:
    scores = HostScores(Loss(described, targets, loss_kwargs), 1)
    start = Start(scores, start_offset(targets, scores.loss.k), "diagonal", exact=False)
    terrain = start.best()
    step = SafeStep(scores, start.kind, Penalties(), start.sample, {"terrain": terrain.as_dict}, gradient=False)
    step.refresh()
    if not step.has_slope:
        diagnosis.require_slope(scores, start.sample)
    base = float(start.base[0]) if described.n_outputs is None else start.base
    notes = [f"It starts at the raw score {np.array2string(np.asarray(base), precision=6, threshold=12)}."]
    if not start.undefined:
        notes += _shape_notes(
            start.sample.surroundings(scores.raw(start.sample.rows), terrain.reach, scores.context), terrain
        )
    return LossReport(described.name, notes=notes, base_score=base)


def _shape_notes(surroundings: np.ndarray, terrain: Terrain) -> list[str]:
    g, h, up, down, _ = np.nan_to_num(surroundings)
    negligible = np.abs(h) * terrain.reach <= 1e-6 * np.abs(g)
    concave, straight = ((h < 0) & ~negligible).any(1).mean(), (negligible & (g != 0)).any(1).mean()
    remedy = 'The default step="auto" handles that with a line search; do not use step="newton".'
    notes = []
    if concave > 0:
        notes.append(
            f"It is non-convex: h is negative on {concave:.0%} of the rows, where Newton goes uphill. {remedy}"
        )
    if straight > 0.2 and (up != down).any():
        notes.append(
            f"It is kinked, or linear over long stretches: h is about 0 on {straight:.0%} of the rows, so it does not "
            f"tell how far to move. {remedy}"
        )
    if not notes and terrain.rough:
        notes.append(f"Its curvature changes sharply over a typical step, as near a kink. {remedy}")
    return notes or ["It is smooth and convex around the start, so training takes Newton steps."]
