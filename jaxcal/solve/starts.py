"""Solving from several starts, and keeping the best."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.arrays import as_count
from jaxcal.core.protocol import Problem, Solution
from jaxcal.core.status import Status
from jaxcal.numerics.lanes import select

MAX_STARTS = 100_000


def scatter(starts: Any, size: int, seed: Any) -> np.ndarray | None:
    """`starts - 1` points of a Latin hypercube in the unit cube, or None for a single start."""
    if type(starts) is int and starts == 1:
        return None
    extra = as_count(starts, "starts", most=MAX_STARTS) - 1
    if not extra:
        return None
    random = np.random.default_rng(int(seed))
    strata = random.permuted(np.tile(np.arange(extra), (size, 1)), axis=1).T
    return (strata + random.random((extra, size))) / extra


def solve_from_starts(problem: Problem, cube: Any, max_steps: Array) -> Solution:
    """The best converged solution from the problem's start and the points that `cube` maps to."""
    if cube is None:
        return problem.solve(max_steps)
    model = problem.model
    first = model.free_part(problem.start)
    points = jnp.concatenate([first[None], _place(cube, first, problem.bounds)])

    @jax.jit
    def solve(point: Array) -> Solution:
        return dataclasses.replace(problem, start=model.merged(problem.start, point)).solve(
            max_steps
        )

    def unfinished(carry: tuple[Solution, Array]) -> Array:
        return (carry[1] < len(points)) & jnp.logical_not(callers.has_left(carry[1]))

    def keep_best(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
        best, index = carry
        new, is_first = solve(points[index]), index == 0
        was, now = (s.status == Status.CONVERGED for s in (best, new))
        old_score, new_score = problem.score(best), problem.score(new)
        # Equal optima, such as mirror images, go to the earlier start.
        lower = (new_score < old_score - 1e-9 * jnp.abs(old_score)) | jnp.isnan(old_score)
        better = is_first | (now & ~was) | ((now == was) & lower & ~jnp.isnan(new_score))
        return select(better, new, best), index + 1

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, first))
    return lax.while_loop(unfinished, keep_best, (blank, jnp.int32(0)))[0]


def _place(cube: Array, start: Array, bounds: Any) -> Array:
    """Spread the cube over the bounds or, on an open side, over two decades round the start."""
    low, high = bounds or (jnp.full_like(start, -jnp.inf), jnp.full_like(start, jnp.inf))

    def around(distance: Array, unit: Array) -> Array:
        return jnp.where(distance == 0, 1, distance) * 10 ** (2 * unit - 1)

    # With no bounds, a fifth of the points try the other sign; from zero, half do.
    flipped = jnp.where(start == 0, 0.5, 0.2)
    unbounded = jnp.where(
        cube < flipped,
        -around(start, cube / flipped),
        around(start, (cube - flipped) / (1 - flipped)),
    )
    decades = (low > 0) & (high > 1e3 * low)
    inside = jnp.where(decades, low * (high / low) ** cube, low + cube * (high - low))
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    return jnp.select(
        [has_low & has_high, has_low, has_high],
        [inside, low + around(start - low, cube), high - around(high - start, cube)],
        unbounded,
    )
