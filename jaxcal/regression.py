"""`Regression` as a problem: least squares on recorded inputs, with a simulation to predict from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.contrasts import Mean
from jaxcal.core.model import Model
from jaxcal.fitting.build import build_fit
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.simulation.build import (
    CalibrateOptions,
    bind_simulator,
    pin_optimizer,
    simulate_under,
)
from jaxcal.simulation.contrasts.protocol import Caps
from jaxcal.simulation.draws.blocks import Draws
from jaxcal.simulation.draws.inputs import Inputs, read_inputs, with_source
from jaxcal.simulation.resolution import given_steps
from jaxcal.simulation.sampling.design import SIMPLE, Sampling
from jaxcal.simulation.sampling.read import OF_OBSERVATIONS
from jaxcal.simulation.simulation import Simulation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RegressionProblem(LeastSquares):
    """Least squares that can also simulate, as a `ContrastProblem` can. Its draws only predict."""

    simulation: Simulation
    sampling: ClassVar[Sampling] = SIMPLE

    resolution: ClassVar[None] = None  # the observations are taken as exact
    draws_move_estimate: ClassVar[bool] = False
    takes_differences: ClassVar[bool] = False

    @classmethod
    def of(cls, problem: LeastSquares, simulation: Simulation) -> Self:
        return cls(**_least_squares_fields(problem), simulation=simulation)

    @property
    def least_squares(self) -> LeastSquares:
        """Without the simulation, so that one compiled solve serves any `inputs` and `m`."""
        return LeastSquares(**_least_squares_fields(self))

    def with_draws(self, draws: Draws) -> Self:
        simulation = dataclasses.replace(self.simulation, draws=draws)
        return dataclasses.replace(self, simulation=simulation)


def _least_squares_fields(problem: LeastSquares) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in dataclasses.fields(LeastSquares)}


def build_regression(
    simulator: Callable[..., Any], x: Any, y: Any, start: Any, options: CalibrateOptions
) -> tuple[RegressionProblem, Inputs]:
    """The problem, and the law of its inputs. It has no draws yet."""
    if options.conditions is not None:
        raise ValueError("Regression(x) has every input recorded, so put the conditions in its x.")
    for name in (*OF_OBSERVATIONS, "errors"):
        if getattr(options, name) is not None:
            raise ValueError(f"Regression takes no {name}. Use jc.fit, or another contrast.")
    shared = {
        name: getattr(options, name) for name in FitOptions._fields if name in options._fields
    }
    problem, _, lost = build_fit(simulator, x, y, start, FitOptions(**shared), each_draw=True)
    problem = dataclasses.replace(
        problem, optimizer=pin_optimizer(options.optimizer, options.dtype)
    )
    given_steps(options.resolution, options.contrast, problem.y[0].size)
    if options.inputs is None:
        rows = slice(None) if lost is None else ~lost.reshape(len(lost), -1).any(axis=1)
        inputs = Inputs(None, jax.tree.map(lambda leaf: leaf[rows], problem.x))
        inputs = with_source(inputs, options.draws)
        m = inputs.count(None, 0)
    else:
        inputs = read_inputs(options.inputs, options.draws)
        m = inputs.count(options.m, len(problem.y))
    model = bind_simulator(
        simulator, problem.model.parameters, problem.start, inputs, None, options.dtype
    )
    simulation, _ = simulate_under(model, inputs, m, None, len(problem.y), Mean(), options.seed)
    return RegressionProblem.of(problem, simulation), inputs


def regression_risk(
    model: Model,
    x: Any,
    y: Array,
    vector: Array,
    weights: Array | None = None,
    caps: Caps | None = None,
) -> Array:
    """The mean over the observations of `‖y − h(x, θ)‖²`, for `y` (n, d) that is NaN where omitted."""
    fitted = model(x, vector).reshape(y.shape)
    used = ~jnp.isnan(y)
    gaps = jnp.where(used, (fitted if caps is None else caps.clip(fitted)) - y, 0)
    shares = used if weights is None else used * weights[:, None]
    return jnp.sum(shares * gaps**2) / shares.sum() * y.shape[1]
