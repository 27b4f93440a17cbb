"""Solving one problem."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jax import Array

from jaxcal.core.parameters import first_names
from jaxcal.core.solution import Solution
from jaxcal.core.status import ConvergenceWarning, Status, warn
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.programs import run
from jaxcal.solve import driver
from jaxcal.solve.local import RETRY_WITH_FALLBACKS
from jaxcal.solve.problem import Effort, Restartable, fast_path
from jaxcal.solve.starts import Attempt, attempt, is_doubtful, search_starts, wants_retry

T = TypeVar("T")


def solve_one(
    problem: Restartable, cube: np.ndarray | None, max_steps: int, from_host: bool = False
) -> Solution:
    """Solve on the fast path, and again with the fallbacks if it meets a case that needs them.

    Unless the problem's methods work `from_host`, each solve is one program.
    """

    def call(function: Callable[..., T], *arguments: PyTree) -> T:
        if from_host:
            return function(problem, *arguments)
        return run(function, problem.model.dtype, problem, *arguments)

    steps = np.array(max_steps, np.int32)
    if cube is None and not problem.model.is_black_box:
        solution = call(_solve_on_fast_path, steps)
        if not solution.status and solution.determined.all():
            return solution
        may_do_better = is_doubtful(solution) and call(wants_retry, solution)
        if not may_do_better and solution.status != RETRY_WITH_FALLBACKS:
            return solution
    if from_host or cube is not None:
        found = call(search_starts, cube, steps)
    else:
        # Few solves need further starts, so the host chooses those, and less is compiled.
        with np.errstate(all="ignore"), problem.model.in_use():
            found = search_starts(problem, None, steps, _compiled_attempt)
    if found.rival_is_better:
        parameters = problem.model.parameters
        pairs = zip(parameters.free, found.rival, strict=True)
        point = first_names([f"{parameters.names[i]} = {value:.6g}" for i, value in pairs])
        warn(
            f"One of the starts reached a clearly better point than this estimate, but did not "
            f"converge there: {point}. Start from that point to see why.",
            ConvergenceWarning,
        )
    return found.solution


def _compiled_attempt(problem: Restartable, point: np.ndarray, effort: Effort) -> Attempt:
    """Quasi-Newton steps hold another copy of the model, so they are compiled only after a stall."""
    solve = functools.partial(run, attempt, problem.model.dtype, problem, point)
    found = solve(dataclasses.replace(effort, polish=False))
    if found.solution.status == Status.STALLED and problem.defers_polish:
        return solve(effort)
    return found


def _solve_on_fast_path(problem: Restartable, max_steps: Array) -> Solution:
    return driver.solve(problem, fast_path(problem, max_steps))
