"""Counts that scatter more than Poisson's."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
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
        first, second = jnp.where(above, jnp.maximum(y, 1), size), jnp.where(above, size, y + 1)
        tail = _betainc(first, second, jnp.where(above, fitted, size) / (fitted + size))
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
def _betainc(a: Array, b: Array, x: Array) -> Array:
    """JAX's, with differences for the derivatives in `a` and `b`, which it lacks."""
    return special.betainc(a, b, x)


@_betainc.defjvp
def _betainc_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    a, b, x = primals
    step = jnp.finfo(x.dtype).eps ** 0.25
    shifts = step * jnp.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]], x.dtype)
    a_shifts, b_shifts = shifts.reshape(2, 5, *[1] * x.ndim)
    values = _betainc(a * (1 + a_shifts), b * (1 + b_shifts), jnp.broadcast_to(x, (5, *x.shape)))
    in_a = (values[1] - values[2]) / (2 * step * a)
    in_b = (values[3] - values[4]) / (2 * step * b)
    in_x = jnp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))
    return values[0], in_a * tangents[0] + in_b * tangents[1] + in_x * tangents[2]
