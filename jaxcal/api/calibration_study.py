"""From the arguments of `study_calibration` to a batch of replications."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcal.api.preparing import Prepared, StudyArguments, with_stand_ins
from jaxcal.api.replications import (
    Generated,
    Own,
    contrast_replication,
    drawn_on_host,
    fit_replication,
    numbered,
    recorded_replication,
    regression_replication,
    with_sample,
)
from jaxcal.contrasts import Exceedance, Regression
from jaxcal.core.arrays import as_array, as_count
from jaxcal.core.model import in_use
from jaxcal.core.observations import complete_rows
from jaxcal.core.options import read_options
from jaxcal.core.parameters import read_start
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree
from jaxcal.regression import build_regression
from jaxcal.results.study import Predicted
from jaxcal.runtime.columns import Span
from jaxcal.simulation import features
from jaxcal.simulation.build import (
    CalibrateOptions,
    bind_simulator,
    build_calibration,
    read_contrast,
)
from jaxcal.simulation.draws.blocks import make_draws
from jaxcal.simulation.draws.inputs import Inputs, read_inputs
from jaxcal.simulation.features import pin_quantity, recorded_in_turn
from jaxcal.simulation.jumps.detection import feature_kind, study_allowing_for_jumps, study_places
from jaxcal.simulation.misfit import follows_quantiles, warped_for_study
from jaxcal.simulation.planning import for_any_m
from jaxcal.simulation.problem import ContrastProblem, Simulating
from jaxcal.simulation.rare.planning import for_study
from jaxcal.simulation.resolution import given_steps, read_steps
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.sampling.read import first_sampling, read_conditions, with_strata
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.problem import Target


def prepare_calibration(
    simulator: Callable[..., Any], n: int, predict: Any, options: dict[str, Any], **shared: Any
) -> Prepared:
    """`shared` are the other `StudyArguments`."""
    generate = shared["generate"]
    settings = read_options(CalibrateOptions, options, "study_calibration")
    n = as_count(n, "n", least=2)
    is_regression = isinstance(read_contrast(settings.contrast), Regression)
    if settings.inputs is not None or not is_regression:
        inputs = read_inputs(settings.inputs, settings.draws)
        settings = dataclasses.replace(settings, inputs=inputs)
        if inputs.ready:
            raise ValueError(
                "inputs holds ready arrays, but each replication needs draws of its own. Give "
                "scipy.stats distributions, or a function sampler(key, size)."
            )
    if generate is None and is_regression:
        raise ValueError(
            "A study of Regression needs generate=, which adds the noise that it fits."
        )
    with in_use(simulator):
        study = StudyArguments(simulator, settings, **shared)
        made, conditions = study.stand_in, read_conditions(settings.conditions, n)
        if generate is None:
            parameters, vector = read_start(study.start, simulator)
            model = bind_simulator(
                simulator, parameters, vector, settings.inputs, conditions, settings.dtype
            )
            made = Generated(y=np.zeros((n, *model.traits.shape)))
        _check_data(made, conditions, n)
        first = study.first if made.has_sampling else made
        sampling = first_sampling(settings, first._asdict())
        if is_regression:
            return _by_regression(study, predict)
        return _by_contrast(study, made.y, conditions, sampling, predict)


def _by_contrast(
    study: StudyArguments, y: np.ndarray, conditions: PyTree, sampling: Sampling, predict: object
) -> Prepared:
    """`y` stands in for a sample, and `sampling` is that of the first."""
    options, generate, x = study.options, study.generate, study.stand_in.x
    contrast: Any = read_contrast(options.contrast)
    contrast.check_shape(len(y), y[0].size)
    problem, inputs = build_calibration(
        study.function, y, conditions, study.start, options, sampling, apart=x is not None
    )
    if generate is None:
        steps = given_steps(options.resolution, options.contrast, problem.y.shape[1])
        problem = dataclasses.replace(problem, resolution=steps, sampling=sampling)
    else:
        problem = _like_first_sample(problem, study.first, sampling, options)
    truth = study.true_vector(problem)
    quantities, predictions = _read_predict(predict, problem.simulation)
    if generate is not None and follows_quantiles(contrast):
        guess = problem.start if truth is None else truth
        first = with_sample(problem, study.first)
        problem = warped_for_study(problem, first, inputs, guess, options.step_limit)
    first_y = None if generate is None else lambda: study.first.y
    problem = study_allowing_for_jumps(problem, inputs, truth, first_y)

    overrides = recorded_in_turn(problem) if conditions else None
    targets = _targets(study, problem, inputs, overrides, quantities, predictions)
    items = _items(problem.simulation, inputs, options.seed, len(y) if generate is None else 0)
    problem = dataclasses.replace(problem, detailed=False)
    if options.optimizer is None:
        probe = max(problem.pilot_draws, features.PILOT_DRAWS if quantities else 0)
        size = contrast.summary_size(*problem.y.shape)
        problem = problem.with_draws(for_any_m(problem.simulation, probe, size))
    return study.prepared(contrast_replication, problem, targets, predictions, items)


def _by_regression(study: StudyArguments, predict: object) -> Prepared:
    made = study.stand_in
    options = with_stand_ins(study.options, made)
    x = options.contrast.x if made.x is None else made.x
    problem, inputs = build_regression(
        study.function, x, made.y, study.start, options, is_observed=False
    )
    problem = dataclasses.replace(problem, detailed=False)
    quantities, predictions = _read_predict(predict, problem.simulation)
    if not quantities:
        return study.prepared(fit_replication, problem.least_squares)

    targets = _targets(study, problem, inputs, None, quantities, predictions)
    if not inputs.ready:
        items = _items(problem.simulation, inputs, options.seed, 0)
        return study.prepared(regression_replication, problem, targets, predictions, items)
    if options.weights is not None:
        raise ValueError(
            "With weights, a study of Regression cannot predict from the recorded inputs. Give "
            "inputs=, their law in the population."
        )
    complete = complete_rows(problem.y)
    rows = Inputs(None, np.flatnonzero(complete))
    problem = problem.with_draws(make_draws(rows, problem.simulation.draws.plan, options.seed))
    return study.prepared(recorded_replication, problem, targets, predictions)


def _targets(
    study: StudyArguments,
    problem: Simulating,
    inputs: Inputs,
    overrides: PyTree,
    quantities: list[Any],
    predictions: tuple[Predicted, ...],
) -> list[Target]:
    """What each replication measures, with differences or a search for rare events if need be."""
    simulation, truth = problem.simulation, study.true_vector(problem)
    places = study_places(problem.start, truth)
    targets: list[Target] = []
    for quantity, predicted in zip(quantities, predictions, strict=True):
        kind = feature_kind(problem, simulation, inputs, quantity, places)
        feature = kind(quantity, overrides)
        sample = study.first.y if truth is None else None
        vector = places[-1].vector
        targets.append(for_study(feature, simulation, inputs, vector, predicted.truth, sample))
    return targets


def _check_data(made: Generated, conditions: PyTree, n: int) -> None:
    if made.y.shape[:1] != (n,):
        raise ValueError(f"generate returns y of shape {made.y.shape}, but n is {n}.")
    if made.x is None and not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(conditions)):
        raise ValueError("conditions has values that are not finite. Drop those rows, and lower n.")


def _items(simulation: Simulation, inputs: Inputs, seed: int, n: int) -> Callable[[Span], Own]:
    if not simulation.draws.from_host:
        return numbered
    return functools.partial(drawn_on_host, inputs, simulation.draws.plan, seed, n)


def _like_first_sample(
    problem: ContrastProblem, made: Generated, sampling: Sampling, options: CalibrateOptions
) -> ContrastProblem:
    """With the strata and the rounding of the first generated sample, which stands for all."""
    first = with_sample(problem, made)
    exact = sampling.is_exact(first.y) & np.isfinite(first.y).all(axis=1, keepdims=True)
    steps = read_steps(options.resolution, options.contrast, first.y, first.group, exact)
    sampling = with_strata(sampling, first.y, trees.take(first.simulation.conditions, first.group))
    return dataclasses.replace(problem, resolution=steps, sampling=sampling)


def _read_predict(
    predict: object, simulation: Simulation
) -> tuple[list[Any], tuple[Predicted, ...]]:
    """Each quantity, pinned, and what the study records of it."""
    if predict is not None and not isinstance(predict, Mapping):
        raise TypeError("predict must be a dict, {name: (quantity, true_value)}.")
    quantities, predictions, m = [], [], simulation.draws.plan.m
    for name, entry in (predict or {}).items():
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise TypeError(
                f"predict[{name!r}] must be (quantity, true_value); the value may be None."
            )
        quantity, truth = entry
        quantities.append(pin_quantity(quantity, simulation.model))
        if truth is not None:
            truth = as_array(truth, f"predict[{name!r}]")
            shape = quantity.shape(simulation.model.traits.shape)
            if truth.size != 1 and truth.shape != shape[len(shape) - truth.ndim :]:
                raise ValueError(
                    f"predict[{name!r}]: the true value has shape {truth.shape}, but {quantity!r} "
                    f"has shape {shape}."
                )
        predictions.append(Predicted(str(name), truth, isinstance(quantity, Exceedance), m))
    return quantities, tuple(predictions)
