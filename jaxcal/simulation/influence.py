"""How each observation and each draw moves the gradient of a contrast's risk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.numerics.curvature import add_up, cross
from jaxcal.numerics.derivatives import forward_columns
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.draws.blocks import Block
from jaxcal.simulation.simulation import Simulation, Totals

_SECOND_ORDER = 16  # up to this many parameters, the simulator's own curvature is counted


class Influences(NamedTuple):
    """Each is p × p, but for the last two."""

    hessian: Array
    data: Array  # the covariance of the gradient over data sets, as the observations tell it
    expected_hessian: Array
    expected_data: Array  # the same, as the simulator tells it
    simulation: Array  # the covariance of the gradient over sets of draws
    chance: Array  # the curvature that the simulation's noise alone would give
    extremes: Array
    n: int


class Pulls(NamedTuple):
    """Cotangents of the summaries, by group."""

    risk: Array  # the derivative of the risk
    gradient: Array  # (groups, p, ...): those of the risk's gradient
    summaries: Array
    weight: Array
    frames: Any


class Response(NamedTuple):
    """How one group's draws in a block respond to the parameters."""

    outputs: Array
    influence: Array  # (draws, p): the derivative of the gradient in each draw's weight
    hessian: Array  # their part of the risk's derivative times the summaries' second derivatives
    along: (
        Array  # (p, draws): each one's part of a given cotangent times the summaries' derivatives
    )


# From the inputs, their weights, the group's pulls, and the cotangent for `along`.
Respond = Callable[[Any, Array, Pulls, Array], Response]


class _Sums(NamedTuple):
    hessian: Array
    chance: Array
    expected: Any
    simulation: Any
    extremes: Array


def pulls_on(matcher: Matcher, totals: Totals) -> Pulls:
    risk, along = jax.linearize(
        jax.grad(lambda summaries: matcher.risk(summaries, None)), totals.summaries
    )
    gradient = jax.vmap(along)(totals.tangents)
    if matcher.logarithmic:
        gradient = gradient - risk * totals.tangents  # a log's derivative is a ratio of two sums
    return Pulls(risk, gradient.swapaxes(0, 1), totals.summaries, totals.weight, matcher.frames)


def exact_response(simulation: Simulation, matcher: Matcher, vector: Array) -> Respond:
    """The response from each draw's own derivatives."""

    def respond(x: Any, weights: Array, pulls: Pulls, cotangent: Array) -> Response:
        outputs, columns = simulation.linearised(x, vector)
        influence, p = _draw_influence(matcher, pulls, outputs, columns, weights), len(columns)
        if matcher.logarithmic:
            zero = jnp.zeros((p, p), vector.dtype)
            return Response(outputs, influence, zero, jnp.zeros_like(influence.T))
        slope, bend = jax.linearize(
            lambda outputs: _slope(matcher, pulls, pulls.risk, outputs), outputs
        )
        bent = jax.vmap(bend)(columns) * weights[:, None]
        hessian = cross(bent.reshape(p, -1), columns.reshape(p, -1))
        hessian = hessian + _own_curvature(simulation, x, vector, slope * weights[:, None])
        along = add_up(_slope(matcher, pulls, cotangent, outputs) * columns)
        return Response(outputs, influence, hessian, along)

    return respond


def _draw_influence(
    matcher: Matcher, pulls: Pulls, outputs: Array, columns: Array, weights: Array
) -> Array:
    """For one group, the derivative of the gradient in each draw's weight: (draws, p).

    A draw moves the summaries, and also their derivatives.
    """
    if matcher.logarithmic:
        return _through_logs(matcher, pulls, outputs, columns, weights)
    slope = _slope(matcher, pulls, pulls.risk, outputs)
    return (per_draw(matcher, pulls, pulls.gradient, outputs) + add_up(slope * columns)).T


