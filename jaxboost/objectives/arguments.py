"""Fill the arguments of a loss, a link or a metric by name."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxboost.data.targets import Targets
from jaxboost.objectives.spec import Metric, Objective
from jaxboost.objectives.trace_errors import LossError

RESERVED = ("params", "mask", "where", "weight", "iteration", "key")


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # a builtin, such as np.exp
        return []


def takes_truth_first(fn: Callable[..., Any]) -> bool:
    """Whether ``fn`` names its first argument as scikit-learn and Keras do."""
    return [p.name for p in _parameters(fn)[:1]] == ["y_true"]


def wanted(fn: Callable[..., Any], n_leading: int, available: Collection[str]) -> tuple[list[str], list[str]]:
    """Sort the arguments of ``fn`` after the first ``n_leading`` into those to fill and those that lack a value.

    A ``**kwargs`` takes every available name but the reserved ones.
    """
    parameters = _parameters(fn)
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = positional[n_leading:] + [p for p in parameters if p.kind == p.KEYWORD_ONLY]
    filled = [p.name for p in named if p.name in available]
    if any(p.kind == p.VAR_KEYWORD for p in parameters):
        filled += [name for name in available if name not in RESERVED and name not in filled]
    return filled, [p.name for p in named if p.name not in available and p.default is p.empty]


_SOURCES = {
    "params": "Give its start value with jb.objective(params=...).",
    "mask": 'Only a function with scope="group" gets it.',
    "where": 'Only a function with scope="group" gets it.',
    "weight": "In row scope jaxboost applies the weights itself: remove the argument.",
}


def to_fill(role: str, fn: Callable[..., Any], n_leading: int, available: Collection[str]) -> list[str]:
    """The names to pass to ``fn``, or an error for an argument that has no value."""
    filled, lacking = wanted(fn, n_leading, available)
    try:
        inspect.signature(fn).bind_partial(*[None] * n_leading)
    except TypeError:
        raise TypeError(
            f"The {role} must take {'(pred, y)' if n_leading == 2 else 'the raw score'} first. "
            "If it makes a loss, as jb.losses.softmax(n_classes) does, call it and pass the result."
        ) from None
    except ValueError:  # a builtin
        pass
    if lacking:
        name = lacking[0]
        remedy = f"Pass a per-row column as extras={{{name!r}: ...}}, or a constant as loss_kwargs={{{name!r}: ...}}."
        raise LossError(f"The {role} needs the argument {name!r}, which was not given. {_SOURCES.get(name, remedy)}")
    return filled


def loss_arguments(objective: Objective, targets: Targets, loss_kwargs: Mapping[str, Any]) -> list[str]:
    """The names to pass to a loss after ``pred`` and ``y``."""
    scope, role = objective.scope, f"function {objective.name}"
    available = [*targets.extras, *loss_kwargs, "iteration", "key"]
    available += ["params"] * (objective.params is not None)
    available += {"row": [], "group": ["weight", "mask", "where"], "all": ["weight"]}[scope]
    names = to_fill(role, objective.fn, 2, available)
    if takes_truth_first(objective.fn):
        message = f"The {role} is called with the prediction first, as (pred, y), but its first argument is y_true."
        warnings.warn(message, stacklevel=2)
    if scope == "group" and targets.group is None:
        raise LossError(f'The {role} has scope="group", but the rows have no groups. Pass jb.Dataset(..., group=ids).')
    if scope == "group" and "mask" not in names and "where" not in names:
        raise LossError(
            f'The {role} has scope="group", so it gets groups padded to a common size. '
            "Add an argument `mask` (or `where`), and leave out the rows where it is False."
        )
    weighted = targets.weight is not None or (scope == "all" and targets.group_weight is not None)
    if scope != "row" and weighted and "weight" not in names:
        raise LossError(
            f'The rows have weights, but the {role} has scope="{scope}" and no argument `weight`, so it would '
            "ignore them. Add that argument and apply it, or drop the weights."
        )
    return names


def require_all_used(
    objective: Objective, metrics: Sequence[Metric], extras: Collection[str], loss_kwargs: Collection[str]
) -> None:
    """Refuse an extra or a hyper-parameter that nothing reads: its name is probably misspelt."""
    available = [*extras, *loss_kwargs, "params"]
    readers = [(objective.fn, 2), *((metric.fn, 2) for metric in metrics)]
    readers += [(objective.link, 1)] if objective.link else []
    used = {name for fn, n_leading in readers for name in wanted(fn, n_leading, available)[0]}
    for source, names in (("extras", extras), ("loss_kwargs", loss_kwargs)):
        for name in names:
            if name in RESERVED:
                raise ValueError(f"{source} has the key {name!r}, an argument that jaxboost fills itself. Rename it.")
            if name in extras and name in loss_kwargs:
                raise ValueError(f"{name!r} is in both extras and loss_kwargs. Keep it in one of them.")
            if name not in used:
                raise ValueError(
                    f"{source} has the key {name!r}, but neither the loss {objective.name}, its link nor a metric has "
                    "an argument of that name. Correct the name, add the argument, or remove the key."
                )
    if objective.params is not None and "params" not in used:
        raise ValueError(f"The objective has params, but the loss {objective.name} has no argument `params`. Add it.")
