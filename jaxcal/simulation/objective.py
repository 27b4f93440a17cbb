"""A contrast's risk, as the driver minimises it: first a rough pilot, and then the contrast."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.numerics import trees
from jaxcal.numerics.curvature import curvature_of
from jaxcal.numerics.namespace import AnyArray
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.contrasts import capping
from jaxcal.simulation.contrasts.protocol import Fault, Matcher, Sample
from jaxcal.simulation.influence import Respond, measure_influences
from jaxcal.simulation.pilot import quantile_pilot
from jaxcal.simulation.sampling.design import Records, Sampling
from jaxcal.simulation.sandwich import SandwichCovariance, sandwich
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve.local import (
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

_PILOT_STEPS = 60
_PILOT_DAMPING = 0.03  # keeps it from chasing noise in directions that quantiles barely see
_PILOT_TOLERANCE = 0.3  # rough is enough


class ContrastDetails(NamedTuple):
    anchor: AnyArray  # the point at which the contrast was set against the simulator
    data_basis: AnyArray  # as `Solution.cov_factor`, for the data's noise alone
    inverse_hessian: AnyArray
    failed: AnyArray  # how many outputs are not finite at the start
    extremes: AnyArray  # (groups, 2, d): the least and greatest outputs, if `detailed`
    probe: AnyArray  # (groups, draws, d): some outputs, if `detailed`


class Matched(Protocol):
    """What the objective needs of a `ContrastProblem`."""

    @property
    def simulation(self) -> Simulation: ...
    @property
    def bounded(self) -> Simulation: ...
    @property
    def model(self) -> Model: ...
    @property
    def contrast(self) -> KeyedCode: ...
    @property
    def optimizer(self) -> KeyedCode | None: ...
    @property
    def y(self) -> AnyArray: ...
    @property
    def start(self) -> AnyArray: ...
    @property
    def bounds(self) -> Box | None: ...
    @property
    def detailed(self) -> bool: ...
    @property
    def pilot_size(self) -> int: ...
    @property
    def sampling(self) -> Sampling: ...
    @property
    def records(self) -> Records: ...
    def faults(self) -> list[Fault]: ...
    def vector(self, theta: Array) -> Array: ...
    def sample(self, theta: Array) -> Sample: ...
    def sample_with(self, pilot: Array) -> Sample: ...
    def risk(self, matcher: Matcher, theta: Array) -> Array: ...
    def response(self, matcher: Matcher, theta: Array, totals: Totals) -> Respond: ...


class Stage(NamedTuple):
    """The nuisance of a round."""

    number: Array | None  # None where a solution's last round is repeated
    anchor: Array  # the point at which the contrast is set against the simulator
    totals: Totals | None  # those that the round before ended with


class Setting(NamedTuple):
    """A stage, worked out."""

    sample: Sample
    matcher: Matcher
    piloting: Array | None  # None where no round is a pilot's
    totals: Totals | None


class _Slopes(NamedTuple):
    value: Array
    gradient: Array
    rows: Array  # (p, k): the columns of a Jacobian
    scale: Array
    unit: Array


class ContrastObjective(Objective):
    """The pilot and the contrast take turns in one loop, which is then compiled once."""

    def __init__(self, problem: Matched, effort: Effort) -> None:
        self.problem = problem
        self.effort = effort
        self.bounds = problem.bounds
        self.simulation = dataclasses.replace(
            problem.bounded, patch_derivatives=effort.with_fallbacks
        )
        self.start = problem.model.free_part(problem.start)
        self.accuracy = self._accuracy()
        # The simulator sets each condition's centre and scale, so those settle in second rounds.
        self.contrast_rounds = 2 if problem.simulation.conditions else 1
        self.pilot_rounds = self.contrast_rounds if self._has_pilot else 0
        self.fixed_matcher: Matcher | None = None

    def begin(self) -> Rounds:
        problem, zero = self.problem, jnp.int32(0)
        self.failures = problem.simulation.failures(problem.start)[0]
        if problem.contrast.code.set_by_data and not problem.simulation.conditions:
            self.fixed_matcher = self._matcher(problem.sample(self.start))  # so it compiles once
        pilot, self.blank = self._blanks()
        outcome = Outcome(self.start, None, jnp.int32(RUNNING), zero, (self.blank, pilot))  # type: ignore[arg-type]
        first = self._round(Stage(zero, self.start, self.blank))
        return Rounds(first, outcome, zero, jnp.bool_(False))

    def repeat(self, solution: Solution) -> Round:
        return Round(self.start, self.effort.max_steps, Stage(None, solution.details.anchor, None))

    def minimise(self, round_: Round) -> Outcome:
        """It keeps the totals at its end, and some outputs at the stage's anchor."""
        number, anchor, totals = round_.nuisance
        sample = self.problem.sample(anchor)
        matcher = self._matcher(sample)
        start, piloting = round_.start, None
        if number is not None and self.pilot_rounds:
            piloting = number < self.pilot_rounds
            start = lax.cond(
                number == self.pilot_rounds,
                lambda: self._better_start(matcher, sample, anchor),
                lambda: anchor,
            )
        setting = Setting(sample, matcher, piloting, totals)
        outcome = self._search(Round(start, round_.max_steps, setting))
        return outcome._replace(
            status=self._verdict(outcome.status), kept=(outcome.kept, sample.pilot)
        )

    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        number, last = rounds.done, rounds.outcome
        piloting = number < self.pilot_rounds
        theta = jnp.where(piloting, self._off_the_bounds(outcome.theta), outcome.theta)
        steps = last.steps + jnp.where(piloting, 0, outcome.steps)
        # A round that was cut short sets the next one's centres and scales wrongly.
        cut_short = (number > self.pilot_rounds) & (last.status == Status.MAX_STEPS)
        status = jnp.where(cut_short, last.status, outcome.status)
        finished = number + 1 >= self.pilot_rounds + self.contrast_rounds
        anchor = jnp.where(finished, rounds.next.nuisance.anchor, theta)
        following = self._round(Stage(number + 1, anchor, outcome.kept[0]))
        outcome = Outcome(theta, None, status, steps, outcome.kept)  # type: ignore[arg-type]
        return Rounds(following, outcome, number + 1, finished)

    def linearise(self, setting: Setting) -> Linearise:
        sample, matcher, piloting, blank = setting

        def of_contrast(theta: Array, frozen: Array) -> tuple[Local, Totals | None]:
            vector = self.problem.vector(theta)
            totals = self.simulation.summarise(matcher, vector, derivatives=True)
            slopes = self._slopes(matcher, totals, sample)
            return self._local(slopes, theta, frozen), blank and totals

        def of_pilot(theta: Array, frozen: Array) -> tuple[Local, Totals | None]:
            slopes = self._pilot_slopes(sample, self.problem.vector(theta))
            return self._local(slopes, theta, frozen), blank

        if piloting is None:
            return of_contrast
        if piloting is True:
            return of_pilot
        return functools.partial(lax.cond, piloting, of_pilot, of_contrast)

    def conclude(self, stage: Stage, outcome: Outcome) -> Solution:
        problem, theta = self.problem, outcome.theta
        totals, pilot = outcome.kept
        sample = problem.sample_with(pilot)
        matcher = self._matcher(sample)
        value = matcher.risk(totals.summaries) + totals.failed
        totals = self._for_errors(theta, totals)
        slopes = self._slopes(matcher, totals, sample)
        patching = dataclasses.replace(problem, simulation=self.simulation)  # type: ignore[type-var]
        respond = patching.response(matcher, theta, totals)
        influences = measure_influences(self.simulation, matcher, sample, totals, respond)
        sampling = problem.sampling
        m = self.simulation.draws.m * sample.seen_share  # the others have no derivatives
        influences = influences._replace(scores=sampling.scores(problem.records, influences.scores))
        cov = sandwich(
            influences, slopes.rows, slopes.scale, self.accuracy.cutoff, matcher, m, sampling
        )
        extremes = probe = None
        if problem.detailed:
            extremes = influences.extremes
            probe = problem.simulation.probe_outputs(problem.vector(theta))
        failed = self.failures.astype(value.dtype)
        return Solution(
            theta=theta,
            status=self._status(outcome.status),
            steps=outcome.steps,
            value=value,
            cov_factor=cov.cov_factor,
            determined=cov.determined,
            scale=slopes.scale,
            null_space_tolerance=cov.null_space_tolerance,
            noise=jnp.ones_like(value),
            dof=jnp.minimum(cov.dof, self._dof_of_draws(cov)),
            profile_scale=cov.profile_scale,
            details=ContrastDetails(
                stage.anchor, cov.data_basis, cov.inverse_hessian, failed, extremes, probe
            ),
        )

    def _dof_of_draws(self, cov: SandwichCovariance) -> Array:
        """Satterthwaite's `ν / s²`, for the simulation's largest share `s` of a variance."""
        whole = jnp.sum(cov.cov_factor**2, axis=1, where=cov.determined)
        data = jnp.sum(cov.data_basis**2, axis=1, where=cov.determined)
        share = jnp.max(1 - data / whole, where=whole > 0, initial=0)
        return self.simulation.draws.plan.source.dof / share**2

    def _accuracy(self) -> Accuracy:
        model = self.problem.model
        polish = self.effort.with_fallbacks and self.problem.optimizer is None
        if model.is_black_box or model.dtype == "float32":
            return Accuracy(tolerance=1e-2, cutoff=1e-5, polish=polish)
        return Accuracy(tolerance=1e-4, cutoff=1e-10, polish=polish)

    @property
    def _has_pilot(self) -> bool:
        has_levels = self.problem.contrast.code.pilot_levels(self.problem.y) is not None
        return has_levels or self.problem.sampling.is_censored  # nothing has a slope beyond a cap

    def _matcher(self, sample: Sample) -> Matcher:
        return self.fixed_matcher or capping.match(self.problem.contrast.code, sample)

    def _blanks(self) -> tuple[Array, Totals]:
        """Zeros shaped like the pilot's outputs, and like the totals."""

        def shapes() -> tuple[Array, Array]:
            sample = self.problem.sample(self.start)
            return sample.pilot, on_pilot(self._matcher(sample), sample.pilot)

        pilot, summaries = trees.zeros_like_result(shapes)
        p, dtype = len(self.start), self.start.dtype
        tangents = jnp.zeros((p, *summaries.shape), dtype)
        effect = jnp.zeros((p, self.problem.y.shape[1]), dtype)
        weight = jnp.zeros(len(pilot), dtype)
        return pilot, Totals(summaries, tangents, weight, jnp.zeros((), dtype), effect)

    def _round(self, stage: Stage) -> Round:
        max_steps = self.effort.max_steps
        piloting = stage.number < self.pilot_rounds  # type: ignore[operator]
        limit = jnp.where(piloting & (max_steps > 0), _PILOT_STEPS, max_steps)
        return Round(stage.anchor, jnp.where(self.failures > 0, 0, limit), stage)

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
            return Objective.minimise(
                self, round_._replace(nuisance=setting._replace(piloting=True))
            )

        if setting.piloting is None:
            return by_optimizer()
        return lax.cond(setting.piloting, pilot, by_optimizer)

    def _verdict(self, status: Array) -> Array:
        """Derivatives that need patching show as a stall, or as a start that is not finite."""
        if self.effort.with_fallbacks:
            return status
        suspect = (status == Status.STALLED) | (status == Status.NOT_FINITE)
        return jnp.where(suspect, RETRY_WITH_FALLBACKS, status)

    def _status(self, status: Array) -> Array:
        y = self.problem.y
        status = jnp.where(self.failures > 0, jnp.int32(Status.NOT_FINITE), status)
        faults = [found for found, _ in self.problem.faults()]
        for found in (*faults, ~jnp.isfinite(y).all()):
            status = jnp.where(found, jnp.int32(Status.BAD_DATA), status)
        return status

    def _better_start(self, matcher: Matcher, sample: Sample, piloted: Array) -> Array:
        """The pilot's estimate, unless the start is better or some draw fails there."""
        problem = self.problem
        both = jnp.stack([problem.sample(self.start).pilot, sample.pilot])
        risks = lax.map(functools.partial(self._rough_risk, matcher, sample), both)
        failures, _ = problem.simulation.failures(problem.vector(piloted))
        return jnp.where((risks[1] <= risks[0]) & (failures == 0), piloted, self.start)

    def _rough_risk(self, matcher: Matcher, sample: Sample, outputs: Array) -> Array:
        """From a few outputs, to compare starting points by."""
        return matcher.risk(on_pilot(matcher, outputs))

    def _off_the_bounds(self, theta: Array) -> Array:
        """Step back from a bound, where a width of zero would leave the contrast no slope."""
        return jnp.where(on_bound(theta, self.bounds), theta + (self.start - theta) / 10, theta)

    def _for_errors(self, theta: Array, totals: Totals) -> Totals:
        """The totals from which the covariance follows."""
        return totals

    def _local(self, slopes: _Slopes, theta: Array, frozen: Array) -> Local:
        rows = jnp.where(frozen[:, None], 0, slopes.rows)
        curvature = curvature_of(lambda: rows, rows @ rows.T, self.accuracy.cutoff, slopes.scale)
        noise_floor = jnp.finfo(theta.dtype).eps ** 2 * jnp.sum((slopes.scale * theta) ** 2)
        gradient = jnp.where(frozen, 0, slopes.gradient)
        local = Local(slopes.value, gradient, curvature, slopes.unit, noise_floor)
        return self.simulation.draws.agree(local)

    def _slopes(self, matcher: Matcher, totals: Totals, sample: Sample) -> _Slopes:
        summaries, tangents = totals.summaries, totals.tangents
        value, cotangent = jax.value_and_grad(matcher.risk)(summaries)
        rows = jax.vmap(lambda change: matcher.rows(summaries, change, expected=False))(tangents)
        gradient = tangents.reshape(len(rows), -1) @ cotangent.ravel()
        scale = self._scale(matcher, rows, totals, sample)
        value = value + totals.failed
        return _Slopes(value, gradient, rows, jnp.where(scale > 0, scale, 1), jnp.ones_like(value))

    def _scale(self, matcher: Matcher, rows: Array, totals: Totals, sample: Sample) -> Array:
        if matcher.sees_whole_law:
            return jnp.linalg.norm(rows, axis=1)
        return _scale_by_effect(rows, totals.effect, sample)

    def _pilot_slopes(self, sample: Sample, vector: Array) -> _Slopes:
        problem, simulation = self.problem, self.simulation
        outputs, columns = simulation.on_probe(
            lambda x: simulation.linearised(x, vector), problem.pilot_size
        )
        pilot = quantile_pilot(sample, problem.contrast.code)
        value, gradient, rows = pilot(outputs, columns)
        scale = _scale_by_effect(rows, jnp.abs(columns).sum(axis=(0, 2)), sample)
        rows = jnp.concatenate([rows, jnp.diag(_PILOT_DAMPING * scale)], axis=1)
        value = jnp.where(jnp.isfinite(outputs).all(), value, jnp.nan)
        unit = jnp.full_like(value, (_PILOT_TOLERANCE / self.accuracy.tolerance) ** 2)
        return _Slopes(value, gradient, rows, jnp.where(scale > 0, scale, 1), unit)


def on_pilot(matcher: Matcher, outputs: Array) -> Array:
    weights = jnp.full(outputs.shape[1], 1 / outputs.shape[1], outputs.dtype)
    return lax.map(
        lambda own: matcher.summarise(own[0], own[1], weights), (matcher.frames, outputs)
    )


def _scale_by_effect(rows: Array, effect: Array, sample: Sample) -> Array:
    """Each parameter's effect on single draws, in the units of `rows`.

    Its effect on a feature may be the simulation's noise alone. Measured by that, the parameter
    would look cheap to move, and would take the place of those that the feature determines.
    """
    spread = sample.y.std(axis=0)
    effect = jnp.sum(effect / jnp.where(spread > 0, spread, 1), axis=1)
    return effect * jnp.max(jnp.linalg.norm(rows, axis=1) / jnp.where(effect > 0, effect, jnp.inf))
