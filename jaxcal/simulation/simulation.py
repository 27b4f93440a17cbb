"""Running the simulator over all draws, under each recorded condition."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.model import Model
from jaxcal.numerics import trees
from jaxcal.numerics.curvature import add_up, sum_rows, sums
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import PyTree, namespace
from jaxcal.numerics.trees import Struct, static
from jaxcal.simulation.contrasts.protocol import Summary
from jaxcal.simulation.draws.blocks import Block, Draws

T = TypeVar("T")


class Totals(NamedTuple):
    """What one pass over the draws gives. Groups are on the first axis."""

    summaries: Array
    tangents: PyTree  # (p, groups, ...): the derivatives of the summaries, if wanted
    weight: Array  # of each group's draws
    failed: Array  # zero if every output is finite, else NaN
    effect: PyTree  # (p, d): the summed size of the outputs' derivatives, if wanted
    stencil: PyTree = None  # where the tangents are differences, the points that they come from

    def merged(self, other: Totals, logarithmic: bool) -> Totals:
        """For logs `log(eᵃ + eᵇ)`, whose derivative weights each one's by its share of the sum."""
        both = trees.add(self, other)
        if not logarithmic:
            return both
        xp = namespace(self.summaries)
        empty = xp.isneginf(other.summaries)
        logs = xp.logaddexp(self.summaries, xp.where(empty, 0, other.summaries))
        logs = xp.where(empty, self.summaries, logs)
        if self.tangents is None:
            return both._replace(summaries=logs)
        share = xp.where(empty, 0, xp.exp(other.summaries - logs))[:, None]
        tangents = (1 - share) * self.tangents + share * other.tangents
        return both._replace(summaries=logs, tangents=tangents)

    def averaged(self, logarithmic: bool) -> Totals:
        """From sums by group, as `Simulation.sum_up` gives them, to means."""
        xp = namespace(self.summaries)
        weight = xp.expand_dims(self.weight, tuple(range(1, self.summaries.ndim)))
        summaries = self.summaries - xp.log(weight) if logarithmic else self.summaries / weight
        means = self._replace(summaries=summaries, failed=self.failed.sum())
        if self.tangents is None:
            return means
        tangents = self.tangents.swapaxes(0, 1) / (1 if logarithmic else weight)
        return means._replace(tangents=tangents, effect=self.effect.sum(axis=0))


class Survey(NamedTuple):
    """What the outputs are like, over all draws."""

    failures: Array  # how many are not finite
    least: Array  # (groups, d)
    greatest: Array
    example: PyTree = None  # the inputs of a failure

    def merged(self, other: Survey) -> Survey:
        xp = namespace(self.least)
        return Survey(
            self.failures + other.failures,
            xp.minimum(self.least, other.least),
            xp.maximum(self.greatest, other.greatest),
            select(self.failures > 0, self.example, other.example),
        )


