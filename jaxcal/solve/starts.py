"""Solving from several starts, and keeping the best.

The user's start comes first. If it loses rank or does not converge, a few more follow unasked.
Then come those of `starts=`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core import callers
from jaxcal.core.arrays import as_count
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.core.status import Status
from jaxcal.numerics.lanes import replace_if, select, select_computed
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace, while_loop
from jaxcal.numerics.sizes import power_of_two_above
from jaxcal.numerics.trees import zeros_like_result
from jaxcal.solve import driver
from jaxcal.solve.local import RETRY_WITH_FALLBACKS
from jaxcal.solve.problem import Effort, Restartable
from jaxcal.solve.start_points import latin_hypercube, probe, spread

MAX_STARTS = 100_000

_PROBES = 2  # beside each point that will not do
_RESTARTS = 10  # spread round the start, while the best point misfits
_FAR = 10  # the factor by which a parameter that has run off differs from its start
_FEW_STEPS = 200
_LEAST_ROWS = 32  # of the points of `starts=`, with their padding
# Differences of `Restartable.multistart_criterion`, which rises by a half at one standard error.
_SLIGHT, _CLEAR = 1e-4, 0.5


class Found(NamedTuple):
    """The best solution, and the best point from `starts=` that did not converge."""

    solution: Solution
    rival: Array
    rival_is_better: Array  # clearly, than a solution that did converge


class Attempt(NamedTuple):
    """What one start leads to."""

    solution: Solution
    score: Array
    misfits: Array
    wants_retry: Array
    is_by_chance: Array  # from a start with equal terms, rounding alone has chosen the way


class _Loop(NamedTuple):
    best: PyTree  # an `Attempt`. Before the first, one of zeros, or None on the host
    rival: Array
    rival_score: Array
    begun: Array
    steps: Array  # of the first start and those that followed unasked, which share one limit
    probes: Array  # still to be tried beside `best`
    restarts: Array  # still to be tried
    asked: Array  # how many of the points of `starts=` have been tried


def extra_starts(starts: int, size: int, seed: int) -> np.ndarray | None:
    """`starts - 1` points of a Latin hypercube in the unit cube, or None for a single start."""
    extra = as_count(starts, "starts", most=MAX_STARTS) - 1
    if not extra:
        return None
    # Rows of NaN are not tried. With them, one program serves many numbers of starts.
    padding = power_of_two_above(max(extra, _LEAST_ROWS)) - extra
    cube = latin_hypercube(extra, size, int(seed))
    return np.pad(cube, ((0, padding), (0, 0)), constant_values=np.nan)


def solve_from_starts(problem: Restartable, cube: AnyArray, effort: Effort) -> Solution:
    """The best solution. Without fallbacks, it takes no `cube`."""
    if effort.with_fallbacks:
        return search_starts(problem, cube, effort.max_steps).solution
    solution = driver.solve(problem, effort)
    may_do_better = functools.partial(wants_retry, problem, solution)
    retry = replace_if(is_doubtful(solution), may_do_better, jnp.bool_(False))
    return solution._replace(status=jnp.where(retry, RETRY_WITH_FALLBACKS, solution.status))


def is_doubtful(solution: Solution) -> AnyArray:
    """Whether the search lost rank, or ended without a minimum although it had steps left."""
    status = solution.status
    lost_rank = (status == Status.CONVERGED) & ~solution.determined.all()
    return lost_rank | (status == Status.STALLED) | (status == Status.DIVERGED)


def wants_retry(problem: Restartable, solution: Solution) -> Array:
    """Whether another start may do better than a doubtful solution."""
    return _may_do_better(problem, solution, problem.misfits(solution))


def _may_do_better(problem: Restartable, solution: Solution, misfits: Array) -> Array:
    xp = namespace(solution.theta)
    # A search that ran off has usually only noise to fit, and in a batch it must cost little.
    ratio = xp.abs(solution.theta / problem.model.free_part(problem.start))
    far = (ratio > _FAR) | (ratio < 1 / _FAR)
    unknown = xp.isinf(standard_errors(solution))
    one_ran_off = (unknown.sum() == 1) & (unknown & far).any()
    lost_effect = (solution.status == Status.CONVERGED) & one_ran_off
    ran_off = lost_effect | (solution.status == Status.DIVERGED)
    return ~problem.is_exact(solution) & (~ran_off | misfits)


def attempt(problem: Restartable, point: Array, effort: Effort) -> Attempt:
    xp = namespace(point)
    moved = dataclasses.replace(problem, start=problem.model.merged(problem.start, point))
    solution = driver.solve(moved, effort)
    score = problem.multistart_criterion(solution)
    unsolved = xp.isnan(score) | (solution.status == Status.NOT_FINITE)
    misfits = problem.misfits(solution)
    may_do_better = functools.partial(_may_do_better, problem, solution, misfits)
    retry = select_computed(is_doubtful(solution), may_do_better, xp.bool_(False))
    is_first = (point == problem.model.free_part(problem.start)).all()
    suspect = is_first & misfits & (solution.status == Status.CONVERGED)
    by_chance = replace_if(suspect, problem.is_singular_at_start, xp.bool_(False))
    return Attempt(solution, xp.where(unsolved, xp.inf, score), misfits, retry, by_chance)


def search_starts(
    problem: Restartable,
    cube: AnyArray,
    max_steps: AnyArray,
    attempt: Callable[..., Attempt] = attempt,
) -> Found:
    """In compiled code or, if `max_steps` is NumPy's, from the host."""
    xp = namespace(max_steps)
    bounds, start = problem.bounds, xp.asarray(problem.model.free_part(problem.start))
    asked = 0 if cube is None else xp.isfinite(cube[:, 0]).sum()
    fixed = xp.asarray(latin_hypercube(_RESTARTS, len(start), 0), start.dtype)
    points = spread(fixed if cube is None else xp.concatenate([fixed, cube]), start, bounds)
    attempt = functools.partial(attempt, problem)

    def advance(old: _Loop) -> _Loop:
        first = ~old.begun
        probing = old.probes > 0
        restarting = ~probing & (old.restarts > 0)
        unasked = first | probing | restarting
        number = xp.where(restarting, _RESTARTS - old.restarts, _RESTARTS + old.asked)
        point = points[xp.minimum(number, len(points) - 1)]
        second = old.probes < _PROBES
        point = select_computed(
            probing, lambda: probe(old.best.solution, start, bounds, second), point
        )
        # One slow search must leave steps for the others.
        share = xp.minimum(max_steps - old.steps, xp.maximum(max_steps // 5, _FEW_STEPS))
        limit = xp.where(probing | restarting, share, max_steps)
        # In a batch, a lane that has ended takes no steps while the others go on.
        limit = xp.where(unfinished(old), limit, 0)
        new = attempt(xp.where(first, start, point), Effort(limit))

        leader = old.best or new
        best, loser = select(first | _is_better(new, leader, unasked), (new, leader), (leader, new))
        has_failed = loser.solution.status != Status.CONVERGED
        is_rival = ~unasked & has_failed & (loser.score < old.rival_score)
        candidate = loser.solution.theta, loser.score
        rival, rival_score = select(is_rival, candidate, (old.rival, old.rival_score))

        # A start that takes no step counts as one, so that the limit ends any run of them.
        steps = old.steps + xp.where(unasked, xp.maximum(new.solution.steps, ~first), 0)
        going_on = unasked & (steps < max_steps)
        gained = first | (best.score < leader.score - _SLIGHT)
        probes = xp.where(gained, _PROBES * best.wants_retry, old.probes - probing)
        wants_restarts = best.wants_retry | best.is_by_chance
        restarts = xp.where(first, _RESTARTS * wants_restarts, old.restarts - restarting)
        solution = best.solution._replace(steps=xp.where(unasked, steps, best.solution.steps))
        return _Loop(
            best=best._replace(solution=solution),
            rival=rival,
            rival_score=rival_score,
            begun=xp.bool_(True),
            steps=steps,
            probes=xp.int32(xp.where(going_on, probes, 0)),
            restarts=xp.int32(xp.where(going_on & best.misfits, restarts, 0)),
            asked=old.asked + ~unasked,
        )

    def unfinished(loop: _Loop) -> Array:
        more = (loop.probes > 0) | (loop.restarts > 0) | (loop.asked < asked)
        return ~loop.begun | (more & xp.logical_not(callers.has_left(loop.steps + loop.asked)))

    zero, infinity = xp.int32(0), xp.full((), xp.inf, start.dtype)
    blank = None
    if xp is jnp:
        attempt = jax.jit(attempt)  # so that it is traced once
        blank = zeros_like_result(attempt, start, Effort(max_steps))
    beginning = _Loop(blank, start, infinity, xp.bool_(False), zero, zero, zero, zero)
    end = while_loop(unfinished, advance, beginning)
    solution = end.best.solution
    outdone = (solution.status == Status.CONVERGED) & (end.rival_score < end.best.score - _CLEAR)
    return Found(solution, end.rival, outdone)


def _is_better(new: Attempt, old: Attempt, unasked: Array) -> Array:
    """Among the starts that were asked for, any minimum beats a point that is not one.

    Those that follow unasked must not hide a failure behind a minimum that is clearly worse.
    """
    xp = namespace(new.score)
    now, was = new.solution.status == Status.CONVERGED, old.solution.status == Status.CONVERGED
    # Equal optima, such as mirror images, go to the earlier start.
    lower = new.score < old.score - xp.where(now & was, _SLIGHT, 0)
    # Far enough along a valley to infinity, rounding makes a point look like a minimum.
    same_valley = (old.solution.status == Status.DIVERGED) & ~new.solution.determined.all()
    margin = xp.where(same_valley, -_CLEAR, _CLEAR)
    arrives = now & ~was & (~unasked | (new.score < old.score + margin))
    departs = was & ~now & unasked & (new.score < old.score - 4 * _CLEAR)
    return ((now == was) & lower) | arrives | departs
