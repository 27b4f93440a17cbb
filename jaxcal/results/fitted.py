"""What one fit and a batch of them share."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxcal.core.arrays import read_only
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import FitDetails
from jaxcal.results.estimate import Solved
from jaxcal.storage.code import code_of_least_squares
from jaxcal.storage.fields import Codec
from jaxcal.storage.problems import FIT_SOLUTION, LEAST_SQUARES
from jaxcal.storage.values import LABEL

Value = TypeVar("Value", np.float64, np.ndarray)  # of one fit, or with a value for each

STORED: dict[str, str | tuple[str, Codec]] = {
    "problem": ("_problem", LEAST_SQUARES),
    "solution": ("_solution", FIT_SOLUTION),
    "max_steps": "_max_steps",
    "group_labels": ("groups", LABEL),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fitted(Solved, Generic[Value]):
    """The figures of least squares or maximum likelihood."""

    _problem: LeastSquares
    groups: tuple[Hashable, ...]

    @property
    def sigma(self) -> Any:
        """The noise level at unit weight; with `noise_groups`, one for each of `groups`.

        With known `sigma`, the factor by which the residuals exceed it. With a robust loss, the
        scale of the residuals that outliers do not move. For counts, the factor by which they
        scatter more than their family's standard deviation.
        """
        return self._figure(self._solution.details.sigma)

    @property
    def rss(self) -> Value:
        """The weighted sum of squared residuals; for counts, Pearson's χ². Limits take no part."""
        return self._figure(self._solution.details.rss)

    @property
    def deviance(self) -> Value:
        """Twice the log-likelihood's shortfall from a perfect fit's; for least squares, `rss`."""
        details = self._solution.details
        return self._figure(details.rss if details.deviance is None else details.deviance)

    @property
    def dispersion(self) -> Value | None:
        """That of `NegativeBinomial`, in the variance `μ + dispersion · μ²`; else None."""
        return self._figure(self._solution.details.dispersion)

    @property
    def rho(self) -> Value | None:
        """With `correlation="ar1"`, the correlation of neighbouring noise; else None."""
        return self._figure(self._solution.details.rho)

    @property
    def loglik(self) -> Value:
        """The log-likelihood at the estimate, without any prior."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._figure(self._family.loglik(self._details))

    @property
    def aic(self) -> Value:
        """Akaike's criterion. Each estimated noise level counts as a parameter."""
        return self._criterion(2)

    @property
    def bic(self) -> Value:
        """The Bayesian criterion. Each estimated noise level counts as a parameter."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._criterion(np.log(self._details.dof + self._details.rank))

    def _criterion(self, penalty: ArrayLike) -> Value:
        count = self._details.rank + self._family.estimated_count
        criterion: Any = read_only(self._figure(penalty * count) - 2 * self.loglik)
        return criterion[()]

    def _figure(self, values: Any) -> Any:
        return None if values is None else self._shaped(values)[()]

    @property
    def _family(self) -> Family:
        return self._problem.family

    @property
    def _details(self) -> FitDetails:
        return self._solution.details

    def _code(self) -> dict[str, Any]:
        return super()._code() | code_of_least_squares(self._problem)
