"""One fit of many data sets that share some parameters, and their noise level.

The curvature has a small block for each data set's own parameters, and dense rows for the shared
ones. Each block is eliminated by solving that data set alone (variable projection; Kaufman, 1975),
so the search is in the shared parameters, and time and memory are linear in the number of sets.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting import amplitudes
from jaxcal.fitting.families.base import count_used
from jaxcal.fitting.objective import FitObjective, local_of
from jaxcal.fitting.pool import Pool
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import Curve, Terms, Weighting
from jaxcal.numerics import layout
from jaxcal.numerics.curvature import Curvature, Root, curvature_of, products
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.solve import fixed_point
from jaxcal.solve.local import RETRY_WITH_FALLBACKS, Linearise, Local, Outcome, on_bound
from jaxcal.solve.problem import Effort, Objective, Round, Rounds

_AXIS = "data sets"
_CPU_LANES = 32
_OWN_STEPS = 500
_OWN_TOLERANCE = 1e-5  # standard errors. The shared parameters' gradient is off by its square


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JointProblem:
    """Its parameters are the shared ones. With a `focus`, they are all of that data set's.

    A solution is every data set's, on a first axis; with a `focus`, that one's alone.
    """

    template: LeastSquares
    own: dict[str, PyTree]  # as for `with_arrays`, with the data sets on the first axis
    shared: tuple[bool, ...] = dataclasses.field(
        metadata={"static": True}
    )  # of the free parameters
    start: AnyArray
    bounds: Box | None
    focus: AnyArray = None

    in_cache = 1
    depends_on_path = False

    @classmethod
    def of(
        cls,
        template: LeastSquares,
        own: dict[str, PyTree],
        shared: tuple[bool, ...],
        start: AnyArray,
        focus: int | None = None,
    ) -> Self:
        if focus is not None:
            return cls(template, own, shared, start, template.bounds, np.int32(focus))
        return cls(template, own, shared, start, _part_of(template, np.array(shared)).bounds)

    @property
    def model(self) -> Model:
        if self.focus is not None:
            return self.template.model
        return _part_of(self.template, np.array(self.shared)).model

    @property
    def y(self) -> AnyArray:
        return self.own["y"]

    @property
    def work(self) -> int:
        return len(self.y) * self.template.work

    @property
    def footprint(self) -> int:
        return len(self.y) * self.template.footprint

    def undivided(self) -> Self:
        return self

    def objective(self, effort: Effort) -> JointObjective:
        return JointObjective(self, effort)

    def resample(self, solution: Solution, key: Array) -> Self:
        """New data for every set. Each must start at its estimate."""
        objective = self.objective(Effort(0))

        def replicate(row: _Set, key: Array) -> tuple[dict[str, PyTree], PyTree]:
            own = solution._replace(theta=row.start)
            own = own._replace(details=row.data.details_at(own))
            new = row.data.replicate(row.observed, own, key)
            arrays = new.arrays()
            changed = ["y", "multiplicity", "prior_mean"] + ["x"] * (new.input_noise is not None)
            errors = None if "clusters" in self.own else new.errors
            return {name: arrays[name] for name in changed if arrays.get(name) is not None}, errors

        keys = jax.random.split(key, len(self.y))
        own, errors = objective.over_sets(replicate, keys, out_axes=(0, None))
        template = dataclasses.replace(self.template, errors=errors or self.template.errors)
        start = self.model.merged(self.start, solution.theta)
        return dataclasses.replace(self, template=template, own=self.own | own, start=start)


class _Set(FitObjective):
    """The objective of one data set."""

    data: LeastSquares


class _Ends(NamedTuple):
    """Where each data set's own search has ended."""

    theta: Array  # all its free parameters
    status: Array
    curve: Curve


