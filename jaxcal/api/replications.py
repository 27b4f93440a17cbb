"""One replication of a study: its data, and its own draws."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import inexact
from jaxcal.core.protocol import degrees_of_freedom, standard_errors
from jaxcal.fitting.problem import LeastSquares
from jaxcal.runtime.binding import explain
from jaxcal.runtime.columns import Span
from jaxcal.runtime.fingerprint import Pinned, pin
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.draws.blocks import Draws, Plan, make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.keys import check_generate
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.resolution import rounded
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.starts import solve_from_starts


class Design(NamedTuple):
    """Where a study's data come from."""

    generate: Pinned | None
    truth: Any
    noise: Any  # for least squares: standard deviations, or None to follow `sigma`
    seed: Any
    # `Regression` has no draws of its own, and predicts from one of these.
    fresh: Simulation | None = None  # whose draws are new in each replication
    recorded: Simulation | None = None  # whose draws are row numbers of the recorded inputs


class Generated(NamedTuple):
    y: Any
    x: Any = None
    weights: Any = None


def read_generate(generate: Callable[[Array], Any], dtype: str) -> tuple[Pinned, Generated]:
    """The pinned function, and stand-ins for what it returns."""
    if not callable(generate):
        raise TypeError("generate must be a function of a JAX random key.")

    def probe(seed: Array) -> Generated:
        return _generated(generate, jax.random.key(seed))

    try:
        pinned = pin(generate, probe, (np.uint32(0),), dtype)
        shapes = with_trace(probe, (np.uint32(0),), dtype, lambda traced: traced.out_info)
        check_generate(lambda seed: probe(seed).y, dtype)
    except TypeError as error:
        explain(error, "function generate")
        raise
    made = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    if made.x is None:
        return pinned, made
    # A model may index by its inputs, which only real ones can check.
    x = first_generated(pinned, 0, dtype).x
    return pinned, made._replace(
        x=jax.tree.map(lambda leaf: np.where(np.isfinite(leaf), leaf, True), x)
    )


def first_generated(generate: Pinned, seed: int, dtype: str) -> Generated:
    """The data of replication 0."""
    return run(_first_generated, dtype, generate, np.uint32(seed))


def _first_generated(generate: Pinned, seed: Array) -> Generated:
    return _generated(generate.code, _data_key(seed, 0))


def first_sample(problem: ContrastProblem, design: Design) -> tuple[np.ndarray, Any]:
    """The generated observations of replication 0, and the conditions of their groups."""
    return run(_first_sample, problem.model.dtype, problem, design.generate, design.seed)


def _first_sample(problem: ContrastProblem, generate: Pinned, seed: Array) -> tuple[Array, Any]:
    made = _first_generated(generate, seed)
    if made.x is not None and problem.simulation.conditions:
        problem, _ = _with_conditions(problem, made.x)
    return made.y.reshape(problem.y.shape), problem.simulation.conditions


def _data_key(seed: Array, index: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), index + 1), 2**31)


def host_draws(inputs: Inputs, plan: Plan, seed: int, n: int, span: Span) -> Any:
    """The host's part of each replication's draws, and of the inputs behind its `n` observations."""

    def one(index: int) -> Any:
        draws = make_draws(inputs, plan, seed, index + 1)
        observed = inputs.host_part(n, (seed, index + 1, 2**31)) if n else None
        return draws.stored, draws.chosen, observed

    each = [one(index) for index in range(span.begin, span.end)]
    each += each[-1:] * (span.size - len(each))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each)


def replication(
    problem: Any, shared: Any, item: Any, max_steps: Array
) -> tuple[Array, dict[str, Array]]:
    (design, cube, targets), (index, from_host) = shared, item
    key = _data_key(design.seed, index)
    made = _generated(design.generate.code, key) if design.generate else Generated(None)
    stored, chosen, observed = from_host or (None, None, None)

    def fresh(draws: Draws) -> Draws:
        stream = jnp.stack([design.seed, index + 1])
        return dataclasses.replace(draws, stream=stream, stored=stored, chosen=chosen)

    if isinstance(problem, LeastSquares):
        problem = _with_data(problem, design, made, key)
        simulation = _for_predictions(design, problem.x, fresh)
        targets = [target._replace(simulation=simulation) for target in targets]
    else:
        draws = fresh(problem.simulation.draws)
        problem = problem.with_draws(draws.held())
        y = made.y
        if y is None:
            y = _simulated_sample(problem, design, draws.observed(key, len(problem.y), observed))
        elif made.x is not None and problem.simulation.conditions:
            problem, recorded = _with_conditions(problem, made.x)
            targets = [target._replace(overrides=recorded) for target in targets]
        problem = dataclasses.replace(problem, y=y.reshape(problem.y.shape))

    solution = solve_from_starts(problem, cube, max_steps)
    results = {"value": solution.theta, "stderr": standard_errors(solution)}
    results["dof"] = degrees_of_freedom(solution)
    for i, target in enumerate(targets):
        results[f"value{i}"], results[f"stderr{i}"] = target.measure(problem, solution)
    return solution.status, jax.tree.map(jnp.asarray, results)


def _generated(generate: Callable[[Array], Any], key: Array) -> Generated:
    made = generate(key)
    if isinstance(made, Mapping):
        if "y" not in made or not made.keys() <= set(Generated._fields):
            raise ValueError(
                f"generate returns a dict of {', '.join(map(str, made))}. It needs y, and may have "
                "x and weights."
            )
    elif isinstance(made, tuple) and len(made) == 2:
        made = {"x": made[0], "y": made[1]}
    else:
        made = {"y": made}
    weights = made.get("weights")
    return Generated(
        y=inexact(made["y"]),
        x=jax.tree.map(inexact, made.get("x")),
        weights=None if weights is None else jnp.array(weights, float),
    )


def _with_data(problem: LeastSquares, design: Design, made: Generated, key: Array) -> LeastSquares:
    y = _noisy_curve(problem, design, key) if made.y is None else made.y
    y = jnp.where(jnp.isnan(problem.y), jnp.nan, y) if problem.omit else y
    noise = problem.noise
    if made.weights is not None:
        noise = dataclasses.replace(noise, values=made.weights.reshape(noise.values.shape))
    return dataclasses.replace(problem, x=problem.x if made.x is None else made.x, y=y, noise=noise)


def _noisy_curve(problem: LeastSquares, design: Design, key: Array) -> Array:
    curve = problem.flat(problem.model(problem.x, design.truth))
    parts = jax.random.normal(key, (1 + jnp.iscomplexobj(curve), curve.size), design.truth.dtype)
    if design.noise is None:
        parts = jax.vmap(problem.whitener(None).colour)(parts)
    noise = (parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]).reshape(problem.y.shape)
    return curve.reshape(noise.shape) + noise * (1 if design.noise is None else design.noise)


def _for_predictions(design: Design, x: Any, fresh: Callable[[Draws], Draws]) -> Simulation | None:
    if design.fresh is not None:
        return dataclasses.replace(design.fresh, draws=fresh(design.fresh.draws).held())
    if design.recorded is None:
        return None
    draws = design.recorded.draws
    stored, chosen = (
        jax.tree.map(lambda leaf, rows=rows: leaf[rows], x) for rows in (draws.stored, draws.chosen)
    )
    draws = dataclasses.replace(draws, stored=stored, chosen=chosen)
    return dataclasses.replace(design.recorded, draws=draws)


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
