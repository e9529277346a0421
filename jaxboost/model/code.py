"""The user's functions inside a model: how they are pickled, and what stands in for a link that a file left out."""

import pickle
from dataclasses import dataclass
from typing import Any

from jaxboost.objectives.links import link_name, link_named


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
        return Code, (None, pickled or cloudpickle.dumps(value))


def hold_link(link: Any) -> Code:
    """A link that has a name is held as our own function, which pickles by that name and needs no JAX."""
    name = None if link is None else link_name(link)
    return Code(link if name is None else link_named(name))


@dataclass(frozen=True)
class MissingLink:
    """The place of a user's own link, in a model that was loaded without it."""

    name: str

    def __call__(self, *_: object) -> Any:
        raise ValueError(
            f"This model was trained with its own link function ({self.name!r}), and a model file holds no code. "
            "Pass the function again, as in jaxboost.load(path, link=my_link), or ask for raw scores with raw=True."
        )
