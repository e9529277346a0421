"""Write LightGBM's text format. Its trees have one output, so each of ours becomes K of them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.export.encoding import left_masks, level_numbers
from jaxboost.model.atomic import PathLike, write_atomically
from jaxboost.model.forest import Forest, offsets_of
from jaxboost.model.model import Model

CATEGORICAL, DEFAULT_LEFT, NAN_IS_MISSING = 1, 2, 8  # the bits of decision_type
ZERO = float(np.float32(1e-35))  # LightGBM reads an input up to this size as 0
MAX_LEVEL = 2**20  # a set has a bit for each number up to its largest
MAX_COUNT = 2**31 - 1


def to_lightgbm(model: Model, path: PathLike) -> None:
    _check(model)
    n_features, n_outputs = model.schema.n_features, len(model.base)
    trees = [f"Tree={i}\n{_lines(tree)}\n\n".encode() for i, tree in enumerate(_trees(model))]
    header = {
        "version": "v4",
        "num_class": n_outputs,
        "num_tree_per_iteration": n_outputs,
        "label_index": 0,
        "max_feature_idx": n_features - 1,
        "feature_names": safe_names(model.schema.labels),
        "feature_infos": ["none"] * n_features,
        "tree_sizes": list(map(len, trees)),
    }
    write_atomically(path, [f"tree\n{_lines(header)}\n".encode(), *trees, b"end of trees\n\npandas_categorical:null\n"])


def safe_names(labels: Sequence[str]) -> list[str]:
    """Distinct names without the spaces and signs that mean something in the format."""
    names, taken = [], set(labels)
    for j, label in enumerate(labels):
        name = re.sub(r"[^\w.-]", "_", label) or "_"
        while name != label and name in taken:
            name += f"_{j}"
        names.append(name)
        taken.add(name)
    return names


def _check(model: Model) -> None:
    forest, labels = model.forest, model.schema.labels
    if forest.count.max(initial=0) > MAX_COUNT:
        raise ValueError(f"A LightGBM file cannot count more than {MAX_COUNT:,} training rows. Use to_onnx.")
    tiny = forest.feature[(forest.threshold != 0) & (np.abs(forest.threshold) < ZERO)]
    if tiny.size:
        raise ValueError(
            f"LightGBM reads values within 1e-35 of 0 as 0, but the model splits column {labels[tiny[0]]!r} among such "
            "values. Rescale the column and train again, or use to_onnx."
        )


def _lines(fields: dict[str, Any]) -> str:
    rows = {name: np.atleast_1d(np.asarray(values, object)).tolist() for name, values in fields.items()}
    return "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in rows.items())


def _constant(value: float) -> dict[str, Any]:
    return {"num_leaves": 1, "num_cat": 0, "leaf_value": value, "shrinkage": 1}


def _trees(model: Model) -> Iterator[dict[str, Any]]:
    """The start value, and then every tree, for one output after another."""
    forest = model.forest.after_constant(model.base)
    numbers = {j: _whole_numbers(model.schema, j) for j in np.unique(forest.feature[forest.is_categorical]).tolist()}
    sets = {
        node: _bit_set(numbers[forest.feature[node]], goes_left ^ forest.missing_left[node])
        for node, goes_left in left_masks(forest, model.schema).items()
    }
    for root, end, moves in zip(forest.roots, forest.tree_offsets[1:], forest.moves):
        leaves = root + np.flatnonzero(forest.left[root:end] < 0)
        shape = _shape(forest, root, end, sets) if len(leaves) > 1 else None
        for moved, values in zip(moves, forest.value[leaves].T):
            yield shape | {"leaf_value": values} if shape and moved else _constant(float(values[0]))


def _shape(forest: Forest, root: int, end: int, sets: dict[int, np.ndarray]) -> dict[str, Any]:
    """The fields of a tree, except its leaf values. Splits and leaves are numbered apart, and a leaf is ~number."""
    is_split = forest.left[root:end] >= 0
    splits, leaves = root + np.flatnonzero(is_split), root + np.flatnonzero(~is_split)
    number = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split, dtype=np.int64))
    left, right = number[forest.left[splits]], number[forest.right[splits]]
    categorical, missing_left = np.array([node in sets for node in splits.tolist()]), forest.missing_left[splits]
    swap = categorical & missing_left  # at a set, LightGBM always sends missing values right
    words = [sets[node] for node in splits[categorical].tolist()]
    fields = {
        "num_leaves": len(leaves),
        "num_cat": len(words),
        "split_feature": forest.feature[splits],
        "split_gain": forest.gain[splits],
        "threshold": np.where(categorical, np.cumsum(categorical) - 1, forest.threshold[splits]),
        "decision_type": NAN_IS_MISSING + np.where(categorical, CATEGORICAL, DEFAULT_LEFT * missing_left),
        "left_child": np.where(swap, right, left),
        "right_child": np.where(swap, left, right),
        "leaf_weight": forest.weight[leaves],
        "leaf_count": forest.count[leaves],
        "internal_value": np.zeros(len(splits), int),
        "internal_weight": forest.weight[splits],
        "internal_count": forest.count[splits],
        "shrinkage": 1,
    }
    if words:
        fields.update(cat_boundaries=offsets_of(np.array([len(w) for w in words])), cat_threshold=np.concatenate(words))
    return fields


def _whole_numbers(schema: Schema, j: int) -> np.ndarray:
    numbers = level_numbers(schema, j)
    if numbers[0] < 0 or numbers[-1] > MAX_LEVEL or (numbers % 1).any():
        raise ValueError(
            f"LightGBM's categories are whole numbers from 0, here below {MAX_LEVEL:,}, but column "
            f"{schema.labels[j]!r} has others. Train on a data frame, which is exported with codes, or use to_onnx."
        )
    return numbers.astype(np.int64)


def _bit_set(numbers: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """The words of a set of levels. Numbers that are no level count as the last, unknown one, as far as words reach."""
    bits = np.full((numbers[-1] // 32 + 1) * 32, listed[-1])
    bits[numbers] = listed
    words = np.packbits(bits, bitorder="little").view("<u4")
    return words[: np.flatnonzero(words).max(initial=0) + 1]
