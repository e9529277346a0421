"""Save a model as data alone, and load it again. See docs/model-file.md."""

import contextlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxboost.losses  # noqa: F401  (registers the catalogue's links)
from jaxboost.data.schema import Schema
from jaxboost.model.atomic import PathLike, write_atomically
from jaxboost.model.code import MissingLink
from jaxboost.model.container import is_data, pack, record, unpack
from jaxboost.model.forest import DTYPES, Forest
from jaxboost.model.invariants import check_forest, require
from jaxboost.model.model import Model
from jaxboost.objectives.arguments import wanted
from jaxboost.objectives.links import link_name, link_named
from jaxboost.objectives.spec import Objective

NONE = type(None)
FIELDS = {
    "forest": dict,
    "schema": dict,
    "base": np.ndarray,
    "scalar": bool,
    "outputs": (tuple, NONE),
    "link": (dict, NONE),
    "loss_kwargs": dict,
    "params": object,
    "history": dict,
    "best_iteration": (int, np.integer, NONE),
    "best_score": (float, np.floating, NONE),
    "state": dict,
}


def save(model: Model, path: PathLike) -> None:
    check_forest(model.forest, model.schema.is_categorical)
    data = {name: getattr(model, name) for name in FIELDS} | {
        "forest": {name: getattr(model.forest, name) for name in DTYPES},
        "schema": model.schema.to_json(),
        "link": _describe(model.link),
        "loss_kwargs": _storable_kwargs(model),
        "params": _plain(model.params),
    }
    write_atomically(path, pack(data))


def load(path: PathLike, link: Callable[..., Any] | None = None) -> Model:
    """Read a model that `Model.save` wrote. No code is run, and a damaged file is a ValueError.

    Args:
        path: the file.
        link: the model's link, if it was the user's own function; or the whole loss, as an `Objective`.
    """
    if link is not None and not callable(link):
        raise TypeError(f"link must be the function that the model was trained with, but it is {link!r}.")
    with open(os.fspath(path), "rb") as file:
        try:
            fields = _checked(unpack(file))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"Cannot load {os.fspath(path)!r}: {str(error).rstrip('.')}.") from None
    if isinstance(link, Objective):
        return Model(**fields).with_loss(link)
    return Model(**fields if link is None else fields | {"link": link})


def _describe(link: Any) -> dict[str, Any] | None:
    if link is None:
        return None
    if name := link_name(link):
        return {"name": name, "stored": True}
    name = link.name if isinstance(link, MissingLink) else getattr(link, "__name__", type(link).__name__)
    return {"name": name, "stored": False}


def _storable_kwargs(model: Model) -> dict[str, Any]:
    kept = {name: value for name, value in model.loss_kwargs.items() if is_data(value)}
    if model.link is not None and (lost := wanted(model.link, 1, model.loss_kwargs.keys() - kept.keys())[0]):
        warnings.warn(
            f"The link takes the loss_kwargs {lost}, which are not data and stay out of the file. "
            "Bind them to the link that you pass to load, or pickle the model.",
            stacklevel=4,
        )
    return kept


def _plain(node: Any) -> Any:
    """A pytree with the same leaves in the same order, and a record or a tuple in place of each custom node."""
    if node is None or isinstance(node, np.ndarray):
        return node
    if type(node) is dict:
        return {key: _plain(child) for key, child in node.items()}
    children = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]
    values = [_plain(child) for _, child in children]
    if type(node) in (list, tuple):
        return type(node)(values)
    with contextlib.suppress(AttributeError, ValueError):  # the children have no names that suit a record
        return record({path[0].name: value for (path, _), value in zip(children, values)})
    return tuple(values)


def _checked(data: Any) -> dict[str, Any]:
    """The arguments of `Model`, from a file's content. A checksum proves nothing about what wrote the file."""
    require(isinstance(data, dict) and data.keys() == FIELDS.keys(), f"it must have the fields {list(FIELDS)}")
    for name, kind in FIELDS.items():
        require(isinstance(data[name], kind), f"its field {name} has the wrong type")  # type: ignore[arg-type]
    require(data["forest"].keys() == DTYPES.keys(), f"its forest must have the arrays {list(DTYPES)}")
    forest, schema = Forest(**data["forest"]), Schema.from_json(data["schema"])
    check_forest(forest, schema.is_categorical)
    base, outputs, n_outputs = data["base"], data["outputs"], forest.n_outputs
    fits = base.dtype == np.float64 and base.shape == (n_outputs,)
    require(fits and np.isfinite(base), "base needs a finite number for each output")
    require(n_outputs == 1 or not data["scalar"], "a scalar model has one output")
    require(outputs is None or len(outputs) == n_outputs, "outputs needs a name for each output")
    require(all(isinstance(name, str) for name in data["loss_kwargs"]), "loss_kwargs must have names")
    for leaf in jax.tree.leaves(data["params"]):
        fits = isinstance(leaf, np.ndarray) and leaf.shape[:1] == (forest.n_rounds + 1,)
        require(fits, "params need an entry for the start and for each round")
    for curves in data["history"].values():
        fits = isinstance(curves, dict) and all(isinstance(curve, list) for curve in curves.values())
        require(fits, "history must hold lists, by data set and name")
    return data | {"forest": forest, "schema": schema, "link": _find_link(data["link"])}


def _find_link(description: dict[str, Any] | None) -> Callable[..., Any] | None:
    match description:
        case None:
            return None
        case {"name": str(name), "stored": False}:
            return MissingLink(name)
        case {"name": str(name), "stored": True} if link := link_named(name):
            return link
    raise ValueError(f"its link {description!r:.80} is unknown to this version. Upgrade jaxboost")
