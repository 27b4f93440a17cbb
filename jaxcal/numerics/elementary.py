"""Elementary functions in float64 arithmetic that vectorises.

On a CPU, XLA may take these from the C library, one number at a time. The ones here are
as accurate, to a unit or two in the last place, and leave unusual arguments to that library.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics.namespace import AnyArray, in_numpy, namespace

_ROOT_HALF = 0x3FE6A09E667F3BCD  # the bits of √½
# Constants in pieces, of which all but the last are short enough for their multiples to be exact.
_HALF_PI = tuple(map(float.fromhex, ("1.921fb54", "1.10b46118p-30", "1.313198a2e037p-61")))
_LOG_2 = tuple(map(float.fromhex, ("1.62e42f8p-1", "1.be8e7bcd5e4f2p-27")))
_LARGEST_ANGLE = 1e7  # fewer than 2²³ quarter turns


def sin(x: Array) -> Array:
    return lax.cond(jnp.any(jnp.abs(x) > _LARGEST_ANGLE), lax.sin, lambda x: _turned_sine(x, 0), x)


def cos(x: Array) -> Array:
    return lax.cond(jnp.any(jnp.abs(x) > _LARGEST_ANGLE), lax.cos, lambda x: _turned_sine(x, 1), x)


def log(x: Array) -> Array:
    edge = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, jnp.inf, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), _log(x), edge)


def power(x: Array, y: Array) -> Array:
    """`x ** y`. Whole and half exponents often have exact results, so the library takes them."""
    usual = jnp.all((jnp.abs(y) < 100) & (2 * y != jnp.floor(2 * y)))
    usual &= jnp.all((x >= 0) & (x < jnp.inf))
    return lax.cond(usual, _power, lax.pow, x, y)


def asinh(u: AnyArray) -> AnyArray:
    """In NumPy or JAX."""
    return np.arcsinh(u) if in_numpy(u) else _asinh(u)


@jax.custom_jvp
def _asinh(u: Array) -> Array:
    """Accurate to rounding in absolute terms, and level beyond ±1e18. Takes float32 too."""
    size = jnp.minimum(jnp.abs(u), 1e18)
    log = _log if u.dtype == jnp.float64 else jnp.log
    return jnp.sign(u) * log(size + jnp.sqrt(1 + size**2))


_asinh.defjvps(lambda change, _, u: change * lax.rsqrt(1 + jnp.minimum(jnp.abs(u), 1e18) ** 2))


def _turned_sine(x: Array, quarters: int) -> Array:
    """The sine of `x` plus some quarter turns."""
    turns = jnp.round(x * (2 / math.pi))
    for piece in _HALF_PI:
        x = x - turns * piece
    odd, even = (
        polynomial(x * x, [(-1) ** k / math.factorial(2 * k + extra) for k in range(1, 9)])
        for extra in (1, 0)
    )
    # Converting to integers would not vectorise on every processor.
    quadrant = turns + quarters - 4 * jnp.floor((turns + quarters) / 4)
    value = jnp.where((quadrant == 1) | (quadrant == 3), 1 + x * x * even, x + x * x * x * odd)
    return jnp.where(quadrant >= 2, -value, value)


def _log(x: Array) -> Array:
    """For positive, normal `x`."""
    exponent, mantissa = _decomposed(x)
    excess = mantissa - 1
    ratio = excess / (mantissa + 1)
    # The excess is exact and equals ratio · (2 + excess), so only a correction to it is rounded.
    correction = ratio * (_log_series(ratio) - excess)
    return exponent * _LOG_2[0] + (excess + (correction + exponent * _LOG_2[1]))


def _power(x: Array, y: Array) -> Array:
    """`exp(y log x)`, with the product in two pieces, since `exp` magnifies its rounding."""
    exponent, mantissa = _decomposed(x)
    excess = mantissa - 1
    reciprocal = 1 / (mantissa + 1)
    ratio = _leading(excess * reciprocal)
    total = _leading(mantissa + 1)
    rest = (excess - ratio * total - ratio * (mantissa - (total - 1))) * reciprocal
    whole = exponent * _LOG_2[0]
    small = 2 * rest + (ratio + rest) * _log_series(ratio + rest) + exponent * _LOG_2[1]
    high = _leading(whole + 2 * ratio + small)
    low = whole - high + 2 * ratio + small
    exact = _leading(y) * high
    inexact = (y - _leading(y)) * high + y * low
    rounded = exact + inexact
    value = jnp.exp(rounded) * (1 + (exact - rounded + inexact))
    return jnp.where(x > 0, value, jnp.where(y > 0, 0, jnp.inf))


def _decomposed(x: Array) -> tuple[Array, Array]:
    """The power of two, and a mantissa from √½ to √2."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    return exponent.astype(x.dtype), lax.bitcast_convert_type(bits - (exponent << 52), x.dtype)


def _leading(x: Array) -> Array:
    """The first 26 bits, so that a product of two such numbers is exact."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int64) & -(2**27), x.dtype)


def _log_series(ratio: Array) -> Array:
    """`log((1 + ratio) / (1 - ratio)) / ratio - 2`."""
    return ratio**2 * polynomial(ratio**2, [2 / k for k in range(3, 25, 2)])


def polynomial(x: Array, coefficients: Sequence[Any]) -> Array:
    """`Σ coefficients[k] xᵏ`, by Horner's rule."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def smoothstep(t: Array) -> Array:
    """The quintic that rises from 0 to 1 as `t` does, with two continuous derivatives."""
    t = namespace(t).clip(t, 0, 1)
    return t**3 * (10 + t * (6 * t - 15))
