"""What a user says about a loss or a metric, beyond the function itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from jaxboost.objectives.links import our_twin

MAX_OUTPUTS = 1024
SCOPES = ("row", "group", "all")


def _name_of(fn: Any) -> str:
    return _name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


def _check(kind: str, fn: object, scope: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"A {kind} must be a function {kind}(pred, y), but got {type(fn).__name__} {fn!r:.60}. "
            "Write one with jax.numpy, or take one from jaxboost.losses or optax."
        )
    if scope not in SCOPES:
        raise ValueError(f"scope must be one of {SCOPES}, but it is {scope!r}.")


def _check_learnable(params: Any, optimizer: Any) -> None:
    leaves = jax.tree.leaves(params)
    if params is not None and not (leaves and all(isinstance(p, Real | np.ndarray | jax.Array) for p in leaves)):
        raise ValueError(
            f"params must hold numbers or arrays and nothing else, but it is {params!r:.80}. "
            "Let the loss capture the rest, or pass it in loss_kwargs."
        )
    if optimizer is not None and params is None:
        raise ValueError("An optimizer was given, but no params for it to learn. Pass their start values as params.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must come from optax, as optax.adam(0.01) does, but it is {optimizer!r:.80}.")


@dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """A loss and what its signature cannot say. Made by `objective`; calling it calls the loss."""

    fn: Callable[..., Any]
    n_outputs: int | None = None  # None: pred is a scalar
    outputs: tuple[str, ...] | None = None
    link: Callable[..., Any] | None = None
    params: Any = None
    optimizer: Any = None
    scope: str = "row"

    def __post_init__(self) -> None:
        _check("loss", self.fn, self.scope)
        k = self.n_outputs
        if k is not None and (isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= int(k) <= MAX_OUTPUTS):
            raise ValueError(f"n_outputs must be a whole number from 1 to {MAX_OUTPUTS}, but it is {k!r}.")
        if self.outputs is not None and not len(self.outputs) == len(set(self.outputs)) == k:
            raise ValueError(f"outputs must hold {k} different names, one per output, but it is {self.outputs!r}.")
        if self.link is not None and not callable(self.link):
            raise TypeError(f"link must be a function of the raw score, such as jnp.exp, but it is {self.link!r}.")
        _check_learnable(self.params, self.optimizer)
        object.__setattr__(self, "link", our_twin(self.link))
        object.__setattr__(self, "__doc__", self.fn.__doc__)

    @property
    def name(self) -> str:
        return _name_of(self.fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Objective({self.name}, n_outputs={self.n_outputs}, scope={self.scope!r})"


def objective(
    fn: Callable[..., Any] | None = None,
    *,
    n_outputs: int | None = None,
    outputs: Sequence[str] | None = None,
    link: Callable[..., Any] | None = None,
    params: Any = None,
    optimizer: Any = None,
    scope: str | None = None,
) -> Any:
    """Describe a loss. Use it as a decorator or a call; on an `Objective` it changes only what is given.

    Args:
        fn: the loss, ``fn(pred, y, ...)``.
        n_outputs: ``pred`` has this many entries. Without it or ``outputs``, ``pred`` is a scalar.
        outputs: the names of those entries.
        link: one row's raw score to what ``predict`` returns. The loss always gets the raw score.
        params: start values of the loss's own learnable parameters, as a pytree.
        optimizer: an optax optimizer for ``params``.
        scope: ``"row"`` (the default), ``"group"`` or ``"all"``: the rows that one call of the loss gets.
    """
    if isinstance(outputs, str):
        raise TypeError(f"outputs must be a sequence of names, such as ({outputs!r},), not one string.")
    if outputs is not None:
        outputs, n_outputs = tuple(outputs), len(outputs) if n_outputs is None else n_outputs
    options = dict(n_outputs=n_outputs, outputs=outputs, link=link, params=params, optimizer=optimizer, scope=scope)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if fn is None:
        return functools.partial(objective, **given)
    if isinstance(fn, Objective):
        return replace(fn, **given) if given else fn
    return Objective(fn, **given)


@dataclass(frozen=True, eq=False)
class Metric:
    """A function to record after each round, and how to call it. Made by `metric`."""

    fn: Callable[..., Any]
    scope: str
    maximize: bool
    raw: bool
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


def metric(
    fn: Callable[..., Any] | None = None,
    *,
    scope: str = "all",
    maximize: bool = False,
    raw: bool = False,
    name: str | None = None,
) -> Any:
    """Describe a metric ``fn(pred, y, ...)``. Use it as a decorator or a call.

    Args:
        fn: the metric. With ``scope="all"`` it gets NumPy arrays and may use any library; otherwise it must be JAX.
            One whose first argument is ``y_true``, as in scikit-learn, gets ``(y, pred, sample_weight=)``.
        scope: the rows that one call gets. Values for rows or groups are averaged with their weights.
        maximize: whether larger is better.
        raw: pass raw scores, not what ``predict`` returns.
        name: its key in ``history``. Default: the function's name.
    """
    if fn is None:
        return functools.partial(metric, scope=scope, maximize=maximize, raw=raw, name=name)
    _check("metric", fn, scope)
    fn = fn.fn if isinstance(fn, Objective | Metric) else fn
    return Metric(fn, scope, maximize, raw, name or _name_of(fn))
