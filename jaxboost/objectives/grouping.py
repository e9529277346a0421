"""Lay groups of any size out as a few rectangles, so that a group loss can be vectorised."""

from typing import NamedTuple

import numpy as np

# Padding a bucket to the next size is worth this many wasted pairs of rows, since each bucket is compiled.
_SPARE_PAIRS = 200_000


class Bucket(NamedTuple):
    rows: np.ndarray  # (groups, width) each group's rows in input order, padded with its first row
    mask: np.ndarray  # (groups, width) which of those are real
    weight: np.ndarray  # (groups,)


def buckets(group: np.ndarray, group_weight: np.ndarray | None) -> list[Bucket]:
    """Every group, whole, in a bucket whose width is at most half as much again."""
    order = np.argsort(group, kind="stable").astype(np.int32)
    _, starts, sizes = np.unique(group[order], return_index=True, return_counts=True)
    steps = 1 << np.maximum(np.ceil(np.log2(sizes)).astype(np.int64) - 2, 0)
    widths = -(-sizes // steps) * steps
    distinct = np.unique(widths)
    for width, wider in zip(distinct[:-1], distinct[1:], strict=True):
        if np.count_nonzero(widths == width) * wider**2 <= _SPARE_PAIRS:
            widths[widths == width] = wider
    result = []
    for width in np.unique(widths):
        start, size = starts[widths == width], sizes[widths == width]
        mask = np.arange(width) < size[:, None]
        rows = order[start[:, None] + np.arange(width) * mask]
        result.append(Bucket(rows, mask, np.ones(len(rows)) if group_weight is None else group_weight[rows[:, 0]]))
    return result
