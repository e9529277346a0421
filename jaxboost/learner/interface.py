"""What every learner takes and returns. A learner knows no loss: bins and derivatives in, one tree out."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxboost.data.bins import Bins

Array = Any  # a NumPy array for the CPU learner, a JAX array for the XLA learner


@dataclass(frozen=True, eq=False)
class TreeSpec:
    """The settings that hold for all the trees of one learner. K is ``n_outputs`` and d the number of features."""

    n_outputs: int = 1
    full_hessian: bool = False
    # The columns of a diagonal Hessian are multiples of each other, and reg_lambda is in the same proportions.
    # So a learner may sum the first column alone.
    proportional_hessian: bool = False
    max_depth: int = 6
    max_leaves: int | None = None  # a number selects best-first growth, still within max_depth
    min_samples_leaf: int = 1
    colsample_bytree: float = 1.0
    colsample_bynode: float = 1.0
    features: np.ndarray | None = None  # (d,) bool: the features that may be split on
    monotone: np.ndarray | None = None  # (d,) int8 of -1, 0, 1: binds all K outputs
    interactions: np.ndarray | None = None  # (sets, d) bool: the features on a path lie within one set
    # Each feature's best gain in a node gets normal noise of this many ``noise_gain`` before features are compared.
    split_noise: float = 0.0
    # Each numeric feature offers a node this many random thresholds, or all of them if 0.
    random_thresholds: int = 0
    # Of the thresholds that part a node's rows alike, take the middle one. False takes the one that XGBoost takes.
    center_thresholds: bool = True


class Derivatives(NamedTuple):
    """One round's input. Row weights are already applied, and penalties are in the units of ``grad`` and ``hess``."""

    grad: Array  # (n, K) float32, finite
    hess: Array  # (n, K) float32 >= 0; if full, (n, K(K+1)/2): the diagonal, then np.triu_indices(K, 1); PSD
    grad_size: Array  # (K,) float64: at least the sum of |grad| over the rows of all processes, and close to it
    hess_size: Array  # (hess.shape[1],) float64: the same for |hess|
    reg_lambda: Array  # (K,) float64
    reg_alpha: Array  # (K,) float64
    gamma: Array  # float: a split needs G_L^2/(H_L+lambda) + G_R^2/(H_R+lambda) - G^2/(H+lambda) above this
    min_child_weight: Array  # float: the least sum of the diagonal of hess over a child's rows and the outputs
    row_hess: Array  # float: that sum for one average row, the unit in which categories are smoothed
    noise_gain: Array  # float: the gain that a split on pure noise is expected to have
    seed: int  # in [0, 2**32): column samples, noise and rounding depend on this alone
    in_sample: Array | None = None  # (n,) bool: the rows that the tree is grown on; None for all


class Tree(NamedTuple):
    """m nodes; node 0 is the root, and children come after their parent. The arrays are the caller's to keep.

    A fixed-shape learner may include nodes that cannot be reached; they are leaves with count 0.
    """

    left: Array  # (m,) int32: -1 at a leaf
    right: Array  # (m,) int32: -1 at a leaf
    feature: Array  # (m,) int32: -1 at a leaf
    threshold: Array  # (m,) int32: the bins 1..threshold of a numeric feature go left
    missing_left: Array  # (m,) bool: learned, or the side with more weight if the node saw no missing value
    # (m, words) uint32: bit c is set if category code c goes left. Codes that the node did not see are unset, and the
    # right child is the one with more weight. words is 0 without categorical features.
    categories: Array
    gain: Array  # (m,) float64: 0 at a leaf
    count: Array  # (m,) int64: sampled rows
    weight: Array  # (m,) float64: their weight
    # (m, 2, K) float64, or None without monotone constraints: leaf values within these lower and upper bounds, or
    # within any one positive multiple of them, make a monotone tree.
    bounds: Array | None

    def copy_of(self, nodes: slice) -> "Tree":
        """Those nodes, in arrays of their own."""
        return Tree(*[None if array is None else array[nodes].copy() for array in self])


class Learner(Protocol):
    """Grows trees on the training bins that it was built with."""

    def grow(self, derivatives: Derivatives) -> tuple[Tree, Array]:
        """One tree, and the node id of every row's leaf, sampled or not: (n,) int32, valid until the next call."""

    def route(self, tree: Tree, bins: Bins) -> Array:
        """The node id of each row's leaf, (n,) int32, for other rows with the same binning."""
