"""One calibration, solved from the host.

As one program, a solve is hundreds of small operations, each of which XLA compiles. Here NumPy does
what it can of that work, and the rest is a few programs. The host also shares each pass among the
cores, and takes the first steps on a part of the draws.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime import devices
from jaxcal.runtime.stages import run_on_cores, run_stage
from jaxcal.simulation.contrasts.log_at_points import without_fallbacks
from jaxcal.simulation.contrasts.protocol import Matcher, Sample, Summary, with_code
from jaxcal.simulation.data import match
from jaxcal.simulation.host_search import HostSearch
from jaxcal.simulation.influence import Pull, influences_of_data
from jaxcal.simulation.objective import ContrastObjective
from jaxcal.simulation.pilot import quantile_pilot
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve import driver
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


def solve(problem: ContrastProblem, max_steps: AnyArray) -> Solution:
    """On the fast path, for a problem that is `on_host`."""
    with _objective(problem, max_steps) as objective:
        return driver.conduct(objective)


def pull_at(problem: ContrastProblem, solution: Solution) -> Pull | None:
    """From the programs of `solve`. None if a derivative is NaN, since those patch none."""
    with _objective(problem.on_host(), 0) as objective:
        return objective.pull_at(solution)


@contextlib.contextmanager
def _objective(problem: ContrastProblem, max_steps: AnyArray) -> Iterator[_Stepwise]:
    objective = _Stepwise(problem, Effort(max_steps, with_fallbacks=False))
    try:
        with np.errstate(all="ignore"):  # a refused step may be NaN
            yield objective
    finally:
        objective.remembered.cache_clear()  # which refers to the objective, and would keep the draws


class _Stepwise(ContrastObjective):
    problem: ContrastProblem

    def __init__(self, problem: ContrastProblem, effort: Effort) -> None:
        self.dtype = problem.model.dtype
        super().__init__(problem, effort)
        self.plan = self.simulation.draws.plan
        is_cpu = not devices.site_of(self.simulation).layout.side_by_side
        self.cores = devices.cores() if is_cpu else 1
        self.summary_needs_fallbacks = False  # at any point of the latest search
        self.part = self.simulation.draws.typical_blocks(_LEAST_TYPICAL * len(problem.y))
        # One search often starts where the last one ended.
        self.remembered = functools.lru_cache(maxsize=3)(_at)

    def pull_at(self, solution: Solution) -> Pull | None:
        sample = self._sample(solution.details.anchor)
        matcher = self._matcher(sample)
        totals = self._totals(matcher, None, solution.theta)
        if not np.isfinite(totals.effect).all():
            return None
        cotangents = self._of_matcher(influences_of_data, matcher, sample, totals).cotangents
        pull = self.problem.pull(self._summary(matcher), solution.theta, totals, cotangents)
        return pull._replace(patch_derivatives=False)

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
        return self.remembered(super()._linearised_pilot, tuple(theta))

    def _rough_risks(self, matcher: Matcher, sample: Sample, piloted: AnyArray) -> Sequence[Array]:
        totals = (self._totals(matcher, self.part, theta) for theta in (self.start, piloted))
        return [self._slopes(matcher, own, sample).value for own in totals]

    def _search(self, round_: Round) -> Outcome:
        sample, matcher, piloting, _ = round_.nuisance
        search = Search(round_.start, self.bounds, round_.max_steps.astype(np.int32))
        if piloting:
            pilot = quantile_pilot(sample, self.problem.contrast.code)
            slopes = functools.partial(self._pilot_slopes, pilot, sample)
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
        return self.remembered(self._pass, tuple(theta), matcher, blocks)

    def _pass(self, theta: AnyArray, matcher: Matcher, blocks: int | None) -> Totals:
        summary, vector = self._summary(matcher), self.problem.vector(theta)
        merge = functools.partial(Totals.merged, logarithmic=summary.logarithmic)
        sums = self._over_draws(Simulation.sum_up, merge, summary, vector, True, blocks=blocks)
        is_lean = summary is not matcher.summary
        if is_lean and np.isnan(sums.summaries).any() and np.isfinite(sums.failed).all():
            self.summary_needs_fallbacks = True
            return self._pass(theta, matcher, blocks)
        return sums.averaged(summary.logarithmic)


def _at(function: Callable[..., T], point: tuple[float, ...], *arguments: PyTree) -> T:
    return function(np.array(point), *arguments)
