"""One replication of a study: its data, its own draws, and its row of results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import inexact
from jaxcal.core.solution import degrees_of_freedom, standard_errors
from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.families.gaussian import Gaussian
from jaxcal.fitting.problem import AnyFit, LeastSquares
from jaxcal.fitting.read_family import aligned
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree, with_rows
from jaxcal.regression import RegressionProblem
from jaxcal.runtime.columns import Span
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.draws.blocks import Draws, Plan, make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import Feature, recorded_in_turn
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.resolution import rounded
from jaxcal.simulation.sampling.design import Weighted
from jaxcal.simulation.sampling.read import with_generated
from jaxcal.solve.problem import Effort, Restartable, Target
from jaxcal.solve.starts import solve_from_starts

Row = tuple[Array, dict[str, Array]]  # one replication's status and results

DATA_STREAM = 2**31  # folded into a replication's key, which keeps its data apart from its draws
# Folded into a replication's key. A user's `generate` is unlikely to fold in the same.
_X_STREAM, _PRIOR_STREAM = 2**31 + 1, 2**31 + 2


class Generated(NamedTuple):
    y: Any
    x: PyTree = None
    weights: Any = None
    left_censored: Any = None
    right_censored: Any = None
    clusters: Any = None

    @property
    def has_sampling(self) -> bool:
        parts = self.weights, self.left_censored, self.right_censored, self.clusters
        return any(part is not None for part in parts)


class Design(NamedTuple):
    """What all replications share: where their data come from, and what they measure."""

    generate: KeyedCode | None
    truth: AnyArray  # all parameters as one vector, or None
    seed: np.uint32
    noise: np.ndarray | None  # in a study of fits: standard deviations, or None for `sigma`
    cube: np.ndarray | None  # the extra starts
    targets: Sequence[Target]

    def generated(self, number: Array) -> Generated:
        """What `generate` makes for a replication; nothing in a study without it."""
        if self.generate is None:
            return Generated(y=None)
        return call_generate(self.generate.code, data_key(self.seed, number))

    def estimate(self, problem: Restartable, effort: Effort) -> Row:
        """Solve one replication, and measure each target at its estimate."""
        solution = solve_from_starts(problem, self.cube, effort)
        results = {"value": solution.theta, "stderr": standard_errors(solution)}
        results["dof"] = degrees_of_freedom(solution)
        for i, target in enumerate(self.targets):
            results[f"value{i}"], results[f"stderr{i}"] = target.measure(problem, solution)
        return solution.status, jax.tree.map(jnp.asarray, results)

    def under(self, conditions: PyTree) -> Design:
        return trees.with_each(self, Feature, lambda own: own._replace(overrides=conditions))


class Own(NamedTuple):
    """A replication's number, and what the host draws for it of laws that the device cannot."""

    number: AnyArray
    stored: PyTree = None  # as in `Draws`
    stored_probe: PyTree = None
    observed: PyTree = None  # the inputs behind the observations

    def draws(self, like: Draws, seed: np.uint32) -> Draws:
        stream = jnp.stack([seed, self.number + 1])
        stored, probe = self.stored, self.stored_probe
        return dataclasses.replace(like, stream=stream, stored=stored, stored_probe=probe)


def numbered(span: Span) -> Own:
    return Own(span.numbers())


def drawn_on_host(inputs: Inputs, plan: Plan, seed: int, n: int, span: Span) -> Own:
    """With the host's part of each replication's draws, and of the inputs behind `n` observations."""

    def one(number: int) -> Own:
        draws = make_draws(inputs, plan, seed, number + 1)
        observed = inputs.host_part(n, (seed, number + 1, DATA_STREAM)) if n else None
        return Own(np.uint32(number), draws.stored, draws.stored_probe, observed)

    each = [one(number) for number in range(span.begin, span.end)]
    each += each[-1:] * (span.size - len(each))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each)


def fit_replication(problem: LeastSquares, design: Design, own: Own, effort: Effort) -> Row:
    return design.estimate(_with_data(problem, design, own.number), effort)


def regression_replication(
    problem: RegressionProblem, design: Design, own: Own, effort: Effort
) -> Row:
    """Predictions come from new draws of the inputs' law."""
    draws = own.draws(problem.simulation.draws, design.seed)
    return fit_replication(problem.with_draws(draws.held()), design, own, effort)


def recorded_replication(
    problem: RegressionProblem, design: Design, own: Own, effort: Effort
) -> Row:
    """Predictions come from the replication's recorded inputs, whose row numbers are the draws."""
    problem = _with_data(problem, design, own.number)
    rows = problem.simulation.draws
    stored, probe = (trees.take(problem.x, part) for part in (rows.stored, rows.stored_probe))
    draws = dataclasses.replace(rows, stored=stored, stored_probe=probe)
    return design.estimate(problem.with_draws(draws), effort)


