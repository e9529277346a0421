"""Write an ONNX model around the TreeEnsemble operator of ONNX-ML 5. Its leaves have one output each."""

import json
from typing import Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.export.encoding import describe, keeps_values, left_masks, level_numbers
from jaxboost.model.atomic import PathLike, write_atomically
from jaxboost.model.forest import Forest, spans
from jaxboost.model.model import Model

try:
    import onnx
    from onnx import helper, numpy_helper
except ImportError as error:
    raise ImportError('to_onnx needs the onnx package: pip install "jaxboost-trees[onnx]".') from error

BRANCH_LEQ, BRANCH_LT, BRANCH_MEMBER = 0, 1, 6
MAX_BYTES = 2**31 - 1  # of any protocol buffer


def to_onnx(model: Model, path: PathLike, dtype: Any) -> None:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but it is {dtype!r}.")
    schema, double, shape = model.schema, onnx.TensorProto.DOUBLE, [] if model.scalar else [len(model.base)]
    forest = model.forest.after_constant(model.base)
    recoded = [j for j, levels in schema.categories.items() if levels and keeps_values(schema, j)]
    column = np.arange(schema.n_features)
    column[recoded] = schema.n_features + np.arange(len(recoded))
    steps = [
        helper.make_node("Cast", ["X"], ["values"], to=double),
        *(step for j in recoded for step in _to_codes(schema, j)),
        helper.make_node("Concat", ["values", *(f"codes{j}" for j in recoded)], ["columns"], axis=1),
        _ensemble(forest, schema, column),
        helper.make_node("Constant", [], ["shape"], value_ints=[0, *shape]),
        helper.make_node("Reshape", ["scores", "shape"], ["raw"]),
    ]
    rows = helper.make_tensor_value_info(
        "X", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", schema.n_features]
    )
    graph = helper.make_graph(steps, "jaxboost", [rows], [helper.make_tensor_value_info("raw", double, ["n", *shape])])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="jaxboost")
    helper.set_model_props(proto, {"encoding": json.dumps(describe(model.schema))})
    write_atomically(path, [proto.SerializeToString()])


def _to_codes(schema: Schema, j: int) -> list[Any]:
    """The steps from a column's own values to codes: onnxruntime's sets hold only small whole numbers."""
    levels = level_numbers(schema, j)[:-1]
    tables = {"keys": [*levels, np.nan], "values": [*range(len(levels)), np.nan], "default": [len(levels)]}
    tensors = {f"{name}_tensor": numpy_helper.from_array(np.array(table, np.float64)) for name, table in tables.items()}
    return [
        helper.make_node("Constant", [], [f"position{j}"], value_ints=[j]),
        helper.make_node("Gather", ["values", f"position{j}"], [f"levels{j}"], axis=1),
        helper.make_node("LabelEncoder", [f"levels{j}"], [f"codes{j}"], domain="ai.onnx.ml", **tensors),
    ]


def _tests(forest: Forest, schema: Schema) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """Each node's mode, its threshold, whether its true branch is the right one, and its set, which NaN ends."""
    modes, thresholds = np.full(len(forest.left), BRANCH_LEQ, np.uint8), forest.threshold.copy()
    swap, members = np.zeros(len(modes), bool), {}
    for node, goes_left in left_masks(forest, schema).items():
        swap[node] = goes_left[-1]  # unknown levels cannot be listed, so a set holds those that go the other way
        if (listed := np.flatnonzero(goes_left != swap[node])).size:
            modes[node], members[node] = BRANCH_MEMBER, np.append(listed, np.nan)
        else:  # onnxruntime takes no empty set
            modes[node], thresholds[node] = BRANCH_LT, -np.inf
    return modes, thresholds, swap, members


def _ensemble(forest: Forest, schema: Schema, column: np.ndarray) -> Any:
    """The operator, with a copy of each tree for each output that it moves. Feature j is in ``column[j]``."""
    tree, output = np.nonzero(forest.moves)
    sizes = np.diff(forest.tree_offsets)[tree]
    node, output = spans(forest.roots[tree], sizes), np.repeat(output, sizes)
    is_leaf = ~forest.is_split[node]
    # Splits and leaves are numbered apart. A root must be a split, so a lone leaf gets one that leads to it both ways.
    is_branch = ~is_leaf | np.repeat(sizes == 1, sizes)
    number = np.where(is_leaf, np.cumsum(is_leaf), np.cumsum(is_branch)) - 1
    branch = node[is_branch]
    children = forest.children()[branch] + (np.flatnonzero(is_branch) - branch)[:, None]

    modes, thresholds, swap, members = _tests(forest, schema)
    listed = [members[split] for split in branch[modes[branch] == BRANCH_MEMBER].tolist()]
    if 40 * len(node) + 8 * sum(map(len, listed)) > MAX_BYTES:
        raise ValueError("This model does not fit in the 2 GB of an ONNX file. Use to_lightgbm, or fewer trees.")
    true, false = np.where(swap[branch, None], children[:, ::-1], children).T
    return helper.make_node(
        "TreeEnsemble",
        ["columns"],
        ["scores"],
        domain="ai.onnx.ml",
        n_targets=forest.n_outputs,
        tree_roots=(np.cumsum(is_branch) - 1)[np.cumsum(sizes) - sizes].tolist(),
        nodes_featureids=column[forest.feature[branch]].tolist(),
        nodes_modes=numpy_helper.from_array(modes[branch]),
        nodes_splits=numpy_helper.from_array(thresholds[branch]),
        nodes_missing_value_tracks_true=(forest.missing_left ^ swap)[branch].astype(int).tolist(),
        nodes_truenodeids=number[true].tolist(),
        nodes_trueleafs=is_leaf[true].astype(int).tolist(),
        nodes_falsenodeids=number[false].tolist(),
        nodes_falseleafs=is_leaf[false].astype(int).tolist(),
        membership_values=numpy_helper.from_array(np.concatenate(listed)) if listed else None,
        leaf_targetids=output[is_leaf].tolist(),
        leaf_weights=numpy_helper.from_array(forest.value[node[is_leaf], output[is_leaf]]),
    )
