"""A fit as a `Problem`."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.fitting import adequacy
from jaxcal.fitting.data import FitData
from jaxcal.fitting.objective import FitObjective
from jaxcal.fitting.terms import FitDetails, Weighting
from jaxcal.fitting.weights import Covariance
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.curvature import Root, curvature_of, inflation
from jaxcal.solve.problem import Effort

_CACHE = 2**16  # numbers
_MOST_IN_CACHE = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeastSquares(FitData):
    @property
    def work(self) -> int:
        if self.model.is_black_box:
            return 0
        calls = len(self.y) if self.model.each_draw else 1
        return max(self._jacobian_size, calls * self.model.work) + self._covariance_size

    @property
    def footprint(self) -> int:
        p = len(self.model.parameters.free)
        return self.work + self.family.group_count * self.y.size + 4 * p**2

    @property
    def in_cache(self) -> int:
        fitting = _CACHE // (self._jacobian_size + self._covariance_size)
        return min(2 ** max(fitting.bit_length() - 1, 0), _MOST_IN_CACHE)

    @property
    def depends_on_path(self) -> bool:
        # A few robust fits have two fixed points, or stop just short of one.
        return self.family.loss != "squares"

    def undivided(self) -> Self:
        return self

    def objective(self, effort: Effort) -> FitObjective:
        return FitObjective(self, effort)

    def resample(self, solution: Solution, key: Array) -> Self:
        y = self.family.resample(key, self.observed, solution.details, solution.dof)
        return dataclasses.replace(
            self,
            y=jnp.where(jnp.isfinite(self.y), y.reshape(self.y.shape), self.y),
            start=self.model.merged(self.start, solution.theta),
            detailed=False,
        )

    def multistart_criterion(self, solution: Solution) -> Array:
        return self.family.multistart_criterion(solution.value, solution.details)

    def is_exact(self, solution: Solution) -> Array:
        sigma, white = self._noise_level(solution.details)
        return adequacy.is_rounding(sigma, self.y, white, self.model.traits.resolution)

    def misfits(self, solution: Solution) -> Array:
        sigma, white = self._noise_level(solution.details)
        scattered = adequacy.exceeds_scatter(sigma, self.x, self.y, white)
        return scattered & ~self.is_exact(solution)

    def is_singular_at_start(self) -> Array:
        columns = self.flat(self.model.linearised(self.x, self.start, self.bounds)[1], 1)
        columns = jnp.nan_to_num(self.whitener(None)(columns), posinf=0, neginf=0)
        curvature = curvature_of(None, columns @ columns.T, self.accuracy.cutoff)
        limit = 0.01 / jnp.finfo(columns.dtype).eps
        return ~(inflation(curvature.root.basis, curvature.scale) < limit)

    def details_at(self, solution: Solution) -> FitDetails:
        """The details of a batch's `solution`, with the curve, and the rss as it is now."""
        observed, details, curve = self.observed, solution.details, self.curve(solution.theta)
        weighting, levels = None, None
        if self.family.reweights:
            estimates = self.family.estimates(details)
            weighting = self.family.weights_at(observed, estimates, curve.fitted)
            levels = weighting.levels
        rss = jnp.sum(self.whitener(weighting)(curve.fitted - observed.y) ** 2)
        if levels is not None and not self.family.group_count:
            rss = rss * levels[0] ** 2
        return details._replace(rss=rss, weighting=weighting, curve=curve)

    def with_components(self, solution: Solution) -> Solution:
        """A detailed `solution` on the host, with each noise group's part of its covariance."""
        root = Root(solution.cov_factor, solution.determined)
        components = self.family.components(self.observed, solution.details, root)
        return solution if components is None else solution._replace(components=components)

    @property
    def _jacobian_size(self) -> int:
        return self.y.size * (len(self.model.parameters.free) + 1)

    @property
    def _covariance_size(self) -> int:
        return self.y.size**2 if isinstance(self.family.weights, Covariance) else 0

    def _noise_level(self, details: FitDetails) -> tuple[Array, Whitener]:
        """The residuals' size, and the whitening under which they have it."""
        observed = self.observed
        # The data stand for the fitted values.
        weighting = self.family.weights_at(observed, Weighting(), observed.y)
        return jnp.sqrt(jnp.mean(details.sigma**2)), self.whitener(weighting)
