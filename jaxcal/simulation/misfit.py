"""Solving for a simulator that may be clearly wrong.

The default warp magnifies a spike in the data. A simulator without that spike has so few draws there
that their noise dominates the risk. The asinh warp has no such fault, and finds its best fit.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.programs import run
from jaxcal.simulation.check import FitCheck, check_fit
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.jumps.detection import solve_calibration
from jaxcal.simulation.planning import with_draws
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

_MISFIT_PVALUE = 0.001
_MISFIT_DISTANCE = 0.05  # with enough data, even a slight misfit has a small p-value
_GROSS_DISTANCE = 0.15
_ALLOWANCE = 1.25  # over many decades, the plain warp fits far worse than this
_STUDY_PVALUE = 0.02  # one sample stands for many, some of which fit worse


class Checked(NamedTuple):
    problem: ContrastProblem
    solution: Solution
    check: FitCheck | None  # None if the start is not finite

    @property
    def is_identified(self) -> bool:
        return bool(self.solution.status == Status.CONVERGED and self.solution.determined.all())

    @property
    def is_hidden_by_rounding(self) -> bool:
        """Whether the simulator's outputs are discrete, so that rounding them leaves no slope."""
        if self.is_identified or self.check is None:
            return False
        outputs = self.check.outputs
        return any(len(np.unique(column)) < len(outputs) / 4 for column in outputs.T)


def is_clear_misfit(check: FitCheck, level: float = _MISFIT_PVALUE) -> bool:
    return check.pvalue < level and check.distance > _MISFIT_DISTANCE


def follows_quantiles(contrast: object) -> bool:
    return isinstance(contrast, Density) and contrast == type(contrast)()


def solve_and_check(
    problem: ContrastProblem, inputs: Inputs, cube: np.ndarray | None, max_steps: int
) -> Checked:
    """Under the problem's own warp, or under the plain one if that serves a misfit better."""
    first = _checked(problem, inputs, cube, max_steps)
    if not (follows_quantiles(problem.contrast.code) and first.check):
        return first
    is_gross = not first.is_identified or first.check.distance >= _GROSS_DISTANCE
    if not (is_clear_misfit(first.check) and is_gross):
        return first
    second = _checked(_under_asinh(problem), inputs, cube, max_steps)
    return second if _is_preferable(second, first) else first


def warped_for_study(
    problem: ContrastProblem,
    first: ContrastProblem,
    inputs: Inputs,
    guess: np.ndarray,
    max_steps: int,
) -> ContrastProblem:
    """Under the plain warp, if the simulator misfits the `first` replication's data.

    A wrong simulator's best fit differs between the warps, so all replications must share one. One
    sample that settles under the default does not show that the others will.
    """
    if not np.isfinite(first.y).all():
        return problem
    simulation = with_draws(first.simulation, inputs)
    # A simulator that fits at the guess is not clearly wrong, which saves compiling a solve.
    probe = run(Simulation.probe_outputs, problem.model.dtype, simulation, guess)
    if not is_clear_misfit(check_problem(first, probe), _STUDY_PVALUE):
        return problem
    trial = dataclasses.replace(first, simulation=simulation)
    own = _checked(trial, inputs, None, max_steps)
    if not (own.check and is_clear_misfit(own.check, _STUDY_PVALUE)):
        return problem
    plain = _checked(_under_asinh(trial), inputs, None, max_steps)
    return _under_asinh(problem) if _is_preferable(plain, own) else problem


def check_problem(
    problem: ContrastProblem, probe: np.ndarray, extremes: np.ndarray | None = None
) -> FitCheck:
    caps = problem.weighed_on_host().weighted.caps
    return check_fit(
        problem.y, problem.group, probe, extremes, problem.resolution, problem.sampling, caps
    )


def _is_preferable(second: Checked, first: Checked) -> bool:
    """Whether `second` is identified, and fits nearly as well as an identified `first`."""
    if not (second.is_identified and second.check and first.check):
        return False
    return not first.is_identified or second.check.distance < _ALLOWANCE * first.check.distance


def _under_asinh(problem: ContrastProblem) -> ContrastProblem:
    plain = problem.contrast.code.under_asinh()
    return dataclasses.replace(problem, contrast=KeyedCode(plain, plain))


def _checked(
    problem: ContrastProblem, inputs: Inputs, cube: np.ndarray | None, max_steps: int
) -> Checked:
    problem, solution = solve_calibration(problem, inputs, cube, max_steps)
    if solution.status == Status.NOT_FINITE:
        return Checked(problem, solution, None)
    details = solution.details
    check = check_problem(problem, details.probe, details.extremes)
    solution = solution._replace(details=details._replace(probe=None, extremes=None))
    return Checked(problem, solution, check)
