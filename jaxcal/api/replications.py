"""One replication of a study: its data, and its own draws."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import as_array, inexact
from jaxcal.fitting.noise import aligned
from jaxcal.fitting.problem import LeastSquares
from jaxcal.runtime.binding import explain
from jaxcal.runtime.fingerprint import Pinned, pin
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.draws import Plan, make_draws, sample
from jaxcal.simulation.inputs import Inputs
from jaxcal.simulation.problem import ContrastProblem


class Design(NamedTuple):
    """Where a study's data come from."""

    generate: Pinned | None
    truth: Any
    noise: Any  # for least squares: standard deviations, or None to follow `sigma`
    seed: Any


def read_generate(generate: Callable[[Array], Any], dtype: str) -> tuple[Pinned, Any, np.ndarray]:
    """The pinned function, and stand-ins for the `x` (if any) and `y` that it returns."""
    if not callable(generate):
        raise TypeError("generate must be a function of a JAX random key.")

    def probe(seed: Array) -> tuple[Any, Array]:
        return _generated(generate, jax.random.key(seed))

    try:
        pinned = pin(generate, probe, (np.uint32(0),), dtype)
        shapes = with_trace(probe, (np.uint32(0),), dtype, lambda traced: traced.out_info)
    except TypeError as error:
        explain(error, "function generate")
        raise
    x, y = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    return pinned, x, y


def read_study_noise(noise: Any, problem: LeastSquares) -> np.ndarray | None:
    if noise is None:
        if not problem.noise.form.known:
            raise ValueError("A study needs noise (a standard deviation), sigma, or generate.")
        return None
    spread = as_array(noise, "noise")
    if not (np.isfinite(spread) & (spread >= 0)).all():
        raise ValueError("noise must hold standard deviations, which are finite and not negative.")
    return spread.reshape(aligned(spread.shape, problem.y.shape, "noise"))


def fresh_draws(inputs: Inputs, plan: Plan, seed: int, n: int, indices: np.ndarray) -> Any:
    """For each replication, its draws, and the inputs behind its `n` observations."""

    def one(index: int) -> Any:
        behind = inputs.draw(n, (seed, index + 1, 2**31)) if n and inputs.sampler is None else None
        return make_draws(inputs, plan, seed, index + 1), behind

    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(one, indices.tolist()))


def replicated(
    problem: Any, design: Design, targets: list[Any], index: Array, drawn: Any
) -> tuple[Any, list[Any]]:
    """The problem and the things to predict, for one replication."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(design.seed), index + 1), 2**31)
    x, y = _generated(design.generate.code, key) if design.generate else (None, None)
    draws, behind = drawn or (None, None)
    if isinstance(problem, LeastSquares):
        y = _noisy_curve(problem, design, key) if y is None else y
        y = jnp.where(jnp.isnan(problem.y), jnp.nan, y) if problem.omit else y
        if draws is not None:
            targets = [
                t._replace(simulation=dataclasses.replace(t.simulation, draws=draws))
                for t in targets
            ]
        return dataclasses.replace(problem, x=problem.x if x is None else x, y=y), targets

    problem = problem.with_draws(draws)
    simulation = problem.simulation
    if y is None:
        y = _simulated_sample(problem, design, key, behind)
    elif x is not None and simulation.conditions:
        recorded = {name: x[name] for name in simulation.conditions}
        conditions = jax.tree.map(
            lambda rows, new: rows.at[problem.group].set(new), simulation.conditions, recorded
        )
        problem = dataclasses.replace(
            problem, simulation=dataclasses.replace(simulation, conditions=conditions)
        )
        targets = [target._replace(overrides=recorded) for target in targets]
    return dataclasses.replace(problem, y=y.reshape(problem.y.shape)), targets


def _generated(generate: Callable[[Array], Any], key: Array) -> tuple[Any, Array]:
    made = generate(key)
    x, y = made if isinstance(made, tuple) and len(made) == 2 else (None, made)
    return jax.tree.map(inexact, x), inexact(y)


def _noisy_curve(problem: LeastSquares, design: Design, key: Array) -> Array:
    curve = problem.flat(problem.model(problem.x, design.truth))
    parts = jax.random.normal(key, (1 + jnp.iscomplexobj(curve), curve.size), design.truth.dtype)
    if design.noise is None:
        parts = jax.vmap(problem.whitener(None).colour)(parts)
    noise = (parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]).reshape(problem.y.shape)
    return curve.reshape(noise.shape) + noise * (1 if design.noise is None else design.noise)


def _simulated_sample(problem: ContrastProblem, design: Design, key: Array, behind: Any) -> Array:
    simulation, sampler = problem.simulation, problem.simulation.draws.plan.sampler
    x = behind if sampler is None else sample(sampler.code, key, len(problem.y))
    if simulation.conditions:
        x = {**x, **jax.tree.map(lambda rows: rows[problem.group], simulation.conditions)}
    return simulation.outputs(x, design.truth)
