"""What a fit is given: a model, its inputs, the observations and their family."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.input_noise import InputNoise, Nearest
from jaxcal.fitting.prior import Prior
from jaxcal.fitting.terms import Curve, FitDetails, Observed, Weighting
from jaxcal.fitting.whitening import Whitener
from jaxcal.inference.errors.base import Errors
from jaxcal.inference.errors.clustered import Clustered
from jaxcal.inference.errors.sandwich import Sandwich
from jaxcal.numerics.derivatives import forward_columns
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.numerics.trees import Struct, static
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.solve.local import Accuracy


class FitData(Struct):
    model: Model
    x: PyTree
    y: AnyArray
    family: Family
    start: AnyArray
    bounds: Box | None
    omit: bool = static()  # whether to skip NaN in y
    detailed: bool = static()  # whether to return the curve
    optimizer: KeyedCode | None = None
    prior: Prior | None = None
    errors: Errors | None = None  # None for those that the family implies
    input_noise: InputNoise | None = None
    multiplicity: AnyArray = None  # as in `Observed`
    rounding: AnyArray = None  # as `Model.rounding` gives it. As data, it needs no new program

    @property
    def observed(self) -> Observed:
        y = self.family.response(self.y).ravel()
        present = namespace(y).isfinite(y) if self.omit else None
        used = self.family.used(self.y.shape, present)
        return Observed(y, self.y.shape, used, len(self.model.parameters.free), self.multiplicity)

    @property
    def needed_count(self) -> AnyArray:
        """The fewest observations that can determine the parameters."""
        if self.prior is None:
            return len(self.model.parameters.free)
        return namespace(self.prior.weight).maximum((self.prior.weight == 0).sum(), 1)

    @property
    def is_plain(self) -> bool:
        """Whether it is least squares with nothing added, whose search gives all that it needs."""
        added = self.prior, self.errors, self.input_noise, self.multiplicity
        return not self.family.needs_curve and all(part is None for part in added)

    @property
    def accuracy(self) -> Accuracy:
        if self.model.is_black_box:
            # Forward differences keep half of the output's digits, and those of few digits more.
            rounding = 0.0 if self.rounding is None else self.rounding
            kept = rounding ** jnp.where(rounding >= 1e-4, 2 / 3, 1 / 2)
            return Accuracy(tolerance=1e-5, cutoff=jnp.maximum(1e-6, 3 * kept), polish=True)
        double = Accuracy(1e-9, 1e-13, smooth=True, polish=True, watchful=not self.detailed)
        if self.input_noise is not None:
            double = double._replace(tolerance=1e-6)  # the nearest points are found only so closely
        if self.model.dtype == "float32":
            return double._replace(tolerance=1e-3, cutoff=2e-6)
        return double

    def residuals(self, fitted: AnyArray) -> AnyArray:
        """On the observations' own scale."""
        return self.y - (fitted if self.family.law is None else self.family.law.scale * fitted)

    def whitener(self, weighting: Weighting | None) -> Whitener:
        return self.family.whitener(self.observed, weighting)

    def flat(self, output: Array, lead: int = 0) -> Array:
        """Model output as a vector like `y`'s elements, after `lead` leading axes."""
        output = output.reshape(*output.shape[:lead], -1).astype(jnp.result_type(self.y, float))
        return jnp.broadcast_to(output, (*output.shape[:lead], self.y.size))

    def vector(self, theta: Array) -> Array:
        """All parameters, from the free ones."""
        return self.model.merged(self.start, theta)

    def fitted(self, theta: Array) -> Array:
        return self.flat(self.model(self.x, self.vector(theta)))

    def curve(self, theta: Array, nearest: Nearest | None = None) -> Curve:
        """The model and its derivatives: as the objective sees them, if given the `nearest` inputs."""
        x = self.x if nearest is None else nearest.x
        fitted, columns = self.model.linearised_safely(x, self.vector(theta), self.bounds)
        curve = Curve(self.flat(fitted), self.flat(columns, 1))
        return curve if nearest is None else self.effective(nearest, curve)

    def nearest(self, theta: Array) -> Nearest:
        """The most likely true inputs, which without noise in `x` are the recorded ones."""
        if self.input_noise is None:
            return Nearest(self.x, None, None)  # type: ignore[arg-type]
        white, y = self.whitener(None), jnp.nan_to_num(self.observed.y)

        def misses(x: PyTree) -> Array:
            return white(self.flat(self.model(x, self.vector(theta))) - y)

        return self.input_noise.nearest(misses, self.x, not self.has_forward_mode)

    def effective(self, nearest: Nearest, curve: Curve) -> Curve:
        if self.input_noise is None:
            return curve
        weights = self.whitener(None)(jnp.ones_like(curve.fitted))
        return self.input_noise.effective(nearest, curve, jnp.nan_to_num(self.observed.y), weights)

    def details_at(self, solution: Solution) -> FitDetails:
        """The details of a batch's `solution`, with the curve, and the rss as it is now."""
        observed, details, theta = self.observed, solution.details, solution.theta
        family, nearest = self.family, self.nearest(theta)
        curve, weighting = self.curve(theta, nearest), None
        if family.reweights:
            weighting = family.weights_at(observed, family.estimates(details), curve.fitted)
        details = details._replace(rss=family.rss(observed, weighting, curve.fitted))
        return self.with_curve(details, weighting, theta, curve, nearest)

    def with_curve(
        self,
        details: FitDetails,
        weighting: Weighting | None,
        theta: Array,
        curve: Curve,
        nearest: Nearest,
    ) -> FitDetails:
        """`details` with what the host needs, from the curve that the objective saw."""
        if self.family.law is not None:
            estimates = weighting or Weighting()
            weighting = self.family.weights_at(self.observed, estimates, curve.fitted)
        if self.input_noise is not None:
            weights = self.input_noise.weights(nearest)
            weighting = (weighting or Weighting())._replace(weights=weights)
            curve = self.curve(theta)
        return details._replace(weighting=weighting, curve=curve)

    def model_curvature(self, theta: Array, factors: Array) -> Array:
        """The Hessian of `factors · fitted`; zero where JAX cannot give it."""
        if not self.has_forward_mode:
            return jnp.zeros(2 * theta.shape, theta.dtype)

        def columns(theta: Array) -> Array:
            return self.flat(self.model.linearised(self.x, self.vector(theta))[1], 1)

        seconds = forward_columns(columns, theta)[1]
        return jnp.where(jnp.isfinite(seconds), seconds, 0) @ factors

    @property
    def has_forward_mode(self) -> bool:
        return self.model.traits.columns is forward_columns

    def arrays(self) -> dict[str, PyTree]:
        """The parts of which a batch's members may each have their own."""
        arrays = {"x": self.x, "y": self.y, "start": self.start, "multiplicity": self.multiplicity}
        if isinstance(self.errors, Clustered):
            arrays["clusters"] = self.errors.numbers
        if self.input_noise is not None:
            arrays["sigma_x"] = self.input_noise.sigma_x
        if self.prior is not None:
            arrays["prior_mean"] = self.prior.mean
        return arrays | self.family.arrays()

    def with_arrays(self, arrays: dict[str, PyTree]) -> Self:
        """With one member's own parts, under the names that `arrays` gives them."""
        changes: dict[str, PyTree] = {
            name: arrays[name] for name in ("x", "y", "start", "multiplicity") if name in arrays
        }
        if "clusters" in arrays:
            changes["errors"] = Clustered.of_labels(arrays["clusters"])
        if "sigma_x" in arrays and self.input_noise is not None:
            sigma_x = arrays["sigma_x"]
            changes["input_noise"] = dataclasses.replace(self.input_noise, sigma_x=sigma_x)
        if "prior_mean" in arrays and self.prior is not None:
            changes["prior"] = self.prior._replace(mean=arrays["prior_mean"])
        return dataclasses.replace(self, family=self.family.with_arrays(arrays), **changes)

    def replicate(self, observed: Observed, solution: Solution, key: Array) -> Self:
        """New data from the fitted model or, where that cannot give them, new weights for the old."""
        vector = self.vector(solution.theta)
        changes: dict[str, PyTree] = {"start": vector, "detailed": False}
        if self.prior is not None:
            changes["prior"] = self.prior.redrawn(jax.random.fold_in(key, 1), solution.theta)
        # Censored data cannot be drawn anew, since the other observations' limits are not known.
        if self.errors is not None or self.family.censoring is not None:
            errors = self.errors or Sandwich()
            count = errors.observations_in(self.y.shape)
            counts, errors = errors.resample(key, count)
            changes["multiplicity"] = jnp.repeat(counts, self.y.size // count)
            if self.errors is not None and isinstance(errors, Clustered):
                numbers = jnp.repeat(errors.numbers, self.y.size // count)
                changes["errors"] = dataclasses.replace(errors, numbers=numbers)
            return dataclasses.replace(self, **changes)
        if self.input_noise is not None:
            true_x = self.nearest(solution.theta).x
            changes["x"] = self.input_noise.sample(jax.random.fold_in(key, 2), true_x)
            y = self.family.sample(key, observed, self.flat(self.model(true_x, vector)))
        else:
            y = self.family.resample(key, observed, solution.details, solution.dof)
        y = jnp.where(jnp.isfinite(self.y), y.reshape(self.y.shape), self.y)
        return dataclasses.replace(self, y=y, **changes)
