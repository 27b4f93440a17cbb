"""One replication of a study of calibrations: its data, and its own draws."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.api.fit_study import with_data
from jaxcal.api.replications import Design, Row, estimate, host_stream
from jaxcal.regression import RegressionProblem
from jaxcal.runtime.columns import Span
from jaxcal.simulation.draws.blocks import Draws, Plan, make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import recorded_in_turn
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.resolution import rounded
from jaxcal.simulation.sampling.design import Weighted
from jaxcal.simulation.sampling.generated import with_generated
from jaxcal.solve.problem import Effort


def contrast_replication(problem: ContrastProblem, shared: Any, item: Any, effort: Effort) -> Row:
    design, cube, targets = shared
    index, from_host = item
    made = design.generated(index)
    draws = _fresh(problem.simulation.draws, design, index, from_host)
    problem = problem.with_draws(draws.held())
    y = made.y
    if y is None:
        x = draws.observed(design.key(index), len(problem.y), from_host and from_host.observed)
        y = _simulated_sample(problem, design, x)
    elif made.x is not None and problem.simulation.conditions:
        problem, recorded = _with_conditions(problem, made.x)
        targets = [target.under(recorded) for target in targets]
    y = y.reshape(problem.y.shape)
    sampling = with_generated(problem.sampling, made)
    if sampling.weights is not None:  # an observation without weight may be missing
        y = Weighted(y, sampling.weights).counted_y
    problem = dataclasses.replace(problem, y=y, sampling=sampling)
    if sampling.weights is not None and problem.simulation.conditions:
        targets = [target.under(recorded_in_turn(problem)) for target in targets]
    return estimate(problem, cube, effort, targets)


def regression_replication(
    problem: RegressionProblem, shared: Any, item: Any, effort: Effort
) -> Row:
    """Predictions come from new draws of the inputs' law."""
    design, cube, targets = shared
    index, from_host = item
    draws = _fresh(problem.simulation.draws, design, index, from_host)
    problem = with_data(problem, design, index).with_draws(draws.held())
    return estimate(problem, cube, effort, targets)


def recorded_replication(problem: RegressionProblem, shared: Any, item: Any, effort: Effort) -> Row:
    """Predictions come from the replication's recorded inputs, whose row numbers are the draws."""
    design, cube, targets = shared
    index, _ = item
    problem = with_data(problem, design, index)

    def inputs_at(rows: Array | None) -> Any:
        return jax.tree.map(lambda leaf: leaf[rows], problem.x)

    rows = problem.simulation.draws
    draws = dataclasses.replace(
        rows, stored=inputs_at(rows.stored), stored_probe=inputs_at(rows.stored_probe)
    )
    problem = problem.with_draws(draws)
    return estimate(problem, cube, effort, targets)


class FromHost(NamedTuple):
    """What the host draws for a replication, of laws that the device cannot draw."""

    stored: Any  # as in `Draws`
    chosen: Any
    observed: Any  # the inputs behind the observations


def host_draws(inputs: Inputs, plan: Plan, seed: int, n: int, span: Span) -> FromHost:
    """The host's part of each replication's draws, and of the inputs behind its `n` observations."""

    def one(index: int) -> FromHost:
        draws = make_draws(inputs, plan, seed, index + 1)
        observed = inputs.host_part(n, host_stream(seed, index)) if n else None
        return FromHost(draws.stored, draws.stored_probe, observed)

    each = [one(index) for index in range(span.begin, span.end)]
    each += each[-1:] * (span.size - len(each))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each)


def _fresh(draws: Draws, design: Design, index: Array, from_host: FromHost | None) -> Draws:
    stored, chosen, _ = from_host or (None, None, None)
    stream = jnp.stack([design.seed, index + 1])
    return dataclasses.replace(draws, stream=stream, stored=stored, stored_probe=chosen)


def _simulated_sample(problem: ContrastProblem, design: Design, x: Any) -> Array:
    simulation = problem.simulation
    if simulation.conditions:
        x = {**x, **jax.tree.map(lambda rows: rows[problem.group], simulation.conditions)}
    y = simulation.outputs(x, design.truth)
    return y if problem.resolution is None else rounded(y, problem.resolution)


def _with_conditions(problem: ContrastProblem, x: Any) -> tuple[ContrastProblem, Any]:
    """The problem under the conditions in `x`, and those conditions."""
    recorded = {name: x[name] for name in problem.simulation.conditions}
    conditions = jax.tree.map(
        lambda rows, new: rows.at[problem.group].set(new), problem.simulation.conditions, recorded
    )
    simulation = dataclasses.replace(problem.simulation, conditions=conditions)
    return dataclasses.replace(problem, simulation=simulation), recorded
