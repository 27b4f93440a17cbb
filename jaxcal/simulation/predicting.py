"""From the arguments of `predict` to a measured feature."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcal.core.bounds import Box
from jaxcal.core.parameters import Parameters, read_values
from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.programs import run
from jaxcal.simulation import features, outputs
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import Feature, Measured, check_reach, pin_quantity
from jaxcal.simulation.jumps.detection import feature_kind
from jaxcal.simulation.jumps.probing import near_estimate
from jaxcal.simulation.simulation import Simulation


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


@dataclasses.dataclass(frozen=True)
class Request:
    """A calibration, and the setting in which it is to predict."""

    problem: Any
    solution: Solution
    inputs: Inputs
    simulation: Simulation  # as one group, with the overrides of `at=`
    vector: np.ndarray | None  # the parameters, if `theta=` gave them

    @property
    def dof(self) -> float:
        """Those of Student's t. Given parameters leave only the noise of many draws."""
        return self.solution.dof if self.vector is None else np.inf

    def measure(self, quantity: Any, m: int | None) -> tuple[Feature, Measured, int]:
        """The feature, its elements, and the number of plain draws behind them."""
        simulation = self.simulation
        pinned = pin_quantity(quantity, simulation.model)
        size = simulation.draws.plan.m if m is None else self.inputs.count(m, 0)
        check_reach(quantity, size)
        near = near_estimate(self.problem, self.solution)
        if self.vector is not None:
            near = near._replace(vector=self.vector)
        kind = feature_kind(self.problem, simulation, self.inputs, pinned, [near])
        feature = kind(pinned, simulation.overrides, None, self.vector)
        if size != simulation.draws.plan.m:
            draws = outputs.more_draws(simulation, self.inputs, size, quantity)
            feature = feature._replace(draws=draws)
        return feature, self._plain(feature), size

    def _plain(self, feature: Feature) -> Measured:
        dtype = self.simulation.model.dtype
        measured = run(features.elements, dtype, feature, self.problem, self.solution)
        if np.isnan(measured.value).any():
            raise ValueError(
                "The simulator is not finite for some draws at these values of at=, theta= or m=. "
                "Draws are never dropped: make it finite for every possible input."
            )
        return measured
