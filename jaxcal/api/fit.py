"""Least squares for one data set."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcal.core.arrays import first_position
from jaxcal.core.model import in_use
from jaxcal.core.options import CommonOptions, options_among
from jaxcal.core.parameters import Names
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting.build import build_fit
from jaxcal.fitting.linear import build_linear, solve_directly
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.fit import Fit
from jaxcal.runtime import devices
from jaxcal.runtime.single import solve_one
from jaxcal.solve.starts import extra_starts

_ADVICE = (
    "A parameter may be redundant, have no effect at this point, or act only through a jump such as "
    "where(x < position, ...), which has no gradient. Hold it with fixed=, try another start, or "
    "smooth the jump with jax.nn.sigmoid."
)


def fit(
    model: Callable[..., Any],
    x: PyTree,
    y: ArrayLike,
    start: PyTree,
    *,
    sigma: ArrayLike | None = None,
    weights: Any = None,
    noise_groups: ArrayLike | None = None,
    loss: str = "squares",
    family: Any = None,
    left_censored: ArrayLike | None = None,
    right_censored: ArrayLike | None = None,
    sigma_x: PyTree = None,
    priors: Mapping[Any, Sequence[ArrayLike]] | None = None,
    correlation: str | None = None,
    errors: str | None = None,
    clusters: ArrayLike | None = None,
    bounds: Any = None,
    fixed: Names = (),
    starts: int = 1,
    nan_policy: str = "raise",
    max_steps: int | None = None,
    seed: int = 0,
    dtype: str = "float64",
) -> Fit:
    """Fit `y = model(x, theta) + noise` by least squares, or by maximum likelihood.

    The covariance is `σ² (XᵀX)⁻¹`, for `X` the weighted derivatives of the model at the estimate.

    Args:
        model: `model(x, theta)` or, as in SciPy, `model(x, a, b, ...)`, written with `jax.numpy`
            or wrapped in `black_box`. Its output has the shape of `y`.
        x: The inputs: an array, a pytree of arrays, or a DataFrame, read by column name.
        y: The observations, real or complex, with any number of axes.
        start: A number, a sequence, or a dict (any pytree) of numbers and arrays.
        sigma: Known noise: a standard deviation, one for each observation, or a covariance
            matrix. The errors are not rescaled by the residuals.
        weights: Relative inverse variances, with the noise level estimated: one for each
            observation, a matrix, or a function of the fitted values.
        noise_groups: Labels, broadcast to `y`. Each group gets its own estimated noise level.
        loss: `"squares"`, or the robust `"huber"` or `"cauchy"`.
        family: For maximum likelihood where the noise is not normal: one of `jc.families`, or your
            own object with `logpdf(y, fitted)`.
        left_censored: A mask. Where it is true, `y` holds a limit, and the value lay below it. For
            counts, the limit itself is included.
        right_censored: Likewise, where the value lay above it.
        sigma_x: Known noise in `x`, beside a known `sigma`: a standard deviation, one for each
            input, or a dict of those for the noisy parts of `x`. The model must treat each point
            alone.
        priors: `{name: (mean, sd)}`: what is known of parameters from elsewhere, as normal laws.
        correlation: `"ar1"` for noise that is correlated from each observation to the next, along
            the first axis of `y`.
        errors: `"sandwich"` for errors that hold under uneven noise, or `"serial"` under dependence
            along the first axis of `y`. The estimate is unchanged.
        clusters: Labels, broadcast to `y`, for errors that hold under any dependence within each.
        bounds: `{name: (low, high)}` with `None` for no limit, one `(low, high)` for all
            parameters, or a `scipy.optimize.Bounds`.
        fixed: Names of parameters that stay at their start.
        starts: Solve from `start` and this many points less one, and keep the best.
        nan_policy: `"raise"`, or `"omit"` to drop observations that are not finite.
        max_steps: The limit on the solver's steps; 2,000 by default.
        seed: Seeds the extra starts.
        dtype: `"float64"`, or `"float32"` for cards whose double precision is slow.

    Raises:
        ConvergenceError: If no stationary point is reached. Its `result` holds the last point.

    Examples:
        >>> import jax.numpy as jnp, jaxcal as jc
        >>> t, y = [0, 1, 2, 3, 4], [2.02, 1.19, 0.75, 0.44, 0.28]
        >>> fit = jc.fit(lambda t, a, k: a * jnp.exp(-k * t), t, y, {"a": 1, "k": 1})
        >>> print(f"{fit.theta['k']:.2f} ± {fit.stderr['k']:.2f}")
        0.50 ± 0.01
    """
    options = options_among(FitOptions, locals())
    with in_use(model), devices.on_device_of(x, y):
        problem, groups, lost = build_fit(model, x, y, start, options)
        solution = solve_least_squares(problem, options)
    result = Fit(problem, solution, options.step_limit, groups, lost)
    result._raise_or_warn(_ADVICE)
    return result


def fit_linear(
    X: ArrayLike,
    y: ArrayLike,
    *,
    names: Sequence[str] | None = None,
    sigma: ArrayLike | None = None,
    weights: Any = None,
    left_censored: ArrayLike | None = None,
    right_censored: ArrayLike | None = None,
    priors: Mapping[Any, Sequence[ArrayLike]] | None = None,
    correlation: str | None = None,
    errors: str | None = None,
    clusters: ArrayLike | None = None,
    nan_policy: str = "raise",
) -> Fit:
    """Fit `y = X @ theta + noise`, with no start to choose.

    Nothing is compiled, unless weights, censoring, priors or a correlation call for iteration.

    Args:
        X: The design matrix. It gets no constant column unless you add one.
        y: One observation for each row of `X`.
        names: A name for each column; by default, those of a DataFrame.
        sigma: As in `fit`.
        weights: As in `fit`.
        left_censored: As in `fit`.
        right_censored: As in `fit`.
        priors: As in `fit`.
        correlation: As in `fit`.
        errors: As in `fit`.
        clusters: As in `fit`.
        nan_policy: As in `fit`.

    Examples:
        >>> import jaxcal as jc
        >>> fit = jc.fit_linear([[1, 0], [1, 1], [1, 2], [1, 3]], [1.1, 2.9, 5.1, 6.9])
        >>> fit.theta.round(2)
        array([1.06, 1.96])
    """
    options = options_among(FitOptions, locals())
    problem, lost = build_linear(X, y, names, options)
    if problem.family.reweights or problem.prior is not None:
        solution = solve_one(problem, None, options.step_limit)
    else:
        solution = solve_directly(problem)
    result = Fit(problem, solution, options.step_limit, (), lost)
    result._raise_or_warn("Their columns of X are zero, or combinations of each other. Drop one.")
    return result


def solve_least_squares(problem: LeastSquares, options: CommonOptions) -> Solution:
    cube = extra_starts(options.starts, len(problem.model.parameters.free), options.seed)
    solution = solve_one(problem, cube, options.step_limit)
    _check_start(problem, solution)
    return problem.with_components(solution)


def _check_start(problem: LeastSquares, solution: Solution) -> None:
    """Raise if the solver could not start, and say where."""
    if int(solution.status) != Status.NOT_FINITE:
        return
    curve, used = solution.details.curve, np.isfinite(problem.y)
    for subject, values in (("model", curve.fitted[None]), ("model's derivative", curve.columns)):
        bad = ~np.isfinite(values).all(axis=0).reshape(used.shape) & used
        if bad.any():
            raise ValueError(
                f"The {subject} is not finite at the start, at position "
                f"{first_position(np.atleast_1d(bad))} of y ({bad.sum()} in all). Choose a start "
                "where it is defined and does not overflow."
            )
    if problem.family.law is not None:
        _check_means(problem, curve.fitted.reshape(used.shape))
    raise ValueError(
        "The sum of squares overflows or underflows at the start. Choose a nearer start, or units "
        "in which y is nearer to 1."
    )


def _check_means(problem: LeastSquares, fitted: np.ndarray) -> None:
    law = problem.family.law
    faults = law.start_faults(problem.family.response(problem.y), fitted)
    used = np.where(np.isfinite(problem.y) & (law.scale != 0), fitted, np.nan)
    law.check("At the start, the model's value for y is", used, faults, " Choose another start.")
