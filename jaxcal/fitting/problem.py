"""A fit as a `Problem`."""

from __future__ import annotations

from typing import ClassVar, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.fitting import adequacy
from jaxcal.fitting.data import FitData
from jaxcal.fitting.families.robust import LOSSES
from jaxcal.fitting.objective import FitObjective
from jaxcal.fitting.terms import FitDetails, Weighting
from jaxcal.fitting.weights import Covariance
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.curvature import Root, curvature_of, inflation
from jaxcal.numerics.sizes import power_of_two_below
from jaxcal.solve.problem import Effort, Workload

_CACHE = 2**16  # numbers
_MOST_IN_CACHE = 128


class LeastSquares(FitData):
    defers_polish: ClassVar[bool] = True

    @property
    def work(self) -> int:
        if self.model.is_black_box:
            return 0
        calls = len(self.y) if self.model.each_draw else 1
        return max(self._jacobian_size, calls * self.model.work) + self._covariance_size

    @property
    def workload(self) -> Workload:
        p = len(self.model.parameters.free)
        in_cache = power_of_two_below(_CACHE // (self._jacobian_size + self._covariance_size))
        return Workload(
            footprint=self.work + self.family.group_count * self.y.size + 4 * p**2,
            in_cache=min(in_cache, _MOST_IN_CACHE),
            takes_rounds=self.family.reweights,
            # A few robust fits have two fixed points, or stop just short of one.
            depends_on_path=self.family.loss in LOSSES,
        )

    def objective(self, effort: Effort) -> FitObjective:
        return FitObjective(self, effort)

    def resample(self, solution: Solution, key: Array) -> Self:
        return self.replicate(self.observed, solution, key)

    def multistart_criterion(self, solution: Solution) -> Array:
        penalty = 0 if self.prior is None else self.prior.loss(solution.theta)
        of_data = self.family.multistart_criterion(solution.value - penalty, solution.details)
        return of_data + penalty

    def is_exact(self, solution: Solution) -> Array:
        sigma, white = self._noise_level(solution.details)
        size = jnp.sqrt(jnp.mean(white(self.observed.y) ** 2))
        return sigma <= adequacy.relative_rounding(sigma.dtype, self.rounding) * size

    def misfits(self, solution: Solution) -> Array:
        sigma, white = self._noise_level(solution.details)
        scattered = adequacy.exceeds_scatter(sigma, self.x, self.family.response(self.y), white)
        return scattered & ~self.is_exact(solution)

    def is_singular_at_start(self) -> Array:
        columns = self.flat(self.model.linearised(self.x, self.start, self.bounds)[1], 1)
        columns = jnp.nan_to_num(self.whitener(None)(columns), posinf=0, neginf=0)
        curvature = curvature_of(None, columns @ columns.T, self.accuracy.cutoff)
        limit = 0.01 / jnp.finfo(columns.dtype).eps
        return ~(inflation(curvature.root.basis, curvature.scale) < limit)

    def with_components(self, solution: Solution) -> Solution:
        """A detailed `solution` on the host, with each noise group's part of its covariance."""
        if self.errors is not None or not self.family.group_count:
            return solution
        basis = solution.details.hat_factor
        root = Root(solution.cov_factor if basis is None else basis, solution.determined)
        components = self.family.components(self.observed, solution.details, root)
        return solution._replace(components=components)

    @property
    def _jacobian_size(self) -> int:
        return self.y.size * (len(self.model.parameters.free) + 1)

    @property
    def _covariance_size(self) -> int:
        return self.y.size**2 if isinstance(self.family.weights, Covariance) else 0

    def _noise_level(self, details: FitDetails) -> tuple[Array, Whitener]:
        """The residuals' size, and the whitening under which they have it."""
        weights = self.family.weights.at(self.y)  # the data stand for the fitted values
        return jnp.sqrt(jnp.mean(details.sigma**2)), self.whitener(Weighting(weights))


AnyFit = TypeVar("AnyFit", bound=LeastSquares)  # which may be a `RegressionProblem`
