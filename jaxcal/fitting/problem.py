"""Least squares as a `Problem`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting import adequacy, amplitudes, reweighting
from jaxcal.fitting.losses import EFFICIENCY, ROBUST, effective_noise
from jaxcal.fitting.noise import Noise, Whitener, whitener
from jaxcal.fitting.reweighting import Curve, Weighting
from jaxcal.numerics import layout
from jaxcal.numerics.curvature import (
    UNROLLED,
    Root,
    add_up,
    curvature_of,
    diagonal,
    products,
    short_products,
    sums,
    with_rank,
)
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.namespace import namespace
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.solve import fixed_point
from jaxcal.solve.local import Accuracy, Linearise, Local, Outcome, Search
from jaxcal.solve.optax_loop import minimise_with
from jaxcal.solve.problem import Effort, Objective, Round, Rounds


class FitDetails(NamedTuple):
    rss: Any
    count: Any  # of the real numbers that were fitted
    dof: Any
    sigma: Any  # one for each noise group, if there are groups
    group_dof: Any
    log_det: Any  # of the whitening
    weighting: Weighting | None
    curve: Curve | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeastSquares:
    model: Model
    x: Any
    y: Any
    noise: Noise
    start: Any
    bounds: Any
    omit: bool = dataclasses.field(metadata={"static": True})  # whether to skip NaN in y
    detailed: bool = dataclasses.field(metadata={"static": True})  # whether to return the curve
    optimizer: KeyedCode | None = None
    with_fallbacks: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def work(self) -> int:
        if self.model.is_black_box:
            return 0
        calls = len(self.y) if self.model.each_draw else 1
        covariance = self.y.size**2 if self.noise.form.matrix else 0
        return max(self._jacobian_size, calls * self.model.work) + covariance

    @property
    def footprint(self) -> int:
        p = len(self.model.parameters.free)
        return self.work + self.noise.form.groups * self.y.size + 4 * p**2

    @property
    def in_cache(self) -> int:
        fitting = 2**16 // (self._jacobian_size + self.noise.form.matrix * self.y.size**2)
        return 1 << min(max(fitting.bit_length() - 1, 0), 7)

    @property
    def _jacobian_size(self) -> int:
        return self.y.size * (len(self.model.parameters.free) + 1)

    @property
    def accuracy(self) -> Accuracy:
        if self.model.is_black_box:
            # Forward differences keep half of the output's digits, and those of few digits more.
            resolution = self.model.traits.resolution
            cutoff = max(1e-6, 3 * resolution ** (2 / 3 if resolution >= 1e-4 else 1 / 2))
            return Accuracy(1e-5, cutoff, polish=True)
        tolerance, cutoff = (1e-3, 2e-6) if self.model.dtype == "float32" else (1e-9, 1e-13)
        return Accuracy(
            tolerance,
            cutoff,
            self.with_fallbacks,
            smooth=True,
            polish=True,
            watchful=not self.detailed,
        )

    @property
    def level_count(self) -> int:
        form = self.noise.form
        return form.groups or int(form.loss != "squares" and not form.known)

    @property
    def reweights(self) -> bool:
        return self.noise.form.loss != "squares" or bool(
            self.level_count or self.noise.form.function
        )

    @property
    def depends_on_path(self) -> bool:
        # A few robust fits have two fixed points, or stop just short of one.
        return self.noise.form.loss != "squares"

    def undivided(self) -> Self:
        return self

    def objective(self, effort: Effort) -> Objective:
        return _Squares(dataclasses.replace(self, with_fallbacks=effort.with_fallbacks), effort)

    def revisit(self, solution: Solution) -> Solution:
        """`solution` worked out again at its own point, without the parameters that have faded.

        Exact data may leave a factor as rounding in place of zero, like the height of a peak on a
        flat line. What it multiplies then has a derivative, but is not determined.
        """
        theta = solution.theta
        curve = self.curve(theta)
        weighting = reweighting.weighting_at(self, solution, curve.fitted)
        faded = amplitudes.faded(self, solution, weighting, curve)
        local, curve = self._linearise(weighting, keep=True)(theta, faded)
        curve = curve._replace(columns=jnp.where(faded[:, None], 0, curve.columns))
        return self._conclude(
            Outcome(theta, local, solution.status, solution.steps, curve), weighting
        )

    def with_components(self, solution: Solution) -> Solution:
        """A detailed `solution` on the host, with each noise group's part of its covariance."""
        if not self.noise.form.groups:
            return solution
        details, root = solution.details, Root(solution.cov_factor, solution.determined)
        components = reweighting.components_of(
            self, details.curve, details.weighting, root, details.group_dof
        )
        return solution._replace(components=components)

    def resample(self, solution: Solution, key: Array) -> Self:
        """The fitted values plus resampled residuals, each given its observation's own noise."""
        details = solution.details
        white = self.whitener(details.weighting)
        fitted = details.curve.fitted
        used = self.used(white)
        residuals = white(self.y.ravel() - fitted)
        pool = jnp.where(used, residuals - jnp.mean(residuals, where=used), 0)
        drawn = normal = jax.random.normal(key, pool.shape, pool.dtype)
        if not self.noise.form.known or self.noise.form.loss != "squares":
            pool = pool if white.used is None else pool[jnp.argsort(~used)]
            pool = pool * jnp.sqrt(details.count / details.dof)
            uniform = jax.random.uniform(key, pool.shape, jnp.float32)
            drawn = pool[(uniform * used.sum()).astype(int)]
            if self.noise.form.known:
                drawn = jnp.where(jnp.isinf(solution.dof), normal, drawn)  # as the errors assume
        parts = [white.colour(part) for part in drawn.reshape(-1, self.y.size)]
        y = fitted + (parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1])
        return dataclasses.replace(
            self,
            y=jnp.where(jnp.isfinite(self.y), y.reshape(self.y.shape), self.y),
            start=self.model.merged(self.start, solution.theta),
            detailed=False,
        )

    def multistart_criterion(self, solution: Solution) -> Array:
        form, details = self.noise.form, solution.details
        if form.known:
            return solution.value
        if form.loss == "squares":
            return details.count * jnp.log(details.rss) / 2 - details.log_det
        level = 0 if form.groups else details.count * jnp.log(details.sigma)
        return solution.value + level - details.log_det

    def is_exact(self, solution: Solution) -> Array:
        sigma, white = self._noise_level(solution)
        return adequacy.is_rounding(sigma, self.y, white, self.model.traits.resolution)

    def misfits(self, solution: Solution) -> Array:
        sigma, white = self._noise_level(solution)
        scattered = adequacy.exceeds_scatter(sigma, self.x, self.y, white)
        return scattered & ~self.is_exact(solution)

    def is_singular_at_start(self) -> Array:
        columns = self.flat(self.model.linearised(self.x, self.start, self.bounds)[1], 1)
        columns = jnp.nan_to_num(self.whitener(None)(columns), posinf=0, neginf=0)
        curvature = curvature_of(None, columns @ columns.T, self.accuracy.cutoff)
        inflation = jnp.sum((curvature.root.basis * curvature.scale[:, None]) ** 2)
        return ~(inflation < 0.01 / jnp.finfo(inflation.dtype).eps)

    def _noise_level(self, solution: Solution) -> tuple[Array, Whitener]:
        """The residuals' size, and the whitening under which they have it."""
        weights = reweighting.weights_at(self, self.y.ravel())  # y stands for the fitted values
        sigma = jnp.sqrt(jnp.mean(solution.details.sigma**2))
        return sigma, self.whitener(Weighting(weights, None, True))

    def whitener(self, weighting: Weighting | None) -> Whitener:
        xp = namespace(self.y)
        present = xp.isfinite(self.y).ravel() if self.omit else None
        white = whitener(self.noise, self.y.shape, present)
        if weighting is not None and weighting.weights is not None:
            white = white.scaled(xp.sqrt(weighting.weights))
        if weighting is not None and weighting.levels is not None:
            index = self.noise.groups.ravel() if self.noise.form.groups else 0
            white = white.scaled(1 / weighting.levels[index])
        return white

    def flat(self, output: Array, lead: int = 0) -> Array:
        """Model output as a vector like `y`'s elements, after `lead` leading axes."""
        output = output.reshape(*output.shape[:lead], -1).astype(jnp.result_type(self.y, float))
        return jnp.broadcast_to(output, (*output.shape[:lead], self.y.size))

    def curve(self, theta: Array) -> Curve:
        vector = self.model.merged(self.start, theta)
        fitted, columns = self.model.linearised_safely(self.x, vector, self.bounds)
        return Curve(self.flat(fitted), self.flat(columns, 1))

    def _mean_square(self, theta: Array) -> Array:
        fitted = self.flat(self.model(self.x, self.model.merged(self.start, theta)))
        return jnp.mean(self.whitener(None)(fitted - self.y.ravel()) ** 2)

    def used(self, white: Whitener) -> Array:
        used = jnp.ones(self.y.size, bool) if white.used is None else white.used
        return jnp.tile(used, 1 + jnp.iscomplexobj(self.y))

    def _count(self, white: Whitener) -> Array:
        if white.used is None:
            return jnp.array(self.y.size * (1 + jnp.iscomplexobj(self.y)), self.start.dtype)
        return self.used(white).sum().astype(self.start.dtype)

    def _linearise(self, weighting: Weighting | None, keep: bool) -> Linearise:
        white, y = self.whitener(weighting), self.y.ravel()
        count = self._count(white)
        dof = jnp.maximum(count - len(self.model.parameters.free), 1)
        eps, robust = jnp.finfo(self.start.dtype).eps, self.noise.form.loss != "squares"
        size, resolution = jnp.sum(white(y) ** 2), self.model.traits.resolution
        short = y.size <= layout.current().short_sum and len(self.model.parameters.free) <= UNROLLED

        def linearise(theta: Array, dead: Array) -> tuple[Local, Curve | None]:
            vector = self.model.merged(self.start, theta)
            fitted, raw = self.model.linearised(self.x, vector, self.bounds)
            if not short:
                fitted, raw = jax.lax.optimization_barrier((fitted, raw))
            misses = self.flat(fitted) - y
            if white.lower is None:
                columns, residuals = white(self.flat(raw, 1)), white(misses)
            else:
                both = white(jnp.vstack([self.flat(raw, 1), misses]))  # reads the factor once
                columns, residuals = both[:-1], both[-1]
            root_weights: Any = 1
            if robust:
                losses, weights = reweighting.robust_terms(self, residuals, weighting)
                root_weights = jnp.sqrt(weights)

            def weighted(columns: Array) -> Array:
                columns = columns * root_weights
                return jnp.where(dead[:, None], 0, columns) if self.with_fallbacks else columns

            def summed(columns: Array) -> tuple[Array, Array, Array]:
                multiply = short_products if short else products
                return multiply(weighted(columns), residuals * root_weights)

            def mended() -> tuple[Array, tuple[Array, Array, Array]]:
                better = self.model.patch_nonfinite_jacobian(self.x, vector, raw, fitted)
                return better, summed(white(self.flat(better, 1)))

            gram, gradient, squares = usual = summed(columns)
            with_fallbacks, cutoff = self.accuracy.with_fallbacks, self.accuracy.cutoff
            if with_fallbacks:
                broken = jnp.isfinite(squares) & ~jnp.isfinite(add_up(diagonal(gram)))
                raw, (gram, gradient, squares) = replace_if(broken, mended, (raw, usual))
            curvature = curvature_of(
                (lambda: weighted(white(self.flat(raw, 1)))) if with_fallbacks else None,
                gram,
                cutoff,
            )
            # Rounding follows the size of the terms that the model adds, not only of their sum.
            terms = add_up(diagonal(gram) * theta**2)
            rounding = float(eps) ** 2 * (terms + (0 if robust else size))
            if resolution:
                # A black box rounds its output, however far from zero a position in it may lie.
                rounded = (jnp.minimum(terms, size) if robust else size) * len(theta) / count
                rounding += resolution**2 * rounded + resolution * squares / dof
            local = Local(
                value=losses.sum() if robust else squares / 2,
                gradient=gradient,
                curvature=curvature,
                decrement_at_one_se=squares / dof,
                noise_floor=rounding,
            )
            return local, Curve(self.flat(fitted), self.flat(raw, 1)) if keep else None

        return linearise

    def _conclude(self, outcome: Outcome, weighting: Weighting | None) -> Solution:
        form, local, curve = self.noise.form, outcome.local, outcome.kept
        white = self.whitener(weighting)
        curvature, count, rss = local.curvature, self._count(white), 2 * local.value
        if form.loss != "squares":
            columns, residuals = white(curve.columns), white(curve.fitted - self.y.ravel())
            gram, _, rss = products(columns, residuals)
            curvature = curvature_of(lambda: columns, gram, self.accuracy.cutoff)
            if outcome.polished is not None:
                rank = jnp.where(outcome.polished, local.curvature.root.determined.sum(), len(gram))
                curvature = with_rank(curvature, rank)
        dof = count - add_up(curvature.root.determined.astype(count.dtype))
        sigma = jnp.where(dof > 0, jnp.sqrt(rss / dof), jnp.nan)
        noise, bend = (jnp.ones_like(sigma) if form.known else sigma), jnp.ones_like(sigma)
        group_dof, t_dof = dof, jnp.full_like(dof, math.inf) if form.known else dof
        if form.loss != "squares":
            noise, bend = effective_noise(ROBUST[form.loss], residuals, self.used(white), dof)
            t_dof = dof
            if form.known:
                # Outliers add to the known noise, but small residuals take nothing from it.
                least = 1 / math.sqrt(EFFICIENCY)
                t_dof = jnp.where(noise > least, dof, math.inf)
                noise = jnp.fmax(noise, least)
        components = None
        if weighting is not None and weighting.levels is not None:
            if form.groups:
                sigma, group_dof = (
                    weighting.levels,
                    reweighting.group_dof_of(self, curve, weighting),
                )
                if not self.detailed:  # else the host has the curve, and `with_components`
                    root = curvature.root
                    components = reweighting.components_of(self, curve, weighting, root, group_dof)
            else:
                sigma, rss = weighting.levels[0], rss * weighting.levels[0] ** 2
                white = self.whitener(weighting._replace(levels=None))
        details = FitDetails(
            rss,
            count,
            dof,
            sigma,
            group_dof,
            self._log_det(white),
            weighting if self.detailed else None,
            curve if self.detailed else None,
        )
        return Solution(
            theta=outcome.theta,
            status=self._status(outcome.status, count, white),
            steps=outcome.steps,
            value=local.value,
            cov_factor=curvature.root.basis,
            determined=curvature.root.determined,
            scale=curvature.scale,
            null_space_tolerance=jnp.array(math.sqrt(self.accuracy.cutoff), dof.dtype),
            noise=noise,
            dof=t_dof,
            profile_scale=jnp.full_like(outcome.theta, noise**2 * bend),
            details=details,
            components=components,
        )

    def _log_det(self, white: Whitener) -> Array:
        return jnp.asarray(white.log_det(self.y.size) * (1 + jnp.iscomplexobj(self.y)), float)

    def _status(self, status: Array, count: Array, white: Whitener) -> Array:
        # Where squares underflow, every point looks stationary.
        limits, y = jnp.finfo(count.dtype), self.y.ravel()
        # One pass. Zero times anything that is not finite is NaN.
        total, gaps = sums([jnp.abs(white(y)), jnp.tile(0 * jnp.abs(y), 1 + jnp.iscomplexobj(y))])
        faint = (total > 0) & (total < count * math.sqrt(limits.tiny / limits.eps))
        faults = [
            (faint, Status.NOT_FINITE),
            (count < len(self.model.parameters.free), Status.TOO_FEW_POINTS),
        ]
        if self.noise.values is not None:
            faults.append((~jnp.isfinite(self._log_det(white)), Status.BAD_WEIGHTS))
        if not self.omit and not self.detailed:
            faults.append((jnp.isnan(gaps), Status.BAD_DATA))
        for found, fault in faults:
            status = jnp.where(found, jnp.int32(fault), status)
        return status