class JointObjective(Objective):
    def __init__(self, problem: JointProblem, effort: Effort) -> None:
        self.problem = problem
        self.effort = effort
        self.family = problem.template.family
        self.shared = np.array(problem.shared)
        self.searched = self.shared if problem.focus is None else np.ones_like(self.shared)
        self.start = problem.model.free_part(problem.start)
        self.bounds = problem.bounds
        usual = problem.template.accuracy
        self.accuracy = usual._replace(
            tolerance=max(usual.tolerance, 10 * _OWN_TOLERANCE**2),
            cutoff=max(
                usual.cutoff, float(jnp.finfo(self.start.dtype).eps) ** 0.5
            ),  # a projection's
            with_fallbacks=effort.with_fallbacks,
            polish=False,
            watchful=False,
        )
        self.faults = jax.vmap(self._fault)(problem.own)
        self.is_sound = self.faults == Status.CONVERGED
        p, y = len(self.shared), jnp.zeros_like(problem.y).reshape(len(problem.y), -1)
        curve = Curve(y, jnp.zeros((len(y), p, y.shape[1]), y.dtype))
        self.blank = _Ends(jnp.zeros((len(y), p), self.start.dtype), self.faults, curve)

    def over_sets(
        self, function: Callable[..., PyTree], *arguments: PyTree, out_axes: PyTree = 0
    ) -> PyTree:
        """`function(objective, *arguments)` for all data sets side by side, so that they can pool."""

        def one(own: dict[str, PyTree], is_sound: Array, *arguments: PyTree) -> PyTree:
            pool = Pool(_AXIS, is_sound, self.shared)
            return function(_Set(self._set(own), self.effort, pool), *arguments)

        mapped = jax.vmap(one, out_axes=out_axes, axis_name=_AXIS)
        return mapped(self.problem.own, self.is_sound, *arguments)

    def begin(self) -> Round | Rounds:
        if not self.family.reweights:
            return Round(self.start, self.effort.max_steps)

        def first(row: _Set) -> Weighting:
            return row.family.first_weighting(row.observed, lambda: row.data.fitted(row.start))

        return fixed_point.begin(
            self, Round(self.start, self.effort.max_steps, self._sound(self.over_sets(first)))
        )

    def repeat(self, solution: Solution) -> Round:
        def weighting(row: _Set) -> Weighting | None:
            return row.nuisance_of(row.data.details_at(solution._replace(theta=row.start)))

        return Round(self.start, self.effort.max_steps, self.over_sets(weighting))

    def linearise(self, weighting: Weighting | None) -> Linearise:
        problem, sets = self.problem, len(self.problem.y)
        is_focus = (
            jnp.zeros(sets, bool) if problem.focus is None else jnp.arange(sets) == problem.focus
        )

        def linearise(theta: Array, frozen: Array) -> tuple[Local, _Ends]:
            items = problem.own, weighting, self.is_sound, is_focus
            found, terms, count, sizes = self._in_blocks(
                lambda item: self._eliminated(theta, *item), items
            )
            columns = jnp.moveaxis(terms.columns, 1, 0).reshape(len(theta), -1)
            columns = self._unless_confounded(columns, sizes.sum(axis=0), frozen)
            losses = None if terms.losses is None else terms.losses.ravel()
            terms = Terms(
                columns,
                terms.residuals.ravel(),
                losses,
                terms.size.sum(),
                self.family.law is not None,
            )
            sums = products(terms.columns, terms.residuals)
            for_qr = (lambda: columns) if self.effort.with_fallbacks else None
            curvature = curvature_of(for_qr, sums[0], self.accuracy.cutoff)
            local = local_of(problem.template, theta, terms, sums, curvature, count.sum())
            gave_up = jnp.any(self.is_sound & (found.status == RETRY_WITH_FALLBACKS))
            return local._replace(value=jnp.where(gave_up, jnp.nan, local.value)), found

        return linearise

    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        def implied(row: _Set, old: Weighting, found: _Ends) -> Weighting:
            terms = row.completed(row.family.terms(row.observed, old)(found.curve), found.theta)
            return row.family.refresh(
                row.observed, old, found.curve, self._curvature(row, terms).root
            )

        weighting = self.over_sets(implied, rounds.next.nuisance, outcome.kept)
        return fixed_point.advanced(rounds, outcome, self._sound(weighting), self.accuracy)

    def conclude(self, weighting: Weighting | None, outcome: Outcome) -> Solution:
        def solution(
            row: _Set, weighting: Weighting | None, found: _Ends
        ) -> tuple[Solution, Array]:
            terms = row.information(weighting, found.curve)
            curvature = self._curvature(row, row.completed(terms, found.theta))
            own = row.solution(
                weighting, found.theta, found.curve, terms, curvature, outcome.local.value
            )
            details = own.details._replace(
                loglik=row.family.loglik(own.details),
                joint_rank=own.details.rank,
                rss=row.family.rss(row.observed, weighting, found.curve.fitted),
                count=count_used(row.observed, row.data.whitener(weighting)),
            )
            return own._replace(details=details, steps=outcome.steps), curvature.ill

        solutions, ill = self.over_sets(solution, weighting, outcome.kept)
        status = outcome.status
        if not self.effort.with_fallbacks:
            is_plain = (status == Status.CONVERGED) & jnp.all(
                ~self.is_sound | ((outcome.kept.status == Status.CONVERGED) & ~ill)
            )
            status = jnp.where(
                is_plain | (status == Status.MAX_STEPS), status, RETRY_WITH_FALLBACKS
            )
        status = jnp.where(status == Status.CONVERGED, outcome.kept.status, status)
        solutions = solutions._replace(status=jnp.where(self.is_sound, status, self.faults))
        if self.problem.focus is None:
            return solutions
        return jax.tree.map(lambda leaf: leaf[self.problem.focus], solutions)

    def _set(self, own: dict[str, PyTree]) -> LeastSquares:
        """One data set, with its share of any prior on the shared parameters."""
        data = self.problem.template.with_arrays(own)
        if data.prior is None:
            return data
        share = jnp.where(self.shared, jnp.maximum(self.is_sound.sum(), 1), 1).astype(
            self.start.dtype
        )
        return dataclasses.replace(
            data, prior=data.prior._replace(weight=data.prior.weight / jnp.sqrt(share))
        )

    def _fault(self, own: dict[str, PyTree]) -> Array:
        """What keeps a data set out of the fit, as a status."""
        row = FitObjective(self.problem.template.with_arrays(own), self.effort)
        white = row.data.whitener(None)
        terms = row.family.terms(
            row.observed, row.family.first_weighting(row.observed, lambda: row.observed.y)
        )
        fitted = row.data.fitted(row.start)
        found = terms(Curve(fitted, fitted[None]))
        value = found.residuals.sum() + (0 if found.losses is None else found.losses.sum())
        status = jnp.where(jnp.isfinite(value), Status.CONVERGED, Status.NOT_FINITE).astype(
            jnp.int32
        )
        needed = (
            ~self.shared if row.data.prior is None else ~self.shared & (row.data.prior.weight == 0)
        )
        return row.status(
            status,
            count_used(row.observed, white),
            white.log_det(fitted.size),
            jnp.maximum(needed.sum(), 1),
        )

    def _sound(self, weighting: Weighting) -> Weighting:
        """With ones for the weights of data sets that take no part, which may be NaN."""
        if weighting.weights is None:
            return weighting
        return weighting._replace(weights=jnp.where(self.is_sound[:, None], weighting.weights, 1))

    def _in_blocks(self, function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
        """A block waits for its slowest data set, so a CPU takes few at a time."""
        template, sets = self.problem.template, len(self.problem.y)
        if layout.current().side_by_side:
            return jax.vmap(function)(items)
        lanes = 1 if template.model.is_black_box else min(template.in_cache, _CPU_LANES, sets)
        rows = np.minimum(np.arange(lanes * math.ceil(sets / lanes)), sets - 1).reshape(-1, lanes)
        found = lax.map(
            jax.vmap(function), jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], items)
        )
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:sets], found)

    def _eliminated(
        self,
        outer: Array,
        own: dict[str, PyTree],
        weighting: Weighting | None,
        is_sound: Array,
        is_focus: Array,
    ) -> tuple[PyTree, ...]:
        """One data set at its best own parameters: its terms in those that the search moves, its
        degrees of freedom, and the squared norms of its columns before the projection."""
        data = self._set(own)
        row, shared = FitObjective(data, self.effort), self.shared
        theta = jnp.where(shared | is_focus, _placed(outer, self.searched), row.start)
        status = jnp.int32(Status.CONVERGED)
        if not shared.all():
            alone = _part_of(
                dataclasses.replace(data, start=data.model.merged(data.start, theta)), ~shared
            )
            inner = FitObjective(alone, self.effort)
            inner.accuracy = inner.accuracy._replace(
                tolerance=max(inner.accuracy.tolerance, _OWN_TOLERANCE)
            )
            max_steps = jnp.where(is_sound & ~is_focus & (self.effort.max_steps > 0), _OWN_STEPS, 0)
            start = (
                amplitudes.scaled_up(alone, inner.start)
                if self.effort.with_fallbacks
                else inner.start
            )
            end = inner.minimise(
                Round(jnp.where(is_focus, inner.start, start), max_steps, weighting)
            )
            theta = jnp.where(shared, theta, _placed(end.theta, ~shared))
            status = jnp.where(is_focus, status, end.status)
        curve = data.effective_curve(theta)
        terms = row.completed(row.family.terms(row.observed, weighting)(curve), theta)
        # A parameter that a bound holds cannot answer a change in the shared ones.
        held = shared | is_focus | on_bound(theta, data.bounds)
        columns = self._projected(terms.columns, held)
        columns = jnp.where((shared | is_focus)[:, None], columns, 0)[self.searched]
        sizes = jnp.where(shared | is_focus, jnp.sum(terms.columns**2, axis=1), 0)[self.searched]
        count = count_used(row.observed, data.whitener(weighting)) - jnp.sum(~held)
        parts = terms._replace(columns=columns), count, sizes
        return _Ends(theta, status, curve), *jax.tree.map(
            lambda part: jnp.where(is_sound, part, 0), parts
        )

    def _projected(self, columns: Array, held: Array) -> Array:
        """The `held` parameters' columns, less what the others can mimic."""
        free = jnp.where(held[:, None], 0, columns)
        # Each held parameter gets an observation of its own, which keeps it apart.
        padded = jnp.concatenate([free, jnp.diag(held).astype(free.dtype)], axis=1)
        for_qr = (lambda: padded) if self.effort.with_fallbacks else None
        curvature = curvature_of(
            for_qr, products(padded, padded[0])[0], self.problem.template.accuracy.cutoff
        )
        basis = jnp.where(held[:, None], 0, curvature.root.basis * curvature.root.determined)
        orthonormal = basis.T @ free
        return columns - (columns @ orthonormal.T) @ orthonormal

    def _unless_confounded(self, columns: Array, sizes: Array, frozen: AnyArray = False) -> Array:
        """With zeros for a column of which the projection has left only rounding."""
        is_rounding = jnp.sum(columns**2, axis=1) < self.accuracy.cutoff**2 * sizes
        return jnp.where((is_rounding | frozen)[:, None], 0, columns)

    def _curvature(self, row: _Set, terms: Terms) -> Curvature:
        """The joint curvature as one data set sees it: a root of its block of the inverse."""
        pool, shared = row.observed.pool, self.shared
        sizes = pool.joined_vector(jnp.sum(terms.columns**2, axis=1))
        own_columns, projected = terms.columns[~shared], terms.columns[shared]
        basis = jnp.zeros((len(shared), len(shared)), sizes.dtype)
        determined, ill = jnp.ones(len(shared), bool), jnp.bool_(False)
        if not shared.all():
            own = row.curvature(own_columns)
            half = own.root.basis * own.root.determined
            coefficients = half @ (half.T @ own_columns @ projected.T)  # of their regression
            projected = projected - coefficients.T @ own_columns
            basis = basis.at[np.ix_(~shared, ~shared)].set(own.root.basis)
            determined, ill = determined.at[~shared].set(own.root.determined), own.ill
        # Nothing below may depend on the data set, or it would be worked out for each.
        common_sizes = pool.total(jnp.sum(terms.columns[shared] ** 2, axis=1))
        projected = self._unless_confounded(pool.gathered(projected), common_sizes)
        for_qr = (lambda: projected) if self.effort.with_fallbacks else None
        common = curvature_of(
            for_qr,
            products(projected, projected[0])[0],
            self.accuracy.cutoff,
            jnp.sqrt(common_sizes),
        )
        basis = basis.at[np.ix_(shared, shared)].set(common.root.basis)
        if not shared.all():
            basis = basis.at[np.ix_(~shared, shared)].set(-coefficients @ common.root.basis)
        root = Root(basis, determined.at[shared].set(common.root.determined))
        scale = jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
        return common._replace(scale=scale, ill=ill | common.ill, root=root)


def _part_of(data: LeastSquares, chosen: np.ndarray) -> LeastSquares:
    """The problem in the `chosen` free parameters, with the others fixed."""
    parameters = data.model.parameters
    free = tuple(np.array(parameters.free)[chosen].tolist())
    model = dataclasses.replace(data.model, parameters=dataclasses.replace(parameters, free=free))
    bounds, prior = jax.tree.map(lambda values: values[chosen], (data.bounds, data.prior))
    return dataclasses.replace(data, model=model, bounds=bounds, prior=prior)


def _placed(values: Array, chosen: np.ndarray) -> Array:
    """A vector with `values` in its `chosen` places."""
    return values[np.maximum(np.cumsum(chosen) - 1, 0)]
