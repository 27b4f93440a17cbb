"""A fit that JAX can differentiate, by the implicit function theorem.

At a solution, the objective's gradient is zero, and the nuisance equals its own refreshed value.
Both come from the family, as they do in the solve.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import Curve, Weighting
from jaxcal.numerics import trees
from jaxcal.numerics.curvature import Root
from jaxcal.numerics.derivatives import central, difference_steps
from jaxcal.numerics.jaxprs import operations
from jaxcal.numerics.lanes import replace_if
from jaxcal.solve.local import generic_direction, on_bound
from jaxcal.solve.problem import Effort
from jaxcal.solve.starts import solve_from_starts

_SWITCHES = frozenset(
    {"abs", "clamp", "cond", "max", "min", "reduce_max", "reduce_min", "select_n"}
)
_ACROSS = 4e-3  # standard errors: farther than the solver ends from a kink
_JUMP = 0.02  # of a parameter's largest derivative: a smaller change is not taken for a kink


def solve_implicitly(
    problem: LeastSquares, cube: np.ndarray | None, max_steps: int
) -> tuple[Array, Array]:
    """The free parameters and the status."""
    equations = _Equations(problem)

    def find(_: object, guess: Array) -> tuple[Array, Array]:
        solution = solve_from_starts(problem, cube, Effort(jnp.int32(max_steps)))
        estimates = _as_vector(problem.family.estimates(solution.details))[0]
        return jnp.concatenate([solution.theta, estimates]), solution.status.astype(guess.dtype)

    # With trivial equations, this keeps derivatives out of the loop, closed-over values included.
    guess = jnp.zeros(equations.size, problem.start.dtype)
    found, status = lax.custom_root(lambda z: z, guess, find, lambda _, v: v, has_aux=True)

    def solve_linear(apply: Callable[[Array], Array], vector: Array) -> Array:
        unit = jnp.eye(len(vector), dtype=vector.dtype)
        columns = jax.vmap(apply)(unit) if problem.has_forward_mode else jnp.nan * unit
        broken = ~jnp.isfinite(columns).all()
        columns = replace_if(broken, lambda: equations.differenced(found), columns)
        return jnp.linalg.solve(columns.T, vector)

    point = lax.custom_root(equations, found, lambda _, point: point, solve_linear)
    return point[: equations.free], status.astype(jnp.int32)


class _Equations:
    """Zero at a solution, which is the free parameters followed by the nuisance's estimates."""

    def __init__(self, problem: LeastSquares) -> None:
        self.problem = problem
        self.observed = problem.observed._replace(y=jnp.nan_to_num(problem.observed.y))
        self.free = self.observed.free
        first = functools.partial(
            problem.family.first_weighting, self.observed, lambda: self.observed.y
        )
        estimates, self.unravel = _as_vector(trees.zeros_like_result(first))
        self.size = self.free + len(estimates)

    def __call__(self, point: Array) -> Array:
        problem, family, observed = self.problem, self.problem.family, self.observed
        theta, estimates = point[: self.free], point[self.free :]
        curve = self._curve(theta)
        weighting = self.unravel(estimates)._replace(settled=True)
        weighting = family.weights_at(observed, weighting, curve.fitted)
        terms = family.terms(observed, weighting)(curve)
        if problem.prior is not None:
            terms = problem.prior.added_to(terms, theta)
        gradient = terms.columns @ terms.residuals
        if problem.has_forward_mode and self._may_have_kinks():
            gradient = self._along_kinks(weighting, theta, curve, gradient)
        if problem.bounds is not None:
            bound = jnp.where(theta <= problem.bounds[0], *problem.bounds)
            gradient = jnp.where(on_bound(theta, problem.bounds), theta - bound, gradient)
        if not len(estimates):
            return gradient
        root = _differentiable_root(terms.columns)
        return jnp.concatenate([gradient, family.equations(observed, weighting, curve, root)])

    def differenced(self, point: Array) -> Array:
        """Their derivatives, where JAX has none or gives 0 × ∞."""
        theta, estimates = point[: self.free], point[self.free :]
        curve = self._curve(theta)
        for_theta = difference_steps(theta, curve.fitted, curve.columns)
        for_estimates = jnp.finfo(point.dtype).eps ** (1 / 3) * estimates
        columns = central(self, point, jnp.concatenate([for_theta, for_estimates]))
        # A step off a bound changes which equation holds, so those rows are written out.
        held = jnp.pad(on_bound(theta, self.problem.bounds), (0, len(estimates)))
        return jnp.where(held, jnp.eye(len(point), dtype=point.dtype), columns)

    def _may_have_kinks(self) -> bool:
        program = jax.make_jaxpr(self.problem.model)(self.problem.x, self.problem.start)
        return any(equation.primitive.name in _SWITCHES for equation in operations(program.eqns))

    def _along_kinks(self, weighting: Weighting, theta: Array, curve: Curve, score: Array) -> Array:
        """`score`, or at a kink, the conditions for a minimum that stays on it.

        Across the kink, the two branches of the model must agree. Along it, the score must vanish, with
        a Lagrange multiplier for that constraint.
        """
        problem, white = self.problem, self.problem.whitener(weighting)
        columns = lax.stop_gradient(white(curve.columns))
        residuals = lax.stop_gradient(white(curve.fitted - self.observed.y))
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
        least = 2 * max(problem.accuracy.tolerance, 1e-6) * noise
        presses = jnp.linalg.norm(normals @ multipliers) > least
        return jnp.where(presses, scale * (along + inverse.T @ gaps), score)

    def _curve(self, theta: Array) -> Curve:
        """The curve, in a form that can be differentiated once more."""
        problem, nearest = self.problem, self.problem.nearest(theta)
        if problem.has_forward_mode:
            return problem.curve(theta, nearest)
        fitted = dataclasses.replace(problem, x=nearest.x).fitted
        value = fitted(theta)
        rough = central(fitted, theta, difference_steps(theta, value, jnp.zeros_like(theta)))
        columns = central(fitted, theta, difference_steps(theta, value, rough))
        return problem.effective(nearest, Curve(value, columns))


def _as_vector(weighting: Weighting) -> tuple[Array, Callable[[Array], Weighting]]:
    return ravel_pytree(weighting._replace(weights=None, settled=None))


def _differentiable_root(columns: Array) -> Root:
    triangle = jnp.linalg.qr(columns.T, mode="r")
    identity = jnp.eye(len(triangle), dtype=triangle.dtype)
    basis = jax.scipy.linalg.solve_triangular(triangle, identity)
    return Root(basis, jnp.ones(len(triangle), bool))
