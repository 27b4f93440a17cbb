"""The result of `fit_many`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcal.core.arrays import read_only
from jaxcal.core.model import in_use
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting.noise import repinned
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.rows import Rows, with_row
from jaxcal.inference import targets
from jaxcal.inference.wald import inside, wald_interval
from jaxcal.results.estimate import Solved
from jaxcal.results.fit import Fit
from jaxcal.results.prediction import Prediction, prediction
from jaxcal.results.unchanged import may_differ
from jaxcal.runtime.batches import Batch, solve_many
from jaxcal.runtime.binding import bind
from jaxcal.runtime.columns import Column, Span, as_items, read, row_of
from jaxcal.runtime.programs import run


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fits(Solved):
    """Many fits of one model, on the first axis of every array. `fits[i]` is a `Fit`.

    A fit that failed has NaN errors, and holds its last point if it took a step.

    Attributes:
        groups: The labels of `noise_groups`, sorted, in the order of `sigma`'s last axis.
    """

    _problem: LeastSquares
    _solution: Any  # a `Lazy` solution
    _rows: Rows
    _errors: Column | np.ndarray  # of the free parameters
    groups: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return len(self._rows.ys)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Fit:
        """Row `index` as a `Fit`. Its curve is computed now, from the model and that row of `ys`."""
        index = range(len(self))[operator.index(index)]
        function = self._function()  # first, since an unpickled result takes up its code here
        solution = row_of(self._solution.fields, index)
        # The row may be a view of the user's `ys`, which they are free to change.
        row, lost = jax.tree.map(
            lambda leaf: np.array(np.asarray(leaf)[0]), self._rows.read(Span(index, index + 1, 1))
        )
        problem = with_row(self._problem, row)
        converged = solution.status == Status.CONVERGED
        (estimate,) = inside(problem.bounds, solution.theta)
        theta = self._parameters.widen(estimate, problem.start)
        theta = np.where(np.isnan(theta), problem.start, theta)
        with in_use(function):
            model = bind(function, self._parameters, problem.x, theta, problem.model.dtype)
            model = model.measured(problem.x, theta, problem.bounds).labelled(problem.model.labels)
            noise = repinned(problem.noise, problem.y, model.dtype)
            problem = dataclasses.replace(problem, model=model, noise=noise, detailed=True)
            point = solution._replace(theta=model.free_part(theta))
            again = run(LeastSquares.revisit, model.dtype, problem, point)
        if converged:
            _check_row(index, problem, solution, again.details.rss)
        elif self._code_may_differ(problem) and self.converged.any():
            self[int(np.argmax(self.converged))]  # only a row that converged can show a change
        details = solution.details._replace(
            weighting=again.details.weighting, curve=again.details.curve
        )
        return Fit(problem, solution._replace(details=details), self._max_steps, self.groups, lost)

    @property
    def status(self) -> np.ndarray:
        """How each fit ended, as integers that compare with `jc.Status`."""
        return read_only(self._solution.status)

    @property
    def converged(self) -> np.ndarray:
        """Whether each fit converged."""
        return self.status == Status.CONVERGED

    @property
    def steps(self) -> np.ndarray:
        """The number of steps that each fit tried."""
        return read_only(self._solution.steps)

    @property
    def rss(self) -> np.ndarray:
        """Each fit's weighted sum of squared residuals."""
        return read_only(self._solution.details.rss)

    @property
    def sigma(self) -> np.ndarray:
        """Each fit's noise level, as `Fit.sigma`."""
        return read_only(self._solution.details.sigma)

    @property
    def dof(self) -> np.ndarray:
        """Each fit's degrees of freedom."""
        return read_only(self._solution.details.dof)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """Wald intervals `(low, high)`. For the other methods, use `fits[i].interval`."""
        low, high = self._widened(self._wald(level))
        return self._parameters.unpack(low), self._parameters.unpack(high)

    def derive(self, g: Callable[..., Any], level: float = 0.95) -> Prediction:
        """`g(theta)` for each fit, with its error by the delta method."""
        target = targets.derived(g, self._problem.model, self._problem.start)
        solutions = as_items(self._solution.fields._replace(details=None))
        starts = self._rows.own.get("start")

        def items(span: Span) -> Any:
            return span.of((starts, solutions), target.model.dtype)

        problem = dataclasses.replace(self._problem, model=target.model, x=None)
        batch = Batch(_measure, problem, target, items, len(self), 0, one_solve=False)
        value, stderr, dof = read(solve_many(batch).results)
        stderr[~self.converged] = np.nan
        limits = wald_interval(value, stderr, level, dof)
        return prediction(
            (value, stderr, *limits), level, 1 if target.model.traits.is_complex else None
        )

    def _code_may_differ(self, now: LeastSquares) -> bool:
        then = self._problem
        return may_differ(now.model, then.model) or now.noise.form != then.noise.form

    @property
    def _start(self) -> np.ndarray:
        if len(self._parameters.free) == len(self.names):
            return self._problem.start  # no fixed value is needed, so none is fetched
        return np.asarray(self._rows.own.get("start", self._problem.start), float)

    @property
    def _free_stderr(self) -> np.ndarray:
        return self._errors.read() if isinstance(self._errors, Column) else self._errors


def _check_row(index: int, problem: LeastSquares, solution: Solution, rss: float) -> None:
    """Raise unless the row's sum of squares is still that of its fit."""
    then, eps = solution.details, np.finfo(problem.model.dtype).eps
    # A shift of a tenth of an error adds a hundredth of the variance. Weights settle less exactly.
    share = 1e-3 if problem.reweights else np.clip(0.01 / max(then.dof, 1), 10 * eps**0.5, 1e-3)
    rounding = 1e3 * eps * np.linalg.norm(solution.scale * solution.theta)
    if not np.isclose(rss, then.rss, share, rounding**2):
        raise ValueError(
            f"Row {index} no longer gives the fit that it gave: ys, or a value that the model or the "
            "weights function reads, has changed since. Restore it, or fit again."
        )


def _measure(problem: LeastSquares, target: Any, item: tuple[Any, Solution], _: object) -> Any:
    start, solution = item
    if start is not None:
        problem = dataclasses.replace(problem, start=start)
    return solution.status * 0, target.measure_with_dof(problem, solution)
