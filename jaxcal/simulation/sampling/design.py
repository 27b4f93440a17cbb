"""A sample's weights, masks and kind of error, and what a contrast sees of them."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.inference.errors.base import Errors, Scores, Variance
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.numerics.trees import Struct
from jaxcal.runtime.programs import run
from jaxcal.simulation.contrasts.protocol import Caps, Fault
from jaxcal.simulation.sampling import censoring
from jaxcal.simulation.sampling.strata import Strata, condition_table

_ON_LATTICE = 1e-4  # in steps: the error of arithmetic in a limit
_MOST_DRAWS = 8  # times the usual number


class Records(NamedTuple):
    """The observations as they were recorded."""

    y: AnyArray  # (n, d)
    group: AnyArray  # (n,)
    conditions: PyTree = None  # of each group
    resolution: AnyArray = None  # as in `Sample`
    is_discrete: AnyArray = np.False_  # whether values lie on the lattice, and not just round to it


class Weighted(NamedTuple):
    """Complete observations that stand for the recorded ones."""

    y: AnyArray  # (n, d), within the caps
    weights: AnyArray = None  # (n,) with a mean of one, or None if they are equal
    caps: Caps | None = None  # (n, d)

    @property
    def counted_y(self) -> AnyArray:
        """With a tie in place of each row that has no weight, so that it shapes no warp or grid."""
        if self.weights is None:
            return self.y
        xp = namespace(self.y, self.weights)
        counts = self.weights > 0
        preferred = counts
        if self.caps is not None:  # two large ties side by side would look like a spike
            preferred = counts * (1 + ~self.caps.holds(self.y).all(axis=1))
        return xp.where(counts[:, None], self.y, self.y[preferred.argmax()])


class Sampling(Struct):
    """How the observations were collected. By default: independently, alike and in full."""

    weights: AnyArray = None  # (n,)
    left: AnyArray = None  # (n, d): where the value lay below y
    right: AnyArray = None
    errors: Errors | None = None
    strata: Strata | None = None
    repeats: AnyArray = None  # (n,): how often each observation counts in a bootstrap replicate

    @property
    def is_censored(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def is_weighted(self) -> bool:
        """Whether a contrast sees anything but the observations themselves."""
        return self.is_censored or self.weights is not None or self.repeats is not None

    def masks(self, y: AnyArray) -> tuple[AnyArray, AnyArray]:
        none = namespace(y).zeros(y.shape, bool)
        return none if self.left is None else self.left, none if self.right is None else self.right

    def is_exact(self, y: AnyArray) -> AnyArray:
        """Where `y` holds a value that counts, and not a limit."""
        left, right = self.masks(y)
        exact = ~left & ~right
        return exact if self.weights is None else exact & (self.weights > 0)[:, None]

    def draws_per_exact_value(self) -> int:
        """A factor on the default m, since draws beyond a cap show only their number."""
        censored = sum(mask.mean(axis=0) for mask in (self.left, self.right) if mask is not None)
        exact = max(1 - np.max(censored), 1 / _MOST_DRAWS)
        return 2 ** round(-math.log2(exact))

    def take(self, rows: AnyArray) -> Self:
        weights, left, right = trees.take((self.weights, self.left, self.right), rows)
        return dataclasses.replace(self, weights=weights, left=left, right=right)

    def weighted(self, records: Records) -> Weighted:
        if not self.is_weighted:
            return Weighted(records.y)
        return _weighted(self, records, self._counted(records.y))

    def scores(self, records: Records, by_weight: Array) -> Array:
        """Each observation's score (p, n), from the gradient's derivatives in `Weighted.weights`.

        The chain rule runs through the Kaplan–Meier weights, so their own noise counts.
        """
        counted = self._counted(records.y)
        _, pullback = jax.vjp(lambda own: _weighted(self, records, own).weights, counted)
        scores = jax.vmap(pullback)(by_weight)[0] * counted
        # The variance of a sum grows with the repeats, and not with their squares.
        return scores if self.repeats is None else scores / jnp.sqrt(self.repeats)

    def variance(self, scores: AnyArray, rank: AnyArray) -> Variance:
        """That of the sum of the scores (p, n).

        Under weights `w`, a sum of squared scores has about `(Σw²)² / Σw⁴` degrees of freedom
        (Satterthwaite, 1946).
        """
        xp = namespace(scores)
        weights = xp.ones(scores.shape[1], scores.dtype) if self.weights is None else self.weights
        used = weights > 0
        count = used.sum(dtype=scores.dtype)
        found = Variance(scores @ scores.T * count / xp.maximum(count - rank, 1), count - rank)
        if self.errors is not None:
            leverage = xp.full_like(weights, rank / xp.maximum(count, rank + 1))
            found = self.errors.variance(Scores(scores, used, leverage, rank))
        if self.weights is None:
            return found
        squares = (weights / weights.max()) ** 2
        limit = squares.sum() ** 2 / (squares @ squares) * (1 - rank / count)
        return found._replace(dof=xp.minimum(found.dof, limit))

    @property
    def is_simple(self) -> AnyArray:
        """Whether the units are independent and alike, as the simulator's draws are."""
        if self.errors is not None:
            return False
        return self.weights is None or self.weights.min() == self.weights.max()

    def faults(self, y: AnyArray, caps: Caps | None = None) -> list[Fault]:
        """What would make these data unfit for any contrast, in NumPy or JAX."""
        faults = []
        if self.weights is not None:
            usable = (self.weights >= 0).all() & ((self.weights > 0).sum() > 1)
            faults.append((~usable, "weights must not be negative, and two must be positive."))
        if not self.is_censored:
            return faults
        left, right = self.masks(y)
        exact = self.is_exact(y)
        faults += [((left & right).any(), _BOTH_SIDES), (~exact.any(axis=0).all(), _ALL_CENSORED)]
        if caps is not None and y.shape[1] > 1:
            lost = exact & ((y < caps.low) | (y > caps.high))
            faults.append(((2 * lost.sum(axis=0) > exact.sum(axis=0)).any(), _VARIED_LIMITS))
        return faults

    def _counted(self, y: Array) -> Array:
        weights = jnp.ones(len(y), y.dtype) if self.weights is None else self.weights
        weights = weights / weights.max()
        return weights if self.repeats is None else weights * self.repeats


