"""Counts that scatter more than Poisson's."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special

from jaxcal.fitting.families.law import CountLaw, Pointwise, count_terms
from jaxcal.fitting.families.poisson import poisson_counts
from jaxcal.numerics.counts import stirling_series
from jaxcal.numerics.namespace import AnyArray

_SHIFT = 12  # the argument from which five terms of Stirling's series are exact


class NegativeBinomial(CountLaw):
    """Counts whose mean `μ` the model gives, with the variance `μ + dispersion · μ²`.

    The dispersion is estimated by maximum likelihood, and is the fit's `dispersion`.
    """

    has_dispersion = True

    def logpdf(self, y: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        size = 1 / dispersion
        poisson = y * jnp.log(jnp.where(y > 0, fitted, 1)) - special.gammaln(y + 1)
        return poisson + _log_rising(y, size) - (y + size) * jnp.log1p(fitted / size)

    def pointwise(self, y: Array, fitted: Array, dispersion: AnyArray) -> Pointwise:
        size = 1 / dispersion
        own, whole = count_terms(y, fitted), count_terms(y + size, fitted + size)
        share = size / (fitted + size)
        return Pointwise(own.loss - whole.loss, own.slope * share, own.weight * share)

    def variance(self, fitted: AnyArray, dispersion: AnyArray) -> AnyArray:
        return fitted + dispersion * fitted**2

    def sample(self, key: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        for_rate, for_count = jax.random.split(key)
        factor = dispersion * jax.random.gamma(for_rate, 1 / dispersion, fitted.shape, fitted.dtype)
        return poisson_counts(for_count, fitted * factor)

    def quantile(self, level: float, fitted: np.ndarray, dispersion: AnyArray) -> np.ndarray:
        chance = 1 / (1 + dispersion * np.maximum(fitted, 0))
        return scipy.stats.nbinom.ppf(level, 1 / dispersion, chance)

    def log_tail(self, y: Array, fitted: Array, dispersion: AnyArray, above: Array) -> Array:
        size = jnp.broadcast_to(1 / dispersion, y.shape)
        count = jnp.where(above, jnp.maximum(y, 1), y + 1)
        return jnp.where(above & (y == 0), 0, jnp.log(_tail(size, fitted, count, above)))


def _log_rising(y: Array, size: Array) -> Array:
    """`log Γ(y + size) − log Γ(size) − y log(size)`, whose terms cancel where `size` is large.

    Stirling's series gives it at a larger size, and `Γ(z + 1) = z Γ(z)` leads back from there.
    """
    large = size + _SHIFT
    stirling = (y + large - 0.5) * jnp.log1p(y / large) - y
    stirling = stirling + stirling_series(y + large) - stirling_series(large)
    steps = jnp.arange(_SHIFT, dtype=stirling.dtype).reshape(-1, *[1] * stirling.ndim)
    return stirling + y * jnp.log1p(_SHIFT / size) - jnp.log1p(y / (size + steps)).sum(axis=0)


@jax.custom_jvp
def _tail(size: Array, mean: Array, count: Array, above: Array) -> Array:
    """The chance of `count` or more where `above`, and else of less."""
    a, b = jnp.where(above, count, size), jnp.where(above, size, count)
    return special.betainc(a, b, jnp.where(above, mean, size) / (mean + size))


@functools.partial(_tail.defjvp, symbolic_zeros=True)
def _tail_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """JAX has no derivative in `size`. Differences give it, and are costly, so only on demand."""
    size, mean, count, above = primals
    if isinstance(tangents[0], SymbolicZero):
        value = _tail(*primals)
        change = jnp.zeros_like(value)
    else:
        step = size * jnp.finfo(mean.dtype).eps ** 0.25
        sizes = jnp.stack([size, size + step, size - step])  # in one call, which compiles once
        value, up, down = _tail(*jnp.broadcast_arrays(sizes, mean, count, above))
        change = (up - down) / (2 * step) * tangents[0]
    if not isinstance(tangents[1], SymbolicZero):
        last_below = jnp.exp(NegativeBinomial().logpdf(count - 1, mean, 1 / size))
        slope = last_below * (count - 1 + size) / (mean + size)
        change += jnp.where(above, slope, -slope) * tangents[1]
    return value, change
