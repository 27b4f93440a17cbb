"""Predicting a feature of a calibrated simulator's output, with both noises counted."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcal.core.model import Model
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.build import pin_contrast
from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.protocol import Quantity, Sample, Summary
from jaxcal.simulation.draws.blocks import Block, Draws
from jaxcal.simulation.draws.sources import INDEPENDENT
from jaxcal.simulation.influence import Cotangents, cotangents_of
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.sampling.design import representative_rows
from jaxcal.simulation.simulation import Simulation, Totals
from jaxcal.solve.problem import Problem

PILOT_DRAWS = 1024  # at least, to place a feature's smoothing


class Measured(NamedTuple):
    """A feature's elements, in one row. Probabilities are held as logits."""

    value: AnyArray
    stderr: AnyArray
    gradient: AnyArray  # (elements, free parameters)


class Scenario(NamedTuple):
    """What to predict under."""

    overrides: PyTree  # the recorded conditions, and any inputs that `at=` sets
    draws: Draws | None = None  # other draws than those that made the estimate
    vector: AnyArray | None = None  # parameters that are given, in place of the estimate

    def point(self, problem: Any, solution: Solution) -> Array:
        """All the parameters at which to predict."""
        if self.vector is not None:
            return self.vector
        return problem.simulation.model.merged(problem.start, solution.theta)

    def parameter_errors(self, solution: Solution, gradients: Array) -> Array:
        """The part of each error that is due to the estimate. Given parameters have none."""
        if self.vector is not None:
            return jnp.zeros(len(gradients), gradients.dtype)
        return standard_errors(solution, gradients)

    def simulation(self, problem: Any) -> Simulation:
        """The simulation as one group."""
        draws = problem.simulation.draws
        if self.draws is not None:
            draws = dataclasses.replace(self.draws, resampled=draws.resampled)
        model = problem.simulation.model
        return Simulation(model, draws, None, self.overrides, bounds=problem.bounds)

    @property
    def follows_estimate(self) -> bool:
        """Whether these are the estimate's own parameters and draws."""
        return self.draws is None and self.vector is None


class Feature(NamedTuple):
    """A mean, probability or quantile of the output."""

    quantity: KeyedCode
    scenario: Scenario

    def measure(self, problem: Any, solution: Solution) -> tuple[Array, Array]:
        return self.shaped(self.elements(problem, solution), problem.simulation.model)

    def shaped(self, measured: Measured, model: Model) -> tuple[AnyArray, AnyArray]:
        shape = self.quantity.code.shape(model.traits.shape)
        return measured.value.reshape(shape), measured.stderr.reshape(shape)

    def elements(self, problem: Any, solution: Solution) -> Measured:
        """The feature and its error: the delta method for the data, plus the draws' own variance."""
        plain, pilot = self.setting(problem, solution)
        vector = self.scenario.point(problem, solution)
        shape = plain.model.traits.shape
        sample = Sample(pilot[0], jnp.zeros(0, int), pilot, plain.draws.m, 0, False, not shape)
        summary = self.quantity.code.feature_summary(sample)
        frame = trees.take(summary.frames, 0)
        finer = summary.refocused(frame, plain.summarise(summary, vector, False).summaries[0])
        if finer is not None:
            frame = finer
            summary.frames = trees.take(finer, None)

        exact = summary.exact()
        totals = self.totals(plain, summary, exact, problem, solution)
        value, pullback = jax.vjp(functools.partial(summary.estimate, frame), totals.summaries[0])
        (cotangents,) = jax.vmap(pullback)(jnp.eye(len(value), dtype=value.dtype))
        tangents = totals.tangents.reshape(len(solution.theta), -1)
        gradients = cotangents.reshape(len(value), -1) @ tangents.T
        if exact is not None:
            value = plain.summarise(exact, vector, False).summaries[0]

        # The same draws made the estimate, so their two effects are correlated, and may cancel.
        moves = None
        if problem.draws_move_estimate and self.scenario.follows_estimate:
            moves = _moves_of_estimate(problem, solution)

        # Beside the noise of independent draws, the effects of smoothing are negligible.
        is_quasi_random = plain.draws.plan.source != INDEPENDENT
        reported = exact if exact and is_quasi_random else summary

        def moments(block: Block) -> tuple[Array, ...]:
            outputs = plain.outputs(plain.inputs(block.x, block.numbers), vector)
            influence = reported.parts(frame, cotangents, outputs).T / totals.weight[0]
            if moves is not None:
                influence += moves(block) @ gradients.T
            return plain.draws.influence_moments(influence, block)

        covariance = plain.draws.influence_covariance(plain.draws.total(moments))
        variance = jnp.maximum(jnp.diag(covariance), 0)
        if is_quasi_random:
            variance += summary.least_error(frame, plain.draws.m) ** 2
        if moves is not None:
            solution = solution._replace(cov_factor=solution.details.data_basis)
        stderr = jnp.sqrt(self.scenario.parameter_errors(solution, gradients) ** 2 + variance)
        value = value + totals.failed
        if isinstance(self.quantity.code, Exceedance):
            value = jnp.clip(value, 0, 1)
            stderr = stderr / (value * (1 - value))
            gradients = gradients / (value * (1 - value))[:, None]
            value = jnp.log(value / (1 - value))
        return Measured(value, stderr, gradients)

    def under(self, overrides: PyTree) -> Feature:
        return self._replace(scenario=self.scenario._replace(overrides=overrides))

    def setting(self, problem: Any, solution: Solution) -> tuple[Simulation, Array]:
        """That simulation, and a few of its outputs."""
        plain = self.scenario.simulation(problem)
        size = max(PILOT_DRAWS, plain.draws.plan.m // 256)
        return plain, plain.probe_outputs(self.scenario.point(problem, solution), size)

    def totals(
        self,
        simulation: Simulation,
        smooth: Summary,
        exact: Summary | None,
        problem: Problem,
        solution: Solution,
    ) -> Totals:
        """Summaries at the estimate, with their derivatives. Only differences can use `exact`."""
        return simulation.summarise(
            smooth, self.scenario.point(problem, solution), derivatives=True
        )


def elements(feature: Feature, problem: Any, solution: Solution) -> Measured:
    return feature.elements(problem, solution)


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


def _moves_of_estimate(problem: ContrastProblem, solution: Solution) -> Callable[[Block], Array]:
    """A function that gives, for a block, how each draw's weight moves the estimate."""
    matcher = problem.matcher(solution.details.anchor)
    totals = problem.totals_at(matcher, solution)
    cotangents = cotangents_of(matcher, totals)
    respond = problem.response(matcher, solution.theta, totals)

    def of_group(x: PyTree, weights: Array, group: Cotangents) -> tuple[None, Array]:
        return None, respond(x, weights, group, group.risk).influence

    def moves(block: Block) -> Array:
        _, influence = problem.bounded.each_group(of_group, block, cotangents)
        return -influence @ solution.details.inverse_hessian

    return moves
