"""Normal noise, where some observations are only limits."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.families.base import Minimum, NoiseEstimate
from jaxcal.fitting.families.gaussian import Gaussian
from jaxcal.fitting.families.levels import Levels
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Terms, Weighting
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.namespace import AnyArray, PyTree

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_FRACTION_TERMS = 10
_CERTAIN = 10  # standard deviations inside its limit, beyond which an observation says nothing


class Censored(Gaussian):
    """Maximum likelihood, in which a limit counts by the chance of lying beyond it (Tobin, 1958).

    The errors come from the observed information in the parameters and the noise level together.
    """

    censoring: Censoring  # type: ignore[misc]

    needs_curve = True
    is_quadratic = False

    def terms(self, observed: Observed, weighting: Weighting | None) -> Callable[[Curve], Terms]:
        plain, sides = super().terms(observed, weighting), self._sides(observed)
        # The first round takes the limits as values, which needs no noise level.
        sides = jnp.where(weighting is None or weighting.settled, sides, 0)

        def terms(curve: Curve) -> Terms:
            usual = plain(curve)
            inside = jnp.minimum(sides * usual.residuals, _CERTAIN)
            _, hazard, excess = _tail(inside)
            root_weights = jnp.where(sides == 0, 1, jnp.sqrt(hazard * excess))
            residuals = jnp.where(sides == 0, usual.residuals, -sides * jnp.sqrt(hazard / excess))
            losses = _losses(usual.residuals, sides)
            return Terms(usual.columns * root_weights, residuals, losses, usual.size)

        return terms

    def refresh(self, observed: Observed, old: Weighting, curve: Curve, root: Root) -> Weighting:
        new = self.weights_at(observed, old._replace(settled=jnp.bool_(True)), curve.fitted)
        if not self.level_count:
            return new
        group_dof = self._group_dof(observed, old, curve, root)
        plain = self._levels(observed, new, curve.fitted, group_dof)
        start = jnp.where(old.settled, old.levels, plain)
        least = self._least_level(observed, new, curve.fitted)
        root = Root(root.basis * old.settled, root.determined)  # the first was that of other terms
        levels = self._likelihood(observed, new).refreshed(curve, start, root, least)
        return new._replace(levels=levels)

    def equations(
        self, observed: Observed, weighting: Weighting, curve: Curve, root: Root
    ) -> Array:
        return self._likelihood(observed, weighting).slope(curve.fitted, jnp.log(weighting.levels))

    def estimate_noise(self, observed: Observed, minimum: Minimum) -> NoiseEstimate:
        weighting, fitted, pool = minimum.weighting, minimum.curve.fitted, observed.pool
        white, sides = self.whitener(observed, weighting), self._sides(observed)
        losses = _losses(white(fitted - observed.y), sides).sum()
        values = white._replace(used=observed.used_parts & (sides == 0))
        loglik = values.log_det(observed.y.size) - _LOG_ROOT_TWO_PI * values.used.sum() - losses
        usual = super().estimate_noise(observed, minimum)
        details = usual.details._replace(
            rss=self.rss(observed, weighting, fitted),
            loglik=pool.total(loglik),
            deviance=2 * losses,
        )
        if not self.level_count:
            return usual._replace(details=details)
        likelihood, logs = self._likelihood(observed, weighting), jnp.log(weighting.levels)
        _, cross, profiled = likelihood.coupling(minimum.curve, logs, minimum.root)
        # Exact data hold the level at its floor, where it is no maximum.
        shares = jnp.where(profiled > 0, cross.T / (profiled + jnp.sum(cross**2, axis=1)), 0)
        # As for least squares, whose variance by maximum likelihood is too small by this factor.
        spare = jnp.where(minimum.dof > 0, minimum.dof / minimum.count, jnp.nan)
        return NoiseEstimate(
            factor=spare**-0.5,
            t_dof=minimum.dof,
            details=details._replace(group_dof=(spare * profiled / 2).reshape(details.sigma.shape)),
            information=jnp.eye(len(shares), dtype=shares.dtype) - shares @ cross,
            scores=minimum.scores - shares @ likelihood.scores(fitted, logs),
        )

    def noise_level(self, details: FitDetails) -> AnyArray:
        if self.weights.known:
            return details.sigma
        return details.sigma * np.sqrt((details.dof + details.rank) / details.dof)

    def multistart_criterion(self, value: Array, details: FitDetails) -> Array:
        return -details.loglik

    def _sides(self, observed: Observed) -> Array:
        sides = self.censoring.sides(observed.shape).ravel()
        return jnp.where(observed.used_parts, sides, 0).astype(observed.y.dtype)

    def _likelihood(self, observed: Observed, weighting: Weighting) -> Levels:
        white = self.whitener(observed, weighting._replace(levels=None))
        sides = self._sides(observed)

        def losses(fitted: Array, logs: Array) -> Array:
            standard = white(fitted - observed.y) * jnp.exp(-logs)
            return _losses(standard, sides) + jnp.where(sides == 0, logs, 0)

        return Levels(observed, losses, self._members(observed), self._level_index)


def _losses(standard: Array, sides: Array) -> Array:
    """From the standardised residuals, fitted less observed."""
    return jnp.where(sides == 0, standard**2 / 2, _tail(sides * standard)[0])


@jax.custom_jvp
def _tail(u: Array) -> tuple[Array, Array, Array]:
    """`−log Φ(u)`, the hazard `λ = φ(u) / Φ(u)`, and its excess `λ + u`.

    Their derivatives follow from them, so one `erfc` serves for all, which is slow to compile.
    """
    far = u < -(jnp.finfo(u.dtype).eps ** (-1 / 16))  # where `λ + u` would cancel
    near, depth = jnp.where(far, 0, u), jnp.where(far, -u, 1)
    chance = jax.scipy.special.erfc(-near / math.sqrt(2)) / 2
    excess = jnp.zeros_like(u)
    for k in range(_FRACTION_TERMS, 0, -1):  # Laplace's continued fraction
        excess = k / (depth + excess)
    minus_log_density = u**2 / 2 + _LOG_ROOT_TWO_PI
    hazard = jnp.where(far, depth + excess, jnp.exp(-minus_log_density) / chance)
    loss = jnp.where(far, minus_log_density + jnp.log(hazard), -jnp.log(chance))
    return loss, hazard, jnp.where(far, excess, hazard + u)


@_tail.defjvp
def _tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[PyTree, PyTree]:
    _, hazard, excess = values = _tail(*primals)
    slopes = -hazard, -hazard * excess, 1 - hazard * excess
    return values, tuple(slope * tangents[0] for slope in slopes)
