"""From the sizes of a round's derivatives to a tree's penalties. docs/method.md gives the rules.

It is a kernel so that a `Stride` can call it between two rounds, and it serves both engines.
"""

import math
from dataclasses import dataclass

import numpy as np

from jaxboost.native.jobs import Member
from jaxboost.native.structs import F32, F64, I64, Struct, callee, helper

_RAREST = 100.0
_RIDGE, _ROUGH_RIDGE, _LEAST_CHILD = 0.85, 0.3, 5.0  # the defaults, in telling rows
_LEAST_SKETCHED = 15.0  # rows: a split that suits a sketch gives the other directions noise
_FEW_ROWS = 12_000
_OWN_RIDGE = 10.0  # a leaf's ridge is at most this many times what its own curvature would give
_N_NORMALS = 2**14
NORMALS = np.random.default_rng(0).standard_normal(_N_NORMALS)


@dataclass(frozen=True)
class Penalties:
    reg_lambda: float | None = 0.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    min_child_weight: float | None = None


class Tuning(Struct):
    """Penalties are in the units of the derivatives."""

    # The step.
    n_rows: int
    k: int
    sums: F64  # what `Scores.derive` gave
    n_sums: int
    given_lambda: float  # NaN for the default
    given_child: float
    counts_rows: int  # else the two are sums of h, as in XGBoost
    is_rough: int
    bend: float

    # The tree.
    n_outputs: int
    n_hessians: int
    columns: I64  # of the Hessian; the first ones are its outputs
    n_mixtures: int  # in its sketch, or 0
    seed: int
    normals: F64

    # For the leaves.
    ridge: F64  # (k,)
    own_share: float  # as in `Shrinkage`

    # For the learner, as in `Derivatives`.
    grad_size: F64
    hess_size: F64
    reg_lambda: F64
    min_child_weight: float
    row_hess: float
    noise_gain: float
    mixtures: F32  # (n_outputs, n_mixtures)


@helper
def _rarity(t: Tuning) -> float:
    """How many rows it takes to hold one telling row: 1 if all g are equally large, more if events are rare."""
    squared_size = 0.0
    for i in range(t.k):
        squared_size += t.sums[1 + i] * t.sums[1 + i]
    rarity = t.n_rows * t.sums[t.n_sums - 1] / max(squared_size, 1e-300)
    # Among many classes each is rare, but every row tells about one of them.
    return min(rarity if t.is_rough else max(rarity / max(t.k - 1, 1), 1.0), _RAREST)


@helper
def _least_rows(t: Tuning, rarity: float) -> float:
    if t.n_mixtures:  # half of the trees may still set a few rows apart, and any tree a few outliers
        return _LEAST_SKETCHED / rarity if t.seed & 1 else 0.0
    # Noise must not carry a leaf beyond the radius, which a quadratic loss does not have.
    least = _LEAST_CHILD * rarity * min(1.0, 8 * t.bend) * min(1.0, 8 * t.bend)
    if t.is_rough:
        return least
    if math.isnan(t.given_lambda):  # the default ridge is too weak for few rows
        least *= min(max(_FEW_ROWS / t.n_rows, 1.0), 2.0)
    return least * min(max(t.n_outputs - 1, 1), 3)


@helper
def _sketch(t: Tuning) -> None:
    """Replace the outputs by random mixtures of them, which each have the first one's Hessian. See `sketch.py`."""
    r, first, at = t.n_mixtures, t.hess_size[0], t.seed
    for i in range(t.n_outputs):
        scale = math.sqrt(first / (r * t.hess_size[i]))
        for j in range(r):
            t.mixtures[i * r + j] = t.normals[(at + i * r + j) & (_N_NORMALS - 1)] * scale
    for j in range(r):
        size = 0.0
        for i in range(t.n_outputs):
            size += t.sums[1 + t.columns[i]] * abs(t.mixtures[i * r + j])
        t.grad_size[j], t.hess_size[j], t.reg_lambda[j] = size, first, t.reg_lambda[0]
    t.min_child_weight *= r * first / t.n_rows / t.row_hess
    t.row_hess = r * first / t.n_rows


@callee
def tune(t: Tuning, m: Member) -> None:
    hess_sizes, all_hess, own_hess = t.sums + (1 + t.k), 0.0, 0.0
    ridge, least = t.given_lambda, t.given_child
    if t.counts_rows:
        rarity = _rarity(t)
        ridge = (_ROUGH_RIDGE if t.is_rough else _RIDGE) * rarity if math.isnan(ridge) else ridge
        least = min(_least_rows(t, rarity), t.n_rows / 20) if math.isnan(least) else least
    for i in range(t.k):
        t.ridge[i] = ridge * hess_sizes[i] / t.n_rows if t.counts_rows else ridge
        all_hess += hess_sizes[i]
    for i in range(t.n_hessians):
        column = t.columns[i]
        t.hess_size[i] = hess_sizes[column]
        if i < t.n_outputs:
            t.grad_size[i], t.reg_lambda[i] = t.sums[1 + column], t.ridge[column]
            own_hess += hess_sizes[column]
    t.own_share, t.row_hess = _OWN_RIDGE * ridge / t.n_rows, own_hess / t.n_rows
    t.min_child_weight = least * t.row_hess if t.counts_rows else least
    t.noise_gain = t.n_outputs * t.sums[t.n_sums - 1] / max(all_hess, 1e-30)
    if t.n_mixtures:
        _sketch(t)
