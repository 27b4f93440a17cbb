"""Contrast estimation as a `Problem`."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.numerics.namespace import AnyArray
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.contrasts import rounding
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.draws.blocks import Draws
from jaxcal.simulation.influence import Respond, exact_response
from jaxcal.simulation.objective import ContrastObjective, on_pilot
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve.problem import Effort

PILOT_DRAWS = 512  # at least, unless there are many conditions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ContrastProblem:
    simulation: Simulation
    contrast: KeyedCode
    y: AnyArray  # (n, d)
    group: AnyArray  # (n,)
    start: AnyArray
    bounds: Box | None
    optimizer: KeyedCode | None
    largest_group: int = dataclasses.field(metadata={"static": True})
    detailed: bool = dataclasses.field(metadata={"static": True})
    resolution: AnyArray | None = None  # as in `Sample`

    takes_differences: ClassVar[bool] = False
    pilot_draws: ClassVar[int] = PILOT_DRAWS
    draws_move_estimate: ClassVar[bool] = True

    @property
    def model(self) -> Model:
        return self.simulation.model

    @property
    def bounded(self) -> Simulation:
        return dataclasses.replace(self.simulation, bounds=self.bounds)

    @property
    def work(self) -> int:
        return self.simulation.work

    @property
    def footprint(self) -> int:
        contrast, draws = self.contrast.code, self.simulation.draws
        n, d = self.y.shape
        columns = len(self.model.parameters.free) + 1
        each_draw = max(self.model.work, columns * contrast.width(d))
        each_group = columns * (self.pilot_size * d + contrast.summary_size(n, d))
        block = max(draws.plan.block, n) * each_draw
        return block + draws.kept + self.simulation.groups * each_group

    @property
    def in_cache(self) -> int:
        return 1  # a block of draws fills it

    @property
    def depends_on_path(self) -> bool:
        return False

    def undivided(self) -> Self:
        return self.with_draws(self.simulation.draws.undivided())

    def with_draws(self, draws: Draws) -> Self:
        simulation = dataclasses.replace(self.simulation, draws=draws)
        return dataclasses.replace(self, simulation=simulation)

    def objective(self, effort: Effort) -> ContrastObjective:
        return ContrastObjective(self, effort)

    def resample(self, solution: Solution, key: Array) -> Self:
        """Resample both the observations and the draws. Warp and bandwidth follow afresh."""
        for_data, for_draws = jax.random.split(key)
        rows = jax.random.randint(for_data, (len(self.y),), 0, len(self.y))
        largest = min(len(self.y), 2 * self.largest_group + 16)
        stream = jax.random.bits(for_draws, (2,), jnp.uint32)
        draws = dataclasses.replace(self.simulation.draws, resampled=stream)
        return dataclasses.replace(
            self,
            simulation=dataclasses.replace(self.simulation, draws=draws),
            y=self.y[rows],
            group=self.group[rows],
            start=self.vector(solution.theta),
            largest_group=largest,
            detailed=False,
        )

    def multistart_criterion(self, solution: Solution) -> Array:
        if not self.simulation.conditions:
            return solution.value
        matcher = self.matcher(solution.details.anchor)
        totals = self.simulation.summarise(matcher, self.vector(solution.theta), derivatives=False)
        return matcher.mean_risk(totals.summaries)

    def is_exact(self, solution: Solution) -> Array:
        """Too few features are matched exactly, and leave the other parameters near the start."""
        if isinstance(self.contrast.code, Density):
            return jnp.bool_(False)

        def features() -> Array:
            sample = self.sample(solution.theta)
            matcher = rounding.match(self.contrast.code, sample)
            summaries = on_pilot(matcher, sample.pilot)
            return matcher.rows(summaries, summaries, expected=True)

        too_few = jax.eval_shape(features).size < len(solution.theta)
        return too_few & (solution.status == Status.CONVERGED)

    def misfits(self, solution: Solution) -> Array:
        return jnp.bool_(False)  # the check of fit runs on the host, after the solve

    def is_singular_at_start(self) -> Array:
        return jnp.bool_(False)  # it matters only where a solution `misfits`

    def vector(self, theta: Array) -> Array:
        return self.model.merged(self.start, theta)

    def sample(self, theta: Array) -> Sample:
        pilot = self.simulation.probe_outputs(self.vector(theta), self.pilot_size)
        return self.sample_with(lax.stop_gradient(pilot))

    def sample_with(self, pilot: Array) -> Sample:
        return Sample(
            self.y,
            self.group,
            pilot,
            m=self.simulation.draws.m / self.simulation.draw_shards,
            largest_group=self.largest_group,
            conditional=bool(self.simulation.conditions),
            scalar=not self.model.traits.shape,
            resolution=self.resolution,
        )

    def matcher(self, theta: Array) -> Matcher:
        return rounding.match(self.contrast.code, self.sample(theta))

    def risk(self, matcher: Matcher, theta: Array) -> Array:
        """The risk, which is NaN if any draw fails."""
        totals = self.simulation.summarise(matcher, self.vector(theta), derivatives=False)
        return matcher.risk(totals.summaries) + totals.failed

    def totals_at(self, matcher: Matcher, solution: Solution) -> Totals:
        """The summaries at the estimate, with their derivatives."""
        return self.bounded.summarise(matcher, self.vector(solution.theta), derivatives=True)

    def response(self, matcher: Matcher, theta: Array, totals: Totals) -> Respond:
        return exact_response(self.bounded, matcher, self.vector(theta))

    @property
    def pilot_size(self) -> int:
        plan = self.simulation.draws.plan
        wanted = min(max(self.pilot_draws, plan.m // 256), 2**15 // self.simulation.groups)
        return min(plan.probe, max(128, wanted))
