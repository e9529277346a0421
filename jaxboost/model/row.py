"""Walk a single row down the trees, eight at a time. At this size, a copy or an allocation would show in the time."""

import numpy as np
from numba import uint64
from numpy import ndarray

from jaxboost.compiling import kernel
from jaxboost.model.forest import Forest
from jaxboost.model.walk import Walk, piece, side


def lay_out_for_row(forest: Forest, walk: Walk) -> tuple[ndarray, ...]:
    """The tables that `walk_row` takes. A node's line is its feature, since the row stands in for the buffer."""
    nodes = walk.nodes.copy()
    nodes["line"] = np.maximum(forest.feature, 0)
    return nodes, walk.words, walk.value, walk.roots


@piece(forceinline=True)
def _step(X: ndarray, nodes: ndarray, words: ndarray, place: int) -> int:
    node = nodes[uint64(place >> 1)]
    return node.next[side(node, words, X[0, node.line])]


@piece(forceinline=True)
def _step_four(X: ndarray, nodes: ndarray, words: ndarray, places: tuple) -> tuple:
    a, b, c, d = places
    return _step(X, nodes, words, a), _step(X, nodes, words, b), _step(X, nodes, words, c), _step(X, nodes, words, d)


@piece(forceinline=True)
def _four_roots(roots: ndarray, t: int) -> tuple:
    last = len(roots) - 1
    return roots[min(t, last)], roots[min(t + 1, last)], roots[min(t + 2, last)], roots[min(t + 3, last)]


@kernel(_nrt=False)
def walk_row(X: ndarray, scores: ndarray, nodes: ndarray, words: ndarray, value: ndarray, roots: ndarray) -> None:
    """Add the trees' values for the (1, d) matrix ``X`` to the (K,) ``scores``."""
    for t in range(0, len(roots), 8):
        a, b = _four_roots(roots, t), _four_roots(roots, t + 4)
        while (a[0] | a[1] | a[2] | a[3] | b[0] | b[1] | b[2] | b[3]) & 1:
            a, b = _step_four(X, nodes, words, a), _step_four(X, nodes, words, b)
        for k in range(uint64(len(scores))):
            score = scores[k]
            for j, place in enumerate(a + b):
                if t + j < len(roots):
                    score += value[uint64(place >> 1), k]
            scores[k] = score
