"""Least squares for many data sets."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcal.core.model import in_use
from jaxcal.core.options import read_options
from jaxcal.core.parameters import Names, Parameters
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.core.status import ConvergenceWarning, IdentifiabilityWarning, Status, warn
from jaxcal.fitting.build import MAX_JACOBIAN
from jaxcal.fitting.joint.problem import JointProblem
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.rows import Rows, build_rows, with_row
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.fits import Fits
from jaxcal.runtime import devices
from jaxcal.runtime.batches import Batch, Outcomes, solve_many
from jaxcal.runtime.columns import Lazy
from jaxcal.runtime.programs import run
from jaxcal.runtime.progress import clock
from jaxcal.solve import driver
from jaxcal.solve.local import RETRY_WITH_FALLBACKS
from jaxcal.solve.problem import Effort, fast_path
from jaxcal.solve.starts import extra_starts, search_starts, solve_from_starts

_FIGURES = "rss", "sigma", "loglik", "deviance", "dispersion", "rho"


def fit_many(
    model: Callable[..., Any],
    x: PyTree,
    ys: ArrayLike,
    start: PyTree,
    *,
    per_fit: Names = (),
    shared: Names = (),
    progress: bool | None = None,
    **options: Any,
) -> Fits:
    """Fit one model to each row of `ys`, on every core and device.

    A row that fails gets its own status and leaves the others untouched; one warning gives the count.

    Args:
        model: As in `fit`.
        x: As in `fit`.
        ys: The data sets, on the axes before those of the model's output: one, or several as in an
            image stack. A JAX array stays on its device, and a memory-mapped one is read a chunk
            at a time.
        start: As in `fit`.
        per_fit: Which of `"x"`, `"start"`, `"sigma"`, `"weights"` and `"sigma_x"` have the fits on
            their first axes. The others are common to all. Censoring masks, `clusters` and a
            binomial's `"trials"` are each fit's own if they are named here or shaped like `ys`.
        shared: Names of parameters that all rows have in common. That makes one joint fit, whose
            noise level is common too.
        progress: Whether to show a bar; by default, after two seconds.
        **options: Any option of `fit`. With `nan_policy="omit"`, each row may have its own gaps.

    Examples:
        >>> import jaxcal as jc
        >>> fits = jc.fit_many(lambda x, k: k * x, [1, 2, 3], [[1, 2, 3.1], [2, 4, 6.1]], 1.0)
        >>> fits.theta.round(2)
        array([1.02, 2.02])
    """
    settings = read_options(FitOptions, options, "fit_many")
    shared = () if shared is None else shared
    names = (shared,) if isinstance(shared, str) else tuple(shared)
    with in_use(model), devices.on_device_of(ys):
        rows, groups = build_rows(model, x, ys, start, per_fit, settings, names)
        if names:
            return _jointly(rows, groups, names, settings, progress)
        status, (solution, stderr, outdone), counts, open_count = _apart(rows, settings, progress)
    warn_of_members(counts, open_count, "fits")
    if outdone is not None:
        _warn_of_rivals(outdone.read())
    lazy = Lazy(solution._replace(status=status))
    return Fits(rows.problem, lazy, settings.step_limit, groups, rows, stderr)


def _apart(rows: Rows, settings: FitOptions, progress: bool | None) -> Outcomes:
    cube = extra_starts(settings.starts, len(rows.problem.model.parameters.free), settings.seed)
    batch = Batch(
        member=_fit_row,
        problem=rows.problem,
        shared=cube,
        items=rows,
        count=len(rows.ys),
        max_steps=settings.step_limit,
        one_solve=cube is None,
        marked=_is_open,
    )
    return solve_many(batch, progress, "fits")


def _jointly(
    rows: Rows,
    groups: tuple[Hashable, ...],
    names: tuple[Hashable, ...],
    settings: FitOptions,
    progress: bool | None,
) -> Fits:
    rows, model, starts = rows.copied(), rows.problem.model, None
    shared = _shared_mask(names, model.parameters)
    if settings.starts != 1:
        # Each row's own best fit is its start.
        given: Any = rows.own.get("start", rows.problem.start)
        status, (alone, _, _), _, _ = _apart(rows, settings, progress)
        found = model.parameters.widen(alone.theta.read(), given)
        starts = np.where(status.read()[:, None] == Status.CONVERGED, found, given)
    problem, steps = _joint_problem(rows, shared, starts), np.int32(settings.step_limit)
    with clock(progress, "fitting"):
        solution, stderr = run(_fit_jointly, model.dtype, problem, fast_path(problem, steps))
        if np.any(solution.status == RETRY_WITH_FALLBACKS):
            solution, stderr = run(_fit_jointly, model.dtype, problem, Effort(steps))
    is_open = (solution.status == Status.CONVERGED) & np.isinf(stderr).any(axis=1)
    warn_of_members(np.bincount(solution.status, minlength=len(Status)), is_open.sum(), "fits")
    return Fits(rows.problem, Lazy(solution), settings.step_limit, groups, rows, stderr, shared)


def _shared_mask(names: tuple[Hashable, ...], parameters: Parameters) -> tuple[bool, ...]:
    """Which of the free parameters are shared."""
    positions: set[int] = set()
    for name in names:
        covered = set(parameters.covered(name, "shared"))
        if not covered & set(parameters.free):
            raise ValueError(f"{name} is both fixed and shared. Take it out of one of them.")
        positions |= covered
    return tuple(i in positions for i in parameters.free)


def _joint_problem(rows: Rows, shared: tuple[bool, ...], starts: np.ndarray | None) -> JointProblem:
    """Where each row has its own start, the shared parameters start at the median of those."""
    model = rows.problem.model
    if rows.ys.size * len(shared) > MAX_JACOBIAN:
        raise ValueError(
            f"ys has {rows.ys.size:,} elements and each row has {len(shared)} free parameters; with "
            f"shared=, their product is limited to {MAX_JACOBIAN:,}. Thin or average the data."
        )
    own, start = rows.whole(), rows.problem.start
    starts = own.get("start") if starts is None else starts
    if starts is not None:
        columns = np.array(model.parameters.free)[list(shared)]
        own["start"] = starts = np.array(starts, float)
        starts[:, columns] = np.nanmedian(starts[:, columns], axis=0)
        start = starts[0]
    return JointProblem.of(rows.problem, own, shared, start)


def _fit_jointly(problem: JointProblem, effort: Effort) -> tuple[Solution, Array]:
    return jax.vmap(_reported)(driver.solve(problem, effort))


def warn_of_members(counts: np.ndarray, undetermined: int, members: str) -> None:
    """From the number of members with each status, and of those with an infinite error."""
    failed = collections.Counter({code: counts[code] for code in Status if code and counts[code]})
    if failed:
        kinds = ", ".join(f"{count:,} {code!s}" for code, count in failed.most_common())
        warn(
            f"{failed.total():,} of {counts.sum():,} {members} did not converge ({kinds}); see "
            f".status. {failed.most_common(1)[0][0].message}",
            ConvergenceWarning,
        )
    if undetermined:
        warn(
            f"In {undetermined:,} of {counts.sum():,} {members}, the data do not determine every "
            "parameter. Those have infinite standard errors.",
            IdentifiabilityWarning,
        )


def _warn_of_rivals(outdone: np.ndarray) -> None:
    if outdone.any():
        warn(
            f"In {outdone.sum():,} of {len(outdone):,} fits, such as row {outdone.argmax()}, one of "
            "the starts reached a clearly better point than the estimate, but did not converge "
            "there. Pass that row to jc.fit, which names the point.",
            ConvergenceWarning,
        )


def _fit_row(problem: LeastSquares, cube: Any, row: Any, effort: Effort) -> tuple[Array, Any]:
    problem = with_row(problem, row)
    if cube is None:
        solution, outdone = solve_from_starts(problem, None, effort), None
    else:
        solution, _, outdone = search_starts(problem, cube, effort.max_steps)
    return solution.status, (*_reported(solution), outdone)


def _reported(solution: Solution) -> tuple[Solution, Array]:
    """The solution and its errors, with NaN for whatever a failed fit does not tell."""
    failed = solution.status != Status.CONVERGED
    unsolved = (solution.status >= Status.NOT_FINITE) & (solution.status != Status.DIVERGED)
    details = solution.details

    def unless_unsolved(value: Array | None) -> Array | None:
        return None if value is None else jnp.where(unsolved, jnp.nan, value)

    solution = solution._replace(
        theta=unless_unsolved(solution.theta),
        cov_factor=jnp.where(failed, jnp.nan, solution.cov_factor),
        noise=jnp.where(failed, 1, solution.noise),
        details=details._replace(
            **{name: unless_unsolved(getattr(details, name)) for name in _FIGURES}
        ),
    )
    return solution, standard_errors(solution)


def _is_open(result: tuple[Solution, Array, Array | None]) -> Array:
    solution = result[0]
    return ~solution.determined.all() | (solution.dof <= 0)
