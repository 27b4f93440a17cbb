"""The result of `fit_many`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcal.core.model import in_use
from jaxcal.core.protocol import Solution
from jaxcal.core.status import Status
from jaxcal.fitting.noise import repinned
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.rows import Rows, with_row
from jaxcal.inference import targets
from jaxcal.inference.wald import wald_interval
from jaxcal.results.estimate import Solved
from jaxcal.results.fit import Fit
from jaxcal.results.prediction import Prediction, prediction, read_only
from jaxcal.runtime.batches import Batch, solve_many
from jaxcal.runtime.binding import bind
from jaxcal.runtime.programs import run


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fits(Solved):
    """Many fits of one model, on the first axis of every array. `fits[i]` is a `Fit`.

    A fit that failed has NaN errors, and holds its last point if it took a step.

    Attributes:
        groups: The labels of `noise_groups`, sorted, in the order of `sigma`'s last axis.
    """

    _problem: LeastSquares
    _rows: Rows
    groups: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return len(self._solution.status)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Fit:
        """Row `index` as a `Fit`. Its curve is computed now, from the model and that row of `ys`."""
        index = range(len(self))[operator.index(index)]
        solution = jax.tree.map(lambda leaf: leaf[index], self._solution)
        row, lost = jax.tree.map(lambda leaf: leaf[0], self._rows.read(np.array([index])))
        # The row may be a view of the user's `ys`, which they are free to change.
        problem = with_row(self._problem, {**row, "y": row["y"].copy()})
        converged = solution.status == Status.CONVERGED
        theta = np.where(np.isnan(self._theta[index]), problem.start, self._theta[index])
        with in_use(self._function()):
            model = bind(self._function(), self._parameters, problem.x, theta, problem.model.dtype)
            model = model.measured(problem.x, theta, problem.bounds)
            noise = repinned(problem.noise, problem.y, model.dtype)
            problem = dataclasses.replace(problem, model=model, noise=noise, detailed=True)
            point = solution._replace(theta=model.free_part(theta))
            again = run(LeastSquares.revisit, model.dtype, problem, point)
        rounding = (1e3 * np.finfo(model.dtype).eps) ** 2 * np.sum(
            (solution.scale * solution.theta) ** 2
        )
        if converged and not np.isclose(again.details.rss, solution.details.rss, 1e-3, rounding):
            raise ValueError(
                f"Row {index} no longer gives the fit that it gave: ys, or a value that the model "
                "reads, has changed since. Restore it, or fit again."
            )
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

    def derive(self, g: Callable[[Any], Any], level: float = 0.95) -> Prediction:
        """`g(theta)` for each fit, with its error by the delta method."""
        target = targets.derived(g, self._problem.model, self._problem.start)
        parts = (
            np.broadcast_to(self._start, self._theta.shape),
            self._solution._replace(details=None),
        )

        def items(indices: np.ndarray) -> Any:
            return jax.tree.map(lambda leaf: leaf[indices], parts)

        problem = dataclasses.replace(self._problem, model=target.model, x=None)
        _, (value, stderr) = solve_many(Batch(_measure, problem, target, items, len(self), 0))
        stderr[~self.converged] = np.nan
        limits = wald_interval(value, stderr, level, self._solution.dof)
        return prediction(
            (value, stderr, *limits), level, 1 if target.model.traits.is_complex else None
        )

    @cached_property
    def _start(self) -> np.ndarray:  # type: ignore[override]
        return self._rows.own.get("start", self._problem.start)


def _measure(problem: LeastSquares, target: Any, item: tuple[Array, Solution], _: Array) -> Any:
    start, solution = item
    return solution.status * 0, target.measure(dataclasses.replace(problem, start=start), solution)
