"""Derivatives as integers, whose sums are exact and so do not depend on threads or processes."""

# mypy: allow-untyped-defs

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.learner.cpu.rows import select_rows
from jaxboost.learner.cpu.sampling import mix
from jaxboost.learner.cpu.state import State
from jaxboost.learner.cpu.vectors import BLOCK
from jaxboost.learner.policy import DITHER_BELOW
from jaxboost.native.jobs import Member
from jaxboost.native.structs import callee, helper
from jaxboost.simd import call, splat

DITHER_PERIOD = 4096


def dither_table(n_outputs: int) -> np.ndarray:
    """Evenly spaced offsets in (-0.5, 0.5), shuffled and repeated. Each run of rows reads them from a random start."""
    period = (np.random.default_rng(0).permutation(DITHER_PERIOD) + 0.5) / DITHER_PERIOD - 0.5
    return np.resize(period, DITHER_PERIOD + max(DITHER_PERIOD, n_outputs))


@helper
def choose_units(s: State) -> None:
    """Give each lane the finest unit that cannot overflow. A power of two keeps values such as 1 and 0.25 exact."""
    for lane in range(s.n_hessians + s.n_outputs):
        # Scans are in float32, which must hold the unit's inverse, and lambda in units.
        least = max(s.sizes[lane] / s.headroom, 2.0**-127, 2.0**-40 * s.reg_lambda[lane] if lane < s.n_outputs else 0.0)
        s.unit[lane] = math.ldexp(1.0, math.frexp(least)[1])
        if 0 < lane < s.n_outputs and not s.hessian_step and s.sizes[0] > 0:
            s.unit[lane] = max(s.unit[0] * s.sizes[lane] / s.sizes[0], 2.0**-127)
        s.per_unit[lane] = 1.0 / s.unit[lane]
    g_unit, gain_unit, h_unit = s.unit + s.n_hessians, 0.0, 0.0
    for k in range(s.n_outputs):
        gain_unit, h_unit = max(gain_unit, g_unit[k] * g_unit[k] / s.unit[k]), max(h_unit, s.unit[k])
    s.gain_unit, s.per_curvature, s.has_alpha = gain_unit, 1.0 / h_unit, 0
    for k in range(s.n_outputs):
        s.has_alpha |= s.reg_alpha[k] > 0
        s.ridge[k], s.alpha[k] = s.reg_lambda[k] / s.unit[k], min(s.reg_alpha[k] / g_unit[k], 2.0**31)
        s.worth[k], s.h_worth[k] = g_unit[k] * g_unit[k] / s.unit[k] / gain_unit, s.unit[k] / h_unit


@intrinsic(prefer_literal=True)
def _round(typing_context, target, source, per_unit, count, least, dither, dither_below):
    """For a constant ``count`` of lanes: scale, add ``dither`` to what is small, round, and keep at least ``least``."""

    def generate(context, builder, signature, args):
        def emit(start, size):
            def kind(item):  # a single lane stays a scalar, so that LLVM vectorises the loop over rows
                return item if size == 1 else ir.VectorType(item, size)

            def at(pointer):
                return builder.bitcast(builder.gep(pointer, [start]), kind(pointer.type.pointee).as_pointer())

            source, per_unit, dither = (builder.load(at(args[i]), align=4) for i in (1, 2, 5))
            least, below = (args[i] if size == 1 else splat(builder, args[i], size) for i in (4, 6))
            value = builder.fmul(source, per_unit)
            is_small = builder.fcmp_ordered("<", call(builder, "llvm.fabs", value), below)
            value = call(builder, "llvm.rint", builder.select(is_small, builder.fadd(value, dither), value))
            value = builder.select(builder.fcmp_ordered(">", value, least), value, least)
            builder.store(builder.fptosi(value, kind(cgutils.int32_t)), at(args[0]), align=4)

        n_blocks, rest = divmod(count.literal_value, BLOCK)
        with cgutils.for_range(builder, cgutils.intp_t(n_blocks)) as loop:
            emit(builder.mul(loop.index, cgutils.intp_t(BLOCK)), BLOCK)
        if rest:
            emit(cgutils.intp_t(n_blocks * BLOCK), rest)

    return types.none(target, source, per_unit, count, types.float32, dither, types.float32), generate


@functools.cache
def quantise_kernel(k: int, n_hessians: int, first_gradient: int, n_lanes: int, width: int) -> Any:
    n_diagonal, n_couplings, run = min(k, first_gradient), n_hessians - k, max(DITHER_PERIOD // k, 1)

    def quantise(s: State, m: Member, shard: int) -> None:
        """Fill the cells of a shard's rows, and give its sampled rows to the root."""
        first, grad, hess, cells, per_unit = shard * s.shard_rows, s.grad, s.hess, s.values, s.per_unit
        end = min(first + s.shard_rows, s.n_rows)
        for start in range(first, end, run):
            offsets = s.dither + mix(s.seed, -1 - start) % DITHER_PERIOD
            for row in range(start, min(start + run, end)):
                cell, h, dither = cells + row * width, hess + row * n_hessians, offsets + (row - start) * k
                # At least 1 on the diagonal, so that a bin's sum is positive exactly if it has rows.
                _round(cell, h, per_unit, n_diagonal, 1.0, h, 0.0)
                _round(cell + k, h + k, per_unit + k, n_couplings, -(2.0**31), h, 0.0)
                _round(
                    cell + first_gradient, grad + row * k, per_unit + n_hessians, k, -(2.0**31), dither, DITHER_BELOW
                )
                if n_lanes > first_gradient + k:
                    cell[n_lanes - 1] = 1
        select_rows(s, shard, s.is_sampled, 1)

    return callee(quantise, k, n_hessians, first_gradient, n_lanes, width)
