"""Contrast estimation as a `Problem`."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.simulation.contrasts import capping
from jaxcal.simulation.contrasts.density import Density, LogDensity
from jaxcal.simulation.data import ContrastData
from jaxcal.simulation.draws.blocks import Draws
from jaxcal.simulation.objective import MIRROR_MARGIN, ContrastObjective
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.problem import Effort, Problem, Workload


class Simulating(Problem, Protocol):
    """A problem that can predict by simulation, whether a contrast or least squares solves it."""

    draws_move_estimate: ClassVar[bool]
    takes_differences: ClassVar[bool]

    @property
    def simulation(self) -> Simulation: ...

    def with_draws(self, draws: Draws) -> Self: ...


class ContrastProblem(ContrastData):
    defers_polish: ClassVar[bool] = False

    @property
    def work(self) -> int:
        return self.simulation.work

    @property
    def workload(self) -> Workload:
        contrast, draws = self.contrast.code, self.simulation.draws
        n, d = self.y.shape
        columns = len(self.model.parameters.free) + 1
        each_draw = max(self.model.work, columns * contrast.width(d))
        each_group = columns * (self.pilot_size * d + contrast.summary_size(n, d))
        block = max(draws.plan.block, n) * each_draw
        return Workload(block + draws.kept + self.simulation.groups * each_group)

    def with_draws(self, draws: Draws) -> Self:
        simulation = dataclasses.replace(self.simulation, draws=draws)
        return dataclasses.replace(self, simulation=simulation)

    def objective(self, effort: Effort) -> ContrastObjective:
        return ContrastObjective(self.weighed(), effort)

    def resample(self, solution: Solution, key: Array) -> Self:
        """Resample both the observations and the draws. Warp and bandwidth follow afresh."""
        for_data, for_draws = jax.random.split(key)
        stream = jax.random.bits(for_draws, (2,), jnp.uint32)
        draws = dataclasses.replace(self.simulation.draws, resampled=stream)
        start = self.vector(solution.theta)
        problem = dataclasses.replace(self.with_draws(draws), start=start, detailed=False)
        n = len(self.y)
        if self.sampling.errors is not None:
            repeats, errors = self.sampling.errors.resample(for_data, n)
            sampling = dataclasses.replace(self.sampling, repeats=repeats, errors=errors)
            return dataclasses.replace(problem, sampling=sampling)
        rows = jax.random.randint(for_data, (n,), 0, n)
        return dataclasses.replace(
            problem,
            y=self.y[rows],
            group=self.group[rows],
            sampling=self.sampling.take(rows),
            largest_group=min(n, 2 * self.largest_group + 16),
        )

    def multistart_criterion(self, solution: Solution) -> Array:
        """The draws' noise must not choose between mirror images, so the start's signs are favoured."""
        xp, n = namespace(solution.theta), len(self.y)
        crossed = solution.theta * self.model.free_part(self.start) < 0
        margin = MIRROR_MARGIN * crossed.sum(dtype=solution.theta.dtype)
        if not self.simulation.conditions:
            return solution.value + margin
        # Each solution sets the conditions' scales anew, so only risks in the data's units compare.
        risk = self.mean_risk(solution)
        if isinstance(self.contrast.code, LogDensity):
            return n * risk + margin
        # A signed logarithm removes those units. It gives no χ², by which a margin could be set.
        return n / 2 * xp.arcsinh(risk / xp.finfo(risk.dtype).tiny ** 0.5)

    def mean_risk(self, solution: Solution) -> Array:
        matcher = self.matcher(solution.details.anchor)
        vector = self.vector(solution.theta)
        totals = self.simulation.summarise(matcher.summary, vector, derivatives=False)
        return matcher.mean_risk(totals.summaries)

    def is_exact(self, solution: Solution) -> Array:
        """Too few features are matched exactly, and leave the other parameters near the start."""
        if isinstance(self.contrast.code, Density):
            return jnp.bool_(False)

        def features() -> Array:
            sample = self.sample(solution.theta)
            matcher = capping.match(self.contrast, sample)
            summaries = matcher.summary.of_pilot(sample.pilot)
            return matcher.rows(summaries, summaries, expected=True)

        too_few = jax.eval_shape(features).size < len(solution.theta)
        return too_few & (solution.status == Status.CONVERGED)

    def misfits(self, solution: Solution) -> AnyArray:
        return np.False_  # the check of fit runs on the host, after the solve

    def is_singular_at_start(self) -> AnyArray:
        return np.False_  # it matters only where a solution `misfits`
