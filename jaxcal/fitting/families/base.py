"""What a fit needs to know of its noise."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.solution import Components
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Terms, Weighting
from jaxcal.fitting.weights import Weights
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.namespace import AnyArray, namespace


class Minimum(NamedTuple):
    """Where the search has ended."""

    curve: Curve  # None unless it is wanted, or a nuisance is estimated
    weighting: Weighting | None
    root: Root  # of the information
    length: AnyArray  # the norm of the information's residuals
    count: AnyArray
    dof: AnyArray


class NoiseEstimate(NamedTuple):
    """The covariance is `factor²` times the inverse of the information."""

    factor: AnyArray
    t_dof: AnyArray  # infinite for the normal law
    profile_scale: AnyArray  # as in `Solution`
    details: FitDetails


class Family(abc.ABC):
    """The law of the observations round the model's output. A frozen dataclass and a pytree."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    weights: Weights
    groups: AnyArray
    group_count: int
    loss: str

    @property
    @abc.abstractmethod
    def reweights(self) -> bool:
        """Whether it has a nuisance, which is estimated in turn with the parameters."""

    @property
    @abc.abstractmethod
    def estimated_count(self) -> int:
        """The numbers that it estimates, which count as parameters in AIC."""

    @abc.abstractmethod
    def whitener(self, observed: Observed, weighting: Weighting | None) -> Whitener:
        """In NumPy or JAX. Without a `weighting`, it is as good as the data alone can make it."""

    @abc.abstractmethod
    def terms(self, observed: Observed, weighting: Weighting | None) -> Callable[[Curve], Terms]:
        """The objective under one nuisance, as a function of the model's curve."""

    def information(
        self, observed: Observed, weighting: Weighting | None, curve: Curve
    ) -> Terms | None:
        """The terms whose curvature gives the errors, unless they are the objective's own."""
        return None

    @abc.abstractmethod
    def first_weighting(self, observed: Observed, fitted: Callable[[], Array]) -> Weighting:
        """The nuisance of the first round. `fitted` evaluates the model at the start."""

    @abc.abstractmethod
    def refresh(self, observed: Observed, old: Weighting, curve: Curve, root: Root) -> Weighting:
        """Estimate the nuisance from a fit under the `old` one, whose curvature has this root."""

    @abc.abstractmethod
    def estimates(self, details: FitDetails) -> Weighting:
        """The part of the nuisance that a solution reports, which is all but the `weights`."""

    @abc.abstractmethod
    def weights_at(self, observed: Observed, estimates: Weighting, fitted: Array) -> Weighting:
        """`estimates`, with the weights that follow from the fitted values."""

    @abc.abstractmethod
    def estimate_noise(self, observed: Observed, minimum: Minimum) -> NoiseEstimate: ...

    def components(self, observed: Observed, details: FitDetails, root: Root) -> Components | None:
        """The parts of the covariance whose sizes were estimated apart, in NumPy or JAX."""
        return None

    @abc.abstractmethod
    def sample(self, key: Array, observed: Observed, fitted: Array) -> Array:
        """New observations round `fitted`, where no nuisance is needed to draw them."""

    @abc.abstractmethod
    def resample(self, key: Array, observed: Observed, details: FitDetails, t_dof: Array) -> Array:
        """The observations of one bootstrap replicate."""

    @abc.abstractmethod
    def loglik(self, details: FitDetails) -> AnyArray: ...

    @abc.abstractmethod
    def multistart_criterion(self, value: Array, details: FitDetails) -> Array:
        """Minus a log-likelihood, up to a constant, from the objective's least `value`."""

    @abc.abstractmethod
    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        """With the user's code identified as it is now."""

    @abc.abstractmethod
    def with_arrays(self, arrays: dict[str, AnyArray]) -> Self:
        """With the arrays that one member of a batch has of its own."""


def used_parts(observed: Observed, white: Whitener) -> AnyArray:
    """Which of the whitened residuals count."""
    if white.used is None:
        return namespace(observed.y).ones(observed.y.size * observed.parts, bool)
    return observed.for_each_part(white.used)


def count_used(observed: Observed, white: Whitener) -> Array:
    dtype = observed.y.real.dtype
    if white.used is None:
        return jnp.array(observed.y.size * observed.parts, dtype)
    return used_parts(observed, white).sum().astype(dtype)


def leverage(columns: Array, root: Root) -> Array:
    """The diagonal of the hat matrix, from the whitened columns and the root of their curvature."""
    return jnp.sum(((root.basis * root.determined).T @ columns) ** 2, axis=0)
