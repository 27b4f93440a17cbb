"""Noticing, from a few steps at a time, that Gauss–Newton will never arrive."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcal.numerics.lanes import select
from jaxcal.solve.local import Local, Search

_WINDOW = 4  # accepted steps
_CRAWL = 1e-4  # of the predicted gain in one window: at that rate no limit on steps is enough
_SLIGHT = (
    0.5  # of the decrement at one standard error: the gain while a parameter grows by a factor of e
)
_GROWTH = 0.1  # in the logarithm of a parameter
_SIGNS_TO_DIVERGE = 2


class Progress(NamedTuple):
    """The window of accepted steps that is open, and what the last one showed."""

    accepted: Array
    theta: Array  # when it opened
    value: Array
    predicted: Array  # the largest decrement since, which differs between the sides of a kink
    gain: Array
    moving: Array  # whether some parameter changed by a good part of itself
    crawling: Array  # whether the gain was shrinking, and far below what was predicted

    @classmethod
    def at(cls, theta: Array, value: Array) -> Progress:
        zero, no = jnp.zeros_like(value), jnp.bool_(False)
        return cls(jnp.int32(0), theta, value, zero, jnp.nan * zero, no, no)

    def advanced(
        self, accept: Array, theta: Array, value: Array, decrement: Array
    ) -> tuple[Progress, Array]:
        """The progress after one more trial, and whether that closed a window."""
        accepted, predicted = self.accepted + accept, jnp.maximum(self.predicted, decrement)
        gain = self.value - value
        moving = jnp.any(jnp.abs(theta - self.theta) > 2 * _GROWTH * jnp.abs(self.theta))
        # Gains on a plateau are small too, but they grow as the search leaves it.
        crawling = (predicted > 0) & (gain < _CRAWL * predicted) & (gain <= self.gain)
        opened = Progress.at(theta, value)._replace(gain=gain, moving=moving, crawling=crawling)
        closed = accepted == _WINDOW
        return select(closed, opened, self._replace(accepted=accepted, predicted=predicted)), closed


class Drift(NamedTuple):
    """How the parameters have moved since one of them last grew by a good part of itself."""

    theta: Array
    scale: Array
    value: Array
    rate: Array  # the gain for each factor of e by which a parameter grew
    signs: Array  # how many such growths in a row looked like a descent to infinity

    @classmethod
    def at(cls, theta: Array, local: Local) -> Drift:
        unknown = jnp.full_like(local.value, jnp.nan)
        return cls(theta, local.curvature.scale, local.value, unknown, jnp.int32(0))

    @property
    def diverges(self) -> Array:
        return self.signs >= _SIGNS_TO_DIVERGE

    def advanced(self, theta: Array, local: Local, decrement: Array, search: Search) -> Drift:
        """The drift at a new point.

        Along a valley that ends at infinity, the objective exceeds its limit by some power of
        1 / |θ|. So the gains die away, although the quadratic model goes on predicting more.
        """
        scale = local.curvature.scale
        change = jnp.log(jnp.abs(theta / self.theta))
        outward = (theta * self.theta > 0) & (jnp.abs(theta) > jnp.abs(search.start))
        # A parameter whose effect fades as it grows will end as one that is not determined.
        keeps_effect = change + jnp.log(scale / self.scale) > -change / 3
        growth = jnp.max(jnp.where(outward & keeps_effect, change, 0))
        rate = (self.value - local.value) / growth
        # On the way to a finite optimum, the rate would be the decrement or more.
        slight = rate < jnp.minimum(_SLIGHT * local.unit, decrement / 4)
        dying = rate < self.rate * jnp.exp(-growth / 2)
        diverging = slight & dying & (self.value - local.value > local.value_noise)
        if search.bounds is not None:
            ahead = jnp.where(theta > self.theta, search.bounds[1], search.bounds[0])
            # A parameter that shrinks by a factor in each step never reaches a bound at zero.
            will_stop = jnp.isfinite(ahead) & (ahead != 0) & (jnp.abs(change) > growth / 3)
            diverging &= ~will_stop.any()
        new = Drift(theta, scale, local.value, rate, jnp.where(diverging, self.signs + 1, 0))
        # A parameter that turns back, or changes its sign, is measured afresh.
        turned = jnp.any(~(theta / self.theta > 0.5) & (theta != self.theta))
        return select(growth > _GROWTH, new, select(turned, Drift.at(theta, local), self))
