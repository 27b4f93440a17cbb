"""What every kind of empirical error is given, and what it returns."""

from __future__ import annotations

import abc
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.numerics.trees import Struct

_GOLDEN = (1 + 5**0.5) / 2


class Scores(NamedTuple):
    """Each observation's influence on the estimate, in any linear coordinates."""

    values: AnyArray  # (p, n), in the order of observation; zero where not used
    used: AnyArray  # (n,)
    leverage: AnyArray  # (n,), or zero
    rank: AnyArray  # the number of parameters that the data determine


class Variance(NamedTuple):
    matrix: AnyArray  # the covariance of the scores' sum, in their coordinates
    dof: AnyArray  # of Student's t


class Errors(Struct, abc.ABC):
    """A way to estimate the middle of a sandwich covariance."""

    name: ClassVar[str]  # in reports and saved files
    allows_dependence: ClassVar[bool] = False  # between observations

    def observations_in(self, shape: tuple[int, ...]) -> int:
        """How many observations a fit's `y` of this shape holds."""
        return math.prod(shape)

    @abc.abstractmethod
    def variance(self, scores: Scores) -> Variance:
        """In NumPy or JAX."""

    @abc.abstractmethod
    def resample(self, key: Array, n: int) -> tuple[Array, Errors]:
        """One bootstrap replicate: how often each observation counts, and the errors it takes."""


def multiplicities(key: Array, count: int) -> Array:
    """Positive weights whose first three moments are those of a resampling's counts.

    They are one plus Mammen's (1993) two-point variable. None is zero, so no replicate loses rank.
    """
    is_low = jax.random.bernoulli(key, _GOLDEN / 5**0.5, (count,))
    return jnp.where(is_low, 2 - _GOLDEN, 1 + _GOLDEN).astype(float)


def square_root(matrix: AnyArray) -> AnyArray:
    """The symmetric root of a covariance, which may be singular."""
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(matrix))
    return vectors * xp.sqrt(xp.maximum(values, 0)) @ vectors.T
