"""Small tables, and a slow learner that tries every split on the rows themselves."""

import itertools

import numpy as np

from jaxboost.data.bins import Binning, Bins, SparseCodes
from jaxboost.learner.interface import Derivatives, Tree, TreeSpec


def make_bins(codes, n_bins, categorical=(), sparse=False) -> Bins:
    """Bins from codes of shape (d, n). A sparse table leaves out bin 1."""
    codes = np.asarray(codes)
    n_bins = np.broadcast_to(n_bins, len(codes))
    offsets = np.concatenate([[0], np.cumsum(n_bins)]).astype(np.int64)
    is_categorical = np.isin(np.arange(len(codes)), categorical)
    binning = Binning(offsets, np.zeros(offsets[-1]), is_categorical, np.ones(len(codes), np.int32))
    if not sparse:
        return Bins(binning, np.ascontiguousarray(codes, np.uint8 if n_bins.max() <= 256 else np.uint16))
    stored = codes.T != 1
    indptr = np.concatenate([[0], np.cumsum(stored.sum(axis=1))]).astype(np.int64)
    return Bins(binning, SparseCodes(indptr, (codes.T + offsets[:-1])[stored].astype(np.uint32)))


def make_derivatives(grad, hess=None, reg_lambda=1.0, reg_alpha=0.0, **others) -> Derivatives:
    grad = np.asarray(grad, np.float32)
    grad = grad[:, None] if grad.ndim == 1 else grad
    hess = np.ones_like(grad) if hess is None else np.asarray(hess, np.float32)
    hess = hess[:, None] if hess.ndim == 1 else hess
    k, n = grad.shape[1], max(len(grad), 1)
    sizes = [np.abs(values).sum(axis=0, dtype=np.float64) for values in (grad, hess)]
    noise = (np.square(grad, dtype=np.float64).sum(axis=0) / np.maximum(sizes[1][:k], 1e-300)).sum()
    defaults = dict(gamma=0.0, min_child_weight=0.0, row_hess=sizes[1][:k].sum() / n, noise_gain=noise, seed=0)
    return Derivatives(grad, hess, *sizes, np.full(k, reg_lambda), np.full(k, reg_alpha), **defaults | others)


def goes_left(tree: Tree, node: int, column: np.ndarray, is_categorical: bool) -> np.ndarray:
    if is_categorical:
        codes = np.flatnonzero(np.unpackbits(tree.categories[node].view(np.uint8), bitorder="little"))
        side = np.isin(column - 1, codes)
    else:
        side = column <= tree.threshold[node]
    return np.where(column == 0, tree.missing_left[node], side)


def rows_of_nodes(tree: Tree, codes: np.ndarray, binning: Binning) -> dict[int, np.ndarray]:
    """The rows that reach each reachable node."""
    rows = {0: np.arange(codes.shape[1])}
    for node, feature in enumerate(tree.feature):
        if node in rows and feature >= 0:
            left = goes_left(tree, node, codes[feature, rows[node]].astype(int), binning.is_categorical[feature])
            rows[int(tree.left[node])], rows[int(tree.right[node])] = rows[node][left], rows[node][~left]
    return rows


def leaves(tree: Tree, codes: np.ndarray, binning: Binning) -> np.ndarray:
    leaf = np.empty(codes.shape[1], np.int32)
    for node, rows in sorted(rows_of_nodes(tree, codes, binning).items()):
        leaf[rows] = node
    return leaf


def newton_system(d: Derivatives, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The penalised gradient and Hessian of a leaf."""
    g, h = d.grad[rows].sum(axis=0, dtype=np.float64), d.hess[rows].sum(axis=0, dtype=np.float64)
    k, matrix = len(g), np.diag(h[: len(g)] + d.reg_lambda)
    if len(h) > k:
        i, j = np.triu_indices(k, 1)
        matrix[i, j] = matrix[j, i] = h[k:]
    return np.sign(g) * np.maximum(np.abs(g) - d.reg_alpha, 0), matrix


def split_gain(d: Derivatives, spec: TreeSpec, rows: np.ndarray, left: np.ndarray) -> float:
    """The gain of sending ``rows[left]`` left, or -inf if that is not allowed."""
    sides, k = (rows[left], rows[~left]), d.grad.shape[1]
    if any(len(side) < spec.min_samples_leaf or d.hess[side, :k].sum() < d.min_child_weight for side in sides):
        return -np.inf
    scores = [g @ np.linalg.solve(h, g) for g, h in (newton_system(d, part) for part in (*sides, rows))]
    return scores[0] + scores[1] - scores[2]


def candidate_sides(column: np.ndarray, is_categorical: bool):
    """Every way in which one feature can part the rows."""
    values = np.unique(column)
    if is_categorical:
        for size in range(1, len(values) // 2 + 1):
            yield from (np.isin(column, subset) for subset in itertools.combinations(values, size))
    else:
        for value in values[values > 0]:
            yield column <= value
            if values[0] == 0:
                yield (column <= value) & (column > 0)


def best_gain(d: Derivatives, spec: TreeSpec, codes, binning: Binning, rows: np.ndarray, features=None) -> float:
    features = range(len(codes)) if features is None else features
    sides = (side for j in features for side in candidate_sides(codes[j, rows], binning.is_categorical[j]))
    return max((split_gain(d, spec, rows, side) for side in sides), default=-np.inf)
