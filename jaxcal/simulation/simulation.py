"""Running the simulator over all draws, under each recorded condition."""

from __future__ import annotations

import dataclasses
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
from jaxcal.numerics.namespace import PyTree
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Simulation:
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
    patch_derivatives: bool = dataclasses.field(default=True, metadata={"static": True})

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

    def inputs(self, x: PyTree, numbers: Array, condition: PyTree = None) -> PyTree:
        """A block of draws, with whatever was recorded or overridden merged in."""
        if self.overrides:
            numbers = self.draws.ranks(numbers)
        return self.inputs_in_rows(x, numbers, condition)

    def inputs_in_rows(self, x: PyTree, rows: Array, condition: PyTree = None) -> PyTree:
        """As `inputs`, for draws that take these rows of the overrides."""
        if not condition and not self.overrides:
            return x
        recorded = jax.tree.map(
            lambda value: jnp.broadcast_to(value, (len(rows), *value.shape)), condition or {}
        )
        overrides = jax.tree.map(
            lambda leaf: jnp.asarray(leaf)[rows % len(leaf)], self.overrides or {}
        )
        return {**x, **recorded, **overrides}

    def outputs(self, x: PyTree, vector: Array) -> Array:
        """(draws, d)."""
        outputs = self.model(x, vector)
        return outputs.reshape(len(outputs), -1)

    def linearised(self, x: PyTree, vector: Array) -> tuple[Array, Array]:
        """The outputs (draws, d), and their derivatives (p, draws, d)."""
        linearised = (
            self.model.linearised_safely if self.patch_derivatives else self.model.linearised
        )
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

    def failures(self, vector: Array) -> tuple[Array, PyTree]:
        """How many outputs are not finite, and the inputs of one of them."""

        def group(x: PyTree, weights: Array, _: None) -> tuple[tuple[Array, PyTree], None]:
            failed = ~jnp.isfinite(self.outputs(x, vector)).all(axis=1) & (weights > 0)
            return (failed.sum(), trees.take(x, jnp.argmax(failed))), None

        def in_block(block: Block) -> tuple[Array, PyTree]:
            counts, examples = self.each_group(group, block, None)[0]
            return counts.sum(), trees.take(examples, jnp.argmax(counts))

        return self.draws.total(in_block, lambda a, b: (a[0] + b[0], select(a[0] > 0, a[1], b[1])))

    def summarise(self, summary: Summary, vector: Array, derivatives: bool) -> Totals:
        """The mean summaries, and their derivatives if wanted."""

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

        merge = _merge_logs if summary.logarithmic else trees.add
        totals = self.draws.total(lambda b: self.each_group(group, b, summary.frames)[0], merge)
        weight = jnp.expand_dims(totals.weight, range(1, totals.summaries.ndim))
        if derivatives:
            tangents = totals.tangents.swapaxes(0, 1) / (1 if summary.logarithmic else weight)
            totals = totals._replace(tangents=tangents, effect=totals.effect.sum(axis=0))
        totals = totals._replace(failed=totals.failed.sum())
        if summary.logarithmic:
            return totals._replace(summaries=totals.summaries - jnp.log(weight))
        return totals._replace(summaries=totals.summaries / weight)


def _merge_logs(a: Totals, b: Totals) -> Totals:
    """`log(eᵃ + eᵇ)`, whose derivative weights those of `a` and `b` by their shares of the sum."""
    empty = jnp.isneginf(b.summaries)
    logs = jnp.logaddexp(a.summaries, jnp.where(empty, 0, b.summaries))
    logs = jnp.where(empty, a.summaries, logs)
    merged = trees.add(a, b)._replace(summaries=logs)
    if a.tangents is None:
        return merged
    share = jnp.where(empty, 0, jnp.exp(b.summaries - logs))[:, None]
    return merged._replace(tangents=(1 - share) * a.tangents + share * b.tangents)
