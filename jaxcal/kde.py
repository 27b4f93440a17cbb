"""Gaussian kernel density estimates that JAX can compile and differentiate."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcal.numerics.kernel_sum import log_kernel_sum
from jaxcal.numerics.settings import in_users_trace

__all__ = ["logpdf"]


@in_users_trace()
def logpdf(points: ArrayLike, samples: ArrayLike, bandwidth: ArrayLike) -> Array:
    """Return the log of a Gaussian kernel density estimate at `points`.

    With `m` samples `yⱼ`, bandwidth `b` and the standard normal density `φ`, this is

        log f(x) = log( Σⱼ φ((x − yⱼ) / b) / (m b) ),

    with a product of such kernels in several dimensions. It works under `jit`, `vmap`, `grad`,
    `jacfwd` and `hessian`, in all three arguments, at the precision that JAX is set to.

    In one dimension the samples are binned, and the cost grows with the number of points plus
    the number of samples. In float64 the result is within 1e-5 of the full sum wherever the
    density is above 1e-6 of its peak, and within 1e-3 relative in the far tails, which do not
    underflow. In several dimensions every pair is summed, a block at a time.

    Args:
        points: Any shape for samples of shape `(m,)`; `(..., d)` for samples of shape `(m, d)`.
        samples: Shape `(m,)` or `(m, d)`. One NaN among them makes every result NaN.
        bandwidth: The kernel's standard deviation: a positive scalar, or shape `(d,)`.

    Returns:
        One log density for each point. It is NaN where the point is NaN.

    Raises:
        ValueError: If the shapes disagree, there are no samples, or the bandwidth is not
            positive and finite. A traced bandwidth cannot be checked, and gives NaN instead.

    Examples:
        >>> import jax
        >>> from jaxcal import kde
        >>> print(f"{kde.logpdf(0.0, [-1, 0, 1], 0.5):.4f}")
        -1.0849
        >>> slope = jax.grad(kde.logpdf)(21.0, [-1, 0, 1], 0.5)
        >>> print(f"{slope:.1f}")
        -80.0
    """
    x, y = _as_real(points, "points"), _as_real(samples, "samples")
    b = _as_real(bandwidth, "bandwidth")
    if y.ndim not in (1, 2):
        raise ValueError(f"samples must have shape (m,) or (m, d), but has shape {y.shape}.")
    if y.size == 0:
        raise ValueError(f"samples is empty (shape {y.shape}): a density needs at least one.")
    d = math.prod(y.shape[1:])
    if y.ndim == 2 and x.shape[-1:] != (d,):
        raise ValueError(
            f"points must have shape (..., {d}) to match samples of shape {y.shape}, but has "
            f"shape {x.shape}. Give one sample a row, or shape (m,) for scalar samples."
        )
    if b.shape not in ((), (d,)):
        raise ValueError(f"bandwidth must be a scalar or have shape ({d},), not {b.shape}.")
    if not isinstance(b, jax.core.Tracer):
        values = np.asarray(b)
        if not np.all(np.isfinite(values) & (values > 0)):
            raise ValueError(f"bandwidth must be positive and finite in {b.dtype}, not {values}.")
    return _logpdf(x, y, b)


@jax.jit
def _logpdf(points: Array, samples: Array, bandwidth: Array) -> Array:
    shape = points.shape if samples.ndim == 1 else points.shape[:-1]
    samples = samples.reshape(len(samples), -1)
    m, d = samples.shape
    weights = jnp.ones((), samples.dtype)
    bandwidth = jnp.broadcast_to(bandwidth, (d,))
    log_sums = log_kernel_sum(points.reshape(-1, d), samples, weights, bandwidth)
    return (log_sums - math.log(m)).reshape(shape)


def _as_real(value: Any, name: str) -> Array:
    """Convert to JAX's default float, even under `jit` leaving concrete values concrete."""
    if not isinstance(value, Array):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:  # a list that holds traced values
            value = jnp.asarray(value)
    if np.iscomplexobj(value):
        raise ValueError(f"{name} must be real, but has type {value.dtype}.")
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, float)
    with jax.ensure_compile_time_eval():
        if isinstance(value, np.ndarray):
            # A float copy: large integers would overflow int32, and JAX may hold on to the array.
            value = value.astype(jnp.result_type(float))
        return jnp.asarray(value, float)
