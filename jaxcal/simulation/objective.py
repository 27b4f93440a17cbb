"""A contrast's risk, as the driver minimises it: first a rough pilot, and then the contrast."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.numerics import trees
from jaxcal.numerics.lanes import any_lane
from jaxcal.numerics.namespace import AnyArray, PyTree, cond, namespace
from jaxcal.simulation.contrasts.capping import match
from jaxcal.simulation.contrasts.protocol import Matcher, Sample, Summary
from jaxcal.simulation.data import ContrastData
from jaxcal.simulation.draws.sources import INDEPENDENT
from jaxcal.simulation.influence import all_influences, influences_of_data, sum_influences
from jaxcal.simulation.pilot import quantile_pilot
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.sandwich import SandwichCovariance, sandwich
from jaxcal.simulation.simulation import Simulation, Survey, Totals
from jaxcal.simulation.slopes import Slopes, slopes_of_contrast, slopes_of_pilot
from jaxcal.solve.local import (
    NEAR,
    RETRY_WITH_FALLBACKS,
    RUNNING,
    Accuracy,
    Linearise,
    Local,
    Outcome,
    Search,
    on_bound,
)
from jaxcal.solve.optax_loop import minimise_with
from jaxcal.solve.problem import Effort, Objective, Round, Rounds

T = TypeVar("T")

_PILOT_STEPS = 60
MIRROR_MARGIN = 2  # a difference in risk, half a χ², that does not tell two points apart
# A part of the draws gives standard errors to a few parts in a thousand, if it is this large.
_ENOUGH_FOR_ERRORS, _TIMES_THE_DATA = 50_000, 20


class ContrastDetails(NamedTuple):
    anchor: AnyArray  # the point at which the contrast was set against the simulator
    data_basis: AnyArray  # as `Solution.cov_factor`, for the data's noise alone
    inverse_hessian: AnyArray
    failed: AnyArray  # how many outputs are not finite at the start
    extremes: AnyArray  # (groups, 2, d): the least and greatest outputs, if `detailed`
    probe: AnyArray  # (groups, draws, d): some outputs, if `detailed`


class Stage(NamedTuple):
    """The nuisance of a round."""

    number: AnyArray  # None where a solution's last round is repeated
    anchor: Array  # the point at which the contrast is set against the simulator
    totals: Totals | None  # those that the round before ended with


class Setting(NamedTuple):
    """A stage, worked out."""

    sample: Sample
    matcher: Matcher
    piloting: Array | None  # None where no round is a pilot's
    totals: Totals | None


class ContrastObjective(Objective):
    """The pilot and the contrast take turns in one loop, which is then compiled once."""

    def __init__(self, problem: ContrastData, effort: Effort) -> None:
        self.problem = problem
        self.effort = effort
        self.bounds = problem.bounds
        patches = effort.with_fallbacks
        self.simulation = dataclasses.replace(problem.bounded, patch_derivatives=patches)
        self.start = problem.model.free_part(problem.start)
        self.xp = namespace(self.start)
        self.accuracy = self._accuracy()
        # The simulator sets each condition's centre and scale, so those settle in second rounds.
        self.contrast_rounds = 2 if problem.simulation.conditions else 1
        # Nothing has a slope beyond a cap, so censored data always need a pilot.
        has_levels = problem.contrast.code.pilot_levels(problem.y) is not None
        has_pilot = has_levels or problem.sampling.is_censored
        # Without conditions, the pilot's second round is that of `_with_first_signs`.
        self.pilot_rounds = 2 if has_pilot else 0
        self.restores_signs = has_pilot and not problem.simulation.conditions
        self.fixed_matcher = problem.known_matcher.tree if problem.known_matcher else None

    def begin(self) -> Rounds:
        problem, zero = self.problem, np.int32(0)
        self.failures = self._survey(self.start).failures
        if problem.has_fixed_matcher and self.fixed_matcher is None:
            self.fixed_matcher = self._matcher(self._sample(self.start))  # so it compiles once
        pilot, self.blank = self._blanks()
        outcome = Outcome(self.start, None, np.int32(RUNNING), zero, (self.blank, pilot))  # type: ignore[arg-type]
        first = self._round(Stage(zero, self.start, self.blank))
        return Rounds(first, outcome, zero, np.False_, history=self.xp.zeros_like(self.start[0]))

    def repeat(self, solution: Solution) -> Round:
        return Round(self.start, self.effort.max_steps, Stage(None, solution.details.anchor, None))

    def minimise(self, round_: Round) -> Outcome:
        """It keeps the totals at its end, and some outputs at the stage's anchor."""
        number, anchor, totals = round_.nuisance
        sample = self._sample(anchor)
        matcher = self._matcher(sample)
        start, piloting = round_.start, None
        if number is not None and self.pilot_rounds:
            piloting = number < self.pilot_rounds
            better_start = functools.partial(self._better_start, matcher, sample, anchor)
            start = cond(number == self.pilot_rounds, better_start, lambda: anchor)
        setting = Setting(sample, matcher, piloting, totals)
        outcome = self._search(Round(start, round_.max_steps, setting))
        status = self._verdict(outcome.status)
        return outcome._replace(status=status, kept=(outcome.kept, sample.pilot))

    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        xp, number, last = self.xp, rounds.done, rounds.outcome
        piloting = number < self.pilot_rounds
        theta = xp.where(piloting, self._off_the_bounds(outcome.theta), outcome.theta)
        steps = last.steps + xp.where(piloting, 0, outcome.steps)
        # A round that was cut short sets the next one's centres and scales wrongly.
        cut_short = (number > self.pilot_rounds) & (last.status == Status.MAX_STEPS)
        status = xp.where(cut_short, last.status, outcome.status)
        done, anchor = number + 1, theta
        value = outcome.local.value
        if self.restores_signs:
            is_mirrored = (rounds.next.start != last.theta).any()
            is_as_good = is_mirrored & (value <= rounds.history + MIRROR_MARGIN)
            theta = xp.where((number == 1) & ~is_as_good, last.theta, theta)
            anchor = xp.where(number == 0, self._with_first_signs(theta), theta)
            # Lanes must skip a round together, or each step would work out both objectives.
            done += (number == 0) & ~any_lane((anchor != theta).any())
        finished = done >= self.pilot_rounds + self.contrast_rounds
        anchor = xp.where(finished, rounds.next.nuisance.anchor, anchor)
        following = self._round(Stage(done, anchor, outcome.kept[0]))
        outcome = Outcome(theta, None, status, steps, outcome.kept)  # type: ignore[arg-type]
        return Rounds(following, outcome, done, finished, history=value)

    def linearise(self, setting: Setting) -> Linearise:
        sample, matcher, piloting, blank = setting

        def of_contrast(theta: Array, frozen: Array) -> tuple[Local, Totals | None]:
            vector = self.problem.vector(theta)
            totals = self.simulation.summarise(matcher.summary, vector, derivatives=True)
            return local(self._slopes(matcher, totals, sample), theta, frozen), blank and totals

        def of_pilot(theta: Array, frozen: Array) -> tuple[Local, Totals | None]:
            pilot = quantile_pilot(sample, self.problem.contrast.code)
            slopes = slopes_of_pilot(pilot, sample, self.accuracy, self._linearised_pilot(theta))
            return local(slopes, theta, frozen), blank

        def local(slopes: Slopes, theta: Array, frozen: Array) -> Local:
            return self.simulation.draws.agree(slopes.local(theta, frozen, self.accuracy.cutoff))

        if piloting is None:
            return of_contrast
        if piloting is True:
            return of_pilot
        return functools.partial(lax.cond, piloting, of_pilot, of_contrast)

    def conclude(self, stage: Stage, outcome: Outcome) -> Solution:
        xp, problem, theta = self.xp, self.problem, outcome.theta
        totals, pilot = outcome.kept
        sample = problem.sample_with(pilot)
        matcher = self._matcher(sample)
        slopes = self._slopes(matcher, totals, sample)
        sampling, draws = problem.sampling, self.simulation.draws
        data = self._of_matcher(influences_of_data, matcher, sample, totals)
        if sampling.is_weighted:
            scores = self._run(Sampling.scores, sampling, problem.records, data.scores)
            data = data._replace(scores=scores)
        blocks = None
        if matcher.is_smooth and draws.plan.source == INDEPENDENT:  # Sobol's error needs them all
            blocks = draws.typical_blocks(max(_ENOUGH_FOR_ERRORS, _TIMES_THE_DATA * len(sample.y)))
        pull = problem.pull(self._summary(matcher), theta, totals, data.cotangents)
        sums = self._over_draws(sum_influences, trees.add, pull, data.directions, blocks=blocks)
        influences = all_influences(data, sums, draws, matcher.summary)
        m = draws.m * sample.seen_share  # the others have no derivatives
        cov = sandwich(influences, slopes, self.accuracy.cutoff, matcher, m, sampling)
        # A search also stalls at a minimum where a parameter's effect is only the draws' noise.
        is_level = slopes.gradient @ cov.inverse_hessian @ slopes.gradient <= NEAR**2
        is_partly_determined = cov.determined.any() & ~cov.determined.all()
        has_arrived = (outcome.status == Status.STALLED) & is_level & is_partly_determined
        extremes = probe = None
        if problem.detailed:
            survey = self._survey(theta)
            extremes = xp.stack([survey.least, survey.greatest], axis=1)
            probe = self._run(Simulation.probe_outputs, problem.simulation, problem.vector(theta))
        failed = self.failures.astype(theta.dtype)
        return Solution(
            theta=theta,
            status=self._status(xp.where(has_arrived, np.int32(Status.CONVERGED), outcome.status)),
            steps=outcome.steps,
            value=slopes.value,
            cov_factor=cov.cov_factor,
            determined=cov.determined,
            scale=slopes.scale,
            null_space_tolerance=cov.null_space_tolerance,
            noise=xp.ones_like(slopes.value),
            dof=xp.minimum(cov.dof, self._dof_of_draws(cov)),
            profile_scale=cov.profile_scale,
            details=ContrastDetails(
                stage.anchor, cov.data_basis, cov.inverse_hessian, failed, extremes, probe
            ),
        )

    def _dof_of_draws(self, cov: SandwichCovariance) -> Array:
        """Satterthwaite's `ν / s²`, for the simulation's largest share `s` of a variance."""
        whole = (cov.cov_factor**2).sum(axis=1, where=cov.determined)
        data = (cov.data_basis**2).sum(axis=1, where=cov.determined)
        share = (1 - data / whole).max(where=whole > 0, initial=0)
        return self.simulation.draws.plan.source.dof / share**2

    def _accuracy(self) -> Accuracy:
        model = self.problem.model
        polish = self.effort.with_fallbacks and self.problem.optimizer is None
        if model.is_black_box or model.dtype == "float32":
            return Accuracy(tolerance=1e-2, cutoff=1e-5, polish=polish)
        return Accuracy(tolerance=1e-4, cutoff=1e-10, polish=polish)

    def _run(self, function: Callable[..., T], *arguments: PyTree) -> T:
        """For work that needs JAX."""
        return function(*arguments)

    def _of_matcher(self, function: Callable[..., T], matcher: Matcher, *arguments: PyTree) -> T:
        if matcher.takes_numpy:
            return function(matcher, *arguments)
        return self._run(function, matcher, *arguments)

    def _over_draws(
        self,
        function: Callable[..., T],
        merge: Callable[[T, T], T],
        *arguments: PyTree,
        blocks: int | None = None,
    ) -> T:
        """`function(simulation, *arguments)`, over all draws or their first `blocks`.

        `merge` could join its results for two spans of blocks.
        """
        simulation = self.simulation.between(0, blocks) if blocks else self.simulation
        return function(simulation, *arguments)

    def _survey(self, theta: Array) -> Survey:
        return self._over_draws(_survey, Survey.merged, self.problem.vector(theta))

    def _sample(self, theta: Array) -> Sample:
        return self.problem.sample(theta)

    def _matcher(self, sample: Sample) -> Matcher:
        return self.fixed_matcher or self._run(match, self.problem.contrast, sample)

    def _summary(self, matcher: Matcher) -> Summary:
        return matcher.summary

    def _blanks(self) -> tuple[Array, Totals]:
        """Zeros shaped like the pilot's outputs, and like the totals."""

        def shapes() -> tuple[Array, Array]:
            sample = self.problem.sample(self.start)
            return sample.pilot, self._matcher(sample).summary.of_pilot(sample.pilot)

        pilot, summaries = trees.zeros_like_result(shapes)
        p, dtype = len(self.start), self.start.dtype
        tangents = jnp.zeros((p, *summaries.shape), dtype)
        effect = jnp.zeros((p, self.problem.y.shape[1]), dtype)
        weight = jnp.zeros(len(pilot), dtype)
        return pilot, Totals(summaries, tangents, weight, jnp.zeros((), dtype), effect)

    def _round(self, stage: Stage) -> Round:
        max_steps = self.effort.max_steps
        piloting = stage.number < self.pilot_rounds
        limit = self.xp.where(piloting & (max_steps > 0), _PILOT_STEPS, max_steps)
        return Round(stage.anchor, self.xp.where(self.failures > 0, 0, limit), stage)

    def _search(self, round_: Round) -> Outcome:
        """By Gauss–Newton. The user's optimizer takes only the contrast's rounds of a solve."""
        setting, optimizer = round_.nuisance, self.problem.optimizer
        if optimizer is None or setting.totals is None:
            return Objective.minimise(self, round_)

        def mean_risk(theta: Array) -> Array:
            return self.problem.risk(setting.matcher, theta) / len(self.problem.y)

        def by_optimizer() -> Outcome:
            search = Search(round_.start, self.bounds, round_.max_steps)
            linearise = self.linearise(setting._replace(piloting=None))
            return minimise_with(optimizer.code, mean_risk, linearise, search, self.accuracy)

        def pilot() -> Outcome:
            pilot_round = round_._replace(nuisance=setting._replace(piloting=True))
            return Objective.minimise(self, pilot_round)

        if setting.piloting is None:
            return by_optimizer()
        return lax.cond(setting.piloting, pilot, by_optimizer)

    def _verdict(self, status: Array) -> Array:
        """Derivatives that need patching show as a stall, or as a start that is not finite."""
        if self.effort.with_fallbacks:
            return status
        suspect = (status == Status.STALLED) | (status == Status.NOT_FINITE)
        return self.xp.where(suspect, RETRY_WITH_FALLBACKS, status)

    def _status(self, status: Array) -> Array:
        xp = self.xp
        status = xp.where(self.failures > 0, np.int32(Status.NOT_FINITE), status)
        faults = [found for found, _ in self.problem.faults()]
        for found in (*faults, ~xp.isfinite(self.problem.y).all()):
            status = xp.where(found, np.int32(Status.BAD_DATA), status)
        return status

    def _better_start(self, matcher: Matcher, sample: Sample, piloted: Array) -> Array:
        """The pilot's estimate, unless the start is better or some draw fails there."""
        at_start, at_pilot = self._rough_risks(matcher, sample, piloted)
        is_better = (at_pilot <= at_start) & (self._survey(piloted).failures == 0)
        return self.xp.where(is_better, piloted, self.start)

    def _rough_risks(self, matcher: Matcher, sample: Sample, piloted: Array) -> Sequence[Array]:
        """At the start, and at the pilot's estimate."""
        both = jnp.stack([self.problem.sample(self.start).pilot, sample.pilot])
        return lax.map(functools.partial(self._rough_risk, matcher, sample), both)

    def _rough_risk(self, matcher: Matcher, sample: Sample, outputs: Array) -> Array:
        """From a few outputs, to compare starting points by."""
        return self._run(Matcher.risk_of_pilot, matcher, outputs)

    def _with_first_signs(self, theta: Array) -> Array:
        """With the start's signs. A scale or an exponent may have crossed zero to a mirror image."""
        mirrored = self.xp.where(theta * self.start < 0, -theta, theta)
        return mirrored if self.bounds is None else self.xp.clip(mirrored, *self.bounds)

    def _off_the_bounds(self, theta: Array) -> Array:
        """Step back from a bound, where a width of zero would leave the contrast no slope."""
        inside = theta + (self.start - theta) / 10
        return self.xp.where(on_bound(theta, self.bounds), inside, theta)

    def _slopes(self, matcher: Matcher, totals: Totals, sample: Sample) -> Slopes:
        return self._of_matcher(slopes_of_contrast, matcher, totals, sample)

    def _linearised_pilot(self, theta: Array) -> tuple[Array, Array]:
        vector, size = self.problem.vector(theta), self.problem.pilot_size
        return self._run(Simulation.linearised_probe, self.simulation, vector, size)


def _survey(simulation: Simulation, vector: Array) -> Survey:
    return simulation.survey(vector)._replace(example=None)
