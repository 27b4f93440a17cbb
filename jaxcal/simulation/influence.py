"""How each observation and each draw moves the gradient of a contrast's risk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.numerics.curvature import add_up, cross
from jaxcal.numerics.derivatives import forward_columns
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.simulation.contrasts.protocol import Matcher, Sample, Summary
from jaxcal.simulation.draws.blocks import Block, Draws
from jaxcal.simulation.draws.sources import INDEPENDENT
from jaxcal.simulation.simulation import Simulation, Totals

_SECOND_ORDER = 16  # up to this many parameters, the simulator's own curvature is counted


class Influences(NamedTuple):
    """The parts of the sandwich covariance. Each is p × p, unless it says otherwise."""

    hessian: Array
    scores: Array  # (p, n): each observation's effect on the gradient
    expected_hessian: Array  # for a right simulator
    expected_data: Array  # the covariance of the scores' sum, estimated from the draws
    simulation: Array  # the covariance of the gradient over sets of draws
    mc_noise_curvature: Array  # the curvature that the noise of independent draws would give
    measured_noise: Array | None  # the same from the scrambles, where draws are not independent


class Cotangents(NamedTuple):
    """Derivatives in the summaries, with what is needed to apply them. Groups are the first axis."""

    risk: Array
    gradient: Array  # (groups, p, ...): those of the risk's gradient in the parameters
    summaries: Array
    weight: Array
    frames: PyTree


class Response(NamedTuple):
    """How one group's draws in a block respond to the parameters."""

    influence: Array  # (draws, p): the derivative of the gradient in each draw's weight
    scores: AnyArray = None  # (p, draws): those that they would have as observations
    hessian: AnyArray = None  # their part of the risk's slope times the summaries' own Hessian
    projection: AnyArray = None  # (p, draws): their parts of `directions[-1] · ∂summaries/∂θ`


# From the inputs, their weights, the group's cotangents, and its `DataInfluences.directions`.
# Without directions, only the influence is needed.
Respond = Callable[[PyTree, Array, Cotangents, Array | None], Response]


class Pull(NamedTuple):
    """The contrast at the estimate, from which each draw's pull on the estimate follows."""

    summary: Summary
    vector: Array
    cotangents: Cotangents
    stencil: PyTree  # as in `Totals`
    response: Callable[[Simulation, Pull], Respond]
    patch_derivatives: bool = True  # False where none is NaN


class DataInfluences(NamedTuple):
    """What follows from the totals, without another pass over the draws."""

    scores: Array  # as in `Influences`
    expected_hessian: Array
    outer_hessian: Array  # the Hessian's part from the summaries' first derivatives
    cotangents: Cotangents
    # (groups, p + 1, ...): the derivatives in the summaries of the gradient of a right simulator's
    # risk, and of one projection of its Jacobian
    directions: Array
    counts: Array  # each group's weight in the data


class DrawSums(NamedTuple):
    """Sums over the draws. Groups are on the first axis, except in `moments`."""

    hessian: Array
    mc_noise_curvature: Array
    scores: Array  # those that the draws would have as observations
    score_products: Array
    weight: Array
    moments: tuple[Array, ...] = ()


def cotangents_of(matcher: Matcher, totals: Totals) -> Cotangents:
    _, risk = matcher.risk_and_slope(totals.summaries)
    gradient = matcher.curvature_along(totals.summaries, totals.tangents)
    if matcher.summary.logarithmic:
        gradient = gradient - risk * totals.tangents  # a log's derivative is a ratio of two sums
    gradient = gradient.swapaxes(0, 1)
    return Cotangents(risk, gradient, totals.summaries, totals.weight, matcher.summary.frames)


def exact_response(simulation: Simulation, pull: Pull) -> Respond:
    """The response from each draw's own derivatives.

    A draw's weight moves the gradient twice: through the summaries, and through their derivatives.
    """
    summary, vector = pull.summary, pull.vector

    def respond(x: PyTree, weights: Array, group: Cotangents, directions: Array | None) -> Response:
        outputs, columns = simulation.linearised(x, vector)
        p = len(columns)
        if summary.logarithmic:
            return Response(_influence_through_logs(summary, group, outputs, columns, weights))

        def slope(direction: Array, outputs: Array) -> Array:
            """The derivative of `direction · summaries` in each draw's output."""
            return jax.grad(lambda y: per_draw(summary, group, direction[None], y).sum())(outputs)

        if directions is None:
            through_summaries = per_draw(summary, group, group.gradient, outputs)
            return Response((through_summaries + add_up(slope(group.risk, outputs) * columns)).T)
        both = jnp.concatenate([group.gradient, directions[:p]])
        through_summaries, scores = jnp.split(per_draw(summary, group, both, outputs), 2)
        first, second_along = jax.linearize(functools.partial(slope, group.risk), outputs)
        influence = through_summaries + add_up(first * columns)
        second = jax.vmap(second_along)(columns) * weights[:, None]
        hessian = cross(second.reshape(p, -1), columns.reshape(p, -1))
        hessian += _simulator_curvature(simulation, x, vector, first * weights[:, None])
        projection = add_up(slope(directions[p], outputs) * columns)
        return Response(influence.T, scores, hessian, projection)

    return respond


