"""A contrast's risk as a differentiable function of the parameters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcal.contrasts import LogDensity, Regression
from jaxcal.core.arrays import as_tree, is_traced, one_row
from jaxcal.core.labels import check_row_labels
from jaxcal.core.options import options_among
from jaxcal.core.parameters import read_traced
from jaxcal.fitting.build import check_output
from jaxcal.numerics.namespace import PyTree
from jaxcal.numerics.settings import in_users_trace
from jaxcal.regression import regression_risk
from jaxcal.runtime.binding import bind
from jaxcal.runtime.devices import on_new_thread
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.indices import nan_if_out_of_range
from jaxcal.simulation.build import CalibrateOptions, read_contrast, ungrouped_problem
from jaxcal.simulation.contrasts import capping
from jaxcal.simulation.contrasts.protocol import raise_first
from jaxcal.simulation.draws.blocks import Draws, Plan, sample, unmade_draws
from jaxcal.simulation.draws.inputs import read_inputs
from jaxcal.simulation.draws.randomness import check_sampler
from jaxcal.simulation.jumps.gradient import differentiable_totals
from jaxcal.simulation.planning import plan_draws, with_draws
from jaxcal.simulation.resolution import given_steps, read_steps
from jaxcal.simulation.sampling.read import read_sample, read_traced_sampling
from jaxcal.simulation.simulation import Simulation


def objective(
    simulator: Callable[..., Any],
    y: ArrayLike,
    *,
    inputs: Any = None,
    m: int | None = None,
    draws: str | None = None,
    contrast: Any = LogDensity(),  # noqa: B008 (it is immutable)
    resolution: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    left_censored: ArrayLike | None = None,
    right_censored: ArrayLike | None = None,
    seed: int = 0,
) -> Callable[[Any], Array]:
    """Make `risk(theta)`, the number that `calibrate` minimises, for `jit`, `vmap` and `grad`.

    It runs in the precision that JAX is set to, on the same draws for every `theta`, and is NaN
    where any draw fails. The arguments are those of `calibrate`. If `y` is traced, `resolution` is
    not read from it. Where the simulator or its features jump, the value is rough at small scales,
    the gradient comes from differences that step over that, and the Hessian is Gauss–Newton's.

    Examples:
        >>> import jax, jaxcal as jc
        >>> shift = lambda x, theta: x + theta
        >>> risk = jc.objective(shift, [1.0, 3.0], inputs=[-1.0, 1.0], contrast=jc.contrasts.Mean())
        >>> print(risk(2.0), jax.grad(risk)(2.0))
        1.0 0.0
    """
    options = options_among(CalibrateOptions, locals())
    chosen = read_contrast(contrast)
    if isinstance(chosen, Regression):
        given_steps(resolution, chosen, math.prod(np.shape(y)[1:]))
        return _by_regression(simulator, y, chosen.x, options)
    data: Any
    if is_traced(y, weights, left_censored, right_censored):
        data, sampling = read_traced_sampling(y, options)
        table = data.reshape(len(data), -1)
        steps = given_steps(resolution, chosen, table.shape[1])
    else:
        data, _, sampling = read_sample(y, None, options)
        table = data.reshape(len(data), -1)
        steps = read_steps(resolution, chosen, table, exact=sampling.is_exact(table))
        raise_first(sampling.faults(table))
        chosen.check(table)
    law = read_inputs(inputs, draws)
    size = law.count(m, len(table), chosen.least_default_m)
    if m is None and not law.ready and not is_traced(left_censored, right_censored):
        size *= sampling.draws_per_exact_value()
    law.check_size(size)
    if law.sampler is not None:
        check_sampler(law.sampler, str(jnp.result_type(float)))
    made: dict[tuple[Plan, str], Draws] = {}

    @in_users_trace()
    def risk(theta: PyTree) -> Array:
        parameters, vector = read_traced(theta, simulator, "theta")
        example = (
            law.draw(1, (0,)) if law.sampler is None else sample(law.sampler, jax.random.key(0), 1)
        )
        example = jax.tree.map(lambda leaf: jnp.array(leaf)[0], example)
        model = bind(simulator, parameters, example, vector, None, True, data.shape[1:])
        check_output(model, data.shape[1:], is_complex=False)
        plan = plan_draws(model, law, size, len(table), chosen, cached=False)
        key = plan, model.dtype
        if key not in made:
            unmade = Simulation(model, unmade_draws(law, plan, int(seed)))
            made[key] = jax.device_get(
                on_new_thread(lambda: with_draws(unmade, law, divide=False).draws)
            )
        simulation = Simulation(model, jax.tree.map(jnp.array, made[key]))
        if model.traits.has_lookups:
            vector = nan_if_out_of_range(model, simulation.draws.probe(), vector)
        observed = jnp.array(table, vector.dtype)
        problem = ungrouped_problem(simulation, KeyedCode(chosen, id(chosen)), observed, vector)
        problem = dataclasses.replace(problem, sampling=jax.tree.map(jnp.array, sampling))
        if steps is not None:
            problem = dataclasses.replace(problem, resolution=jnp.array(steps, vector.dtype))
        # The data stand in for the simulator in setting widths, which must not depend on theta.
        problem = problem.weighed()
        pilot = problem.weighted.counted_y[None]
        matcher = capping.match(problem.contrast, problem.sample_with(pilot))
        totals = differentiable_totals(problem, matcher)
        value = matcher.minimised(totals.summaries) + totals.failed
        if not sampling.is_weighted:
            return value
        return jnp.where(jnp.array([found for found, _ in problem.faults()]).any(), jnp.nan, value)

    return risk


def _by_regression(
    simulator: Callable[..., Any], y: ArrayLike, x: PyTree, options: CalibrateOptions
) -> Callable[[Any], Array]:
    if options.left_censored is not None or options.right_censored is not None:
        raise ValueError(
            "Under Regression, left_censored and right_censored need a noise level, which this risk "
            "does not have. Use jc.solver, which estimates it, or another contrast."
        )
    check_row_labels(x=x, y=y, weights=options.weights)
    y, sampling = read_traced_sampling(y, options)
    y = y.reshape(len(y), -1)
    x = as_tree(x, "Regression's x")
    example = one_row(x, len(y), "Regression's x")

    @in_users_trace()
    def risk(theta: PyTree) -> Array:
        parameters, vector = read_traced(theta, simulator, "theta")
        row = jax.tree.map(jnp.array, example)
        model = bind(simulator, parameters, row, vector, None, True, y.shape[1:])
        check_output(model, y.shape[1:], is_complex=False)
        vector = nan_if_out_of_range(model, x, vector)
        inputs, observed = jax.tree.map(jnp.array, (x, y))
        return regression_risk(model, inputs, observed, vector, sampling.weights)

    return risk
