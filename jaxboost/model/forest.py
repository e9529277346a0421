"""Trees as flat arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

NODE_FIELDS = ("left", "right", "feature", "threshold", "missing_left", "value", "gain", "count", "weight")
DTYPES = {
    "round_offsets": np.int64,
    "tree_offsets": np.int64,
    "moves": np.bool_,
    "left": np.int32,
    "right": np.int32,
    "feature": np.int32,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "category_offsets": np.int64,
    "category_words": np.uint32,
    "value": np.float64,
    "gain": np.float64,
    "count": np.int64,
    "weight": np.float64,
}


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of several consecutive runs starts, and where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges ``start:start + length``, one after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def round_down(thresholds: np.ndarray, dtype: type | np.dtype) -> np.ndarray:
    """Thresholds of a narrower type that part the inputs of that type just as these do."""
    with np.errstate(over="ignore"):
        nearest: np.ndarray = thresholds.astype(dtype)
        return np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)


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

    @property
    def n_rounds(self) -> int:
        return len(self.round_offsets) - 1

    @property
    def n_trees(self) -> int:
        return len(self.tree_offsets) - 1

    @property
    def n_outputs(self) -> int:
        return self.value.shape[1]

    @property
    def roots(self) -> np.ndarray:
        return self.tree_offsets[:-1]

    @property
    def round_of_tree(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_rounds), np.diff(self.round_offsets))

    @property
    def tree_of_node(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_trees), np.diff(self.tree_offsets))

    @property
    def is_split(self) -> np.ndarray:
        return self.left >= 0

    @property
    def is_categorical(self) -> np.ndarray:
        return np.diff(self.category_offsets) > 0

    def children(self) -> np.ndarray:
        """(N, 2) int64: the left and right child as positions in the forest. A leaf is its own child."""
        within = np.stack([self.left, self.right], axis=1)
        return np.where(within >= 0, within + self.roots[self.tree_of_node, None], np.arange(len(within))[:, None])

    def levels(self, among: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The splits of all trees, one depth after another. With a mask, those whose whole path is ``among`` it."""
        children, among, level = self.children(), self.is_split if among is None else among, self.roots
        while (level := level[among[level]]).size:
            yield level
            level = children[level].ravel()

    def depths(self) -> np.ndarray:
        """(N,) int64: the number of splits above each node."""
        children, depths = self.children(), np.zeros(len(self.left), np.int64)
        for depth, splits in enumerate(self.levels()):
            depths[children[splits]] = depth + 1
        return depths

    def left_codes(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every category code that goes left at one of ``nodes``: the position in ``nodes``, and the code."""
        n_words = self.category_offsets[nodes + 1] - self.category_offsets[nodes]
        words = self.category_words[spans(self.category_offsets[nodes], n_words)]
        bits = np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))
        owner = np.repeat(np.arange(len(nodes)), n_words)[bits // 32]
        return owner, bits - 32 * offsets_of(n_words)[owner]

    @staticmethod
    def empty(n_outputs: int) -> "Forest":
        """No rounds."""
        shapes = {name: (1,) if name.endswith("_offsets") else (0,) for name in DTYPES}
        shapes_by_output = dict.fromkeys(["moves", "value"], (0, n_outputs))
        return Forest(**{name: np.zeros(shape, DTYPES[name]) for name, shape in (shapes | shapes_by_output).items()})

    def after_constant(self, values: np.ndarray) -> "Forest":
        """This forest after one more round, whose only tree is a leaf with ``values``."""
        given = dict(left=[-1], right=[-1], feature=[-1], count=[1], value=[values], moves=[np.ones(len(values))])
        given |= dict(round_offsets=[0, 1], tree_offsets=[0, 1], category_offsets=[0, 0], category_words=[])
        leaf = Forest(**{name: np.array(given.get(name, [0]), dtype) for name, dtype in DTYPES.items()})
        return Forest.concatenate([leaf, self])

    def take(self, trees: np.ndarray, round_offsets: np.ndarray) -> "Forest":
        """The trees at the positions ``trees``, parted into new rounds."""
        sizes = np.diff(self.tree_offsets)[trees]
        nodes = spans(self.tree_offsets[trees], sizes)
        n_words = np.diff(self.category_offsets)[nodes]
        return Forest(
            round_offsets=round_offsets,
            tree_offsets=offsets_of(sizes),
            moves=self.moves[trees],
            category_offsets=offsets_of(n_words),
            category_words=self.category_words[spans(self.category_offsets[nodes], n_words)],
            **{name: getattr(self, name).take(nodes, axis=0) for name in NODE_FIELDS},
        )

    @staticmethod
    def concatenate(forests: Sequence["Forest"]) -> "Forest":
        """The rounds of at least one forest, one after another."""

        def joined(name: str) -> np.ndarray:
            parts = [getattr(forest, name) for forest in forests]
            if name.endswith("_offsets"):
                return offsets_of(np.concatenate([part[1:] - part[:-1] for part in parts]))
            return np.concatenate(parts, dtype=DTYPES[name])

        return Forest(**{name: joined(name) for name in DTYPES})

    @staticmethod
    def average(forests: Sequence["Forest"]) -> "Forest":
        """The mean of the forests: round r holds the round-r trees of every forest that has one."""
        rounds = np.concatenate([forest.round_of_tree for forest in forests])
        sizes = np.bincount(rounds, minlength=max(forest.n_rounds for forest in forests))
        merged = Forest.concatenate(forests).take(np.argsort(rounds, kind="stable"), offsets_of(sizes))
        return replace(merged, value=merged.value / len(forests))
