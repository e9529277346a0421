"""From settings by name to the kinds of tree that each round grows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.learner.interface import TreeSpec
from jaxboost.objectives.spec import Objective
from jaxboost.training.settings import MAX_DEPTH, Settings

_PER_OUTPUT = (
    "features",
    "monotone_constraints",
    "interaction_constraints",
    "max_depth",
    "max_leaves",
    "min_samples_leaf",
    "colsample_bytree",
    "colsample_bynode",
)


def tree_kinds(
    objective: Objective, settings: Settings, schema: Schema, apart: tuple[int, ...] = ()
) -> list[tuple[np.ndarray, TreeSpec]]:
    """The outputs that share a tree, and that tree's settings. The booster sets the kind of Hessian.

    The outputs in ``apart`` share no tree with the others.
    """
    k = objective.n_outputs or 1
    own = {_output_index(objective, key): _checked(key, value) for key, value in (settings.per_output or {}).items()}
    if len(own) < len(settings.per_output or {}):
        raise ValueError("per_output has an output twice, by name and by position. Merge the two entries.")
    common = _fields({}, settings, schema)
    kinds: list[tuple[list[int], dict[str, Any]]] = []
    for output in range(k):
        fields = _fields(own[output], settings, schema) if output in own else common
        for outputs, other in kinds:
            is_alike = fields is other or all(np.array_equal(fields[name], other[name]) for name in fields)
            if is_alike and (output in apart) == (outputs[0] in apart):
                outputs.append(output)
                break
        else:
            kinds.append(([output], fields))
    return [(np.array(outputs), TreeSpec(n_outputs=len(outputs), **fields)) for outputs, fields in kinds]


def _output_index(objective: Objective, key: Any) -> int:
    names, k = objective.outputs or (), objective.n_outputs or 1
    if key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and 0 <= key < k:
        return int(key)
    known = f"{list(names)}" if names else f"0 to {k - 1}; name them with jb.objective(outputs=...)"
    raise ValueError(f"per_output has the key {key!r}, but the loss's outputs are {known}.")


def _checked(output: Any, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not set(given) <= set(_PER_OUTPUT):
        raise ValueError(f"per_output[{output!r}] must be a dict with keys among {_PER_OUTPUT}, but it is {given!r}.")
    Settings.of({name: value for name, value in given.items() if name != "features"})
    return given


def _fields(own: Mapping[str, Any], settings: Settings, schema: Schema) -> dict[str, Any]:
    chosen: dict[str, Any] = {
        name: own[name] if own.get(name) is not None else getattr(settings, name, None) for name in _PER_OUTPUT
    }
    features, depth = chosen.pop("features"), chosen.pop("max_depth")
    monotone, interactions = chosen.pop("monotone_constraints"), chosen.pop("interaction_constraints")
    return chosen | {
        "max_depth": depth if depth > 0 else MAX_DEPTH,
        "features": None if features is None else _mask("features", features, schema),
        "monotone": None if monotone is None else _monotone(monotone, schema),
        "interactions": None if interactions is None else _interactions(interactions, schema),
        "split_noise": settings.split_noise,
        "random_thresholds": settings.random_thresholds,
        "center_thresholds": settings.step != "newton",
    }


def _mask(setting: str, columns: Any, schema: Schema) -> np.ndarray:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise ValueError(f"{setting} needs a list of column names or positions, but got {columns!r}.")
    mask = np.zeros(schema.n_features, bool)
    mask[[schema.index(column) for column in columns]] = True
    return mask


def _monotone(given: Any, schema: Schema) -> np.ndarray | None:
    if isinstance(given, Mapping):
        by_position = {schema.index(column): sign for column, sign in given.items()}
    elif np.shape(given) == (schema.n_features,):
        by_position = dict(enumerate(given))
    else:
        raise ValueError(
            "monotone_constraints must be a dict from columns to 1 or -1, or a list with an entry for each of the "
            f"{schema.n_features} columns, but it is {given!r}."
        )
    signs = np.zeros(schema.n_features, np.int8)
    for j, sign in by_position.items():
        if sign not in (-1, 0, 1):
            raise ValueError(f"monotone_constraints for {schema.labels[j]!r} must be 1, -1 or 0, not {sign!r}.")
        if sign and schema.is_categorical[j]:
            raise ValueError(
                f"monotone_constraints names {schema.labels[j]!r}, which is categorical and so has no order. "
                "Give that column as numbers."
            )
        signs[j] = sign
    return signs if signs.any() else None


def _interactions(given: Any, schema: Schema) -> np.ndarray | None:
    """A column in no set may be split on, but only on its own."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ValueError(f"interaction_constraints must be a list of lists of columns, but it is {given!r}.")
    sets = [_mask("Each set in interaction_constraints", columns, schema) for columns in given]
    if not sets:
        return None
    alone = np.flatnonzero(~np.any(sets, axis=0))
    return np.vstack([*sets, alone[:, None] == np.arange(schema.n_features)])
