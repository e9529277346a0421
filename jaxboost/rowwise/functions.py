"""The exponential and the logarithm, and what follows from them, as float64 arithmetic that has no branch.

LLVM would call the C library once per lane. These are within a few units in the last place, and as in XLA, a subnormal
number counts as 0.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

_LOG_TWO_HIGH = math.floor(math.log(2) * 2**32) / 2**32  # its product with an exponent is exact
_LOG_TWO_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52  # adding it rounds to a whole number, which is then in the low bits


def _economised(series: list[float], domain: list[float], n_terms: int) -> list[Any]:
    """The coefficients of a shorter polynomial that is as close as can be to a power series."""
    return Polynomial(series).convert(domain, Chebyshev).truncate(n_terms).convert(kind=Polynomial).coef.tolist()


def _polynomial(x: jax.Array, coefficients: list[float]) -> jax.Array:
    return functools.reduce(
        lambda total, c: total * x + c, coefficients[-3::-1], coefficients[-1] * x + coefficients[-2]
    )


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int64)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float64)


def _reduced(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``exp(x)`` as ``power * (2 + r * factor)``. The power of two is 0 at the lower end, and finite at the upper."""
    x = lax.clamp(-708.4, x, 709.9)
    rounded = x * (1 / math.log(2)) + (_ROUNDER + 1022)
    whole = rounded - (_ROUNDER + 1022)
    r = x - whole * _LOG_TWO_HIGH - whole * _LOG_TWO_LOW
    series = _economised([2 / math.factorial(n) for n in range(2, 20)], [-0.347, 0.347], 10)
    return _float(_bits(rounded) << 52), r, _polynomial(r, [2.0, *series])


def exp(x: jax.Array) -> jax.Array:
    power, r, factor = _reduced(x)
    return power * (2 + r * factor)


def expm1(x: jax.Array) -> jax.Array:
    power, r, factor = _reduced(x)
    return 2 * (0.5 * power * (r * factor) + (power - 0.5))


def _log(x: jax.Array, less_one: jax.Array | None) -> jax.Array:
    """``less_one`` is ``x - 1``, if the caller knows it more precisely."""
    biased = lax.shift_right_logical(_bits(x) + ((1023 << 52) - np.float64(0.5**0.5).view(np.int64)), np.int64(52))
    exponent = _float(biased | np.float64(_ROUNDER).view(np.int64)) - (_ROUNDER + 1023)
    f = _float(_bits(x) - (biased << 52) + (1023 << 52)) - 1
    f = f if less_one is None else lax.select(exponent == 0, less_one, f)
    s = f / (2 + f)  # log(1 + f) is 2 atanh(s), and 2s is f - fs
    series = _economised([2 / n for n in range(3, 33, 2)], [0, 0.0295], 7)
    result = exponent * math.log(2) + (f - s * (f - s * s * _polynomial(s * s, series)))
    result = lax.select(x < np.finfo(float).tiny, lax.select(x < 0, np.nan, -np.inf), result)
    return lax.select(x < np.inf, result, x)


def tanh(x: jax.Array) -> jax.Array:
    grown = expm1(2 * lax.clamp(-20.0, x, 20.0))
    return grown / (grown + 2)


def cosh(x: jax.Array) -> jax.Array:
    root = exp(lax.abs(x) / 2)
    return 0.5 * root * root + 0.5 / (root * root)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """It loses as many bits as ``y * log(x)`` has before the point."""
    size = lax.select((y == 0) | (lax.abs(x) == 1), 1.0, exp(y * _log(lax.abs(x), None)))
    is_whole, is_even = lax.floor(y) == y, 2 * lax.floor(y / 2) == y
    of_negative = lax.select(is_whole, lax.select(is_even, size, -size), lax.select(x == -np.inf, size, np.nan))
    return lax.select(_bits(x) >= 0, size, lax.select(x == 0, lax.select(is_whole, of_negative, size), of_negative))


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": expm1,
    "log": lambda x: _log(x, None),
    "log1p": lambda x: _log(1 + x, x),
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "pow": power,
    "tanh": tanh,
    "cosh": cosh,
    "sinh": lambda x: tanh(x) * cosh(x),
}
