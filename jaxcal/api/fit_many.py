"""Least squares for many data sets."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcal.core.model import in_use
from jaxcal.core.options import check_common, read_options
from jaxcal.core.protocol import Solution
from jaxcal.core.status import ConvergenceWarning, IdentifiabilityWarning, Status, warn
from jaxcal.fitting import amplitudes, reweighting
from jaxcal.fitting.build import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.rows import Rows, build_rows, with_row
from jaxcal.results.fits import Fits
from jaxcal.runtime.batches import Batch, overwrite, solve_many
from jaxcal.solve.starts import scatter, solve_from_starts


def fit_many(
    model: Callable[..., Any],
    x: Any,
    ys: Any,
    start: Any,
    *,
    per_fit: Any = (),
    progress: bool | None = None,
    **options: Any,
) -> Fits:
    """Fit one model to each row of `ys`, on every core and device.

    A row that fails gets its own status and leaves the others untouched; one warning gives the count.

    Args:
        model: As in `fit`.
        x: As in `fit`.
        ys: The data sets, on the first axis. A memory-mapped array is read a chunk at a time.
        start: As in `fit`.
        per_fit: Which of `"x"`, `"start"`, `"sigma"` and `"weights"` have the fits on their first
            axis. The others are shared.
        progress: Whether to show a bar; by default, after two seconds.
        **options: Any option of `fit`. With `nan_policy="omit"`, each row may have its own gaps.

    Examples:
        >>> import jaxcal as jc
        >>> fits = jc.fit_many(lambda x, k: k * x, [1, 2, 3], [[1, 2, 3.1], [2, 4, 6.1]], 1.0)
        >>> fits.theta.round(2)
        array([1.02, 2.02])
    """
    settings = read_options(FitOptions, options, "fit_many")
    max_steps = check_common(settings)
    with in_use(model):
        rows, groups = build_rows(model, x, ys, start, per_fit, settings)
        cube = scatter(settings.starts, len(rows.problem.model.parameters.free), settings.seed)
        batch = Batch(_fit_row, rows.problem, cube, rows, len(rows.ys), max_steps, cube is None)
        status, (solution, may_have_faded) = solve_many(batch, progress, "fits")
        _revisit(rows, solution, np.flatnonzero(may_have_faded & (status == Status.CONVERGED)))
    solution = solution._replace(status=status)
    failed = status != Status.CONVERGED
    solution.basis[failed], solution.noise[failed] = np.nan, 1
    unsolved = status >= Status.NOT_FINITE
    for values in (solution.theta, solution.details.rss, solution.details.sigma):
        values[unsolved] = np.nan
    warn_of_failures(status, "fits")
    fits = Fits(rows.problem, solution, max_steps, rows, groups)
    suspect = ~failed & (~solution.determined.all(axis=1) | (solution.dof <= 0))
    warn_of_open(suspect, "fits")
    return fits


def warn_of_failures(status: np.ndarray, members: str) -> None:
    counts = collections.Counter(status[status != Status.CONVERGED].tolist())
    if counts:
        kinds = ", ".join(f"{count:,} {Status(code)}" for code, count in counts.most_common())
        warn(
            f"{counts.total():,} of {len(status):,} {members} did not converge ({kinds}); see "
            f".status. {Status(counts.most_common(1)[0][0]).message}",
            ConvergenceWarning,
        )


def warn_of_open(is_open: np.ndarray, members: str) -> None:
    if is_open.any():
        warn(
            f"In {is_open.sum():,} of {len(is_open):,} {members}, the data do not determine every "
            "parameter. Those have infinite standard errors.",
            IdentifiabilityWarning,
        )


def _fit_row(problem: LeastSquares, cube: Any, row: Any, max_steps: Array) -> tuple[Array, Any]:
    problem = with_row(problem, row)
    solution = solve_from_starts(problem, cube, max_steps)
    # Only an exact fit can have faded parameters, and there y stands for the fitted values.
    weighting = reweighting.weighting_at(problem, solution, problem.y.ravel())
    return solution.status, (
        solution,
        amplitudes.negligible(problem, solution, weighting).sum() > 1,
    )


def _revisit(rows: Rows, solution: Solution, chosen: np.ndarray) -> None:
    """Update the chosen fits in place. Their program is compiled only if there are any."""
    if not len(chosen) or rows.problem.model.is_black_box:
        return

    def items(indices: np.ndarray) -> Any:
        return rows(chosen[indices]), jax.tree.map(lambda leaf: leaf[chosen[indices]], solution)

    _, again = solve_many(
        Batch(_revisit_row, rows.problem, None, items, len(chosen), 0, one_solve=False)
    )
    overwrite(solution, chosen, again)


def _revisit_row(problem: LeastSquares, _: None, item: Any, __: Array) -> tuple[Array, Solution]:
    row, solution = item
    return solution.status, with_row(problem, row).revisit(solution)
