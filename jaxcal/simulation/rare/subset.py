"""Subset simulation (Au and Beck, 2001): a small probability as a product of larger ones."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcal.core import callers
from jaxcal.numerics import trees
from jaxcal.simulation.rare.sampling import FIRST_STEP, Height, Points, move, normal, resample

_CHAIN = 8  # the points that each seed becomes. One point in this many is kept at each level.
_REACHED = 0.05  # the share of the points in the event, at which the last level is reached
_MARGIN = 4  # the last level is at least this many times as likely as the event


class Population(NamedTuple):
    """Points from the normal law, given that their height reaches some level."""

    points: Points
    probability: Array  # of that level
    ancestors: Array  # for each point, the independent draw that it descends from
    step: Array
    runs: Array

    def variance(self, shares: Array) -> Array:
        """That of the sum of the points' `shares`, from their descent (Chan and Lai, 2013)."""
        families = jax.ops.segment_sum(shares, self.ancestors, len(shares))
        return jnp.sum((families - families.mean()) ** 2)


def climb(
    height: Height,
    shape: tuple[int, int],
    level: ArrayLike,
    least: ArrayLike,
    most_runs: ArrayLike,
    key: Array,
) -> Population:
    """Raise the population until enough of it reaches `level`, or its probability is `least`."""
    size = shape[0]
    level_runs = size - size // _CHAIN

    def goes_on(population: Population) -> Array:
        heights = population.points.heights
        is_short = jnp.mean(heights >= level) < _REACHED
        can_rise = heights.max() > heights.min()
        can_pay = population.runs + level_runs <= most_runs
        can_pay &= jnp.logical_not(callers.has_left(population.runs))
        return is_short & can_rise & can_pay & (population.probability > least)

    def rise(population: Population) -> Population:
        for_seeds, for_moves = jax.random.split(jax.random.fold_in(key, population.runs))
        floor = _next_floor(population.points.heights, level)
        kept = (population.points.heights >= floor).astype(float)
        chosen = resample(kept, size // _CHAIN, for_seeds)
        seeds = trees.take(population.points, chosen)

        def advance(state: tuple[Points, Array], key: Array) -> tuple[tuple[Points, Array], Points]:
            points, step = move(height, floor, *state, key)
            return (points, step), points

        keys = jax.random.split(for_moves, _CHAIN - 1)
        (_, step), moved = lax.scan(advance, (seeds, population.step), keys)
        chains = jax.tree.map(lambda first, rest: jnp.vstack([first[None], rest]), seeds, moved)
        return Population(
            points=trees.join_rows(chains),
            probability=population.probability * kept.mean(),
            ancestors=jnp.tile(population.ancestors[chosen], _CHAIN),
            step=step,
            runs=population.runs + level_runs,
        )

    scores = normal(jax.random.fold_in(key, 0), shape)
    first = Population(
        points=Points(scores, height(scores)),
        probability=jnp.ones(()),
        ancestors=jnp.arange(size, dtype=jnp.int32),
        step=jnp.full((), FIRST_STEP, float),
        runs=jnp.int32(size),
    )
    return lax.while_loop(goes_on, rise, first)


def _next_floor(heights: Array, level: ArrayLike) -> Array:
    size = len(heights)
    kept = jnp.maximum(size // _CHAIN, _MARGIN * jnp.sum(heights >= level))
    floor = jnp.sort(heights)[size - kept]
    # Where most points share one height, as counts do, only those above it make progress.
    above = jnp.min(heights, where=heights > floor, initial=heights.max())
    floor = jnp.where(jnp.mean(heights >= floor) > 0.5, above, floor)
    return jnp.minimum(floor, level)
