"""The result of a calibration by `Regression`."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jaxcal.contrasts import Regression
from jaxcal.core.observations import complete_rows
from jaxcal.fitting.problem import LeastSquares
from jaxcal.regression import RegressionProblem
from jaxcal.results.calibration import Calibration
from jaxcal.results.unchanged import bind_and_check
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation
from jaxcal.storage import problems
from jaxcal.storage.archive import Record
from jaxcal.storage.code import (
    Code,
    code_of_least_squares,
    in_classes_of,
    least_squares_with,
    reproducing,
)

_EXACT = 1e3  # roundings of the data, below which a residual is none


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RegressionCalibration(Calibration):
    """A `Calibration` that is solved and stored as least squares. Refits need no draws."""

    _problem: RegressionProblem  # type: ignore[assignment]

    def _rebound_problem(self) -> LeastSquares:
        return self._with_model().least_squares

    def _problem_to_profile(self) -> LeastSquares:
        return self._rebound_problem()

    def _rebound_with_draws(self) -> RegressionProblem:
        return dataclasses.replace(self._with_model(), simulation=self._rebound_simulation())

    def _with_model(self) -> RegressionProblem:
        function = self._function()  # first, since an unpickled result takes up its code here
        return bind_and_check(self._problem, function, self._solution, self._theta)

    def _contrast_problem(self) -> ContrastProblem:
        return self._problem.unpaired(self._theta)

    def _residuals(self) -> np.ndarray:
        y = self._problem.y.reshape(len(self._problem.y), -1)
        residuals = y - self._solution.details.curve.fitted.reshape(y.shape)
        residuals = residuals[complete_rows(y)]
        # Those of a limit, or of an exact fit, show the model's trend and not the noise.
        rounding = _EXACT * np.finfo(self._problem.model.dtype).eps * np.abs(self._y).max()
        is_noise = self._problem.sampling.is_exact(self._y) & (np.abs(residuals) > rounding)
        return np.where(is_noise, residuals, np.nan)

    def _problem_record(self) -> Record:
        return {
            "contrast": self.contrast.record(),
            "problem": {
                **problems.LEAST_SQUARES.write(self._problem),
                "sampling": problems.SAMPLING.write(self._problem.sampling),
            },
            "solution": problems.FIT_SOLUTION.write(self._solution),
        }

    @staticmethod
    def _read_problem(record: Record, simulation: Simulation) -> dict[str, Any]:
        problem = problems.LEAST_SQUARES.read(record["problem"])
        sampling = problems.SAMPLING.read(record["problem"]["sampling"])
        return {
            "contrast": Regression(problem.x),
            "_problem": RegressionProblem.from_fields(
                problem, simulation=simulation, sampling=sampling
            ),
            "_solution": problems.FIT_SOLUTION.read(record["solution"]),
        }

    def _code(self) -> dict[str, Any]:
        return super()._code() | code_of_least_squares(self._problem)

    def _with_code(self, code: Code) -> Self:
        inputs = self._inputs
        recorded: Any = jax.tree.structure(self._problem.x)
        if recorded == jax.tree.structure(inputs.tree):
            inputs = dataclasses.replace(inputs, tree=in_classes_of(code.x, inputs.tree))
        problem = least_squares_with(self._problem, code)
        if code.model is not None:
            with reproducing("model"):
                problem = bind_and_check(problem, code.model, self._solution, self._theta)
        contrast = Regression(problem.x)
        result = dataclasses.replace(self, _problem=problem, contrast=contrast, _inputs=inputs)
        return result._with_simulator(code, divide=False)
