"""Predicting by differences."""

from __future__ import annotations

import operator
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.simulation.contrasts.protocol import FeatureSummary, Summary
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.features import Feature, Measured, Run, Setting
from jaxcal.simulation.influence import Pull
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.atoms import on_atoms
from jaxcal.simulation.jumps.stencil import steps_of_estimate
from jaxcal.simulation.simulation import Totals


class JumpFeature(Feature):
    """A feature of a simulator that jumps, or one that jumps itself."""

    runs_from_host = False

    def elements(
        self, problem: Any, solution: Solution, pull: Pull | None = None, run: Run = operator.call
    ) -> Measured:
        smooth = super().elements(problem, solution, pull)
        if not isinstance(self.quantity.code, Quantile):
            return smooth
        setting = self.scenario.setting(problem, solution)
        pilot, m = setting.pilot(), setting.simulation.draws.m

        def with_errors(summary: Summary) -> tuple[Array, Array]:
            totals = self.totals(setting, summary)
            shares = totals.summaries[0]
            gradients = totals.tangents.reshape(len(solution.theta), -1).T
            errors = setting.parameter_errors(gradients)
            return shares, jnp.sqrt(errors.reshape(shares.shape) ** 2 + shares * (1 - shares) / m)

        found = on_atoms(with_errors, pilot[0], self.quantity.code.pilot_levels(pilot[0]), m)
        is_atom, atom, error = (part.ravel() for part in found)
        is_atom &= jnp.isfinite(smooth.value)
        value = jnp.where(is_atom, atom, smooth.value)
        return smooth._replace(value=value, stderr=jnp.where(is_atom, error, smooth.stderr))

    def totals(self, setting: Setting, summary: Summary) -> Totals:
        """Differences need no smoothing."""
        exact = summary.exact() if isinstance(summary, FeatureSummary) else None
        steps = steps_of_estimate(setting.solution, setting.n)
        return differences.summarise(setting.simulation, exact or summary, setting.vector, steps)[0]
