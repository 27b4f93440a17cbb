"""Counts that scatter more than Poisson's."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special

from jaxcal.fitting.families.law import Law, Pointwise, count_terms
from jaxcal.fitting.families.poisson import poisson_counts
from jaxcal.numerics.namespace import AnyArray

_STIRLING = 30  # the size from which three terms of Stirling's series are exact


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NegativeBinomial(Law):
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
        tail = _betainc(size, count, above, jnp.where(above, fitted, size) / (fitted + size))
        return jnp.where(above & (y == 0), 0, jnp.log(tail))


def _log_rising(y: Array, size: Array) -> Array:
    """`log Γ(y + size) − log Γ(size) − y log(size)`, whose terms cancel where `size` is large."""
    small, large = jnp.minimum(size, _STIRLING), jnp.where(size < _STIRLING, _STIRLING, size)
    direct = special.gammaln(y + small) - special.gammaln(small) - y * jnp.log(small)

    def series(z: Array) -> Array:
        return (1 / 12 - (1 / 360 - 1 / (1260 * z**2)) / z**2) / z

    stirling = (y + large - 0.5) * jnp.log1p(y / large) - y + series(y + large) - series(large)
    return jnp.where(size < _STIRLING, direct, stirling)


@jax.custom_jvp
def _betainc(size: Array, count: Array, above: Array, x: Array) -> Array:
    """`I_x(count, size)` where `above`, and else `I_x(size, count)`."""
    return special.betainc(jnp.where(above, count, size), jnp.where(above, size, count), x)


@functools.partial(_betainc.defjvp, symbolic_zeros=True)
def _betainc_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """JAX has no derivative in `size`. Differences give it, and are costly, so only on demand."""
    size, count, above, x = primals
    value = _betainc(*primals)
    change = jnp.zeros_like(value)
    if not isinstance(tangents[0], SymbolicZero):
        step = size * jnp.finfo(x.dtype).eps ** 0.25
        up, down = (_betainc(moved, count, above, x) for moved in (size + step, size - step))
        change += (up - down) / (2 * step) * tangents[0]
    if not isinstance(tangents[3], SymbolicZero):
        a, b = jnp.where(above, count, size), jnp.where(above, size, count)
        log_density = special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b)
        change += jnp.exp(log_density) * tangents[3]
    return value, change
