"""Noticing, from a few steps at a time, that Gauss–Newton will never arrive.

A fast descent to infinity shows within a few growths of a parameter. A slow one, and a search that
crawls, take many windows of steps.
"""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.numerics.curvature import add_up
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import namespace
from jaxcal.solve.local import Local, Search

_CRAWL = 1e-4  # of the predicted gain in one window: at that rate no limit on steps is enough
_MOVING = 0.2  # of a parameter, in one window
_SLIGHT = 0.5  # of `Local.decrement_at_one_se`: the gain while a parameter grows by a factor of e
_GROWTH = 0.25  # in the logarithm of a parameter
_SIGNS_TO_DIVERGE = 2
_LITTLE = 0.02  # of `Local.decrement_at_one_se` and of the predicted gain, in one window
_WINDOWS_TO_DIVERGE = 8
_WINDOWS_TO_SETTLE = 20


class Progress(NamedTuple):
    """What the last window of steps that gained anything showed."""

    theta: Array
    effect: Array  # of each parameter's whole value
    value: Array
    gain: Array
    moving: Array  # whether some parameter changed by a good part of itself
    crawling: Array  # whether the gain was shrinking, and far below what was predicted
    wandered: Array  # windows so far that gained little, while such a parameter kept its effect
    lingered: Array  # windows in a row that were spent near a stationary point
    growth: _Growth

    @classmethod
    def unstarted(cls, theta: Array) -> Progress:
        xp = namespace(theta)
        unknown, no = xp.full((), xp.nan, theta.dtype), xp.bool_(False)
        zero, growth = xp.int32(0), _Growth.unstarted(theta)
        return cls(theta, unknown * theta, unknown, unknown, no, no, zero, zero, growth)

    @property
    def diverges(self) -> Array:
        """Fast, or slowly: as when a rate creeps up, and an amplitude shrinks to match."""
        return (self.growth.signs >= _SIGNS_TO_DIVERGE) | (self.wandered >= _WINDOWS_TO_DIVERGE)

    @property
    def settles(self) -> Array:
        """Whether the last digits come too slowly to wait for."""
        return self.lingered >= _WINDOWS_TO_SETTLE

    def advanced(self, theta: Array, local: Local, predicted: Array, search: Search) -> Progress:
        xp = namespace(theta)
        gain, effect = self.value - local.value, local.curvature.scale * theta
        moving = xp.abs(theta - self.theta) > _MOVING * xp.abs(self.theta)
        # Gains on a plateau are small too, but they grow as the search leaves it.
        crawling = (predicted > 0) & (gain < _CRAWL * predicted) & (gain <= self.gain)
        keeps_effect = xp.abs(effect / self.effect - 1) < _MOVING / 4
        little = gain < _LITTLE * xp.minimum(local.decrement_at_one_se, predicted)
        wandered = self.wandered + (little & (moving & keeps_effect).any())
        lingered = xp.where(predicted > 0, 0, self.lingered + 1)
        growth = self.growth.advanced(theta, local, predicted, search)
        new = Progress(
            theta, effect, local.value, gain, moving.any(), crawling, wandered, lingered, growth
        )
        # Where every trial was refused, the region is still shrinking to fit.
        refused = xp.all(theta == self.theta) & ~xp.isnan(gain)
        return select(refused, self._replace(crawling=xp.bool_(False)), new)


class _Growth(NamedTuple):
    """How the parameters have moved since one of them last grew by a good part of itself."""

    theta: Array
    scale: Array
    variance: Array
    value: Array
    rate: Array  # the gain for each factor of e by which a parameter grew
    signs: Array  # how many such growths in a row looked like a descent to infinity

    @classmethod
    def unstarted(cls, theta: Array) -> _Growth:
        xp = namespace(theta)
        blank, unknown = xp.full_like(theta, xp.nan), xp.full((), xp.nan, theta.dtype)
        return cls(blank, blank, blank, unknown, unknown, xp.int32(0))

    def advanced(self, theta: Array, local: Local, decrement: Array, search: Search) -> _Growth:
        """The state at a new point.

        Along a valley that ends at infinity, the objective exceeds its limit by some power of
        1 / |θ|. So the gains die away, although the quadratic model goes on predicting more.
        """
        xp = namespace(theta)
        scale, variance = local.curvature.scale, add_up(local.curvature.root.basis**2)
        change = xp.log(xp.abs(theta / self.theta))
        outward = (theta * self.theta > 0) & (xp.abs(theta) > xp.abs(search.start))
        # A parameter whose effect fades as it grows will end as one that is not determined.
        keeps_effect = change + xp.log(scale / self.scale) > -change / 3
        # One that only takes over from another becomes better known.
        blurs = variance > self.variance
        growth = xp.max(xp.where(outward & keeps_effect, change, 0))
        rate = (self.value - local.value) / growth
        # On the way to a finite optimum, the rate would be the decrement or more.
        slight = rate < xp.minimum(_SLIGHT * local.decrement_at_one_se, decrement / 4)
        dying = rate < self.rate * xp.exp(-growth / 2)
        gains = self.value - local.value > local.value_noise
        diverging = slight & dying & gains & blurs.any(where=change == growth)
        if search.bounds is not None:
            ahead = xp.where(theta > self.theta, search.bounds[1], search.bounds[0])
            # A parameter that shrinks by a factor in each step never reaches a bound at zero.
            will_stop = xp.isfinite(ahead) & (ahead != 0) & (xp.abs(change) > growth / 3)
            diverging &= ~will_stop.any()
        signs = xp.where(diverging, self.signs + 1, 0)
        new = _Growth(theta, scale, variance, local.value, rate, signs)
        # A parameter that turns back, or changes its sign, is measured afresh.
        turned = xp.any(~(theta / self.theta > 0.5) & (theta != self.theta))
        afresh = new._replace(rate=xp.full_like(rate, xp.nan), signs=xp.int32(0))
        return select(growth > _GROWTH, new, select(turned, afresh, self))
