"""Normal noise, whose level may be unknown or differ between groups."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.solution import Components
from jaxcal.fitting.families.base import Family, Minimum, NoiseEstimate, leverage
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Terms, Weighting
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.namespace import AnyArray, namespace

_LEAST_LEVEL = 100  # roundings of the data
_FIRST_LEVEL = 1e-3  # of the data's size


class Gaussian(Family):
    """Weighted least squares, with `σ² = RᵀR / (n − p)` for the whitened residuals `R`."""

    is_quadratic: ClassVar[bool] = True  # whether its loss is a sum of squares

    @property
    def level_count(self) -> int:
        """A single one cancels from plain squares."""
        cancels = self.is_quadratic and not self.has_prior
        return self.group_count or int(not cancels and not self.weights.known)

    @property
    def reweights(self) -> bool:
        return super().reweights or not self.is_quadratic

    @property
    def estimated_count(self) -> int:
        return 0 if self.weights.known else max(self.group_count, 1)

    def whitener(self, observed: Observed, weighting: Weighting | None) -> Whitener:
        white = self.weights.whitener(observed.shape, observed.used)
        if weighting is None:
            return white
        if weighting.weights is not None:
            white = white.scaled(namespace(weighting.weights).sqrt(weighting.weights))
        if weighting.levels is not None:
            white = white.scaled(1 / weighting.levels[self._level_index])
        return white

    def terms(self, observed: Observed, weighting: Weighting | None) -> Callable[[Curve], Terms]:
        white = self.whitener(observed, weighting)
        size = jnp.sum(white(observed.y) ** 2)

        def terms(curve: Curve) -> Terms:
            misses = curve.fitted - observed.y
            if white.lower is None:
                return Terms(white(curve.columns), white(misses), size=size)
            both = white(jnp.vstack([curve.columns, misses]))  # reads the factor once
            return Terms(both[:-1], both[-1], size=size)

        return terms

    def first_weighting(self, observed: Observed, fitted: Callable[[], Array]) -> Weighting:
        dtype, weights, levels = observed.y.real.dtype, None, None
        if self.weights.function is not None:
            weights = jnp.ones(observed.y.size, dtype)
        if self.level_count:
            levels = jnp.ones(self.level_count, dtype)
        first = Weighting(weights, levels, settled=jnp.bool_(False))
        if not (self.level_count and self.has_prior):
            return first
        # The data lead the way, whatever their units. From the prior's side, their misfit could pass
        # for noise.
        white, total = self.whitener(observed, first), observed.pool.total
        size = jnp.sqrt(total(jnp.sum(white(observed.y) ** 2)) / total(observed.used_count))
        return first._replace(levels=first.levels * _FIRST_LEVEL * jnp.where(size > 0, size, 1))

    def refresh(self, observed: Observed, old: Weighting, curve: Curve, root: Root) -> Weighting:
        new = self.weights_at(observed, old._replace(settled=jnp.bool_(True)), curve.fitted)
        if not self.level_count:
            return new
        group_dof = self._group_dof(observed, old, curve, root)
        return new._replace(levels=self._levels(observed, new, curve.fitted, group_dof))

    def weights_at(self, observed: Observed, estimates: Weighting, fitted: Array) -> Weighting:
        return estimates._replace(weights=self.weights.at(fitted.reshape(observed.shape)))

    def rss(self, observed: Observed, weighting: Weighting | None, fitted: Array) -> Array:
        if weighting is not None and not self.group_count:
            weighting = weighting._replace(levels=None)
        misses = self.without_limits(observed, fitted - observed.y)
        return jnp.sum(self.whitener(observed, weighting)(misses) ** 2)

    def estimate_noise(self, observed: Observed, minimum: Minimum) -> NoiseEstimate:
        curve, weighting, root, length, count, dof = minimum[:6]
        weighting = weighting or Weighting()
        xp, rss = namespace(length), length**2
        sigma = length / xp.sqrt(xp.where(dof > 0, dof, np.nan))
        factor, t_dof, group_dof = sigma, dof, dof
        if self.weights.known:
            factor, t_dof = xp.ones_like(sigma), xp.full_like(dof, math.inf)
        if self.group_count:
            sigma = weighting.levels
            group_dof = self._group_dof(observed, weighting, curve, root)
        elif self.level_count:
            sigma = weighting.levels[0]
            rss = rss * sigma**2
            weighting = weighting._replace(levels=None)
        log_det = self.whitener(observed, weighting).log_det(observed.y.size) * observed.parts
        log_det = observed.pool.total(log_det)
        details = FitDetails(rss, count, dof, sigma, group_dof, xp.asarray(log_det, rss.dtype))
        return NoiseEstimate(factor, t_dof, details)

    def components(self, observed: Observed, details: FitDetails, root: Root) -> Components | None:
        if not self.group_count or details.curve is None or observed.pool.axis:
            return None
        white, basis = self.whitener(observed, details.weighting), root.factor
        rows = white(details.curve.columns).T @ basis
        if isinstance(rows, jax.Array):
            members = self._members(observed)
            factors = jax.lax.map(lambda own: jnp.linalg.qr(rows * own[:, None], mode="r"), members)
            return Components(basis @ factors.mT, details.group_dof)
        # Here the groups' sizes are known, so many small ones take little time and memory.
        groups = observed.for_each_part(self.groups.ravel())
        parts = np.split(rows[np.argsort(groups)], np.cumsum(np.bincount(groups))[:-1])
        roots = np.zeros((len(parts), len(basis), min(len(basis), max(map(len, parts)))))
        for own, part in zip(roots, parts, strict=True):
            own[:, : len(part)] = basis @ np.transpose(np.linalg.qr(part, mode="r"))
        return Components(roots, details.group_dof)

    def sample(self, key: Array, observed: Observed, fitted: Array) -> Array:
        normal = jax.random.normal(key, (observed.parts, observed.y.size), fitted.real.dtype)
        return fitted + _coloured(self.whitener(observed, None), normal)

    def resample(self, key: Array, observed: Observed, details: FitDetails, t_dof: Array) -> Array:
        """The fitted values plus resampled residuals, each given its observation's own noise."""
        assert details.curve is not None
        white, fitted = self.whitener(observed, details.weighting), details.curve.fitted
        used, residuals = observed.used_parts, white(observed.y - fitted)
        shape, used = used.shape, observed.pool.gathered(used)
        residuals = observed.pool.gathered(residuals)
        residuals = jnp.where(used, residuals - jnp.mean(residuals, where=used), 0)
        if observed.used is not None or observed.pool.axis:
            residuals = residuals[jnp.argsort(~used)]
        residuals = residuals * jnp.sqrt((details.dof + details.rank) / details.dof)
        uniform = jax.random.uniform(key, shape, jnp.float32)
        drawn = residuals[(uniform * used.sum()).astype(int)]
        if self.weights.known:
            normal = jax.random.normal(key, shape, drawn.dtype)
            # Normal, wherever the errors assume so.
            drawn = normal if self.loss == "squares" else jnp.where(jnp.isinf(t_dof), normal, drawn)
        return fitted + _coloured(white, drawn.reshape(observed.parts, -1))

    def loglik(self, details: FitDetails) -> AnyArray:
        if details.loglik is not None:
            return details.loglik
        xp, n = namespace(details.rss), details.count
        misfit = details.rss if self.weights.known else n * (1 + xp.log(details.rss / n))
        return details.log_det - (n * np.log(2 * np.pi) + misfit) / 2

    def multistart_criterion(self, value: Array, details: FitDetails) -> Array:
        if self.weights.known:
            return value
        return details.count * jnp.log(details.rss) / 2 - details.log_det

    @property
    def _level_index(self) -> AnyArray:
        """Which of the levels each element has."""
        return self.groups.ravel() if self.group_count else 0

    def _levels(self, observed: Observed, new: Weighting, fitted: Array, group_dof: Array) -> Array:
        """From the residuals as the old levels, which `new` still has, standardise them."""
        residuals = self.whitener(observed, new)(observed.y - fitted)
        members = self._members(observed)
        levels = new.levels * self._spreads(observed, residuals, members, group_dof)
        levels = jnp.fmax(levels, self._least_level(observed, new, fitted))
        return jnp.where(observed.pool.total(members.sum(axis=1)) > 0, levels, 1)

    def _least_level(self, observed: Observed, weighting: Weighting, fitted: Array) -> Array:
        """Exact data leave only rounding, which must not be mistaken for outliers."""
        white, total = self.whitener(observed, weighting._replace(levels=None)), observed.pool.total
        count = total(observed.used_count)
        sizes = jnp.abs(white(fitted)) + jnp.abs(white(observed.y - fitted)) / count
        typical = total(sizes.sum()) / count
        return _LEAST_LEVEL * jnp.finfo(typical.dtype).eps * jnp.where(typical > 0, typical, 1)

    def _spreads(
        self, observed: Observed, residuals: Array, members: Array, group_dof: Array
    ) -> Array:
        squares = observed.pool.total(jnp.sum(jnp.where(members, residuals**2, 0), axis=1))
        return jnp.sqrt(squares / group_dof)

    def _group_dof(
        self, observed: Observed, weighting: Weighting, curve: Curve, root: Root
    ) -> Array:
        """Each group's size less its share of the leverage, which makes its variance unbiased."""
        white = self.whitener(observed, weighting)
        spare = 1 - leverage(white(curve.columns), root)
        return observed.pool.total(jnp.where(self._members(observed), spare, 0).sum(axis=1))

    def _members(self, observed: Observed) -> Array:
        """For each group, which of the whitened residuals belong to it."""
        if not self.group_count:
            return observed.used_parts[None]
        groups = observed.for_each_part(self.groups.ravel())
        return observed.used_parts & (groups == jnp.arange(self.group_count)[:, None])


def _coloured(white: Whitener, parts: Array) -> Array:
    """Noise like the observations', from standard noise for their real and any imaginary parts."""
    parts = jax.vmap(white.colour)(parts)
    return parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]
