"""Maximum likelihood for a family's noise levels or dispersion, given the fitted values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.fitting.terms import Curve, Observed
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.namespace import AnyArray
from jaxcal.numerics.newton import elementwise_slope, stationary_point

_MOST_ACCELERATION = 20
_LONGEST_LEAP = 1.0  # in the logarithm of a level


class Levels:
    """Minus the log-likelihood, as a function of the logarithms of a few positive numbers."""

    def __init__(
        self,
        observed: Observed,
        losses: Callable[[Array, Array], Array],
        members: Array,
        index: AnyArray = 0,
    ) -> None:
        """`losses` takes each element's fitted value and log level. `index` picks that level."""
        self.pool = observed.pool
        self.losses = losses
        self.members = members  # (levels, elements)
        self.index = jnp.broadcast_to(index, observed.y.shape)
        self.multiplicity = 1 if observed.multiplicity is None else observed.multiplicity

    def scores(self, fitted: Array, logs: Array) -> Array:
        """The derivative of each element's loss in each log level: (levels, elements)."""
        slopes = elementwise_slope(lambda own: self.losses(fitted, own))(logs[self.index])
        return jnp.where(self.members, slopes, 0)

    def slope(self, fitted: Array, logs: Array) -> Array:
        return self.pool.total((self.scores(fitted, logs) * self.multiplicity).sum(axis=1))

    def coupling(self, curve: Curve, logs: Array, root: Root) -> tuple[Array, Array, Array]:
        """Second derivatives, with the parameters in the coordinates that `root` makes standard.

        They are: in each log level twice; in it and each parameter; and the first of those with
        the parameters profiled out.
        """
        curvature = elementwise_slope(lambda logs: self.slope(curve.fitted, logs))(logs)
        ones = jnp.ones_like(curve.fitted)
        mixed = jax.jvp(lambda fitted: self.scores(fitted, logs), (curve.fitted,), (ones,))[1]
        columns = jnp.where(self.members.any(axis=0), curve.columns, 0)
        cross = (mixed * self.multiplicity) @ columns.T @ root.factor
        cross = self.pool.joined_vector(cross)
        return curvature, cross, curvature - self.pool.over_parameters(cross**2)

    def refreshed(self, curve: Curve, old: Array, root: Root, least: Array) -> Array:
        """The best levels for this curve, and further by as much as the curve's answer will add."""
        logs, lowest = jnp.log(old), jnp.log(least)
        slope = functools.partial(self.slope, curve.fitted)
        best = stationary_point(slope, logs, lowest, lowest + jnp.inf)
        curvature, _, profiled = self.coupling(curve, logs, root)
        gain = jnp.where(profiled > 0, curvature / profiled, 1)
        further = (jnp.clip(gain, 1, _MOST_ACCELERATION) - 1) * (best - logs)
        # Far from the fixed point, the second derivatives say little.
        further = jnp.where(jnp.abs(further) < _LONGEST_LEAP, further, 0)
        return jnp.exp(jnp.maximum(best + further, lowest))
