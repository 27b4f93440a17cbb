"""A joint fit's objective: the sum of its data sets' least values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting.joint import blocks, sets
from jaxcal.fitting.joint.sets import DataSets, Eliminated, End
from jaxcal.fitting.objective import FitObjective, local_of
from jaxcal.fitting.pool import Pool
from jaxcal.fitting.terms import Curve, Terms, Weighting
from jaxcal.numerics import layout, trees
from jaxcal.numerics.curvature import curvature_of, products
from jaxcal.numerics.namespace import PyTree
from jaxcal.solve import fixed_point
from jaxcal.solve.local import RETRY_WITH_FALLBACKS, Linearise, Local, Outcome, Resume
from jaxcal.solve.problem import Effort, Objective, Round, Rounds

_AXIS = "data sets"
_CPU_LANES = 32


class JointObjective(Objective):
    """Its solution is every data set's, on a first axis; with a `focus`, that one's alone."""

    def __init__(self, problem: DataSets, effort: Effort) -> None:
        self.problem = problem
        self.effort = effort
        self.family = problem.template.family
        self.shared = np.array(problem.shared)
        self.start = problem.model.free_part(problem.start)
        self.bounds = problem.bounds
        accuracy = blocks.after_projection(problem.template.accuracy, self.start.dtype)
        self.accuracy = accuracy._replace(
            with_fallbacks=effort.with_fallbacks, polish=False, watchful=False
        )

        def fault(own: dict[str, PyTree]) -> Array:
            return sets.fault_of(problem.template.with_arrays(own), self.shared)

        self.faults = jax.vmap(fault)(problem.own)
        self.is_sound = self.faults == Status.CONVERGED
        count, p = len(problem.y), len(self.shared)
        y = jnp.zeros_like(problem.y).reshape(count, -1)
        curve = Curve(y, jnp.zeros((count, p, y.shape[1]), y.dtype))
        self.blank = End(jnp.zeros((count, p), self.start.dtype), self.faults, curve)

    def over_sets(
        self, function: Callable[..., PyTree], *arguments: PyTree, out_axes: PyTree = 0
    ) -> PyTree:
        """`function(objective, *arguments)` for all data sets side by side, so that they can pool."""

        def one(own: dict[str, PyTree], is_sound: Array, *arguments: PyTree) -> PyTree:
            return function(self._set(own, Pool(_AXIS, is_sound, self.shared)), *arguments)

        mapped = jax.vmap(one, out_axes=out_axes, axis_name=_AXIS)
        return mapped(self.problem.own, self.is_sound, *arguments)

    def begin(self) -> Round | Rounds:
        if not self.family.reweights:
            return Round(self.start, self.effort.max_steps)

        def first(row: FitObjective) -> Weighting:
            return row.family.first_weighting(row.observed, lambda: row.data.fitted(row.start))

        weighting = self._without_unsound(self.over_sets(first))
        return fixed_point.begin(self, Round(self.start, self.effort.max_steps, weighting))

    def repeat(self, solution: Solution) -> Round:
        def weighting(row: FitObjective) -> Weighting | None:
            return row.nuisance_of(row.data.details_at(solution._replace(theta=row.start)))

        return Round(self.start, self.effort.max_steps, self.over_sets(weighting))

    def resume(self, weighting: Weighting | None) -> Resume:
        def from_ends(last: End, distance: Array) -> Linearise:
            # A step that one data set alone could hardly tell leaves each near the same minimum.
            is_near = (last.status == Status.CONVERGED) & (distance <= self.is_sound.sum())
            starts = self.over_sets(lambda row: row.start)
            return self.linearise(weighting, jnp.where(is_near[:, None], last.theta, starts))

        return from_ends

    def linearise(self, weighting: Weighting | None, starts: Array | None = None) -> Linearise:
        """Each data set searches from its row of `starts`, or else from its own start."""
        problem = self.problem
        is_focus = jnp.arange(len(problem.y)) == (-1 if problem.focus is None else problem.focus)
        items = problem.own, starts, weighting, self.is_sound, is_focus

        def linearise(theta: Array, frozen: Array) -> tuple[Local, End]:
            ends, parts = self._in_blocks(lambda item: self._one_set(theta, *item), items)
            local = self._summed(theta, parts, frozen)
            gave_up = jnp.any(ends.status == RETRY_WITH_FALLBACKS)
            return local._replace(value=jnp.where(gave_up, jnp.nan, local.value)), ends

        return linearise

    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        def implied(row: FitObjective, old: Weighting, end: End) -> Weighting:
            terms = row.completed(row.family.terms(row.observed, old)(end.curve), end.theta)
            root = blocks.joint_curvature(terms.columns, row.observed.pool, row.accuracy).root
            return row.family.refresh(row.observed, old, end.curve, root)

        weighting = self.over_sets(implied, rounds.next.nuisance, outcome.kept)
        weighting = self._without_unsound(weighting)
        return fixed_point.advanced(rounds, outcome, weighting, self.accuracy)

    def conclude(self, weighting: Weighting | None, outcome: Outcome) -> Solution:
        def solution(
            row: FitObjective, weighting: Weighting | None, end: End
        ) -> tuple[Solution, Array]:
            observed = row.observed
            terms = row.family.information(observed, weighting, end.curve)
            columns = row.completed(terms, end.theta).columns
            curvature = blocks.joint_curvature(columns, observed.pool, row.accuracy)
            value = outcome.local.value
            own = row.solution(weighting, end.theta, end.curve, terms, curvature, value)
            details = own.details._replace(
                loglik=row.family.loglik(own.details),
                joint_rank=own.details.rank,
                rss=row.family.rss(observed, weighting, end.curve.fitted),
                count=observed.used_count,
            )
            return own._replace(details=details, steps=outcome.steps), curvature.ill

        solutions, ill = self.over_sets(solution, weighting, outcome.kept)
        status = jnp.where(outcome.status == Status.CONVERGED, outcome.kept.status, outcome.status)
        if not self.effort.with_fallbacks:
            is_plain = jnp.all(~self.is_sound | ((status == Status.CONVERGED) & ~ill))
            is_final = is_plain | (outcome.status == Status.MAX_STEPS)
            status = jnp.where(is_final, status, RETRY_WITH_FALLBACKS)
        solutions = solutions._replace(status=jnp.where(self.is_sound, status, self.faults))
        if self.problem.focus is None:
            return solutions
        return trees.take(solutions, self.problem.focus)

    def _set(self, own: dict[str, PyTree], pool: Pool | None = None) -> FitObjective:
        """One data set, with its share of any prior on the shared parameters."""
        data = self.problem.template.with_arrays(own)
        if data.prior is not None:
            holders = jnp.where(self.shared, jnp.maximum(self.is_sound.sum(), 1), 1)
            weight = data.prior.weight / jnp.sqrt(holders.astype(self.start.dtype))
            data = dataclasses.replace(data, prior=data.prior._replace(weight=weight))
        return FitObjective(data, self.effort, pool)

    def _one_set(
        self,
        searched: Array,
        own: dict[str, PyTree],
        start: Array | None,
        weighting: Weighting | None,
        is_sound: Array,
        is_focus: Array,
    ) -> tuple[End, Eliminated]:
        row, kept = self._set(own), self.shared | is_focus
        start = row.start if start is None else start
        theta = jnp.where(kept, sets.placed(searched, self.problem.searched), start)
        moves = is_sound & ~is_focus & (self.effort.max_steps > 0)
        end = sets.solve_own(row, theta, weighting, self.shared, moves)
        part = sets.eliminated(row, end, weighting, self.problem, kept)
        return end, jax.tree.map(lambda values: jnp.where(is_sound, values, 0), part)

    def _summed(self, theta: Array, parts: Eliminated, frozen: Array) -> Local:
        own, cutoff = parts.terms, self.accuracy.cutoff
        columns = jnp.moveaxis(own.columns, 1, 0).reshape(len(theta), -1)
        columns = blocks.unless_confounded(columns, parts.sizes.sum(axis=0), cutoff, frozen)
        is_standard = self.family.law is not None
        terms = Terms(columns, own.residuals.ravel(), own.losses, own.size.sum(), is_standard)
        sums = products(columns, terms.residuals)
        for_qr = (lambda: columns) if self.effort.with_fallbacks else None
        curvature = curvature_of(for_qr, sums[0], cutoff)
        return local_of(self.problem.template, theta, terms, sums, curvature, parts.dof.sum())

    def _without_unsound(self, weighting: Weighting) -> Weighting:
        """With ones for the weights of data sets that take no part, which may be NaN."""
        if weighting.weights is None:
            return weighting
        return weighting._replace(weights=jnp.where(self.is_sound[:, None], weighting.weights, 1))

    def _in_blocks(self, function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
        """A block waits for its slowest data set, so a CPU takes few at a time."""
        template, count = self.problem.template, len(self.problem.y)
        if layout.current().side_by_side:
            return jax.vmap(function)(items)
        in_cache = template.workload.in_cache
        lanes = 1 if template.model.is_black_box else min(in_cache, _CPU_LANES, count)
        rows = np.minimum(np.arange(lanes * math.ceil(count / lanes)), count - 1).reshape(-1, lanes)
        found = lax.map(jax.vmap(function), trees.take(items, rows))
        return trees.take(trees.join_rows(found), slice(count))
