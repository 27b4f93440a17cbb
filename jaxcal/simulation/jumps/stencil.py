"""The points for central differences, placed so that each step has about the same effect."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.bounds import Box
from jaxcal.core.solution import Solution

T = TypeVar("T")

_GROWTH = 4  # the most that a step grows at once
_ANISOTROPY = 100  # the most that a parameter's step exceeds the one that it would take alone


class Stencil(NamedTuple):
    """Each is p × p, with a row for each direction.

    Direction `k` moves parameter `k`, and the earlier ones so as to offset it. Steps along the axes
    would leave only noise in the difference between two parameters with like effects.
    """

    steps: Array  # lower triangular
    up: Array  # the points on either side, cut short by the bounds or by outputs that fail
    down: Array

    @property
    def blocked(self) -> Array:
        """The directions in which neither side could be taken."""
        return jnp.diag(self.up) == jnp.diag(self.down)

    @property
    def inverse(self) -> Array:
        """Turns half the differences along the directions into derivatives in the parameters."""
        return invert(jnp.where(self.blocked[:, None], self.steps, (self.up - self.down) / 2))


class Differences(NamedTuple):
    stencil: Stencil
    centre: Array
    up: Array  # (p, ...)
    down: Array
    failed: Array  # zero, or NaN if the function fails at the centre

    @property
    def mean(self) -> Array:
        return (self.up + self.down).mean(axis=0) / 2

    @property
    def derivatives(self) -> Array:
        return jnp.tensordot(self.stencil.inverse, (self.up - self.down) / 2, 1)


def step_length(n: int, m: Array | float) -> Array:
    """A step, in standard errors of the data alone.

    The noise of a difference falls with the number of draws that cross a jump, and its bias grows
    with the step's share of the output's spread. At this rate both vanish as `n` grows.
    """
    return max(1.0, n**0.25 / 3) * jnp.sqrt(1 + n / m)


def first_steps(theta: Array) -> Array:
    return jnp.diag(jnp.where(theta == 0, 1, jnp.abs(theta)) / 20)


def steps_of_estimate(solution: Solution, n: int) -> Array:
    """Steps that follow the estimate's covariance."""
    # An exact regression has no noise to go by.
    noise = jnp.where(solution.noise > 0, solution.noise, 1)
    root = solution.cov_factor.T * noise * step_length(n, jnp.inf)
    return jnp.linalg.qr(root[:, ::-1], mode="r")[::-1, ::-1]


def take_differences(
    function: Callable[[Array], tuple[Array, Array, T]],
    theta: Array,
    steps: Array,
    bounds: Box | None,
) -> tuple[Differences, T]:
    """Evaluate `function` round `theta`. Where one side fails, the other has to do.

    It returns its value, a flag that is zero or else NaN, and anything to keep from the centre.
    """
    p = len(theta)
    points = theta + jnp.concatenate([steps, -steps])
    if bounds is not None:
        points = jnp.clip(points, *bounds)
    values, failed, kept = lax.map(function, jnp.concatenate([points, theta[None]]))
    usable = failed[:-1] == 0
    # Where its own parameter cannot move, a point must not move the others.
    usable &= jnp.concatenate([jnp.diag(points[:p]) != theta, jnp.diag(points[p:]) != theta])
    points = jnp.where(usable[:, None], points, theta)
    sides = jnp.where(usable.reshape(-1, *[1] * (values.ndim - 1)), values[:-1], values[-1])
    stencil = Stencil(steps, points[:p], points[p:])
    found = Differences(stencil, values[-1], sides[:p], sides[p:], failed[-1])
    return found, jax.tree.map(lambda leaf: leaf[-1], kept)


def step_metric(stencil: Stencil, gram: Array, effects: Array) -> Array:
    """The quadratic form, in the parameters, in which the next steps are orthonormal.

    `gram` holds the products of the central differences along the directions, and `effects` each
    step's own effect, both in units of the effect that is wanted.
    """
    effects = jnp.where(stencil.blocked, 1, effects)
    own = jnp.maximum(effects**2 - jnp.diag(gram), 0) + 1 / _GROWTH**2
    inverse = stencil.inverse
    metric = inverse @ (gram + jnp.diag(own)) @ inverse.T
    return metric + jnp.diag(jnp.diag(metric) / _ANISOTROPY**2)


def steps_for(metric: Array) -> Array:
    return invert(jnp.linalg.cholesky(metric))


def are_well_scaled(steps: Array, metric: Array) -> Array:
    """Whether these steps are near enough to orthonormal that they need not be renewed."""
    products = steps @ metric @ steps.T
    lengths = jnp.sqrt(jnp.diag(products))
    cosines = jnp.tril(products / lengths / lengths[:, None], -1)
    return (jnp.abs(jnp.log2(lengths)) < 0.6).all() & (jnp.abs(cosines) < 0.5).all()


def invert(lower: Array) -> Array:
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
