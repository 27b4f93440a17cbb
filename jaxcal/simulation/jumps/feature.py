"""Predicting by differences."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution, standard_errors
from jaxcal.simulation.contrasts.protocol import Summary
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.features import Feature
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.atoms import on_atoms
from jaxcal.simulation.jumps.stencil import steps_of_estimate
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve.problem import Problem


class JumpFeature(Feature):
    """A feature of a simulator that jumps, or one that jumps itself."""

    def measure(self, problem: Problem, solution: Solution) -> tuple[Array, Array]:
        value, stderr = super().measure(problem, solution)
        if not isinstance(self.quantity.code, Quantile):
            return value, stderr
        simulation, pilot = self.setting(problem, solution)
        m = simulation.draws.m

        def with_errors(summary: Summary) -> tuple[Array, Array]:
            totals = self.totals(simulation, summary, None, problem, solution)
            shares = totals.summaries[0]
            errors = standard_errors(solution, totals.tangents.reshape(len(solution.theta), -1).T)
            return shares, jnp.sqrt(errors.reshape(shares.shape) ** 2 + shares * (1 - shares) / m)

        found = on_atoms(with_errors, pilot[0], self.quantity.code.pilot_levels(pilot[0]), m)
        is_atom, atom, error = (part.reshape(value.shape) for part in found)
        is_atom &= jnp.isfinite(value)
        return jnp.where(is_atom, atom, value), jnp.where(is_atom, error, stderr)

    def totals(
        self,
        simulation: Simulation,
        smooth: Summary,
        exact: Summary | None,
        problem: Problem,
        solution: Solution,
    ) -> Totals:
        vector = simulation.model.merged(problem.start, solution.theta)
        steps = steps_of_estimate(solution, len(problem.y))
        return differences.summarise(simulation, exact or smooth, vector, steps)[0]
