"""The result of a calibration by `Regression`."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax

from jaxcal.contrasts import Mean, Regression
from jaxcal.fitting.problem import LeastSquares
from jaxcal.regression import RegressionProblem
from jaxcal.results.calibration import Calibration
from jaxcal.results.unchanged import bind_and_check
from jaxcal.simulation.build import pin_contrast, ungrouped_problem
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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RegressionCalibration(Calibration):
    """A `Calibration` that is solved and stored as least squares. Refits need no draws."""

    _problem: RegressionProblem

    def _rebound_problem(self) -> LeastSquares:
        function = self._function()  # first, since an unpickled result takes up its code here
        return bind_and_check(self._problem.least_squares, function, self._solution, self._theta)

    def _rebound_with_draws(self) -> RegressionProblem:
        return RegressionProblem.of(self._rebound_problem(), self._rebound_simulation())

    def _contrast_problem(self) -> ContrastProblem:
        model = self._simulation.model
        stand_in = pin_contrast(Mean(), model.traits.shape, model.dtype)
        return ungrouped_problem(self._simulation, stand_in, self._y, self._theta)

    def _problem_record(self) -> Record:
        return {
            "contrast": self.contrast.record(),
            "problem": problems.write_least_squares(self._problem),
            "solution": problems.FIT_SOLUTION.write(self._solution),
        }

    @staticmethod
    def _read_problem(record: Record, simulation: Simulation) -> dict[str, Any]:
        problem = problems.read_least_squares(record["problem"])
        return {
            "contrast": Regression(problem.x),
            "_problem": RegressionProblem.of(problem, simulation),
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
                checked = bind_and_check(
                    problem.least_squares, code.model, self._solution, self._theta
                )
            problem = RegressionProblem.of(checked, problem.simulation)
        result = dataclasses.replace(
            self, _problem=problem, contrast=Regression(problem.x), _inputs=inputs
        )
        return result._with_simulator(code, divide=False)