def contrast_replication(problem: ContrastProblem, design: Design, own: Own, effort: Effort) -> Row:
    made, conditions = design.generated(own.number), problem.simulation.conditions
    draws = own.draws(problem.simulation.draws, design.seed)
    problem = problem.with_draws(draws.held())
    if made.y is None:
        x = draws.observed(data_key(design.seed, own.number), len(problem.y), own.observed)
        made = Generated(y=_simulated_sample(problem, design, x))
    elif made.x is not None and conditions:
        design = design.under({name: made.x[name] for name in conditions})
    problem = with_sample(problem, made)
    y, sampling = problem.y, with_generated(problem.sampling, made._asdict())
    if sampling.weights is not None:  # an observation without weight may be missing
        y = Weighted(y, sampling.weights).counted_y
    problem = dataclasses.replace(problem, y=y, sampling=sampling)
    if sampling.weights is not None and conditions:
        design = design.under(recorded_in_turn(problem))
    return design.estimate(problem, effort)


def with_sample(problem: ContrastProblem, made: Generated) -> ContrastProblem:
    """With a replication's observations, and any conditions that it has made for their groups."""
    simulation = problem.simulation
    if made.x is not None and simulation.conditions:
        old = simulation.conditions
        new = {name: made.x[name] for name in old}
        conditions = jax.tree.map(lambda rows, own: with_rows(rows, problem.group, own), old, new)
        simulation = dataclasses.replace(simulation, conditions=conditions)
    return dataclasses.replace(problem, simulation=simulation, y=made.y.reshape(problem.y.shape))


def _simulated_sample(problem: ContrastProblem, design: Design, x: PyTree) -> Array:
    simulation = problem.simulation
    if simulation.conditions:
        x = {**x, **trees.take(simulation.conditions, problem.group)}
    y = simulation.outputs(x, design.truth)
    return y if problem.resolution is None else rounded(y, problem.resolution)


def _with_data(problem: AnyFit, design: Design, number: Array) -> AnyFit:
    """The problem with the data of one replication."""
    made, key = design.generated(number), data_key(design.seed, number)
    given = problem.arrays()
    arrays = {} if made.x is None else {"x": made.x}
    for name in Censoring._fields:
        if (mask := getattr(made, name)) is not None:
            arrays[name] = mask.reshape(given[name].shape)
    if made.clusters is not None:
        shape = aligned(made.clusters.shape, problem.y.shape, "clusters")
        arrays["clusters"] = jnp.broadcast_to(made.clusters.reshape(shape), problem.y.shape)
    if made.weights is not None:
        arrays["noise"] = made.weights.reshape(given["noise"].shape)
    y = _noisy_curve(problem, design, key) if made.y is None else made.y
    arrays["y"] = jnp.where(jnp.isnan(problem.y), jnp.nan, y) if problem.omit else y
    if problem.input_noise is not None and made.y is None:
        arrays["x"] = problem.input_noise.sample(jax.random.fold_in(key, _X_STREAM), problem.x)
    if problem.prior is not None and design.truth is not None:
        truth = problem.model.free_part(design.truth)
        prior = problem.prior.redrawn(jax.random.fold_in(key, _PRIOR_STREAM), truth)
        arrays["prior_mean"] = prior.mean
    return problem.with_arrays(arrays)


def _noisy_curve(problem: LeastSquares, design: Design, key: Array) -> Array:
    curve, observed = problem.flat(problem.model(problem.x, design.truth)), problem.observed
    if design.noise is None:
        return problem.family.sample(key, observed, curve).reshape(observed.shape)
    standard = Gaussian().sample(key, observed, jnp.zeros_like(curve))
    return curve.reshape(observed.shape) + design.noise * standard.reshape(observed.shape)


def data_key(seed: Array | np.uint32, number: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number + 1), DATA_STREAM)


def call_generate(generate: Callable[[Array], Any], key: Array) -> Generated:
    made = generate(key)
    if isinstance(made, Mapping):
        if "y" not in made or not made.keys() <= set(Generated._fields):
            raise ValueError(
                f"generate returns a dict of {', '.join(map(str, made))}. It needs y, and may have "
                "x, weights, left_censored, right_censored and clusters."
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
        **{
            name: jnp.asarray(made[name])
            for name in made.keys() - {"y", "x", "weights"}
            if made[name] is not None
        },
    )
