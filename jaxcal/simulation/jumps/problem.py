"""Contrast estimation by differences."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.protocol import Sample, Summary
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.expectiles import Expectiles
from jaxcal.simulation.jumps.objective import PILOT_NOISE, JumpObjective
from jaxcal.simulation.jumps.stencil import steps_of_estimate
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Totals
from jaxcal.solve.problem import Effort, Workload


class JumpProblem(ContrastProblem):
    """The problem for a simulator, or features, that jump.

    Any `optimizer` goes unused: one gradient takes as many passes as a whole Jacobian.
    """

    takes_differences: ClassVar[bool] = True
    pilot_draws: ClassVar[int] = 4096  # a difference rests on the few that cross a jump
    response = staticmethod(differences.differenced_response)

    @classmethod
    def of(cls, problem: ContrastProblem) -> JumpProblem:
        return cls.from_fields(problem, optimizer=None)

    @property
    def workload(self) -> Workload:
        footprint = 3 * super().workload.footprint  # the points of the second differences
        return Workload(footprint, depends_on_path=True)

    def objective(self, effort: Effort) -> JumpObjective:
        return JumpObjective(self.weighed(), effort)

    def misfits(self, solution: Solution) -> Array:
        """Whether the law is far from the data's, as on a plateau where nothing has any effect."""
        if self.simulation.conditions or self.model.is_black_box:
            return jnp.bool_(False)
        sample = self.sample(solution.theta)
        pilot = Expectiles(sample)
        least = pilot.misfit(sample.sorted(sample.y)[None])
        return pilot.misfit(sample.pilot) > least + PILOT_NOISE

    def totals_at(self, summary: Summary, solution: Solution) -> Totals:
        steps = steps_of_estimate(solution, len(self.y))
        return differences.summarise(self.bounded, summary, self.vector(solution.theta), steps)[0]

    def sample_with(self, pilot: Array) -> Sample:
        sample = super().sample_with(pilot)
        if not isinstance(self.contrast.code, Exceedance):
            return sample
        # As if for endless draws: smoothing would blur a point mass across a threshold.
        return sample._replace(m=jnp.inf)
