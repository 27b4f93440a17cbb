"""Contrast estimation of a stochastic simulator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from numpy.typing import ArrayLike

from jaxcal.api.fit import solve_least_squares
from jaxcal.contrasts import LogDensity, Regression
from jaxcal.core.options import options_among
from jaxcal.core.parameters import Names
from jaxcal.core.runs import Runs
from jaxcal.core.status import MisfitWarning, OutOfReachWarning, warn
from jaxcal.numerics.namespace import PyTree
from jaxcal.regression import build_regression
from jaxcal.results.calibration import Calibration
from jaxcal.results.regression import RegressionCalibration
from jaxcal.results.sampling import dependence_notes
from jaxcal.results.unchanged import remembering
from jaxcal.runtime import devices
from jaxcal.runtime.programs import run
from jaxcal.runtime.progress import clock
from jaxcal.simulation.build import CalibrateOptions, build_calibration, read_contrast
from jaxcal.simulation.check import FitCheck
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import raise_first
from jaxcal.simulation.misfit import check_problem, is_clear_misfit, solve_and_check
from jaxcal.simulation.planning import with_draws
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.resolution import read_steps
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.sampling.read import read_sample
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.starts import extra_starts

_ADVICE = (
    "A contrast that matches fewer features than there are parameters leaves the rest near the "
    "start, though its own features are still predicted well. Otherwise a parameter may be "
    "redundant, or have no effect near this point. Use LogDensity or more features, try another "
    "start, or hold it with fixed=."
)


def calibrate(
    simulator: Callable[..., Any],
    y: ArrayLike,
    start: PyTree,
    *,
    inputs: Any = None,
    m: int | None = None,
    draws: str | None = None,
    contrast: Any = LogDensity(),  # noqa: B008 (it is immutable)
    conditions: PyTree = None,
    resolution: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    left_censored: ArrayLike | None = None,
    right_censored: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    errors: str | None = None,
    optimizer: Any = None,
    bounds: Any = None,
    fixed: Names = (),
    starts: int = 1,
    nan_policy: str = "raise",
    max_steps: int | None = None,
    seed: int = 0,
    dtype: str = "float64",
    progress: bool | None = None,
) -> Calibration:
    """Find the parameters at which a simulator's output is distributed like the data.

    The inputs behind each observation are unknown; only their law is. The estimate minimises the
    mean of a contrast `Ψ(ρ(θ), y)`, for `ρ(θ)` a feature of the output over `m` draws (Rachdi,
    Fort and Klein, 2013).

    Args:
        simulator: `simulator(x, theta)` on one draw `x`, written with `jax.numpy` or wrapped in
            `black_box`. It returns one number, or `d` where `y` has shape `(n, d)`.
        y: The observations.
        start: As in `fit`.
        inputs: The law of `x`: frozen `scipy.stats` distributions, arrays of draws or `keys()`,
            alone or in a pytree, or a JAX function `sampler(key, size)`.
        m: The number of draws: by default the arrays' length. Otherwise it is 16,384 for Sobol draws
            of up to 3 inputs, 32,768 for up to 8, and else 100,000; but at least `20 * n`. Heavy
            censoring multiplies that by up to 8.
        draws: `"sobol"` for scrambled Sobol points, or `"random"` for independent draws. By
            default, Sobol points wherever `inputs` has distributions and no arrays.
        contrast: What to match, from `jc.contrasts`.
        conditions: A dict of the inputs that were recorded, with a row for each observation. It is
            merged into `x`.
        resolution: The step to which `y` was rounded, or one for each output; 0 means exact. The
            simulation is then matched as if rounded alike. By default, a density contrast reads it
            from data that lie on a coarse lattice.
        weights: Sampling weights: how many units each observation stands for. Their scale does not
            matter, and a zero drops its observation.
        left_censored: True where `y` holds a limit, and the value lay below it.
        right_censored: True where `y` holds a limit, and the value lay above it.
        clusters: A label for each observation. The errors then allow any dependence within a label.
        errors: `"serial"` allows dependence along the series, in the order of `y`.
        optimizer: An optax optimizer to use in place of Gauss–Newton, for very many parameters.
        bounds: As in `fit`.
        fixed: As in `fit`.
        starts: As in `fit`.
        nan_policy: As in `fit`. `"omit"` drops whole observations.
        max_steps: The limit on the solver's steps: 500 by default, or 10,000 for an `optimizer`.
        seed: Seeds the draws and the extra starts.
        dtype: As in `fit`.
        progress: Whether to show the time taken so far; by default, after two seconds.

    Raises:
        ConvergenceError: If no stationary point is reached. Its `result` holds the last point.

    Warns:
        MisfitWarning: Under a density contrast, if the result clearly fails the check of fit.

    Examples:
        >>> import numpy as np, jaxcal as jc
        >>> from scipy import stats
        >>> y = stats.expon(scale=2).ppf((np.arange(200) + 0.5) / 200)
        >>> cal = jc.calibrate(lambda x, mean: mean * x, y, 1.0, inputs=stats.expon())
        >>> print(f"{cal.theta:.1f} ± {cal.stderr:.2f}")
        2.0 ± 0.14
    """
    options = options_among(CalibrateOptions, locals())
    estimate = _by_regression if isinstance(read_contrast(contrast), Regression) else _by_contrast
    runs = Runs()
    with (
        remembering(simulator, runs, dtype),
        devices.on_device_of(y),
        clock(progress, "calibrating"),
    ):
        result = dataclasses.replace(estimate(simulator, y, start, options), _runs=runs)
    result._raise_or_warn(_ADVICE)
    if isinstance(contrast, Density):  # the others are meant for imperfect simulators
        _warn_of_misfit(result.check, result._problem.sampling)
    return result


def _warn_of_misfit(check: FitCheck, sampling: Sampling) -> None:
    if is_clear_misfit(check):
        message = (
            "The calibrated simulator does not reproduce the data: their distribution functions "
            f"differ by up to {check.distance:.2g} (p = {check.pvalue:.1g}), so its parameters and "
            "predictions may be biased. See plot() for where. Improve the simulator, try starts=20, "
            "or calibrate with the contrast of the quantity that you will predict."
        )
        warn(" ".join([message, *dependence_notes(sampling, check.ranks)]), MisfitWarning)
    if check.out_of_reach:
        warn(
            f"{check.out_of_reach} of the {len(check.ranks)} observations lie far beyond anything that "
            "the calibrated simulator produces, and have almost no say in the estimate. Check them, "
            "or give the simulator heavier tails.",
            OutOfReachWarning,
        )


def _by_contrast(
    simulator: Callable[..., Any], y: ArrayLike, start: PyTree, options: CalibrateOptions
) -> Calibration:
    data, recorded, sampling = read_sample(y, options.conditions, options)
    if len(data) > 1:
        table = data.reshape(len(data), -1)
        raise_first(sampling.faults(table))
        read_contrast(options.contrast).check(table)  # type: ignore[union-attr]
    problem, inputs = build_calibration(simulator, data, recorded, start, options, sampling)
    exact_values = sampling.is_exact(problem.y)
    steps = read_steps(options.resolution, options.contrast, problem.y, problem.group, exact_values)
    problem = dataclasses.replace(problem, resolution=steps)
    if sampling.is_censored:
        raise_first(problem.weighed_on_host().faults())
    problem = dataclasses.replace(problem, simulation=with_draws(problem.simulation, inputs))
    cube = extra_starts(options.starts, len(problem.model.parameters.free), options.seed)
    found = solve_and_check(problem, inputs, cube, options.step_limit)
    if options.resolution is None and steps is not None and found.is_hidden_by_rounding:
        exact = dataclasses.replace(problem, resolution=None)
        found = solve_and_check(exact, inputs, cube, options.step_limit)
    problem, solution, check = found
    if check is None:
        raise ValueError(_not_finite(problem))
    return Calibration(problem, solution, options.step_limit, options.contrast, check, inputs)


def _by_regression(
    simulator: Callable[..., Any], y: ArrayLike, start: PyTree, options: CalibrateOptions
) -> Calibration:
    problem, inputs = build_regression(simulator, options.contrast.x, y, start, options)
    simulation = with_draws(problem.simulation, inputs, divide=False)
    problem = dataclasses.replace(problem, simulation=simulation)
    solution = solve_least_squares(problem.least_squares, options)
    vector = problem.model.parameters.widen(solution.theta, problem.start)
    probe = run(Simulation.probe_outputs, options.dtype, simulation, vector)
    check = check_problem(problem.unpaired(vector), probe)
    return RegressionCalibration(
        problem, solution, options.step_limit, options.contrast, check, inputs
    )


def _not_finite(problem: ContrastProblem) -> str:
    count, *_, draw = run(Simulation.survey, problem.model.dtype, problem.simulation, problem.start)
    if not count:
        return (
            "The contrast or its derivative is not finite at the start, though the simulator is. "
            "Check its features on y and on the simulator's outputs, or choose another start."
        )
    shown = jax.tree.map(lambda leaf: leaf.tolist(), draw)
    return (
        f"The simulator is not finite at the start for {count:,} of the draws, such as x = {shown}. "
        "Draws are never dropped: choose another start, or make the simulator finite for every "
        "possible input."
    )
