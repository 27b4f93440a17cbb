"""Solving one problem."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxcal.core.protocol import Problem, Solution
from jaxcal.runtime.programs import run
from jaxcal.solve.gauss_newton import NEEDS_CARE
from jaxcal.solve.starts import solve_from_starts


def solve_one(problem: Problem, cube: Any, max_steps: int) -> Solution:
    """Solve without the code for rare trouble first, and again with it if trouble is met."""
    dtype, steps = problem.model.dtype, np.array(max_steps, np.int32)
    if cube is None:
        solution = run(_solve_hastily, dtype, problem, steps, small=problem.is_small)
        if solution.status != NEEDS_CARE:
            return solution
    return run(solve_from_starts, dtype, problem, cube, steps, small=problem.is_small)


def hasty(problem: Problem) -> Problem:
    """The same problem, whose solves may end with `NEEDS_CARE`."""
    # Calls to a black box cost more than compiling, and must not be spent twice.
    return dataclasses.replace(problem, careful=problem.model.is_black_box)


def _solve_hastily(problem: Problem, max_steps: Any) -> Solution:
    return hasty(problem).solve(max_steps)
