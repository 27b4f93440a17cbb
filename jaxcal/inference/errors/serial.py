"""Errors that hold under dependence along the series."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from jaxcal.inference.errors.base import Errors, Scores, Variance
from jaxcal.inference.errors.clustered import Clustered
from jaxcal.numerics.namespace import AnyArray, namespace

_MOST_CORRELATION = 0.97  # Andrews and Monahan's limit, which long series may pass
_BARTLETT = 1.1447  # the constant of that kernel's best bandwidth (Andrews, 1991)
_LEAST_BANDWIDTH = 0.75  # times the cube root of n
_DOUBLINGS = 4


class Serial(Errors):
    """The scores' long-run covariance, with prewhitening (Andrews and Monahan, 1992).

    In the coordinates that make the covariances at lags 0 and 1 diagonal, each series has its
    lag-one correlation `ρ` removed. Bartlett's kernel sums what is left, and `1 / (1 − ρ)`
    restores the scale. The degrees of freedom count the noise of both steps.
    """

    name = "serial"
    allows_dependence = True

    def observations_in(self, shape: tuple[int, ...]) -> int:
        return next((size for size in shape if size > 1), 1)

    def variance(self, scores: Scores) -> Variance:
        xp, length = namespace(scores.values), scores.values.shape[1]
        n = scores.used.sum().astype(scores.values.dtype)
        series, back, rho = _principal_series(scores.values)
        # A fit's residuals are less correlated than its noise, by about this much.
        rho = rho + (scores.rank * (1 + rho) + 2 * rho) / n
        limit = xp.maximum(_MOST_CORRELATION, 1 - n**-0.5)
        rho = xp.clip(rho, -limit, limit)
        innovations = series[:, 1:] - rho[:, None] * series[:, :-1]

        strongest = xp.maximum(rho.max(), 0)
        wanted = _BARTLETT * (2 * strongest / (1 - strongest**2)) ** (2 / 3)
        bandwidth = xp.maximum(wanted, _LEAST_BANDWIDTH) * n ** (1 / 3)
        widest = max(length // 8, 1)
        running = xp.cumsum(xp.pad(innovations, ((0, 0), (1, widest))), axis=1)
        bandwidth = _widened(running, bandwidth, widest, n)
        windows = back @ (_moving_sums(running, bandwidth) / (1 - rho[:, None]))
        # The scores sum to zero, which takes a share of each window's variance.
        correction = n / xp.maximum(n - scores.rank, 1) / (1 - bandwidth / max(length, 2))
        scatter = (2 * (1 + strongest) / (1 - strongest) + bandwidth / 1.5) / n
        dof = xp.minimum(xp.maximum(1 / scatter, 1), n - scores.rank)
        return Variance(correction * windows @ windows.T / bandwidth, dof)

    def resample(self, key: Array, n: int) -> tuple[Array, Errors]:
        """Blocks of √n observations count as clusters."""
        size = math.isqrt(n)
        return Clustered(jnp.arange(n) // size, math.ceil(n / size)).resample(key, n)


def _principal_series(values: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The uncorrelated series, the matrix that leads back to `values`, and each one's `ρ`."""
    xp = namespace(values)
    values = xp.nan_to_num(values)
    variances, axes = xp.linalg.eigh(values @ values.T)
    limits = xp.finfo(values.dtype)
    sizes = xp.sqrt(xp.maximum(variances, limits.eps * variances.max() + limits.tiny))
    white = (axes / sizes).T @ values
    lagged = white[:, 1:] @ white[:, :-1].T
    rho, turn = xp.linalg.eigh((lagged + lagged.T) / 2)
    return turn.T @ white, axes * sizes @ turn, rho


def _widened(running: AnyArray, least: AnyArray, widest: int, n: AnyArray) -> AnyArray:
    """The bandwidth, doubled for as long as wider windows show clearly more variance.

    A slow drift under fast noise has a small `ρ`, and so outlasts the prewhitening.
    """
    xp = namespace(running)
    widths = [xp.clip(xp.round(least * 2**k), 1, widest) for k in range(_DOUBLINGS + 1)]
    variances = [(_moving_sums(running, width) ** 2).sum(axis=1) / width for width in widths[:-1]]
    chosen = widths[0]
    for k in range(1, _DOUBLINGS):
        chance = xp.sqrt((widths[k] - widths[k - 1]) / n)  # of the ratio, under independence
        grows = (variances[k] > (1 + 2 * chance) * variances[k - 1]).any()
        chosen = xp.where(grows & (chance > 0), widths[k + 1], chosen)
    return chosen


def _moving_sums(running: AnyArray, width: AnyArray) -> AnyArray:
    """The sums over every window that overlaps a series. Their squares give Bartlett's kernel."""
    xp = namespace(running)
    return running - running[:, xp.maximum(xp.arange(running.shape[1]) - width.astype(int), 0)]