class Simulation(Struct):
    """A simulator with its draws.

    Observations with equal conditions form a group. With many groups, the draws are dealt to
    shards, and group `g` uses only shard `g % draw_shards`. The cost then grows with the number of
    groups, and not with its product with m.
    """

    model: Model
    draws: Draws
    conditions: PyTree = None  # a dict of arrays with a row for each group, or None
    overrides: PyTree = None  # a dict of arrays whose rows the draws take in turn, or None
    bounds: PyTree = None  # of the free parameters, which a black box's differences must respect
    patch_derivatives: bool = static(default=True)

    @property
    def groups(self) -> int:
        return trees.length(self.conditions) if self.conditions else 1

    @property
    def draw_shards(self) -> int:
        return self.draws.plan.shards if self.conditions else 1

    @property
    def work(self) -> int:
        """About how many numbers one pass works out."""
        return self.draws.plan.m * self.groups // self.draw_shards * self.model.work

    def between(self, first: int, end: int) -> Simulation:
        """This simulation, whose passes take only a span of the blocks of draws."""
        draws = dataclasses.replace(self.draws, span=np.array([first, end], np.int32))
        return dataclasses.replace(self, draws=draws)

    def inputs(self, x: PyTree, numbers: Array, condition: PyTree = None) -> PyTree:
        """A block of draws, with whatever was recorded or overridden merged in."""
        if self.overrides:
            numbers = self.draws.ranks(numbers)
        return self.inputs_in_rows(x, numbers, condition)

    def inputs_in_rows(self, x: PyTree, rows: Array, condition: PyTree = None) -> PyTree:
        """As `inputs`, for draws that take these rows of the overrides."""
        if not condition and not self.overrides:
            return x
        condition, overrides = condition or {}, self.overrides or {}
        recorded = jax.tree.map(lambda value: lax.broadcast(value, (len(rows),)), condition)
        overrides = jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows % len(leaf)], overrides)
        return {**x, **recorded, **overrides}

    def outputs(self, x: PyTree, vector: Array) -> Array:
        """(draws, d)."""
        outputs = self.model(x, vector)
        return outputs.reshape(len(outputs), -1)

    def linearised(self, x: PyTree, vector: Array) -> tuple[Array, Array]:
        """The outputs (draws, d), and their derivatives (p, draws, d)."""
        model = self.model
        linearised = model.linearised_safely if self.patch_derivatives else model.linearised
        outputs, columns = linearised(x, vector, self.bounds)
        return outputs.reshape(len(outputs), -1), columns.reshape(*columns.shape[:2], -1)

    def on_probe(self, function: Callable[[PyTree], T], size: int | None = None) -> T:
        """`function(x)` on a few of the draws, for each group."""
        x = self.draws.probe(size)
        numbers = jnp.arange(trees.length(x))
        if not self.conditions:
            return trees.take(function(self.inputs(x, numbers)), None)
        return lax.map(lambda row: function(self.inputs(x, numbers, row)), self.conditions)

    def probe_outputs(self, vector: Array, size: int | None = None) -> Array:
        """A few outputs of each group: (groups, draws, d)."""
        return self.on_probe(lambda x: self.outputs(x, vector), size)

    def linearised_probe(self, vector: Array, size: int) -> tuple[Array, Array]:
        """As `probe_outputs`, with their derivatives (groups, p, draws, d)."""
        return self.on_probe(lambda x: self.linearised(x, vector), size)

    def each_group(
        self, function: Callable[..., tuple[T, PyTree]], block: Block, by_group: PyTree
    ) -> tuple[T, PyTree]:
        """`function(x, weights, by_group[g])` for each group, on its shard's part of a block.

        It returns two things. The first is stacked by group. The second has a row for each draw,
        and is summed over the groups that share the draw.
        """

        def one(part: Block, condition: PyTree, own: PyTree) -> tuple[T, PyTree]:
            return function(self.inputs(part.x, part.numbers, condition), part.weights, own)

        if self.groups == 1:
            stacked, by_draw = one(block, *trees.take((self.conditions, by_group), 0))
            return trees.take(stacked, None), by_draw
        shards = trees.split_rows(block, self.draw_shards)
        rounds = trees.split_rows((self.conditions, by_group), self.draw_shards)

        @jax.jit
        def one_group_per_shard(groups: PyTree) -> tuple[T, PyTree]:
            if self.draw_shards > 1:
                return jax.vmap(one, (1, 0, 0), (0, 1))(shards, *groups)
            stacked, by_draw = one(block, *trees.take(groups, 0))
            return trees.take(stacked, None), trees.take(by_draw, np.s_[:, None])

        def step(so_far: PyTree, groups: PyTree) -> tuple[PyTree, T]:
            stacked, by_draw = one_group_per_shard(groups)
            return trees.add(so_far, by_draw), stacked

        _, blank = trees.zeros_like_result(one_group_per_shard, trees.take(rounds, 0))
        by_draw, stacked = lax.scan(step, blank, rounds)
        return trees.join_rows((stacked, by_draw))

    def survey(self, vector: Array) -> Survey:
        def group(x: PyTree, weights: Array, _: None) -> tuple[Survey, None]:
            outputs = self.outputs(x, vector)
            failed = ~jnp.isfinite(outputs).all(axis=1) & (weights > 0)
            example = trees.take(x, jnp.argmax(failed))
            return Survey(failed.sum(), outputs.min(axis=0), outputs.max(axis=0), example), None

        def in_block(block: Block) -> Survey:
            groups = self.each_group(group, block, None)[0]
            example = trees.take(groups.example, jnp.argmax(groups.failures))
            return groups._replace(failures=groups.failures.sum(), example=example)

        return self.draws.total(in_block, Survey.merged)

    def summarise(self, summary: Summary, vector: Array, derivatives: bool) -> Totals:
        """The mean summaries, and their derivatives if wanted."""
        return self.sum_up(summary, vector, derivatives).averaged(summary.logarithmic)

    def sum_up(self, summary: Summary, vector: Array, derivatives: bool) -> Totals:
        """As `summarise`, but every part is a sum, with the groups on its first axis."""

        def group(x: PyTree, weights: Array, frame: PyTree) -> tuple[Totals, None]:
            tangents = effect = None
            if derivatives:
                outputs, columns = self.linearised(x, vector)
                values, tangents = summary.linearise(frame, outputs, columns, weights)
                effect = sum_rows(jnp.abs(columns).swapaxes(1, 2))
            else:
                outputs = self.outputs(x, vector)
                values = summary.summarise(frame, outputs, weights)
            weight, failed = sums([weights, add_up(lax.stop_gradient(outputs) * 0)])
            return Totals(values, tangents, weight, failed, effect), None

        merge = functools.partial(Totals.merged, logarithmic=summary.logarithmic)
        return self.draws.total(lambda b: self.each_group(group, b, summary.frames)[0], merge)
