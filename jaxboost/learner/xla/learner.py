"""The vectorised learner as Python sees it: it queues a tree's programs, and waits for none of them."""

import weakref
from collections.abc import Callable

import jax
import numpy as np

from jaxboost.data.bins import Bins
from jaxboost.learner.cpu.learner import MAX_ROWS
from jaxboost.learner.cpu.quantise import headroom
from jaxboost.learner.interface import Derivatives, Tree, TreeSpec
from jaxboost.learner.xla import growth
from jaxboost.learner.xla.placement import Placement
from jaxboost.learner.xla.plan import Rules, lay_out

MAX_DEPTH = 12  # time and memory double with each level, whether or not its nodes have rows
MAX_FULL_OUTPUTS = 8  # the elimination is unrolled, so compiling grows with the cube


class XlaLearner:
    """A `Learner` on JAX programs, for dense bins and depth-wise growth. Its trees do not depend on ``placement``.

    Arrays of rows have the length ``placement.size(n)``: the leaves that it returns are padded, and the derivatives
    that it takes may be. Use it with 64-bit types enabled.

    Args:
        bins: the training rows.
        weight: their weights, or None for 1 each.
        spec: the settings of all its trees.
        placement: the devices that share the rows.
        total: sums an array over the processes of a distributed fit, which then all grow the same trees.
    """

    def __init__(
        self,
        bins: Bins,
        weight: np.ndarray | None,
        spec: TreeSpec,
        placement: Placement,
        total: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if spec.max_leaves is not None or spec.max_depth > MAX_DEPTH or not isinstance(bins.codes, np.ndarray):
            raise NotImplementedError(f"XlaLearner grows depth-wise, to a depth of {MAX_DEPTH}, on dense bins.")
        n_rows = bins.n_rows if total is None else int(total(np.array([bins.n_rows], np.int64))[0])
        if n_rows > MAX_ROWS:
            raise ValueError(
                f"A tree can be grown on at most {MAX_ROWS:,} rows, but there are {n_rows:,}. Sample them."
            )
        self._spec, self._placement, self._total, self._headroom = spec, placement, total, headroom(n_rows)
        self._plan, features = lay_out(bins.binning, spec, placement)
        self._features, self._size = placement.put(features), placement.size(bins.n_rows)
        self._firsts = placement.put([np.int32(2**depth - 1) for depth in range(spec.max_depth)])
        self._uploaded: weakref.WeakKeyDictionary[Bins, jax.Array] = weakref.WeakKeyDictionary()
        self._codes = self._upload(bins)
        self._real = placement.put_rows(np.ones(bins.n_rows, bool), self._size)
        self._weight = None if weight is None else placement.put_rows(weight, self._size)

    def grow(self, derivatives: Derivatives) -> tuple[Tree, jax.Array]:
        """One tree, and the node id of every row's leaf."""
        plan, features, codes, rules = self._plan, self._features, self._codes, self._rules(derivatives)
        chosen = self._real if derivatives.in_sample is None else derivatives.in_sample
        by_row = (self._placement.put_rows(array, self._size) for array in (derivatives.grad, derivatives.hess, chosen))
        words, node, histograms, limits = growth.start(plan, features, rules, codes, *by_row)
        levels, bounds = [], [limits.bounds]
        for depth, first in enumerate(self._firsts):
            if depth:
                rows = growth.Rows(codes, words, node)
                histograms, limits = growth.descend(plan, plan.width(depth), features, rows, histograms, limits, first)
            splits, limits = growth.search(plan, features, rules, self._of_all(histograms, 2**depth), limits, first)
            node = growth.relabel(plan, features, codes, node, splits, first)
            levels.append(splits)
            bounds.append(limits.bounds)
        sizes, leaf = growth.weigh(plan, node, self._weight)
        if self._total is not None:
            sizes = self._placement.put(self._total(np.asarray(sizes)))
        tree = growth.finish(plan, levels, bounds, sizes)
        return tree, leaf if derivatives.in_sample is None else growth.route(plan, features, tree, codes)

    def route(self, tree: Tree, bins: Bins) -> jax.Array:
        """The node id of each row's leaf, for other rows with the same binning."""
        return growth.route(self._plan, self._features, tree, self._upload(bins))

    def _upload(self, bins: Bins) -> jax.Array:
        if bins not in self._uploaded:
            self._uploaded[bins] = self._placement.put_rows(bins.codes, self._placement.size(bins.n_rows), axis=1).T
        return self._uploaded[bins]

    def _rules(self, d: Derivatives) -> Rules:
        # The finest units that cannot overflow. Powers of two keep values such as 1 and 0.25 exact.
        least = np.maximum(np.concatenate([d.hess_size, d.grad_size]) / self._headroom, 2.0**-126)
        spec, unit = self._spec, np.ldexp(1.0, np.frexp(least)[1])
        numbers = [d.reg_lambda, d.reg_alpha, d.gamma, d.min_child_weight, d.row_hess, d.noise_gain]
        numbers += [spec.split_noise, spec.min_samples_leaf, spec.colsample_bytree, spec.colsample_bynode]
        return self._placement.put(Rules._make([unit, *map(np.float64, numbers), np.uint32(d.seed)]))

    def _of_all(self, histograms: jax.Array, n_nodes: int) -> jax.Array:
        """Histograms whose first axis sums to those of every process's rows."""
        if self._total is None:
            return histograms
        summed = np.asarray(histograms).sum(0, keepdims=True)
        summed[:, :n_nodes] = self._total(summed[:, :n_nodes])
        return self._placement.put(summed)
