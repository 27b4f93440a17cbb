"""From the arguments of a study to a batch of replications."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcal.api.calibrate import build_regression
from jaxcal.api.replications import (
    Design,
    Generated,
    first_generated,
    first_sample,
    host_draws,
    read_generate,
    replication,
)
from jaxcal.api.running import Prepared
from jaxcal.contrasts import Exceedance, Regression
from jaxcal.core.arrays import as_array, as_count, as_tree
from jaxcal.core.labels import check_indexes
from jaxcal.core.model import in_use
from jaxcal.core.options import check_common, read_options
from jaxcal.core.parameters import Parameters, read_start
from jaxcal.fitting.build import FitOptions, build_fit
from jaxcal.fitting.noise import aligned
from jaxcal.fitting.problem import LeastSquares
from jaxcal.inference.wald import check_level
from jaxcal.results.study import Predicted, Setup
from jaxcal.runtime.batches import Batch
from jaxcal.runtime.binding import bind
from jaxcal.runtime.columns import Span
from jaxcal.runtime.fingerprint import Pinned
from jaxcal.simulation import features
from jaxcal.simulation.build import (
    CalibrateOptions,
    bind_simulator,
    build_calibration,
    read_conditions,
    read_contrast,
)
from jaxcal.simulation.draws.blocks import make_draws
from jaxcal.simulation.draws.inputs import Inputs, read_inputs
from jaxcal.simulation.features import Feature, check_reach, pin_quantity, recorded_in_turn
from jaxcal.simulation.jumps.detection import suited_to_study
from jaxcal.simulation.misfit import follows_quantiles, warped_for_study
from jaxcal.simulation.planning import for_any_m
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.resolution import given_steps, read_steps
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.starts import scatter

MAX_REPLICATIONS = 10**8


def prepare_fit(
    model: Callable[..., Any],
    x: Any,
    truth: Any,
    replications: int,
    noise: Any,
    generate: Any,
    start: Any,
    level: float,
    options: dict[str, Any],
) -> Prepared:
    settings = read_options(FitOptions, options, "study_fit")
    run = _Run.checked(replications, level, settings, check_common(settings))
    start = _start(truth, start, generate)
    with in_use(model):
        parameters, vector = read_start(start, model)
        check_indexes(x=x, noise=noise)
        if generate is None:
            traits = bind(model, parameters, as_tree(x, "x"), vector, settings.dtype).traits
            pinned, y = None, np.zeros(traits.shape, complex if traits.is_complex else float)
        elif noise is not None:
            raise ValueError("Give noise, or generate, which makes the data itself; not both.")
        else:
            pinned, made = read_generate(generate, settings.dtype)
            x, y = x if made.x is None else made.x, made.y
            settings = _with_weights_of(made, settings)
        problem = build_fit(model, x, y, start, settings)[0]
    true = _true_vector(truth, model, problem.model.parameters)
    spread = None if generate else _read_noise(noise, problem)
    omit = problem.omit or settings.nan_policy == "omit"
    problem = dataclasses.replace(problem, omit=omit, detailed=False)
    return run.prepared(problem, Design(pinned, true, spread, np.uint32(settings.seed)))


def prepare_calibration(
    simulator: Callable[..., Any],
    truth: Any,
    n: int,
    replications: int,
    predict: Any,
    generate: Any,
    start: Any,
    level: float,
    options: dict[str, Any],
) -> Prepared:
    settings = read_options(CalibrateOptions, options, "study_calibration")
    run = _Run.checked(
        replications, level, settings, check_common(settings, settings.default_steps)
    )
    start, n = _start(truth, start, generate), as_count(n, "n", least=2)
    contrast = read_contrast(settings.contrast)
    if settings.inputs is not None or not isinstance(contrast, Regression):
        settings = settings._replace(inputs=read_inputs(settings.inputs))
        if settings.inputs.ready:
            raise ValueError(
                "inputs holds ready arrays, but each replication needs draws of its own. Give "
                "scipy.stats distributions, or a function sampler(key, size)."
            )
    with in_use(simulator):
        parameters, vector = read_start(start, simulator)
        recorded = read_conditions(settings.conditions, n)
        pinned, x, y = _observations(simulator, parameters, vector, n, generate, recorded, settings)
        if x is None and not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(recorded)):
            raise ValueError(
                "conditions has values that are not finite. Drop those rows, and lower n."
            )
        problem: Any
        if isinstance(contrast, Regression):
            known = contrast.x if x is None else x
            problem, simulation, inputs = build_regression(simulator, known, y, start, settings)
        else:
            contrast.check_shape(n, y[0].size)
            apart = x is not None
            problem, inputs = build_calibration(simulator, y, recorded, start, settings, apart)
            problem = dataclasses.replace(problem, resolution=_steps(problem, pinned, settings))
            simulation = problem.simulation
        true = _true_vector(truth, simulator, problem.model.parameters)
        design = Design(pinned, true, None, np.uint32(settings.seed))
        quantities, predictions = _read_predict(predict, simulation)
        if pinned and follows_quantiles(contrast):
            sample, guess = first_sample(problem, design), problem.start if true is None else true
            problem = warped_for_study(problem, sample, inputs, guess, run.max_steps)
        first = pinned and (lambda: first_generated(pinned, settings.seed, settings.dtype).y)
        problem, kinds = suited_to_study(problem, simulation, inputs, quantities, true, first)
    problem = dataclasses.replace(problem, detailed=False)
    plan, overrides = simulation.draws.plan, None
    if not isinstance(contrast, Regression):
        overrides = recorded_in_turn(problem) if recorded else None
        if settings.optimizer is None:
            probe = max(problem.pilot_draws, features.PILOT_DRAWS if quantities else 0)
            size = contrast.summary_size(*problem.y.shape)
            problem = problem.with_draws(for_any_m(simulation, probe, size))
    elif not quantities:
        return run.prepared(problem, design)
    elif inputs.ready:
        # The draws are the recorded inputs, of which each replication may generate its own.
        rows = Inputs(None, np.flatnonzero(np.isfinite(problem.y).reshape(n, -1).all(axis=1)))
        draws = make_draws(rows, plan, settings.seed)
        design = design._replace(recorded=dataclasses.replace(simulation, draws=draws))
    else:
        design = design._replace(fresh=simulation)
    targets = [kind(own, overrides, None) for kind, own in zip(kinds, quantities, strict=True)]
    drawn = None
    if simulation.draws.from_host and not inputs.ready:
        drawn = functools.partial(host_draws, inputs, plan, settings.seed, 0 if generate else n)
    return run.prepared(problem, design, targets, predictions, drawn)


@dataclasses.dataclass(frozen=True)
class _Run:
    replications: int
    level: float
    options: Any
    max_steps: int

    @classmethod
    def checked(cls, replications: Any, level: Any, options: Any, max_steps: int) -> _Run:
        count = as_count(replications, "replications", most=MAX_REPLICATIONS)
        return cls(count, check_level(level), options, max_steps)

    def prepared(
        self,
        problem: Any,
        design: Design,
        targets: list[Feature] | None = None,
        predictions: tuple[Predicted, ...] = (),
        drawn: Callable[[Span], Any] | None = None,
    ) -> Prepared:
        parameters = problem.model.parameters
        cube = scatter(self.options.starts, len(parameters.free), self.options.seed)

        def items(span: Span) -> Any:
            return span.numbers(), drawn and drawn(span)

        shared = design, cube, targets or []
        batch = Batch(
            replication, problem, shared, items, self.replications, self.max_steps, cube is None
        )
        setup = Setup(
            parameters, design.truth, problem.start, problem.bounds, self.level, predictions
        )
        return Prepared(batch, setup, self._settings(setup, design.noise, problem.y.shape))

    def _settings(self, setup: Setup, noise: Any, shape: tuple[int, ...]) -> dict[str, str]:
        settings = {
            "level": setup.level,
            "names": setup.parameters.names,
            "fixed": setup.parameters.free,
            "truth": setup.truth,
            "start": setup.start,
            "bounds": setup.bounds,
            "predict": [(prediction.name, prediction.truth) for prediction in setup.predictions],
            "max_steps": self.max_steps,
            "noise": noise,
            "n": shape,
            **{
                name: getattr(self.options, name, None)
                for name in ("seed", "starts", "dtype", "nan_policy", "loss", "m", "resolution")
            },
        }
        # As text, NaN equals itself and infinity is valid JSON.
        plain = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), settings)
        return {name: json.dumps(value) for name, value in plain.items()}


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
    if own.arguments and set(own.arguments) == set(parameters.names):
        own = own.called(spread=True)
    if set(own.names) != set(parameters.names):
        raise ValueError(f"truth has the parameters {own.names}, but start has {parameters.names}.")
    return vector[[own.names.index(name) for name in parameters.names]]


def _read_noise(noise: Any, problem: LeastSquares) -> np.ndarray | None:
    if noise is None:
        if not problem.noise.form.known:
            raise ValueError("A study needs noise (a standard deviation), sigma, or generate.")
        return None
    spread = as_array(noise, "noise")
    if not (np.isfinite(spread) & (spread >= 0)).all():
        raise ValueError("noise must hold standard deviations, which are finite and not negative.")
    return spread.reshape(aligned(spread.shape, problem.y.shape, "noise"))


def _with_weights_of(made: Generated, settings: FitOptions) -> FitOptions:
    """With a stand-in for the weights, if each replication generates its own."""
    if made.weights is None:
        return settings
    if settings.weights is not None or settings.sigma is not None:
        raise ValueError("generate returns weights, so the study takes neither weights nor sigma.")
    size = made.y.size
    is_matrix = size > 1 and made.weights.shape == (size, size)
    return settings._replace(weights=np.eye(size) if is_matrix else made.weights)


def _observations(
    simulator: Callable[..., Any],
    parameters: Parameters,
    vector: np.ndarray,
    n: int,
    generate: Any,
    recorded: Any,
    settings: CalibrateOptions,
) -> tuple[Any, Any, np.ndarray]:
    """The pinned `generate`, and stand-ins for one replication's `x` (if it makes any) and `y`."""
    if generate is not None:
        pinned, made = read_generate(generate, settings.dtype)
        if made.y.shape[:1] != (n,):
            raise ValueError(f"generate returns y of shape {made.y.shape}, but n is {n}.")
        if made.weights is not None:
            raise ValueError("generate returns weights, but a calibration takes none.")
        return pinned, made.x, made.y
    if isinstance(settings.contrast, Regression):
        raise ValueError(
            "A study of Regression needs generate=, which adds the noise that it fits."
        )
    model = bind_simulator(simulator, parameters, vector, settings.inputs, recorded, settings.dtype)
    return None, None, np.zeros((n, *model.traits.shape))


def _steps(
    problem: ContrastProblem, generate: Pinned | None, settings: CalibrateOptions
) -> np.ndarray | None:
    """The rounding of every replication's data. If they are generated, the first stands for all."""
    steps = given_steps(settings.resolution, settings.contrast, problem.y.shape[1])
    if generate is None:
        return steps
    y = first_generated(generate, settings.seed, settings.dtype).y.reshape(problem.y.shape)
    kept = np.isfinite(y).all(axis=1)
    if kept.sum() < 2:
        return steps
    return read_steps(settings.resolution, settings.contrast, y[kept], problem.group[kept])


def _read_predict(predict: Any, simulation: Simulation) -> tuple[list[Any], tuple[Predicted, ...]]:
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
        check_reach(quantity, m)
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
