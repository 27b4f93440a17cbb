"""Known noise in `x`: orthogonal distance regression (Boggs, Byrd and Schnabel, 1987).

Each point's true input is eliminated. For given parameters it is the point of the curve nearest to
the observation, in units of the two noises. What remains is least squares in the parameters alone,
whose cost is linear in the number of points.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.fitting.terms import Curve
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.numerics.trees import Struct, static

Predict = Callable[[PyTree], Array]  # from the inputs to the flat fitted values

_MOST_STEPS = 60
_STRETCHES = 0.1, 4.0  # the least and greatest multiple of a Gauss–Newton step
_DIFFERENCE = 1e-2  # of the noise in x, for a model that JAX cannot differentiate forwards


class Placement(NamedTuple):
    """Where an array has its points: on its first axes, or on its last."""

    points: int
    leads: bool

    def by_point(self, array: Array) -> Array:
        """The flat last axis as (numbers in a point, points)."""
        if self.leads:
            return array.reshape(*array.shape[:-1], self.points, -1).mT
        return array.reshape(*array.shape[:-1], -1, self.points)

    def flat(self, array: Array) -> Array:
        return (array.mT if self.leads else array).reshape(*array.shape[:-2], -1)


class Nearest(NamedTuple):
    """Each point's place on the curve, and the model's straight line through it."""

    x: PyTree
    shifts: Array  # (inputs, points), in units of the noise in x
    slopes: Array  # (inputs, outputs, points), in units of both noises

    @property
    def log_det(self) -> Array:
        """Half the log-determinant of the factor by which the covariance of `y` grows."""
        return _decorrelated(self.slopes, self.slopes[:0])[1]


class _Search(NamedTuple):
    shifts: Array
    distance: Array  # (points,), squared
    move: Array  # the Gauss–Newton step from `shifts`
    stretch: Array  # (points,)
    steps: Array


class InputNoise(Struct):
    sigma_x: tuple[AnyArray, ...]  # for each array of x: broadcastable to it, or None if exact
    of_x: tuple[Placement | None, ...] = static()
    of_y: Placement = static()

    def shifted(self, x: PyTree, shifts: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(x)
        first = 0
        for i, place in enumerate(self.of_x):
            if place is not None:
                end = first + leaves[i].size // place.points
                own = place.flat(shifts[first:end]).reshape(leaves[i].shape)
                leaves[i], first = leaves[i] + self.sigma_x[i] * own, end
        return jax.tree.unflatten(structure, leaves)

    def shape_of_shifts(self, x: PyTree) -> tuple[int, int]:
        pairs = zip(jax.tree.leaves(x), self.of_x, strict=True)
        size = sum(leaf.size for leaf, place in pairs if place is not None)
        return size // self.of_y.points, self.of_y.points

    def sample(self, key: Array, x: PyTree) -> PyTree:
        """Inputs as they would be recorded, if `x` were the true ones."""
        return self.shifted(x, jax.random.normal(key, self.shape_of_shifts(x)))

    def nearest(self, misses: Predict, x: PyTree, by_differences: bool) -> Nearest:
        """`misses` gives the whitened residuals at any inputs."""

        def linearised(shifts: Array) -> tuple[Array, Array]:
            def at(shifts: Array) -> Array:
                return self.of_y.by_point(misses(self.shifted(x, shifts)))

            # The points are independent, so one pass moves the same input of all.
            units = jnp.eye(len(shifts), dtype=shifts.dtype)[..., None] * jnp.ones_like(shifts)
            if by_differences:
                steps = _DIFFERENCE * units
                rises = lax.map(lambda step: at(shifts + step) - at(shifts - step), steps)
                residuals, slopes = at(shifts), rises / (2 * _DIFFERENCE)
            else:
                residuals, slopes = jax.vmap(
                    lambda unit: jax.jvp(at, (shifts,), (unit,)), out_axes=(None, 0)
                )(units)
            return residuals, jnp.where(jnp.isfinite(slopes), slopes, 0)

        def gradient(shifts: Array) -> Array:
            residuals, slopes = linearised(shifts)
            return shifts + jnp.sum(slopes * residuals, axis=1)

        start = jnp.zeros(self.shape_of_shifts(x))
        shifts = lax.custom_root(
            gradient, start, lambda _, __: _search(linearised, start), _solve_each
        )
        return Nearest(self.shifted(x, shifts), shifts, linearised(shifts)[1])

    def effective(self, nearest: Nearest, curve: Curve, y: Array, weights: Array) -> Curve:
        """The curve at the nearest points, in a form whose whitened residuals are the distances.

        `weights` whiten `y`, and are zero where it is not used.
        """
        used, place = weights > 0, self.of_y
        residuals = place.by_point(jnp.where(used, weights * (curve.fitted - y), 0))
        straight = residuals - jnp.sum(nearest.slopes * nearest.shifts[:, None], axis=0)
        columns = place.by_point(jnp.where(used, weights * curve.columns, 0))
        both, _ = _decorrelated(nearest.slopes, jnp.concatenate([columns, straight[None]]))
        # Without the barrier, these divisions would join the sums, which are not vectorised.
        both = lax.optimization_barrier(place.flat(both) / jnp.where(used, weights, 1))
        return Curve(jnp.where(used, y, 0) + both[-1], both[:-1])

    def weights(self, nearest: Nearest) -> Array:
        """The inverse of the factor by which each element's variance grows."""
        return self.of_y.flat(1 / (1 + jnp.sum(nearest.slopes**2, axis=0)))


