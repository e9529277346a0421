"""Fill the arguments of a loss, a link or a metric by name."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

RESERVED = ("params", "mask", "where", "weight", "iteration", "key")


def wanted(fn: Callable[..., Any], n_leading: int, available: Collection[str]) -> tuple[list[str], list[str]]:
    """Sort the arguments of ``fn`` after the first ``n_leading`` into those to fill and those that lack a value.

    A ``**kwargs`` takes every available name but the reserved ones.
    """
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # a builtin, such as np.exp
        return [], []
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = positional[n_leading:] + [p for p in parameters if p.kind == p.KEYWORD_ONLY]
    filled = [p.name for p in named if p.name in available]
    if any(p.kind == p.VAR_KEYWORD for p in parameters):
        filled += [name for name in available if name not in RESERVED and name not in filled]
    return filled, [p.name for p in named if p.name not in available and p.default is p.empty]
