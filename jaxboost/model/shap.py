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
from numpy import ndarray

from jaxboost.compiling import kernel
from jaxboost.model.forest import Forest, offsets_of
from jaxboost.model.predictor import over_rows
from jaxboost.model.walk import Walk, load, piece, rows_of, side, unload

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
        n_lines, tables = len(self.walk[0]), (self.walk, self.edges, self.trees)
        per_row = (self.n_levels * self.most_points + n_lines) * (1 + n_outputs)
        block = max(1, min(BLOCK, n_rows, STACK_SIZE // per_row))

        def task(first: int, last: int) -> None:
            lines, credit = np.zeros((n_lines + 1) * block), np.zeros((n_lines, n_outputs, block))
            # For each level and point, the stack has the product and then the sum for each output.
            stack = np.ones((self.n_levels, self.most_points, 1 + n_outputs, block))
            follows, path = np.ones((self.n_levels, block)), np.zeros(self.n_levels + 1, np.int64)
            _explain(rows, first, last, tables, (lines, credit, stack, follows, path), values)

        over_rows(task, n_rows, self.n_nodes, n_jobs, block)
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
def _follow(edge: tuple, split: Any, words: ndarray, right: bool, takes_missing: bool, line: ndarray) -> None:
    """Note the rows that take this edge, and took the earlier ones on its feature."""
    before, now, _, _ = edge
    for i in range(len(now)):
        way = side(split, words, line[i])
        now[i] = before[i] if (way == right) | ((way == 2) & takes_missing) else 0.0


@piece(fastmath={"contract"})
def _go_down(edge: tuple, t: float, above: ndarray, below: ndarray) -> None:
    """Replace the feature's factor f(t) in the product."""
    before, now, z_before, z = edge
    f_before = z_before + (1 - z_before) * t
    stays, leaves, left_before = (z + (1 - z) * t) / f_before, z * (1 - t) / f_before, z / z_before
    for i in range(len(now)):
        otherwise = leaves if before[i] > 0 else left_before
        below[i] = above[i] * (stays if now[i] > 0 else otherwise)


@piece(fastmath={"contract"})
def _go_up(edge: tuple, t: float, weight: float, scale: float, keep: float, sums: tuple) -> None:
    """Credit the feature with the child's sum, ``scale * below``, and add that to ``keep`` times the parent's."""
    (before, now, z_before, z), (below, above, credit) = edge, sums
    g_before = (1 - z_before) / (z_before + (1 - z_before) * t)
    stays, leaves = weight * ((1 - z) / (z + (1 - z) * t) - g_before), weight * (-1 / (1 - t) - g_before)
    for i in range(len(now)):
        total = scale * below[i]
        credit[i] += total * (leaves * before[i] + (stays - leaves) * now[i])
        above[i] = total + keep * above[i]


@piece
def _explain_tree(root: int, points: ndarray, weights: ndarray, forest: tuple, edges: tuple, work: tuple) -> None:
    """Add one tree's shares for a block of rows to ``credit``. Each edge is passed twice: down, then up."""
    (_, _, nodes, words, _, value), (children, missing_left, earlier_level, passing) = forest, edges
    lines, credit, stack, follows, path = work
    path[0], path[1] = root, children[root, 0]
    level, rising = int(path[1] != root), False
    while level:
        parent, node = path[level - 1], path[level]
        split, right, is_leaf = nodes[parent], node == children[parent, 1], children[node, 0] == node
        edge = follows[earlier_level[node]], follows[level], passing[path[earlier_level[node]]], passing[node]
        if not rising:
            own_words = words if split.n_codes else words[:0]  # without words, the loop compares vectors
            _follow(edge, split, own_words, right, missing_left[parent] != right, lines[split.line * len(edge[0]) :])
            for q, t in enumerate(points):
                _go_down(edge, t, stack[level - 1, q, 0], stack[level, q, 0])
            if not is_leaf:
                level += 1
                path[level] = children[node, 0]
                continue
        for q, t in enumerate(points):
            for k in range(value.shape[1]):
                sums = stack[level, q, 0 if is_leaf else 1 + k], stack[level - 1, q, 1 + k], credit[split.line, k]
                _go_up(edge, t, weights[q], value[node, k] if is_leaf else 1.0, 1.0 * right, sums)
        rising, path[level] = right, children[parent, 1]
        level -= right


@kernel(_nrt=False)
def _explain(rows: tuple, start: int, stop: int, tables: tuple, work: tuple, values: ndarray) -> None:
    forest, edges, (roots, n_points, first_point, points, weights) = tables
    features, line_of, lines, credit = forest[0], forest[1], work[0], work[1]
    block = credit.shape[2]
    for row in range(start, stop, block):
        count = min(block, stop - row)
        load(rows, row, count, features, line_of, lines, block)
        for tree, root in enumerate(roots):
            first, last = first_point[tree], first_point[tree] + n_points[tree]
            _explain_tree(root, points[first:last], weights[first:last], forest, edges, work)
        for j, feature in enumerate(features):
            for k in range(values.shape[2]):
                for i in range(count):
                    values[row + i, feature, k], credit[j, k, i] = credit[j, k, i], 0.0
        unload(rows, row, count, line_of, lines, block)
