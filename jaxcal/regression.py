"""`Regression` as a problem: least squares on recorded inputs, with a simulation to predict from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcal.contrasts import Mean
from jaxcal.core.arrays import as_array, masked
from jaxcal.core.labels import check_row_labels
from jaxcal.core.model import Model
from jaxcal.core.observations import any_in_row, complete_rows
from jaxcal.core.options import CommonOptions, option_names
from jaxcal.core.solution import Solution
from jaxcal.fitting.build import build_fit
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.build import (
    CalibrateOptions,
    bind_simulator,
    pin_optimizer,
    simulate_under,
    ungrouped_problem,
)
from jaxcal.simulation.contrasts.protocol import Caps
from jaxcal.simulation.draws.blocks import Draws
from jaxcal.simulation.draws.inputs import Inputs, read_inputs, with_source
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.resolution import given_steps
from jaxcal.simulation.sampling.design import Sampling, kish_size, representative_rows
from jaxcal.simulation.sampling.read import OF_OBSERVATIONS, one_each, read_sampling, read_weights
from jaxcal.simulation.simulation import Simulation

_DRAWS_STREAM = 2**31  # folded into a replicate's key, apart from all that a fit folds in


class RegressionProblem(LeastSquares, kw_only=True):
    """Least squares that can also simulate, as a `ContrastProblem` can. Its draws only predict."""

    simulation: Simulation
    sampling: Sampling  # of the complete rows, for the check of fit, risks and plots

    resolution: ClassVar[None] = None  # the observations are taken as exact
    draws_move_estimate: ClassVar[bool] = False
    takes_differences: ClassVar[bool] = False

    @property
    def least_squares(self) -> LeastSquares:
        """Without the simulation, so that one compiled solve serves any `inputs` and `m`."""
        return LeastSquares.from_fields(self)

    def unpaired(self, vector: np.ndarray) -> ContrastProblem:
        """The complete observations without their inputs, to compare with outputs at `vector`."""
        y = self.y.reshape(len(self.y), -1)
        stand_in = KeyedCode(Mean(), Mean())
        problem = ungrouped_problem(self.simulation, stand_in, y[complete_rows(y)], vector)
        return dataclasses.replace(problem, sampling=self.sampling)

    def resample(self, solution: Solution, key: Array) -> Self:
        """The draws too, since their noise is part of a prediction's error."""
        stream = jax.random.bits(jax.random.fold_in(key, _DRAWS_STREAM), (2,), jnp.uint32)
        draws = dataclasses.replace(self.simulation.draws, resampled=stream)
        return super().resample(solution, key).with_draws(draws)

    def with_draws(self, draws: Draws) -> Self:
        simulation = dataclasses.replace(self.simulation, draws=draws)
        return dataclasses.replace(self, simulation=simulation)


def build_regression(
    simulator: Callable[..., Any],
    x: PyTree,
    y: ArrayLike,
    start: PyTree,
    options: CalibrateOptions,
    is_observed: bool = True,
) -> tuple[RegressionProblem, Inputs]:
    """The problem, and the law of its inputs. It has no draws yet.

    In a study, `y` and the masks are stand-ins, and not `is_observed`.
    """
    if options.conditions is not None:
        raise ValueError("Regression(x) has every input recorded, so put the conditions in its x.")
    check_row_labels(x=x, y=y, **{name: getattr(options, name) for name in OF_OBSERVATIONS})
    data = np.atleast_1d(as_array(y, "y", allow_complex=True))
    weights = read_weights(options.weights, len(data), options.nan_policy)
    if weights is not None and not weights.all():
        y = np.ma.masked_array(data, masked(y), copy=True)
        y[weights == 0] = np.ma.masked
    settings = _fit_options(options, weights, data)
    problem, _, lost = build_fit(simulator, x, y, start, settings, True, is_observed)
    complete = complete_rows(problem.y)
    sampling = read_sampling(options, weights, data, complete)
    optimizer = pin_optimizer(options.optimizer, options.dtype)
    given_steps(options.resolution, options.contrast, problem.y[0].size)
    if options.inputs is None:
        rows = slice(None) if lost is None else ~any_in_row(lost)
        inputs = Inputs(None, _as_draws(*trees.take((problem.x, weights), rows)))
        inputs = with_source(inputs, options.draws)
        m = inputs.count(None, 0)
    else:
        inputs = read_inputs(options.inputs, options.draws)
        m = inputs.count(options.m, len(problem.y))
    model = bind_simulator(
        simulator, problem.model.parameters, problem.start, inputs, None, options.dtype
    )
    simulation, _ = simulate_under(model, inputs, m, None, len(problem.y), Mean(), options.seed)
    parts = {"simulation": simulation, "sampling": sampling, "optimizer": optimizer}
    return RegressionProblem.from_fields(problem, **parts), inputs


def _fit_options(
    options: CalibrateOptions, weights: np.ndarray | None, data: np.ndarray
) -> FitOptions:
    """The options that `fit` shares. Weights and labels are of whole rows."""
    shared = {name: getattr(options, name) for name in option_names(CommonOptions)}
    column = (-1, *[1] * (data.ndim - 1))
    if options.clusters is not None:
        labels = one_each(np.asarray(options.clusters), len(data), "clusters")
        shared["clusters"] = labels.reshape(column)
    if weights is None or len(np.unique(weights[weights > 0])) == 1:
        return dataclasses.replace(FitOptions(**shared), weights=None)
    if any(np.any(mask) for mask in (options.left_censored, options.right_censored)):
        raise ValueError(
            "Under Regression, weights cannot be combined with left_censored or right_censored, since "
            "the censored likelihood would read them as precisions. Use LogDensity, with the "
            "recorded inputs as conditions and the noise in the simulator."
        )
    if options.clusters is None and options.errors in (None, "model"):
        shared["errors"] = "sandwich"  # sampling weights say nothing of the noise
    return dataclasses.replace(FitOptions(**shared), weights=weights.reshape(column))


def _as_draws(x: PyTree, weights: np.ndarray | None) -> PyTree:
    """Recorded inputs as equally likely draws: as many as the weighted ones are worth."""
    if weights is None:
        return x
    order = np.argsort(jax.tree.leaves(x)[0].reshape(len(weights), -1)[:, 0])
    size = max(round(kish_size(weights)), 2)
    return trees.take(x, np.sort(order[representative_rows(weights[order], size)]))


def regression_risk(
    model: Model,
    x: PyTree,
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
