"""The law of one observation, given the model's output: what `family=` takes."""

from __future__ import annotations

import abc
import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import first_position
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.numerics.trees import Struct
from jaxcal.runtime.fingerprint import KeyedCode

# A count of zero draws its mean down to zero, where a steep parabola takes over and holds it.
_SOFTNESS = 1e-6
_NEGATIVE = -1e-2  # a mean below this is refused
_EMPTY = 1e-3  # counts, that all empty cells together expect at most
_WHOLE = 1e-6  # how far from a whole number a count may be, after the user's arithmetic

Fault = tuple[AnyArray, str]  # the elements that have it, and what is wrong


class Pointwise(NamedTuple):
    """Each observation's part of the objective, as a function of its fitted value."""

    loss: Array  # minus the log-likelihood, up to a constant: half the deviance where there is one
    slope: Array
    weight: Array  # a positive stand-in for the second derivative


class Law(Struct, abc.ABC):
    """The base of the built-in families. Its fields are arrays.

    In its methods, `y` is on the scale of the model's output: the observations divided by `scale`.
    """

    has_dispersion: ClassVar[bool] = False
    is_count: ClassVar[bool] = False
    code: ClassVar[KeyedCode | None] = None  # the user's, if it is their own

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def scale(self) -> AnyArray:
        """The mean of an observation where the model gives one. Zero drops the observation."""
        return 1

    @abc.abstractmethod
    def logpdf(self, y: Array, fitted: Array, dispersion: AnyArray = None) -> Array: ...

    @abc.abstractmethod
    def pointwise(self, y: Array, fitted: Array, dispersion: AnyArray) -> Pointwise: ...

    @abc.abstractmethod
    def variance(self, fitted: AnyArray, dispersion: AnyArray) -> AnyArray:
        """That of `y`, in NumPy or JAX."""

    @abc.abstractmethod
    def sample(self, key: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        """Observations, on their own scale."""

    @abc.abstractmethod
    def quantile(self, level: float, fitted: np.ndarray, dispersion: AnyArray) -> np.ndarray:
        """That of an observation, on its own scale, on the host."""

    @abc.abstractmethod
    def log_tail(self, y: Array, fitted: Array, dispersion: AnyArray, above: Array) -> Array:
        """The log of the chance of `y` or more where `above`, and else of `y` or less."""

    def information(self, y: Array, fitted: Array, dispersion: AnyArray) -> Array:
        """A positive weight for the errors: by default the search's own."""
        return self.pointwise(y, fitted, dispersion).weight

    def faults(self, observations: AnyArray) -> list[Fault]:
        """What the observations, on their own scale, must not be."""
        return []

    def start_faults(self, y: np.ndarray, fitted: np.ndarray) -> list[Fault]:
        """What the model's output at the start must not be."""
        return []

    def check(
        self, subject: str, values: np.ndarray, faults: list[Fault], advice: str = ""
    ) -> None:
        """Raise at the first of `faults` that any of `values` has, unless it is NaN there."""
        for found, reason in faults:
            if (bad := np.atleast_1d(found & ~np.isnan(values))).any():
                raise ValueError(
                    f"{subject} {np.atleast_1d(values)[bad][0]:g} at position {first_position(bad)} "
                    f"({bad.sum()} such in all), but under family={self.name}, {reason}.{advice}"
                )

    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        """With the user's code identified as it is now."""
        return self

    def arrays(self) -> dict[str, AnyArray]:
        """Those that have a value for each observation."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


class CountLaw(Law):
    """A law of whole numbers, whose errors come from the expected information."""

    is_count = True

    def is_empty(self, fitted: Array) -> Array:
        """Whether a cell is all but certain, as where the fit has met the edge of what is possible.

        Its variance then says nothing, and would pass for endless precision.
        """
        return self.variance(fitted, 0) * self.scale**2 < _EMPTY / fitted.size

    def information(self, y: Array, fitted: Array, dispersion: AnyArray) -> Array:
        """Fisher's, in the fitted value. An empty cell counts as if it expected one."""
        variance = self.variance(fitted, dispersion) * self.scale**2
        return self.scale**2 / jnp.where(self.is_empty(fitted), 1, variance)

    def faults(self, observations: AnyArray) -> list[Fault]:
        xp = namespace(observations)
        return [
            (observations < 0, "a count cannot be negative"),
            (xp.abs(observations - xp.round(observations)) > _WHOLE, "a count is a whole number"),
        ]

    def start_faults(self, y: np.ndarray, fitted: np.ndarray) -> list[Fault]:
        return [
            (fitted < 0, "a mean cannot be negative"),
            ((fitted == 0) & (y > 0), "a mean of zero cannot give the count there"),
        ]


def count_terms(count: Array, mean: Array) -> Pointwise:
    """Those of a Poisson count, from which the other counts' are built."""
    seen = count > 0
    ratio = mean / jnp.where(seen, count, 1)
    # In this form, rounding moves the loss no more than it moves the mean.
    of_seen = count * (ratio - 1 - jnp.log(jnp.where(seen, ratio, 1)))
    below = jnp.minimum(mean, 0)
    of_unseen = jnp.where(mean < _NEGATIVE, jnp.nan, mean + below**2 / (2 * _SOFTNESS))
    inverse = 1 / jnp.where(seen, mean, mean - below + _SOFTNESS)
    return Pointwise(
        loss=jnp.where(seen, of_seen, of_unseen),
        slope=1 + jnp.where(seen, -count, below) * inverse,
        weight=inverse,
    )
