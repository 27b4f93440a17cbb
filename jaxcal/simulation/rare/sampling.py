"""Random steps in the space of normal scores, and weighted samples of heights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.lanes import select

# The output as a function of scores (points, dimensions), turned so that the event is
# `height ≥ level`. It is infinite only where the simulator gives NaN.
Height = Callable[[Array], Array]

FIRST_STEP = 0.6
_ACCEPTANCE = 0.4  # the share of proposals that the step is tuned to accept


class Points(NamedTuple):
    scores: Array
    heights: Array


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Made in single precision, which takes half the time."""
    return jax.random.normal(key, shape, jnp.float32).astype(float)


def move(
    height: Height, level: Array, points: Points, step: Array, key: Array
) -> tuple[Points, Array]:
    """One Markov step that keeps the normal law given `height ≥ level`, and the next `step`.

    The proposal is `√(1 − step²) z + step · ξ`, whose acceptance does not fall with the number of
    dimensions (Papaioannou, Betz, Zwirglmaier and Straub, 2015). All dimensions share the step:
    to scale each by the points' own spread would bias the probability.
    """
    scores = jnp.sqrt(1 - step**2) * points.scores + step * normal(key, points.scores.shape)
    heights = height(scores)
    accepted = heights >= level
    moved = jax.vmap(select)(accepted, Points(scores, heights), points)
    tuned = step * jnp.exp(accepted.mean(dtype=step.dtype) - _ACCEPTANCE)
    return moved, jnp.minimum(tuned, 1)


def resample(weights: Array, size: int, key: Array) -> Array:
    """Indices in proportion to `weights`, by systematic resampling."""
    totals = jnp.cumsum(weights / jnp.maximum(weights.max(), jnp.finfo(weights.dtype).tiny))
    places = (jnp.arange(size, dtype=totals.dtype) + jax.random.uniform(key)) / size * totals[-1]
    last = jnp.argmax(totals)
    return jnp.minimum(jnp.searchsorted(totals, places, side="right"), last)


class Tail(NamedTuple):
    """Heights with weights that sum, from any level near the event's, to its probability."""

    heights: Array
    weights: Array

    def within(self, level: Array) -> Array:
        """The weights of the heights that reach `level`, and 0 for the others."""
        return jnp.where(self.heights >= level, self.weights, 0)

    def probability(self, level: Array | float) -> Array:
        return jnp.sum(self.weights, where=self.heights >= level)

    def level(self, probability: Array) -> Array:
        """The greatest height that is reached with this probability, or else the least of all.

        It bisects on the heights themselves, which is exact at any scale and faster than sorting.
        """

        def between(ends: tuple[Array, Array]) -> Array:
            return (self.weights > 0) & (ends[0] < self.heights) & (self.heights < ends[1])

        def narrow(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            pivot = self.heights[jnp.argmax(between(ends))]
            is_reached = self.probability(pivot) >= probability
            return jnp.where(is_reached, pivot, ends[0]), jnp.where(is_reached, ends[1], pivot)

        least = jnp.min(self.heights, where=self.weights > 0, initial=jnp.inf)
        ends = least, jnp.full_like(least, jnp.inf)
        return lax.while_loop(lambda ends: between(ends).any(), narrow, ends)[0]

    def above(self, level: Array) -> Array:
        """The next height, or infinity."""
        is_higher = (self.weights > 0) & (self.heights > level)
        return jnp.min(self.heights, where=is_higher, initial=jnp.inf)
