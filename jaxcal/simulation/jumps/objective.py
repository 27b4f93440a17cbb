"""The objective of a simulator, or of features, that jump: its derivatives are differences."""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.solution import Solution
from jaxcal.numerics.lanes import replace_if
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.data import ContrastData
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.expectiles import Expectiles
from jaxcal.simulation.jumps.search import Expand, Quadratic, minimise, settle
from jaxcal.simulation.jumps.stencil import Stencil, first_steps, step_length, take_differences
from jaxcal.simulation.objective import ContrastObjective, Stage
from jaxcal.simulation.simulation import Totals
from jaxcal.simulation.slopes import Slopes, slopes_of_contrast
from jaxcal.solve.local import Accuracy, Local, Outcome, Search
from jaxcal.solve.problem import Effort, Round

_TOLERANCE = 0.03  # standard errors
_PILOT_TOLERANCE = 0.1  # of the pilot's own steps
PILOT_NOISE = 8  # a difference in the pilot's risk that chance may explain
_WIDEST = 0.3  # the most that a step may shift the law, in spreads of the output


class JumpObjective(ContrastObjective):
    def __init__(self, problem: ContrastData, effort: Effort) -> None:
        super().__init__(problem, effort)
        self.pilot_rounds = self.contrast_rounds
        self.restores_signs = False  # which `_better_start` does, for fewer runs
        self.accuracy = Accuracy(_TOLERANCE, cutoff=1e-5)
        # Built once where it can be, since XLA merges no work across loops.
        self.fixed_pilot = None if self.simulation.conditions else Expectiles(problem.bare_sample)

    def repeat(self, solution: Solution) -> Round:
        _, blank = self._blanks()
        stencil = blank.stencil._replace(steps=jnp.diag(self._step_length / solution.scale))
        round_ = super().repeat(solution)
        stage = round_.nuisance._replace(totals=blank._replace(stencil=stencil))
        return round_._replace(nuisance=stage)

    def tangents_at_start(self, matcher: Matcher) -> Array:
        """The derivatives of the summaries, where no estimate tells how long a step should be."""
        self.fixed_matcher = matcher
        _, blank = self._blanks()
        expand = self._expansion(self.problem.sample(self.start), matcher, None, blank)
        return settle(expand, self.start, blank.stencil.steps, blank).tangents

    def conclude(self, stage: Stage, outcome: Outcome) -> Solution:
        """On a bound the differences have one side, and their curvature is that at their middle."""
        totals, pilot = outcome.kept
        shift = jnp.sum((totals.stencil.up + totals.stencil.down) / 2 - outcome.theta, axis=0)
        summaries = totals.summaries + jnp.tensordot(shift, totals.tangents, 1)
        middle = outcome._replace(kept=(totals._replace(summaries=summaries), pilot))
        matcher = self._matcher(self.problem.sample_with(pilot))
        value = matcher.risk(totals.summaries) + totals.failed
        return super().conclude(stage, middle)._replace(value=value)

    def _of_contrast(
        self, matcher: Matcher, theta: Array, steps: Array, law_effects: Array | float
    ) -> tuple[Quadratic, Totals]:
        """The risk near `theta`. `law_effects` are those of the steps in `_of_pilot`."""
        vector = self.problem.vector(theta)
        totals, found = differences.summarise(self.simulation, matcher.summary, vector, steps)
        length = self._step_length
        # At the centre alone, a step into cells that no draw has reached would look endless.
        local, _ = differences.quadratic(
            found,
            lambda summaries: matcher.risk(summaries) / length**2,
            lambda change: matcher.rows(found.mean, change, expected=False) / length,
            law_effects / _WIDEST,
        )
        return local, totals._replace(effect=length * jnp.sqrt(jnp.diag(local.metric)))

    def _of_pilot(
        self, pilot: Expectiles, theta: Array, steps: Array
    ) -> tuple[Quadratic, Stencil, Array]:
        """The pilot's risk near `theta`, with the stencil and each step's effect on the law."""

        def at(point: Array) -> tuple[Array, Array, None]:
            outputs = self.problem.sample(point).pilot
            return pilot.summarise(outputs), jnp.sum(outputs * 0), None

        found, _ = take_differences(at, theta, steps, self.bounds)
        rows = functools.partial(pilot.rows, found.centre)
        local, effects = differences.quadratic(found, pilot.risk, rows)
        return local, found.stencil, effects * pilot.unit

    @property
    def _step_length(self) -> Array:
        return step_length(len(self.problem.y), self.simulation.draws.m)

    def _better_start(self, matcher: Matcher, sample: Sample, piloted: Array) -> Array:
        """Also give back the start's sign to each parameter, such as a scale, that ignores it."""
        pilot = self._pilot(sample)
        limit = pilot.misfit(sample.pilot) + PILOT_NOISE

        def restore(index: Array, theta: Array) -> Array:
            mirrored = theta.at[index].multiply(-1)
            wanted = self.start[index] * theta[index] < 0
            if self.bounds is not None:
                wanted &= ((self.bounds[0] <= mirrored) & (mirrored <= self.bounds[1])).all()

            def if_as_good() -> Array:
                risk = pilot.misfit(self.problem.sample(mirrored).pilot)
                return jnp.where(risk < limit, mirrored, theta)

            return replace_if(wanted, if_as_good, theta)

        restored = lax.fori_loop(0, len(piloted), restore, piloted)
        return super()._better_start(matcher, sample, restored)

    def _pilot(self, sample: Sample) -> Expectiles:
        return self.fixed_pilot or Expectiles(sample)

    def _rough_risk(self, matcher: Matcher, sample: Sample, outputs: Array) -> Array:
        # A few features may be nearly matched on a plateau, far from the data's law.
        pilot = self._pilot(sample)
        return super()._rough_risk(matcher, sample, outputs) + pilot.misfit(outputs)

    def _verdict(self, status: Array) -> Array:
        return status

    def _slopes(self, matcher: Matcher, totals: Totals, sample: Sample) -> Slopes:
        return slopes_of_contrast(matcher, totals, sample, scale=totals.effect)

    def _blanks(self) -> tuple[Array, Totals]:
        pilot, totals = super()._blanks()
        steps = first_steps(self.start)
        stencil = Stencil(steps, self.start + steps, self.start - steps)
        return pilot, totals._replace(effect=jnp.zeros_like(self.start), stencil=stencil)

    def _expansion(
        self, sample: Sample, matcher: Matcher, piloting: Array | None, blank: Totals
    ) -> Expand:
        pilot = self._pilot(sample)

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

    def _search(self, round_: Round) -> Outcome:
        """Each round takes over the steps that the last one ended with."""
        sample, matcher, piloting, blank = round_.nuisance
        expand = self._expansion(sample, matcher, piloting, blank)
        noise = jnp.sqrt(1 + len(self.problem.y) / self.simulation.draws.m)
        tolerance = _TOLERANCE * noise / self._step_length
        if piloting is not None:
            tolerance = jnp.where(piloting, _PILOT_TOLERANCE, tolerance)
        search = Search(round_.start, self.bounds, round_.max_steps)
        end = minimise(expand, search, blank.stencil.steps, tolerance, blank)
        value = matcher.risk(end.kept.summaries) + end.kept.failed
        # A profile asks for the slope in the parameter that it holds, which no difference has moved.
        unknown = jnp.full_like(end.theta, jnp.nan)
        return end._replace(local=Local(value, unknown, None, None, None))  # type: ignore[arg-type]
