"""The covariance of a contrast estimate: `H⁻¹ (S_y / n + S_x / m) H⁻¹`."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.numerics.namespace import namespace
from jaxcal.simulation.contrasts.protocol import Matcher
from jaxcal.simulation.influence import Influences
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.slopes import Slopes

_LEAST_CURVATURE = 0.05  # the floor on the Hessian's eigenvalues, relative to Gauss–Newton's
_NOISE_MARGIN = 4
_MOST_GAIN = 6  # at the default m, Sobol draws then count as 10⁵ independent ones


class SandwichCovariance(NamedTuple):
    cov_factor: Array
    data_basis: Array  # for the data's noise alone
    determined: Array
    null_space_tolerance: Array
    profile_scale: Array
    inverse_hessian: Array
    dof: Array


def sandwich(
    parts: Influences,
    slopes: Slopes,
    cutoff: float,
    matcher: Matcher,
    m: Array | float,
    sampling: Sampling,
) -> SandwichCovariance:
    """The covariance within the identifiable directions, which an SVD of the Jacobian gives.

    `cutoff` is the least ratio of singular values that counts.
    """
    rows, scale = slopes.rows, slopes.scale
    xp = namespace(rows)
    n = parts.scores.shape[1]
    signal_to_noise = xp.minimum(4 if matcher.sees_whole_law else 16, m / 2000)
    if matcher.sees_whole_law:
        # A column that is only Monte Carlo noise would look collinear with the others.
        least = signal_to_noise * _noise_along(parts, xp.eye(len(rows), dtype=rows.dtype))
        rows = xp.where(xp.sum(rows**2, axis=1, keepdims=True) <= least[:, None], 0, rows)
    scaled = xp.pad((rows / scale[:, None]).T, ((0, max(0, len(rows) - rows.shape[1])), (0, 0)))
    scaled = xp.where(xp.isfinite(scaled), scaled, 0)
    _, values, right = xp.linalg.svd(xp.linalg.qr(scaled, mode="r"))
    directions = right.T / scale[:, None]

    # A direction is in the null space unless its curvature is well above that of the noise.
    noise = _noise_along(parts, directions)
    determined = (values > cutoff * values[0]) & (values**2 > signal_to_noise * noise)
    # The noise also rotates the null space, so a small component in it is not evidence.
    angle = xp.sqrt(xp.sum(xp.abs(noise), where=~determined)) / values[0]
    tolerance = xp.where(determined.any(), xp.clip(5 * angle, cutoff**0.5, 0.25), 0)

    # From here on, work in coordinates where the Gauss–Newton curvature is the identity.
    frame = xp.where(determined, directions / xp.where(determined, values, 1), 0)

    def whitened(matrix: Array) -> Array:
        return xp.nan_to_num(frame.T @ matrix @ frame) + xp.diag(~determined).astype(frame.dtype)

    def root(covariance: Array) -> Array:
        return xp.where(determined, frame @ _power(covariance, 0.5), directions)

    inverse = _power(whitened(parts.hessian), -1, _LEAST_CURVATURE)
    observed = sampling.variance(xp.nan_to_num(frame.T @ parts.scores), determined.sum())
    data = inverse @ (observed.matrix + xp.diag(~determined)) @ inverse
    # The simulator's draws are independent and alike, and say nothing of other samples' noise.
    if not matcher.summary.logarithmic and sampling.is_simple is not False:
        expected = _power(whitened(parts.expected_hessian), -1, _LEAST_CURVATURE)
        # With a parameter unidentified, the simulator's spread is only what the start gave it.
        trust = xp.inf if matcher.sees_whole_law else 4 * n ** (-1 / 3) * determined.all()
        larger = _larger(data, expected @ whitened(parts.expected_data) @ expected, trust)
        data = xp.where(sampling.is_simple, larger, data)
    cov_factor = root(data + inverse @ whitened(parts.simulation) @ inverse)
    inverse_hessian = frame @ inverse @ frame.T
    variance = xp.sum(xp.where(determined, cov_factor, 0) ** 2, axis=1)
    profile_scale = variance / xp.diag(inverse_hessian)
    return SandwichCovariance(
        cov_factor, root(data), determined, tolerance, profile_scale, inverse_hessian, observed.dof
    )


def _noise_along(parts: Influences, directions: Array) -> Array:
    """The curvature that the draws' noise alone would give, along each column."""
    xp = namespace(directions)
    independent = xp.sum(directions * (parts.mc_noise_curvature @ directions), axis=0)
    if parts.measured_noise is None:
        return independent
    # A few scrambles may understate it by chance, so their gain is discounted and limited.
    measured = xp.sum(directions * (parts.measured_noise @ directions), axis=0)
    return xp.clip(_NOISE_MARGIN * measured, independent / _MOST_GAIN, independent)


def _eigh(matrix: Array) -> tuple[Array, Array]:
    """NaN for a matrix that is not finite, where NumPy would raise."""
    xp = namespace(matrix)
    is_finite = xp.isfinite(matrix).all()
    values, vectors = xp.linalg.eigh(xp.where(is_finite, (matrix + matrix.T) / 2, 0))
    return xp.where(is_finite, values, xp.nan), vectors


def _power(matrix: Array, exponent: float, floor: Array | float = 0.0) -> Array:
    xp = namespace(matrix)
    values, vectors = _eigh(matrix)
    return vectors * xp.maximum(xp.abs(values), floor) ** exponent @ vectors.T


def _larger(observed: Array, expected: Array, trust: Array | float) -> Array:
    """Diagonalise both covariances at once, and keep the larger in each direction.

    The empirical one is right for an imperfect simulator but noisy, and the model-based one is the
    reverse. A contrast that matches a few features may leave the simulator's spread wrong, so the
    model-based variance is discounted where log(model / empirical) exceeds `trust`.
    """
    xp = namespace(observed)
    both = observed + expected
    tiny = xp.finfo(both.dtype).eps * xp.trace(both) + xp.finfo(both.dtype).tiny
    whiten = _power(both, -0.5, tiny)
    share, vectors = _eigh(whiten @ observed @ whiten)
    share = xp.clip(share, 1e-6, 1 - 1e-6)
    excess = xp.maximum(xp.log((1 - share) / share), 0)
    larger = share * xp.exp(xp.clip(2 * trust - excess, 0, excess))
    colour = _power(both, 0.5, tiny) @ vectors
    return colour * larger @ colour.T
