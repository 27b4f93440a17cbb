"""A probability or quantile whose elements are searched for, where too few draws reach them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.numerics import trees
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.namespace import AnyArray, PyTree, special
from jaxcal.numerics.sizes import power_of_two_below
from jaxcal.numerics.trees import Struct, static
from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.protocol import Quantity
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.draws.blocks import Draws
from jaxcal.simulation.features import Feature, Measured, Setting
from jaxcal.simulation.jumps.stencil import steps_of_estimate
from jaxcal.simulation.problem import Simulating
from jaxcal.simulation.rare import sensitivity
from jaxcal.simulation.rare.budget import Budget
from jaxcal.simulation.rare.sampling import Tail
from jaxcal.simulation.rare.scores import NormalScores
from jaxcal.simulation.rare.search import Found, search_event, search_quantile
from jaxcal.simulation.simulation import Simulation

ENOUGH_DRAWS = 128  # in an event, for a relative error below 9%
_ORDINARY = 0.01  # from this probability on, the plain draws serve however few they are
_UNDEFINED = 0.02  # the largest share of an event on which the simulator may give NaN
_MOST_NUMBERS = 2**22  # in the simulator's largest array, over a block of points


def is_rare(tail: AnyArray, m: AnyArray) -> AnyArray:
    """Whether `m` plain draws are too few for an event of this probability."""
    return (tail < _ORDINARY) & (tail * m < ENOUGH_DRAWS)


class Events(NamedTuple):
    """The elements of a probability or quantile. They are data, so one program serves any."""

    column: np.ndarray  # of the output
    upper: np.ndarray  # a threshold; or the probability above a quantile
    lower: np.ndarray  # the least `−y` for `y` below the threshold; or the probability below


def events_of(quantity: Exceedance | Quantile, model: Model) -> Events:
    d = math.prod(model.traits.shape)
    if isinstance(quantity, Quantile):
        lower = np.repeat(np.ravel(quantity.level), d)
        upper = 1 - lower
    else:
        upper = quantity.table(d).ravel()
        # The number after zero is subnormal, and compiled code would take it for zero.
        after = np.nextafter(-upper.astype(model.dtype), np.inf)
        lower = np.where(upper == 0, np.finfo(model.dtype).tiny, after).astype(float)
    return Events(np.arange(len(upper), dtype=np.int32) % d, upper, lower)


def wants_search(quantity: Quantity, model: Model, plain: Measured | None, m: AnyArray) -> AnyArray:
    """For each element, whether its less likely side is rare. A mean has no such side."""
    if isinstance(quantity, Quantile):
        events = events_of(quantity, model)
        return is_rare(np.minimum(events.upper, events.lower), m)
    if isinstance(quantity, Exceedance) and plain is not None:
        return is_rare(special(plain.value).expit(-abs(plain.value)), m)
    return np.zeros(1, bool)


class Search(Struct):
    """All that it takes to search for the elements of a probability or quantile."""

    scores: NormalScores
    events: Events
    budget: Budget
    is_quantile: bool = static()
    takes_differences: bool = static()

    def refine(self, setting: Setting, plain: Measured, wanted: Array) -> Measured:
        """`plain`, with its `wanted` elements replaced by what a search finds."""
        key = _key(setting.simulation.draws)

        def one(element: tuple[Events, Measured, Array]) -> Measured:
            event, usual, is_wanted = element
            is_upper = event.upper < event.lower if self.is_quantile else usual.value < 0
            sign = jnp.where(is_upper, 1, -1).astype(float)
            aim = jnp.where(is_upper, event.upper, event.lower)

            def searched() -> Measured:
                surface = _Surface(self, setting, event.column, sign)
                if self.is_quantile:
                    return surface.quantile(aim, key)
                return surface.probability(aim, key, usual)

            return replace_if(is_wanted, searched, usual)

        return lax.map(one, (self.events, plain, wanted))


class RareFeature(NamedTuple):
    """The target of studies and bootstraps, which decides for each replication whether to search."""

    feature: Feature
    search: Search

    def measure(self, problem: Simulating, solution: Solution) -> tuple[Array, Array]:
        plain = self.feature.elements(problem, solution)
        setting = self.feature.setting(problem, solution)
        model, m = setting.simulation.model, setting.simulation.draws.m
        wanted = wants_search(self.feature.quantity.code, model, plain, m)
        measured = self.search.refine(setting, plain, wanted & jnp.isfinite(solution.theta).all())
        return self.feature.shaped(measured, model)


class _Surface:
    """One output, times a sign, as a function of the normal scores.

    With recorded conditions, one more score chooses a row of them.
    """

    def __init__(self, search: Search, setting: Setting, column: AnyArray, sign: Array) -> None:
        self.search = search
        self.setting = setting
        self.column = column
        self.sign = sign
        self.rows = max(map(len, jax.tree.leaves(setting.simulation.overrides)), default=1)
        self.simulation = _with_rows_in_order(setting.simulation, self.rows)
        self.dimensions = search.scores.dimensions + (self.rows > 1)
        self.height = jax.jit(lambda scores: self._height(scores, setting.vector))

    def probability(self, level: Array, key: Array, usual: Measured) -> Measured:
        """In logits. Where the search finds nothing, the `usual` draws' bound remains."""
        budget = self.search.budget
        found = search_event(self.height, self.dimensions, level, budget, budget.for_search, key)
        probability = found.tail.probability(level)
        if self.search.takes_differences:
            gradient = self._log_gradient(found, level)
        else:
            slope = sensitivity.level_slope(found.tail, level, probability, found.error)
            gradient = self._level_gradient(found, level, slope) / slope
        logit = jnp.log(probability) - jnp.log1p(-probability)
        gradient = gradient / (1 - probability)
        error = found.error / (1 - probability)
        measured = self._measured(logit, error, gradient, found.tail, probability)
        return jax.tree.map(lambda a, b: jnp.where(probability > 0, a, b), measured, usual)

    def quantile(self, probability: Array, key: Array) -> Measured:
        found = search_quantile(self.height, self.dimensions, probability, self.search.budget, key)
        level = found.tail.level(probability)
        slope = sensitivity.level_slope(found.tail, level, probability, found.error)
        if self.search.takes_differences:
            gradient = self._log_gradient(found, level) * slope
        else:
            gradient = self._level_gradient(found, level, slope)
        return self._measured(level, found.error * slope, gradient, found.tail, probability)

    def _measured(
        self, value: Array, error: Array, gradient: Array, tail: Tail, probability: Array
    ) -> Measured:
        """With the output's own sign, and with the error of the parameters."""
        stderr = jnp.hypot(error, self.setting.parameter_errors(gradient[None])[0])
        is_undefined = tail.probability(jnp.inf) > _UNDEFINED * probability
        value = jnp.where(is_undefined, jnp.nan, self.sign * value)
        return Measured(value, jnp.where(jnp.isnan(stderr), jnp.inf, stderr), self.sign * gradient)

    def _level_gradient(self, found: Found, level: Array, slope: Array) -> Array:
        def derivatives(x: PyTree) -> Array:
            _, columns = self.simulation.linearised(x, self.setting.vector)
            return self.sign * columns[:, :, self.column].T

        each = self._in_blocks(derivatives, found.points.scores)
        return sensitivity.level_gradient(found.points, level, slope, each)

    def _log_gradient(self, found: Found, level: Array) -> Array:
        model, bounds = self.simulation.model, self.simulation.bounds

        def height(scores: Array, change: Array) -> Array:
            theta = model.free_part(self.setting.vector) + change
            if model.is_black_box and bounds is not None:
                theta = jnp.clip(theta, *bounds)
            return self._height(scores, model.merged(self.setting.vector, theta))

        steps = steps_of_estimate(self.setting.solution, self.setting.n)
        return sensitivity.log_gradient_by_differences(height, found.points, level, steps)

    def _height(self, scores: Array, vector: Array) -> Array:
        def output(x: PyTree) -> Array:
            return self.simulation.outputs(x, vector)[:, self.column]

        # NaN counts as part of the event, so that the search measures how likely it is.
        heights = self.sign * self._in_blocks(output, scores)
        return jnp.where(jnp.isnan(heights), jnp.inf, jnp.nan_to_num(heights))

    def _in_blocks(self, function: Callable[[PyTree], Array], scores: Array) -> Array:
        def of_block(scores: Array) -> Array:
            own = self.search.scores
            share = jax.scipy.special.ndtr(scores[:, -1])
            rows = jnp.minimum((share * self.rows).astype(jnp.int32), self.rows - 1)
            return function(self.simulation.inputs_in_rows(own(scores[:, : own.dimensions]), rows))

        most = max(1, _MOST_NUMBERS // max(1, self.simulation.model.work))
        if len(scores) <= most:
            return of_block(scores)
        block = math.gcd(len(scores), power_of_two_below(most))
        return trees.join_rows(lax.map(of_block, trees.split_rows(scores, block)))


def _with_rows_in_order(simulation: Simulation, rows: int) -> Simulation:
    """Sorted conditions make the output a simpler function of the score that chooses them."""
    if rows == 1:
        return simulation
    varied = [leaf for leaf in jax.tree.leaves(simulation.overrides) if len(leaf) == rows]
    order = jnp.lexsort([leaf.reshape(rows, -1)[:, 0] for leaf in varied])
    overrides = jax.tree.map(lambda leaf: leaf[order % len(leaf)], simulation.overrides)
    return dataclasses.replace(simulation, overrides=overrides)


def _key(draws: Draws) -> Array:
    """One that follows the seed, the replication of a study, and that of a bootstrap."""
    key = jax.random.key(0)
    for words in (draws.stream, draws.resampled):
        if words is not None:
            key = jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])
    return key
