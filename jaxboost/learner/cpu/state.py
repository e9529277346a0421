"""Everything that the kernels read and write.

A *lane* is one of the sums that a histogram keeps: the Hessian's entries, K gradients, and the number of rows if
``min_samples_leaf`` needs it. A *cell* is all lanes side by side, padded to ``width``. A *shard* is a fixed range of
rows, and a *segment* the rows of one node in one shard. A *panel* is a set of features that are summed in one pass.
"""

from jaxboost.learner.cpu.vectors import Vectors
from jaxboost.native.jobs import Member
from jaxboost.native.structs import F32, F64, I8, I32, I64, U8, U16, U32, Struct, caster, helper

# State.stage: what the kernels do next. In distributed training, Python sums over processes between two stages.
START, SEARCH, FINISH, DONE, OUT_OF_NODES = range(5)


class State(Struct):
    """Shared by all threads."""

    # The table.
    n_rows: int
    n_features: int
    bin_offsets: I64
    zero_bin: I32
    is_categorical: U8
    codes: U8  # dense: the bytes of Bins.codes
    indptr: I64  # sparse
    entries: U32  # sparse: SparseCodes.cells
    row_weight: F64
    is_weighted: int

    # Panels.
    n_panels: int
    panel_offsets: I64  # panel p has the features panel_features[panel_offsets[p]:panel_offsets[p + 1]]
    panel_features: I32
    panel_columns: I64  # how many codes a row has in each panel
    panel_row_bytes: I64
    panel_start: I64  # where each panel's codes begin in panel_codes
    panel_codes: U8  # row-major within a panel
    unpack_offsets: I64  # per panel, a range of unpack_from and unpack_to
    unpack_from: I32  # the cell of a joint value of a packed column...
    unpack_to: I32  # ...and the cell of the bin that it means for one feature
    first_cell: I64  # per feature: its bin 0 in Scratch.cells
    row_cost: int  # about the cycles that one row takes in all panels

    # Histograms. Each feature has a plane per lane, whose item i sums the bins 1..i + 1. The rest of a node is missing.
    n_lanes: int
    hessian_step: int  # output k has the Hessian in lane k * hessian_step: 1, or 0 if one lane stands for them all
    first_gradient: int  # a lane
    width: int
    plane: I64  # per feature: the length of its planes, a multiple of BLOCK
    first_plane: I64  # per feature: where they start in a histogram
    histogram_size: int
    histograms: I32  # n_slots of them
    n_slots: int
    slot_owner: I32  # a node, or -1
    slot_features: U8  # (n_slots, n_features): those that the owner may split on
    # (n_slots, n_features, 2): the first and the end position of the blocks in which the owner's rows lie. The running
    # sums are 0 before them and constant after, and are not stored there. The span is empty if the rows are all
    # in one bin, which then lies in the block at its position.
    spans: I32
    panel_locks: I64  # (n_panels, n_slots)
    pieces_done: I32  # (n_panels, n_slots)

    # TreeSpec.
    n_outputs: int
    n_hessians: int
    max_depth: int
    max_leaves: int
    best_first: int
    min_samples_leaf: int
    colsample_bytree: float
    colsample_bynode: float
    usable: U8
    monotone: I8
    is_monotone: int
    interactions: U8
    n_sets: int
    split_noise: float
    random_thresholds: int
    center_thresholds: int
    is_distributed: int

    # Derivatives, and their integer form.
    grad: F32
    hess: F32
    sizes: F64  # hess_size, then grad_size
    reg_lambda: F64
    reg_alpha: F64
    gamma: float
    min_child_weight: float
    row_hess: float
    noise_gain: float
    seed: int
    in_sample: U8
    is_sampled: int
    headroom: float  # the most that a lane may sum to, before rounding
    unit: F64  # in the order of sizes: what the integer 1 stands for
    per_unit: F32  # its inverse
    ridge: F32  # per output: reg_lambda in the Hessian's units
    alpha: F32  # reg_alpha in the gradient's
    has_alpha: int
    gain_unit: float
    worth: F32  # per output: the gain_units in one of its own
    h_worth: F32  # per output: its Hessian's unit as a share of the largest
    per_curvature: float  # the inverse of the largest unit on the Hessian's diagonal
    dither: F32
    values: I32  # a cell per row
    tree_features: U8  # the features sampled for this tree

    # Rows.
    n_shards: int
    shard_rows: int
    rows: U16  # per shard, two lists of shard_rows positions in it; a split moves a segment to the other list
    segment_start: I32  # (n_shards, capacity)
    segment_size: I32
    segment_weight: F64
    leaf: I32
    shuffles: U8  # rows.SHUFFLES

    # Nodes: the fields of Tree, which for an open node describe its best split. After the first `capacity` come the
    # drafts: per thread and slot, the best split that the thread has found for the slot's owner.
    capacity: int
    n_nodes: int
    left: I32
    right: I32
    feature: I32
    threshold: I32
    missing_left: U8  # policy.RIGHT, LEFT or UNSEEN
    n_words: int
    categories: U32
    gain: F64
    count: I64
    weight: F64
    bounds: F64
    # Nodes: what only growth needs.
    parent: I32
    depth: I32
    sums: I32  # (capacity, n_lanes), in units
    left_sums: I32  # the same for the left side of the best split
    other_categories: U32  # those that go right, if the sides may be swapped
    may_swap: U8
    score: F64
    baseline: F64
    centers: F32  # (capacity, n_outputs)
    merit: F64  # the best split's gain with noise and penalties, by which features are compared
    priority: F64
    slot: I32  # or -1
    sibling: I32  # the node whose histogram is the parent's less this node's, or -1
    n_pieces: I32
    may_split: U8
    is_parted: U8  # the children's segments exist
    open_sets: U8  # (capacity, n_sets): the interaction sets that hold the whole path

    # Growth.
    stage: int
    queue: I32  # a heap of the nodes that have a split to offer
    queue_size: int
    max_batch: int
    batch: I32  # the nodes being split
    batch_size: int
    batch_chunks: int
    builds: I32  # the nodes whose histograms are being summed from rows
    n_builds: int
    n_build_pieces: int
    by_rows: int  # tasks run piece by piece, else panel by panel
    pieces: I32  # (node, first shard, end shard): the parts in which they are summed

    # Threads.
    n_threads: int  # the most that work on it
    scratches: I64  # the address of each one's

    # The addresses of the kernels that this fit needs.
    quantise: int
    accumulate: int
    build_piece: int
    search_panel: int
    search_builds: int
    search_categories: int
    draw_thresholds: int
    scan: int
    score_node: int
    partition: int
    partition_batch: int
    label_shard: int
    route_shard: int
    choose_features: int
    start_tree: int
    split_batch: int
    count_rows: int
    finish_tree: int
    advance: int
    route: int


class Scratch(Struct):
    """One thread's own memory."""

    rank: int
    cells: I32  # a panel's histogram, a cell per bin; all 0 between tasks
    bins: U16  # a segment's bins in the feature that splits it
    candidates: I32  # planes of left sums that are not a histogram's own
    order: I64  # the bin behind each of those candidates
    levels: F64  # working space for ordering categories
    added: I32  # per lane: what joins the left side of every candidate
    best: int  # the first candidate with the score that the last scan returned
    vectors: Vectors


_scratch_at = caster(Scratch)


@helper
def scratch_of(s: State, m: Member) -> Scratch:
    return _scratch_at(s.scratches[m.rank])


def give_scratches(s: State, n_threads: int) -> list[Scratch]:
    scratches = [Scratch(rank=rank) for rank in range(n_threads)]
    for w in scratches:
        w.allocate(bins=s.shard_rows)
    s.n_threads = n_threads
    s.point_to_each("scratches", scratches)
    return scratches
