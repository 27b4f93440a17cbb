"""The covariance of a contrast estimate: `H⁻¹ (S_y / n + S_x / m) H⁻¹`."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcal.simulation.contrasts.protocol import Matcher
from jaxcal.simulation.influence import Influences


class Spread(NamedTuple):
    basis: Array
    data_basis: Array
    determined: Array
    slack: Array
    rise: Array
    inverse_hessian: Array


def sandwich(
    parts: Influences, rows: Array, scale: Array, cutoff: float, matcher: Matcher, m: Array | int
) -> Spread:
    p = len(rows)
    needed = jnp.minimum(4 if matcher.sees_whole_law else 16, m / 2000)
    if matcher.sees_whole_law:
        # A column that is only the draws' noise would seem to mimic other parameters.
        is_noise = jnp.sum(rows**2, axis=1) <= needed * jnp.diag(parts.chance)
        rows = jnp.where(is_noise[:, None], 0, rows)
    scaled = jnp.pad((rows / scale[:, None]).T, ((0, max(0, p - rows.shape[1])), (0, 0)))
    _, values, right = jnp.linalg.svd(jnp.linalg.qr(jnp.nan_to_num(scaled), mode="r"))
    directions = right.T / scale[:, None]

    # A direction is open unless it moves the summaries by more than the draws' own noise does.
    chance = jnp.sum(directions * (parts.chance @ directions), axis=0)
    determined = (values > cutoff * values[0]) & (values**2 > needed * chance)
    # That noise also tilts the open directions, so a slight lean into them means nothing.
    tilt = jnp.sqrt(jnp.sum(jnp.abs(chance), where=~determined)) / values[0]
    slack = jnp.clip(5 * tilt, cutoff**0.5, 0.25)
    slack = jnp.where(determined.any(), slack, 0)

    # From here on, work in coordinates where the curvature is the identity.
    frame = jnp.where(determined, directions / jnp.where(determined, values, 1), 0)
    rest = jnp.diag(~determined).astype(frame.dtype)

    def seen(matrix: Array) -> Array:
        return jnp.nan_to_num(frame.T @ matrix @ frame) + rest

    inverse = _power(seen(parts.hessian), -1, floor=0.05)
    data = (
        inverse @ seen(parts.data) @ inverse * parts.n / jnp.maximum(parts.n - determined.sum(), 1)
    )
    if not matcher.logarithmic:
        expected = _power(seen(parts.expected_hessian), -1, floor=0.05)
        # Where features leave parameters open, the simulator's spread is whatever the start gave.
        trust = jnp.inf if matcher.sees_whole_law else 4 * parts.n ** (-1 / 3) * determined.all()
        data = _larger(data, expected @ seen(parts.expected_data) @ expected, trust)
    whole = data + inverse @ seen(parts.simulation) @ inverse
    basis, data_basis = (
        jnp.where(determined, frame @ _power(v, 0.5), directions) for v in (whole, data)
    )
    inverse_hessian = frame @ inverse @ frame.T
    variance = jnp.sum(jnp.where(determined, basis, 0) ** 2, axis=1)
    return Spread(
        basis, data_basis, determined, slack, variance / jnp.diag(inverse_hessian), inverse_hessian
    )


def _power(matrix: Array, exponent: float, floor: Array | float = 0.0) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return vectors * jnp.maximum(jnp.abs(values), floor) ** exponent @ vectors.T


def _larger(observed: Array, expected: Array, trust: Array | float) -> Array:
    """Diagonalise both covariances at once, and keep the larger in each direction.

    The data's is right for an imperfect simulator but noisy, and the simulator's is the reverse.
    A contrast that matches a few features may leave the simulator's spread wrong, so its word
    fades where the log of its excess passes `trust`, which the data's noise could not explain.
    """
    both = observed + expected
    tiny = jnp.finfo(both.dtype).eps * jnp.trace(both) + jnp.finfo(both.dtype).tiny
    shrink = _power(both, -0.5, tiny)
    share, vectors = jnp.linalg.eigh(shrink @ observed @ shrink)
    share = jnp.clip(share, 1e-6, 1 - 1e-6)
    excess = jnp.maximum(jnp.log((1 - share) / share), 0)
    larger = share * jnp.exp(jnp.clip(2 * trust - excess, 0, excess))
    back = _power(both, 0.5, tiny) @ vectors
    return back * larger @ back.T
