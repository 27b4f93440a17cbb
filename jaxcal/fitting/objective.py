"""A fit's objective, as the driver minimises it."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting import amplitudes
from jaxcal.fitting.data import FitData
from jaxcal.fitting.families.base import Minimum, count_used
from jaxcal.fitting.terms import Curve, FitDetails, Terms, Weighting
from jaxcal.numerics import layout
from jaxcal.numerics.curvature import (
    UNROLLED,
    Curvature,
    add_up,
    curvature_of,
    diagonal,
    products,
    short_products,
    sums,
    with_rank,
)
from jaxcal.numerics.lanes import replace_if, select
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.solve import fixed_point
from jaxcal.solve.local import RETRY_WITH_FALLBACKS, Linearise, Local, Outcome, Search
from jaxcal.solve.optax_loop import minimise_with
from jaxcal.solve.problem import Effort, Objective, Round, Rounds

Products = tuple[Array, Array, Array]  # JᵀJ, Jᵀr and rᵀr


class FitObjective(Objective):
    """The sum of the family's terms over the observations."""

    def __init__(self, data: FitData, effort: Effort) -> None:
        self.data = data
        self.family = data.family
        self.observed = data.observed
        self.bounds = data.bounds
        self.max_steps = effort.max_steps
        self.accuracy = data.accuracy._replace(with_fallbacks=effort.with_fallbacks)
        self.optimizer = data.optimizer
        self.start = data.model.free_part(data.start)

    def begin(self) -> Round | Rounds:
        data, start = self.data, self.start
        if self.accuracy.with_fallbacks and self.optimizer is None:
            start = amplitudes.scaled_up(data, start)
        if data.detailed or self.family.reweights or self.accuracy.with_fallbacks:
            y = self.observed.y
            self.blank = Curve(jnp.zeros_like(y), jnp.zeros((len(start), y.size), y.dtype))
        if not self.family.reweights:
            return Round(start, self.max_steps)
        weighting = self.family.first_weighting(self.observed, lambda: data.fitted(self.start))
        return fixed_point.begin(self, Round(start, self.max_steps, weighting))

    def repeat(self, solution: Solution) -> Round:
        self.optimizer = None
        return Round(self.start, self.max_steps, solution.details.weighting)

    def minimise(self, round_: Round) -> Outcome:
        if self.optimizer is None:
            return super().minimise(round_)

        def mean_square(theta: Array) -> Array:
            misses = self.data.fitted(theta) - self.observed.y
            return jnp.mean(self.data.whitener(None)(misses) ** 2)

        search = Search(round_.start, self.bounds, round_.max_steps)
        linearise = self.linearise(None)
        return minimise_with(self.optimizer.code, mean_square, linearise, search, self.accuracy)

    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        root = outcome.local.curvature.root
        implied = self.family.refresh(self.observed, rounds.next.nuisance, outcome.kept, root)
        return fixed_point.advanced(rounds, outcome, implied, self.accuracy)

    def linearise(self, weighting: Weighting | None) -> Linearise:
        data, model, with_fallbacks = self.data, self.data.model, self.accuracy.with_fallbacks
        terms_of = self.family.terms(self.observed, weighting)
        count = count_used(self.observed, data.whitener(weighting))
        is_short = data.y.size <= layout.current().short_sum and len(self.start) <= UNROLLED
        multiply = short_products if is_short else products

        def linearise(theta: Array, frozen: Array) -> tuple[Local, Curve | None]:
            vector = model.merged(data.start, theta)
            fitted, columns = model.linearised(data.x, vector, self.bounds)
            if not is_short:
                fitted, columns = lax.optimization_barrier((fitted, columns))

            def terms_with(columns: Array) -> Terms:
                terms = terms_of(Curve(data.flat(fitted), data.flat(columns, 1)))
                if not with_fallbacks:
                    return terms
                return terms._replace(columns=jnp.where(frozen[:, None], 0, terms.columns))

            def mended() -> tuple[Array, Products]:
                better = model.patch_nonfinite_jacobian(data.x, vector, columns, fitted)
                return better, multiply(*terms_with(better)[:2])

            terms = terms_with(columns)
            gram, gradient, squares = usual = multiply(terms.columns, terms.residuals)
            if with_fallbacks:
                broken = jnp.isfinite(squares) & ~jnp.isfinite(add_up(diagonal(gram)))
                columns, (gram, gradient, squares) = replace_if(broken, mended, (columns, usual))
            for_qr = (lambda: terms_with(columns).columns) if with_fallbacks else None
            curvature = curvature_of(for_qr, gram, self.accuracy.cutoff)
            local = self._local(theta, terms, curvature, gradient, squares, count)
            if self.blank is None:
                return local, None
            return local, Curve(data.flat(fitted), data.flat(columns, 1))

        return linearise

    def conclude(self, weighting: Weighting | None, outcome: Outcome) -> Solution:
        data, observed, curve, local = self.data, self.observed, outcome.kept, outcome.local
        curvature, squares, status = local.curvature, 2 * local.value, outcome.status
        information = self.family.information(observed, weighting, curve)
        if information is not None:
            curvature, squares = self._curvature(information)
            if outcome.polished is not None:
                found = local.curvature.root.determined.sum()
                curvature = with_rank(curvature, jnp.where(outcome.polished, found, observed.free))

        # A black box's differences are zero for such parameters anyway.
        if not data.model.is_black_box:
            negligible = amplitudes.negligible(outcome.theta, local)
            is_suspect = (negligible.sum() > 1) & (status == Status.CONVERGED)
            if self.accuracy.with_fallbacks:
                curve, curvature = replace_if(
                    is_suspect,
                    lambda: self._without_vanished(outcome, weighting, negligible, curvature),
                    (curve, curvature),
                )
            else:
                status = jnp.where(is_suspect, RETRY_WITH_FALLBACKS, status)

        count = count_used(observed, data.whitener(weighting))
        dof = count - add_up(curvature.root.determined.astype(count.dtype))
        minimum = Minimum(curve, weighting, curvature.root, jnp.sqrt(squares), count, dof)
        solution = solution_at(data, minimum, outcome.theta, curvature.scale, local.value)
        return solution._replace(status=self._status(status, solution.details), steps=outcome.steps)

    def _local(
        self,
        theta: Array,
        terms: Terms,
        curvature: Curvature,
        gradient: Array,
        squares: Array,
        count: Array,
    ) -> Local:
        variance = squares / jnp.maximum(count - len(theta), 1)
        # Rounding follows the size of the terms that the model adds, not only of their sum.
        effects = add_up(diagonal(curvature.gram) * theta**2)
        noise_floor = float(jnp.finfo(theta.dtype).eps) ** 2 * (effects + terms.size)
        if resolution := self.data.model.traits.resolution:
            # A black box rounds its output, however far from zero a position in it may lie.
            size = terms.size if terms.losses is None else jnp.minimum(effects, terms.size)
            noise_floor += resolution**2 * size * len(theta) / count + resolution * variance
        value = squares / 2 if terms.losses is None else terms.losses.sum()
        return Local(value, gradient, curvature, variance, noise_floor)

    def _curvature(self, terms: Terms) -> tuple[Curvature, Array]:
        gram, _, squares = products(terms.columns, terms.residuals)
        return curvature_of(lambda: terms.columns, gram, self.accuracy.cutoff), squares

    def _without_vanished(
        self, outcome: Outcome, weighting: Weighting | None, negligible: Array, usual: Curvature
    ) -> tuple[Curve, Curvature]:
        """The curve and curvature, with zeros for what a negligible parameter multiplies."""
        vanished = amplitudes.multiplied_by_zero(self.data, outcome.theta, negligible, outcome.kept)
        curve = outcome.kept._replace(columns=jnp.where(vanished[:, None], 0, outcome.kept.columns))
        terms = self.family.information(self.observed, weighting, curve)
        terms = terms or self.family.terms(self.observed, weighting)(curve)
        return curve, select(vanished.any(), self._curvature(terms)[0], usual)

    def _status(self, status: Array, details: FitDetails) -> Array:
        data, observed, count = self.data, self.observed, details.count
        # One pass. Zero times anything that is not finite is NaN.
        sizes = jnp.abs(data.whitener(None)(observed.y))
        total, gaps = sums([sizes, observed.for_each_part(0 * jnp.abs(observed.y))])
        # Where squares underflow, every point looks stationary.
        limits = jnp.finfo(count.dtype)
        underflows = (total > 0) & (total < count * math.sqrt(limits.tiny / limits.eps))
        faults = [(underflows, Status.NOT_FINITE), (count < observed.free, Status.TOO_FEW_POINTS)]
        if self.family.weights.values is not None:
            faults.append((~jnp.isfinite(details.log_det), Status.BAD_WEIGHTS))
        if not data.omit and not data.detailed:
            faults.append((jnp.isnan(gaps), Status.BAD_DATA))
        for found, fault in faults:
            status = jnp.where(found, jnp.int32(fault), status)
        return status


def solution_at(
    data: FitData, minimum: Minimum, theta: AnyArray, scale: AnyArray, value: AnyArray
) -> Solution:
    """A converged solution with its covariance, in NumPy or JAX."""
    xp, root = namespace(theta), minimum.root
    noise = data.family.estimate_noise(data.observed, minimum)
    details = noise.details._replace(weighting=minimum.weighting, curve=minimum.curve)
    components = None
    if not data.detailed:  # else the host has the curve, and adds them more cheaply
        components = data.family.components(data.observed, details, root)
    return Solution(
        theta=theta,
        status=np.int32(Status.CONVERGED),
        steps=np.int32(0),
        value=value,
        cov_factor=root.basis,
        determined=root.determined,
        scale=scale,
        null_space_tolerance=xp.asarray(math.sqrt(data.accuracy.cutoff), theta.dtype),
        noise=noise.factor,
        dof=noise.t_dof,
        profile_scale=xp.full_like(theta, noise.profile_scale),
        details=details if data.detailed else noise.details,
        components=components,
    )
