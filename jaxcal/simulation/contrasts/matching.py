"""Matching simulated features to the data's: a small weighted least-squares problem."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxcal.numerics.curvature import inverse_root
from jaxcal.numerics.namespace import namespace, vmap
from jaxcal.simulation.contrasts.protocol import FeatureSummary, Matcher, Sample

_BY_GROUP = 20  # up to this many features, each group has weights of its own


class FeatureMatcher(Matcher):
    """A matcher that compares one `FeatureSummary`'s features, in each group, with the observations."""

    def __init__(
        self, sample: Sample, summary: FeatureSummary, psi: Callable[[Array], Array]
    ) -> None:
        """`psi` gives the published Ψ, by element, from each observation's simulated features."""
        self.sample, self.psi = sample, psi
        self.summary = self.feature = summary  # `through` replaces only the first

    def features(self, summaries: Array) -> Array:
        return jax.vmap(self.feature.estimate)(self.feature.frames, summaries)

    def change(self, summaries: Array, change: Array) -> Array:
        return jax.jvp(self.features, (summaries,), (change,))[1]

    def mean_risk(self, summaries: Array) -> Array:
        losses = self.psi(self.features(summaries)[self.sample.group])
        return self.sample.total(losses) / len(self.sample.y)

    def minimised(self, summaries: Array) -> Array:
        # Several features are weighted, and then the published sum has another minimum.
        if self.features(summaries).size == 1:
            return self.mean_risk(summaries)
        return 2 * self.risk(summaries) / len(self.sample.y)


def _squared_gaps(observed: Array, simulated: Array) -> Array:
    return (observed - simulated) ** 2


class Matching(FeatureMatcher):
    """Squared distances between features, weighted by the inverse of their covariance."""

    def __init__(
        self,
        sample: Sample,
        summary: FeatureSummary,
        features: Callable[[Array], Array],
        psi: Callable[[Array], Array] | None = None,
        counted: bool = False,
    ) -> None:
        """`features` maps outputs (size, d) to (size, k). `counted` ones are indicators."""
        xp = namespace(sample.y)
        observed = features(sample.y)
        super().__init__(sample, summary, psi or Partial(_squared_gaps, observed))
        n, k = observed.shape
        centres = self.centre = sample.mean(observed)
        if sample.conditional:
            simulated = vmap(features)(sample.pilot)
            centres = simulated.mean(axis=1)[sample.group]
        covariance = ((observed - centres).T @ sample.weigh(observed - centres) / n)[None]
        if sample.conditional and k <= _BY_GROUP:
            # Groups may be too small to have a covariance, so the simulator's is used.
            centred = simulated - simulated.mean(axis=1, keepdims=True)
            covariance = 0.05 * covariance + 0.95 * centred.mT @ centred / centred.shape[1]
        spread = xp.sqrt(xp.diagonal(covariance, axis1=1, axis2=2))[..., None]
        spread = xp.where(spread > 0, spread, 1)
        # Shrinking the correlations keeps few observations from making any feature look exact.
        # Indicators need more of it: a chance gap in the data makes two of them equal.
        crowding = k / sample.size
        shrinkage = (4 * crowding if counted else crowding**2) + 1e3 * xp.finfo(spread.dtype).eps
        correlation = covariance / spread / spread.mT + shrinkage * xp.eye(k)
        self.whiten = vmap(inverse_root)(correlation) / spread
        self.observed = self._whitened(observed - self.centre, sample.group)

    def risk(self, summaries: Array, weights: Array | None = None) -> Array:
        simulated = self._whitened(self.features(summaries) - self.centre)
        gaps = simulated[self.sample.group] - self.observed
        return self.sample.total(jnp.sum(gaps**2, axis=1), weights) / 2

    def rows(self, summaries: Array, change: Array, expected: bool) -> Array:
        changes = self._whitened(self.change(summaries, change))
        return (jnp.sqrt(self.sample.counts)[:, None] * changes).ravel()

    def _whitened(self, values: Array, group: Array | slice = slice(None)) -> Array:
        """`values` have a row for each group, or else each row's `group` is given."""
        if len(self.whiten) == 1:
            return values @ self.whiten[0]
        return (values[..., None] * self.whiten[group]).sum(axis=1)
