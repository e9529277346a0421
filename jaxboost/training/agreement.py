"""Check that the processes of a distributed fit were all asked for the same thing."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.dataset import Dataset
from jaxboost.data.values import Level
from jaxboost.model.model import Model
from jaxboost.objectives.spec import Metric, Objective
from jaxboost.training.settings import Settings

_OWN = ("callbacks", "verbose", "n_jobs")  # each process may choose these


def require_agreement(
    cluster: Cluster, objective: Objective, settings: Settings, data: Dataset, valid: Dataset | None, n_folds: int
) -> None:
    if cluster.size == 1:
        return
    if objective.scope == "all":
        raise ValueError(
            'A loss with scope="all" needs every row at once, so it cannot be used with distributed=True. '
            'Train in one process, or write it with scope="group" and keep each group in one process.'
        )
    facts = {field.name: getattr(settings, field.name) for field in fields(settings) if field.name not in _OWN}
    facts["device"] = settings.device if isinstance(settings.device, str) else "a JAX device"
    for name in ("name", "n_outputs", "scope", "params", "link"):
        facts[f"the loss's {name}"] = getattr(objective, name)
    facts |= {"having valid": valid is not None, "the number of folds": n_folds}
    tables = {"": data} if valid is None else {"": data, " in valid": valid}
    for where, table in tables.items():
        facts |= {f"the shape of a row of y{where}": table.y.shape[1:], f"extras{where}": sorted(table.extras)}
        for name in ("weight", "offset", "group", "group_weight", "cluster"):
            facts[f"having {name}{where}"] = getattr(table, name) is not None
    first, *others = cluster.gather({name: _described(value) for name, value in facts.items()})
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if theirs[name] != first[name]:
                raise ValueError(
                    f"The processes disagree on {name}: process 0 has {first[name]:.200}, and process {rank} has "
                    f"{theirs[name]:.200}. Give every process the same loss, settings and kinds of column."
                )
    for where, table in tables.items():
        _require_unsplit(cluster, table.group, table.group_ids, "group", where)
    if any(cluster.gather(data.cluster_ids is not data.group_ids)):  # each process deals its own clusters to the folds
        _require_unsplit(cluster, data.cluster, data.cluster_ids, "cluster")


def _require_unsplit(cluster: Cluster, codes: Any, ids: list[Level] | None, kind: str, where: str = "") -> None:
    seen: set[Level] = set()
    for theirs in cluster.gather([] if ids is None else [ids[code] for code in np.unique(codes)]):
        if shared := seen.intersection(theirs):
            example = min(shared, key=repr)
            raise ValueError(f"The {kind} {example!r}{where} has rows in several processes. Keep it in one.")
        seen.update(theirs)


def _described(value: Any) -> str:
    """What can be compared of a setting: functions by name, arrays by their contents, and no object by its address."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{key}: {_described(item)}' for key, item in value.items()))}}}"
    if isinstance(value, list | tuple | set):
        parts = map(_described, value)
        return f"[{', '.join(sorted(parts) if isinstance(value, set) else parts)}]"
    if isinstance(value, Model):
        return _summary(value)
    if isinstance(value, Metric):
        return f"{value.name} with scope={value.scope}, maximize={value.maximize} and raw={value.raw}"
    if callable(value):
        return getattr(value, "name", None) or getattr(value, "__name__", "a function")
    return re.sub(r" at 0x\w+", "", repr(np.asarray(value).tolist()))


def _summary(model: Model) -> str:
    """The last bits of its numbers are left out, in which the checkpoints of unlike machines may differ."""
    forest, schema = model.forest, model.schema
    checksum = zlib.crc32(repr((schema.names, schema.kinds, sorted(schema.categories.items()))).encode())
    for array in (forest.left, forest.feature, forest.threshold, forest.missing_left, forest.category_words):
        checksum = zlib.crc32(array.tobytes(), checksum)
    size = sum(np.abs(numbers).sum() for numbers in (forest.value, model.base, *jax.tree.leaves(model.params)))
    return f"{model.n_estimators} rounds with splits {checksum:08x} and values that sum to {size:.8g}"
