"""Matching the mean of the output, or of features of it."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.numerics.namespace import AnyArray, namespace, vmap
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.contrasts.matching import Matching
from jaxcal.simulation.contrasts.protocol import (
    Builtin,
    Fault,
    Features,
    FeatureSummary,
    Matcher,
    Quantity,
    Sample,
)

MAX_FEATURES = 2_000


class Average(FeatureSummary):
    """The mean of the output or its features, summed about a value near it to keep digits."""

    def __init__(self, sample: Sample, contrast: Builtin) -> None:
        self.contrast = KeyedCode(contrast, type(contrast))  # see `with_code`
        self.scalar = sample.scalar
        xp = namespace(sample.pilot)
        centres = vmap(self.of)(sample.pilot[:, :64]).mean(axis=1)
        self.frames = xp.where(xp.isfinite(centres), centres, 0)

    def of(self, outputs: AnyArray) -> AnyArray:
        """The features (size, k) of outputs (size, d)."""
        features = self.contrast.code.user_features
        if features is None:
            return outputs

        def one(output: Array) -> Array:
            values = features(output[0] if self.scalar else output)
            return jnp.asarray(values, output.dtype).ravel()

        return jax.vmap(one)(outputs)

    def summarise(self, frame: Array, outputs: Array, weights: Array) -> Array:
        return weights @ (self.of(outputs) - frame)

    def estimate(self, frame: Array, summary: Array) -> Array:
        return frame + summary


def feature_shape(features: Features, output: tuple[int, ...]) -> tuple[int, ...]:
    example = jax.ShapeDtypeStruct(output, jnp.result_type(float))
    shape = jax.eval_shape(lambda y: jnp.asarray(features(y)), example).shape
    if not 0 < math.prod(shape) <= MAX_FEATURES:
        raise ValueError(f"There are {math.prod(shape):,} features; the limit is {MAX_FEATURES:,}.")
    return shape


@dataclasses.dataclass(frozen=True)
class Moments(Quantity):
    """Match the mean of `features(y)`, each weighted by the inverse of their covariance.

    Args:
        features: A JAX function from one output to a vector. It may jump, as an indicator does.

    Examples:
        >>> import jax.numpy as jnp, jaxcal as jc
        >>> contrast = jc.contrasts.Moments(lambda y: jnp.array([y, y**2]))
    """

    features: Features

    def __post_init__(self) -> None:
        if not callable(self.features):
            raise TypeError(f"features must be a function of one output, not {self.features!r}.")

    def __repr__(self) -> str:
        return f"Moments({getattr(self.features, '__name__', 'features')})"

    @property
    def user_features(self) -> Features | None:
        return None if self.features is identity else self.features

    def feature_summary(self, sample: Sample) -> Average:
        return Average(sample, self)

    def match(self, sample: Sample) -> Matcher:
        average = self.feature_summary(sample)
        return Matching(sample, average, average.of)

    def shape(self, output: tuple[int, ...]) -> tuple[int, ...]:
        return feature_shape(self.features, output)

    def pilot_levels(self, y: Array) -> None:
        return None

    def faults(self, y: AnyArray) -> list[Fault]:
        return [no_spread((y == y[0]).all())]


def no_spread(found: AnyArray) -> Fault:
    return found, (
        "y has no spread: all its values are equal, so nothing tells its distribution or its noise. "
        "Check the data, or record them with more digits."
    )


def identity(y: Array) -> Array:
    return y


class Mean(Moments):
    """`Ψ(ρ, y) = (y − ρ)²`, whose best feature is the mean of the output."""

    kind = "mean"
    matches_in_numpy = True

    def __init__(self) -> None:
        super().__init__(identity)

    def __repr__(self) -> str:
        return "Mean()"
