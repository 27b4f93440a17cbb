"""Censored observations as weighted ones, capped at the last values that enough units reach.

A unit that is censored inside the caps passes its weight to those that outlast it, which gives the
estimator of Kaplan and Meier (1958). With both sides censored, it is Turnbull's (1974).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_FEWEST_BEYOND = 3  # units that must outlast a censored one to take over its weight
_BEYOND_RATE = 0.8  # or this times (exact values)^⅔, so that no few of them weigh very much
_SWEEPS = 8  # in each direction; each is exact for one side, given the other
_BELOW, _AT, _ABOVE = range(3)  # the slots of one value

Sum = Callable[[Array], Array]


class Censored(NamedTuple):
    """One output of a sample. Each array has a value for each unit."""

    y: Array
    left: Array | None
    right: Array | None
    overlap: Array | None  # in rounded data, the share of a limit's class that lies beyond it
    used: Array
    stratum: Array  # units that share one law of censoring, numbered below their count

    @property
    def masks(self) -> tuple[Array, Array]:
        none = jnp.zeros_like(self.used)
        left, right = (none if mask is None else mask for mask in (self.left, self.right))
        return left & self.used, right & self.used

    def in_stratum(self, reduce: Callable[..., Array], values: Array) -> Array:
        return reduce(values, self.stratum, len(values))[self.stratum]

    def caps_at(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Each unit's lower and upper cap: the tightest of the marked limits in its stratum."""
        low = self.in_stratum(jax.ops.segment_max, jnp.where(lower, self.y, -jnp.inf))
        high = self.in_stratum(jax.ops.segment_min, jnp.where(upper, self.y, jnp.inf))
        return jnp.minimum(low, high), high


class Line(NamedTuple):
    """Slots in order of stratum and value, with one below and one above each distinct value."""

    slot: Array  # each unit's lowest
    first: Array  # each slot's stratum runs from this slot
    last: Array  # to this one

    @classmethod
    def of(cls, y: Array, stratum: Array) -> Line:
        strata, values, order = lax.sort((stratum, y, jnp.arange(len(y))), num_keys=2)
        opens = jnp.append(True, strata[1:] != strata[:-1])
        closes = jnp.roll(opens, -1)
        tie = first_of_run(opens | (values != jnp.roll(values, 1)))
        first = first_of_run(opens)
        last = len(y) - 1 - first_of_run(closes[::-1])[::-1]
        slot = jnp.zeros_like(tie).at[order].set(3 * tie)
        return cls(slot, jnp.repeat(3 * first, 3), jnp.repeat(3 * last + _ABOVE, 3))

    def table(self, values: Array, offset: int = _AT) -> Array:
        return jax.ops.segment_sum(values, self.slot + offset, len(self.first))

    def above(self, table: Array) -> Array:
        """For each slot, the sum over the higher ones of its stratum."""
        running = jnp.cumsum(table)
        return running[self.last] - running

    def below(self, table: Array) -> Array:
        running = jnp.cumsum(table) - table
        return running - running[self.first]


def first_of_run(opens: Array) -> Array:
    """For each position, the last one up to it where `opens` is true."""
    return lax.cummax(jnp.where(opens, jnp.arange(len(opens)), 0))


def caps(sample: Censored) -> tuple[Array, Array]:
    """On each side, the first limit with too few units beyond it; infinite if there is none.

    A fixed limit has none beyond it, and so is the cap.
    """
    left, right = sample.masks
    line = Line.of(sample.y, sample.stratum)
    exact = sample.in_stratum(jax.ops.segment_sum, (sample.used & ~left & ~right).astype(int))
    fewest = jnp.maximum(_BEYOND_RATE * exact ** (2 / 3), _FEWEST_BEYOND)

    def is_thin(beyond: Sum, counted: Array) -> Array:
        return beyond(line.table((sample.used & counted).astype(int)))[line.slot + _AT] < fewest

    return sample.caps_at(left & is_thin(line.below, ~right), right & is_thin(line.above, ~left))


def redistributed(sample: Censored, low: Array, high: Array, weights: Array) -> Array:
    """The weights of the capped values. A unit whose capped value is unknown has none."""
    left, right = sample.masks
    left_open = left & (sample.y > low)
    right_open = right & (sample.y < high)
    is_known = ~left_open & ~right_open
    # A limit beyond the opposite cap allows that cap's own value.
    overlap = jnp.zeros_like(weights) if sample.overlap is None else sample.overlap
    overlap = jnp.where((sample.y < low) | (sample.y > high), 1, overlap)
    line = Line.of(jnp.clip(sample.y, low, high), sample.stratum)

    known = line.table(jnp.where(is_known, weights, 0))

    def limits(is_open: Array, beyond: Sum, inner: int, outer: int) -> Array:
        """The censored weight, before or after its own class."""
        own, before = jnp.where(is_open, weights, 0), overlap
        if sample.overlap is not None:
            # A unit that outlasted part of its class is known to have escaped that part's hazard.
            hazard = _ratio(known, known + beyond(known + line.table(own)))[line.slot + _AT]
            before = _ratio(overlap, 1 - hazard * (1 - overlap))
        return line.table(own * before, inner) + line.table(own * (1 - before), outer)

    lefts = limits(left_open, line.below, _ABOVE, _BELOW)
    rights = limits(right_open, line.above, _BELOW, _ABOVE)

    def both_ways(_: int, factor: Array) -> Array:
        spread = _spread(known, factor, lefts, line.below, line.above)
        factor = spread * _inverse_survival(known * spread, rights, line.above, line.below)
        spread = _spread(known, factor, rights, line.above, line.below)
        return spread * _inverse_survival(known * spread, lefts, line.below, line.above)

    if sample.left is None:
        factor = _inverse_survival(known, rights, line.above, line.below)
    elif sample.right is None:
        factor = _inverse_survival(known, lefts, line.below, line.above)
    else:
        factor = lax.fori_loop(0, _SWEEPS, both_ways, jnp.ones_like(known))
    return jnp.where(is_known, weights * factor[line.slot + _AT], 0)


def _inverse_survival(known: Array, censored: Array, beyond: Sum, before: Sum) -> Array:
    """One over the chance of reaching each slot uncensored, by the product-limit formula."""
    return jnp.exp(before(jnp.log1p(_ratio(censored, beyond(known + censored)))))


def _spread(known: Array, factor: Array, censored: Array, beyond: Sum, before: Sum) -> Array:
    """The factor on `known` once the `censored` are spread over the law `known * factor`."""
    return 1 + factor * before(_ratio(censored, beyond(known * factor)))


def _ratio(top: Array, bottom: Array) -> Array:
    usable = (top > 0) & (bottom > 0)
    return jnp.where(usable, top, 0) / jnp.where(usable, bottom, 1)
