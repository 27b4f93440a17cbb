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
from jaxcal.numerics.trees import Struct, static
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
        return self.root.factor.T @ self.terms.columns * self.terms.residuals


class NoiseEstimate(NamedTuple):
    """The covariance is `factor²` times the inverse of the information.

    The matrices are in the coordinates of `Minimum.scores`. None stands for the identity.
    """

    factor: AnyArray
    t_dof: AnyArray  # infinite for the normal law
    details: FitDetails
    hessian: AnyArray = None  # with the nuisance held; a number is that multiple of the identity
    information: AnyArray = None  # with the nuisance free
    scores: AnyArray = None  # those that go with `information`, if not the minimum's own
    components: Components | None = None


class Family(Struct, abc.ABC):
    """The law of the observations round the model's output."""

    weights: Weights = Weights()
    groups: AnyArray = None  # the number of each observation's group, shaped like y
    group_count: int = static(default=0)
    loss: str = static(default="squares")
    has_prior: bool = static(default=False)
    law: Any = None  # the `Law`, if the noise is not normal
    censoring: Censoring | None = None

    needs_curve: ClassVar[bool] = False  # whether its errors take more than the search's own sums

    @property
    def code(self) -> KeyedCode | None:
        """The user's code that it holds, if any."""
        return self.weights.function if self.law is None else self.law.code

    @property
    @abc.abstractmethod
    def level_count(self) -> int:
        """The noise levels or dispersions that the estimate depends on."""

    @property
    def reweights(self) -> bool:
        """Whether it has a nuisance, which is estimated in turn with the parameters."""
        return self.level_count > 0 or self.weights.function is not None

    @property
    def estimated_count(self) -> int:
        """The numbers that it estimates, which count as parameters in AIC."""
        return self.level_count

    def response(self, y: AnyArray) -> AnyArray:
        """The observations on the scale of the model's output."""
        return y

    def used(self, shape: tuple[int, ...], present: AnyArray) -> AnyArray:
        """Of the elements that are `present`, those with some weight or trials. None is for all."""
        has_trials = self.law is not None and self.law.arrays()
        counts = self.law.scale != 0 if has_trials else self.weights.nonzero
        if counts is None:
            return present
        counts = namespace(counts).broadcast_to(counts, shape).ravel()
        return counts if present is None else counts & present

    def faults(self, y: Array, observed: Observed) -> list[Array]:
        """For each way in which observations can be ones that it cannot give, whether these are."""
        faults = []
        if self.law is not None:
            faults += [jnp.any(bad & jnp.isfinite(y)) for bad, _ in self.law.faults(y)]
        if self.censoring is not None:
            faults.append(self.censoring.is_unsound(observed.shape, observed.used_parts))
        return faults

    def without_limits(self, observed: Observed, values: Array) -> Array:
        """Flat `values`, with zeros for the censored observations."""
        if self.censoring is None:
            return values
        return jnp.where(self.censoring.sides(observed.shape).ravel() == 0, values, 0)

    @abc.abstractmethod
    def whitener(self, observed: Observed, weighting: Weighting | None) -> Whitener:
        """In NumPy or JAX. Without a `weighting`, it is as good as the data alone can make it."""

    @abc.abstractmethod
    def terms(self, observed: Observed, weighting: Weighting | None) -> Callable[[Curve], Terms]:
        """The objective under one nuisance, as a function of the model's curve."""

    def information(self, observed: Observed, weighting: Weighting | None, curve: Curve) -> Terms:
        """The terms whose curvature gives the errors."""
        return self.terms(observed, weighting)(curve)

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

    def estimates(self, details: FitDetails) -> Weighting:
        """The part of the nuisance that a solution reports, which is all but the `weights`."""
        if not self.level_count:
            return Weighting()
        levels = details.sigma if details.dispersion is None else details.dispersion
        return Weighting(levels=jnp.atleast_1d(levels))

    @abc.abstractmethod
    def weights_at(self, observed: Observed, estimates: Weighting, fitted: Array) -> Weighting:
        """`estimates`, with the weights that follow from the fitted values."""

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

    def loglik(self, details: FitDetails) -> AnyArray:
        return details.loglik

    @abc.abstractmethod
    def multistart_criterion(self, value: Array, details: FitDetails) -> Array:
        """Minus a log-likelihood, up to a constant, from the data's part of the objective."""

    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        """With the user's code identified as it is now."""
        if self.law is not None:
            return dataclasses.replace(self, law=self.law.rebound(y, dtype))
        return dataclasses.replace(self, weights=self.weights.rebound(y, dtype))

    def arrays(self) -> dict[str, AnyArray]:
        """Those of which a batch's members may each have their own."""
        own = {"noise": self.weights.values} if self.law is None else self.law.arrays()
        return own | (self.censoring or Censoring())._asdict()

    def with_arrays(self, arrays: dict[str, AnyArray]) -> Self:
        """With the arrays that one member of a batch has of its own."""
        changes: dict[str, Any] = {}
        if "noise" in arrays:
            changes["weights"] = dataclasses.replace(self.weights, values=arrays["noise"])
        if self.law is not None:
            own = {name: arrays[name] for name in self.law.arrays() if name in arrays}
            changes["law"] = dataclasses.replace(self.law, **own)
        if self.censoring is not None:
            masks = {name: arrays[name] != 0 for name in Censoring._fields if name in arrays}
            changes["censoring"] = self.censoring._replace(**masks)
        return dataclasses.replace(self, **changes)


def leverage(columns: AnyArray, root: Root) -> AnyArray:
    """The diagonal of the hat matrix, from the whitened columns and the root of their curvature."""
    return ((root.factor.T @ columns) ** 2).sum(axis=0)
