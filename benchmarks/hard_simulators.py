"""Simulators that jump, span many decades, or meet rounded or censored data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from benchmarks.simulators import location_scale
from jaxcal.contrasts import Exceedance, Mean, Moments, Quantile

N = 1000
NORMAL, UNIFORM = stats.norm(), stats.uniform()
FINE = np.arange(-1500, 1501) / 100
HALVES = np.arange(-30, 30) + 0.5


class Hard(NamedTuple):
    simulator: Any
    truth: list[float]
    naive: list[float]  # a start that knows nothing of the data
    law: Any
    masses: Any  # the probabilities of narrow classes, from theta, by a formula of their own
    matching: Any  # a matching contrast that determines theta
    options: Any = None

    def likelihood_errors(self):
        """The Cramér–Rao bound for N observations."""
        truth, moves = np.array(self.truth), 1e-5 * np.eye(len(self.truth))
        masses = self.masses(truth)
        slopes = np.array([self.masses(truth + h) - self.masses(truth - h) for h in moves]) / 2e-5
        scores = slopes[:, masses > 1e-10] / np.sqrt(masses[masses > 1e-10])
        return np.sqrt(np.diag(np.linalg.inv(N * scores @ scores.T)))


def threshold(x, theta):
    return theta[0] + x - 1.5 * (theta[0] + x > 1)


def threshold_masses(theta):
    below, above = np.minimum(FINE, 1), np.maximum(FINE + 1.5, 1)
    return np.diff(NORMAL.cdf(below - theta[0]) + NORMAL.cdf(above - theta[0]))


def cut_out(x, theta):
    return jnp.where(theta[0] * x < 2, theta[0] * x, 0)


def capped_masses(scale, shape, cap):
    """Of a Weibull law, with all beyond `cap` as one class."""
    return np.diff(stats.weibull_min.cdf([*np.linspace(0, cap, 401), np.inf], shape, scale=scale))


def wrapped(x, theta):
    return (theta[0] + theta[1] * x + jnp.pi) % (2 * jnp.pi) - jnp.pi


def wrapped_masses(theta):
    edges = np.linspace(-np.pi, np.pi, 401) + 2 * np.pi * np.arange(-2, 3)[:, None]
    return np.diff(stats.norm.cdf(edges, *theta).sum(axis=0))


def mixture(x, theta):
    return jnp.where(x["u"] < theta[0], theta[1] + x["z"], x["z"])


def mixture_masses(theta):
    return np.diff(theta[0] * NORMAL.cdf(FINE - theta[1]) + (1 - theta[0]) * NORMAL.cdf(FINE))


def whole(x, theta):
    return jnp.round(theta[0] + theta[1] * x)


def whole_masses(theta):
    return np.diff(stats.norm.cdf(HALVES, *theta))


def poisson(u, theta):
    counts = jnp.arange(60.0)
    return jnp.searchsorted(jnp.cumsum(jax.scipy.stats.poisson.pmf(counts, theta[0])), u)


def lognormal(x, theta):
    return jnp.exp(theta[0] + theta[1] * x)


def censored(x, theta):
    return jnp.minimum(theta[0] * x["e"] ** (1 / theta[1]), x["c"])


def censored_masses(theta):
    return np.concatenate([capped_masses(*theta, cap) for cap in (1, 2, 3, 4)]) / 4


def circular(y):
    return jnp.array([jnp.cos(y), jnp.sin(y)])


def is_zero(y):
    return y == 0


_CHOICE = {"u": UNIFORM, "z": NORMAL}
_QUARTILES = Quantile((0.25, 0.5, 0.75))

HARD = {
    "threshold": Hard(threshold, [1.0], [0.0], NORMAL, threshold_masses, Mean()),
    "cut-out": Hard(
        cut_out,
        [1.5],
        [1.0],
        stats.weibull_min(2),
        lambda theta: capped_masses(theta[0], 2, 2),
        Moments(is_zero),
    ),
    "wrapped": Hard(wrapped, [2.9, 0.6], [0.0, 1.0], NORMAL, wrapped_masses, Moments(circular)),
    "mixture": Hard(mixture, [0.3, 4.0], [0.5, 1.0], _CHOICE, mixture_masses, Exceedance((2, 4))),
    "rare mixture": Hard(
        mixture, [0.02, 6.0], [0.5, 1.0], _CHOICE, mixture_masses, Exceedance((3, 6))
    ),
    "whole numbers": Hard(
        whole, [0.3, 1.0], [0.0, 2.0], NORMAL, whole_masses, Exceedance((0, 1, 2))
    ),
    "Poisson": Hard(
        poisson, [3.0], [1.0], UNIFORM, lambda theta: stats.poisson.pmf(range(60), theta[0]), Mean()
    ),
    "many decades": Hard(
        lognormal,
        [5.0, 4.0],
        [0.0, 1.0],
        NORMAL,
        lambda theta: np.diff(stats.norm.cdf(3 * FINE, *theta)),
        _QUARTILES,
    ),
    "rounded data": Hard(
        location_scale, [0.3, 0.7], [0.0, 1.0], NORMAL, whole_masses, _QUARTILES, {"resolution": 1}
    ),
    "censored": Hard(
        censored,
        [2.0, 1.5],
        [1.0, 1.0],
        {"e": stats.expon()},
        censored_masses,
        Mean(),
        {"conditions": {"c": np.repeat([1.0, 2.0, 3.0, 4.0], N // 4)}},
    ),
}
