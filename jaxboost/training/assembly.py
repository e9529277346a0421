"""Turn the learner's trees, which speak of bins, into a forest, which speaks of values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.bins import Binning
from jaxboost.learner.interface import Array, Tree
from jaxboost.model.forest import Forest, offsets_of


class Grown(NamedTuple):
    """Trees of one kind, with their nodes laid end to end."""

    tree: Tree
    values: Array  # (nodes, K)
    outputs: np.ndarray
    gain_unit: float  # the loss that a gain of 1 stands for
    sizes: Sequence[int]  # of each tree

    def part(self, start: int, stop: int) -> "Grown":
        """Those of its trees."""
        if stop - start == len(self.sizes):
            return self
        nodes = slice(sum(self.sizes[:start]), sum(self.sizes[:stop]))
        return self._replace(tree=self.tree.copy_of(nodes), values=self.values[nodes], sizes=self.sizes[start:stop])


def first_trees(grown: Sequence[Grown], n_trees: int) -> Iterator[Grown]:
    for each in grown:
        if n_trees > 0:
            yield each.part(0, min(n_trees, len(each.sizes)))
        n_trees -= len(each.sizes)


def assemble(grown: Sequence[Grown], round_sizes: Sequence[int], binning: Binning, n_outputs: int) -> Forest:
    """The forest of rounds with so many trees each, without the nodes that cannot be reached."""
    grown = list(first_trees(grown, sum(round_sizes)))
    if not grown:
        return Forest.empty(n_outputs)

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(each.tree, name) for each in grown])

    sizes = np.concatenate([each.sizes for each in grown])
    count, starts = joined("count"), offsets_of(sizes)
    left, right = joined("left"), joined("right")
    kept: Any = slice(None) if count.all() else count > 0
    if not count.all():
        position, root = offsets_of(kept), np.repeat(starts[:-1], sizes)  # of each node, among those that are kept
        left, right = (np.where(c < 0, -1, position[root + c] - position[root])[kept] for c in (left, right))
        starts = position[starts]
    feature, split = joined("feature")[kept], left >= 0
    categorical = split & binning.is_categorical[feature]
    bin_at = np.where(split & ~categorical, binning.offsets[feature] + joined("threshold")[kept], 0)
    n_words = np.where(categorical, -(-(binning.n_bins[feature] - 1) // 32), 0)
    words = np.empty(0, np.uint32)
    if categorical.any():
        sets = np.concatenate([np.asarray(each.tree.categories)[np.asarray(each.tree.left) >= 0] for each in grown])
        n_words = n_words.clip(max=sets.shape[1])
        words = sets[np.arange(sets.shape[1]) < n_words[split, None]]
    moves = np.zeros((len(grown), n_outputs), bool)
    for row, each in zip(moves, grown, strict=True):
        row[each.outputs] = True
    gain_units = np.repeat([each.gain_unit for each in grown], [len(each.values) for each in grown])
    values = np.concatenate([each.values for each in grown])[kept]
    values[split] = 0.0
    return Forest(
        round_offsets=offsets_of(np.array(round_sizes)),
        tree_offsets=starts,
        moves=moves.repeat([len(each.sizes) for each in grown], axis=0),
        left=left.astype(np.int32),
        right=right.astype(np.int32),
        feature=feature,
        threshold=np.where(split & ~categorical, binning.upper[bin_at], 0.0),
        missing_left=joined("missing_left")[kept] & split,
        category_offsets=offsets_of(n_words),
        category_words=words,
        value=values,
        gain=(joined("gain") * gain_units)[kept],
        count=count[kept],
        weight=joined("weight")[kept],
    )
