"""Counts of independent events."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.scipy import special

from jaxcal.fitting.families.law import CountLaw, Pointwise, count_terms
from jaxcal.numerics.namespace import AnyArray

_NEARLY_NORMAL = 1e3


class Poisson(CountLaw):
    """Counts whose mean `μ` the model gives. Their variance is `μ` too.

    Examples:
        >>> import jaxcal as jc
        >>> poisson = jc.families.Poisson()
        >>> fit = jc.fit(lambda t, rate: rate * t, [1, 2, 5], [3, 4, 9], 1.0, family=poisson)
        >>> print(f"{fit.theta:.1f} ± {fit.stderr:.1f}")
        2.0 ± 0.5
    """

    def logpdf(self, y: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        return y * jnp.log(jnp.where(y > 0, fitted, 1)) - fitted - special.gammaln(y + 1)

    def pointwise(self, y: Array, fitted: Array, dispersion: AnyArray) -> Pointwise:
        return count_terms(y, fitted)

    def variance(self, fitted: AnyArray, dispersion: AnyArray) -> AnyArray:
        return fitted

    def sample(self, key: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        return poisson_counts(key, fitted)

    def quantile(self, level: float, fitted: np.ndarray, dispersion: AnyArray) -> np.ndarray:
        return scipy.stats.poisson.ppf(level, np.maximum(fitted, 0))

    def log_tail(self, y: Array, fitted: Array, dispersion: AnyArray, above: Array) -> Array:
        at_least = jnp.where(y > 0, special.gammainc(jnp.maximum(y, 1), fitted), 1)
        return jnp.log(jnp.where(above, at_least, special.gammaincc(y + 1, fitted)))


def poisson_counts(key: Array, mean: Array) -> Array:
    """JAX draws in single precision, which is too coarse for large means: those are nearly normal."""
    for_small, for_large = jax.random.split(key)
    small = jax.random.poisson(for_small, jnp.clip(mean, 0, _NEARLY_NORMAL)).astype(mean.dtype)
    z = jax.random.normal(for_large, mean.shape, mean.dtype)
    large = jnp.round(mean + jnp.sqrt(jnp.abs(mean)) * z + (z**2 - 1) / 6)  # Cornish and Fisher
    return jnp.where(mean < _NEARLY_NORMAL, small, large)
