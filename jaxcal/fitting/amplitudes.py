"""Parameters that multiply the model: far too small at the start, or all but zero at the end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.fitting.reweighting import Curve, Weighting
from jaxcal.numerics.curvature import curvature_of, diagonal, products
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.namespace import namespace
from jaxcal.solve.local import FAR

if TYPE_CHECKING:
    from jaxcal.fitting.problem import LeastSquares

_NEGLIGIBLE = 1e4  # roundings of the data


def scaled_up(problem: LeastSquares, start: Array) -> Array:
    """The start with its amplitudes matched to data that are far larger than the model.

    From too small a start, the other parameters would distort the model to make it large.
    """
    white = problem.whitener(None)
    curve = problem.curve(start)
    fitted, columns, y = white(curve.fitted), white(curve.columns), white(problem.y.ravel())
    gram, pull, size = products(columns, fitted)
    root = curvature_of(None, gram, problem.accuracy.cutoff).root
    # By Euler's theorem, the change that doubles the output is the amplitudes' own values.
    doubling = root.basis @ (root.basis.T @ pull)
    slight = jnp.abs(doubling) * jnp.sqrt(diagonal(gram) / size) < 1e-4
    amplitude = ~slight & (jnp.abs(doubling - start) < 1e-4 * jnp.abs(start))
    factor = jnp.sqrt(y @ y / size) * jnp.where(fitted @ y < 0, -1, 1)
    scaled = jnp.where(amplitude, factor * start, start)
    wanted = (slight | amplitude).all() & (jnp.abs(factor) > FAR) & jnp.isfinite(factor)
    if problem.bounds is not None:
        wanted &= jnp.all(scaled == jnp.clip(scaled, *problem.bounds))
    return jnp.where(wanted, scaled, start)


def negligible(problem: LeastSquares, solution: Solution, weighting: Weighting | None) -> Any:
    """The parameters whose effect is near the data's rounding, and cannot be told from none."""
    xp = namespace(solution.theta)
    size = xp.linalg.norm(problem.whitener(weighting)(problem.y.ravel()))
    rounding = jnp.finfo(problem.model.dtype).eps * size
    errors = xp.linalg.norm(solution.cov_factor, axis=1) * xp.fmax(solution.noise, rounding)
    limit = xp.minimum(_NEGLIGIBLE * rounding / solution.scale, 100 * errors)
    return xp.abs(solution.theta) <= limit


def faded(
    problem: LeastSquares, solution: Solution, weighting: Weighting | None, curve: Curve
) -> Array:
    """The parameters that have an effect only because another is rounding in place of zero."""
    theta = solution.theta
    slight = negligible(problem, solution, weighting)

    def silenced(zeroed: Array) -> Array:
        other = problem.curve(jnp.where(zeroed, 0, theta))
        change = jnp.max(jnp.abs(other.fitted - curve.fitted))
        same = change <= _NEGLIGIBLE * jnp.finfo(theta.dtype).eps * jnp.abs(curve.fitted).max()
        return same & jnp.all(other.columns == 0, axis=1)

    faded = jnp.zeros(len(theta), bool)
    if not problem.model.is_black_box:  # whose differences are zero there anyway
        faded = replace_if(
            slight.sum() > 1,
            lambda: slight & jax.lax.map(silenced, jnp.diag(slight)).any(axis=0),
            faded,
        )
    return faded
