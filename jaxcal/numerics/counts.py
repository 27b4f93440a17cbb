"""Quantiles of Poisson and binomial counts, by summing their masses inwards from both tails."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxcal.numerics.elementary import polynomial
from jaxcal.numerics.lanes import any_lane, replace_if

_WINDOW = 32  # counts in one step of the sum
_WIDEST = 300.0  # the standard deviation beyond which an asymptotic expansion serves
_USUAL_LEAST = 1e-20  # for smaller probabilities the sum starts further out
_SERIES_FROM = 16
_STIRLING_ERRORS = np.array(
    [0, *(math.lgamma(k + 1) - (k + 0.5) * math.log(k) + k for k in range(1, _SERIES_FROM))]
)


def poisson_quantile(u: Array, mean: Array) -> Array:
    """For `u` strictly between 0 and 1. The arguments broadcast."""

    def log_mass(k: Array) -> Array:
        return _log_poisson(k, mean[..., None])

    return _quantile(u, log_mass, (mean, mean, mean, mean), jnp.inf)


def binomial_quantile(u: Array, trials: Array, p: Array) -> Array:
    """As `poisson_quantile`."""
    trials, p = jnp.broadcast_arrays(trials, p)

    def log_mass(k: Array) -> Array:
        # A binomial count is one of two Poisson counts, given their sum.
        n, share = trials[..., None], p[..., None]
        joint = _log_poisson(k, n * share) + _log_poisson(n - k, n * (1 - share))
        return joint - _log_poisson(n, n)

    variance = trials * p * (1 - p)
    cumulants = trials * p, variance, variance * (1 - 2 * p), variance * (1 - 6 * p * (1 - p))
    return _quantile(u, log_mass, cumulants, trials)


def _quantile(
    u: Array, log_mass: Callable[[Array], Array], cumulants: tuple[Array, ...], most: Array | float
) -> Array:
    """The least `k` with `P(X ≤ k) ≥ u`.

    The sums depend on the parameters alone, so under `vmap` all draws share them where they can.
    """
    mean, variance = cumulants[:2]
    is_summed = variance <= _WIDEST**2
    # By Bernstein's inequality, less than exp(−depth) of the mass lies beyond these ends.
    is_far = any_lane((u < _USUAL_LEAST).any())
    depth = jnp.where(is_far, 730, 65).astype(u.dtype)
    reach = depth / 3 + jnp.sqrt(depth**2 / 9 + 2 * depth * variance)
    low = jnp.maximum(jnp.floor(mean - reach), 0)
    high = jnp.minimum(jnp.ceil(mean + reach), most)
    upper = u > 0.5
    # The slack keeps a probability that is exactly on a step, such as ½, on its lower side.
    slack = 16 * jnp.finfo(u.dtype).eps
    tail = jnp.where(upper, (1 - u) * (1 + slack), u * (1 - slack))

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, sums, passed = state
        steps = done + jnp.arange(_WINDOW, dtype=u.dtype)
        counts = jnp.stack([low[..., None] + steps, high[..., None] - steps])
        sums = sums[..., None] + jnp.cumsum(jnp.exp(log_mass(counts)), axis=-1)
        own = jnp.where(upper[..., None], sums[1], sums[0])
        passed += jnp.sum(own < tail[..., None], axis=-1, dtype=u.dtype)
        return done + _WINDOW, sums[..., -1], passed

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        done, sums, _ = state
        return any_lane((is_summed & (done <= high - low) & (sums <= 0.5 + slack)).any())

    shape = jnp.broadcast_shapes(u.shape, mean.shape)
    first = jnp.zeros((), u.dtype), jnp.zeros((2, *mean.shape), u.dtype), jnp.zeros(shape, u.dtype)
    *_, passed = lax.while_loop(unfinished, advance, first)
    summed = jnp.where(upper, high - passed, low + passed)

    def with_wide() -> Array:
        return jnp.where(is_summed, summed, _cornish_fisher(u, *cumulants))

    return replace_if(~is_summed.all(), with_wide, summed)


def _cornish_fisher(u: Array, mean: Array, variance: Array, third: Array, fourth: Array) -> Array:
    """The expansion of a quantile to second order, with Sheppard's correction for the lattice."""
    z = ndtri(u)
    skew, kurtosis = third / variance, fourth / variance
    second = kurtosis * (z**3 - 3 * z) / 24 - skew**2 * (2 * z**3 - 5 * z) / 36 - z / 24
    sd = jnp.sqrt(variance)
    return jnp.ceil(mean + (sd * z + skew * (z**2 - 1) / 6 + second / sd - 0.5))


def stirling_series(z: Array) -> Array:
    """Five terms of `log Γ(z) − (z − ½) log z + z − ½ log 2π`, for a large `z`."""
    return polynomial(1 / z**2, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]) / z


def _log_poisson(k: Array, mean: Array) -> Array:
    """The log mass in its saddle-point form, in which large terms do not cancel (Loader, 2000)."""
    gap = k - mean
    deviance = k * jnp.log1p(gap / mean) - gap
    series = stirling_series(k)
    exact = jnp.asarray(_STIRLING_ERRORS, k.dtype).at[k.astype(np.int32)].get(mode="clip")
    log_factor = jnp.where(k < _SERIES_FROM, exact, series + math.log(2 * math.pi) / 2)
    logs = -deviance - log_factor - jnp.log(k) / 2
    return jnp.select([k < 0, k == 0], [-jnp.inf, -mean], logs)