def influences_of_data(matcher: Matcher, sample: Sample, totals: Totals) -> DataInfluences:
    """In NumPy or JAX.

    An observation's score is the derivative of the risk's gradient in its weight, as in the
    infinitesimal jackknife.
    """
    summaries, tangents = totals.summaries, totals.tangents
    p = len(tangents)
    scores = matcher.scores(summaries, tangents, sample.own_weights)
    expected_rows = matcher.all_rows(summaries, tangents, expected=True)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (1, expected_rows.shape[1]))
    vectors = namespace(expected_rows).concatenate([expected_rows, signs])
    cotangents = cotangents_of(matcher, totals)
    return DataInfluences(
        scores=scores - sample.mean(scores.T)[:, None],
        expected_hessian=expected_rows @ expected_rows.T,
        outer_hessian=tangents.reshape(p, -1) @ cotangents.gradient.swapaxes(0, 1).reshape(p, -1).T,
        cotangents=cotangents,
        directions=matcher.transposed_rows(summaries, vectors).swapaxes(0, 1),
        counts=sample.counts,
    )


def sum_influences(simulation: Simulation, pull: Pull, directions: Array) -> DrawSums:
    """In one pass over the draws. `directions` are those of `DataInfluences`.

    `mc_noise_curvature` is the expected `JᵀJ` of the noise in the Jacobian `J`, estimated from one
    projection on random signs (Hutchinson, 1989).
    """
    p, summary = len(simulation.model.parameters.free), pull.summary
    respond = pull.response(simulation, pull)

    def of_group(
        x: PyTree, weights: Array, own: tuple[Cotangents, Array]
    ) -> tuple[DrawSums, Array]:
        # The barrier keeps `own` inside the loop, where XLA merges repeated work.
        x, (group, directions) = jax.lax.optimization_barrier((x, own))
        influence, scores, hessian, projection = respond(x, weights, group, directions)
        if summary.logarithmic:  # whose curvature is too rough to differentiate
            scores = projection = jnp.zeros_like(influence.T)
            hessian = jnp.zeros((p, p))
        if simulation.draws.plan.source != INDEPENDENT:
            influence = jnp.hstack([influence, projection.T])
        noise = cross(projection * weights, projection)
        first = cross(scores, weights[None])[:, 0]
        products = cross(scores * weights, scores)
        return DrawSums(hessian, noise, first, products, weights.sum()), influence

    def of_block(block: Block) -> DrawSums:
        sums, influence = simulation.each_group(of_group, block, (pull.cotangents, directions))
        return sums._replace(moments=simulation.draws.influence_moments(influence, block))

    return simulation.draws.total(of_block)


def all_influences(
    data: DataInfluences, sums: DrawSums, draws: Draws, summary: Summary
) -> Influences:
    """In NumPy or JAX. Sums over a part of the draws, in one group, are scaled up to all."""
    p = len(data.scores)
    weight = data.cotangents.weight[:, None, None]
    scale = data.cotangents.weight[0] / sums.weight[0]
    within = sums.score_products - scale * sums.scores[:, None] * sums.scores[:, :, None] / weight
    counts = data.counts.clip(min=1)[:, None, None]
    hessian = data.outer_hessian + scale * sums.hessian.sum(axis=0)
    of_draws = scale * draws.plan.source.covariance(sums.moments)
    return Influences(
        hessian=data.expected_hessian if summary.logarithmic else hessian,
        scores=data.scores,
        expected_hessian=data.expected_hessian,
        expected_data=scale * (within * weight / counts).sum(axis=0),
        simulation=of_draws[:p, :p],
        mc_noise_curvature=scale * sums.mc_noise_curvature.sum(axis=0),
        measured_noise=None if draws.plan.source == INDEPENDENT else of_draws[p:, p:],
    )


def per_draw(summary: Summary, group: Cotangents, directions: Array, outputs: Array) -> Array:
    """Each draw's part of `direction · summaries`, for several directions: (k, draws)."""
    return summary.parts(group.frames, directions / group.weight, outputs)


def _influence_through_logs(
    summary: Summary, group: Cotangents, outputs: Array, columns: Array, weights: Array
) -> Array:
    logs, pullback = jax.vjp(functools.partial(summary.summarise, group.frames), outputs, weights)
    share = jnp.exp(logs - group.summaries) / group.weight
    directions = jnp.concatenate([group.risk[None], group.gradient]) * share
    slopes, parts = jax.lax.map(pullback, directions)
    through_tangents = jnp.einsum("jd,pjd->jp", slopes[0], columns)
    return parts[1:].T + through_tangents / jnp.maximum(weights, 1)[:, None]


def _simulator_curvature(
    simulation: Simulation, x: PyTree, vector: Array, slope: Array
) -> Array | float:
    """The part of the Hessian from the simulator's second derivatives. Small for a right one."""
    model = simulation.model
    if model.traits.columns is not forward_columns or len(model.parameters.free) > _SECOND_ORDER:
        return 0.0

    def jacobian(theta: Array) -> Array:
        columns = model.linearised(x, model.merged(vector, theta))[1]
        return columns.reshape(len(columns), -1)

    second = forward_columns(jacobian, model.free_part(vector))[1]
    return jnp.where(jnp.isfinite(second), second, 0) @ slope.ravel()
