"""The observations, the simulation, and the contrast that compares them."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Self

import jax
import numpy as np
from jax import Array, lax

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import AnyArray, with_rows
from jaxcal.numerics.trees import Struct, static
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.stages import Mixed
from jaxcal.simulation.contrasts.capping import match
from jaxcal.simulation.contrasts.protocol import Caps, Fault, Matcher, Sample, Summary
from jaxcal.simulation.influence import Cotangents, Pull, cotangents_of, exact_response
from jaxcal.simulation.sampling.design import SIMPLE, Records, Sampling, Weighted, weighted_on_host
from jaxcal.simulation.simulation import Simulation, Totals

PILOT_DRAWS = 512  # at least, unless there are many conditions
_COSTLY_PILOT_DRAWS = 32  # at least, for a black box


class ContrastData(Struct):
    simulation: Simulation
    contrast: KeyedCode
    y: AnyArray  # (n, d)
    group: AnyArray  # (n,)
    start: AnyArray
    largest_group: int = static()
    bounds: Box | None = None
    optimizer: KeyedCode | None = None
    detailed: bool = static(default=True)
    resolution: AnyArray | None = None  # as in `Sample`
    sampling: Sampling = SIMPLE
    # During a solve, so that its loops do not repeat the work.
    known_weighted: Weighted | None = None
    known_matcher: Mixed | None = None  # the same, where the data alone set it

    takes_differences: ClassVar[bool] = False
    pilot_draws: ClassVar[int] = PILOT_DRAWS
    draws_move_estimate: ClassVar[bool] = True
    response = staticmethod(exact_response)

    @property
    def model(self) -> Model:
        return self.simulation.model

    @property
    def bounded(self) -> Simulation:
        return dataclasses.replace(self.simulation, bounds=self.bounds)

    @property
    def records(self) -> Records:
        conditions = None if self.sampling.strata is None else self.simulation.conditions
        is_discrete = np.bool_(self.takes_differences)
        return Records(self.y, self.group, conditions, self.resolution, is_discrete)

    @property
    def weighted(self) -> Weighted:
        return self.known_weighted or self.sampling.weighted(self.records)

    def weighed(self) -> Self:
        return dataclasses.replace(self, known_weighted=self.weighted)

    def weighed_on_host(self) -> Self:
        weighted = weighted_on_host(self.sampling, self.records, self.model.dtype)
        return dataclasses.replace(self, known_weighted=weighted)

    def on_host(self) -> Self:
        """For one solve, which then need not compile what the host has worked out."""
        # Rounded as in compiled code. Otherwise ties and bounds would be missed.
        dtype = self.model.dtype
        y, bounds = jax.tree.map(lambda a: a.astype(dtype).astype(float), (self.y, self.bounds))
        data = dataclasses.replace(self, y=y, bounds=bounds).weighed_on_host()
        if not (self.has_fixed_matcher and self.contrast.code.matches_in_numpy):
            return data
        with np.errstate(all="ignore"):
            matcher = match(self.contrast, data.bare_sample)
            return dataclasses.replace(data, known_matcher=Mixed(matcher))

    @property
    def has_fixed_matcher(self) -> bool:
        """Whether the data alone set it."""
        return self.contrast.code.set_by_data and not self.simulation.conditions

    def faults(self) -> list[Fault]:
        """What makes the data unfit. In NumPy, if the problem was weighed there."""
        contrast, weighted = self.contrast.code, self.weighted
        faults = self.sampling.faults(self.y, weighted.caps)
        if weighted.caps is not None:
            faults += contrast.censoring_faults(*weighted, bool(self.simulation.conditions))
        return faults + contrast.faults(weighted.counted_y)

    def vector(self, theta: Array) -> Array:
        return self.model.merged(self.start, theta)

    def sample(self, theta: Array) -> Sample:
        pilot = self.simulation.probe_outputs(self.vector(theta), self.pilot_size)
        return self.sample_with(lax.stop_gradient(pilot))

    def sample_with(self, pilot: AnyArray) -> Sample:
        weighted, conditional = self.weighted, bool(self.simulation.conditions)
        return Sample(
            weighted.y if conditional else weighted.counted_y,
            self.group,
            pilot,
            m=self.simulation.draws.m / self.simulation.draw_shards,
            largest_group=self.largest_group,
            conditional=conditional,
            scalar=not self.model.traits.shape,
            resolution=self.resolution,
            weights=weighted.weights,
            caps=weighted.caps and self._by_group(weighted.caps, len(pilot)),
        )

    @property
    def bare_sample(self) -> Sample:
        """Without conditions, for whatever reads only the shape of the pilot."""
        return self.sample_with(np.zeros((1, self.pilot_size, self.y.shape[1])))

    def _by_group(self, caps: Caps, groups: int) -> Caps:
        none = np.full((groups, self.y.shape[1]), np.inf, caps.low.dtype)
        return Caps(with_rows(-none, self.group, caps.low), with_rows(none, self.group, caps.high))

    def matcher(self, theta: Array) -> Matcher:
        if self.known_matcher:
            return self.known_matcher.tree
        return match(self.contrast, self.sample(theta))

    def risk(self, matcher: Matcher, theta: Array) -> Array:
        """The risk, which is NaN if any draw fails."""
        totals = self.simulation.summarise(matcher.summary, self.vector(theta), derivatives=False)
        return matcher.risk(totals.summaries) + totals.failed

    def totals_at(self, summary: Summary, solution: Solution) -> Totals:
        """The summaries at the estimate, with their derivatives."""
        return self.bounded.summarise(summary, self.vector(solution.theta), derivatives=True)

    def pull(self, summary: Summary, theta: Array, totals: Totals, cotangents: Cotangents) -> Pull:
        return Pull(summary, self.vector(theta), cotangents, totals.stencil, type(self).response)

    def pull_at(self, solution: Solution) -> Pull:
        matcher = self.matcher(solution.details.anchor)
        totals = self.totals_at(matcher.summary, solution)
        return self.pull(matcher.summary, solution.theta, totals, cotangents_of(matcher, totals))

    @property
    def pilot_size(self) -> int:
        plan = self.simulation.draws.plan
        if self.model.is_black_box and not (self.simulation.conditions or self.takes_differences):
            # Where the data set the contrast, these draws only find a start.
            least = _COSTLY_PILOT_DRAWS if self.contrast.code.set_by_data else 128
            return min(plan.probe, max(least, plan.m // 8))
        wanted = min(max(self.pilot_draws, plan.m // 256), 2**15 // self.simulation.groups)
        return min(plan.probe, max(128, wanted))
