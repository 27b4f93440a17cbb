"""Parameters that multiply the model: far too small at the start, or all but zero at the end."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.fitting.data import FitData
from jaxcal.fitting.terms import Curve
from jaxcal.numerics.curvature import add_up, curvature_of, diagonal, products
from jaxcal.solve.local import FAR, Local

_NEGLIGIBLE = 1e4  # roundings of the data
_EXACT = 1e-5  # the residuals' size beside the data's, below which a fit may be exact


def scaled_up(problem: FitData, start: Array) -> Array:
    """The start with its amplitudes matched to data that are far larger than the model.

    From too small a start, the other parameters would distort the model to make it large.
    """
    white = problem.whitener(None)
    curve = problem.curve(start)
    fitted, columns, y = white(curve.fitted), white(curve.columns), white(problem.observed.y)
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


def negligible(theta: Array, local: Local) -> Array:
    """In an exact fit, the parameters whose effect is near rounding, and cannot be told from none."""
    eps, curvature = float(jnp.finfo(theta.dtype).eps), local.curvature
    rounding, noise = jnp.sqrt(local.noise_floor), jnp.sqrt(local.decrement_at_one_se)
    is_exact = noise <= max(_EXACT / eps, _NEGLIGIBLE) * rounding
    errors = jnp.sqrt(add_up(curvature.root.basis**2)) * jnp.fmax(noise, rounding)
    limit = jnp.minimum(_NEGLIGIBLE * rounding / curvature.scale, 100 * errors)
    return is_exact & (jnp.abs(theta) <= limit)


def multiplied_by_zero(problem: FitData, theta: Array, negligible: Array, curve: Curve) -> Array:
    """The parameters that have an effect only because another is rounding in place of zero.

    Exact data may leave a factor so, like the height of a peak on a flat line. What it multiplies
    then has a derivative, but is not determined.
    """

    def silenced_by(zeroed: Array) -> Array:
        vector = problem.vector(jnp.where(zeroed, 0, theta))
        fitted, columns = problem.model.linearised(problem.x, vector)
        change = jnp.max(jnp.abs(problem.flat(fitted) - curve.fitted))
        same = change <= _NEGLIGIBLE * jnp.finfo(theta.dtype).eps * jnp.abs(curve.fitted).max()
        return same & ~jnp.any(jnp.abs(problem.flat(columns, 1)) > 0, axis=1)

    return negligible & jax.lax.map(silenced_by, jnp.diag(negligible)).any(axis=0)
