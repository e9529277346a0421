"""Kernels that cut a column's sorted values into a few intervals of about equal count.

An array of intervals has three rows: the lowest value, the highest value, and the number of table rows.
"""

import numpy as np

from jaxboost.compiling import kernel, subkernel

LOW, HIGH, COUNT = 0, 1, 2


@subkernel
def _heavy_count(count: np.ndarray, limit: int) -> tuple[float, int, float]:
    """The count from which a value gets an interval to itself; the intervals then to spare; the other values' count.

    A value is heavy if it exceeds an even share of what the heavier ones leave. Each stretch of light values between
    heavy ones needs an interval too, so the bar is raised again if they do not all fit.
    """
    bar, before, rising = np.inf, -1, False
    while True:
        heavy, stretches, light, after_heavy = 0, 0, 0.0, True
        for c in count:
            is_heavy = c >= bar
            heavy += is_heavy
            stretches += after_heavy and not is_heavy
            light += 0.0 if is_heavy else c
            after_heavy = is_heavy
        if heavy + stretches > limit:
            bar, rising = bar * 1.1, True
        elif rising or heavy == before:
            return bar, limit - heavy - stretches, light
        else:
            bar, before = light / (limit - heavy), heavy


@subkernel
def _thin(low: np.ndarray, high: np.ndarray, count: np.ndarray, limit: int, out: np.ndarray, at: int) -> int:
    """Join neighbouring intervals into at most ``limit``, write them to ``out[:, at:]``, and return their number."""
    n, size, i = len(count), 0, 0
    bar, spare, light = _heavy_count(count, limit) if n > limit else (0.0, 0, 0.0)
    while i < n:
        end, rest, pieces = i + 1, count[i], 1
        if rest < bar:
            while end < n and count[end] < bar:
                rest += count[end]
                end += 1
            extra = min(int(spare * rest / light + 0.5), spare, end - i - 1)
            pieces, spare, light = 1 + extra, spare - extra, max(light - rest, 1.0)
        for left in range(pieces, 0, -1):
            first, total, share = i, count[i], rest / left if left > 1 else np.inf
            i += 1
            while i <= end - left and total + 0.5 * count[i] < share:
                total += count[i]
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
    scratch: np.ndarray,
) -> None:
    """Cut each row of ``block``, sorted with NaN last, whose value 0 stands for ``zeros`` more table rows.

    Feature j gets ``sizes[0, j]`` intervals within ``out[:, starts[j]:starts[j + 1]]``, and has ``sizes[1, j]``
    distinct values. ``scratch`` is two rows of the block's width.
    """
    values, count = scratch[0], scratch[1]
    for row in range(len(features)):
        column, j = block[row], features[row]
        n, first, width = 0, 0, len(column)
        while first < width and column[first] == column[first]:
            value, last = column[first], first + 1
            while last < width and column[last] == value:
                last += 64 if last + 63 < width and column[last + 63] == value else 1
            values[n], count[n] = value + 0.0, last - first + (zeros[row] if value == 0 else 0)
            n, first = n + 1, last
        sizes[0, j] = _thin(values, values, count[:n], starts[j + 1] - starts[j], out, starts[j])
        sizes[1, j] = n


@kernel
def cut_merged(merged: np.ndarray, bounds: np.ndarray, starts: np.ndarray, out: np.ndarray, sizes: np.ndarray) -> None:
    """Like `cut_sorted`, from each feature's intervals ``merged[:, bounds[j]:bounds[j + 1]]``."""
    for j in range(len(bounds) - 1):
        a, b = bounds[j], bounds[j + 1]
        low, high, count = merged[LOW][a:b], merged[HIGH][a:b], merged[COUNT][a:b]
        sizes[0, j] = _thin(low, high, count, starts[j + 1] - starts[j], out, starts[j])
