"""What a fit is given: a model, its inputs, the observations and their family."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.terms import Curve, Observed, Weighting
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.solve.local import Accuracy


@dataclasses.dataclass(frozen=True)
class FitData:
    model: Model
    x: PyTree
    y: AnyArray
    family: Family
    start: AnyArray
    bounds: Box | None
    omit: bool = dataclasses.field(metadata={"static": True})  # whether to skip NaN in y
    detailed: bool = dataclasses.field(metadata={"static": True})  # whether to return the curve
    optimizer: KeyedCode | None = None

    @property
    def observed(self) -> Observed:
        y = self.y.ravel()
        present = namespace(y).isfinite(y) if self.omit else None
        return Observed(y, self.y.shape, present, len(self.model.parameters.free))

    @property
    def accuracy(self) -> Accuracy:
        if self.model.is_black_box:
            # Forward differences keep half of the output's digits, and those of few digits more.
            resolution = self.model.traits.resolution
            kept_share = 2 / 3 if resolution >= 1e-4 else 1 / 2
            return Accuracy(
                tolerance=1e-5, cutoff=max(1e-6, 3 * resolution**kept_share), polish=True
            )
        double = Accuracy(1e-9, 1e-13, smooth=True, polish=True, watchful=not self.detailed)
        if self.model.dtype == "float32":
            return double._replace(tolerance=1e-3, cutoff=2e-6)
        return double

    def whitener(self, weighting: Weighting | None) -> Whitener:
        return self.family.whitener(self.observed, weighting)

    def flat(self, output: Array, lead: int = 0) -> Array:
        """Model output as a vector like `y`'s elements, after `lead` leading axes."""
        output = output.reshape(*output.shape[:lead], -1).astype(jnp.result_type(self.y, float))
        return jnp.broadcast_to(output, (*output.shape[:lead], self.y.size))

    def fitted(self, theta: Array) -> Array:
        return self.flat(self.model(self.x, self.model.merged(self.start, theta)))

    def curve(self, theta: Array) -> Curve:
        vector = self.model.merged(self.start, theta)
        fitted, columns = self.model.linearised_safely(self.x, vector, self.bounds)
        return Curve(self.flat(fitted), self.flat(columns, 1))
