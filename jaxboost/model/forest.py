"""Trees as flat arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Forest:
    """R rounds of T trees with N nodes in all, for K outputs.

    Within a tree, node 0 is the root, children come after their parent, and every node can be reached.
    At a numeric split, ``x <= threshold`` goes left. At a categorical split, the codes in the node's set go left and
    all others go right. At either, NaN follows ``missing_left``.
    """

    round_offsets: np.ndarray  # (R + 1,) int64: round r has the trees round_offsets[r]:round_offsets[r + 1], maybe none
    tree_offsets: np.ndarray  # (T + 1,) int64: tree t has the nodes tree_offsets[t]:tree_offsets[t + 1]
    moves: np.ndarray  # (T, K) bool: the outputs that a tree moves; its values for the others are 0
    left: np.ndarray  # (N,) int32: position within the tree; -1 at a leaf
    right: np.ndarray  # (N,) int32
    feature: np.ndarray  # (N,) int32: -1 at a leaf
    threshold: np.ndarray  # (N,) float64: may be inf, to part missing values from the rest; 0 if not a numeric split
    missing_left: np.ndarray  # (N,) bool
    category_offsets: np.ndarray  # (N + 1,) int64: a node's words; at least one at a categorical split, else none
    category_words: np.ndarray  # uint32: code c is in the set if bit c % 32 of the node's word c // 32 is set
    value: np.ndarray  # (N, K) float64: what a leaf adds to the raw score, rate included; 0 at a split
    gain: np.ndarray  # (N,) float64: 0 at a leaf
    count: np.ndarray  # (N,) int64: training rows, at least 1; a split has the sum of its children's
    weight: np.ndarray  # (N,) float64: their weight
