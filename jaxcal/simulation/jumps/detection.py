"""Choosing between exact derivatives and differences."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxcal.core.solution import Solution, standard_errors
from jaxcal.core.status import Status
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation import stepwise
from jaxcal.simulation.build import DEFAULT_STEPS
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import Feature
from jaxcal.simulation.jumps.feature import JumpFeature
from jaxcal.simulation.jumps.probing import Near, from_traces, jumps, near_estimate
from jaxcal.simulation.jumps.problem import JumpProblem
from jaxcal.simulation.planning import with_draws
from jaxcal.simulation.problem import ContrastProblem, Simulating
from jaxcal.simulation.simulation import Simulation


def solve_calibration(
    problem: ContrastProblem, inputs: Inputs, cube: np.ndarray | None, max_steps: int
) -> tuple[ContrastProblem, Solution]:
    """Solve with exact derivatives, unless a jump shows near the start or near the estimate."""
    if not jumps(problem.bounded, inputs, problem.contrast, [Near(problem.start)]):
        with problem.model.in_use():
            solution = stepwise.solve(problem, cube, max_steps)
        # A parameter that acts only through a rare jump seems to have no effect.
        doubtful = solution.status != Status.CONVERGED or not solution.determined.all()
        near = [near_estimate(problem, solution)]
        found = jumps(problem.bounded, inputs, problem.contrast, near, thorough=doubtful)
        if not found and not _may_hide_jump(problem, inputs, solution):
            return problem, solution
    problem = JumpProblem.of(problem)
    return problem, stepwise.solve(problem, cube, max_steps)


def allowing_for_jumps(
    problem: ContrastProblem, inputs: Inputs, places: Sequence[Near], thorough: bool = True
) -> ContrastProblem:
    """`problem`, or its form with differences if there are jumps near any of the `places`."""
    if problem.takes_differences:
        return problem
    found = jumps(problem.bounded, inputs, problem.contrast, places, thorough)
    return JumpProblem.of(problem) if found else problem


def study_allowing_for_jumps(
    problem: ContrastProblem,
    inputs: Inputs,
    truth: np.ndarray | None,
    first_sample: Callable[[], np.ndarray] | None,
) -> ContrastProblem:
    """The form of the problem that serves every replication."""
    problem = allowing_for_jumps(problem, inputs, study_places(problem.start, truth))
    if truth is not None or first_sample is None or not _is_suspect(problem, inputs):
        return problem
    # Without a truth, only a calibration tells where the estimates will lie.
    simulation, y = with_draws(problem.simulation, inputs), first_sample().reshape(problem.y.shape)
    trial = dataclasses.replace(problem, simulation=simulation, y=y)
    trial, _ = solve_calibration(trial, inputs, None, DEFAULT_STEPS)
    return JumpProblem.of(problem) if trial.takes_differences else problem


def study_places(start: np.ndarray, truth: np.ndarray | None) -> list[Near]:
    """Where a study's estimates may begin and end."""
    if truth is None or (truth == start).all():
        return [Near(start)]
    return [Near(start), Near(truth)]


def feature_kind(
    problem: Simulating,
    simulation: Simulation,
    inputs: Inputs,
    quantity: KeyedCode,
    places: Sequence[Near],
) -> type[Feature]:
    """A simulator may jump under the conditions of a prediction, though not under the data's."""
    simulation = dataclasses.replace(simulation, bounds=problem.bounds)
    rough = problem.takes_differences or jumps(simulation, inputs, quantity, places)
    return JumpFeature if rough else Feature


def _may_hide_jump(problem: ContrastProblem, inputs: Inputs, solution: Solution) -> bool:
    """Whether a parameter has no derivative at all, in code that could jump further off."""
    if solution.status != Status.CONVERGED or solution.determined.all():
        return False
    without_effect = solution.scale == 1  # which stands in for zero
    is_unknown = without_effect & np.isinf(standard_errors(solution))
    return is_unknown.any() and _is_suspect(problem, inputs)


def _is_suspect(problem: ContrastProblem, inputs: Inputs) -> bool:
    """Whether it takes exact derivatives of code that could jump."""
    if problem.takes_differences:
        return False
    return from_traces(problem.simulation, inputs, problem.contrast) is not None
