"""Profiles: the least objective at each value of one parameter.

A profile's height is `√(2 (S − Ŝ) / profile_scale)`, for `S` that least value and `Ŝ` the minimum.
For a linear model it is the distance in standard errors (Bates and Watts, 1988).
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.core.solution import Solution, degrees_of_freedom, standard_errors
from jaxcal.core.status import ConvergenceWarning, Status, warn
from jaxcal.inference.wald import critical_value
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.batches import Batch, solve_to_host
from jaxcal.runtime.columns import Span
from jaxcal.solve import driver
from jaxcal.solve.problem import Effort, Problem

_OPEN = 1e6  # a profile that is still below its limit this many standard errors out is open
_ROUNDS = 80
_CLOSE = 3e-4  # of the critical height, from where one more secant gives about six digits
_NARROW = 1e-6  # of the distance: a bracket that holds a jump
_POWERS = 0.5, 2.0  # the least and greatest power of the distance that a height is taken to be


class Profiles:
    """Walks outwards from the estimate, in both directions for every free parameter at once."""

    def __init__(self, problem: Problem, solution: Solution, max_steps: int) -> None:
        self.problem = problem
        self.solution = solution
        self.max_steps = max_steps
        p = len(solution.theta)
        self.index = np.tile(np.arange(p), 2)
        self.sign = np.repeat([-1.0, 1.0], p)
        self.centre = solution.theta[self.index]
        self.stderr = standard_errors(solution)[self.index]
        self.known = np.isfinite(self.stderr) & (self.stderr > 0)
        box: Box = problem.bounds or (np.full(p, -np.inf), np.full(p, np.inf))
        self.low, self.high = box
        self.edge = np.concatenate([self.low, self.high])
        self.room = np.abs(self.edge - self.centre)
        # The path so far ends at `anchor`, and goes on along `slope`, at first the covariance's.
        root = solution.cov_factor * solution.determined
        with np.errstate(all="ignore"):
            slope = (root @ root.T / (root**2).sum(axis=1)[:, None])[self.index]
        self.slope = np.nan_to_num(slope) * self.sign[:, None]
        self.anchor = np.tile(solution.theta, (2 * p, 1))
        self.reached = np.zeros(2 * p)

    def height(
        self, distance: np.ndarray, active: np.ndarray, below: np.ndarray | float
    ) -> np.ndarray:
        """The root of the scaled rise at `distance`, or NaN. The path follows heights `below`."""
        along = self.anchor + (distance - self.reached)[:, None] * self.slope
        # Of the two starts, the plain one is safer where the path bends.
        starts = np.clip(np.stack([along, self.anchor], axis=1), self.low, self.high)
        value = np.where(distance >= self.room, self.edge, self.centre + self.sign * distance)
        parts = starts, self.index, value, active

        def items(span: Span) -> PyTree:
            indices = span.numbers()
            return parts[0][indices // 2, indices % 2], *(part[indices // 2] for part in parts[1:])

        shared = self.solution, self.low, self.high
        batch = Batch(_held, self.problem, shared, items, 2 * len(value), self.max_steps)
        status, (theta, least, gradient) = solve_to_host(batch)
        least = np.where(np.isfinite(least), np.float64(least), np.inf).reshape(-1, 2)
        best = 2 * np.arange(len(value)) + least.argmin(axis=1)
        rise = 2 * (least.min(axis=1) - self.solution.value)
        with np.errstate(all="ignore"):
            height = np.sqrt(np.maximum(rise / self.solution.profile_scale[self.index], 0))
            # At the least value in the others, the partial derivative is the profile's own.
            self.power = self.sign * gradient[best] * distance / rise
            self.sure = (status == Status.CONVERGED).reshape(-1, 2).any(axis=1)
            follow = active & (height < below) & (distance > self.reached)
            slope = (theta[best] - self.anchor) / (distance - self.reached)[:, None]
        self.slope[follow], self.anchor[follow] = slope[follow], theta[best][follow]
        self.reached[follow] = distance[follow]
        return np.where(active, height, np.nan)


def profile_interval(
    problem: Problem, solution: Solution, max_steps: int, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Where each profile has risen by t² times its rise at one standard error."""
    walk = Profiles(problem, solution, max_steps)
    size = len(walk.index)
    critical = np.resize(critical_value(level, degrees_of_freedom(solution)), size)
    active = walk.known & (walk.room > 0)
    limit = np.where(walk.stderr == 0, 0.0, walk.room)
    inner, outer = np.zeros(size), np.full(size, np.inf)
    last, last_height = np.zeros(size), np.zeros(size)
    distance = np.where(active, np.minimum(critical * walk.stderr, walk.room), 0)
    doubtful = np.zeros(size, bool)
    for _ in range(_ROUNDS):
        if not active.any():
            break
        height = walk.height(distance, active, critical)
        under = height < critical
        inner = np.where(under, distance, inner)
        outer = np.where(active & ~under, distance, outer)
        with np.errstate(all="ignore"):
            secant = distance + (critical - height) * (distance - last) / (height - last_height)
            # With only one point, the height is taken to go on as the same power of the distance.
            power = np.clip(np.nan_to_num(walk.power, nan=1), *_POWERS)
            secant = np.where(last == 0, distance * (critical / height) ** (1 / power), secant)
            usable = (secant > inner) & (secant < np.minimum(outer, 4 * distance))
            fallback = np.where(np.isinf(outer), 4 * distance, (inner + outer) / 2)
            proposal = np.where(usable, secant, fallback)
            close = np.abs(height - critical) < _CLOSE * critical
            found = active & (close | (outer - inner < _NARROW * outer))
        limit = np.where(found, np.where(usable, secant, distance), limit)
        doubtful |= found & ~walk.sure & np.isfinite(height)
        active &= ~found & ~(under & ((distance >= walk.room) | (distance > _OPEN * walk.stderr)))
        last, last_height = distance, height
        distance = np.where(active, np.minimum(proposal, walk.room), 0)
    if (doubtful | active).any():
        parameters = problem.model.parameters
        unsure = walk.index[doubtful | active]
        names = sorted({parameters.names[parameters.free[i]] for i in unsure})
        warn(
            f"The profile of {', '.join(names)} did not converge at a limit, which may be inexact.",
            ConvergenceWarning,
        )
    ends = np.where(limit >= walk.room, walk.edge, walk.centre + walk.sign * limit)
    return ends[: size // 2], ends[size // 2 :]


def profile_curves(
    problem: Problem, solution: Solution, max_steps: int, level: float, points: int = 12
) -> tuple[np.ndarray, np.ndarray]:
    """Values of each free parameter, a little past its interval, and the profile's height there."""
    ends = np.concatenate(profile_interval(problem, solution, max_steps, level))
    walk = Profiles(problem, solution, max_steps)
    span = np.abs(ends - walk.centre)
    span = np.where(np.isfinite(span), 1.25 * span, 10 * walk.stderr)
    distances = np.linspace(0, np.where(walk.known, np.minimum(span, walk.room), 0), points + 1)
    heights = np.array([walk.height(distance, walk.known, np.inf) for distance in distances[1:]])
    heights = np.concatenate([np.where(walk.known, 0, np.nan)[None], heights])
    p = len(solution.theta)
    values = walk.centre + walk.sign * distances

    def left_to_right(outwards: np.ndarray) -> np.ndarray:
        return np.concatenate([outwards[:0:-1, :p], outwards[:, p:]]).T

    return left_to_right(values), left_to_right(heights)


def _held(problem: Problem, shared: PyTree, item: PyTree, effort: Effort) -> tuple[Array, Any]:
    """Minimise with one parameter held by its bounds, so that one program serves every profile."""
    (solution, low, high), (start, index, value, active) = shared, item
    held = jnp.arange(len(start)) == index
    start, low, high = (jnp.where(held, value, part) for part in (start, low, high))
    changes = {"start": problem.model.merged(problem.start, start), "bounds": (low, high)}
    effort = dataclasses.replace(effort, max_steps=effort.max_steps * active)
    outcome = driver.descend(dataclasses.replace(problem, **changes), solution, effort)
    found = outcome.theta, outcome.local.value, outcome.local.gradient[index]
    return jnp.where(active, outcome.status, 0), found
