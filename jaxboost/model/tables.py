"""A model's trees, summarised for people."""

from typing import Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.model.forest import Forest

IMPORTANCE_KINDS = ("gain", "split", "cover")


def importances(forest: Forest, n_features: int, kind: str) -> np.ndarray:
    if kind not in IMPORTANCE_KINDS:
        raise ValueError(f"kind must be one of {IMPORTANCE_KINDS}, but it is {kind!r}.")
    split = forest.is_split
    weights = None if kind == "split" else (forest.gain if kind == "gain" else forest.weight)[split]
    totals = np.bincount(forest.feature[split], weights, n_features)
    return totals / (totals.sum() or 1.0)


def left_levels(forest: Forest, schema: Schema, nodes: np.ndarray) -> list[list[Any] | None]:
    """For each node, the levels that go left, or None if it is no categorical split."""
    lists: list[Any] = [[] if categorical else None for categorical in forest.is_categorical[nodes]]
    owner, codes = forest.left_codes(nodes)
    for i, feature, code in zip(owner.tolist(), forest.feature[nodes[owner]].tolist(), codes.tolist()):
        lists[i] += schema.categories[feature][code : code + 1]
    return lists


def node_frame(forest: Forest, schema: Schema, value_names: list[str]) -> Any:
    import pandas as pd

    tree, split, nodes = forest.tree_of_node, forest.is_split, np.arange(len(forest.left))
    values = np.where(split[:, None], np.nan, forest.value)
    return pd.DataFrame(
        {
            "round": forest.round_of_tree[tree],
            "tree": tree,
            "node": nodes - forest.roots[tree],
            "depth": forest.depths(),
            "is_leaf": ~split,
            "feature": np.array([*schema.labels, None], object)[forest.feature],
            "threshold": np.where(split & ~forest.is_categorical, forest.threshold, np.nan),
            "categories": pd.Series(left_levels(forest, schema, nodes), dtype=object),
            "missing_left": forest.missing_left & split,
            "left": forest.left,
            "right": forest.right,
            "gain": forest.gain,
            "count": forest.count,
            "weight": forest.weight,
        }
        | dict(zip(value_names, values.T))
    )
