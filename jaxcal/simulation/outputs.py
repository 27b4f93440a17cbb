"""What a calibrated simulator puts out: samples, densities and risks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal import kde
from jaxcal.core.arrays import as_tree
from jaxcal.core.solution import Solution
from jaxcal.core.units import check_unitless
from jaxcal.inference.targets import Output, Start
from jaxcal.numerics import trees
from jaxcal.numerics.sorted_density import sorted_density
from jaxcal.runtime import devices
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import precision
from jaxcal.simulation.contrasts.capping import capped
from jaxcal.simulation.contrasts.protocol import Quantity
from jaxcal.simulation.contrasts.scales import (
    centre_and_scale,
    finest_scale,
    silverman,
    spans_decades,
)
from jaxcal.simulation.draws.blocks import Draws, unmade_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.sources import INDEPENDENT
from jaxcal.simulation.planning import plan_draws, with_draws
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

_DENSITY_DRAWS = 2**20
# Streams that no calibration or study uses.
_FRESH = 2**32 - 1
_MORE = 2**32 - 2


def read_overrides(at: object, simulation: Simulation) -> dict[str, np.ndarray]:
    """The values of `at`, each as one row."""
    draws = simulation.draws
    with precision(simulation.model.dtype):
        example = jax.eval_shape(Draws.probe, draws)
    if not isinstance(at, Mapping) or not isinstance(example, Mapping):
        raise TypeError("at must be a dict of values, for a simulator whose inputs are a dict.")
    known = {**example, **(simulation.conditions or {})}
    overrides = {}
    for name, value in at.items():
        if name not in known:
            raise ValueError(f"at names {name!r}, but the inputs are {', '.join(map(str, known))}.")
        if known[name].dtype == np.uint32:
            raise ValueError(f"at names {name!r}, which is a random key and cannot be set.")
        check_unitless(value, f"at[{name!r}]")
        row = as_tree(np.asarray(value), f"at[{name!r}]")
        shape = known[name].shape[1:]
        if row.shape not in ((), shape) or not np.isfinite(row).all():
            raise ValueError(
                f"at[{name!r}] must be one finite value, of shape {shape}, but is {value!r}. For "
                "several values, call once for each."
            )
        overrides[name] = np.broadcast_to(row, (1, *shape)).copy()
    return overrides


def more_draws(simulation: Simulation, inputs: Inputs, m: int, quantity: Quantity) -> Draws:
    """`m` new draws to predict from, which are independent of those that made the estimate."""
    inputs.check_size(m)
    plan = plan_draws(simulation.model, inputs, m, 0, quantity)
    seed = int(devices.on_host(simulation.draws.stream)[0])
    unmade = Simulation(simulation.model, unmade_draws(inputs, plan, seed, _MORE))
    return with_draws(unmade, inputs, divide=False).draws


def simulate(
    simulation: Simulation, inputs: Inputs, vector: np.ndarray, size: int, seed: int
) -> np.ndarray:
    """`size` outputs from new, independent draws."""
    random = np.random.default_rng(seed)
    overrides = simulation.overrides
    if overrides:
        turns = random.integers(max(map(len, jax.tree.leaves(overrides))), size=size)
        overrides = jax.tree.map(lambda leaf: leaf[turns % len(leaf)], overrides)
    inputs.check_size(size)
    rows = random.choice(inputs.ready, size, replace=size > inputs.ready) if inputs.ready else None
    stored = trees.take(inputs.host_part(size, (seed, _FRESH), rows), None)
    plan = simulation.draws.plan._replace(m=size, block=size, mesh=None, source=INDEPENDENT)
    draws = dataclasses.replace(unmade_draws(inputs, plan, seed, _FRESH), stored=stored)
    fresh = Simulation(simulation.model, draws, None, overrides)
    outputs = run(_first_outputs, simulation.model.dtype, fresh, vector)
    return np.array(outputs).reshape(size, *simulation.model.traits.shape)


def density(
    simulation: Simulation, inputs: Inputs, vector: np.ndarray, points: np.ndarray
) -> np.ndarray:
    dtype = simulation.model.dtype
    if inputs.ready or simulation.model.is_black_box:
        outputs = run(_first_outputs, dtype, simulation, vector)
    else:
        # Draws are cheap here, and more of them allow a narrower kernel.
        size = min(max(simulation.draws.plan.m, _DENSITY_DRAWS // 8), _DENSITY_DRAWS)
        outputs = simulate(simulation, inputs, vector, size, seed=0).reshape(size, -1)
    if not np.isfinite(outputs).all():
        raise ValueError("The simulator is not finite for some draws at these values of at=.")
    # One bandwidth cannot serve many decades, so those outputs' density comes from their logs'.
    ordered = np.sort(outputs, axis=0)
    logged = spans_decades(ordered)
    inside = ((points > 0) | ~logged).all(axis=1)
    slopes = points[:, logged].prod(axis=1)  # of the outputs in their logs

    def transformed(values: np.ndarray) -> np.ndarray:
        return np.log(values, out=np.array(values, float), where=logged & (values > 0))

    points, ordered = transformed(points), transformed(ordered)
    scale = np.minimum(centre_and_scale(ordered)[1], 1.5 * finest_scale(ordered))
    if not scale.all():
        raise ValueError("The simulator's output is the same for every draw, so it has no density.")
    bandwidth = silverman(scale, *ordered.shape)
    if len(bandwidth) == 1:
        values = sorted_density(points[:, 0], ordered[:, 0], bandwidth[0])
    else:
        values = np.exp(run(kde.logpdf, dtype, points, transformed(outputs), bandwidth))
    return np.divide(values, slopes, out=np.zeros(len(points)), where=inside)


def published_risk(problem: ContrastProblem) -> Array:
    sample = problem.sample(problem.model.free_part(problem.start))
    matcher = capped(problem.contrast.code.published_risk(sample), sample)
    totals = problem.simulation.summarise(matcher.summary, problem.start, derivatives=False)
    return matcher.mean_risk(totals.summaries)


def value_at(problem: ContrastProblem, solution: Solution) -> Array:
    return problem.risk(problem.matcher(solution.details.anchor), solution.theta)


def with_errors(simulation: Simulation, start: Array, solution: Solution) -> tuple[Array, Array]:
    """Some outputs (draws, d), with the errors that the estimate's own give them."""
    fixed = Start(start, simulation.bounds)
    both = simulation.on_probe(lambda x: Output(simulation.model, x).measure(fixed, solution))
    return jax.tree.map(lambda part: part.reshape(part.shape[1], -1), both)


def _first_outputs(simulation: Simulation, vector: Array) -> Array:
    plan = simulation.draws.plan
    # Ready arrays may be sorted, so that only all of them together are typical.
    wanted = plan.m if simulation.draws.from_host else min(plan.m, _DENSITY_DRAWS)
    block = simulation.draws.head(math.ceil(wanted / plan.block))
    if plan.block < plan.m:
        block = trees.take(block, np.s_[:: max(1, len(block.numbers) // _DENSITY_DRAWS)])
    return simulation.outputs(simulation.inputs(block.x, jnp.arange(len(block.numbers))), vector)
