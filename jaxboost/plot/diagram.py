"""One tree, drawn from left to right."""

import datetime
from typing import Any

import numpy as np

from jaxboost.data.values import DATETIME, DURATION
from jaxboost.model.model import Model
from jaxboost.model.tables import left_levels
from jaxboost.plot.canvas import PLAIN, Axes, new_axes, short

MOST_VALUES = 3
SPLIT, LEAF, CUT = "#dce9f5", "#fdebd0", "0.93"


def tree(model: Model, index: int = 0, *, max_depth: int = 3, ax: Axes | None = None) -> Axes:
    """The tree at position ``index``, down to ``max_depth``. An edge's width shows its share of the training rows."""
    forest = model.forest
    if not -forest.n_trees <= index < forest.n_trees:
        raise ValueError(f"The model has {forest.n_trees} trees, so there is none at index {index}.")
    root, moves = int(forest.roots[index]), forest.moves[index]
    places: dict[int, tuple[int, float]] = {}
    ends: list[int] = []

    def children(node: int) -> tuple[int, int]:
        return root + int(forest.left[node]), root + int(forest.right[node])

    def place(node: int, depth: int) -> float:
        if forest.left[node] < 0 or depth >= max_depth:
            ends.append(node)
            places[node] = depth, -len(ends)
        else:
            places[node] = depth, sum(place(child, depth + 1) for child in children(node)) / 2
        return places[node][1]

    place(root, 0)
    deepest = max(depth for depth, _ in places.values())
    ax = ax or new_axes(2.7 * (deepest + 1), 0.6 + 0.55 * len(ends))
    for node, (x, y) in places.items():
        is_leaf, is_end = forest.left[node] < 0, node in ends
        text = f"{_values(model, node, moves) if is_leaf else _question(model, node)}\n{forest.count[node]:,} rows"
        box = {"boxstyle": "round", "facecolor": LEAF if is_leaf else CUT if is_end else SPLIT, "edgecolor": "0.6"}
        ax.text(x, y, text + " …" * int(is_end and not is_leaf), ha="center", va="center", size=8, bbox=box, **PLAIN)
        for child, is_left in zip(() if is_end else children(node), (True, False)):
            to, width = places[child][1], 0.6 + 4 * forest.count[child] / forest.count[root]
            ax.plot([x, x, x + 1], [y, to, to], color="0.7", linewidth=width, solid_joinstyle="round")
            answer = ("yes" if is_left else "no") + " or missing" * int(forest.missing_left[node] == is_left)
            offset: dict[str, Any] = {"xytext": (0, 3 if is_left else -4), "va": "bottom" if is_left else "top"}
            ax.annotate(answer, (x, to), textcoords="offset points", size=7, color="0.35", **offset)
    ax.set(xlim=(-0.5, deepest + 0.5), ylim=(-len(ends) - 0.5, -0.5))
    ax.set_axis_off()
    return ax


def _question(model: Model, node: int) -> str:
    j, threshold = model.forest.feature[node], float(model.forest.threshold[node])
    name, kind = short(model.schema.labels[j], 24), model.schema.kind(j)
    if (levels := left_levels(model.forest, model.schema, np.array([node]))[0]) is not None:
        listed = ", ".join(short(level, 14) for level in levels[:2])
        return f"{name} in\n{{{listed}{f', {len(levels) - 2} more' * (len(levels) > 2)}}}"
    if threshold == np.inf:
        return f"{name} has a value"
    if kind == DATETIME and abs(threshold) < 2.0**62:
        return f"{name} ≤\n{np.datetime_as_string(np.datetime64(int(threshold), 'us'), 'auto').replace('T', ' ')}"
    if kind == DURATION and abs(threshold) < 2.0**62:
        return f"{name} ≤\n{datetime.timedelta(microseconds=threshold)}"
    return f"{name} ≤ {threshold:.6g}"


def _values(model: Model, node: int, moves: np.ndarray) -> str:
    moved = np.flatnonzero(moves)
    values = [f"{model.forest.value[node, k]:+.3g}" for k in moved[:MOST_VALUES]]
    if model.outputs and len(moved) <= 2:
        values = [f"{short(model.outputs[k], 8)} {value}" for k, value in zip(moved, values)]
    return ", ".join(values + ["…"] * (len(moved) > MOST_VALUES))
