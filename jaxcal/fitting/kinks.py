"""The equations that hold at a minimum on a kink of the model, where the score is not zero."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.fitting.data import FitData
from jaxcal.fitting.terms import Curve
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.jaxprs import operations
from jaxcal.solve.local import generic_direction, on_bound

_SWITCHES = frozenset(
    {"abs", "clamp", "cond", "max", "min", "reduce_max", "reduce_min", "select_n"}
)
_ACROSS = 4e-3  # standard errors: farther than the solver ends from a kink
_JUMP = 0.02  # of a parameter's largest derivative: a smaller change is not taken for a kink


def may_have_kinks(problem: FitData) -> bool:
    program = jax.make_jaxpr(problem.model)(problem.x, problem.start)
    return any(equation.primitive.name in _SWITCHES for equation in operations(program.eqns))


def along_kinks(
    problem: FitData, white: Whitener, theta: Array, curve: Curve, score: Array
) -> Array:
    """`score`, or at a kink, the conditions for a minimum that stays on it.

    Across the kink, the two branches of the model must agree. Along it, the score must vanish, with
    a Lagrange multiplier for that constraint.
    """
    columns, residuals = lax.stop_gradient(
        (white(curve.columns), white(curve.fitted - jnp.nan_to_num(problem.observed.y)))
    )
    scale = jnp.linalg.norm(columns, axis=1)
    scale = jnp.where(scale > 0, scale, 1)
    noise = jnp.sqrt(jnp.mean(residuals**2))
    spacing = jnp.finfo(theta.dtype).eps * lax.stop_gradient(jnp.abs(theta))
    step = (_ACROSS * noise / scale + 4 * spacing) * generic_direction(theta)
    above, below = problem.curve(theta + step), problem.curve(theta - step)
    jumps = white(above.columns - below.columns) / scale[:, None]
    gaps = white(above.fitted - below.fitted)

    largest = jnp.abs(columns).max(axis=1, keepdims=True) / scale[:, None]
    kinked = (jnp.abs(jumps) > _JUMP * largest).any(axis=0)
    normals = lax.stop_gradient(jnp.where(kinked, jumps, 0))
    normals = jnp.where(on_bound(theta, problem.bounds)[:, None], 0, normals)
    inverse = jnp.linalg.pinv(normals, rtol=_JUMP)
    multipliers = inverse @ lax.stop_gradient(score / scale)
    along = score / scale - jnp.where(kinked, jumps, 0) @ multipliers
    along -= normals @ (inverse @ along)
    presses = (
        jnp.linalg.norm(normals @ multipliers) > 2 * max(problem.accuracy.tolerance, 1e-6) * noise
    )
    return jnp.where(presses, scale * (along + inverse.T @ gaps), score)
