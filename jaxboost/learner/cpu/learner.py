"""The compiled learner as Python sees it: set up the state once, then one kernel call a tree."""

import weakref

import numpy as np

from jaxboost.cluster import Cluster
from jaxboost.data.bins import Bins
from jaxboost.learner.cpu import categories, growth, rows, sampling, scan, search
from jaxboost.learner.cpu.accumulate import cell_width
from jaxboost.learner.cpu.histogram import build_kernel
from jaxboost.learner.cpu.panels import lay_out
from jaxboost.learner.cpu.quantise import dither_table, quantise_kernel
from jaxboost.learner.cpu.state import DONE, FINISH, OUT_OF_NODES, SEARCH, START, Scratch, State, give_scratches
from jaxboost.learner.cpu.vectors import BLOCK
from jaxboost.learner.interface import Derivatives, Tree, TreeSpec
from jaxboost.learner.policy import FEW_LEVELS, MAX_ROWS, count_rows, headroom
from jaxboost.native.jobs import Team
from jaxboost.native.structs import address_of

POOL_BYTES = 64 * 2**20  # for histograms, unless MIN_SLOTS of them need more, up to MAX_POOL_BYTES
MAX_POOL_BYTES = 2**30
BATCH_BYTES = 2**21  # histograms that are worked on together stay in the cache
MIN_SLOTS, MAX_SLOTS = 16, 512
FIRST_CAPACITY = 1023  # nodes; a tree that needs more is grown again with more room