SIMPLE = Sampling()

_BOTH_SIDES = (
    "left_censored and right_censored are both true for one observation, but y holds only one limit. "
    "Mark it on one side. For values that are known only to a class, use resolution=."
)
_ALL_CENSORED = (
    "Every observation of an output is censored, so nothing shows its distribution. left_censored "
    "and right_censored must be true only where y holds a limit, and false for exact values."
)
_VARIED_LIMITS = (
    "With several outputs in y, left_censored and right_censored need one limit for each output, "
    "such as a detection limit. These limits vary so much that most exact values lie beyond the "
    "tightest. Calibrate on the censored output alone, with the others as conditions."
)


def weighted_on_host(sampling: Sampling, records: Records, dtype: str) -> Weighted:
    if sampling.is_censored:
        return run(Sampling.weighted, dtype, dataclasses.replace(sampling, errors=None), records)
    weights = sampling.weights
    return Weighted(records.y, None if weights is None else weights / weights.mean())


def kish_size(weights: np.ndarray) -> float:
    """The number of equal weights that would give a mean as precise."""
    return float(weights.sum() ** 2 / (weights @ weights))


def representative_rows(weights: AnyArray, size: int) -> AnyArray:
    """`size` rows, each as often as its weight says, by systematic sampling."""
    xp = namespace(weights)
    running = xp.cumsum(weights)
    return xp.searchsorted(running, (xp.arange(size) + 0.5) * running[-1] / size)


@jax.jit  # a solve traces it twice
def _weighted(sampling: Sampling, records: Records, weights: Array) -> Weighted:
    y = jnp.asarray(records.y)
    if not sampling.is_censored:
        return Weighted(y, weights / weights.mean())
    stratum = jnp.zeros(len(y), int)
    if sampling.strata is not None:
        stratum = sampling.strata.numbers(condition_table(records.conditions)[records.group])
    y, overlap = _on_lattice(sampling, records)
    outputs = censoring.Censored(y, sampling.left, sampling.right, overlap, weights > 0, stratum)
    if y.shape[1] == 1:
        only = censoring.Censored(*trees.take(outputs[:4], (..., 0)), *outputs[4:])
        low, high = censoring.caps(only)
        weights = censoring.redistributed(only, low, high, weights)
        caps = Caps(low[:, None], high[:, None])
    else:
        # No product-limit formula serves several outputs, so each is capped at its tightest limit.
        by_column = censoring.Censored(1, 1, 1, 1, None, None)  # type: ignore[arg-type]
        caps = Caps(*jax.vmap(lambda own: own.caps_at(*own.masks), (by_column,), 1)(outputs))
    return Weighted(jnp.clip(y, *caps), weights / weights.mean(), caps)


def _on_lattice(sampling: Sampling, records: Records) -> tuple[Array, Array | None]:
    """Rounded data with each limit in its class, and the share of that class beyond the limit."""
    y, steps = records.y, records.resolution
    if steps is None:
        return y, None
    exact = sampling.is_exact(y)
    origin = jnp.take_along_axis(y, exact.argmax(axis=0)[None], axis=0)
    outwards = jnp.where(sampling.masks(y)[0], -1, 1).astype(y.dtype)
    places = outwards * (y - origin) / jnp.where(steps > 0, steps, 1)
    nearest = jnp.floor(places + 0.5 + _ON_LATTICE)
    ahead = nearest - places
    overlap = jnp.where(records.is_discrete, ahead > _ON_LATTICE, jnp.clip(ahead + 0.5, 0, 1))
    snapped = origin + outwards * nearest * steps
    return jnp.where(steps > 0, snapped, y), jnp.where(steps > 0, overlap, 0)
