"""Links that a model file stores by name, and that `predict` runs in NumPy, without JAX."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Link = TypeVar("Link", bound=Callable[..., Any])

_BY_NAME: dict[str, Callable[..., Any]] = {}


def stored_link(link: Link) -> Link:
    """Register a link under its function's name, which then belongs to the file format and must not change.

    It must take one row or a batch (outputs are the last axis), and compute with ``raw.__array_namespace__()``,
    so that the same code runs on NumPy and JAX arrays.
    """
    _BY_NAME[link.__name__] = link
    return link


@stored_link
def exp(raw: Any) -> Any:
    return raw.__array_namespace__().exp(raw)


@stored_link
def softplus(raw: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return raw.__array_namespace__().logaddexp(raw, 0.0)


@stored_link
def sigmoid(raw: Any) -> Any:
    return 1 / (1 + exp(raw.__array_namespace__().minimum(-raw, 700.0)))


@stored_link
def softmax(raw: Any) -> Any:
    powers = exp(raw - raw.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


_USUAL = (
    (jnp.exp, exp),
    (np.exp, exp),
    (jax.nn.softplus, softplus),
    (jax.nn.sigmoid, sigmoid),
    (jax.lax.logistic, sigmoid),
    (jax.nn.softmax, softmax),
)


def our_twin(link: Any) -> Any:
    """Our version of a usual link, or else ``link``. A copy of a JAX function is a new one; ours is not."""
    return next((ours for usual, ours in _USUAL if link is usual), link)


def link_name(link: Callable[..., Any]) -> str | None:
    """The name under which ``link`` is stored, or None if it is the user's own."""
    link = our_twin(link)
    return next((name for name, known in _BY_NAME.items() if known is link), None)


def link_named(name: str) -> Callable[..., Any] | None:
    return _BY_NAME.get(name)