def measure_influences(
    simulation: Simulation, matcher: Matcher, sample: Sample, totals: Totals, respond: Respond
) -> Influences:
    summaries, tangents = totals.summaries, totals.tangents
    p, n = len(tangents), len(sample.y)

    def gradient(weights: Array, change: Array) -> Array:
        return jax.jvp(lambda summaries: matcher.risk(summaries, weights), (summaries,), (change,))[
            1
        ]

    scores = jax.vmap(jax.grad(gradient), (None, 0))(jnp.ones(n, tangents.dtype), tangents)
    scores = scores - scores.mean(axis=1, keepdims=True)

    def rows(change: Array) -> Array:
        return matcher.rows(summaries, change, expected=True)

    expected_rows = jax.vmap(rows)(tangents)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (1, expected_rows.shape[1]))
    back = jax.vmap(lambda row: jax.vjp(rows, summaries)[1](row)[0], out_axes=1)
    pulls = pulls_on(matcher, totals)
    own = pulls, back(jnp.concatenate([expected_rows, signs]))

    def group(x: Any, weights: Array, own: tuple[Pulls, Array]) -> tuple[_Sums, Array]:
        # Tied to the block, `own` stays in the loop, where XLA merges what is worked out twice.
        x, (pulls, expected) = jax.lax.optimization_barrier((x, own))
        outputs, influence, hessian, chance = respond(x, weights, pulls, expected[p])
        extremes = jnp.stack([outputs.min(axis=0), outputs.max(axis=0)])
        if matcher.logarithmic:
            zero = jnp.zeros_like(hessian)
            return _Sums(zero, zero, (jnp.zeros(p), zero), None, extremes), influence
        as_data = per_draw(matcher, pulls, expected[:p], outputs)
        moments = cross(as_data, weights[None])[:, 0], cross(as_data * weights, as_data)
        return _Sums(hessian, cross(chance * weights, chance), moments, None, extremes), influence

    def block_sums(block: Block) -> _Sums:
        sums, influence = simulation.each_group(group, block, own)
        return sums._replace(simulation=simulation.scatter(influence, block.weights))

    def merge(a: _Sums, b: _Sums) -> _Sums:
        pick = jnp.array([True, False])[:, None]
        extremes = jnp.where(
            pick, jnp.minimum(a.extremes, b.extremes), jnp.maximum(a.extremes, b.extremes)
        )
        return jax.tree.map(jnp.add, a, b)._replace(extremes=extremes)

    sums = simulation.draws.total(block_sums, merge)
    first, second = sums.expected
    weight = totals.weight[:, None, None]
    within = second - first[:, None] * first[:, :, None] / weight
    expected_hessian = expected_rows @ expected_rows.T
    hessian = expected_hessian
    if not matcher.logarithmic:
        outer = tangents.reshape(p, -1) @ pulls.gradient.swapaxes(0, 1).reshape(p, -1).T
        hessian = outer + sums.hessian.sum(axis=0)
    return Influences(
        hessian=hessian,
        data=scores @ scores.T,
        expected_hessian=expected_hessian,
        expected_data=jnp.sum(
            within * weight / jnp.maximum(sample.counts, 1)[:, None, None], axis=0
        ),
        simulation=simulation.variance(sums.simulation),
        chance=sums.chance.sum(axis=0),
        extremes=sums.extremes,
        n=n,
    )


def _slope(matcher: Any, pulls: Pulls, cotangent: Array, outputs: Array) -> Array:
    """The derivative of `cotangent · summaries` in each draw's output."""
    return jax.grad(lambda outputs: per_draw(matcher, pulls, cotangent[None], outputs).sum())(
        outputs
    )


def per_draw(matcher: Any, pulls: Any, cotangents: Array, outputs: Array) -> Array:
    """Each draw's part of `cotangent · summaries`, for several cotangents: (k, draws)."""
    return matcher.parts(pulls.frames, cotangents / pulls.weight, outputs)


def _through_logs(
    matcher: Matcher, pulls: Pulls, outputs: Array, columns: Array, weights: Array
) -> Array:
    logs, pullback = jax.vjp(lambda *both: matcher.summarise(pulls.frames, *both), outputs, weights)
    share = jnp.exp(logs - pulls.summaries) / pulls.weight
    cotangents = jnp.concatenate([pulls.risk[None], pulls.gradient]) * share
    slopes, parts = jax.vmap(pullback)(cotangents)
    return (
        parts[1:].T
        + jnp.einsum("jd,pjd->jp", slopes[0], columns) / jnp.maximum(weights, 1)[:, None]
    )


def _own_curvature(simulation: Simulation, x: Any, vector: Array, slope: Array) -> Array | float:
    """The part of the Hessian from the simulator's second derivatives. Small for a right one."""
    model = simulation.model
    if model.traits.columns is not forward_columns or len(model.parameters.free) > _SECOND_ORDER:
        return 0.0

    def pulled(theta: Array) -> Array:
        columns = model.linearised(x, model.merged(vector, theta))[1]
        return columns.reshape(len(columns), -1)

    second = forward_columns(pulled, model.free_part(vector))[1]
    return jnp.where(jnp.isfinite(second), second, 0) @ slope.ravel()
