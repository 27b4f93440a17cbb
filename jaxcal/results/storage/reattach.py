"""Giving a loaded result its code back, once that is seen to reproduce it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcal.contrasts import Regression
from jaxcal.core.arrays import as_tree
from jaxcal.core.model import Model, in_use
from jaxcal.core.parameters import Node, Parameters, read_start
from jaxcal.fitting.noise import repinned
from jaxcal.fitting.problem import LeastSquares
from jaxcal.results.calibration import Calibration
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.grid import StudyGrid
from jaxcal.results.storage.problems import AbsentContrast, write_contrast
from jaxcal.results.study import Study
from jaxcal.results.unchanged import check_outputs, check_weights
from jaxcal.runtime.binding import bind
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.programs import run
from jaxcal.simulation import outputs
from jaxcal.simulation.build import pin_contrast, read_contrast
from jaxcal.simulation.draws.inputs import read_inputs
from jaxcal.simulation.planning import repin_sampler, with_draws
from jaxcal.simulation.simulation import Simulation

_ADVICE = {
    "model": "Pass the one that it was estimated with, and restore any values that it reads. If "
    "start or x were built of your own classes, pass them too, as start= and x=.",
    "simulator, with these inputs,": "Pass those that it was calibrated with, and restore any "
    "values that they read. If start or inputs were built of your own classes, pass them too. A "
    "release of SciPy or JAX that draws other random numbers has this effect as well.",
}


class Code(NamedTuple):
    model: Any
    weights: Any
    inputs: Any
    contrast: Any
    start: Any
    x: Any


def reattached(result: Any, code: Code) -> Any:
    if code.model is not None and not callable(code.model):
        raise TypeError(f"model must be a function, not {type(code.model).__name__}.")
    for name in ("weights", "inputs", "contrast", "start", "x"):
        if getattr(code, name) is not None and not _has_use_for(result, name):
            raise ValueError(f"The saved {type(result).__name__} has no use for {name}=.")
    if isinstance(result, Study):
        return replace(
            result, _parameters=_restructured(result._parameters, code.start, by_name=True)
        )
    if isinstance(result, StudyGrid):
        cells = {labels: reattached(study, code) for labels, study in result.cells.items()}
        return replace(result, cells=cells)
    with in_use(code.model):
        if isinstance(result, Fit):
            return _fit(result, code)
        if isinstance(result, Fits):
            return _fits(result, code)
        return _calibration(result, code) if isinstance(result, Calibration) else result


def _has_use_for(result: Any, name: str) -> bool:
    problem = getattr(result, "_problem", None)
    if name == "weights":
        return isinstance(problem, LeastSquares) and problem.noise.form.function is not None
    if name == "x":
        return isinstance(problem, LeastSquares)
    if name == "start":
        return hasattr(result, "names") or isinstance(result, StudyGrid)
    return isinstance(result, Calibration)


def _fit(fit: Fit, code: Code) -> Fit:
    fit = replace(fit, _problem=_least_squares(fit._problem, code))
    if code.weights is not None and fit.converged:
        with _reproducing("weights function"):
            check_weights(fit._problem, fit._solution)
    if code.model is None:
        return fit
    with _reproducing("model"):
        return replace(fit, _problem=fit._with_model())


def _fits(fits: Fits, code: Code) -> Fits:
    problem, own = _least_squares(fits._problem, code), dict(fits._rows.own)
    if "x" in own:
        own["x"] = _in_classes_of(code.x, own["x"])
    if code.model is not None:
        with _reproducing("model"):
            model = problem.model
            model = bind(code.model, model.parameters, problem.x, problem.start, model.dtype)
        problem = replace(problem, model=model.labelled(problem.model.labels))
    fits = replace(fits, _problem=problem, _rows=replace(fits._rows, problem=problem, own=own))
    lacks_weights = problem.noise.form.function is not None and code.weights is None
    if code.model is not None and fits.converged.any() and not lacks_weights:
        with _reproducing("model" if code.weights is None else "model or weights function"):
            fits[int(np.argmax(fits.converged))]  # a row checks itself as it is rebuilt
    return fits


def _least_squares(problem: LeastSquares, code: Code) -> LeastSquares:
    noise = problem.noise
    if code.weights is not None:
        if not callable(code.weights):
            raise TypeError("weights must be the function of the fitted values that the fit had.")
        noise = replace(noise, form=noise.form._replace(function=KeyedCode(code.weights, None)))
        noise = repinned(noise, problem.y, problem.model.dtype)
    x = _in_classes_of(code.x, problem.x)
    return replace(problem, model=_unbound(problem.model, code), x=x, noise=noise)


def _calibration(result: Calibration, code: Code) -> Calibration:
    problem, contrast, inputs = result._problem, result.contrast, result._inputs
    simulation = replace(result._simulation, model=_unbound(result._simulation.model, code))
    regression = isinstance(contrast, Regression)
    is_code = isinstance(contrast, AbsentContrast)  # a built-in one is checked by its record
    if code.contrast is not None and not is_code:
        if write_contrast(code.contrast) != write_contrast(contrast):
            raise ValueError(f"The result was calibrated with {contrast!r}, not {code.contrast!r}.")
    elif code.contrast is not None:
        contrast, model = code.contrast, simulation.model
        pinned = pin_contrast(read_contrast(contrast), model.traits.shape, model.dtype)  # type: ignore[arg-type]
        problem = replace(problem, contrast=pinned)
    if regression:
        recorded: Any = jax.tree.structure(problem.x)
        if recorded == jax.tree.structure(inputs.tree):
            inputs = replace(inputs, tree=_in_classes_of(code.x, inputs.tree))
        problem = _least_squares(problem, code)
        contrast = Regression(problem.x)
    if code.inputs is not None:
        inputs = replace(read_inputs(code.inputs), allowed=inputs.tabulated)
        if (inputs.sampler is None) != (simulation.draws.plan.sampler is None):
            had = "distributions or arrays" if inputs.sampler else "a sampler"
            raise ValueError(f"inputs must be those that the result was calibrated with: {had}.")

    def rebuilt(simulation: Simulation) -> Calibration:
        own = problem if regression else replace(problem, simulation=simulation)
        return replace(
            result, _problem=own, contrast=contrast, _simulation=simulation, _inputs=inputs
        )

    result = rebuilt(simulation)
    if code.model is None:
        return result
    if regression:
        with _reproducing("model"):
            problem = result._live()
    if inputs.sampler is None and inputs.tree is None:
        return rebuilt(simulation)
    with _reproducing("simulator, with these inputs,"):
        result = rebuilt(_with_draws(result, spread=not regression))
        check_outputs(result._simulation, result._theta, result.check.outputs)
    if is_code and code.contrast is not None:
        with _reproducing("contrast"):
            dtype, solution = simulation.model.dtype, result._solution
            value = run(outputs.value_at, dtype, result._problem, solution)
            # The objective may be zero, and one standard error raises it by about ½.
            slack = 100 * np.sqrt(np.finfo(dtype).eps)
            _require(np.isclose(value, solution.value, slack, slack, equal_nan=True))
    return result


def _with_draws(result: Calibration, spread: bool) -> Simulation:
    """The stored plan keeps its blocks, so these are the same draws on any number of devices."""
    model = result._bound()
    simulation = repin_sampler(replace(result._simulation, model=model), result._inputs)
    plan = simulation.draws.plan._replace(width=model.traits.input_size)
    simulation = replace(simulation, draws=replace(simulation.draws, plan=plan))
    return with_draws(simulation, result._inputs, spread)


def _unbound(model: Model, code: Code) -> Model:
    function = code.model if model.function is None else model.function
    return replace(model, function=function, parameters=_restructured(model.parameters, code.start))


def _restructured(parameters: Parameters, start: Any, by_name: bool = False) -> Parameters:
    """`parameters` in the user's own classes, which `start` shows."""
    if start is None:
        return parameters
    for batched in (False, True):
        with contextlib.suppress(ValueError):
            own = read_start(start, None, batched=batched)[0]
            tree = own.tree
            if _layout(tree) == _layout(parameters.tree):
                return replace(parameters, tree=tree)
            # A checkpoint of format 1 has the names alone, in the order of `start`.
            keys = parameters.tree.keys or parameters.names
            as_vector = tree == Node("array", (len(parameters.names),))
            if by_name and keys == parameters.names and (as_vector or own.names == keys):
                return replace(parameters, tree=tree)
    raise ValueError(
        f"start must have the structure and order of the original, whose parameters are "
        f"{', '.join(parameters.names[:20])}."
    )


def _layout(node: Any) -> Any:
    return node.kind, node.shape, list(map(str, node.keys)), list(map(_layout, node.children))


def _in_classes_of(given: Any, stored: Any) -> Any:
    if given is None:
        return stored
    structure: Any = jax.tree.structure(as_tree(given, "x"))
    leaves = jax.tree.leaves(stored)
    if structure.num_leaves != len(leaves):
        raise ValueError(
            f"x has {structure.num_leaves} arrays, but the original had {len(leaves)}."
        )
    return structure.unflatten(leaves)


def _require(agrees: Any) -> None:
    if not agrees:
        raise ValueError("Its values differ from the stored ones.")


@contextlib.contextmanager
def _reproducing(subject: str) -> Iterator[None]:
    """Other code may fail on this result's inputs as well as differ, and both mean the same."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        advice = _ADVICE.get(subject, "Pass the one that it was estimated with.")
        raise ValueError(f"This {subject} does not reproduce the saved result. {advice}") from error
