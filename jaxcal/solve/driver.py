"""The one driver, which solves every problem: minimise, refresh the nuisance, and repeat."""

from __future__ import annotations

from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import while_loop
from jaxcal.solve.local import Outcome
from jaxcal.solve.problem import Effort, Problem, Round, Rounds

# A profile wants the least value, whose error is the square of the point's.
_PROFILE_TOLERANCE = 1e-3


def solve(problem: Problem, effort: Effort, tolerance: float = 0.0) -> Solution:
    """The estimate from the problem's own start, and its uncertainty.

    A `tolerance`, in standard errors, holds where it is wider than the problem's own. It runs in
    compiled code or, for an objective that holds NumPy's arrays, from the host.
    """
    objective = problem.objective(effort)
    objective.relax(tolerance)
    first = objective.begin()
    if isinstance(first, Round):
        return objective.conclude(first.nuisance, objective.minimise(first))

    def advance(rounds: Rounds) -> Rounds:
        return objective.refresh(rounds, objective.minimise(rounds.next))

    last = while_loop(lambda rounds: ~rounds.finished, advance, first)
    return objective.conclude(last.next.nuisance, last.outcome)


def descend(problem: Problem, solution: Solution, effort: Effort) -> Outcome:
    """Minimise the very objective that `solution` minimised, from another start or in other bounds."""
    objective = problem.objective(effort)
    objective.relax(_PROFILE_TOLERANCE)
    return objective.minimise(objective.repeat(solution))
