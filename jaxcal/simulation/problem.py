"""Contrast estimation as a `Problem`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.model import Model
from jaxcal.core.protocol import Solution
from jaxcal.core.status import Status
from jaxcal.numerics.curvature import curvature_of
from jaxcal.runtime.fingerprint import Pinned
from jaxcal.simulation.contrasts import rounding
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.draws.blocks import Draws
from jaxcal.simulation.influence import Respond, exact_response, measure_influences
from jaxcal.simulation.pilot import quantile_pilot
from jaxcal.simulation.sandwich import sandwich
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve import gauss_newton
from jaxcal.solve.local import NEEDS_CARE, Accuracy, Local, Outcome, Search
from jaxcal.solve.optax_loop import minimise_with

PILOT_DRAWS = 512  # at least, unless there are many conditions
_PILOT_STEPS = 60


class ContrastDetails(NamedTuple):
    anchor: Any  # the point at which the contrast was set against the simulator
    data_basis: Any  # as `Solution.basis`, for the data's noise alone
    inverse_hessian: Any
    failed: Any  # how many outputs are not finite at the start
    extremes: Any  # (groups, 2, d): the least and greatest outputs, if `detailed`
    probe: Any  # (groups, draws, d): some outputs, if `detailed`


class Stage(NamedTuple):
    theta: Array
    anchor: Array
    pilot: Array  # some outputs at `anchor`
    steps: Array
    status: Array
    totals: Totals  # at `theta`


class _Slopes(NamedTuple):
    value: Array
    gradient: Array
    rows: Array  # (p, k): the columns of a Jacobian
    scale: Array
    unit: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ContrastProblem:
    simulation: Simulation
    contrast: Pinned
    y: Any  # (n, d)
    group: Any  # (n,)
    start: Any
    bounds: Any
    optimizer: Pinned | None
    largest_group: int = dataclasses.field(metadata={"static": True})
    detailed: bool = dataclasses.field(metadata={"static": True})
    careful: bool = dataclasses.field(default=True, metadata={"static": True})
    resolution: Any = None  # as in `Sample`

    pilot_draws: ClassVar[int] = PILOT_DRAWS

    @property
    def model(self) -> Model:
        return self.simulation.model

    @property
    def bounded(self) -> Simulation:
        return dataclasses.replace(self.simulation, bounds=self.bounds, mend=self.careful)

    @property
    def is_small(self) -> bool:
        return False

    @property
    def work(self) -> int:
        return self.simulation.work

    @property
    def footprint(self) -> int:
        simulation, plan = self.simulation, self.simulation.draws.plan
        columns, d = len(self.model.parameters.free) + 1, self.y.shape[1]
        each_draw = max(self.model.work, columns * self.contrast.code.width(d))
        each_group = columns * (
            self._pilot_size * d + self.contrast.code.summary_size(*self.y.shape)
        )
        draws = max(plan.block, len(self.y)) * each_draw + simulation.draws.kept
        return draws + simulation.groups * each_group

    @property
    def in_cache(self) -> int:
        return 1  # a block of draws fills it

    @property
    def accuracy(self) -> Accuracy:
        polish = self.careful and self.optimizer is None
        if self.model.is_black_box or self.model.dtype == "float32":
            return Accuracy(tolerance=1e-2, cutoff=1e-5, polish=polish)
        return Accuracy(tolerance=1e-4, cutoff=1e-10, polish=polish)

    @property
    def depends_on_path(self) -> bool:
        return False

    def undivided(self) -> Self:
        return self.with_draws(self.simulation.draws.undivided())

    def with_draws(self, draws: Draws) -> Self:
        simulation = dataclasses.replace(self.simulation, draws=draws)
        return dataclasses.replace(self, simulation=simulation)

    def solve(self, max_steps: Array) -> Solution:
        start = self.model.free_part(self.start)
        # The simulator sets each condition's centre and scale, so those settle in second rounds.
        rounds = 2 if self.simulation.conditions else 1
        pilots = rounds if self._has_pilot else 0

        failures, match = self.simulation.failures(self.start)[0], self._matching(start)

        def stage(index: Array, last: Stage) -> Stage:
            piloting, anchor = index < pilots, last.theta
            sample = self.sample(anchor)
            matcher = match(sample)
            theta = anchor
            if pilots:
                theta = lax.cond(
                    index == pilots,
                    lambda: self._better(matcher, sample, start, anchor),
                    lambda: anchor,
                )
            limit = jnp.where(piloting & (max_steps > 0), _PILOT_STEPS, max_steps)
            search = Search(theta, self.bounds, jnp.where(failures > 0, 0, limit))
            outcome = self._minimise(
                sample, matcher, piloting if pilots else None, search, last.totals
            )
            end = jnp.where(piloting, self._off_the_bounds(outcome.theta, start), outcome.theta)
            steps = last.steps + jnp.where(piloting, 0, outcome.steps)
            # A round that was cut short sets the next one's centres and scales wrongly.
            cut_short = (index > pilots) & (last.status == Status.MAX_STEPS)
            status = jnp.where(cut_short, last.status, outcome.status)
            return Stage(end, anchor, sample.pilot, steps, status, outcome.kept)

        first = self._first_stage(start, match)
        theta, anchor, pilot, steps, status, totals = lax.fori_loop(
            0, pilots + rounds, stage, first
        )
        status = jnp.where(failures > 0, jnp.int32(Status.NOT_FINITE), self._verdict(status))
        for found, _ in [*self.contrast.code.faults(self.y), (~jnp.isfinite(self.y).all(), "")]:
            status = jnp.where(found, jnp.int32(Status.BAD_DATA), status)

        sample, vector = self.sample_with(pilot), self.vector(theta)
        matcher = match(sample)
        value = matcher.risk(totals.summaries, None) + totals.failed
        failed, totals = failures.astype(value.dtype), self.for_errors(theta, totals)
        slopes = self._slopes(matcher, totals, sample)
        respond = self.response(matcher, theta, totals)
        influences = measure_influences(self.bounded, matcher, sample, totals, respond)
        spread = sandwich(
            influences,
            slopes.rows,
            slopes.scale,
            self.accuracy.cutoff,
            matcher,
            self.simulation.draws.m,
        )
        probe = (
            self.simulation.on_probe(lambda x: self.simulation.outputs(x, vector))
            if self.detailed
            else None
        )
        extremes = influences.extremes if self.detailed else None
        return Solution(
            theta=theta,
            status=status,
            steps=steps,
            value=value,
            basis=spread.basis,
            determined=spread.determined,
            scale=slopes.scale,
            slack=spread.slack,
            noise=jnp.ones_like(value),
            dof=len(self.y) - spread.determined.sum().astype(value.dtype),
            rise=spread.rise,
            details=ContrastDetails(
                anchor, spread.data_basis, spread.inverse_hessian, failed, extremes, probe
            ),
        )

    def descend(self, solution: Solution, max_steps: Array) -> tuple[Array, Array, Array, Array]:
        sample = self.sample(solution.details.anchor)
        search = Search(self.model.free_part(self.start), self.bounds, max_steps)
        plain = dataclasses.replace(self, optimizer=None)
        outcome = plain._minimise(sample, rounding.match(self.contrast.code, sample), None, search)
        return outcome.theta, self._verdict(outcome.status), outcome.steps, outcome.local.value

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

    def score(self, solution: Solution) -> Array:
        if not self.simulation.conditions:
            return solution.value
        matcher = self.matcher(solution.details.anchor)
        return matcher.mean_risk(
            self.simulation.summarise(matcher, self.vector(solution.theta), False).summaries
        )

    def is_exact(self, solution: Solution) -> Array:
        """Too few features are matched exactly, and leave the other parameters near the start."""
        if isinstance(self.contrast.code, Density):
            return jnp.bool_(False)

        def features() -> Array:
            sample = self.sample(solution.theta)
            matcher = rounding.match(self.contrast.code, sample)
            summaries = _on_pilot(matcher, sample.pilot)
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
        simulation = self.simulation
        pilot = simulation.on_probe(
            lambda x: simulation.outputs(x, self.vector(theta)), self._pilot_size
        )
        return self.sample_with(lax.stop_gradient(pilot))

    def sample_with(self, pilot: Array) -> Sample:
        m, scalar = (
            self.simulation.draws.m / self.simulation.teams,
            not self.model.traits.shape,
        )
        return Sample(
            self.y,
            self.group,
            pilot,
            m,
            self.largest_group,
            bool(self.simulation.conditions),
            scalar,
            self.resolution,
        )

    def matcher(self, theta: Array) -> Matcher:
        return rounding.match(self.contrast.code, self.sample(theta))

    def objective(self, matcher: Matcher, theta: Array) -> Array:
        """The risk, which is NaN if any draw fails."""
        totals = self.simulation.summarise(matcher, self.vector(theta), derivatives=False)
        return matcher.risk(totals.summaries, None) + totals.failed

    def totals_at(self, matcher: Matcher, solution: Solution) -> Totals:
        """The summaries at the estimate, with their derivatives."""
        return self.bounded.summarise(matcher, self.vector(solution.theta), derivatives=True)

    def for_errors(self, theta: Array, totals: Totals) -> Totals:
        """The totals from which the covariance follows."""
        return totals

    def response(self, matcher: Matcher, theta: Array, totals: Totals) -> Respond:
        return exact_response(self.bounded, matcher, self.vector(theta))

    @property
    def _has_pilot(self) -> bool:
        return self.contrast.code.pilot_levels(self.y) is not None

    @property
    def _pilot_size(self) -> int:
        plan = self.simulation.draws.plan
        return min(
            plan.probe,
            max(128, min(max(self.pilot_draws, plan.m // 256), 2**15 // self.simulation.groups)),
        )

    def _verdict(self, status: Array) -> Array:
        """Derivatives that need mending show as a stall, or as a start that is not finite."""
        suspect = (status == Status.STALLED) | (status == Status.NOT_FINITE)
        return status if self.careful else jnp.where(suspect, NEEDS_CARE, status)

    def _matching(self, start: Array) -> Callable[[Sample], Matcher]:
        """The contrast's `match`. Where the data alone decide it, it is compiled only once."""
        contrast = self.contrast.code
        if self.simulation.conditions or not contrast.set_by_data:
            return functools.partial(rounding.match, contrast)
        matcher = rounding.match(contrast, self.sample(start))
        return lambda _: matcher

    def _first_stage(self, start: Array, match: Callable[[Sample], Matcher]) -> Stage:
        def shapes() -> tuple[Array, Array]:
            sample = self.sample(start)
            return sample.pilot, _on_pilot(match(sample), sample.pilot)

        pilot, summaries = jax.tree.map(jnp.zeros_like, jax.eval_shape(shapes))
        p, zero = len(start), jnp.zeros((), start.dtype)
        tangents, effect = (
            jnp.zeros((p, *summaries.shape), zero.dtype),
            jnp.zeros((p, self.y.shape[1]), zero.dtype),
        )
        totals = Totals(summaries, tangents, jnp.zeros(len(pilot), zero.dtype), zero, effect)
        return Stage(start, start, pilot, jnp.int32(0), jnp.int32(0), totals)

    def _better(self, matcher: Matcher, sample: Sample, start: Array, piloted: Array) -> Array:
        """The pilot's estimate, unless the start is better or some draw fails there."""
        both = jnp.stack([self.sample(start).pilot, sample.pilot])
        risks = lax.map(functools.partial(self._rough_risk, matcher, sample), both)
        failures, _ = self.simulation.failures(self.vector(piloted))
        return jnp.where((risks[1] <= risks[0]) & (failures == 0), piloted, start)

    def _rough_risk(self, matcher: Matcher, sample: Sample, outputs: Array) -> Array:
        """From a few outputs, to compare starting points by."""
        return matcher.risk(_on_pilot(matcher, outputs), None)

    def _off_the_bounds(self, theta: Array, start: Array) -> Array:
        """Step back from a bound, where a width of zero would leave the contrast no slope."""
        if self.bounds is None:
            return theta
        on_bound = (theta <= self.bounds[0]) | (theta >= self.bounds[1])
        return jnp.where(on_bound, theta + (start - theta) / 10, theta)

    def _slopes(self, matcher: Matcher, totals: Totals, sample: Sample) -> _Slopes:
        summaries, tangents = totals.summaries, totals.tangents
        value, pull = jax.value_and_grad(matcher.risk)(summaries, None)
        rows = jax.vmap(lambda change: matcher.rows(summaries, change, expected=False))(tangents)
        gradient = tangents.reshape(len(rows), -1) @ pull.ravel()
        scale = self._scale(matcher, rows, totals, sample)
        value = value + totals.failed
        return _Slopes(value, gradient, rows, jnp.where(scale > 0, scale, 1), jnp.ones_like(value))

    def _scale(self, matcher: Matcher, rows: Array, totals: Totals, sample: Sample) -> Array:
        if matcher.sees_whole_law:
            return jnp.linalg.norm(rows, axis=1)
        return _scale_by_effect(rows, totals.effect, sample)

    def _pilot_slopes(self, sample: Sample, vector: Array) -> _Slopes:
        simulation = self.bounded
        outputs, columns = simulation.on_probe(
            lambda x: simulation.linearised(x, vector), self._pilot_size
        )
        value, gradient, rows = quantile_pilot(sample, self.contrast.code.pilot_levels(self.y))(
            outputs, columns
        )
        scale = _scale_by_effect(rows, jnp.abs(columns).sum(axis=(0, 2)), sample)
        # A light damping keeps it from chasing noise in directions that quantiles barely see.
        rows = jnp.concatenate([rows, jnp.diag(0.03 * scale)], axis=1)
        value = jnp.where(jnp.isfinite(outputs).all(), value, jnp.nan)
        unit = jnp.full_like(value, (0.3 / self.accuracy.tolerance) ** 2)  # rough is enough
        return _Slopes(value, gradient, rows, jnp.where(scale > 0, scale, 1), unit)

    def _minimise(
        self,
        sample: Sample,
        matcher: Matcher,
        piloting: Array | None,
        search: Search,
        blank: Totals | None = None,
    ) -> Outcome:
        """The pilot and the contrast take turns in one loop, which is then compiled once."""
        accuracy, eps = self.accuracy, jnp.finfo(search.start.dtype).eps

        def local(slopes: _Slopes, theta: Array, dead: Array) -> Local:
            rows = jnp.where(dead[:, None], 0, slopes.rows)
            curvature = curvature_of(lambda: rows, rows @ rows.T, accuracy.cutoff, slopes.scale)
            rounding = eps**2 * jnp.sum((slopes.scale * theta) ** 2)
            found = Local(
                slopes.value, jnp.where(dead, 0, slopes.gradient), curvature, slopes.unit, rounding
            )
            return self.simulation.draws.agree(found)

        def of_contrast(theta: Array, dead: Array) -> tuple[Local, Totals | None]:
            totals = self.bounded.summarise(matcher, self.vector(theta), derivatives=True)
            return local(self._slopes(matcher, totals, sample), theta, dead), blank and totals

        def of_pilot(theta: Array, dead: Array) -> tuple[Local, Totals | None]:
            return local(self._pilot_slopes(sample, self.vector(theta)), theta, dead), blank

        def of_either(theta: Array, dead: Array) -> tuple[Local, Totals | None]:
            return lax.cond(piloting, of_pilot, of_contrast, theta, dead)

        if self.optimizer is None:
            return gauss_newton.minimise(
                of_contrast if piloting is None else of_either, search, accuracy, blank
            )

        def by_optimizer() -> Outcome:
            def mean(theta: Array) -> Array:
                return self.objective(matcher, theta) / len(self.y)

            assert self.optimizer is not None
            return minimise_with(self.optimizer.code, mean, of_contrast, search, accuracy)

        if piloting is None:
            return by_optimizer()
        return lax.cond(
            piloting, lambda: gauss_newton.minimise(of_pilot, search, accuracy, blank), by_optimizer
        )


def _on_pilot(matcher: Matcher, outputs: Array) -> Array:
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
