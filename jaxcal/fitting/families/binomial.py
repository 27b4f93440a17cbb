"""Successes in a known number of trials."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.scipy import special

from jaxcal.fitting.families.law import CountLaw, Fault, Pointwise, count_terms
from jaxcal.numerics.namespace import AnyArray, namespace


class Binomial(CountLaw):
    """`y` counts the successes in `trials`, and the model gives the probability of one.

    Args:
        trials: One number, by default 1, or one for each observation. An observation with none is
            dropped.
    """

    trials: AnyArray = 1

    @property
    def scale(self) -> AnyArray:
        return self.trials

    def logpdf(self, y: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        successes, failures = self.trials * y, self.trials * (1 - y)
        log_orders = special.gammaln(self.trials + 1)
        ways = log_orders - special.gammaln(successes + 1) - special.gammaln(failures + 1)
        of_successes = successes * jnp.log(jnp.where(y > 0, fitted, 1))
        return ways + of_successes + failures * jnp.log1p(-jnp.where(y < 1, fitted, 0))

    def pointwise(self, y: Array, fitted: Array, dispersion: AnyArray) -> Pointwise:
        n = self.trials
        hits, misses = count_terms(n * y, n * fitted), count_terms(n * (1 - y), n * (1 - fitted))
        return Pointwise(
            loss=hits.loss + misses.loss,
            slope=n * (hits.slope - misses.slope),
            weight=n**2 * (hits.weight + misses.weight),
        )

    def variance(self, fitted: AnyArray, dispersion: AnyArray) -> AnyArray:
        return fitted * (1 - fitted) / namespace(fitted, self.trials).maximum(self.trials, 1)

    def sample(self, key: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        return jax.random.binomial(key, self.trials, jnp.clip(fitted, 0, 1), dtype=fitted.dtype)

    def quantile(self, level: float, fitted: np.ndarray, dispersion: AnyArray) -> np.ndarray:
        return scipy.stats.binom.ppf(level, self.trials, np.clip(fitted, 0, 1))

    def log_tail(self, y: Array, fitted: Array, dispersion: AnyArray, above: Array) -> Array:
        # At most so many successes are at least so many failures.
        least = self.trials * jnp.where(above, y, 1 - y)
        chance = jnp.where(above, fitted, 1 - fitted)
        tail = special.betainc(jnp.maximum(least, 1), self.trials - least + 1, chance)
        return jnp.where(least > 0, jnp.log(tail), 0)

    def faults(self, observations: AnyArray) -> list[Fault]:
        of_trials, of_successes = super().faults(self.trials), super().faults(observations)
        return [
            *((found, "the number of trials there is not a count") for found, _ in of_trials),
            *((found, f"{why} (of successes, not a proportion)") for found, why in of_successes),
            (observations > self.trials, "there cannot be more successes than trials"),
        ]

    def start_faults(self, y: np.ndarray, fitted: np.ndarray) -> list[Fault]:
        impossible = ((fitted == 0) & (y > 0)) | ((fitted == 1) & (y < 1))
        return [
            ((fitted < 0) | (fitted > 1), "a probability lies between 0 and 1"),
            (impossible, "that probability cannot give the count there"),
        ]
