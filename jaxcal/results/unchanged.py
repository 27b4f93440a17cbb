"""Binding a result's code again, and refusing code that no longer gives the result's values."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcal.core.arrays import one_row
from jaxcal.core.black_box import BlackBox
from jaxcal.core.model import Model
from jaxcal.core.runs import Runs
from jaxcal.core.solution import Solution
from jaxcal.fitting.families.likelihood import Likelihood
from jaxcal.fitting.problem import AnyFit, LeastSquares
from jaxcal.fitting.terms import Weighting
from jaxcal.fitting.weights import Covariance, Weights
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.binding import bind
from jaxcal.runtime.fingerprint import fingerprint, is_complete
from jaxcal.runtime.programs import run
from jaxcal.simulation.outputs import value_at
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

CHANGED = (
    "The model no longer gives the values that it gave for this result. It may be another model, or "
    "a value that it reads may have changed. Restore it, or estimate again. In a loop, bind the "
    "loop's variable with functools.partial or a default argument."
)
_BLACK_BOX_DRAWS = 16  # that a simulator is checked on, where each one costs a call


def bind_again(problem: AnyFit, function: Callable[..., Any], vector: np.ndarray) -> AnyFit:
    """The problem with `function`, as it is now, for its model. Its values are not checked."""
    then = problem.model
    x = one_row(problem.x, len(problem.y), "x") if then.each_draw else problem.x
    now = bind(function, then.parameters, x, vector, then.dtype, then.each_draw)
    return dataclasses.replace(problem, model=now.labelled(then.labels))


def bind_and_check(
    problem: AnyFit, function: Callable[..., Any], solution: Solution, vector: np.ndarray
) -> AnyFit:
    """As `bind_again`, but raise unless the model still gives the fitted values."""
    rebound = bind_again(problem, function, vector)
    if may_differ(rebound.model, problem.model):
        _check_curve(rebound, solution, vector)
    return rebound


def may_differ(now: Model, then: Model) -> bool:
    """False only if the two are known to be the same program."""
    return now.is_black_box or now.key != then.key or not is_complete(now.key)


def same_values(now: np.ndarray, then: np.ndarray, dtype: str) -> bool:
    """Whether two evaluations of a model agree, allowing for another compiler's rounding."""
    finite = np.isfinite(then)
    tolerance = 10 * np.sqrt(np.finfo(dtype).eps) * np.abs(then[finite]).max(initial=0)
    return now.size in (1, then.size) and bool((np.abs(now - then)[finite] <= tolerance).all())


def _check_curve(problem: LeastSquares, solution: Solution, vector: np.ndarray) -> None:
    """Raise unless the model still gives the fitted values."""
    model, details = problem.model, solution.details
    then = details.curve.fitted
    now = run(operator.call, model.dtype, model, problem.x, vector).ravel()
    is_matrix = isinstance(problem.family.weights, Covariance)  # slow to factor again
    # A black box may repeat itself only to the tolerance of a solver inside it.
    is_exact = is_matrix or not model.is_black_box
    if now.size not in (1, then.size) or (is_exact and not same_values(now, then, model.dtype)):
        raise ValueError(CHANGED)
    if is_matrix:
        return
    # On a large offset or in a faint tail, a change that is small beside the largest value matters.
    white, finite = problem.whitener(details.weighting), np.isfinite(then)
    with np.errstate(all="ignore"):
        parts = np.where(finite, [now - then, problem.observed.y - then, then], 0)
        change, residuals, size = np.linalg.norm(white(parts), axis=1)
    terms = np.linalg.norm(solution.scale * solution.theta)
    rounding = 1e3 * np.finfo(model.dtype).eps * (size + terms)
    if np.isnan(change) or change > 0.1 * residuals / np.sqrt(then.size) + rounding:
        raise ValueError(CHANGED)