def _decorrelated(slopes: Array, values: Array) -> tuple[Array, Array]:
    """Each point's `values` times a root of `(I + A Aᵀ)⁻¹`, for `A` its slopes, one input at a time.

    Also returns half the sum of the log-determinants of `I + A Aᵀ`.
    """
    stack, log_det = jnp.concatenate([slopes, values]), jnp.zeros((), slopes.dtype)
    for _ in range(len(slopes)):
        slope, stack = stack[0], stack[1:]
        length = jnp.sqrt(1 + jnp.sum(slope**2, axis=0))
        if len(slope) == 1:
            stack = stack / length
        else:
            along = jnp.sum(slope * stack, axis=1, keepdims=True)
            stack = stack - slope * along / (length + length**2)
        log_det += jnp.log(length).sum()
    return stack, log_det


def _search(linearised: Callable[[Array], tuple[Array, Array]], start: Array) -> Array:
    """Gauss–Newton for every point at once, each with a step length of its own from a secant."""
    eps = jnp.finfo(start.dtype).eps
    tolerance = eps**0.5

    def advance(old: _Search) -> _Search:
        taken = old.stretch * old.move
        shifts = old.shifts + taken
        residuals, slopes = linearised(shifts)
        distance = jnp.sum(residuals**2, axis=0) + jnp.sum(shifts**2, axis=0)
        straight = residuals - jnp.sum(slopes * shifts[:, None], axis=0)
        white, _ = _decorrelated(slopes, jnp.concatenate([slopes, straight[None]]))
        move = -jnp.sum(white[:-1] * white[-1], axis=1) - shifts
        secant = jnp.sum(taken**2, axis=0) / jnp.sum(taken * (old.move - move), axis=0)
        stretch = jnp.where(secant > 0, jnp.clip(secant, *_STRETCHES), 1)
        # Close to the end, the distance changes by less than its rounding.
        accept = (distance <= old.distance) | (jnp.abs(taken).max(axis=0) < eps**0.25)
        found = shifts, distance, move, stretch
        kept = old.shifts, old.distance, old.move, old.stretch / 4
        return _Search(*select(accept, found, kept), old.steps + 1)

    def goes_on(search: _Search) -> Array:
        moving = jnp.any(jnp.abs(search.stretch * search.move) > tolerance)
        return (search.steps == 0) | (moving & (search.steps < _MOST_STEPS))

    ones = jnp.ones_like(start[0])
    first = _Search(start, jnp.inf * ones, start, ones, jnp.int32(0))
    return lax.while_loop(goes_on, advance, first).shifts


def _solve_each(apply: Callable[[Array], Array], sides: Array) -> Array:
    """Solve a linear system that has a block for each point."""
    units = jnp.eye(len(sides), dtype=sides.dtype)[..., None] * jnp.ones_like(sides)
    blocks = jax.vmap(apply)(units).T
    if len(sides) == 1:
        return sides / blocks[:, 0, 0]
    return jnp.linalg.solve(blocks, sides.T[..., None])[..., 0].T
