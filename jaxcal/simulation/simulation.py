"""Running the simulator over all draws, under each recorded condition."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.model import Model
from jaxcal.numerics.curvature import add_up, cross, sum_rows, sums
from jaxcal.numerics.lanes import select
from jaxcal.simulation.contrasts.protocol import Summary
from jaxcal.simulation.draws.blocks import Block, Draws

T = TypeVar("T")


class Totals(NamedTuple):
    """What one pass over the draws gives. Groups are on the first axis."""

    summaries: Any
    tangents: Any  # (p, groups, ...): the derivatives of the summaries
    weight: Any  # of each group's draws
    failed: Any  # zero if every output is finite, else NaN
    effect: Any  # (p, d): the summed size of the outputs' derivatives
    stencil: Any = None  # where the tangents are differences, the points that they come from


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Simulation:
    """A simulator with its draws.

    With many distinct conditions, the draws are dealt to `teams`, and group `g` uses those of team
    `g % teams` alone. The cost then grows with the groups, and not with their product with m.
    """

    model: Model
    draws: Draws
    conditions: Any = None  # a dict of arrays with a row for each group, or None
    overrides: Any = None  # a dict of arrays whose rows the draws take in turn, or None
    teams: int = dataclasses.field(default=1, metadata={"static": True})
    bounds: Any = None  # of the free parameters, which a black box's differences must respect
    mend: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def groups(self) -> int:
        return len(jax.tree.leaves(self.conditions)[0]) if self.conditions else 1

    @property
    def work(self) -> int:
        """About how many numbers one pass works out."""
        return self.draws.plan.m * self.groups // self.teams * self.model.work

    def inputs(self, x: Any, numbers: Array, condition: Any = None) -> Any:
        """A block of draws, with whatever was recorded or pinned merged in."""
        if not condition and not self.overrides:
            return x
        recorded = jax.tree.map(
            lambda value: jnp.broadcast_to(value, (len(numbers), *value.shape)), condition or {}
        )
        pinned = jax.tree.map(
            lambda rows: jnp.asarray(rows)[numbers % len(rows)], self.overrides or {}
        )
        return {**x, **recorded, **pinned}

    def outputs(self, x: Any, vector: Array) -> Array:
        """(draws, d)."""
        outputs = self.model(x, vector)
        return outputs.reshape(len(outputs), -1)

    def linearised(self, x: Any, vector: Array) -> tuple[Array, Array]:
        """The outputs (draws, d), and their derivatives (p, draws, d)."""
        linearised = self.model.linearised_safely if self.mend else self.model.linearised
        outputs, columns = linearised(x, vector, self.bounds)
        return outputs.reshape(len(outputs), -1), columns.reshape(*columns.shape[:2], -1)

    def on_probe(self, function: Callable[[Any], T], size: int | None = None) -> T:
        """`function(x)` on a few of the draws, for each group."""
        x = self.draws.probe(size)
        numbers = jnp.arange(len(jax.tree.leaves(x)[0]))
        if not self.conditions:
            return jax.tree.map(lambda leaf: leaf[None], function(self.inputs(x, numbers)))
        return lax.map(
            lambda condition: function(self.inputs(x, numbers, condition)), self.conditions
        )

    def each_group(
        self, function: Callable[[Any, Array, Any], tuple[T, Any]], block: Block, own: Any
    ) -> tuple[T, Any]:
        """`function(x, weights, own[g])` for each group, on its team's part of a block.

        It returns two things. The first is stacked by group. The second has a row for each draw,
        and is summed over the groups that share the draw.
        """
        teams = self.teams

        def one(part: Block, condition: Any, own: Any) -> tuple[T, Any]:
            return function(self.inputs(part.x, part.numbers, condition), part.weights, own)

        if self.groups == 1:
            stacked, shared = one(
                block, *jax.tree.map(lambda leaf: leaf[0], (self.conditions, own))
            )
            return jax.tree.map(lambda leaf: leaf[None], stacked), shared
        parts = jax.tree.map(lambda leaf: leaf.reshape(-1, teams, *leaf.shape[1:]), block)
        rows = jax.tree.map(
            lambda leaf: leaf.reshape(-1, teams, *leaf.shape[1:]), (self.conditions, own)
        )

        @jax.jit
        def row(items: Any) -> tuple[T, Any]:
            if teams > 1:
                return jax.vmap(one, (1, 0, 0), (0, 1))(parts, *items)
            stacked, shared = one(block, *jax.tree.map(lambda leaf: leaf[0], items))
            return jax.tree.map(lambda a: a[None], stacked), jax.tree.map(
                lambda a: a[:, None], shared
            )

        def step(so_far: Any, items: Any) -> tuple[Any, T]:
            stacked, shared = row(items)
            return jax.tree.map(jnp.add, so_far, shared), stacked

        blank = jax.eval_shape(row, jax.tree.map(lambda leaf: leaf[0], rows))[1]
        shared, stacked = lax.scan(step, jax.tree.map(jnp.zeros_like, blank), rows)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (stacked, shared))

    def failures(self, vector: Array) -> tuple[Array, Any]:
        """How many outputs are not finite, and the inputs of one of them."""

        def group(x: Any, weights: Array, _: None) -> tuple[Any, None]:
            failed = ~jnp.isfinite(self.outputs(x, vector)).all(axis=1) & (weights > 0)
            return (failed.sum(), jax.tree.map(lambda leaf: leaf[jnp.argmax(failed)], x)), None

        def in_block(block: Block) -> Any:
            counts, examples = self.each_group(group, block, None)[0]
            return counts.sum(), jax.tree.map(lambda leaf: leaf[jnp.argmax(counts)], examples)

        return self.draws.total(in_block, lambda a, b: (a[0] + b[0], select(a[0] > 0, a[1], b[1])))

    def summarise(self, summary: Summary, vector: Array, derivatives: bool) -> Totals:
        """The mean summaries, and their derivatives if wanted."""
        logarithmic = summary.logarithmic

        def group(x: Any, weights: Array, frame: Any) -> tuple[Totals, None]:
            if derivatives:
                outputs, columns = self.linearised(x, vector)
                values, tangents = summary.linearise(frame, outputs, columns, weights)
                effect = sum_rows(jnp.abs(columns).swapaxes(1, 2))
            else:
                outputs = self.outputs(x, vector)
                values, tangents, effect = summary.summarise(frame, outputs, weights), None, None
            weight, failed = sums([weights, add_up(lax.stop_gradient(outputs) * 0)])
            return Totals(values, tangents, weight, failed, effect), None

        totals = self.draws.total(
            lambda block: self.each_group(group, block, summary.frames)[0],
            _merge_logs if logarithmic else None,
        )
        weight = totals.weight.reshape(-1, *[1] * (totals.summaries.ndim - 1))
        summaries = totals.summaries - jnp.log(weight) if logarithmic else totals.summaries / weight
        tangents = effect = None
        if derivatives:
            tangents, effect = (
                totals.tangents.swapaxes(0, 1) / (1 if logarithmic else weight),
                totals.effect.sum(0),
            )
        return Totals(summaries, tangents, totals.weight, totals.failed.sum(), effect)

    def scatter(self, influence: Array, weights: Array) -> tuple[Array, Array, Array]:
        """One block's part of the sums from which `variance` follows. `influence` is (draws, k)."""
        weighted = weights * influence.T
        both = jnp.vstack([weights, weighted]).reshape(len(weighted) + 1, -1, self.teams)
        by_team = sum_rows(both.swapaxes(1, 2))
        return by_team[0], by_team[1:].T, cross(weighted, influence.T)

    @staticmethod
    def variance(sums: tuple[Array, Array, Array]) -> Array:
        """The covariance of a sum of influences, each about its own team's mean."""
        weight, first, second = sums
        return second - (first / weight[:, None]).T @ first


def _merge_logs(a: Totals, b: Totals) -> Totals:
    empty = jnp.isneginf(b.summaries)
    logs = jnp.where(
        empty, a.summaries, jnp.logaddexp(a.summaries, jnp.where(empty, 0, b.summaries))
    )
    merged = jax.tree.map(jnp.add, a, b)._replace(summaries=logs)
    if a.tangents is None:
        return merged
    share = jnp.where(empty, 0, jnp.exp(b.summaries - logs))[:, None]
    return merged._replace(tangents=(1 - share) * a.tangents + share * b.tangents)
