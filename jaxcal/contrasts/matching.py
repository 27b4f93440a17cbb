"""Matching simulated features to the data's: a small weighted least-squares problem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.contrasts.protocol import Estimator, Matcher, Sample, total


class FeatureMatcher(Matcher):
    """A matcher that compares one `Estimator`'s features, in each group, with the observations."""

    def __init__(self, sample: Sample, estimator: Estimator, psi: Callable[[Array], Array]) -> None:
        """`psi` gives the published Ψ, by element, from each observation's simulated features."""
        self.sample, self.estimator, self.psi = sample, estimator, psi
        self.frames = estimator.frames

    def summarise(self, frame: Any, outputs: Array, weights: Array) -> Array:
        return self.estimator.summarise(frame, outputs, weights)

    def features(self, summaries: Array) -> Array:
        return jax.vmap(self.estimator.estimate)(self.frames, summaries)

    def change(self, summaries: Array, change: Array) -> Array:
        return jax.jvp(self.features, (summaries,), (change,))[1]

    def mean_risk(self, summaries: Array) -> Array:
        return self.psi(self.features(summaries)[self.sample.group]).sum() / len(self.sample.y)

    def minimised(self, summaries: Array) -> Array:
        # Several features are weighted, and then the published sum has another minimum.
        if self.features(summaries).size == 1:
            return self.mean_risk(summaries)
        return 2 * self.risk(summaries, None) / len(self.sample.y)


class Matching(FeatureMatcher):
    """Squared distances between features, weighted by the inverse of the data's covariance."""

    def __init__(
        self,
        sample: Sample,
        estimator: Estimator,
        observed: Array,
        psi: Callable[[Array], Array] | None = None,
    ) -> None:
        super().__init__(sample, estimator, psi or (lambda features: (observed - features) ** 2))
        n, k = observed.shape
        centred = observed - observed.mean(axis=0)
        spread = jnp.sqrt(jnp.mean(centred**2, axis=0))
        spread = jnp.where(spread > 0, spread, 1)
        # Shrinking the correlations keeps few observations from making any feature look exact.
        shrinkage = (k / n) ** 2 + 1e3 * jnp.finfo(observed.dtype).eps
        correlation = (centred / spread).T @ (centred / spread) / n + shrinkage * jnp.eye(k)
        self.observed = observed
        self.whiten = jnp.linalg.inv(jnp.linalg.cholesky(correlation)).T / spread[:, None]

    def risk(self, summaries: Array, weights: Array | None) -> Array:
        gaps = (self.features(summaries)[self.sample.group] - self.observed) @ self.whiten
        return total(jnp.sum(gaps**2, axis=1), weights) / 2

    def rows(self, summaries: Array, change: Array, expected: bool) -> Array:
        return (
            jnp.sqrt(self.sample.counts)[:, None] * self.change(summaries, change) @ self.whiten
        ).ravel()
