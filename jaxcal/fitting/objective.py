"""A fit's objective, as the driver minimises it."""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting import amplitudes
from jaxcal.fitting.covariance import solution_at
from jaxcal.fitting.data import FitData
from jaxcal.fitting.families.base import Minimum
from jaxcal.fitting.pool import Pool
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
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.solve import fixed_point
from jaxcal.solve.local import RETRY_WITH_FALLBACKS, Accuracy, Linearise, Local, Outcome, Search
from jaxcal.solve.optax_loop import minimise_with
from jaxcal.solve.problem import Effort, Objective, Round, Rounds

Products = tuple[Array, Array, Array]  # JᵀJ, Jᵀr and rᵀr


class FitObjective(Objective):
    """The sum of the family's terms over the observations."""

    def __init__(self, data: FitData, effort: Effort, pool: Pool | None = None) -> None:
        self.data = data
        self.family = data.family
        self.observed = data.observed._replace(pool=pool or Pool())
        self.bounds = data.bounds
        self.max_steps = effort.max_steps
        accuracy = data.accuracy
        polish = accuracy.polish and effort.polish
        self.accuracy = accuracy._replace(with_fallbacks=effort.with_fallbacks, polish=polish)
        self.optimizer = data.optimizer
        self.start = data.model.free_part(data.start)

    def begin(self) -> Round | Rounds:
        data, start = self.data, self.start
        if self.accuracy.with_fallbacks and self.optimizer is None:
            start = amplitudes.scaled_up(data, start)
        is_lean = data.is_plain and not (data.detailed or self.family.reweights)
        if self.accuracy.with_fallbacks or not is_lean:
            y = self.observed.y
            self.blank = Curve(jnp.zeros_like(y), jnp.zeros((len(start), y.size), y.dtype))
        if not self.family.reweights:
            return Round(start, self.max_steps)
        weighting = self.family.first_weighting(self.observed, lambda: data.fitted(self.start))
        return fixed_point.begin(self, Round(start, self.max_steps, weighting))

    def repeat(self, solution: Solution) -> Round:
        self.optimizer = None
        return Round(self.start, self.max_steps, self.nuisance_of(solution.details))

    def nuisance_of(self, details: FitDetails) -> Weighting | None:
        """The last round's, without the weights that were added for the host."""
        weighting = details.weighting
        if weighting is None or not self.family.reweights:
            return None
        return weighting if self.family.weights.function else weighting._replace(weights=None)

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
        count = self.observed.used_count
        is_short = data.y.size <= layout.current().short_sum and len(self.start) <= UNROLLED
        multiply = short_products if is_short else products

        def linearise(theta: Array, frozen: Array) -> tuple[Local, Curve | None]:
            vector, nearest = data.vector(theta), data.nearest(theta)
            fitted, columns = model.linearised(nearest.x, vector, self.bounds)
            if not is_short:
                fitted, columns = lax.optimization_barrier((fitted, columns))

            def curve_with(columns: Array) -> Curve:
                return data.effective(nearest, Curve(data.flat(fitted), data.flat(columns, 1)))

            def terms_with(columns: Array) -> Terms:
                terms = self.completed(terms_of(curve_with(columns)), theta)
                if not with_fallbacks:
                    return terms
                return terms._replace(columns=jnp.where(frozen[:, None], 0, terms.columns))

            def mended() -> tuple[Array, Products]:
                better = model.patch_nonfinite_jacobian(nearest.x, vector, columns, fitted)
                return better, multiply(*terms_with(better)[:2])

            terms = terms_with(columns)
            sums = gram, _, squares = multiply(terms.columns, terms.residuals)
            if with_fallbacks:
                broken = jnp.isfinite(squares) & ~jnp.isfinite(add_up(diagonal(gram)))
                columns, sums = replace_if(broken, mended, (columns, sums))
            for_qr = (lambda: terms_with(columns).columns) if with_fallbacks else None
            curvature = curvature_of(for_qr, sums[0], self.accuracy.cutoff)
            local = local_of(data, theta, terms, sums, curvature, count)
            return local, None if self.blank is None else curve_with(columns)

        return linearise

    def completed(self, terms: Terms, theta: Array) -> Terms:
        """The data's terms, as often as a bootstrap counts them, and those of any prior."""
        if self.observed.multiplicity is not None:
            counts = self.observed.for_each_part(self.observed.multiplicity)
            terms = terms._replace(
                columns=terms.columns * jnp.sqrt(counts),
                residuals=terms.residuals * jnp.sqrt(counts),
                losses=None if terms.losses is None else terms.losses * counts,
            )
        return terms if self.data.prior is None else self.data.prior.added_to(terms, theta)

    def conclude(self, weighting: Weighting | None, outcome: Outcome) -> Solution:
        data, (theta, local, status) = self.data, outcome[:3]
        curve, curvature, terms = outcome.kept, local.curvature, None
        has_vanished = jnp.bool_(False)
        # A black box's differences are zero for such parameters anyway.
        if not data.model.is_black_box:
            negligible = amplitudes.negligible(theta, local)
            is_suspect = (negligible.sum() > 1) & (status == Status.CONVERGED)
            if self.accuracy.with_fallbacks:
                find = functools.partial(
                    amplitudes.multiplied_by_zero, data, theta, negligible, curve
                )
                vanished = replace_if(is_suspect, find, jnp.zeros_like(negligible))
                curve = curve._replace(columns=jnp.where(vanished[:, None], 0, curve.columns))
                has_vanished = vanished.any()
            else:
                status = jnp.where(is_suspect, RETRY_WITH_FALLBACKS, status)

        def information() -> tuple[Terms, Curvature]:
            terms = self.family.information(self.observed, weighting, curve)
            return terms, curvature_from(self.completed(terms, theta).columns, self.accuracy)

        if not data.is_plain:
            terms, curvature = information()
            if outcome.polished is not None:
                rank = local.curvature.root.determined.sum()
                curvature = with_rank(curvature, jnp.where(outcome.polished, rank, len(theta)))
            if not self.accuracy.with_fallbacks:
                is_ill = curvature.ill & (status == Status.CONVERGED)
                status = jnp.where(is_ill, RETRY_WITH_FALLBACKS, status)
        elif self.accuracy.with_fallbacks:
            curvature = replace_if(has_vanished, lambda: information()[1], curvature)
        solution = self.solution(weighting, theta, curve, terms, curvature, local.value)
        status = self.status(status, solution.details.log_det, data.needed_count)
        return solution._replace(status=status, steps=outcome.steps)

    def solution(
        self,
        weighting: PyTree,
        theta: Array,
        curve: Curve,
        terms: PyTree,
        curvature: Curvature,
        value: Array,
    ) -> Solution:
        """The solution at a minimum, from its information's `terms` and `curvature`."""
        data, observed, root = self.data, self.observed, curvature.root
        pool = observed.pool
        count = pool.total(observed.used_count)
        dof = count - pool.over_parameters(root.determined.astype(count.dtype))
        if data.prior is not None:
            dof += pool.total(jnp.trace(data.prior.precision_in(root.factor)))
        squares = 2 * value if terms is None else pool.total(terms.residuals @ terms.residuals)
        model_curvature = functools.partial(data.model_curvature, theta)
        length = jnp.sqrt(squares)
        minimum = Minimum(curve, weighting, root, length, count, dof, terms, model_curvature)
        solution = solution_at(data, observed, minimum, theta, curvature.scale, value)
        details, nearest = solution.details, data.nearest(theta)
        if data.input_noise is not None:
            details = details._replace(log_det=details.log_det - pool.total(nearest.log_det))
        if data.detailed:
            details = data.with_curve(details, weighting, theta, curve, nearest)
        return solution._replace(details=details)

    def status(self, status: Array, log_det: Array, needed: AnyArray) -> Array:
        """`status`, unless the data have a fault."""
        data, observed, count = self.data, self.observed, self.observed.used_count
        # One pass. Zero times anything that is not finite is NaN.
        sizes = jnp.abs(data.whitener(None)(observed.y))
        total, gaps = sums([sizes, observed.for_each_part(0 * jnp.abs(observed.y))])
        # Where squares underflow, every point looks stationary.
        limits = jnp.finfo(count.dtype)
        underflows = (total > 0) & (total < count * math.sqrt(limits.tiny / limits.eps))
        faults: list[tuple[AnyArray, Status]] = [
            (underflows, Status.NOT_FINITE),
            (count < needed, Status.TOO_FEW_POINTS),
        ]
        if self.family.weights.values is not None:
            faults.append((~jnp.isfinite(log_det), Status.BAD_WEIGHTS))
        if not data.omit and not data.detailed:
            faults.append((jnp.isnan(gaps), Status.BAD_DATA))
        faults += [(found, Status.BAD_DATA) for found in self.family.faults(data.y, observed)]
        for found, fault in faults:
            status = jnp.where(found, jnp.int32(fault), status)
        return status


def curvature_from(columns: Array, accuracy: Accuracy, scale: Array | None = None) -> Curvature:
    for_qr = (lambda: columns) if accuracy.with_fallbacks else None
    return curvature_of(for_qr, products(columns, columns[0])[0], accuracy.cutoff, scale)


def local_of(
    data: FitData, theta: Array, terms: Terms, sums: Products, curvature: Curvature, count: Array
) -> Local:
    gram, gradient, squares = sums
    variance = squares / jnp.maximum(count - len(theta), 1)
    # Rounding follows the size of the terms that the model adds, not only of their sum.
    effects = add_up(diagonal(gram) * theta**2)
    noise_floor = float(jnp.finfo(theta.dtype).eps) ** 2 * (effects + terms.size)
    if data.rounding is not None:
        # A black box rounds its output, however far from zero a position in it may lie.
        size = terms.size if terms.losses is None else jnp.minimum(effects, terms.size)
        noise_floor += data.rounding**2 * size * len(theta) / count + data.rounding * variance
    value = squares / 2 if terms.losses is None else terms.losses.sum()
    at_one_error = jnp.ones_like(value) if terms.is_standard else variance
    return Local(value, gradient, curvature, at_one_error, noise_floor)
