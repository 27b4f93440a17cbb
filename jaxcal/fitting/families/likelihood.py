"""Maximum likelihood for independent observations under any `Law`."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.fitting.families.base import Family, Minimum, NoiseEstimate
from jaxcal.fitting.families.custom import differentiated
from jaxcal.fitting.families.law import CountLaw, Law, Pointwise
from jaxcal.fitting.families.levels import Levels
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Terms, Weighting
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.numerics.newton import elementwise_slope

_FIRST_DISPERSION = 0.1
_LEAST_HESSIAN = 0.05  # beside the search's curvature. A loss with a kink, like Laplace's, has less


class Likelihood(Family):
    """Fisher scoring, which is Gauss–Newton with the weights `1 / variance(fitted)`.

    The deviance judges each step (McCullagh and Nelder, 1989). The nuisance is any dispersion.
    """

    law: Law  # type: ignore[misc]

    needs_curve = True

    @property
    def level_count(self) -> int:
        return int(self.law.has_dispersion)

    def response(self, y: AnyArray) -> AnyArray:
        if not self.law.arrays():
            return y
        return y / namespace(y, self.law.scale).maximum(self.law.scale, 1)

    def whitener(self, observed: Observed, weighting: Weighting | None) -> Whitener:
        xp, used = namespace(observed.y, self.law.scale), observed.used
        if weighting is not None and weighting.weights is not None:
            return Whitener(used, xp.sqrt(weighting.weights))
        if not self.law.is_count:
            return Whitener(used)
        # The data stand for their means, with one count's worth added for a variance of zero.
        variance = self.law.variance(observed.y.reshape(observed.shape), 0)
        return Whitener(used, ((variance + 1 / xp.maximum(self.law.scale, 1) ** 2) ** -0.5).ravel())

    def terms(self, observed: Observed, weighting: Weighting | None) -> Callable[[Curve], Terms]:
        size = jnp.sum(self.whitener(observed, None)(observed.y) ** 2) if self.law.is_count else 0.0

        def terms(curve: Curve) -> Terms:
            parts = self._pointwise(observed, curve.fitted, _dispersion(weighting))
            return _as_terms(parts, curve, observed.used)._replace(size=size)

        return terms

    def information(self, observed: Observed, weighting: Weighting | None, curve: Curve) -> Terms:
        parts = self._pointwise(observed, curve.fitted, _dispersion(weighting), for_errors=True)
        if isinstance(self.law, CountLaw):
            is_empty = self.law.is_empty(curve.fitted.reshape(observed.shape)).ravel()
            curve = curve._replace(columns=jnp.where(is_empty, 0, curve.columns))
        return _as_terms(parts, curve, observed.used)

    def first_weighting(self, observed: Observed, fitted: Callable[[], Array]) -> Weighting:
        levels = jnp.full(1, _FIRST_DISPERSION, observed.y.dtype) if self.reweights else None
        return Weighting(levels=levels, settled=jnp.bool_(False))

    def refresh(self, observed: Observed, old: Weighting, curve: Curve, root: Root) -> Weighting:
        # Below this, the dispersion adds nothing that rounding would not hide.
        largest = jnp.max(observed.pool.gathered(jnp.nan_to_num(observed.y)), initial=1)
        least = jnp.finfo(largest.dtype).eps ** 0.5 / largest
        levels = self._dispersions(observed).refreshed(curve, old.levels, root, least[None])
        return Weighting(levels=levels, settled=jnp.bool_(True))

    def equations(
        self, observed: Observed, weighting: Weighting, curve: Curve, root: Root
    ) -> Array:
        return self._dispersions(observed).slope(curve.fitted, jnp.log(weighting.levels))

    def weights_at(self, observed: Observed, estimates: Weighting, fitted: Array) -> Weighting:
        parts = self._pointwise(observed, fitted, _dispersion(estimates), for_errors=True)
        return estimates._replace(weights=parts.weight)

    def rss(self, observed: Observed, weighting: Weighting | None, fitted: Array) -> Array:
        """Pearson's χ² for counts, and else the plain sum of squares. Limits take no part."""
        weights = None
        if self.law.is_count:
            y, mean = observed.y.reshape(observed.shape), fitted.reshape(observed.shape)
            weights = self.law.information(y, mean, _dispersion(weighting)).ravel()
        misses = self.whitener(observed, Weighting(weights))(fitted - observed.y)
        return jnp.sum(self.without_limits(observed, misses) ** 2)

    def estimate_noise(self, observed: Observed, minimum: Minimum) -> NoiseEstimate:
        fitted, dof, pool = minimum.curve.fitted, minimum.dof, observed.pool
        dispersion, used = _dispersion(minimum.weighting), observed.used_parts
        loglik = self.log_likelihood(observed, fitted, dispersion)
        deviance = 2 * jnp.sum(minimum.terms.losses)
        if not self.law.is_count:
            saturated = self.without_limits(observed, self._logs(observed, observed.y, dispersion))
            deviance = 2 * (jnp.sum(saturated, where=used) - loglik)
        rss = self.rss(observed, minimum.weighting, fitted)
        details = FitDetails(
            rss=rss,
            count=minimum.count,
            dof=dof,
            sigma=jnp.sqrt(pool.total(rss) / jnp.where(dof > 0, dof, jnp.nan)),
            group_dof=dof,
            log_det=jnp.zeros_like(dof),
            loglik=pool.total(loglik),
            deviance=deviance,
            dispersion=dispersion,
        )
        t_dof = dof if self.law.has_dispersion else jnp.full_like(dof, math.inf)
        has_fisher = self.law.is_count and self.censoring is None
        hessian = None if has_fisher else self._hessian(observed, minimum)
        return NoiseEstimate(jnp.ones_like(dof), t_dof, details, hessian, information=hessian)

    def log_likelihood(self, observed: Observed, fitted: Array, dispersion: AnyArray) -> Array:
        return jnp.sum(self._logs(observed, fitted, dispersion), where=observed.used_parts)

    def sample(self, key: Array, observed: Observed, fitted: Array) -> Array:
        return self.law.sample(key, fitted.reshape(observed.shape)).ravel()

    def resample(self, key: Array, observed: Observed, details: FitDetails, t_dof: Array) -> Array:
        assert details.curve is not None
        fitted = details.curve.fitted.reshape(observed.shape)
        return self.law.sample(key, fitted, details.dispersion).ravel()

    def multistart_criterion(self, value: Array, details: FitDetails) -> Array:
        return -details.loglik if self.reweights else value

    def _shaped(self, observed: Observed, fitted: Array) -> tuple[Array, Array]:
        """The observations and fitted values, where the latter stand in for any that are unused."""
        y = observed.y
        if observed.used is not None:
            y = jnp.where(observed.used, y, lax.stop_gradient(fitted))
        return y.reshape(observed.shape), fitted.reshape(observed.shape)

    def _logs(self, observed: Observed, fitted: Array, dispersion: AnyArray) -> Array:
        """Each element's log-likelihood, flat."""
        y, fitted = self._shaped(observed, fitted)
        logs = self.law.logpdf(y, fitted, dispersion)
        if self.censoring is not None:
            sides = self.censoring.sides(observed.shape)
            logs = jnp.where(sides == 0, logs, self._log_tail(y, fitted, dispersion, sides))
        return logs.ravel()

    def _log_tail(self, y: Array, fitted: Array, dispersion: AnyArray, sides: Array) -> Array:
        # What is not a limit must not spoil a derivative, though its tail goes unused.
        fitted = jnp.where(sides == 0, lax.stop_gradient(fitted), fitted)
        if self.law.is_count:
            y = jnp.where(sides == 0, 0, y)  # the quickest tail, since all wait for the slowest
        return self.law.log_tail(y, fitted, dispersion, sides > 0)

    def _pointwise(
        self, observed: Observed, fitted: Array, dispersion: AnyArray, for_errors: bool = False
    ) -> Pointwise:
        y, fitted = self._shaped(observed, fitted)
        parts = self.law.pointwise(y, fitted, dispersion)
        if for_errors:
            parts = parts._replace(weight=self.law.information(y, fitted, dispersion))
        if self.censoring is not None:
            sides = self.censoring.sides(observed.shape)
            tails = differentiated(lambda mean: -self._log_tail(y, mean, dispersion, sides), fitted)
            parts = select(sides == 0, parts, tails)
        return jax.tree.map(jnp.ravel, parts)

    def _dispersions(self, observed: Observed) -> Levels:
        def losses(fitted: Array, logs: Array) -> Array:
            return -self._logs(observed, fitted, jnp.exp(logs).reshape(observed.shape))

        return Levels(observed, losses, observed.used_parts[None])

    def _hessian(self, observed: Observed, minimum: Minimum) -> Array:
        """The observed information, in the coordinates where the search's curvature is the identity."""
        fitted, used = minimum.curve.fitted, observed.used_parts
        dispersion = _dispersion(minimum.weighting)
        slope_at = elementwise_slope(lambda fitted: -self._logs(observed, fitted, dispersion))
        slope, second = jax.jvp(slope_at, (fitted,), (jnp.ones_like(fitted),))
        excess = second - self._pointwise(observed, fitted, dispersion, for_errors=True).weight
        if observed.multiplicity is not None:
            slope, excess = slope * observed.multiplicity, excess * observed.multiplicity
        basis = minimum.root.factor
        columns = jnp.where(used, basis.T @ minimum.curve.columns, 0)
        of_model = basis.T @ minimum.model_curvature(jnp.where(used, slope, 0)) @ basis
        correction = (columns * jnp.where(used, excess, 0)) @ columns.T + of_model
        identity = jnp.eye(len(basis), dtype=basis.dtype)
        hessian = identity + observed.pool.joined_matrix(correction)
        is_curved = observed.pool.total(jnp.sum(second != 0, where=used)) > 0
        is_sound = jnp.linalg.eigvalsh(jnp.nan_to_num(hessian))[0] > _LEAST_HESSIAN
        return jnp.where(is_curved & is_sound, hessian, identity)


def _dispersion(weighting: Weighting | None) -> Array | None:
    return None if weighting is None or weighting.levels is None else weighting.levels[0]


def _as_terms(parts: Pointwise, curve: Curve, used: AnyArray) -> Terms:
    root_weights = jnp.sqrt(parts.weight)
    terms = curve.columns * root_weights, parts.slope / root_weights, parts.loss
    if used is not None:
        terms = jax.tree.map(lambda values: jnp.where(used, values, 0), terms)
    return Terms(*terms, is_standard=True)
