"""Derivatives of a simulation's summaries, and each draw's part in them, by differences."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics.namespace import PyTree
from jaxcal.simulation.contrasts.protocol import Summary
from jaxcal.simulation.influence import Cotangents, Pull, Respond, Response, per_draw
from jaxcal.simulation.jumps.search import Quadratic
from jaxcal.simulation.jumps.stencil import Differences, step_metric, take_differences
from jaxcal.simulation.simulation import Simulation, Totals

_MIXED = 6  # up to this many parameters, mixed second differences are taken


def summarise(
    simulation: Simulation, summary: Summary, vector: Array, steps: Array
) -> tuple[Totals, Differences]:
    """As `Simulation.summarise` with derivatives, and the differences that those come from."""
    model = simulation.model

    def at(theta: Array) -> tuple[Array, Array, Array]:
        totals = simulation.summarise(summary, model.merged(vector, theta), derivatives=False)
        return totals.summaries, totals.failed, totals.weight

    found, weight = take_differences(at, model.free_part(vector), steps, simulation.bounds)
    return Totals(found.centre, found.derivatives, weight, found.failed, None, found.stencil), found


def quadratic(
    found: Differences,
    risk: Callable[[Array], Array],
    rows: Callable[[Array], Array],
    least_effects: Array | float = 0.0,
) -> tuple[Quadratic, Array]:
    """The expansion of `risk(summaries)`, and each step's effect in the norm of `rows(change)`."""
    p = len(found.up)
    value, slope = jax.value_and_grad(risk)(found.centre)
    changes = jax.vmap(rows)(jnp.concatenate([found.up, found.down]) - found.centre)
    # Each side counts alone, since the two may cancel where the step is too long.
    effects = jnp.linalg.norm(changes, axis=1).reshape(2, p).mean(axis=0)
    effects = jnp.maximum(effects, least_effects)
    central = (changes[:p] - changes[p:]) / 2
    gram = central @ central.T
    inverse = found.stencil.inverse
    gradient = found.derivatives.reshape(p, -1) @ slope.ravel()
    metric = step_metric(found.stencil, gram, effects)
    return Quadratic(value + found.failed, gradient, inverse @ gram @ inverse.T, metric), effects


def differenced_response(simulation: Simulation, pull: Pull) -> Respond:
    """The response from running each draw at the stencil's points."""
    summary, vector, stencil = pull.summary, pull.vector, pull.stencil
    model, p = simulation.model, len(stencil.steps)
    theta = model.free_part(vector)
    first, second = np.tril_indices(p if p <= _MIXED else 0, -1)
    sides = jnp.stack([stencil.up, stencil.down])
    # Two directions at once give a mixed second derivative.
    sides = jnp.concatenate([sides, sides[:, first] + sides[:, second] - theta], axis=1)
    points = sides if simulation.bounds is None else jnp.clip(sides, *simulation.bounds)
    # A second difference needs two equal sides, and is left out where one was cut short.
    asymmetry = jnp.abs(points.sum(axis=0) - 2 * theta)
    symmetric = (asymmetry <= 0.01 * jnp.abs(stencil.steps).max(axis=0)).all(axis=1)
    points = jnp.concatenate([points.reshape(-1, p), theta[None]])
    inverse = stencil.inverse  # a device's own part of the program cannot index the stencil

    def respond(x: PyTree, weights: Array, group: Cotangents, directions: Array | None) -> Response:
        directions = group.gradient if directions is None else directions  # any will do

        def at(point: Array) -> tuple[Array, Array]:
            outputs = simulation.outputs(x, model.merged(vector, point))
            pair = jnp.stack([group.risk, directions[-1]])
            return outputs, _parts(summary, group, pair, outputs, weights)

        outputs, parts = lax.map(at, points)
        up, down = jnp.split(parts[:-1], 2)
        slopes = jnp.tensordot(inverse, (up[:p] - down[:p]) / 2, 1)
        both = jnp.concatenate([group.gradient, directions[:p]])
        through_summaries, scores = jnp.split(_parts(summary, group, both, outputs[-1], weights), 2)
        influence = through_summaries + slopes[:, 0]
        second_differences = (up[:, 0] + down[:, 0] - 2 * parts[-1, 0]) @ weights
        usable = symmetric & jnp.isfinite(second_differences)
        second_differences = jnp.where(usable, second_differences, 0)
        pure, joint = jnp.split(second_differences, [p])
        mixed = jnp.where(usable[p:], (joint - pure[first] - pure[second]) / 2, 0)
        hessian = jnp.diag(pure).at[first, second].set(mixed).at[second, first].set(mixed)
        return Response(influence.T, scores, inverse @ hessian @ inverse.T, slopes[:, 1])

    return respond


def _parts(
    summary: Summary, group: Cotangents, directions: Array, outputs: Array, weights: Array
) -> Array:
    """As `per_draw`, also where the summaries are logs."""
    if not summary.logarithmic:
        return per_draw(summary, group, directions, outputs)
    logs, pullback = jax.vjp(lambda own: summary.summarise(group.frames, outputs, own), weights)
    return jax.vmap(pullback)(directions * jnp.exp(logs - group.summaries) / group.weight)[0]
