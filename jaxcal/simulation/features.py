"""Predicting a feature of a calibrated simulator's output, with both noises counted."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import scipy
from jax import Array

from jaxcal.core.model import Model
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.build import pin_contrast
from jaxcal.simulation.contrasts.protocol import FeatureSummary, Quantity, Sample, Summary
from jaxcal.simulation.draws.blocks import Block, Draws
from jaxcal.simulation.draws.sources import INDEPENDENT
from jaxcal.simulation.influence import Cotangents, Pull
from jaxcal.simulation.problem import ContrastProblem, Simulating
from jaxcal.simulation.sampling.design import representative_rows
from jaxcal.simulation.simulation import Simulation, Totals

PILOT_DRAWS = 1024  # at least, to place a feature's smoothing

Run = Callable[..., Any]  # calls a function, which needs JAX, with the arguments that follow it


class Measured(NamedTuple):
    """A feature's elements, in one row. Probabilities are held as logits."""

    value: AnyArray
    stderr: AnyArray
    gradient: AnyArray  # (elements, free parameters)


class Setting(NamedTuple):
    """What a feature is predicted under, for one estimate."""

    simulation: Simulation  # as one group
    vector: AnyArray  # all the parameters at which to predict
    is_given: bool
    solution: Solution
    n: int  # of the observations
    run: Run  # makes each pass over the draws

    def parameter_errors(self, gradients: Array) -> Array:
        """The part of each error that is due to the estimate. Given parameters have none."""
        if self.is_given:
            return namespace(gradients).zeros(len(gradients), gradients.dtype)
        return standard_errors(self.solution, gradients)

    def pilot(self) -> Array:
        size = max(PILOT_DRAWS, self.simulation.draws.plan.m // 256)
        return self.run(Simulation.probe_outputs, self.simulation, self.vector, size)

    def summarise(self, summary: Summary, derivatives: bool) -> Totals:
        """On the host one program serves both needs, and patches derivatives only if some are NaN."""
        if self.run is operator.call:
            return self.simulation.summarise(summary, self.vector, derivatives)
        unpatched = dataclasses.replace(self.simulation, patch_derivatives=False)
        sums = self.run(Simulation.sum_up, unpatched, summary, self.vector, True)
        if not np.isfinite(sums.effect).all():
            sums = self.run(Simulation.sum_up, self.simulation, summary, self.vector, True)
        return sums.averaged(logarithmic=False)


class Feature(NamedTuple):
    """A mean, probability or quantile of the output, and what to predict it under."""

    quantity: KeyedCode
    overrides: PyTree  # the recorded conditions, and any inputs that `at=` sets
    draws: Draws | None = None  # other draws than those that made the estimate
    vector: AnyArray | None = None  # parameters that are given, in place of the estimate

    def setting(self, problem: Simulating, solution: Solution, run: Run = operator.call) -> Setting:
        model, draws = problem.simulation.model, problem.simulation.draws
        if self.draws is not None:
            draws = dataclasses.replace(self.draws, resampled=draws.resampled)
        simulation = Simulation(model, draws, None, self.overrides, problem.bounds)
        is_given = self.vector is not None
        vector = self.vector if is_given else model.merged(problem.start, solution.theta)
        return Setting(simulation, vector, is_given, solution, len(problem.y), run)

    def measure(self, problem: Simulating, solution: Solution) -> tuple[Array, Array]:
        return self.shaped(self.elements(problem, solution), problem.simulation.model)

    def shaped(self, measured: Measured, model: Model) -> tuple[AnyArray, AnyArray]:
        shape = self.quantity.code.shape(model.traits.shape)
        return measured.value.reshape(shape), measured.stderr.reshape(shape)

    def elements(
        self,
        problem: Simulating,
        solution: Solution,
        pull: Pull | None = None,
        run: Run = operator.call,
    ) -> Measured:
        """The feature and its error: the delta method for the data, plus the draws' own variance.

        `run(function, *arguments)` makes each pass over the draws. The rest is in NumPy or JAX.
        """
        setting = self.setting(problem, solution, run)
        plain, pilot = setting.simulation, setting.pilot()
        xp, shape = namespace(pilot), plain.model.traits.shape
        sample = Sample(pilot[0], xp.zeros(0, int), pilot, plain.draws.m, 0, False, not shape)
        summary = self.quantity.code.feature_summary(sample)
        summary.refocus(lambda: setting.summarise(summary, derivatives=False).summaries)
        frame = trees.take(summary.frames, 0)

        totals = self.totals(setting, summary)
        cotangents = summary.jacobian(frame, totals.summaries[0])
        tangents = totals.tangents.reshape(len(solution.theta), -1)
        gradients = cotangents.reshape(len(cotangents), -1) @ tangents.T

        # The same draws made the estimate, so their two effects are correlated, and may cancel.
        indirect = None
        if self.shares_draws(problem):
            effects = -solution.details.inverse_hessian @ gradients.T
            indirect = _ThroughEstimate(problem.bounded, pull or problem.pull_at(solution), effects)
            of_data = solution._replace(cov_factor=solution.details.data_basis)
            setting = setting._replace(solution=of_data)
        cotangents = cotangents / totals.weight[0]
        moments, counts = run(_sum_influences, plain, summary, setting.vector, cotangents, indirect)

        variance = xp.maximum(xp.diag(plain.draws.plan.source.covariance(moments)), 0)
        if plain.draws.plan.source != INDEPENDENT:
            variance += summary.least_error(frame, plain.draws.m) ** 2
        stderr = xp.sqrt(setting.parameter_errors(gradients) ** 2 + variance)
        if counts is None:
            value = summary.estimate(frame, totals.summaries[0])
            return Measured(value + totals.failed, stderr, gradients)
        share = xp.clip(counts / totals.weight[0] + totals.failed, 0, 1)
        slope = share * (1 - share)  # of a probability in its logit
        return Measured(xp.log(share / (1 - share)), stderr / slope, gradients / slope[:, None])

    def totals(self, setting: Setting, summary: Summary) -> Totals:
        """The summaries, with their derivatives."""
        return setting.summarise(summary, derivatives=True)

    def shares_draws(self, problem: Simulating) -> TypeGuard[ContrastProblem]:
        """Whether its draws also moved the estimate."""
        is_own = self.draws is None and self.vector is None
        return problem.draws_move_estimate and is_own

    @property
    def runs_from_host(self) -> bool:
        """Whether each pass may be a program of its own. Users' features are no part of a cache key."""
        return self.quantity.code.user_features is None


def pin_quantity(quantity: object, model: Model) -> KeyedCode:
    if not isinstance(quantity, Quantity):
        raise TypeError(
            f"predict takes Mean(), Exceedance(s), Quantile(level) or Moments(features) from "
            f"jc.contrasts, not {quantity!r}. For a density, use .density(points)."
        )
    quantity.shape(model.traits.shape)
    return pin_contrast(quantity, model.traits.shape, model.dtype)


def from_logits(
    value: AnyArray, stderr: AnyArray, limits: Sequence[AnyArray], m: int, level: float
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """A probability with its error and limits, from those of its logit."""
    probability, unreached = scipy.special.expit(value), np.isinf(value)
    # Where no draw falls on one side, m draws bound the probability of that side.
    unseen = -np.expm1(np.log((1 - level) / 2) / m)
    low = np.where(unreached, probability * (1 - unseen), scipy.special.expit(limits[0]))
    high = np.where(unreached, np.maximum(probability, unseen), scipy.special.expit(limits[1]))
    with np.errstate(invalid="ignore"):
        stderr = np.where(unreached, 1 / m, stderr * probability * (1 - probability))
    return probability, stderr, low, high


def gradient_from_logits(logits: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """That of a probability, from that of its logit. Where no draw reaches, it is 0."""
    slope = (scipy.special.expit(logits) * scipy.special.expit(-logits))[..., None]
    return np.where(slope > 0, gradient, 0) * slope


def recorded_in_turn(problem: ContrastProblem) -> PyTree:
    """Each observation's conditions, shuffled, for the draws to take in turn."""
    rows = np.random.default_rng(0).permutation(len(problem.y))
    if problem.sampling.weights is not None:
        # Taken in the order of the groups, each group's share is right to one row.
        order = problem.group.argsort()
        rows = order[representative_rows(problem.sampling.weights[order], len(rows))][rows]
    return trees.take(problem.simulation.conditions, problem.group[rows])


class _ThroughEstimate(NamedTuple):
    """How each draw's weight moves a feature, by moving the estimate."""

    simulation: Simulation  # the calibration's own
    pull: Pull
    effects: AnyArray  # (p, elements): of a change in the risk's gradient

    def by_block(self) -> Callable[[Block], Array]:
        pull = self.pull
        simulation = dataclasses.replace(self.simulation, patch_derivatives=pull.patch_derivatives)
        respond = pull.response(simulation, pull)

        def of_group(x: PyTree, weights: Array, group: Cotangents) -> tuple[None, Array]:
            return None, respond(x, weights, group, None).influence

        def of_block(block: Block) -> Array:
            return simulation.each_group(of_group, block, pull.cotangents)[1] @ self.effects

        return of_block


def _sum_influences(
    simulation: Simulation,
    summary: FeatureSummary,
    vector: Array,
    cotangents: Array,
    through_estimate: _ThroughEstimate | None,
) -> tuple[tuple[Array, ...], Array | None]:
    """The moments of the draws' influences on a feature and, for a probability, their exact count."""
    frame, exact = trees.take(summary.frames, 0), summary.exact()
    # Beside the noise of independent draws, the effects of smoothing are negligible.
    reported = exact if exact and simulation.draws.plan.source != INDEPENDENT else summary
    indirect = through_estimate.by_block() if through_estimate else None

    def of_block(block: Block) -> tuple[tuple[Array, ...], Array | None]:
        outputs = simulation.outputs(simulation.inputs(block.x, block.numbers), vector)
        influence = reported.parts(frame, cotangents, outputs).T
        if indirect is not None:
            influence += indirect(block)
        counts = exact.summarise(frame, outputs, block.weights) if exact else None
        return simulation.draws.influence_moments(influence, block), counts

    return simulation.draws.total(of_block)
