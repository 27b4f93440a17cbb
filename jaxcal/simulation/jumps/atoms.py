"""Quantiles that fall on a point mass, such as those of a count."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxcal.simulation.contrasts.protocol import Summary

_CRITICAL = 1.96  # the normal quantile of a 95% interval


class _Shares(Summary):
    """The shares of the outputs that are below, and up to, each of some values (..., d)."""

    def __init__(self, values: Array) -> None:
        self.frames = values[None]

    def summarise(self, frame: Array, outputs: Array, weights: Array) -> Array:
        sides = jnp.stack([frame[..., None] > outputs.T, frame[..., None] >= outputs.T])
        return sides.astype(weights.dtype) @ weights


def on_atoms(
    measure: Callable[[Summary], tuple[Array, Array]], pilot: Array, levels: Array, m: Array | float
) -> tuple[Array, Array, Array]:
    """Whether each quantile (levels, d) is a point mass, with its value and its error if so.

    Smoothing would put it beside that value, with an error that says nothing of the next one. The
    error here is that of Woodruff's (1952) interval, which inverts one for the probability.
    `measure` gives a summary with its errors, and `pilot` holds some outputs (draws, d).
    """
    size, ordered = len(pilot), jnp.sort(pilot, axis=0)

    def at_rank(rank: Array) -> Array:
        index = jnp.clip(jnp.floor(rank), 0, size - 1).astype(jnp.int32)
        return ordered[index, jnp.arange(ordered.shape[1])]

    rank_error = jnp.sqrt(size * levels * (1 - levels))
    candidates = at_rank(size * levels + jnp.arange(-3, 4)[:, None, None] * rank_error)
    shares, errors = measure(_Shares(candidates))
    # A single draw may weigh 2 in a bootstrap.
    fits = (shares[0] < levels) & (levels <= shares[1]) & (shares[1] - shares[0] > 2.5 / m)

    def chosen(values: Array) -> Array:
        return jnp.take_along_axis(values, fits.argmax(axis=0)[None], axis=0)[0]

    value = chosen(candidates)
    beneath = chosen(shares[0] - levels + _CRITICAL * errors[0]) * size
    beyond = chosen(levels + _CRITICAL * errors[1] - shares[1]) * size
    first, last = jnp.sum(ordered[:, None] < value, 0), jnp.sum(ordered[:, None] <= value, 0)
    down = jnp.where(beneath > 0, value - at_rank(first - beneath), 0)
    up = jnp.where(beyond > 0, at_rank(last + beyond) - value, 0)
    error = jnp.where(jnp.isfinite(beneath + beyond), jnp.maximum(down, up) / _CRITICAL, jnp.inf)
    return fits.any(axis=0), value, error
