"""One calibration, solved from the host.

As one program, a solve is hundreds of small operations, each of which XLA compiles. Here NumPy does
what it can of that work, and the rest is a few programs. The host also shares each pass among the
cores, and takes the first steps on a part of the draws.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jax import Array

from jaxcal.core.caching import BoundedCache
from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime import devices
from jaxcal.runtime.programs import run
from jaxcal.runtime.single import solve_one
from jaxcal.runtime.stages import run_on_cores, run_stage
from jaxcal.simulation.contrasts.capping import match
from jaxcal.simulation.contrasts.log_at_points import without_fallbacks
from jaxcal.simulation.contrasts.protocol import Matcher, Sample, Summary, with_code
from jaxcal.simulation.host_search import HostSearch
from jaxcal.simulation.influence import Pull, influences_of_data
from jaxcal.simulation.objective import ContrastObjective
from jaxcal.simulation.pilot import quantile_pilot
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.simulation.slopes import slopes_of_pilot
from jaxcal.solve.local import Outcome, Search
from jaxcal.solve.problem import Effort, Round

T = TypeVar("T")

_MOST_GROUPS = 1024  # with more, their grids cost too much to hand from program to program
_FEW_GROUPS = 16  # whose matcher NumPy builds, one at a time
_LEAST_SHARE = 2**17  # of a pass, in numbers: less is not worth a thread
_LEAST_TYPICAL = 8  # draws for each observation, for first steps to be of any use


def suits(problem: ContrastProblem) -> bool:
    """Whether a problem can be solved from the host."""
    simulation = problem.simulation
    is_plain = problem.optimizer is None and not problem.takes_differences
    is_small = simulation.groups <= _MOST_GROUPS and simulation.draws.plan.mesh is None
    return is_plain and is_small


@np.errstate(all="ignore")  # a refused step may be NaN
def solve(problem: ContrastProblem, cube: np.ndarray | None, max_steps: int) -> Solution:
    """As `solve_one`, from the host if the problem `suits` that."""
    problem = problem.on_host()
    if not suits(problem):
        return solve_one(problem, cube, max_steps)
    return solve_one(_HostProblem.from_fields(problem), cube, max_steps, from_host=True)


@np.errstate(all="ignore")
def pull_at(problem: ContrastProblem, solution: Solution) -> Pull:
    """From the programs of `solve`."""
    return _Stepwise(problem.on_host(), 0).pull_at(solution)


class _HostProblem(ContrastProblem):
    def objective(self, effort: Effort) -> _Stepwise:
        return _Stepwise(self, effort.max_steps)

    def mean_risk(self, solution: Solution) -> Array:
        return self._run(ContrastProblem.mean_risk, solution)

    def is_exact(self, solution: Solution) -> Array:
        return self._run(ContrastProblem.is_exact, solution)

    def _run(self, method: Callable[..., Array], solution: Solution) -> Array:
        return run(method, self.model.dtype, ContrastProblem.from_fields(self), solution)


class _Stepwise(ContrastObjective):
    """The solver's fallbacks cost the host nothing. Those of a pass are compiled once it needs them."""

    def __init__(self, problem: ContrastProblem, max_steps: AnyArray) -> None:
        self.dtype = problem.model.dtype
        super().__init__(problem, Effort(max_steps))
        self.simulation = dataclasses.replace(self.simulation, patch_derivatives=False)
        self.plan = self.simulation.draws.plan
        is_cpu = not devices.site_of(self.simulation).layout.side_by_side
        self.cores = devices.cores() if is_cpu else 1
        self.summary_needs_fallbacks = False  # at any point of the latest search
        self.part = self.simulation.draws.typical_blocks(_LEAST_TYPICAL * len(problem.y))
        # One search often starts where the last one ended.
        self.remembered: BoundedCache[PyTree] = BoundedCache(3)

    def pull_at(self, solution: Solution) -> Pull:
        sample = self._sample(solution.details.anchor)
        matcher = self._matcher(sample)
        totals = self._totals(matcher, None, solution.theta)
        cotangents = self._of_matcher(influences_of_data, matcher, sample, totals).cotangents
        pull = self.problem.pull(self._summary(matcher), solution.theta, totals, cotangents)
        return pull._replace(patch_derivatives=self.simulation.patch_derivatives)

    def _run(self, function: Callable[..., T], *arguments: PyTree) -> T:
        return run_stage(function, self.dtype, *arguments)

    def _over_draws(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *arguments: PyTree,
        blocks: int | None = None,
    ) -> T:
        blocks = blocks or self.plan.filled_blocks
        work = self.simulation.work * blocks // self.plan.filled_blocks
        threads = max(1, min(self.cores, blocks, work // _LEAST_SHARE))
        ends = [blocks * part // threads for part in range(threads + 1)]
        each = [(self.simulation.between(*span), *arguments) for span in itertools.pairwise(ends)]
        return functools.reduce(merge, run_on_cores(function, self.dtype, each))

    def _summary(self, matcher: Matcher) -> Summary:
        if matcher.summary.logarithmic and not self.summary_needs_fallbacks:
            return without_fallbacks(matcher.summary)
        return matcher.summary

    def _sample(self, theta: AnyArray) -> Sample:
        outputs, _ = self._linearised_pilot(theta)  # which spares a program
        return self.problem.sample_with(outputs)

    def _matcher(self, sample: Sample) -> Matcher:
        contrast = self.problem.contrast
        is_quick = contrast.code.matches_in_numpy and len(sample.pilot) <= _FEW_GROUPS
        if self.fixed_matcher is None and is_quick:
            return match(contrast, sample)
        return with_code(super()._matcher(sample), contrast)

    def _blanks(self) -> tuple[None, None]:  # type: ignore[override]
        return None, None  # only a compiled loop needs them

    def _linearised_pilot(self, theta: AnyArray) -> tuple[Array, Array]:
        linearise = functools.partial(super()._linearised_pilot, theta)
        outputs, columns = self.remembered.get(tuple(theta), linearise)
        if self._begins_patching(outputs, columns):
            return self._linearised_pilot(theta)
        return outputs, columns

    def _rough_risks(self, matcher: Matcher, sample: Sample, piloted: AnyArray) -> Sequence[Array]:
        if self.problem.model.is_black_box:  # whose runs cost more than a program
            pilots = self._sample(self.start).pilot, sample.pilot
            return [self._rough_risk(matcher, sample, own) for own in pilots]
        totals = (self._totals(matcher, self.part, theta) for theta in (self.start, piloted))
        return [self._slopes(matcher, own, sample).value for own in totals]

    def _search(self, round_: Round) -> Outcome:
        sample, matcher, piloting, _ = round_.nuisance
        search = Search(round_.start, self.bounds, round_.max_steps.astype(np.int32))
        if piloting:
            pilot = quantile_pilot(sample, self.problem.contrast.code)
            slopes = functools.partial(slopes_of_pilot, pilot, sample, self.accuracy)
            host = HostSearch(slopes, self.accuracy, self.dtype)
            return host.minimise(self._linearised_pilot, search)
        self.summary_needs_fallbacks = False
        slopes = functools.partial(self._slopes, matcher, sample=sample)
        host = HostSearch(slopes, self.accuracy, self.dtype, is_rough=matcher.summary.logarithmic)
        of_all = functools.partial(self._totals, matcher, None)
        if self.part is None:
            return host.minimise(of_all, search)
        of_part = functools.partial(self._totals, matcher, self.part)
        return host.minimise_by_part(of_part, of_all, search, matcher.is_smooth)

    def _totals(self, matcher: Matcher, blocks: int | None, theta: AnyArray) -> Totals:
        key = *theta, matcher, blocks
        return self.remembered.get(key, lambda: self._pass(theta, matcher, blocks))

    def _pass(self, theta: AnyArray, matcher: Matcher, blocks: int | None) -> Totals:
        summary, vector = self._summary(matcher), self.problem.vector(theta)
        merge = functools.partial(Totals.merged, logarithmic=summary.logarithmic)
        sums = self._over_draws(Simulation.sum_up, merge, summary, vector, True, blocks=blocks)
        is_lean = summary is not matcher.summary
        if is_lean and np.isnan(sums.summaries).any() and np.isfinite(sums.failed).all():
            self.summary_needs_fallbacks = True
            return self._pass(theta, matcher, blocks)
        if self._begins_patching(sums.failed, sums.effect):
            return self._pass(theta, matcher, blocks)
        return sums.averaged(summary.logarithmic)

    def _begins_patching(self, values: AnyArray, derivatives: AnyArray) -> bool:
        """Patch derivatives from now on, if this is the first time that they alone are not finite."""
        is_broken = not np.isfinite(derivatives).all() and np.isfinite(values).all()
        if self.simulation.patch_derivatives or not is_broken:
            return False
        self.simulation = dataclasses.replace(self.simulation, patch_derivatives=True)
        self.remembered = BoundedCache(3)
        return True
