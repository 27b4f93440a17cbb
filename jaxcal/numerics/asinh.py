"""The inverse hyperbolic sine, which every draw passes through, in arithmetic that vectorises."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_ROOT_HALF = 0x3FE6A09E667F3BCD  # the bits of √½


@jax.custom_jvp
def asinh(u: Array) -> Array:
    """Accurate to rounding in absolute terms, and level beyond ±1e18."""
    size = jnp.minimum(jnp.abs(u), 1e18)
    return jnp.sign(u) * _log(size + jnp.sqrt(1 + size**2))


asinh.defjvps(lambda change, _, u: change * lax.rsqrt(1 + jnp.minimum(jnp.abs(u), 1e18) ** 2))


def _log(x: Array) -> Array:
    """For positive, normal `x`. XLA's float64 logarithm on a CPU takes one number at a time."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = jnp.zeros_like(x)
    for power in range(19, 0, -2):
        series = series * ratio**2 + 2 / power
    return exponent * math.log(2) + ratio * series