class _Squares(Objective):
    def __init__(self, problem: LeastSquares, effort: Effort) -> None:
        self.problem, self.effort = problem, effort
        self.accuracy, self.bounds = problem.accuracy, problem.bounds
        self.start = problem.model.free_part(problem.start)

    def begin(self) -> Round | Rounds:
        problem, start = self.problem, self.start
        if problem.with_fallbacks and problem.optimizer is None:
            start = amplitudes.scaled_up(problem, start)
        if problem.detailed or problem.reweights:
            n, dtype = problem.y.size, jnp.result_type(problem.y, float)
            self.blank = Curve(jnp.zeros(n, dtype), jnp.zeros((len(start), n), dtype))
        if not problem.reweights:
            return Round(start, self.effort.max_steps)
        first = Round(start, self.effort.max_steps, reweighting.first_weighting(problem))
        return fixed_point.begin(self, first)

    def linearise(self, nuisance: Weighting | None) -> Linearise:
        return self.problem._linearise(nuisance, keep=self.blank is not None)

    def minimise(self, round_: Round) -> Outcome:
        if self.problem.optimizer is None:
            return super().minimise(round_)
        search = Search(round_.start, self.bounds, round_.max_steps)
        optimizer, mean_square = self.problem.optimizer.code, self.problem._mean_square
        return minimise_with(optimizer, mean_square, self.linearise(None), search, self.accuracy)

    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        implied = reweighting.refresh(self.problem, outcome.kept, rounds.next.nuisance)
        return fixed_point.advanced(rounds, outcome, implied, self.accuracy)

    def conclude(self, nuisance: Weighting | None, outcome: Outcome) -> Solution:
        return self.problem._conclude(outcome, nuisance)

    def repeat(self, solution: Solution) -> Round:
        self.problem = dataclasses.replace(self.problem, optimizer=None)
        return Round(self.start, self.effort.max_steps, solution.details.weighting)
