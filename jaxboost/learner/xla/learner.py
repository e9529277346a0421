"""The vectorised learner as Python sees it: it queues a tree's programs, and waits for none of them."""

import weakref

import jax
import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.bins import Bins, SparseCodes
from jaxboost.learner.interface import Derivatives, Tree, TreeSpec
from jaxboost.learner.policy import count_rows, headroom
from jaxboost.learner.xla import growth
from jaxboost.learner.xla.histogram import Rows
from jaxboost.learner.xla.placement import Placement
from jaxboost.learner.xla.plan import Rules, lay_out

MAX_DEPTH = 12  # time and memory double with each level, whether or not its nodes have rows
MAX_FULL_OUTPUTS = 8  # the elimination is unrolled, so compiling grows with the cube


class XlaLearner:
    """A `Learner` on JAX programs, for dense bins and depth-wise growth. Its trees do not depend on ``placement``.

    Arrays of rows have the length ``placement.size(n)``: the leaves that it returns are padded, and the derivatives
    that it takes may be. Use it with 64-bit types enabled.
    ``placement`` has the devices that share the rows, and the other arguments are those of `CpuLearner`.
    """

    def __init__(
        self,
        bins: Bins,
        weight: np.ndarray | None,
        spec: TreeSpec,
        placement: Placement,
        cluster: Cluster | None = None,
    ) -> None:
        if spec.max_leaves is not None or spec.max_depth > MAX_DEPTH or isinstance(bins.codes, SparseCodes):
            raise NotImplementedError(f"XlaLearner grows depth-wise, to a depth of {MAX_DEPTH}, on dense bins.")
        self._spec, self._placement, self._cluster = spec, placement, cluster or Cluster()
        self._headroom = headroom(count_rows(bins.n_rows, self._cluster))
        self._plan, features = lay_out(bins.binning, spec, placement)
        self._features, self._size = placement.put(features), placement.size(bins.n_rows)
        self._unsplit = placement.put(growth.unsplit(self._plan, features))
        self._firsts = placement.put([np.int32(2**depth - 1) for depth in range(spec.max_depth)])
        self._uploaded: weakref.WeakKeyDictionary[Bins, jax.Array] = weakref.WeakKeyDictionary()
        self._codes = self._upload(bins)
        self._real = placement.put_rows(np.ones(bins.n_rows, bool), self._size)
        self._weight = None if weight is None else placement.put_rows(weight, self._size)

    def grow(self, derivatives: Derivatives) -> tuple[Tree, jax.Array]:
        """One tree, and the node id of every row's leaf."""
        plan, placement, features, codes = self._plan, self._placement, self._features, self._codes
        rules, nodes, first_cell = self._rules(derivatives), self._unsplit, features.first_cell
        chosen = self._real if derivatives.in_sample is None else derivatives.in_sample
        grad, hess, chosen = (placement.put_rows(a, self._size) for a in (derivatives.grad, derivatives.hess, chosen))
        rows, histograms = growth.start(plan, first_cell, rules.unit, rules.seed, codes, grad, hess, chosen)
        for depth, first in enumerate(self._firsts):
            if depth:
                histograms = growth.descend(plan, plan.width(depth), first_cell, first, rows, histograms)
            nodes = growth.search(plan, features, rules, first, self._level_of_all(histograms, 2**depth), nodes)
            node = growth.relabel(placement, nodes.splits, features.is_categorical, codes, rows.node)
            rows = Rows(codes, rows.words, node)
        sizes, leaf = growth.weigh(placement, len(nodes.splits.feature), rows.node, self._weight)
        tree = growth.finish(placement, nodes.splits, self._of_all(sizes))._replace(bounds=nodes.limits.bounds)
        if derivatives.in_sample is not None:
            leaf = growth.route(placement, tree, features.is_categorical, codes)
        return tree, leaf

    def route(self, tree: Tree, bins: Bins) -> jax.Array:
        """The node id of each row's leaf, for other rows with the same binning."""
        return growth.route(self._placement, tree, self._features.is_categorical, self._upload(bins))

    def _upload(self, bins: Bins) -> jax.Array:
        if bins not in self._uploaded:
            self._uploaded[bins] = self._placement.put_rows(bins.codes, self._placement.size(bins.n_rows), axis=1).T
        return self._uploaded[bins]

    def _rules(self, d: Derivatives) -> Rules:
        # The finest units that cannot overflow. Powers of two keep values such as 1 and 0.25 exact.
        least = np.maximum(np.concatenate([d.hess_size, d.grad_size]) / self._headroom, 2.0**-126)
        spec, unit = self._spec, np.ldexp(1.0, np.frexp(least)[1])
        numbers = map(np.float64, [d.reg_lambda, d.reg_alpha, d.gamma, d.min_child_weight, d.row_hess, d.noise_gain])
        shares = [share if share < 1 else None for share in (spec.colsample_bytree, spec.colsample_bynode)]
        settings = [spec.min_samples_leaf, spec.center_thresholds, spec.split_noise or None, *shares]
        return self._placement.put(Rules._make([unit, *numbers, np.uint32(d.seed), *settings]))

    def _of_all(self, sums: jax.Array) -> jax.Array:
        return sums if self._cluster.size == 1 else self._placement.put(self._cluster.of_all(sums))

    def _level_of_all(self, histograms: jax.Array, n_nodes: int) -> jax.Array:
        """Histograms whose first axis sums to those of every process's rows."""
        if self._cluster.size == 1:
            return histograms
        summed = np.asarray(histograms).sum(0, keepdims=True)
        self._cluster.add_up(summed[:, :n_nodes])
        return self._placement.put(summed)
