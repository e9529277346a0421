"""Derivatives as integers, whose sums are exact and so do not depend on threads or processes."""

import functools
import math
from typing import Any

import numpy as np

from jaxboost.learner.cpu.native import F32, I32, assume_no_overlap, callee, helper
from jaxboost.learner.cpu.rows import select_rows
from jaxboost.learner.cpu.sampling import mix
from jaxboost.learner.cpu.state import Scratch, State

# A gradient of fewer units is rounded at random, without bias, so that a small signal beside outliers survives.
# Larger ones are rounded to the nearest, which keeps equal rows equal.
DITHER_BELOW = 16.0


def headroom(n_rows: int) -> float:
    """What a lane may sum to so that it fits an int32 after each row is rounded up, and its size was a little low."""
    return (2.0**31 - 1 - n_rows) / 1.001


@helper
def choose_units(s: State) -> None:
    """Give each lane the finest unit that cannot overflow. A power of two keeps values such as 1 and 0.25 exact."""
    for lane in range(s.n_hessians + s.n_outputs):
        # Scans are in float32, which must hold the unit's inverse, and lambda in units.
        least = max(s.sizes[lane] / s.headroom, 2.0**-127, 2.0**-40 * s.reg_lambda[lane] if lane < s.n_outputs else 0.0)
        s.unit[lane] = math.ldexp(1.0, math.frexp(least)[1])
        s.per_unit[lane] = 1.0 / s.unit[lane]
    g_unit, gain_unit, h_unit = s.unit + s.n_hessians, 0.0, 0.0
    for k in range(s.n_outputs):
        gain_unit, h_unit = max(gain_unit, g_unit[k] * g_unit[k] / s.unit[k]), max(h_unit, s.unit[k])
    s.gain_unit, s.per_curvature = gain_unit, 1.0 / h_unit
    for k in range(s.n_outputs):
        s.ridge[k], s.alpha[k] = s.reg_lambda[k] / s.unit[k], min(s.reg_alpha[k] / g_unit[k], 2.0**31)
        s.worth[k] = g_unit[k] * g_unit[k] / s.unit[k] / gain_unit


@helper
def _round_rows(
    cells: I32, grad: F32, hess: F32, per_unit: F32, n: int, seed: int, k: int, n_hessians: int, lanes: int, width: int
) -> None:
    assume_no_overlap()
    for row in range(n):
        cell = cells + row * width
        for j in range(n_hessians):
            h = np.rint(np.float32(hess[row * n_hessians + j]) * np.float32(per_unit[j]))
            # At least 1 on the diagonal, so that a bin's sum is positive exactly if it has rows.
            cell[j] = max(h, np.float32(1.0)) if j < k else h
        for j in range(k):
            g = np.float32(grad[row * k + j]) * np.float32(per_unit[n_hessians + j])
            dither = np.float32(np.int32((mix(seed, row * k + j) >> 16) * 2 - 65535)) * np.float32(2.0**-17)
            cell[n_hessians + j] = np.rint(g + (dither if abs(g) < np.float32(DITHER_BELOW) else np.float32(0.0)))
        if lanes > k + n_hessians:
            cell[lanes - 1] = 1


@functools.cache
def quantise_kernel(n_outputs: int, n_hessians: int, n_lanes: int, width: int) -> Any:
    def quantise(s: State, w: Scratch, shard: int) -> None:
        """Fill the cells of a shard's rows, and give its sampled rows to the root."""
        first = shard * s.shard_rows
        grad, hess, cells = s.grad + first * n_outputs, s.hess + first * n_hessians, s.values + first * width
        size, seed = min(s.shard_rows, s.n_rows - first), mix(s.seed, -1 - shard)
        _round_rows(cells, grad, hess, s.per_unit, size, seed, n_outputs, n_hessians, n_lanes, width)
        select_rows(s, shard, s.is_sampled, 1)

    return callee(quantise, n_outputs, n_hessians, n_lanes, width)
