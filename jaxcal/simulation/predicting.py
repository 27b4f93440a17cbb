"""From the arguments of `predict` to a measured feature."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxcal.core.bounds import Box
from jaxcal.core.parameters import Parameters, read_values
from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.stages import run_stage
from jaxcal.simulation import outputs, stepwise
from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.protocol import Quantity, with_code
from jaxcal.simulation.data import ContrastData
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import Feature, Measured, pin_quantity
from jaxcal.simulation.influence import Pull
from jaxcal.simulation.jumps.detection import feature_kind
from jaxcal.simulation.jumps.probing import near_estimate
from jaxcal.simulation.problem import Simulating
from jaxcal.simulation.rare.feature import RareFeature, Search, wants_search
from jaxcal.simulation.rare.planning import plan_search
from jaxcal.simulation.simulation import Simulation

T = TypeVar("T")


def read_theta(
    theta: PyTree, function: Callable[..., Any], parameters: Parameters, bounds: Box | None
) -> np.ndarray:
    """All the parameters as one vector, inside the bounds of the free ones."""
    vector = read_values(theta, function, parameters, "theta")
    for index, low, high in zip(parameters.free, *(bounds or ((), ())), strict=False):
        if not low <= vector[index] <= high:
            raise ValueError(
                f"theta gives {parameters.names[index]} = {vector[index]:g}, but the calibration's "
                f"bounds are {low:g} and {high:g}. Pass a value between them."
            )
    return vector


class Answer(NamedTuple):
    target: Feature | RareFeature  # for a bootstrap
    measured: Measured
    m: int  # the plain draws, which bound a probability that nothing reached


@dataclasses.dataclass(frozen=True)
class Request:
    """A calibration, and the setting in which it is to predict."""

    problem: Simulating
    solution: Solution
    inputs: Inputs
    simulation: Simulation  # as one group, with the overrides of `at=`
    vector: np.ndarray | None  # the parameters, if `theta=` gave them
    has_at: bool

    @property
    def dof(self) -> float:
        """Those of Student's t. Given parameters leave only the noise of the draws."""
        return self.solution.dof if self.vector is None else self.simulation.draws.plan.source.dof

    def measure(self, quantity: Quantity, m: int | None) -> Answer:
        """From plain draws, and by a search for each element that too few of them reach."""
        feature = self._feature(quantity)
        own = self.simulation.draws.plan.m
        size = own if m is None else self.inputs.count(m, 0)
        plan = functools.partial(plan_search, simulation=self.simulation, inputs=self.inputs)
        # The calibration's own draws tell whether more of them would do.
        plain = self._plain(feature) if isinstance(quantity, Exceedance) else None
        wanted = wants_search(quantity, self.simulation.model, plain, size)
        if wanted.all() and (search := plan(feature, m=m and size)):
            return self._searched(search, feature, plain, wanted)
        if size != own:
            draws = outputs.more_draws(self.simulation, self.inputs, size, quantity)
            feature = feature._replace(draws=draws)
        if size != own or plain is None:
            plain = self._plain(feature)
        wanted = wants_search(quantity, self.simulation.model, plain, size)
        if wanted.any() and (search := plan(feature, m=m and size)):
            return self._searched(search, feature, plain, wanted)
        return Answer(feature, plain, size)

    def _feature(self, quantity: Quantity) -> Feature:
        pinned = pin_quantity(quantity, self.simulation.model)
        # Under the data's own conditions, this repeats the calibration's look, at no new runs.
        simulation = self.simulation if self.has_at else self.problem.simulation
        near = near_estimate(self.problem, self.solution)
        if self.vector is not None:
            near = near._replace(vector=self.vector)
        kind = feature_kind(self.problem, simulation, self.inputs, pinned, [near])
        return kind(pinned, self.simulation.overrides, None, self.vector)

    def _stage(self, function: Callable[..., T], *arguments: PyTree) -> T:
        return run_stage(function, self.simulation.model.dtype, *arguments)

    def _plain(self, feature: Feature) -> Measured:
        arguments = self.problem, self.solution, self._pull(feature)
        if feature.runs_from_host:
            with np.errstate(all="ignore"):  # a logit may be infinite
                measured = feature.elements(*arguments, self._stage)
        else:
            measured = self._stage(type(feature).elements, feature, *arguments)
        if np.isnan(measured.value).any():
            raise ValueError(
                "The simulator is not finite for some draws at these values of at=, theta= or m=. "
                "Draws are never dropped: make it finite for every possible input."
            )
        return measured

    def _pull(self, feature: Feature) -> Pull | None:
        """From the programs that the calibration compiled, where they serve."""
        problem, solution = self.problem, self.solution
        if not feature.shares_draws(problem):
            return None
        if stepwise.suits(problem):
            return stepwise.pull_at(problem, solution)
        pull = self._stage(ContrastData.pull_at, problem.on_host(), solution)
        return with_code(pull, problem.contrast)

    def _searched(
        self, search: Search, feature: Feature, plain: Measured | None, wanted: np.ndarray
    ) -> Answer:
        if plain is None:
            blank = np.zeros(len(wanted))
            plain = Measured(blank, blank, np.zeros((len(wanted), len(self.solution.theta))))
        setting = feature._replace(draws=None).setting(self.problem, self.solution)
        measured = self._stage(Search.refine, search, setting, plain, wanted)
        if np.isnan(measured.value).any():
            raise ValueError(
                f"The simulator gives NaN for rare inputs, which are too likely to ignore beside "
                f"{feature.quantity.code!r}. Make it finite for every possible input, or truncate "
                "the inputs' laws, as with scipy.stats.truncnorm."
            )
        draws = feature.draws or self.simulation.draws
        return Answer(RareFeature(feature, search), measured, draws.plan.m)
