"""Normal noise that is correlated from each observation to the next."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Components
from jaxcal.fitting.families.base import Minimum, NoiseEstimate
from jaxcal.fitting.families.gaussian import Gaussian
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Weighting
from jaxcal.fitting.whitening import Lags, Whitener
from jaxcal.numerics.curvature import Root, products
from jaxcal.numerics.newton import elementwise_slope, stationary_point

_LEAST_CURVATURE = 0.5  # in the log odds, where the likelihood is level up to the limit on ρ


class Autoregressive(Gaussian):
    """AR(1) noise along the first axis of `y`: observations `k` apart have the correlation `ρᵏ`.

    `ρ` maximises the restricted likelihood (Patterson and Thompson, 1971) of the linearised model,
    since the residuals' own correlation is too low. The nuisance is `odds = (1 + ρ) / (1 − ρ)`.
    """

    needs_curve = True
    reweights = True

    @property
    def estimated_count(self) -> int:
        return super().estimated_count + 1

    def whitener(self, observed: Observed, weighting: Weighting | None) -> Whitener:
        white = super().whitener(observed, weighting)
        if weighting is None or weighting.odds is None:
            return white
        return white._replace(lags=Lags.of(_rho(weighting.odds), observed.shape, observed.used))

    def first_weighting(self, observed: Observed, fitted: Callable[[], Array]) -> Weighting:
        first = super().first_weighting(observed, fitted)
        return first._replace(odds=jnp.ones((), observed.y.real.dtype))

    def refresh(self, observed: Observed, old: Weighting, curve: Curve, root: Root) -> Weighting:
        restricted = _Restricted(self, observed, old, curve, root)
        # Nearer to 1, the series could not be told from a random walk.
        limit = jnp.log(jnp.asarray(4 * observed.shape[0], old.odds.dtype))
        best = stationary_point(restricted.slope, jnp.log(old.odds), -limit, limit)
        return super().refresh(observed, old, curve, root)._replace(odds=jnp.exp(best))

    def equations(
        self, observed: Observed, weighting: Weighting, curve: Curve, root: Root
    ) -> Array:
        slope = _Restricted(self, observed, weighting, curve, root).slope(jnp.log(weighting.odds))
        if not self.level_count:
            return slope[None]
        levels = super().refresh(observed, weighting, curve, root).levels
        return jnp.append(weighting.levels - levels, slope)

    def estimates(self, details: FitDetails) -> Weighting:
        return super().estimates(details)._replace(odds=(1 + details.rho) / (1 - details.rho))

    def estimate_noise(self, observed: Observed, minimum: Minimum) -> NoiseEstimate:
        curve, weighting, root = minimum[:3]
        usual = super().estimate_noise(observed, minimum)
        usual = usual._replace(details=usual.details._replace(rho=_rho(weighting.odds)))
        if self.group_count or observed.pool.axis:
            return usual
        # Satterthwaite's degrees of freedom, from how each direction's variance depends on ρ.
        restricted = _Restricted(self, observed, weighting, curve, root)
        log_odds = jnp.log(weighting.odds)
        curvature = elementwise_slope(restricted.slope)(log_odds)
        precision, change = jax.jvp(restricted.precision, (log_odds,), (jnp.ones_like(log_odds),))
        slopes, axes = jnp.linalg.eigh(jnp.nan_to_num(change / precision[0, 0]))
        roots = (root.factor @ axes).T[..., None]
        slopes = slopes / jnp.sqrt(2 * jnp.fmax(curvature, _LEAST_CURVATURE))
        components = Components(roots, jnp.full_like(slopes, usual.t_dof), slopes)
        return usual._replace(components=components)


class _Restricted:
    """Minus the restricted log-likelihood, as a function of the log odds."""

    def __init__(
        self,
        family: Autoregressive,
        observed: Observed,
        weighting: Weighting,
        curve: Curve,
        root: Root,
    ) -> None:
        self.family = family
        self.observed = observed
        self.weighting = weighting
        self.columns = root.factor.T @ curve.columns
        self.misses = curve.fitted - observed.y
        # Priors, bounds and other data sets hold the parameters too, whatever ρ is.
        white = family.whitener(observed, weighting)
        gram, self.held_gradient, _ = products(white(self.columns), white(self.misses))
        self.held_gram = jnp.eye(len(gram), dtype=gram.dtype) - gram
        self.dof = observed.pool.total(observed.used_count - jnp.trace(gram))

    def slope(self, log_odds: Array) -> Array:
        return elementwise_slope(self._criterion)(log_odds)

    def precision(self, log_odds: Array) -> Array:
        """Proportional to the inverse of the covariance, in the root's coordinates."""
        gram, squares, _ = self._sums(log_odds)
        return gram if self.family.weights.known else gram / squares

    def _criterion(self, log_odds: Array) -> Array:
        _, squares, log_dets = self._sums(log_odds)
        misfit = squares if self.family.weights.known else self.dof * jnp.log(squares)
        return misfit / 2 + log_dets

    def _sums(self, log_odds: Array) -> tuple[Array, Array, Array]:
        """The curvature, the least sum of squares, and the determinants' part of the criterion."""
        observed, total = self.observed, self.observed.pool.total
        white = self.family.whitener(observed, self.weighting._replace(odds=jnp.exp(log_odds)))
        columns, residuals = white(self.columns), white(self.misses)
        gram = columns @ columns.T + self.held_gram
        lower = jnp.linalg.cholesky(gram)
        gradient = columns @ residuals - self.held_gradient
        explained = jax.scipy.linalg.solve_triangular(lower, gradient, lower=True)
        log_dets = jnp.log(jnp.diag(lower)).sum() - white.log_det(observed.y.size) * observed.parts
        return gram, total(residuals @ residuals - explained @ explained), total(log_dets)


def _rho(odds: Array) -> Array:
    return (odds - 1) / (odds + 1)
