"""Simulators whose truth is known, for the coverage and accuracy studies."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

LEVELS = (0.2, 0.35, 0.5, 0.65, 0.8)


class Known(NamedTuple):
    simulator: Any
    truth: list[float]
    law: Any

    def quantiles(self, levels):
        """Each simulator rises with its input, so its quantiles follow from the input's."""
        return np.asarray(self.simulator(self.law.ppf(levels), np.array(self.truth)), float)

    def likelihood_errors(self, n):
        """The Cramér–Rao bound for `n` observations, from the masses of 200 classes."""
        levels = (np.arange(100_000) + 0.5) / 100_000
        x, edges = self.law.ppf(levels), self.quantiles(np.arange(1, 200) / 200)

        def masses(theta):
            return np.diff(np.interp(edges, self.simulator(x, theta), levels), prepend=0, append=1)

        moves = 0.003 * np.eye(len(self.truth))
        slopes = np.array([masses(self.truth + h) - masses(self.truth - h) for h in moves]) / 0.006
        return np.sqrt(np.diag(np.linalg.inv(200 * n * slopes @ slopes.T)))


def location_scale(x, theta):
    return theta[0] + theta[1] * x


def g_and_k(x, theta):
    skew = 1 + 0.8 * jnp.tanh(theta[2] * x / 2)
    return theta[0] + theta[1] * skew * x * (1 + x**2) ** theta[3]


KNOWN = {
    "normal": Known(location_scale, [1.0, 2.0], stats.norm()),
    "exponential": Known(lambda x, theta: theta[0] * x, [2.0], stats.expon()),
    "lognormal": Known(lambda x, theta: jnp.exp(theta[0] + theta[1] * x), [0.3, 0.8], stats.norm()),
    "Student": Known(location_scale, [1.0, 2.0], stats.t(2)),
    "g-and-k": Known(g_and_k, [3.0, 1.0, 1.0, 0.3], stats.norm()),
}
