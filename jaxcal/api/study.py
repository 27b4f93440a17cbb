"""Simulation studies: estimate again and again, from data whose truth is known."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.api.calibrate import build_regression
from jaxcal.api.fit_many import warn_of_failures, warn_of_open
from jaxcal.api.replications import (
    Design,
    fresh_draws,
    read_generate,
    read_study_noise,
    replicated,
)
from jaxcal.contrasts import Regression
from jaxcal.core.arrays import as_array, as_count, as_tree
from jaxcal.core.model import in_use
from jaxcal.core.options import check_common, read_options
from jaxcal.core.parameters import Parameters, read_start
from jaxcal.core.protocol import standard_errors
from jaxcal.core.status import Status
from jaxcal.fitting.build import FitOptions, build_fit
from jaxcal.inference.wald import check_level, inside, wald_interval
from jaxcal.results.prediction import Prediction
from jaxcal.results.study import Study
from jaxcal.runtime.batches import Batch, solve_many
from jaxcal.runtime.binding import bind
from jaxcal.simulation.build import (
    CalibrateOptions,
    bind_simulator,
    build_calibration,
    read_conditions,
    read_contrast,
)
from jaxcal.simulation.features import Feature, in_own_units, pin_quantity, recorded_in_turn
from jaxcal.simulation.inputs import read_inputs
from jaxcal.solve.starts import scatter, solve_from_starts
from jaxcal.storage.checkpoint import solve_with_checkpoint

MAX_REPLICATIONS = 10**8


class _Run(NamedTuple):
    replications: int
    level: float
    checkpoint: Any
    progress: bool | None
    options: Any
    max_steps: int


def study_fit(
    model: Callable[..., Any],
    x: Any,
    truth: Any,
    *,
    replications: int,
    noise: Any = None,
    generate: Callable[[Array], Any] | None = None,
    start: Any = None,
    level: float = 0.95,
    checkpoint: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Fit many simulated data sets, and see how often the intervals hold the truth.

    Replication `i` depends on `seed` and `i` alone.

    Args:
        model: As in `fit`.
        x: As in `fit`.
        truth: The parameters behind the data. With `generate`, it is only what the estimates are
            judged against, and may be None.
        replications: The number of data sets.
        noise: The standard deviation of the Gaussian noise that is added to the model at `truth`:
            one number, or one for each observation. By default, `sigma`.
        generate: In place of `noise`, a JAX function of a random key that returns `y`, or `(x, y)`.
        start: Where each fit starts; by default, at `truth`.
        level: The level of the intervals.
        checkpoint: A file that keeps the progress, from which the same call resumes.
        progress: Whether to show a bar; by default, after two seconds.
        **options: Any option of `fit`.

    Examples:
        >>> import jaxcal as jc
        >>> study = jc.study_fit(lambda x, k: k * x, [1, 2, 3], 2.0, noise=0.1, replications=2000)
        >>> bool(0.93 < study.coverage < 0.97)
        True
    """
    settings = read_options(FitOptions, options, "study_fit")
    run = _Run(
        as_count(replications, "replications", most=MAX_REPLICATIONS),
        check_level(level),
        checkpoint,
        progress,
        settings,
        check_common(settings),
    )
    start = _start(truth, start, generate)
    with in_use(model):
        parameters, vector = read_start(start, model)
        true = _true_vector(truth, model, parameters)
        if generate is None:
            traits = bind(model, parameters, as_tree(x, "x"), vector, settings.dtype).traits
            pinned, y = None, np.zeros(traits.shape, complex if traits.is_complex else float)
        elif noise is not None:
            raise ValueError("Give noise, or generate, which makes the data itself; not both.")
        else:
            pinned, made_x, y = read_generate(generate, settings.dtype)
            x = x if made_x is None else made_x
        problem = dataclasses.replace(build_fit(model, x, y, start, settings)[0], detailed=False)
        spread = None if generate else read_study_noise(noise, problem)
        problem = dataclasses.replace(problem, omit=problem.omit or settings.nan_policy == "omit")
        design = Design(pinned, true, spread, np.uint32(settings.seed))
        return _run(problem, design, {}, {}, lambda indices: None, run)


