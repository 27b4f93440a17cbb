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
from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Terms, Weighting
from jaxcal.fitting.weights import Weights
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.runtime.fingerprint import KeyedCode


class Minimum(NamedTuple):
    """Where the search has ended."""

    curve: Curve  # None unless it is wanted, or a nuisance is estimated
    weighting: Weighting  # None where the family has no nuisance
    root: Root  # of the information
    length: AnyArray  # the norm of the information's residuals
    count: AnyArray
    dof: AnyArray
    terms: Terms  # the data's own; None where the search's sums are all that is needed
    # The model's second derivatives in the parameters, summed with a factor for each element.
    model_curvature: Callable[[Array], Array]

    @property
    def scores(self) -> AnyArray:
        """Each term's gradient, in the coordinates where the information is the identity."""
        basis = self.root.basis * self.root.determined
        return basis.T @ self.terms.columns * self.terms.residuals


class NoiseEstimate(NamedTuple):
    """The covariance is `factor²` times the inverse of the information.

    The matrices are in the coordinates of `Minimum.scores`. None stands for the identity.
    """

    factor: AnyArray
    t_dof: AnyArray  # infinite for the normal law
    details: FitDetails
    hessian: AnyArray = (
        None  # the objective's, with the nuisance held; or a multiple of the identity
    )
    information: AnyArray = None  # with the nuisance free
    scores: AnyArray = None  # those that go with `information`, if not the minimum's own
    components: Components | None = None


class Family(abc.ABC):
    """The law of the observations round the model's output. A frozen dataclass and a pytree."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    weights: Weights
    groups: AnyArray
    group_count: int
    loss: str
    law: Any = None  # the `Law`, if the noise is not normal
    censoring: Censoring | None = None
    needs_curve: ClassVar[bool] = False  # whether its errors take more than the search's own sums
    can_resample: ClassVar[bool] = True  # else a bootstrap gives the observations random weights

    @property
    def code(self) -> KeyedCode | None:
        """The user's code that it holds, if any."""
        return self.weights.function

    @property
    @abc.abstractmethod
    def reweights(self) -> bool:
        """Whether it has a nuisance, which is estimated in turn with the parameters."""

    @property
    @abc.abstractmethod
    def estimated_count(self) -> int:
        """The numbers that it estimates, which count as parameters in AIC."""

    def response(self, y: AnyArray) -> AnyArray:
        """The observations on the scale of the model's output."""
        return y

    def is_unsound(self, y: Array, observed: Observed) -> Array | bool:
        """Whether these observations are ones that the family cannot give."""
        return False

    def rough_whitener(self, observed: Observed) -> Whitener:
        """The whitening at a noise level of one, where the data stand for the fitted values."""
        return self.whitener(observed, self.weights_at(observed, Weighting(), observed.y))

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

    def equations(
        self, observed: Observed, weighting: Weighting, curve: Curve, root: Root
    ) -> Array:
        """Zero where the nuisance's `estimates` suit the curve. It must be differentiable."""
        return weighting.levels - self.refresh(observed, weighting, curve, root).levels

    @abc.abstractmethod
    def estimates(self, details: FitDetails) -> Weighting:
        """The part of the nuisance that a solution reports, which is all but the `weights`."""

    @abc.abstractmethod
    def weights_at(self, observed: Observed, estimates: Weighting, fitted: Array) -> Weighting:
        """`estimates`, with the weights that follow from the fitted values."""

    def reported(
        self, observed: Observed, weighting: Weighting | None, fitted: Array
    ) -> Weighting | None:
        """The last round's nuisance, with all that `whitener` needs on the host."""
        return weighting

    @abc.abstractmethod
    def rss(self, observed: Observed, weighting: Weighting | None, fitted: Array) -> Array: ...

    def noise_level(self, details: FitDetails) -> AnyArray:
        """The estimate of `sigma` whose square is about unbiased."""
        return details.sigma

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
        """Minus a log-likelihood, up to a constant, from the data's part of the objective."""

    @abc.abstractmethod
    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        """With the user's code identified as it is now."""

    @abc.abstractmethod
    def arrays(self) -> dict[str, AnyArray]:
        """Those of which a batch's members may each have their own."""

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


def leverage(columns: AnyArray, root: Root) -> AnyArray:
    """The diagonal of the hat matrix, from the whitened columns and the root of their curvature."""
    return (((root.basis * root.determined).T @ columns) ** 2).sum(axis=0)
