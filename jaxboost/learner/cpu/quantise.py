"""Derivatives as integers, whose sums are exact and so do not depend on threads or processes."""

import functools
import math
from typing import Any

import numpy as np

from jaxboost.learner.cpu.native import callee, helper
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
    for lane in range(s.n_outputs + s.n_hessians):
        least = s.sizes[lane] / s.headroom
        unit = math.ldexp(1.0, math.frexp(least)[1]) if least > 0 else 2.0**-200
        s.unit[lane], s.per_unit[lane] = unit, 1.0 / unit


@functools.cache
def quantise_kernel(n_outputs: int, n_hessians: int, n_lanes: int, width: int) -> Any:
    def quantise(s: State, w: Scratch, shard: int) -> None:
        """Fill the cells of a shard's rows, and give its sampled rows to the root."""
        first = shard * s.shard_rows
        grad, hess, cells = s.grad + first * n_outputs, s.hess + first * n_hessians, s.values + first * width
        per_unit, seed = s.per_unit, mix(s.seed, -1 - shard)
        for row in range(min(s.shard_rows, s.n_rows - first)):
            cell = cells + row * width
            for k in range(n_outputs):
                g = grad[row * n_outputs + k] * per_unit[n_hessians + k]
                dither = np.int32(mix(seed, row * n_outputs + k) >> 12) * 2.0**-20
                cell[n_hessians + k] = np.floor(g + (dither if abs(g) < DITHER_BELOW else 0.5))
                # At least 1, so that a bin's Hessian is positive exactly if it has rows.
                cell[k] = max(hess[row * n_hessians + k] * per_unit[k] + 0.5, 1.0)
            for k in range(n_outputs, n_hessians):
                cell[k] = np.floor(hess[row * n_hessians + k] * per_unit[k] + 0.5)
            if n_lanes > n_outputs + n_hessians:
                cell[n_lanes - 1] = 1
        select_rows(s, shard, s.is_sampled, 1)

    return callee(quantise, n_outputs, n_hessians, n_lanes, width)
