"""Divide rows into training and held-out parts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.targets import Targets

Split = tuple[np.ndarray, np.ndarray]


def count_units(targets: Targets) -> int:
    """The number of parts that the rows may be divided into."""
    return len(targets) if targets.cluster is None else len(np.unique(_units(targets)))


def _units(targets: Targets) -> np.ndarray:
    """Ids, in order of first appearance, of the sets of rows that share a cluster or a group."""
    assert targets.cluster is not None
    ids = targets.cluster
    if targets.group is not None and not np.array_equal(ids, targets.group):
        from scipy.sparse import coo_array, csgraph

        size = ids.max() + targets.group.max() + 2
        links = coo_array((np.ones(len(ids), bool), (ids, ids.max() + 1 + targets.group)), shape=(size, size))
        ids = csgraph.connected_components(links, directed=False)[1][ids]
    _, first, codes = np.unique(ids, return_index=True, return_inverse=True)
    return first.argsort().argsort()[codes]


def fold_of_rows(targets: Targets, n_folds: int, seed: int, n_units: list[int], rank: int) -> np.ndarray:
    """Each row's fold. Clusters and groups stay whole; other rows are spread evenly by their y.

    ``n_units`` is `count_units` in every process, and ``rank`` the place of this one.
    """
    rng = np.random.default_rng(seed + rank)
    if targets.cluster is None:
        units, balance = np.arange(len(targets)), targets.first_y
    else:
        units = _units(targets)
        balance = -np.bincount(units)
    shuffled = rng.permutation(len(balance))
    order = shuffled[np.argsort(balance[shuffled], kind="stable")]
    deals = rng.permuted(np.tile(np.arange(n_folds), (len(order) // n_folds + 1, 1)), axis=1)
    if len(n_units) > 1:  # the deal that is cut short goes on where that of the process before it ended
        deals[-1] = (sum(n_units[:rank]) + np.arange(n_folds)) % n_folds
    fold = np.empty(len(order), np.int64)
    fold[order] = deals.ravel()[: len(order)]
    return fold[units]


def splits_of(fold: np.ndarray, n_splits: int) -> list[Split]:
    return [(np.flatnonzero(fold != i), np.flatnonzero(fold == i)) for i in range(n_splits)]


def given_splits(source: Any, data: Dataset, setting: str, whole_groups: bool) -> list[Split]:
    """The splits of a scikit-learn splitter, or index pairs, checked."""
    if hasattr(source, "split") and not isinstance(source, str):
        if not len(data):  # an empty shard, which a splitter would refuse
            return splits_of(np.empty(0), source.get_n_splits(data.X, data.y, data.cluster))
        source = source.split(data.X, data.y, data.cluster)
    if not isinstance(source, Iterable) or isinstance(source, str):
        raise TypeError(f"{setting} must be a number, a scikit-learn splitter or index pairs, but it is {source!r}.")
    splits, every = [], np.arange(len(data))
    for pair in source:
        try:
            train, held = (every[np.asarray(rows)] for rows in pair)
        except (IndexError, TypeError, ValueError) as error:
            message = f"Each split in {setting} must be a pair of non-empty arrays of positions below {len(data)}"
            raise ValueError(f"{message}: {error}") from error
        if whole_groups and data.group is not None and np.isin(data.group[held], data.group[train]).any():
            raise ValueError(f"{setting} divides a group, which the loss needs whole. Use GroupKFold, or a number.")
        splits.append((train, held))
    if not splits:
        raise ValueError(f"{setting} gave no split.")
    return splits
