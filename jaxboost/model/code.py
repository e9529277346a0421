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
from jaxboost.objectives.links import link_name, our_twin
from jaxboost.objectives.scoring import apply_link
from jaxboost.threads import spread, thread_count

PART_SIZE = 16_000  # scores


class Code:
    """Holds an object that may contain lambdas, and unpickles it only on first use.

    In a forked process, a large JAX array that is unpickled never arrives, and whatever reads it waits for ever. So
    `predict` hands a `Code` to `call_with_jax` unopened, and an opened one is pickled as the bytes that it came from.
    """

    def __init__(self, value: Any, pickled: bytes | None = None) -> None:
        self._pickled = pickled
        if pickled is None:
            self.value = value

    @functools.cached_property
    def value(self) -> Any:
        return pickle.loads(self._pickled or b"")

    def __reduce__(self) -> tuple:
        import cloudpickle

        return Code, (None, self._pickled or cloudpickle.dumps(self.value))


class HeldLink:
    """A model's link: the user's ``own``, or else a ``plain`` one, which needs no JAX and may be None or missing."""

    def __init__(self, link: Any) -> None:
        is_plain = link is None or isinstance(link, MissingLink) or link_name(link) is not None
        self.plain: Any = our_twin(link) if is_plain else None
        self.own = None if is_plain else Code(link)

    @property
    def value(self) -> Any:
        return self.plain if self.own is None else self.own.value

    @functools.cached_property
    def direct(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """The link, if it runs in NumPy on raw scores alone. Matching arguments costs more than predicting a row."""
        alone = self.plain and link_name(self.plain) and len(inspect.signature(self.plain).parameters) == 1
        return np.errstate(over="ignore")(self.plain) if alone else None

    def apply(
        self, raw: np.ndarray, extras: dict[str, np.ndarray], loss_kwargs: Code, params: Any, n_jobs: int | None
    ) -> np.ndarray:
        if self.own is not None:
            return call_with_jax(self._apply, raw, extras, loss_kwargs, params)
        if self.plain is None:
            return raw
        if direct := self.direct:
            return direct(raw) if raw.size <= 2 * PART_SIZE else _in_parts(direct, raw, n_jobs)
        if isinstance(self.plain, MissingLink):
            self.plain()
        return self._apply(raw, extras, loss_kwargs, params)

    def _apply(self, raw: np.ndarray, extras: dict[str, np.ndarray], loss_kwargs: Code, params: Any) -> np.ndarray:
        return apply_link(self.value, raw, extras, loss_kwargs.value | {"params": params})

    def __getstate__(self) -> dict[str, Any]:
        return {"plain": self.plain, "own": self.own}


def _in_parts(link: Callable[[np.ndarray], np.ndarray], raw: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """``link(raw)`` in threads, on parts that are small enough for NumPy's temporaries to stay in the cache."""
    example, size = link(raw[:1]), max(1, PART_SIZE // raw[0].size)
    result = np.empty((len(raw), *example.shape[1:]), example.dtype)

    def fill(part: int) -> None:
        rows = slice(part * size, (part + 1) * size)
        result[rows] = link(raw[rows])

    spread(fill, -(-len(raw) // size), thread_count(n_jobs))
    return result


def require_read(extras: Collection[str], link: HeldLink, objective: Code) -> None:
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
