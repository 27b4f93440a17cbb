"""Quantile functions in JAX, for inputs whose law has a parameter as its shape.

Draw `u` from `scipy.stats.uniform()`, and transform it in the simulator. Each function equals the
`ppf` of SciPy's law, in the precision that JAX is set to. The arguments broadcast, and give NaN where
they are out of range.

Examples:
    >>> import jax, jaxcal as jc
    >>> print(f"{jc.laws.gamma(0.5, 3.0):.3f}", jc.laws.poisson(0.5, 3.0))
    2.674 3.0
    >>> print(f"{jax.grad(jc.laws.gamma, argnums=1)(0.5, 3.0):.2f}")
    1.00
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcal.numerics import counts, quantiles
from jaxcal.numerics.elementwise import with_table
from jaxcal.numerics.settings import in_users_trace

__all__ = ["beta", "binomial", "gamma", "poisson", "student"]

_Logit = Callable[[Array, Array, Array], Array]


@in_users_trace()
def gamma(u: ArrayLike, shape: ArrayLike) -> Array:
    """The gamma law of scale one. It is differentiable in `u` and `shape`."""
    return _gamma(*_floats("gamma", u, shape))


@in_users_trace()
def beta(u: ArrayLike, a: ArrayLike, b: ArrayLike) -> Array:
    """The beta law on [0, 1]. It is differentiable in `u`, `a` and `b`."""
    return _beta(*_floats("beta", u, a, b))


@in_users_trace()
def student(u: ArrayLike, df: ArrayLike) -> Array:
    """Student's t law. It is differentiable in `u` and `df`, which need not be whole."""
    return _student(*_floats("student", u, df))


@in_users_trace()
def poisson(u: ArrayLike, mean: ArrayLike) -> Array:
    """Poisson counts, as floats. Their derivative is zero, so a calibration takes differences."""
    return _poisson(*lax.stop_gradient(_floats("poisson", u, mean)))


@in_users_trace()
def binomial(u: ArrayLike, trials: ArrayLike, p: ArrayLike) -> Array:
    """The successes in a whole number of `trials`, each of probability `p`. See `poisson`."""
    return _binomial(*lax.stop_gradient(_floats("binomial", u, trials, p)))


def _continuous(quantile: Callable[..., Array]) -> Callable[..., Array]:
    """From a function whose first argument gives the quantiles of a beta variable's logit."""
    direct = functools.partial(quantile, quantiles.logit_quantile)
    tabulated = functools.partial(quantile, quantiles.tabulated_logit_quantile)
    return with_table(direct, tabulated, quantiles.TABLE_SIZE)


@_continuous
def _gamma(logit: _Logit, u: Array, shape: Array) -> Array:
    # A gamma variable is the limit of b · Beta(shape, b) as b grows.
    huge = jnp.full_like(shape, jnp.finfo(u.dtype).eps ** -2)
    values = shape * jnp.exp(logit(_inner(u), shape, huge))
    return _with_ends(u, values, 0, jnp.inf, shape > 0)


@_continuous
def _beta(logit: _Logit, u: Array, a: Array, b: Array) -> Array:
    values = jax.nn.sigmoid(logit(_inner(u), a, b) + jnp.log(a / b))
    return _with_ends(u, values, 0, 1, (a > 0) & (b > 0))


@_continuous
def _student(logit: _Logit, u: Array, df: Array) -> Array:
    # It is √df · sinh(w / 2), for w the logit of Beta(df / 2, df / 2) (Cacoullos, 1965).
    df = jnp.minimum(df, jnp.finfo(u.dtype).eps ** -0.75)  # and normal from there on
    values = jnp.sqrt(df) * jnp.sinh(logit(_inner(u), df / 2, df / 2) / 2)
    return _with_ends(u, values, -jnp.inf, jnp.inf, df > 0)


@jax.jit
def _poisson(u: Array, mean: Array) -> Array:
    return _with_ends(u, counts.poisson_quantile(_inner(u), mean), 0, jnp.inf, mean >= 0)


@jax.jit
def _binomial(u: Array, trials: Array, p: Array) -> Array:
    valid = (trials >= 0) & (trials == jnp.floor(trials)) & (p >= 0) & (p <= 1)
    return _with_ends(u, counts.binomial_quantile(_inner(u), trials, p), 0, trials, valid)


def _floats(name: str, *arguments: ArrayLike) -> list[Array]:
    arrays = [jnp.array(argument) for argument in arguments]
    if any(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) for array in arrays):
        raise TypeError(
            f"jc.laws.{name} takes a probability u, not a random key. Pass inputs=stats.uniform(), "
            "and call it on that input inside the simulator."
        )
    dtype = jnp.result_type(float, *arrays)
    return [array.astype(jnp.promote_types(dtype, jnp.float32)) for array in arrays]


def _inner(u: Array) -> Array:
    return jnp.where((u > 0) & (u < 1), u, 0.5)


def _with_ends(u: Array, values: Array, least: ArrayLike, most: ArrayLike, valid: Array) -> Array:
    values = jnp.where(u == 0, least, jnp.where(u == 1, most, values))
    return jnp.where(valid & (u >= 0) & (u <= 1), values, jnp.nan)
