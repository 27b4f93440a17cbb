"""Order statistics without a sort, which XLA runs slowly on a CPU."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax


def smallest(values: Array, ranks: Array) -> Array:
    """The elements of the vector `values` that have the given ranks, counted from zero.

    Bisects on the bits of the answer, so time is linear. Differentiable in `values`.
    """
    bits = 8 * values.dtype.itemsize
    signed = jnp.dtype(f"int{bits}")
    raw = lax.bitcast_convert_type(lax.stop_gradient(values), signed)
    keys = jnp.where(raw < 0, raw ^ jnp.iinfo(signed).max, raw)  # integers in the floats' order
    counter = jnp.float32 if len(keys) < 2**24 else None  # which is faster, while it is exact

    def halve(_: int, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        middle = (low & high) + ((low ^ high) >> 1)  # their mean, without overflow
        reached = jnp.sum(keys <= middle[..., None], axis=-1, dtype=counter) > ranks
        return jnp.where(reached, low, middle + 1), jnp.where(reached, middle, high)

    limits = jnp.iinfo(signed)
    whole = jnp.full(ranks.shape, limits.min, signed), jnp.full(ranks.shape, limits.max, signed)
    _, found = lax.fori_loop(0, bits, halve, whole)
    return values[jnp.argmax(keys == found[..., None], axis=-1)]


def at_positions(values: Array, positions: Array) -> Array:
    """Order statistics at fractional ranks, by linear interpolation."""
    below = jnp.floor(positions)
    low, high = smallest(values, jnp.stack([below, jnp.ceil(positions)]))
    return low + (positions - below) * (high - low)
