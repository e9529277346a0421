"""Apply a link to raw scores, and score them with the loss and with metrics."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.targets import Targets
from jaxboost.objectives import programs
from jaxboost.objectives.arguments import takes_truth_first, to_fill, wanted
from jaxboost.objectives.host_scores import HostScores
from jaxboost.objectives.jaxprs import fingerprint
from jaxboost.objectives.links import link_name, link_named
from jaxboost.objectives.loss import Loss, is_traced, row_weight, weighted_rows
from jaxboost.objectives.sample import joined
from jaxboost.objectives.spec import Metric, Objective, metric
from jaxboost.objectives.trace_errors import past_narrowed_arrays

_LINK_BLOCK = 65536


def apply_link(
    link: Callable[..., Any] | None, raw: np.ndarray, extras: Mapping[str, np.ndarray], constants: Mapping[str, Any]
) -> np.ndarray:
    """The link of each row of ``raw``. ``constants`` holds loss_kwargs and, under "params", the parameters."""
    if link is None:
        return raw
    stored = link_named(link_name(link) or "")
    constants = {name: value for name, value in constants.items() if name != "params" or value is not None}
    names = to_fill("link", stored or link, 1, [*extras, *constants])
    columns = {name: extras[name] for name in names if name in extras}
    fixed = {name: constants[name] for name in names if name not in extras}
    if stored is not None:
        with np.errstate(over="ignore"):
            return np.asarray(stored(raw, **columns, **fixed))
    leaves, structure = jax.tree.flatten(fixed)

    def batch(raw: jax.Array, columns: dict[str, jax.Array], traced: list[jax.Array]) -> jax.Array:
        values = iter(traced)
        fixed = jax.tree.unflatten(structure, [next(values) if is_traced(leaf) else leaf for leaf in leaves])
        return jax.vmap(lambda raw, row: jax.numpy.asarray(link(raw, **row, **fixed)))(raw, columns)

    def block(start: int) -> Any:
        return jax.tree.map(lambda a: np.resize(a[start : start + size], (size, *a.shape[1:])), (raw, columns))

    def compiled() -> Any:
        key = fingerprint(jax.make_jaxpr(lambda *values: batch(*values))(*block(0), traced))
        return programs.compiled(key, batch, *block(0), traced)

    n, size = len(raw), min(programs.padded_size(len(raw)), _LINK_BLOCK)
    traced = [np.asarray(leaf) for leaf in leaves if is_traced(leaf)]
    with programs.precise():
        program = past_narrowed_arrays(compiled)
        parts = [np.asarray(program(*block(start), traced)) for start in range(0, max(n, 1), size)]
    return np.concatenate(parts)[:n]


def as_metrics(metrics: Any) -> list[Metric]:
    """Metrics from one function, several, or a dict of them by name. A loss from `objective` is called as a loss."""

    def one(fn: Any, name: str | None = None) -> Metric:
        if isinstance(fn, Metric):
            return metric(fn.fn, scope=fn.scope, maximize=fn.maximize, raw=fn.raw, name=name or fn.name)
        if isinstance(fn, Objective):
            return metric(fn.fn, scope=fn.scope, raw=True, name=name)
        plain = metric(fn, name=name)
        # In scikit-learn, the name tells which way is better.
        return replace(plain, maximize=takes_truth_first(fn) and metric(fn).name.endswith("_score"))

    if isinstance(metrics, Mapping):
        result = [one(fn, name) for name, fn in metrics.items()]
    elif isinstance(metrics, Iterable) and not isinstance(metrics, str):
        result = [one(fn) for fn in metrics]
    else:
        result = [] if metrics is None else [one(metrics)]
    names = ["loss"] + [each.name for each in result]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two entries of history would be called {name!r}. Rename one: jb.metric(fn, name=...).")
    return result


class Scorer:
    """Metrics on fixed rows, for one round after another. Use it inside `programs.precise`."""

    def __init__(
        self,
        metrics: list[Metric],
        link: Callable[..., Any] | None,
        targets: Targets,
        loss_kwargs: Mapping[str, Any],
        cluster: Cluster,
    ) -> None:
        self._metrics, self._link, self._targets, self._kwargs = metrics, link, targets, loss_kwargs
        self._compiled: dict[str, HostScores] = {}
        self._cluster = cluster
        self._all = joined(cluster.gather(targets)) if any(each.scope == "all" for each in metrics) else targets

    def __call__(self, raw: np.ndarray, params: Any) -> dict[str, float]:
        """``raw`` has the shape that `predict` gives it."""
        linked = raw
        if not all(each.raw for each in self._metrics):
            linked = apply_link(self._link, raw, self._targets.extras, {**self._kwargs, "params": params})
        return {each.name: self._one(each, raw if each.raw else linked, params) for each in self._metrics}

    def _one(self, each: Metric, pred: np.ndarray, params: Any) -> float:
        if each.scope == "all":
            return self._cluster.agreed(self._on_all(each, np.concatenate(self._cluster.gather(pred)), params))
        if each.name not in self._compiled:
            fn = each.fn if pred.ndim <= 2 else _reshaping(each.fn, pred.shape[1:])
            width = None if pred.ndim == 1 else int(np.prod(pred.shape[1:]))
            as_loss = Objective(fn, n_outputs=width, params=params, scope=each.scope)
            self._compiled[each.name] = HostScores(Loss(as_loss, self._targets, self._kwargs), 1, self._cluster)
        return mean_loss(self._compiled[each.name], pred, params)

    def _on_all(self, each: Metric, pred: np.ndarray, params: Any) -> float:
        targets, weight = self._all, row_weight(self._all)
        known = {**self._kwargs, **targets.extras, "weight": np.ones(len(pred)) if weight is None else weight}
        known |= {"iteration": 0} | ({} if params is None else {"params": params})
        if "key" in wanted(each.fn, 2, ["key"])[0]:  # making one compiles a program
            known["key"] = jax.random.key(0)
        leading = [pred, targets.y.copy()]  # a metric may write to them
        if takes_truth_first(each.fn):
            leading, known["sample_weight"] = leading[::-1], weight
        names = to_fill(f"metric {each.name}", each.fn, 2, known)
        result = each.fn(*leading, **{name: known[name] for name in names})
        value = np.asarray(result)
        if value.dtype.kind not in "fiub" or (value.size != 1 and value.shape != (len(pred),)):
            raise ValueError(f"The metric {each.name} must return one number, or one per row, not {result!r:.80}.")
        if value.shape == (len(pred),):
            return float(np.average(value, weights=weight))
        if weight is not None and "weight" not in names and "sample_weight" not in names:
            message = f"The metric {each.name} ignores the row weights. Give it an argument `weight`, or scope='row'."
            warnings.warn(message, stacklevel=2)
        return float(value.item())


def _reshaping(fn: Callable[..., Any], shape: tuple[int, ...]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def reshaped(pred: jax.Array, y: jax.Array, **named: Any) -> Any:
        return fn(pred.reshape(*pred.shape[:-1], *shape), y, **named)

    return reshaped


def mean_loss(scores: HostScores, raw: np.ndarray, params: Any) -> float:
    scores.reset(raw.reshape(len(raw), scores.loss.k))
    scores.context = scores.loss.context(params)
    return scores.value() / scores.divisor


def evaluate(
    objective: Objective | None,
    link: Callable[..., Any] | None,
    raw: np.ndarray,
    targets: Targets,
    metrics: Any,
    loss_kwargs: Mapping[str, Any],
    params: Any,
) -> dict[str, float]:
    """The loss, unless ``objective`` is None, and the metrics, as `history` records them."""
    rows = weighted_rows(targets)
    if rows is not None:
        raw, targets = raw[rows], targets.take(rows)
    with programs.precise():
        result = Scorer(as_metrics(metrics), link, targets, loss_kwargs, Cluster())(raw, params)
        if objective is None:
            return result
        return {"loss": mean_loss(HostScores(Loss(objective, targets, loss_kwargs), 1), raw, params), **result}
