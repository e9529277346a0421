"""The rules of `Forest`, executable. Kernels check no bounds, so a forest from a file must pass these first."""

import numpy as np

from jaxboost.data.schema import MAX_LEVELS
from jaxboost.model.forest import DTYPES, NODE_FIELDS, Forest
from jaxboost.objectives.spec import MAX_OUTPUTS

MAX_NODES = 2**31 - 1
MAX_WORDS = MAX_LEVELS // 32 + 1  # of one node


def require(condition: object, rule: str) -> None:
    if not np.all(condition):  # type: ignore[call-overload]
        raise ValueError(rule)


def check_forest(forest: Forest, is_categorical: np.ndarray) -> None:
    """Raise a ValueError that names the first broken rule. ``is_categorical`` has an entry for each feature."""
    _check_shapes(forest)
    split, tree = forest.is_split, forest.tree_of_node
    position = np.arange(len(split)) - forest.roots[tree]
    size = np.diff(forest.tree_offsets)[tree]
    for child in (forest.left, forest.right):
        within = np.where(split, (position < child) & (child < size), child == -1)
        require(within, "a node needs no children, or two that come after it in its tree")
    children = forest.children()[split]
    require(np.bincount(children.ravel(), minlength=len(split)) == (position > 0), "a node needs exactly one parent")

    feature, n_words = forest.feature, np.diff(forest.category_offsets)
    known = np.where(split, (feature >= 0) & (feature < len(is_categorical)), feature == -1)
    require(known, "a split needs one of the model's features, and a leaf none")
    require((n_words > 0) == (split & is_categorical[feature]), "only splits on categories have a set, and all do")
    require(n_words <= MAX_WORDS, f"a set has at most {MAX_WORDS} words")
    require(~np.isnan(forest.threshold), "a threshold must not be NaN")
    require(np.isfinite(forest.value), "leaf values must be finite")
    require((forest.value == 0) | (forest.moves[tree] & ~split[:, None]), "only leaves have values, for moved outputs")
    require(forest.count > 0, "a node needs at least one training row")
    require(forest.count[split] == forest.count[children].sum(axis=1), "a split's count must be its children's sum")


def _check_shapes(forest: Forest) -> None:
    for name, dtype in DTYPES.items():
        array, ndim = getattr(forest, name), 1 + (name in ("moves", "value"))
        fits = isinstance(array, np.ndarray) and (array.dtype, array.ndim) == (dtype, ndim)
        require(fits, f"{name} must be a {ndim}-dimensional array of {np.dtype(dtype)}")
    n_nodes, n_trees, n_words = len(forest.left), len(forest.moves), len(forest.category_words)
    require(max(n_nodes, n_words) <= MAX_NODES, f"a model has at most {MAX_NODES:,} nodes and as many category words")
    require(1 <= forest.n_outputs <= MAX_OUTPUTS, f"a model has 1 to {MAX_OUTPUTS} outputs")
    lengths = dict.fromkeys(NODE_FIELDS, n_nodes) | {"tree_offsets": n_trees + 1, "category_offsets": n_nodes + 1}
    for name, length in lengths.items():
        require(len(getattr(forest, name)) == length, f"{name} must have {length} entries")
    require(forest.moves.shape[1] == forest.n_outputs, "moves needs a column for each output")
    for name, total in (("round_offsets", n_trees), ("tree_offsets", n_nodes), ("category_offsets", n_words)):
        offsets = getattr(forest, name)
        rises = len(offsets) and offsets[0] == 0 and offsets[-1] == total and (offsets[:-1] <= offsets[1:]).all()
        require(rises, f"{name} must rise from 0 to {total}")
    require(np.diff(forest.tree_offsets) > 0, "a tree needs a root")
