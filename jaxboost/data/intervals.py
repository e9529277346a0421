"""Kernels that cut a column's sorted values into a few intervals of about equal count.

An array of intervals has three rows: the lowest value, the highest value, and the number of table rows.
"""

import numpy as np

from jaxboost.compiling import kernel, subkernel

LOW, HIGH, COUNT = 0, 1, 2


@subkernel
def _heavy_count(count: np.ndarray, limit: int) -> tuple[int, int, int]:
    """The count above which a value gets an interval to itself; the intervals then to spare; the others' count.

    A value is heavy if it exceeds an even share of what the heavier ones leave. Each stretch of light values between
    heavy ones needs an interval too, so the bar is raised again if they do not all fit.
    """
    bar, before, rising = 2**62, -1, False
    while True:
        heavy, light, stretches = 0, 0, int(count[0] <= bar)
        for i in range(len(count)):
            heavy += count[i] > bar
            light += count[i] if count[i] <= bar else 0
        for i in range(len(count) - 1 if heavy else 0):
            stretches += (count[i] > bar) & (count[i + 1] <= bar)
        if heavy + stretches > limit:
            bar, rising = bar + bar // 8 + 1, True
        elif rising or heavy == before:
            return bar, limit - heavy - stretches, light
        else:
            bar, before = light // (limit - heavy), heavy


@subkernel
def _thin(low: np.ndarray, high: np.ndarray, count: np.ndarray, limit: int, out: np.ndarray, at: int) -> int:
    """Join neighbouring intervals into at most ``limit``, write them to ``out[:, at:]``, and return their number."""
    n, size, i = len(count), 0, 0
    bar, spare, light = _heavy_count(count, limit) if n > limit else (-1, 0, 0)
    while i < n:
        end, rest, pieces = i + 1, count[i], 1
        if rest <= bar:
            while end < n and count[np.uint64(end)] <= bar:
                rest += count[np.uint64(end)]
                end += 1
            extra = int(spare * (rest / light) + 0.5)
            extra = extra if extra < end - i else end - i - 1
            pieces, spare, light = 1 + extra, spare - extra, light - rest
        for left in range(pieces, 0, -1):
            first, total, twice_share = i, count[i], 2 * rest // left
            i += 1
            while i <= end - left and 2 * total + count[np.uint64(i)] <= twice_share:
                total += count[np.uint64(i)]
                i += 1
            out[LOW, at + size], out[HIGH, at + size], out[COUNT, at + size] = low[first], high[i - 1], total
            size, rest = size + 1, rest - total
    return size


@kernel
def cut_sorted(
    block: np.ndarray,
    features: np.ndarray,
    zeros: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    sizes: np.ndarray,
    count: np.ndarray,
) -> None:
    """Cut each row of ``block``, sorted with NaN last, whose value 0 stands for ``zeros`` more table rows.

    Feature j gets ``sizes[0, j]`` intervals within ``out[:, starts[j]:starts[j + 1]]``, and has ``sizes[1, j]``
    distinct values. The block is overwritten, as is ``count``, which is as long as a row.
    """
    one, leap, width = np.uint64(1), np.uint64(64), np.uint64(block.shape[1])
    for row in range(len(features)):
        values, j = block[row], features[row]
        n = first = np.uint64(0)
        while first < width and values[first] == values[first]:
            value, last = values[first], first + one
            while last < width and values[last] == value:
                last += leap if last + leap < width and values[last + leap] == value else one
            values[n], count[n] = value, last - first
            if value == 0:  # of either sign
                values[n], count[n] = 0, count[n] + zeros[row]
            n, first = n + one, last
        sizes[0, j] = _thin(values, values, count[:n], starts[j + 1] - starts[j], out, starts[j])
        sizes[1, j] = n


@kernel
def cut_merged(
    low: np.ndarray,
    high: np.ndarray,
    count: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Like `cut_sorted`, where feature j has the intervals ``bounds[j]:bounds[j + 1]``."""
    for j in range(len(bounds) - 1):
        a, b = bounds[j], bounds[j + 1]
        sizes[0, j] = _thin(low[a:b], high[a:b], count[a:b], starts[j + 1] - starts[j], out, starts[j])
