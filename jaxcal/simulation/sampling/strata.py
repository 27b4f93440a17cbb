"""Which observations share one law of censoring, where they have conditions."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.simulation.sampling.censoring import first_of_run

_LARGE_GROUP = 50  # observations, from which a group is a stratum without a test
_SMALL_GROUP = 8  # observations on average, below which groups must be merged
_LEVEL = 0.01  # of the tests


class Strata(NamedTuple):
    """About `count` equal ranges of one condition. Equal rows of conditions stay together."""

    column: AnyArray
    count: AnyArray

    def numbers(self, table: Array) -> Array:
        """Each observation's stratum, from its conditions (n, columns)."""
        order = jnp.lexsort((*table.T, table[:, self.column]))
        differs = (table[order] != jnp.roll(table[order], 1, axis=0)).any(axis=1)
        ranks = first_of_run(differs)
        ranges = jnp.floor(ranks * (self.count / len(table))).astype(ranks.dtype)
        numbers = jnp.where(self.count < len(table), ranges, ranks)
        return jnp.zeros_like(numbers).at[order].set(numbers)


def condition_table(conditions: PyTree) -> AnyArray:
    leaves = jax.tree.leaves(conditions)
    return namespace(*leaves).column_stack([leaf.reshape(len(leaf), -1) * 1.0 for leaf in leaves])


def choose_strata(
    y: np.ndarray, left: np.ndarray | None, right: np.ndarray | None, conditions: PyTree
) -> Strata | None:
    """None where all may share one law. A stratum of few units is biased, so that is preferred."""
    if not conditions or (left is None and right is None):
        return None
    table, n = condition_table(conditions), len(y)
    _, group, sizes = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    by_group = Strata(np.int32(0), np.int32(n))
    if sizes.min() >= _LARGE_GROUP:
        return by_group
    sides = [(sign * y, mask) for sign, mask in ((-1, left), (1, right)) if mask is not None]
    residuals = [
        _martingale_residuals(values, censored)
        for signed, mask in sides
        for values, censored in zip(signed.T, mask.T, strict=True)
    ]
    trends = np.min([_trend_pvalues(own, table) for own in residuals], axis=0)
    has_trend = trends.min() < _LEVEL / len(trends)
    if sizes.mean() >= _SMALL_GROUP:
        differ = any(_groups_differ(own, group.ravel(), sizes) for own in residuals)
        return by_group if has_trend or differ else None
    ranges = max(math.isqrt(n) // 2, 2)
    return Strata(np.int32(trends.argmin()), np.int32(ranges)) if has_trend else None


def _martingale_residuals(y: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """Whether each unit was censored, less its cumulative hazard of that under one common law."""
    _, place = np.unique(y, return_inverse=True)
    lost = np.bincount(place, censored)
    at_risk = lost + len(y) - np.cumsum(np.bincount(place))
    hazard = lost / np.maximum(at_risk, 1)
    return censored - np.cumsum(hazard)[place] + hazard[place] * ~censored


def _trend_pvalues(residuals: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The log-rank test for a trend in each column's ranks, with a robust variance."""
    terms = (scipy.stats.rankdata(table, axis=0) - (len(table) + 1) / 2) * residuals[:, None]
    spread = np.linalg.norm(terms, axis=0)
    return 2 * scipy.special.ndtr(-np.abs(terms.sum(axis=0)) / np.where(spread > 0, spread, 1))


def _groups_differ(residuals: np.ndarray, group: np.ndarray, sizes: np.ndarray) -> bool:
    if len(sizes) < 2 or not residuals.any():
        return False
    statistic = np.sum(np.bincount(group, residuals) ** 2 / sizes) / np.mean(residuals**2)
    return bool(scipy.special.chdtrc(len(sizes) - 1, statistic) < _LEVEL)
