"""Summaries that the user can differentiate rightly, inside their own trace."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.lanes import replace_if
from jaxcal.simulation.contrasts.protocol import Matcher
from jaxcal.simulation.jumps.probing import jumps_in_trace
from jaxcal.simulation.jumps.problem import JumpProblem
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Totals
from jaxcal.solve.problem import Effort


def differentiable_totals(problem: ContrastProblem, matcher: Matcher) -> Totals:
    """The summaries at `problem.start`, whose derivatives are differences if there are jumps.

    The value depends on neither the test nor the differences, so `jit` drops both from it.
    """
    simulation, vector = problem.simulation, problem.start
    fixed = lax.stop_gradient(problem)
    rough = jumps_in_trace(fixed) if isinstance(vector, jax.core.Tracer) else None
    if rough is None:
        return simulation.summarise(matcher.summary, vector, derivatives=False)
    totals = simulation.summarise(matcher.summary, _held_if(rough, vector), derivatives=False)
    none = jnp.zeros((len(vector), *totals.summaries.shape), vector.dtype)
    objective = JumpProblem.of(fixed).objective(Effort(max_steps=0))
    tangents = replace_if(rough, lambda: objective.tangents_at_start(matcher), none)
    change = _zero_with_slope(vector, lax.stop_gradient(tangents))
    return totals._replace(summaries=totals.summaries + change)


@jax.custom_jvp
def _held_if(held: Array, vector: Array) -> Array:
    return vector


@_held_if.defjvp
def _held_if_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _held_if(*primals), jnp.where(primals[0], 0, tangents[1])


@jax.custom_jvp
def _zero_with_slope(vector: Array, slope: Array) -> Array:
    return jnp.zeros(slope.shape[1:], slope.dtype)


@_zero_with_slope.defjvp
def _slope_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _zero_with_slope(*primals), jnp.tensordot(tangents[0], primals[1], 1)
