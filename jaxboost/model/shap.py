"""Exact path-dependent TreeSHAP, by quadrature and on a block of rows at once.

On the path to a leaf of value v, let z_j be the share of training rows that pass all the splits on feature j, and o_j
whether this row does. With f_j(t) = z_j + (o_j - z_j) t, the leaf adds to feature j's Shapley value

    v * integral from 0 to 1 of g_j(t) * prod_k f_k(t) dt,    where g_j = (o_j - z_j) / f_j.

That is a polynomial of a degree below the number of features on the path, so Gauss-Legendre quadrature with half as
many points is exact. One pass down and up a tree serves all its leaves: the product goes down, and its sum over the
leaves, weighted by v, comes up. An edge credits its feature with that sum, times the change that it makes to g_j.
"""

from typing import Any

import numpy as np
from numba import uint64
from numpy import ndarray

from jaxboost.compiling import kernel
from jaxboost.model.forest import Forest, offsets_of
from jaxboost.model.predictor import over_rows
from jaxboost.model.walk import Walk, load, piece, rows_of, side, unload, zeros

BLOCK = 128
STACK_SIZE = 2**22  # values; past it, a block has fewer rows


class Explainer:
    """A forest, laid out for SHAP. A node stands for the edge that leads to it."""

    def __init__(self, forest: Forest, walk: Walk) -> None:
        children, depth, tree = forest.children(), forest.depths(), forest.tree_of_node
        earlier = _earlier_edges(forest, children)
        passing, n_features = np.ones(len(depth)), np.zeros(len(depth), np.int64)
        for splits in forest.levels():
            nodes, parent = children[splits], splits[:, None]
            passing[nodes] = passing[earlier[nodes]] * forest.count[nodes] / forest.count[parent]
            n_features[nodes] = n_features[parent] + (depth[earlier[nodes]] == 0)
        n_points = np.ones(forest.n_trees, np.int64)
        np.maximum.at(n_points, tree, (n_features + 1) // 2)
        orders, order = np.unique(n_points, return_inverse=True)
        rules = np.hstack([np.zeros((2, 0)), *(np.polynomial.legendre.leggauss(n) for n in orders)])
        self.walk, self.n_nodes = tuple(walk), len(depth)
        self.edges = (children, np.array(forest.missing_left), depth[earlier], passing)
        self.trees = (np.array(forest.roots), n_points, offsets_of(orders)[order], (rules[0] + 1) / 2, rules[1] / 2)
        self.n_levels, self.most_points = int(depth.max(initial=0)) + 1, int(n_points.max(initial=1))
        self.expected = forest.count / forest.count[forest.roots][tree] @ forest.value

    def explain(self, X: Any, start: ndarray, n_jobs: int | None) -> ndarray:
        """(n, d + 1, K) for encoded rows, whose scores before the first tree are ``start``."""
        (n_rows, n_outputs), rows = start.shape, rows_of(X)
        values = np.zeros((n_rows, X.shape[1] + 1, n_outputs))
        values[:, -1] = start + self.expected
        per_row = (self.n_levels * self.most_points + len(self.walk[0])) * n_outputs
        block = max(1, min(BLOCK, n_rows, STACK_SIZE // per_row))
        tables = (self.walk, self.edges, self.trees, self.n_levels, self.most_points)
        over_rows(lambda *span: _explain(rows, *span, block, *tables, values), n_rows, self.n_nodes, n_jobs, block)
        return values


def _earlier_edges(forest: Forest, children: ndarray) -> ndarray:
    """For each node, the nearest edge above its own that splits on the same feature; else its tree's root."""
    splits, parent = np.flatnonzero(forest.is_split), np.arange(len(children))
    parent[children[splits]] = splits[:, None]
    edge_feature = np.where(parent == np.arange(len(parent)), -1, forest.feature[parent])
    earlier, climbing = parent.copy(), np.arange(len(parent))
    while climbing.size:
        above = edge_feature[earlier[climbing]]
        climbing = climbing[(above >= 0) & (above != edge_feature[climbing])]
        earlier[climbing] = parent[earlier[climbing]]
    return earlier


@piece
def _follow(
    node: Any,
    words: ndarray,
    missing_left: bool,
    right: bool,
    buffer: ndarray,
    line: int,
    follows: ndarray,
    before: int,
    now: int,
    count: int,
) -> None:
    """Note the rows that take this edge, and took the earlier ones on its feature."""
    for i in range(count):
        way = side(node, words, buffer[line + i])
        goes_right = (way == 1) | ((way == 2) & (not missing_left))
        follows[now + i] = follows[before + i] if goes_right == right else 0.0


@piece(fastmath={"contract"})
def _go_down(
    follows: ndarray,
    before: int,
    now: int,
    t: float,
    z_before: float,
    z: float,
    stack: ndarray,
    parent: int,
    child: int,
    count: int,
) -> None:
    """Replace the feature's factor f(t) in the product."""
    f_before = z_before + (1 - z_before) * t
    stays, leaves, left_before = (z + (1 - z) * t) / f_before, z * (1 - t) / f_before, z / z_before
    for i in range(count):
        otherwise = leaves if follows[before + i] > 0 else left_before
        stack[child + i] = stack[parent + i] * (stays if follows[now + i] > 0 else otherwise)


@piece(fastmath={"contract"})
def _go_up(
    follows: ndarray,
    before: int,
    now: int,
    t: float,
    weight: float,
    z_before: float,
    z: float,
    stack: ndarray,
    child: int,
    scale: float,
    parent: int,
    keep: float,
    credit: ndarray,
    line: int,
    count: int,
) -> None:
    """Credit the feature with the child's sum, which is ``scale * stack[child:]``, and add that to the parent's."""
    g_before = (1 - z_before) / (z_before + (1 - z_before) * t)
    stays, leaves = weight * ((1 - z) / (z + (1 - z) * t) - g_before), weight * (-1 / (1 - t) - g_before)
    for i in range(count):
        below = scale * stack[child + i]
        credit[line + i] += below * (leaves * follows[before + i] + (stays - leaves) * follows[now + i])
        stack[parent + i] = below + keep * stack[parent + i]


@kernel
def _explain(
    rows: tuple,
    start: int,
    stop: int,
    block: int,
    forest: tuple,
    edges: tuple,
    trees: tuple,
    n_levels: int,
    most_points: int,
    values: ndarray,
) -> None:
    features, line_of, nodes, words, _, value = forest
    children, missing_left, earlier_level, passing = edges
    roots, n_points, first_point, points, weights = trees
    n_outputs = value.shape[1]
    # For each level and point, the stack has the product and then the sum for each output.
    point_size = (1 + n_outputs) * block
    level_size = most_points * point_size
    buffer, credit = zeros((len(features) + 1) * block), zeros(len(features) * n_outputs * block)
    stack, follows, path = zeros(n_levels * level_size), zeros(n_levels * block), np.empty(n_levels, np.int64)
    for i in range(block):
        follows[i] = 1.0
        for q in range(most_points):
            stack[q * point_size + i] = 1.0
    for row in range(start, stop, block):
        count = min(block, stop - row)
        load(rows, row, count, features, line_of, buffer, block)
        for tree in range(len(roots)):
            level, path[0], rising = 1, roots[tree], False
            path[min(1, n_levels - 1)] = children[roots[tree], 0]
            while level > 0 and children[roots[tree], 0] != roots[tree]:
                parent, node = path[level - 1], path[level]
                split, right, is_leaf = nodes[parent], node == children[parent, 1], children[node, 0] == node
                before, now, n = uint64(earlier_level[node] * block), uint64(level * block), uint64(count)
                z_before, z = passing[path[earlier_level[node]]], passing[node]
                if not rising:
                    line = uint64(split.line * block)
                    _follow(
                        split,
                        words[: split.n_codes and len(words)],
                        missing_left[parent],
                        right,
                        buffer,
                        line,
                        follows,
                        before,
                        now,
                        n,
                    )
                    for q in range(n_points[tree]):
                        own, t = level * level_size + q * point_size, points[first_point[tree] + q]
                        _go_down(follows, before, now, t, z_before, z, stack, uint64(own - level_size), uint64(own), n)
                    if not is_leaf:
                        level += 1
                        path[level] = children[node, 0]
                        continue
                for q in range(n_points[tree]):
                    t, weight = points[first_point[tree] + q], weights[first_point[tree] + q]
                    for k in range(n_outputs):
                        product = level * level_size + q * point_size
                        own = product + (1 + k) * block
                        child, scale = (product, value[node, k]) if is_leaf else (own, 1.0)
                        line = uint64((split.line * n_outputs + k) * block)
                        _go_up(
                            follows,
                            before,
                            now,
                            t,
                            weight,
                            z_before,
                            z,
                            stack,
                            uint64(child),
                            scale,
                            uint64(own - level_size),
                            1.0 * right,
                            credit,
                            line,
                            n,
                        )
                rising, path[level] = right, children[parent, 1]
                level -= right
        for j in range(len(features)):
            for k in range(n_outputs):
                for i in range(count):
                    values[row + i, features[j], k] = credit[(j * n_outputs + k) * block + i]
                    credit[(j * n_outputs + k) * block + i] = 0.0
        unload(rows, row, count, line_of, buffer, block)
