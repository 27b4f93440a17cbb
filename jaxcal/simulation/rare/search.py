"""The probability of `height ≥ level`, by importance sampling and subset simulation together.

Importance sampling is the more exact where its proposal covers the event, and is silently wrong
where it does not. So it takes only the region in which its weights are bounded. Subset simulation
takes the rest, and is repeated for as long as that rest leaves too large an error.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics import trees
from jaxcal.numerics.lanes import select
from jaxcal.simulation.rare.budget import Budget
from jaxcal.simulation.rare.proposal import Mixture, find_proposal
from jaxcal.simulation.rare.sampling import Height, Points, Tail, resample
from jaxcal.simulation.rare.subset import climb

_LEAST_PROBABILITY = 1e-20  # at which subset simulation gives up
_UNIT = 1e-10  # of probability, in which squares do not underflow in single precision
_MOST_REPEATS = 16
_BLOCK = 4096
_AIM = 1.5  # a quantile's search is for a level that is this many times as likely
_GUESS_MARGIN = 16  # the guess is read from a population that is up to this many times as likely
_ACCEPTED = (0.7, 4.0)  # the range of that ratio within which its points resolve the quantile
_MOST_ATTEMPTS = 4


class Found(NamedTuple):
    tail: Tail
    error: Array  # of the event's probability, relative to it
    points: Points  # equally likely points of the event
    runs: Array


class _Parts(NamedTuple):
    """The estimate so far. `rest` is what importance sampling leaves, in `_UNIT`."""

    subsets: Tail  # a row for each repeat
    repeats: Array
    rest: Array  # summed over the repeats
    rest_variance: Array
    points: Points
    runs: Array


def search_event(
    height: Height,
    dimensions: int,
    level: Array,
    budget: Budget,
    most_runs: Array | int,
    key: Array,
) -> Found:
    for_proposal, for_draws, for_points, for_subsets = jax.random.split(key, 4)
    mixture = find_proposal(height, dimensions, level, budget, for_proposal)
    count, size = budget.importance_draws, budget.gradient_points
    drawn = _importance_sample(height, mixture, count, for_draws)
    cap = _weight_cap(drawn, level, budget.least_hits)
    drawn = drawn._replace(weights=jnp.where(drawn.weights <= cap, drawn.weights, 0))
    shares = drawn.within(level) / _UNIT
    covered = shares.sum()
    covered_variance = count * shares.var()

    def error(parts: _Parts) -> Array:
        variance = covered_variance + parts.rest_variance / parts.repeats**2
        return jnp.sqrt(variance) / (covered + parts.rest / parts.repeats)

    def goes_on(parts: _Parts) -> Array:
        usual_runs = (parts.runs - budget.for_importance) / parts.repeats + budget.population
        can_pay = (parts.runs + usual_runs <= most_runs) & (parts.repeats < _MOST_REPEATS)
        helps = parts.rest_variance / parts.repeats**2 > covered_variance / 4
        return (parts.repeats == 0) | (can_pay & helps & (error(parts) > budget.wanted_error))

    def repeat(parts: _Parts) -> _Parts:
        keys = jax.random.split(jax.random.fold_in(for_subsets, parts.repeats), 3)
        shape = budget.population, dimensions
        last = climb(height, shape, level, _LEAST_PROBABILITY, most_runs - parts.runs, keys[0])
        is_left = mixture.likelihood_ratio(last.points.scores) / count > cap
        row = Tail(last.points.heights, is_left * last.probability / budget.population)
        shares = row.within(level) / _UNIT
        rest = parts.rest + shares.sum()
        # Each repeat takes its share of the places, as in reservoir sampling.
        new = trees.take(last.points, resample(shares, size, keys[1]))
        replaced = jax.random.uniform(keys[2], (size,)) * rest < shares.sum()
        return _Parts(
            subsets=jax.tree.map(
                lambda rows, own: rows.at[parts.repeats].set(own), parts.subsets, row
            ),
            repeats=parts.repeats + 1,
            rest=rest,
            rest_variance=parts.rest_variance + last.variance(shares),
            points=jax.vmap(select)(replaced, new, parts.points),
            runs=parts.runs + last.runs,
        )

    blank = jnp.zeros((_MOST_REPEATS, budget.population))
    first = _Parts(
        subsets=Tail(blank, blank),
        repeats=jnp.int32(0),
        rest=jnp.zeros(()),
        rest_variance=jnp.zeros(()),
        points=Points(jnp.zeros((size, dimensions)), jnp.zeros(size)),
        runs=jnp.int32(budget.for_importance),
    )
    parts = lax.while_loop(goes_on, repeat, first)

    for_numbers, for_choice = jax.random.split(for_points)
    numbers = resample(shares, size, for_numbers)
    points = Points(mixture.draw(numbers, count, for_draws), drawn.heights[numbers])
    whole = covered + parts.rest / parts.repeats
    is_covered = jax.random.uniform(for_choice, (size,)) * whole < covered
    subsets = Tail(parts.subsets.heights.ravel(), parts.subsets.weights.ravel() / parts.repeats)
    return Found(
        tail=jax.tree.map(jnp.append, drawn, subsets),
        error=error(parts),
        points=jax.vmap(select)(is_covered, points, parts.points),
        runs=parts.runs,
    )


def search_quantile(
    height: Height, dimensions: int, probability: Array, budget: Budget, key: Array
) -> Found:
    """Search at a level that is reached with about this probability.

    Subset simulation guesses the level. If the search finds it far off, as where a way to fail was
    missed, it tries again at the level that it found.
    """
    aim, shape = _AIM * probability, (budget.population, dimensions)
    for_guess, key = jax.random.split(key)
    last = climb(height, shape, jnp.inf, _GUESS_MARGIN * aim, budget.for_search // 5, for_guess)
    weights = jnp.full(budget.population, last.probability / budget.population)
    guess = Tail(last.points.heights, weights).level(aim)

    @jax.jit  # so that it is traced once
    def attempt(level: Array, runs: Array, number: Array) -> Found:
        own = jax.random.fold_in(key, number)
        found = search_event(height, dimensions, level, budget, budget.for_search - runs, own)
        return found._replace(runs=runs + found.runs)

    def again(state: tuple[Found, Array, Array, Array]) -> tuple[Found, Array, Array, Array]:
        found, level, number, _ = state
        found = attempt(level, found.runs, number)
        ratio = found.tail.probability(level) / probability
        following = found.tail.level(aim)
        is_near = ((_ACCEPTED[0] < ratio) & (ratio < _ACCEPTED[1])) | (following == level)
        can_pay = found.runs + budget.for_importance + 2 * last.runs <= budget.for_search
        return found, following, number + 1, ~is_near & can_pay & (number + 1 < _MOST_ATTEMPTS)

    zero = jnp.int32(0)
    blank = trees.zeros_like_result(attempt, guess, last.runs, zero)._replace(runs=last.runs)
    return lax.while_loop(lambda state: state[3], again, (blank, guess, zero, jnp.bool_(True)))[0]


def _importance_sample(height: Height, mixture: Mixture, count: int, key: Array) -> Tail:
    def of_block(numbers: Array) -> Tail:
        scores = mixture.draw(numbers, count, key)
        return Tail(height(scores), mixture.likelihood_ratio(scores) / count)

    numbers = jnp.arange(count, dtype=jnp.int32).reshape(-1, math.gcd(count, _BLOCK))
    return trees.join_rows(lax.map(of_block, numbers))


def _weight_cap(drawn: Tail, level: Array, hits: float) -> Array:
    """The largest weight that is `1 / hits` of the sum of those up to it in the event.

    It is 0 where a few draws would carry the whole estimate.
    """
    shares = drawn.within(level)

    def lowered(cap: Array) -> Array:
        return jnp.sum(shares, where=shares <= cap) / hits

    largest = jnp.full((), jnp.finfo(shares.dtype).max)
    return lax.while_loop(lambda cap: lowered(cap) < cap, lowered, largest)