def study_calibration(
    simulator: Callable[..., Any],
    truth: Any,
    *,
    n: int,
    replications: int,
    predict: Mapping[str, tuple[Any, Any]] | None = None,
    generate: Callable[[Array], Any] | None = None,
    start: Any = None,
    level: float = 0.95,
    checkpoint: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Calibrate against many simulated samples, each with simulator draws of its own.

    Args:
        simulator: As in `calibrate`.
        truth: As in `study_fit`.
        n: The number of observations in each sample.
        replications: The number of samples.
        predict: `{name: (quantity, true_value)}`, to record each replication's prediction too.
        generate: In place of the simulator at `truth`, a JAX function of a random key that returns
            `y`, or `(x, y)`, whose `x` serves `Regression` and replaces `conditions`.
        start: As in `study_fit`.
        level: As in `study_fit`.
        checkpoint: As in `study_fit`.
        progress: As in `study_fit`.
        **options: Any option of `calibrate`. `inputs` cannot hold ready arrays.
    """
    settings = read_options(CalibrateOptions, options, "study_calibration")
    max_steps = check_common(settings, settings.default_steps)
    run = _Run(
        as_count(replications, "replications", most=MAX_REPLICATIONS),
        check_level(level),
        checkpoint,
        progress,
        settings,
        max_steps,
    )
    start, n, contrast = (
        _start(truth, start, generate),
        as_count(n, "n", least=2),
        read_contrast(settings.contrast),
    )
    if (settings.inputs is not None or not isinstance(contrast, Regression)) and read_inputs(
        settings.inputs
    ).ready:
        raise ValueError(
            "inputs holds ready arrays, but each replication needs draws of its own. Give "
            "scipy.stats distributions, or a function sampler(key, size)."
        )
    with in_use(simulator):
        parameters, vector = read_start(start, simulator)
        true, recorded = (
            _true_vector(truth, simulator, parameters),
            read_conditions(settings.conditions, n),
        )
        pinned = x = None
        if generate is not None:
            pinned, x, y = read_generate(generate, settings.dtype)
            if y.shape[:1] != (n,):
                raise ValueError(f"generate returns y of shape {y.shape}, but n is {n}.")
        elif isinstance(contrast, Regression):
            raise ValueError(
                "A study of Regression needs generate=, which adds the noise that it fits."
            )
        else:
            model = bind_simulator(
                simulator,
                parameters,
                vector,
                read_inputs(settings.inputs),
                recorded,
                settings.dtype,
            )
            y = np.zeros((n, *model.traits.shape))
        problem: Any
        if isinstance(contrast, Regression):
            problem, own, inputs = build_regression(
                simulator, contrast.x if x is None else x, y, start, settings
            )
            simulation, overrides = own, None
        else:
            contrast.check_shape(n, y[0].size)
            problem, inputs = build_calibration(
                simulator, y, recorded, start, settings, None, apart=x is not None
            )
            simulation, own = problem.simulation, None
            overrides = recorded_in_turn(problem) if recorded else None
        problem = dataclasses.replace(problem, detailed=False)
        targets, truths = {}, {}
        for name, entry in (predict or {}).items():
            if not isinstance(entry, tuple | list) or len(entry) != 2:
                raise TypeError(
                    f"predict[{name!r}] must be (quantity, true_value); the value may be None."
                )
            targets[str(name)] = Feature(pin_quantity(entry[0], simulation.model), overrides, own)
            truths[str(name)] = (
                None if entry[1] is None else as_array(entry[1], f"predict[{name!r}]")
            )
        needs_draws = own is None or (targets and not inputs.ready)
        items = functools.partial(
            fresh_draws, inputs, simulation.draws.plan, settings.seed, 0 if generate else n
        )
        design = Design(pinned, true, None, np.uint32(settings.seed))
        return _run(
            problem, design, targets, truths, items if needs_draws else lambda indices: None, run
        )


def _start(truth: Any, start: Any, generate: Any) -> Any:
    if truth is None and (start is None or generate is None):
        raise ValueError("truth may be None only where both generate and start are given.")
    return truth if start is None else start


def _true_vector(
    truth: Any, function: Callable[..., Any], parameters: Parameters
) -> np.ndarray | None:
    if truth is None:
        return None
    own, vector = read_start(truth, function, "truth")
    if set(own.names) != set(parameters.names):
        raise ValueError(f"truth has the parameters {own.names}, but start has {parameters.names}.")
    return vector[[own.names.index(name) for name in parameters.names]]


def _replication(
    problem: Any, shared: Any, item: Any, max_steps: Array
) -> tuple[Array, dict[str, Array]]:
    design, cube, targets = shared
    problem, targets = replicated(problem, design, targets, *item)
    solution = solve_from_starts(problem, cube, max_steps)
    results = {"value": solution.theta, "stderr": standard_errors(solution), "dof": solution.dof}
    for i, target in enumerate(targets):
        results[f"value{i}"], results[f"stderr{i}"] = target.measure(problem, solution)
    return solution.status, jax.tree.map(jnp.asarray, results)


def _run(
    problem: Any,
    design: Design,
    targets: dict[str, Feature],
    truths: dict[str, Any],
    draws: Callable[[np.ndarray], Any],
    run: _Run,
) -> Study:
    parameters, options = problem.model.parameters, run.options
    cube = scatter(options.starts, len(parameters.free), options.seed)

    def items(indices: np.ndarray) -> Any:
        return indices.astype(np.uint32), draws(indices)

    shared = design, cube, list(targets.values())
    batch = Batch(
        _replication, problem, shared, items, run.replications, run.max_steps, cube is None
    )
    if run.checkpoint is None:
        status, results = solve_many(batch, run.progress, "replications")
    else:
        status, results = solve_with_checkpoint(
            batch,
            run.checkpoint,
            _settings(problem, design, truths, run),
            run.progress,
            "replications",
        )
    failed = status != Status.CONVERGED
    for values in results.values():
        values[failed] = np.nan
    warn_of_failures(status, "replications")
    warn_of_open(np.isinf(results["stderr"]).any(axis=1), "replications")

    predictions = {}
    for i, (name, target) in enumerate(targets.items()):
        value, stderr = results[f"value{i}"], results[f"stderr{i}"]
        limits = wald_interval(value, stderr, run.level, results["dof"])
        m = (target.simulation or problem.simulation).draws.plan.m
        value, stderr, low, high = in_own_units(
            target.quantity.code, value, stderr, limits, m, run.level
        )
        predictions[name] = Prediction(value, stderr, low, high, run.level, truths[name])
    limits = wald_interval(results["value"], results["stderr"], run.level, results["dof"])
    rest = np.where(failed[:, None], np.nan, problem.start)
    theta, low, high = (
        parameters.widen(part, rest) for part in inside(problem.bounds, results["value"], *limits)
    )
    stderr = parameters.widen(results["stderr"], 0 * rest)
    return Study(
        parameters,
        theta,
        stderr,
        low,
        high,
        design.truth,
        run.level,
        status,
        types.MappingProxyType(predictions),
    )


def _settings(problem: Any, design: Design, truths: dict[str, Any], run: _Run) -> dict[str, Any]:
    """What a checkpoint must agree on, of the things that can be written down."""
    options, parameters = run.options, problem.model.parameters
    settings = {
        "replications": run.replications,
        "level": run.level,
        "names": parameters.names,
        "fixed": parameters.free,
        "truth": design.truth,
        "start": problem.start,
        "bounds": problem.bounds,
        "predict": list(truths.items()),
        "max_steps": run.max_steps,
        "noise": design.noise,
        "n": problem.y.shape,
        **{
            name: getattr(options, name, None)
            for name in ("seed", "starts", "dtype", "nan_policy", "loss", "m")
        },
    }
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), settings)
