"""The Gaussian kernel sum over every pair, and the log-domain pieces that the binned sum shares."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.sizes import ceil_div

POINT_BLOCK = 64
PAIR_BLOCK = 2**16


def promoted(*arrays: Array) -> list[Array]:
    return [array.astype(jnp.result_type(float, *arrays)) for array in arrays]


def split(array: Array, size: int, fill: float = 0) -> Array:
    """Cut the leading axis into equal blocks of at most `size` rows, padding with `fill`."""
    length = len(array)
    fewest = ceil_div(length, size)
    # Padding copies the array, so prefer a count that divides the length.
    count = next((k for k in range(fewest, 2 * fewest) if length % k == 0), fewest)
    padding = [(0, -length % count)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=fill).reshape(count, -1, *array.shape[1:])


def map_points(function: Callable[..., Array], size: int, *points: Array) -> Array:
    """Apply `function` to blocks of points, with one block in memory, in the gradient too."""
    count = len(points[0])
    if count <= size:
        return function(*points)
    of_block = jax.checkpoint(lambda block: function(*block), prevent_cse=False)
    return lax.map(of_block, [split(array, size) for array in points]).reshape(-1)[:count]


def standardise(gaps: Array, bandwidth: Array) -> Array:
    """Return `gaps / bandwidth`, with no power of a tiny or huge bandwidth in its derivatives."""
    unit = 1 / lax.stop_gradient(bandwidth)
    return gaps * unit * (1 / (bandwidth * unit))


def shifted_sum(gaps: list[Array], weights: Array, bandwidth: Array) -> tuple[Array, Array]:
    """Sum `weights · exp(−|gap / bandwidth|² / 2)` over the last axis, as `exp(shift) · total`.

    `gaps` holds one array for each dimension. The shift is finite and has no derivative.
    """
    log_weights = jnp.log(jnp.where(weights > 0, weights, 1))

    def exponents(gaps: list[Array]) -> Array:
        squares = (standardise(gap, b) ** 2 for gap, b in zip(gaps, bandwidth, strict=True))
        return log_weights - sum(squares) / 2

    limits = jnp.finfo(weights.dtype)
    trial = lax.stop_gradient(exponents(gaps))
    trial = jnp.where((weights > 0) & ~jnp.isnan(trial), trial, -jnp.inf)
    shift = trial.max(-1, keepdims=True, initial=limits.min)
    # A term that underflows may have an infinite slope, and 0 × ∞ would spoil the derivatives.
    kept = trial - shift > math.log(limits.tiny)
    excess = exponents([jnp.where(kept, gap, 0) for gap in gaps]) - shift
    # Far out, two roundings of one exponent can differ by more than `exp` can hold.
    excess = jnp.where(kept, excess - lax.stop_gradient(excess - excess.clip(-700, 1)), -jnp.inf)
    return shift[..., 0], jnp.exp(excess).sum(-1)


def shifted_log(shift: Array, total: Array) -> Array:
    """Return `shift + log(total)`, or −∞ with zero derivatives where the total is zero."""
    return jnp.where(total > 0, shift + jnp.log(jnp.where(total > 0, total, 1)), -jnp.inf)


def log_sum(logs: Array) -> Array:
    """Log-sum-exp over the first axis, with zero derivatives where every term is −∞."""
    shift = lax.stop_gradient(logs).max(0, initial=jnp.finfo(logs.dtype).min)
    return shifted_log(shift, jnp.exp(logs - shift).sum(0))


def usable(samples: Array, weights: Array) -> Array:
    """Whether each coordinate is either padding, or a number with a positive weight."""
    return (weights == 0) | ((weights > 0) & ~jnp.isnan(samples))


def normalise(log_sums: Array, points: Array, all_usable: Array, bandwidth: Array) -> Array:
    """Apply the kernel's constant, and restore the NaNs that the sums stepped over."""
    constant = jnp.log(bandwidth).sum() + len(bandwidth) * math.log(2 * math.pi) / 2
    log_sums = jnp.where(log_sums == -jnp.inf, -jnp.inf, log_sums - constant)
    valid = all_usable & ((bandwidth > 0) & (bandwidth < jnp.inf)).all()
    # A product, so that the gradient is NaN as well.
    log_sums *= jnp.where(valid, 1, jnp.nan)
    return jnp.where(jnp.isnan(points).any(-1), jnp.nan, log_sums)


@jax.jit
def dense_log_kernel_sum(points: Array, samples: Array, weights: Array, bandwidth: Array) -> Array:
    """Compute `log_kernel_sum` from every pair: exact, in time `m · n` and memory `m + n`."""
    points, samples, weights, bandwidth = promoted(points, samples, weights, bandwidth)
    weights = jnp.broadcast_to(weights, len(samples))
    size = PAIR_BLOCK // max(1, min(len(points), POINT_BLOCK))
    blocks = split(samples, size), split(weights, size)

    def log_sums(points: Array) -> Array:
        def partial_sum(block: tuple[Array, Array]) -> tuple[Array, Array]:
            samples, weights = block
            gaps = [p[:, None] - s for p, s in zip(points.T, samples.T, strict=True)]
            return shifted_sum(gaps, weights, bandwidth)

        if len(samples) <= size:
            return shifted_log(*partial_sum((samples, weights)))
        shifts, totals = lax.map(jax.checkpoint(partial_sum, prevent_cse=False), blocks)
        shift = shifts.max(0)
        return shifted_log(shift, (totals * jnp.exp(shifts - shift)).sum(0))

    values = map_points(log_sums, max(POINT_BLOCK, PAIR_BLOCK // len(samples)), points)
    return normalise(values, points, usable(samples.T, weights).all(), bandwidth)
