"""Predicting by differences."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.simulation.contrasts.protocol import Summary
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.features import Feature, Measured
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.atoms import on_atoms
from jaxcal.simulation.jumps.stencil import steps_of_estimate
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve.problem import Problem


class JumpFeature(Feature):
    """A feature of a simulator that jumps, or one that jumps itself."""

    def elements(self, problem: Problem, solution: Solution) -> Measured:
        smooth = super().elements(problem, solution)
        if not isinstance(self.quantity.code, Quantile):
            return smooth
        simulation, pilot = self.setting(problem, solution)
        m = simulation.draws.m

        def with_errors(summary: Summary) -> tuple[Array, Array]:
            totals = self.totals(simulation, summary, None, problem, solution)
            shares = totals.summaries[0]
            gradients = totals.tangents.reshape(len(solution.theta), -1).T
            errors = self.scenario.parameter_errors(solution, gradients)
            return shares, jnp.sqrt(errors.reshape(shares.shape) ** 2 + shares * (1 - shares) / m)

        found = on_atoms(with_errors, pilot[0], self.quantity.code.pilot_levels(pilot[0]), m)
        is_atom, atom, error = (part.ravel() for part in found)
        is_atom &= jnp.isfinite(smooth.value)
        value = jnp.where(is_atom, atom, smooth.value)
        return smooth._replace(value=value, stderr=jnp.where(is_atom, error, smooth.stderr))

    def totals(
        self,
        simulation: Simulation,
        smooth: Summary,
        exact: Summary | None,
        problem: Problem,
        solution: Solution,
    ) -> Totals:
        vector = self.scenario.point(problem, solution)
        steps = steps_of_estimate(solution, len(problem.y))
        return differences.summarise(simulation, exact or smooth, vector, steps)[0]
