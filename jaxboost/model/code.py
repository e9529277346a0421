"""The user's functions inside a model: how they are pickled, and what stands in for a link that a file left out."""

import functools
import inspect
import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.model.forks import call_with_jax
from jaxboost.objectives.arguments import wanted
from jaxboost.objectives.links import link_name, link_named
from jaxboost.objectives.scoring import apply_link
from jaxboost.threads import spread, thread_count

PART_SIZE = 16_000  # scores


class Code:
    """Holds an object that may contain lambdas, and unpickles it only on first use.

    Unpickling a function that captured a JAX array calls JAX, which can hang in a forked process that only predicts.
    """

    def __init__(self, value: Any, pickled: bytes | None = None) -> None:
        self._held = value, pickled

    @property
    def value(self) -> Any:
        value, pickled = self._held
        if pickled is not None:
            value = pickle.loads(pickled)
            self._held = value, None
        return value

    def __reduce__(self) -> tuple:
        import cloudpickle

        value, pickled = self._held
        return type(self), (None, pickled or cloudpickle.dumps(value))


class HeldLink(Code):
    """A model's link, or None."""

    @classmethod
    def of(cls, link: Any) -> "HeldLink":
        """A link that has a name is held as our own function, which pickles by that name and needs no JAX."""
        name = None if link is None else link_name(link)
        return cls(link if name is None else link_named(name))

    @functools.cached_property
    def direct(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """The link, if it runs in NumPy on raw scores alone. Matching arguments costs more than predicting a row."""
        alone = link_name(self.value) and len(inspect.signature(self.value).parameters) == 1
        return np.errstate(over="ignore")(self.value) if alone else None

    def apply(
        self, raw: np.ndarray, extras: dict[str, np.ndarray], constants: dict[str, Any], n_jobs: int | None
    ) -> np.ndarray:
        link = self.value
        if link is None:
            return raw
        if direct := self.direct:
            return direct(raw) if raw.size <= 2 * PART_SIZE else _in_parts(direct, raw, n_jobs)
        if isinstance(link, MissingLink):
            link()
        if link_name(link):
            return apply_link(link, raw, extras, constants)
        return call_with_jax(apply_link, link, raw, extras, constants)


def _in_parts(link: Callable[[np.ndarray], np.ndarray], raw: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """``link(raw)`` in threads, on parts that are small enough for NumPy's temporaries to stay in the cache."""
    example, size = link(raw[:1]), max(1, PART_SIZE // raw[0].size)
    result = np.empty((len(raw), *example.shape[1:]), example.dtype)

    def fill(part: int) -> None:
        rows = slice(part * size, (part + 1) * size)
        result[rows] = link(raw[rows])

    spread(fill, -(-len(raw) // size), thread_count(n_jobs))
    return result


def require_read(extras: Collection[str], link: Code, objective: Code) -> None:
    """Refuse an extra that neither the link nor the loss takes, where the loss is known: it is probably misspelt."""
    unread = set(extras) - set(wanted(link.value, 1, extras)[0] if link.value else ())
    if unread and objective.value and (unread := unread - set(wanted(objective.value.fn, 2, extras)[0])):
        raise ValueError(
            f"extras has the key {min(unread)!r}, but neither the link nor the loss has an argument of that name. "
            "Correct the name, or remove the key."
        )


@dataclass(frozen=True)
class MissingLink:
    """The place of a user's own link, in a model that was loaded without it."""

    name: str

    def __call__(self, *_: object) -> Any:
        raise ValueError(
            f"This model was trained with its own link function ({self.name!r}), and a model file holds no code. "
            "Pass the function again, as in jaxboost.load(path, link=my_link), or ask for raw scores with raw=True."
        )