def check_family(problem: LeastSquares, solution: Solution) -> None:
    """Raise unless the user's function of weights, or own family, still gives the fit's values."""
    details, dtype = solution.details, problem.model.dtype
    fitted, used = details.curve.fitted, np.isfinite(problem.y).ravel()
    if problem.family.law is None:
        subject, same = "weights function", True
        weights = run(Weights.at, dtype, problem.family.weights, fitted.reshape(problem.y.shape))
    else:
        weights, loglik = run(_of_own_family, dtype, problem, fitted)
        subject = "family"
        is_joint = details.joint_rank is not None
        same = is_joint or bool(np.isclose(loglik, details.loglik, 1e-4, 1e-2))
    # The stored weights are those of the last round, a little short of the fixed point.
    if not (same and np.allclose(weights[used], details.weighting.weights[used], 1e-2, 0)):
        raise ValueError(CHANGED.replace("model", subject))


def _of_own_family(problem: LeastSquares, fitted: Array) -> tuple[Array, Array]:
    family, observed = problem.family, problem.observed
    assert isinstance(family, Likelihood)
    weighting = family.weights_at(observed, Weighting(), fitted)
    return weighting.weights, family.log_likelihood(observed, fitted, None)


def check_contrast(problem: ContrastProblem, solution: Solution) -> None:
    """Raise unless the objective still has its value at the estimate."""
    value = run(value_at, problem.model.dtype, problem, solution)
    # The objective may be zero, and one standard error raises it by about ½.
    tolerance = 10 * np.sqrt(np.finfo(problem.model.dtype).eps)
    if not np.isclose(value, solution.value, tolerance, tolerance, equal_nan=True):
        raise ValueError(CHANGED)


def check_outputs(simulation: Simulation, vector: np.ndarray, stored: np.ndarray) -> None:
    """Raise unless each output that the check of fit kept is its draw's, under some condition."""
    dtype = simulation.model.dtype
    probe = run(_probe, dtype, simulation, vector)
    stored = stored[: probe.shape[1]]
    probe = probe[:, : len(stored)]
    nearest = np.nan_to_num(np.abs(probe - stored), nan=np.inf).sum(axis=2).argmin(axis=0)
    found = probe[nearest, np.arange(len(stored))]
    if not all(same_values(now, then, dtype) for now, then in zip(found.T, stored.T, strict=True)):
        raise ValueError(CHANGED)


@contextlib.contextmanager
def remembering(simulator: Callable[..., Any], runs: Runs, dtype: str) -> Iterator[None]:
    """A context in which a black box is not run at any point of `runs`, and adds to them.

    To see that it has changed takes a few repeated runs. They are made only before new ones, or if a
    value that the function reads is no longer the same.
    """
    if not isinstance(simulator, BlackBox):
        yield
        return
    witness = runs.witness

    def check() -> None:
        if witness and not same_values(simulator.run_again(witness), witness.outputs, dtype):
            raise ValueError(CHANGED)

    before = _values_read(simulator.function, runs.unwatched, dtype)
    is_suspect = any(before.get(name) != key for name, key in runs.watched.items())
    if is_suspect:
        check()
    with simulator.in_use(runs, None if is_suspect else check):
        yield
    after = _values_read(simulator.function, runs.unwatched, dtype)
    runs.watched = {name: key for name, key in after.items() if before.get(name) == key}
    runs.unwatched |= after.keys() - runs.watched.keys()


def _values_read(
    function: Callable[..., Any], skipped: set[str], dtype: str
) -> dict[str, Hashable]:
    """A key for the function as a whole, and for each of its variables or its object's attributes."""
    values = {"": function, **getattr(getattr(function, "__self__", function), "__dict__", {})}
    with contextlib.suppress(TypeError, ValueError):  # not a function, or with an empty cell
        found = inspect.getclosurevars(function)
        values |= {**found.globals, **found.nonlocals}
    names = values.keys() - skipped
    return {name: fingerprint(values[name], None, None, dtype).key for name in names}


def _probe(simulation: Simulation, vector: Array) -> Array:
    def outputs(x: PyTree) -> Array:
        if simulation.model.is_black_box:
            x = jax.tree.map(lambda leaf: leaf[:_BLACK_BOX_DRAWS], x)
        return simulation.outputs(x, vector)

    return simulation.on_probe(outputs)
