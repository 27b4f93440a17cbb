"""Contrast estimation by differences."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.protocol import Solution
from jaxcal.numerics.lanes import replace_if
from jaxcal.simulation.contrasts import rounding
from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.influence import Respond
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.expectiles import Expectiles
from jaxcal.simulation.jumps.search import End, Expand, Quadratic, minimise, settle
from jaxcal.simulation.jumps.stencil import (
    Stencil,
    first_steps,
    step_length,
    steps_of_estimate,
    take_differences,
)
from jaxcal.simulation.problem import ContrastProblem, Stage
from jaxcal.simulation.simulation import Totals
from jaxcal.solve.local import Accuracy, Search

_TOLERANCE = 0.03  # standard errors
_PILOT_TOLERANCE = 0.1  # of the pilot's own steps
_PILOT_NOISE = 8  # a difference in the pilot's risk that chance may explain
_WIDEST = 0.3  # the most that a step may shift the law, in spreads of the output


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JumpProblem(ContrastProblem):
    """The problem for a simulator, or features, that jump.

    Any `optimizer` goes unused: one gradient takes as many passes as a whole Jacobian.
    """

    pilot_draws: ClassVar[int] = 4096  # a difference rests on the few that cross a jump

    @classmethod
    def of(cls, problem: ContrastProblem) -> JumpProblem:
        fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
        return dataclasses.replace(cls(**fields), optimizer=None)

    @property
    def footprint(self) -> int:
        return 3 * super().footprint  # the points of the second differences

    @property
    def accuracy(self) -> Accuracy:
        return Accuracy(_TOLERANCE, cutoff=1e-5)

    @property
    def depends_on_path(self) -> bool:
        return True

    def descend(self, solution: Solution, max_steps: Array) -> tuple[Array, Array, Array, Array]:
        sample = self.sample(solution.details.anchor)
        matcher = rounding.match(self.contrast.code, sample)
        search = Search(self.model.free_part(self.start), self.bounds, max_steps)
        steps = jnp.diag(self._step_length / solution.scale)
        blank = self._first_stage(search.start, lambda _: matcher).totals
        blank = blank._replace(stencil=blank.stencil._replace(steps=steps))
        theta, status, count, totals = self._minimise(sample, matcher, None, search, blank)
        return theta, status, count, matcher.risk(totals.summaries, None) + totals.failed

    def misfits(self, solution: Solution) -> Array:
        """Whether the law is far from the data's, as on a plateau where nothing has any effect."""
        if self.simulation.conditions or self.model.is_black_box:
            return jnp.bool_(False)
        sample = self.sample(solution.theta)
        pilot = Expectiles(sample)
        least = pilot.risk(pilot.summarise(sample.y[None]))
        return pilot.risk(pilot.summarise(sample.pilot)) > least + _PILOT_NOISE

    def totals_at(self, matcher: Matcher, solution: Solution) -> Totals:
        steps = steps_of_estimate(solution, len(self.y))
        return differences.summarise(self.bounded, matcher, self.vector(solution.theta), steps)[0]

    def response(self, matcher: Matcher, theta: Array, totals: Totals) -> Respond:
        vector = self.vector(theta)
        return differences.differenced_response(self.bounded, matcher, vector, totals.stencil)

    def for_errors(self, theta: Array, totals: Totals) -> Totals:
        """On a bound the differences have one side, and their curvature is that at their middle."""
        shift = jnp.sum((totals.stencil.up + totals.stencil.down) / 2 - theta, axis=0)
        summaries = totals.summaries + jnp.tensordot(shift, totals.tangents, 1)
        return totals._replace(summaries=summaries)

    def tangents_at_start(self, matcher: Matcher) -> Array:
        """The derivatives of the summaries, where no estimate tells how long a step should be."""
        theta = self.model.free_part(self.start)
        blank = self._first_stage(theta, lambda _: matcher).totals
        expand = self._expansion(self.sample(theta), matcher, None, blank)
        return settle(expand, theta, blank.stencil.steps, blank).tangents

    def sample_with(self, pilot: Array) -> Sample:
        sample = super().sample_with(pilot)
        if not isinstance(self.contrast.code, Exceedance):
            return sample
        # As if for endless draws: smoothing would blur a point mass across a threshold.
        return sample._replace(m=jnp.inf)

    def _of_contrast(
        self, matcher: Matcher, theta: Array, steps: Array, law_effects: Array | float
    ) -> tuple[Quadratic, Totals]:
        """The risk near `theta`. `law_effects` are those of the steps in `_of_pilot`."""
        totals, found = differences.summarise(self.bounded, matcher, self.vector(theta), steps)
        length = self._step_length
        # At the centre alone, a step into cells that no draw has reached would look endless.
        local, _ = differences.quadratic(
            found,
            lambda summaries: matcher.risk(summaries, None) / length**2,
            lambda change: matcher.rows(found.mean, change, expected=False) / length,
            law_effects / _WIDEST,
        )
        return local, totals._replace(effect=length * jnp.sqrt(jnp.diag(local.metric)))

    def _of_pilot(
        self, pilot: Expectiles, theta: Array, steps: Array
    ) -> tuple[Quadratic, Stencil, Array]:
        """The pilot's risk near `theta`, with the stencil and each step's effect on the law."""

        def at(point: Array) -> tuple[Array, Array, None]:
            outputs = self.sample(point).pilot
            return pilot.summarise(outputs), jnp.sum(outputs * 0), None

        found, _ = take_differences(at, theta, steps, self.bounds)
        local, effects = differences.quadratic(
            found, pilot.risk, lambda change: pilot.rows(found.centre, change)
        )
        return local, found.stencil, effects * pilot.unit

    @property
    def _step_length(self) -> Array:
        return step_length(len(self.y), self.simulation.draws.m)

    @property
    def _has_pilot(self) -> bool:
        return True

    def _better(self, matcher: Matcher, sample: Sample, start: Array, piloted: Array) -> Array:
        """Also give back the start's sign to each parameter, such as a scale, that ignores it."""
        pilot = Expectiles(sample)
        limit = pilot.risk(pilot.summarise(sample.pilot)) + _PILOT_NOISE

        def restore(index: Array, theta: Array) -> Array:
            mirrored = theta.at[index].multiply(-1)
            wanted = start[index] * theta[index] < 0
            if self.bounds is not None:
                wanted &= ((self.bounds[0] <= mirrored) & (mirrored <= self.bounds[1])).all()

            def if_as_good() -> Array:
                risk = pilot.risk(pilot.summarise(self.sample(mirrored).pilot))
                return jnp.where(risk < limit, mirrored, theta)

            return replace_if(wanted, if_as_good, theta)

        return super()._better(
            matcher, sample, start, lax.fori_loop(0, len(start), restore, piloted)
        )

    def _rough_risk(self, matcher: Matcher, sample: Sample, outputs: Array) -> Array:
        # A few features may be nearly matched on a plateau, far from the data's law.
        pilot = Expectiles(sample)
        return super()._rough_risk(matcher, sample, outputs) + pilot.risk(pilot.summarise(outputs))

    def _verdict(self, status: Array) -> Array:
        return status

    def _scale(self, matcher: Matcher, rows: Array, totals: Totals, sample: Sample) -> Array:
        return totals.effect

    def _first_stage(self, start: Array, match: Callable[[Sample], Matcher]) -> Stage:
        stage, steps = super()._first_stage(start, match), first_steps(start)
        stencil = Stencil(steps, start + steps, start - steps)
        return stage._replace(
            totals=stage.totals._replace(effect=jnp.zeros_like(start), stencil=stencil)
        )

    def _expansion(
        self, sample: Sample, matcher: Matcher, piloting: Array | None, blank: Totals
    ) -> Expand:
        pilot = Expectiles(sample)

        def expand(theta: Array, steps: Array) -> tuple[Quadratic, Totals]:
            def of_pilot() -> tuple[Quadratic, Totals, Array]:
                local, stencil, effects = self._of_pilot(pilot, theta, steps)
                return local, blank._replace(stencil=stencil), effects

            # A step may barely move a few features and yet change the law beyond recognition.
            rough = None if matcher.sees_whole_law else of_pilot()

            def of_contrast() -> tuple[Quadratic, Totals]:
                return self._of_contrast(matcher, theta, steps, rough[2] if rough else 0.0)

            if piloting is None:
                local, totals = of_contrast()
            else:
                local, totals = lax.cond(piloting, lambda: (rough or of_pilot())[:2], of_contrast)
            return self.simulation.draws.agree(local), totals

        return expand

    def _minimise(  # type: ignore[override]
        self,
        sample: Sample,
        matcher: Matcher,
        piloting: Array | None,
        search: Search,
        blank: Totals,
    ) -> End:
        """Each stage takes over the steps that the last one ended with, from `blank`."""
        expand = self._expansion(sample, matcher, piloting, blank)
        noise = jnp.sqrt(1 + len(self.y) / self.simulation.draws.m)
        tolerance = _TOLERANCE * noise / self._step_length
        if piloting is not None:
            tolerance = jnp.where(piloting, _PILOT_TOLERANCE, tolerance)
        return minimise(expand, search, blank.stencil.steps, tolerance, blank)