class CpuLearner:
    """A `Learner` on Numba kernels. Its trees do not depend on ``n_threads``.

    Args:
        bins: the training rows.
        weight: their weights, or None for 1 each.
        spec: the settings of all its trees.
        n_threads: the most threads that it may use.
        cluster: the processes of a distributed fit, which then all grow the same trees.
    """

    def __init__(
        self, bins: Bins, weight: np.ndarray | None, spec: TreeSpec, n_threads: int, cluster: Cluster | None = None
    ) -> None:
        self._cluster, self._n_threads = cluster or Cluster(), n_threads
        n_rows = count_rows(bins.n_rows, self._cluster)
        if weight is not None and np.shape(weight) != (bins.n_rows,):
            raise ValueError(f"weight must have shape ({bins.n_rows},), but it has {np.shape(weight)}.")
        self._routers: weakref.WeakKeyDictionary[Bins, tuple[State, Team]] = weakref.WeakKeyDictionary()
        self.state = s = rows.table_state(bins)
        s.update(row_weight=weight, is_weighted=weight is not None, is_distributed=self._cluster.size > 1)
        s.update(headroom=headroom(n_rows), dither=dither_table(spec.n_outputs))
        _set_spec(s, spec, n_rows)
        n_entries = bins.codes.size if isinstance(bins.codes, np.ndarray) else len(bins.codes.cells)
        n_cells = 3 * n_entries + min(s.max_leaves, 64) * int(s.bin_offsets[-1])
        self.cycles = 12 * s.n_rows + n_cells * s.width // 2  # that a tree takes, roughly
        self._team = Team(n_threads, self.cycles // 2, steady=bool(s.is_distributed))
        scratches, scratch_cells = give_scratches(s, self._team.size), lay_out(s, bins)
        _link_kernels(s)
        _allocate(s)
        self.nodes = _allocate_nodes(s, FIRST_CAPACITY)  # the arrays in which trees are grown
        for w in scratches:
            _allocate_scratch(s, w, scratch_cells)

    def grow(self, derivatives: Derivatives) -> tuple[Tree, np.ndarray]:
        """One tree, and the node id of every row's leaf, valid until the next call."""
        s = self.state
        _set_derivatives(s, derivatives)
        s.stage = START
        while s.stage != DONE:
            self._team.run(s.advance, s)
            if s.stage == OUT_OF_NODES:
                self.nodes = _allocate_nodes(s, 8 * s.capacity + 7)
                s.stage = START
            elif s.is_distributed:
                _sum_over_processes(s, self._cluster)
        return self.nodes.copy_of(slice(s.n_nodes)), s.leaf

    def route(self, tree: Tree, bins: Bins) -> np.ndarray:
        """The node id of each row's leaf, for other rows with the same binning."""
        if bins not in self._routers:
            team = Team(self._n_threads, 8 * bins.n_rows)
            self._routers[bins] = router(bins, team.size), team
        s, team = self._routers[bins]
        follow(s, tree)
        team.run(s.route, s)
        return s.leaf


def router(bins: Bins, n_threads: int) -> State:
    """A state whose ``route`` sends these rows down a tree."""
    s = rows.table_state(bins)
    give_scratches(s, n_threads)
    s.route = address_of(rows.route)
    return s


def follow(s: State, tree: Tree) -> None:
    """Give a `router` its tree, and a new array for the leaves."""
    m = len(tree.left)
    if m > s.capacity:
        s.update(capacity=2 * m, n_words=tree.categories.shape[1])
        s.allocate(segment_start=2 * m * s.n_shards, segment_size=2 * m * s.n_shards)
    s.update(n_nodes=m, left=tree.left, right=tree.right, feature=tree.feature, threshold=tree.threshold)
    s.update(missing_left=tree.missing_left.view(np.uint8), categories=tree.categories)
    s.leaf = np.empty(s.n_rows, np.int32)


def _set_spec(s: State, spec: TreeSpec, n_rows: int) -> None:
    k, d = spec.n_outputs, s.n_features
    n_hessians = k * (k + 1) // 2 if spec.full_hessian else k
    is_shared = spec.proportional_hessian and not spec.full_hessian and spec.monotone is None
    s.update(hessian_step=not is_shared, first_gradient=1 if is_shared else n_hessians)
    n_lanes = s.first_gradient + k + (spec.min_samples_leaf > 1)
    s.update(n_outputs=k, n_hessians=n_hessians, n_lanes=n_lanes, width=cell_width(n_lanes))
    max_leaves = min(2 ** min(spec.max_depth, 31), spec.max_leaves or MAX_ROWS, max(n_rows, 1))
    s.update(max_depth=spec.max_depth, max_leaves=max_leaves, best_first=spec.max_leaves is not None)
    s.update(min_samples_leaf=max(spec.min_samples_leaf, 1), split_noise=spec.split_noise)
    s.update(colsample_bytree=spec.colsample_bytree, colsample_bynode=spec.colsample_bynode)
    s.update(random_thresholds=spec.random_thresholds, center_thresholds=spec.center_thresholds)
    s.usable = np.ones(d, bool) if spec.features is None else spec.features
    s.monotone = np.zeros(d, np.int8) if spec.monotone is None else spec.monotone
    s.is_monotone = spec.monotone is not None
    if spec.interactions is not None:
        s.update(interactions=spec.interactions, n_sets=len(spec.interactions))
        s.usable = s.usable & spec.interactions.any(axis=0)
    # A word more than the levels need if they fill theirs, so that the code of an unknown level has a bit too.
    s.n_words = int(((np.diff(s.bin_offsets) - 2) // 32 + 1).max(initial=0, where=s.is_categorical > 0))


def _link_kernels(s: State) -> None:
    """Compile, or load from the cache, the kernels that this fit needs and no others."""
    is_general = s.is_monotone or s.n_hessians > s.n_outputs
    fixed_outputs = s.n_outputs if s.n_outputs <= scan.UNROLLED_OUTPUTS else 0
    kernels = {
        "advance": growth.advance,
        "start_tree": growth.start_tree,
        "split_batch": growth.split_batch,
        "count_rows": growth.count_rows,
        "finish_tree": growth.finish_tree,
        "quantise": quantise_kernel(s.n_outputs, s.n_hessians, s.first_gradient, s.n_lanes, s.width),
        "build_piece": build_kernel(s.width),
        "search_panel": search.search_panel,
        "search_builds": search.search_builds,
        "scan": scan.scan_general
        if is_general
        else scan.plain_scan(fixed_outputs, s.first_gradient == 1, s.min_samples_leaf > 1),
        "score_node": scan.score_general if is_general else scan.score_plain,
        "partition_batch": rows.partition_batch,
        "label_shard": rows.label_shard,
        "search_categories": s.n_words and categories.search_categories,
        "draw_thresholds": s.random_thresholds and search.draw_thresholds,
        "choose_features": (s.n_sets or s.colsample_bynode < 1) and sampling.choose_features,
    }
    s.update(**{name: address_of(compiled) for name, compiled in kernels.items() if compiled})


def _allocate(s: State) -> None:
    size = 4 * max(s.histogram_size, 1)
    slots = min(max(POOL_BYTES // size, min(MIN_SLOTS, MAX_POOL_BYTES // size), 2), MAX_SLOTS, s.max_leaves + 1)
    cached = slots if s.is_distributed else -(-BATCH_BYTES // size)  # each batch costs a sum over processes
    s.update(n_slots=slots, max_batch=1 if s.best_first else min(slots // 2, cached))
    s.allocate(histograms=slots * s.histogram_size, slot_owner=slots, slot_features=slots * s.n_features)
    s.allocate(panel_locks=slots * s.n_panels, pieces_done=slots * s.n_panels, tree_features=s.n_features)
    s.allocate(spans=2 * slots * s.n_features, batch=slots, builds=slots, pieces=3 * slots * s.n_shards, leaf=s.n_rows)
    s.allocate(values=s.n_shards * s.shard_rows * s.width)
    s.allocate(**dict.fromkeys(["sizes", "unit", "per_unit"], s.n_hessians + s.n_outputs))
    s.allocate(**dict.fromkeys(["reg_lambda", "reg_alpha", "ridge", "alpha", "worth", "h_worth"], s.n_outputs))


def _allocate_nodes(s: State, capacity: int) -> Tree:
    per_node = "left right feature threshold missing_left gain count weight parent depth may_swap score merit"
    per_node += " baseline priority slot sibling n_pieces may_split is_parted queue"
    sizes = dict.fromkeys(per_node.split(), 1) | dict.fromkeys(["sums", "left_sums"], s.n_lanes)
    sizes |= dict.fromkeys(["segment_start", "segment_size", "segment_weight"], s.n_shards)
    sizes |= dict.fromkeys(["categories", "other_categories"], s.n_words)
    sizes |= {"bounds": 2 * s.n_outputs * s.is_monotone, "centers": s.n_outputs, "open_sets": s.n_sets}
    s.capacity = capacity = min(capacity, 2 * s.max_leaves - 1)
    s.allocate(**{name: (capacity + s.n_threads * s.n_slots) * size for name, size in sizes.items()})
    s.merit[capacity:] = -np.inf
    return Tree(*[getattr(s, name) for name in Tree._fields])._replace(
        missing_left=s.missing_left.view(bool),
        categories=s.categories.reshape(len(s.left), s.n_words),
        bounds=s.bounds.reshape(len(s.left), 2, -1) if s.is_monotone else None,
    )


def _allocate_scratch(s: State, w: Scratch, n_cells: int) -> None:
    longest = max(int(s.plane.max(initial=0)) + BLOCK, 2**FEW_LEVELS)
    w.allocate(cells=n_cells * s.width, added=s.n_lanes, order=longest)
    w.allocate(candidates=longest * s.n_lanes, levels=categories.levels_needed(longest, s.n_outputs))
    w.allocate(vectors=BLOCK * scan.vectors_needed(s.n_outputs, s.n_hessians))


def _set_derivatives(s: State, d: Derivatives) -> None:
    mask = None if d.in_sample is None else np.asarray(d.in_sample, bool).view(np.uint8)  # a view saves a copy
    s.update(grad=d.grad, hess=d.hess, in_sample=mask, is_sampled=mask is not None, seed=d.seed)
    n, n_hessians, k = s.n_rows, s.n_hessians, s.n_outputs
    if s.grad.shape != (n, k) or s.hess.shape != (n, n_hessians) or (s.is_sampled and s.in_sample.shape != (n,)):
        raise ValueError(f"grad, hess and in_sample must have the shapes ({n}, {k}), ({n}, {n_hessians}) and ({n},).")
    s.sizes[:n_hessians], s.sizes[n_hessians : n_hessians + k] = d.hess_size, d.grad_size
    s.reg_lambda[:], s.reg_alpha[:] = d.reg_lambda, d.reg_alpha
    s.update(gamma=d.gamma, min_child_weight=d.min_child_weight, row_hess=d.row_hess, noise_gain=d.noise_gain)


def _sum_over_processes(s: State, cluster: Cluster) -> None:
    """Replace what the last stage summed over this process's rows by the sum over all rows, in one call."""
    if s.stage == SEARCH:
        histograms = s.histograms.reshape(s.n_slots, s.histogram_size)
        parts = [histograms[slot] for slot in s.slot[s.builds[: s.n_builds]].tolist()]
        cluster.add_up(*parts, *([s.sums[: s.n_lanes]] if s.n_nodes == 1 else []), more=True)
    elif s.stage == FINISH:
        cluster.add_up(s.count[: s.n_nodes], s.weight[: s.n_nodes])
