"""Random forests and rows, and a slow, obvious way to predict from them."""

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.model.forest import DTYPES, Forest, offsets_of

AWKWARD = [0.0, -0.0, np.inf, -np.inf, 1e-40, -1e-40, 1e-35, 1e300, -1e300, 1e305, 2.0**53, 2.0**53 - 1, 0.1, 1.0]


def first(forest, n_rounds):
    offsets = forest.round_offsets[: n_rounds + 1]
    return forest.take(np.arange(offsets[-1]), offsets)


def random_tree(rng, levels, n_outputs, n_splits, thresholds):
    """A forest of one tree. ``levels`` has each feature's number of levels, or None if it is numeric."""
    size = 2 * n_splits + 1
    fields = {name: np.zeros(size, dtype) for name, dtype in DTYPES.items()}
    for name in ("left", "right", "feature"):
        fields[name] -= 1
    words, leaves = [[] for _ in range(size)], [0]
    for child in range(1, size, 2):
        node = leaves.pop(rng.integers(len(leaves)))
        leaves += [child, child + 1]
        feature = rng.integers(len(levels))
        fields["left"][node], fields["right"][node] = rng.permutation([child, child + 1])
        fields["feature"][node], fields["missing_left"][node] = feature, rng.random() < 0.5
        fields["gain"][node] = rng.random()
        if levels[feature] is None:
            fields["threshold"][node] = rng.choice(thresholds)
        else:
            members = np.zeros(32 * (levels[feature] // 32 + 1), bool)
            members[: levels[feature] + 1] = rng.random(levels[feature] + 1) < rng.choice([0.05, 0.5])
            words[node] = np.packbits(members, bitorder="little").view("<u4").tolist()
    moves = rng.random(n_outputs) < 0.8
    moves[rng.integers(n_outputs)] = True
    fields["value"] = np.zeros((size, n_outputs))
    fields["value"][leaves] = np.where(moves, rng.normal(size=(len(leaves), n_outputs)), 0.0)
    fields["count"][leaves] = rng.integers(1, 50, len(leaves))
    for node in np.flatnonzero(fields["left"] >= 0)[::-1]:
        fields["count"][node] = fields["count"][fields["left"][node]] + fields["count"][fields["right"][node]]
    fields.update(
        round_offsets=np.array([0, 1]),
        tree_offsets=np.array([0, size]),
        moves=moves[None],
        weight=fields["count"] / 2,
        category_offsets=offsets_of([len(each) for each in words]),
        category_words=np.array(sum(words, []), np.uint32),
    )
    return Forest(**fields)


def random_forest(seed, levels=(None, None, 5, None, 70), n_outputs=1, n_trees=6, max_splits=12, n_thresholds=30):
    rng = np.random.default_rng(seed)
    thresholds = np.concatenate([rng.normal(size=n_thresholds), [value for value in AWKWARD if value > -np.inf]])
    sizes = rng.integers(max_splits + 1, size=n_trees)
    trees = [random_tree(rng, levels, n_outputs, size, thresholds) for size in sizes]
    return Forest.concatenate([Forest.empty(n_outputs), *trees])


def random_rows(seed, forest, levels=(None, None, 5, None, 70), n_rows=200):
    """Encoded rows that sit on, just above and just below thresholds, with missing values and unknown levels."""
    rng = np.random.default_rng(seed)
    near = np.concatenate([forest.threshold[forest.threshold != 0], AWKWARD])
    pool = np.concatenate([near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf), rng.normal(size=len(near))])
    X = np.stack([rng.choice(pool if n is None else n + 1, n_rows) for n in levels], axis=1).astype(np.float64)
    X[rng.random(X.shape) < 0.1] = np.nan
    X[rng.random(X.shape) < 0.1] = 0.0
    return X


def schema_of(levels, names=None):
    """Level c of a categorical feature is the number c, so that encoded rows encode to themselves."""
    kinds = tuple("numeric" if n is None else "category" for n in levels)
    return Schema(names, kinds, {j: tuple(range(n)) for j, n in enumerate(levels) if n is not None})


def random_model(seed, levels=(None, None, 5, None, 70), n_outputs=None, names=None, forest=None, **fields):
    from jaxboost.model.model import Model

    forest = forest or random_forest(seed, levels, n_outputs or 1)
    base = np.random.default_rng(seed).normal(size=n_outputs or 1)
    return Model(forest=forest, schema=schema_of(levels, names), base=base, scalar=n_outputs is None, **fields)


def next_node(forest, root, node, row):
    x = float(row[forest.feature[node]])
    words = forest.category_words[forest.category_offsets[node] : forest.category_offsets[node + 1]].tolist()
    if x != x:
        left = forest.missing_left[node]
    elif words:
        left = x < 32 * len(words) and words[int(x) // 32] >> int(x) % 32 & 1
    else:
        left = x <= forest.threshold[node]
    return root + (forest.left[node] if left else forest.right[node])


def slow_leaves(forest, X):
    """(n, T): each row's leaf, as a position in the forest."""
    leaves = np.zeros((len(X), forest.n_trees), int)
    for i, row in enumerate(X):
        for t, root in enumerate(forest.roots):
            node = root
            while forest.left[node] >= 0:
                node = next_node(forest, root, node, row)
            leaves[i, t] = node
    return leaves


def slow_scores(forest, X, start=0.0):
    scores = np.zeros((len(X), forest.n_outputs)) + start
    for leaves in slow_leaves(forest, X).T:
        scores += forest.value[leaves]
    return scores
