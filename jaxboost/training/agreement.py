"""Check that the processes of a distributed fit were all asked for the same thing."""

from dataclasses import fields
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.dataset import Dataset
from jaxboost.objectives.spec import Objective
from jaxboost.training.settings import Settings

_OWN = ("callbacks", "verbose", "n_jobs")  # each process may choose these


def _described(value: Any) -> str:
    """What can be compared of a setting: functions by name, and arrays by their contents."""

    def leaf(value: Any) -> Any:
        if hasattr(value, "n_estimators"):
            return value.n_estimators, value.base.tolist()
        if callable(value):
            return getattr(value, "name", None) or getattr(value, "__name__", "a function")
        return sorted(value, key=repr) if isinstance(value, set) else np.asarray(value).tolist()

    return repr(jax.tree.map(leaf, value))


def require_agreement(cluster: Cluster, objective: Objective, settings: Settings, data: Dataset, more: Any) -> None:
    """``more`` describes the validation rows or the folds."""
    if cluster.size == 1:
        return
    if objective.scope == "all":
        raise ValueError(
            'A loss with scope="all" needs every row at once, so it cannot be used with distributed=True. '
            'Train in one process, or write it with scope="group" and keep each group in one process.'
        )
    targets = data.targets
    facts = {field.name: getattr(settings, field.name) for field in fields(settings) if field.name not in _OWN}
    facts["device"] = settings.device if isinstance(settings.device, str) else "a JAX device"
    if callable(settings.learning_rate):
        facts["learning_rate"] = [float(settings.learning_rate(step)) for step in (0, 10, 100, 1000)]
    facts |= {f"the loss's {name}": getattr(objective, name) for name in ("name", "n_outputs", "scope", "params")}
    facts |= {"valid or folds": more, "the shape of a row of y": targets.y.shape[1:], "extras": sorted(targets.extras)}
    facts |= {f"having {name}": getattr(targets, name) is not None for name in ("weight", "group", "group_weight")}
    first, *others = cluster.gather({name: _described(value) for name, value in facts.items()})
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if theirs[name] != first[name]:
                raise ValueError(
                    f"The processes disagree on {name}: process 0 has {first[name]:.200}, and process {rank} has "
                    f"{theirs[name]:.200}. Give every process the same loss, settings and kinds of column."
                )
    seen: set[Any] = set()
    own = [] if data.group_ids is None else [data.group_ids[code] for code in np.unique(data.group)]
    for ids in cluster.gather(own):
        if shared := seen.intersection(ids):
            raise ValueError(f"The group {min(shared, key=repr)!r} has rows in several processes. Keep it in one.")
        seen.update(ids)
