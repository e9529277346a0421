"""Turn the learner's trees, which speak of bins, into a forest, which speaks of values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.data.bins import Binning
from jaxboost.learner.interface import Array, Tree
from jaxboost.model.forest import Forest, offsets_of


class Grown(NamedTuple):
    tree: Tree
    values: Array  # (m, K)
    outputs: np.ndarray
    gain_unit: float  # the loss that a gain of 1 stands for


def assemble(rounds: Sequence[Sequence[Grown]], binning: Binning, n_outputs: int) -> Forest:
    """The forest of these rounds, without the nodes that cannot be reached."""
    grown = [each for trees in rounds for each in trees]
    if not grown:
        return Forest.empty(n_outputs)

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(each.tree, name) for each in grown])

    sizes = np.array([len(each.values) for each in grown])
    count, starts = joined("count"), offsets_of(sizes)
    kept, root = count > 0, np.repeat(starts[:-1], sizes)
    position = offsets_of(kept)  # of each node, among those that are kept
    left, right = (
        np.where(c < 0, -1, position[root + c] - position[root])[kept] for c in map(joined, ("left", "right"))
    )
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
    return Forest(
        round_offsets=offsets_of(np.array([len(trees) for trees in rounds])),
        tree_offsets=position[starts],
        moves=moves,
        left=left.astype(np.int32),
        right=right.astype(np.int32),
        feature=feature,
        threshold=np.where(split & ~categorical, binning.upper[bin_at], 0.0),
        missing_left=joined("missing_left")[kept] & split,
        category_offsets=offsets_of(n_words),
        category_words=words,
        value=np.where(split[:, None], 0.0, np.concatenate([each.values for each in grown])[kept]),
        gain=(joined("gain") * np.repeat([each.gain_unit for each in grown], sizes))[kept],
        count=count[kept],
        weight=joined("weight")[kept],
    )
