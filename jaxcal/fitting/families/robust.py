"""Robust losses on standardised residuals, each 95% efficient under normal noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.fitting.families.base import Minimum, NoiseEstimate
from jaxcal.fitting.families.gaussian import Gaussian
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Terms, Weighting
from jaxcal.numerics.order import at_positions

HUBER = 1.345
CAUCHY = 2.385
_EFFICIENCY = 0.95
_MAD_OF_NORMAL = 0.6744897501960817


class Loss(NamedTuple):
    rho: Callable[[Array], Array]
    weight: Callable[[Array], Array]  # ρ'(r) / r
    rho_second: Callable[[Array], Array]  # ρ''(r)


def _huber_rho(r: Array) -> Array:
    inner = jnp.minimum(jnp.abs(r), HUBER)
    return inner * (jnp.abs(r) - inner / 2)


def _cauchy_weight(r: Array) -> Array:
    return 1 / (1 + (r / CAUCHY) ** 2)


LOSSES = {
    "huber": Loss(
        rho=_huber_rho,
        weight=lambda r: HUBER / jnp.maximum(jnp.abs(r), HUBER),
        rho_second=lambda r: (jnp.abs(r) <= HUBER).astype(r.dtype),
    ),
    "cauchy": Loss(
        rho=lambda r: CAUCHY**2 / 2 * jnp.log1p((r / CAUCHY) ** 2),
        weight=_cauchy_weight,
        rho_second=lambda r: _cauchy_weight(r) * (2 * _cauchy_weight(r) - 1),
    ),
}


class Robust(Gaussian):
    """An M-estimate, which minimises `Σ ρ(r / s)` for `s` a median absolute residual."""

    needs_curve = True
    is_quadratic = False

    def terms(self, observed: Observed, weighting: Weighting | None) -> Callable[[Curve], Terms]:
        plain = super().terms(observed, weighting)
        # Huber's loss is convex, so it leads the way for one that may ignore what is far off.
        first, final = LOSSES["huber"], LOSSES[self.loss]
        settled = weighting is None or weighting.settled

        def terms(curve: Curve) -> Terms:
            columns, r, _, size, _ = plain(curve)
            losses = jnp.where(settled, final.rho(r), first.rho(r))
            root_weights = jnp.sqrt(jnp.where(settled, final.weight(r), first.weight(r)))
            return Terms(columns * root_weights, r * root_weights, losses, size)

        return terms

    def information(self, observed: Observed, weighting: Weighting | None, curve: Curve) -> Terms:
        return super().terms(observed, weighting)(curve)

    def first_weighting(self, observed: Observed, fitted: Callable[[], Array]) -> Weighting:
        first = super().first_weighting(observed, fitted)
        if not self.level_count:
            return first
        return first._replace(levels=self._levels(observed, first, fitted(), jnp.zeros(())))

    def estimate_noise(self, observed: Observed, minimum: Minimum) -> NoiseEstimate:
        """Huber's (1973) covariance of an M-estimate, with his small-sample factor."""
        white, loss = self.whitener(observed, minimum.weighting), LOSSES[self.loss]
        residuals, used = white(minimum.curve.fitted - observed.y), observed.used_parts
        count, dof = minimum.count, minimum.dof
        total, seconds = observed.pool.total, loss.rho_second(residuals)
        second = total(jnp.sum(seconds, where=used)) / count
        variance = total(jnp.sum((seconds - second) ** 2, where=used)) / count
        correction = 1 + (count - dof) / count * variance / second**2
        psi = residuals * loss.weight(residuals)
        factor = correction * jnp.sqrt(total(psi @ psi) / dof) / jnp.maximum(second, 0)
        t_dof = dof
        if self.weights.known:
            # Outliers add to the known noise, but small residuals take nothing from it.
            least = 1 / math.sqrt(_EFFICIENCY)
            t_dof = jnp.where(factor > least, dof, math.inf)
            factor = jnp.fmax(factor, least)
        details = super().estimate_noise(observed, minimum).details
        scores = minimum.scores * loss.weight(residuals) / second
        return NoiseEstimate(factor, t_dof, details, hessian=second, scores=scores)

    def multistart_criterion(self, value: Array, details: FitDetails) -> Array:
        if self.weights.known:
            return value
        level = 0 if self.group_count else details.count * jnp.log(details.sigma)
        return value + level - details.log_det

    def _spreads(
        self, observed: Observed, residuals: Array, members: Array, group_dof: Array
    ) -> Array:
        pool = observed.pool
        members, residuals = pool.gathered(members), pool.gathered(residuals)
        counts = members.sum(axis=1)
        # A fit can pass through p points, so with few others the median is taken higher up.
        p = pool.over_parameters(jnp.ones(observed.free, counts.dtype))
        through = counts * p / counts.sum()
        middle = jnp.maximum((counts - 1) / 2, through + (counts - 1 - through) / 4)
        sizes = jnp.where(members, jnp.abs(residuals), jnp.inf)
        return jax.vmap(at_positions)(sizes, jnp.minimum(middle, counts - 1)) / _MAD_OF_NORMAL
