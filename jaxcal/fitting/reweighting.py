"""What least squares estimates beside its parameters: weights, noise levels and robust scales."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.solution import Components, Solution
from jaxcal.fitting.losses import ROBUST
from jaxcal.fitting.noise import Whitener
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.order import at_positions

if TYPE_CHECKING:
    from jaxcal.fitting.problem import LeastSquares

_MAD_OF_NORMAL = 0.6744897501960817


class Weighting(NamedTuple):
    """What is estimated alongside the parameters. Each part is None where it does not apply."""

    weights: Any  # from the user's function of the fitted values
    levels: Any  # the noise level of each group, or the scale of a robust loss
    settled: Any  # false in the first round, when nothing has been estimated yet


class Curve(NamedTuple):
    fitted: Any  # flat
    columns: Any  # the unweighted sensitivities, a row for each free parameter


def robust_terms(
    problem: LeastSquares, residuals: Array, weighting: Weighting | None
) -> tuple[Array, Array]:
    """The loss of each whitened residual, and its weight in a Gauss–Newton step."""
    assert weighting is not None
    # Huber's loss is convex, so it leads the way for one that may ignore what is far off.
    first, final = ROBUST["huber"], ROBUST[problem.noise.form.loss]
    return (
        jnp.where(weighting.settled, final.rho(residuals), first.rho(residuals)),
        jnp.where(weighting.settled, final.weight(residuals), first.weight(residuals)),
    )


def refresh(problem: LeastSquares, curve: Curve, old: Weighting) -> Weighting:
    """Estimate the weights and noise levels from the current fit."""
    new = Weighting(weights_at(problem, curve.fitted), None, jnp.bool_(True))
    if old.levels is None:
        return new
    return new._replace(levels=_levels(problem, curve, new._replace(levels=old.levels)))


def weights_at(problem: LeastSquares, fitted: Array) -> Array | None:
    function = problem.noise.form.function
    if function is None:
        return None
    weights = function.code(fitted.reshape(problem.y.shape))
    if jnp.iscomplexobj(weights):
        raise TypeError(
            "The weights function returns complex values, but weights must be real. Take the "
            "modulus of the fitted values first, as in weights=lambda f: abs(f) ** -2."
        )
    return jnp.broadcast_to(weights, problem.y.shape).ravel().astype(problem.start.dtype)


def weighting_at(problem: LeastSquares, solution: Solution, fitted: Array) -> Weighting | None:
    if not problem.reweights:
        return None
    levels = jnp.atleast_1d(solution.details.sigma) if problem.level_count else None
    return Weighting(weights_at(problem, fitted), levels, jnp.bool_(True))


def first_weighting(problem: LeastSquares) -> Weighting:
    form, dtype = problem.noise.form, problem.start.dtype
    weights = jnp.ones(problem.y.size, dtype) if form.function else None
    levels = jnp.ones(problem.level_count, dtype) if problem.level_count else None
    weighting = Weighting(weights, levels, jnp.bool_(False))
    if form.loss == "squares" or levels is None:
        return weighting
    curve = Curve(problem.flat(problem.model(problem.x, problem.start)), None)
    return weighting._replace(levels=_levels(problem, curve, weighting))


def _levels(problem: LeastSquares, curve: Curve, weighting: Weighting) -> Array:
    white = problem.whitener(weighting._replace(levels=None))
    residuals, members = white(problem.y.ravel() - curve.fitted), _members(problem, white)
    counts = members.sum(axis=1)
    if problem.noise.form.loss == "squares":
        squares = jnp.sum(jnp.where(members, residuals**2, 0), axis=1)
        levels = jnp.sqrt(squares / group_dof_of(problem, curve, weighting))
    else:
        # A fit can pass through p points, so with few others the median is taken higher up.
        through = counts * len(problem.model.parameters.free) / counts.sum()
        middle = jnp.maximum((counts - 1) / 2, through + (counts - 1 - through) / 4)
        sizes = jnp.where(members, jnp.abs(residuals), jnp.inf)
        levels = jax.vmap(at_positions)(sizes, jnp.minimum(middle, counts - 1)) / _MAD_OF_NORMAL
    # Exact data leave only rounding, which must not be mistaken for outliers.
    typical = jnp.mean(jnp.abs(white(curve.fitted)) + jnp.abs(residuals) / counts.sum())
    floor = 100 * jnp.finfo(levels.dtype).eps * jnp.where(typical > 0, typical, 1)
    return jnp.where(counts > 0, jnp.maximum(levels, floor), 1)


def group_dof_of(problem: LeastSquares, curve: Curve, weighting: Weighting) -> Array:
    """Each group's size less its share of the leverage, which makes its variance unbiased."""
    white = problem.whitener(weighting)
    columns = white(curve.columns)
    scale = jnp.linalg.norm(jax.lax.stop_gradient(columns), axis=1)
    orthonormal, triangle = jnp.linalg.qr(columns.T / jnp.where(scale > 0, scale, 1))
    # Directions that the data leave open take no leverage.
    left, values, _ = jnp.linalg.svd(jax.lax.stop_gradient(triangle))
    determined = values > problem.accuracy.cutoff * values[0]
    spare = 1 - jnp.sum((orthonormal @ (left * determined)) ** 2, axis=1)
    return jnp.sum(jnp.where(_members(problem, white), spare, 0), axis=1)


def components_of(
    problem: LeastSquares, curve: Curve, weighting: Weighting, root: Root, group_dof: Any
) -> Components:
    """Each noise group's part of the covariance, in JAX or NumPy."""
    white, basis = problem.whitener(weighting), root.basis * root.determined
    rows = white(curve.columns).T @ basis
    groups = problem.noise.groups.ravel()
    if isinstance(rows, jax.Array):
        members = _members(problem, white)
        factors = jax.lax.map(lambda own: jnp.linalg.qr(rows * own[:, None], mode="r"), members)
        return Components(basis @ factors.mT, group_dof)
    # Here the groups' sizes are known, so many small ones take little time and memory.
    groups = np.tile(groups, len(rows) // len(groups))
    parts = np.split(rows[np.argsort(groups)], np.cumsum(np.bincount(groups))[:-1])
    roots = np.zeros((len(parts), len(basis), min(len(basis), max(map(len, parts)))))
    for own, part in zip(roots, parts, strict=True):
        own[:, : len(part)] = basis @ np.transpose(np.linalg.qr(part, mode="r"))
    return Components(roots, group_dof)


def _members(problem: LeastSquares, white: Whitener) -> Array:
    used = problem.used(white)
    if not problem.noise.form.groups:
        return used[None]
    groups = jnp.tile(problem.noise.groups.ravel(), len(used) // problem.y.size)
    return used & (groups == jnp.arange(problem.noise.form.groups)[:, None])
