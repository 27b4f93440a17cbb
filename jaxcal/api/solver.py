"""A fit as a differentiable function of its data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.arrays import as_tree, has_mask, inexact
from jaxcal.core.bounds import constrain
from jaxcal.core.observations import filled, on_y
from jaxcal.core.options import check_common, read_options
from jaxcal.core.parameters import read_start, read_traced
from jaxcal.fitting import kinks, reweighting
from jaxcal.fitting.build import FitOptions, check_labels, check_output
from jaxcal.fitting.noise import read_noise
from jaxcal.fitting.problem import Curve, LeastSquares, Weighting
from jaxcal.numerics.derivatives import central, difference_steps, forward_columns
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.settings import in_users_trace
from jaxcal.runtime.binding import bind_traced, own_precision
from jaxcal.runtime.indices import nan_if_out_of_range
from jaxcal.solve.problem import Effort
from jaxcal.solve.starts import extra_starts, solve_from_starts


def solver(
    model: Callable[..., Any], start: Any, **options: Any
) -> Callable[[Any, Any], tuple[Any, Array]]:
    """Make `solve(x, y) -> (theta, status)`, which works under `jit`, `vmap` and `grad`.

    It runs in the precision that JAX is set to, and never raises for a failed fit: `status` is 0
    on success, and compares with `jc.Status`. It is differentiated implicitly, with the full
    Hessian, in `x`, `y`, the noise, and whatever the model closes over.

    Args:
        model: As in `fit`, but not a `black_box`.
        start: As in `fit`.
        **options: Any option of `fit` but `dtype`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcal as jc
        >>> solve = jc.solver(lambda x, k: k * x, 1.0)
        >>> x = jnp.array([1.0, 2.0])
        >>> print(jax.grad(lambda y: solve(x, y)[0])(3 * x))
        [0.2 0.4]
    """
    if "dtype" in options:
        raise TypeError("solver takes no dtype: it runs in the precision that JAX is set to.")
    settings = read_options(FitOptions, options, "solver")
    max_steps = check_common(settings)
    first: Any
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(start)):
        parameters, first = read_traced(start, model, "start")
        known = np.full(first.shape, np.nan)
    else:
        parameters, known = read_start(start, model)
        first = known
    parameters, box = constrain(parameters, known, settings.bounds, settings.fixed)
    cube = extra_starts(settings.starts, len(parameters.free), settings.seed)

    @in_users_trace()
    def solve(x: Any, y: Any) -> tuple[Any, Array]:
        with own_precision(model):
            return solved(x, y)

    def solved(x: Any, y: Any) -> tuple[Any, Array]:
        check_labels(x, y, settings)
        omit = settings.nan_policy == "omit" or any(map(has_mask, jax.tree.leaves((x, y))))
        vector = jnp.array(first, float)
        x = jax.tree.map(inexact, x if _is_traced(x) else as_tree(x, "x"))
        y = inexact(y if _is_traced(y) else as_tree(y, "y"))
        bound = bind_traced(model, parameters, x, vector, wanted=y.shape)
        check_output(bound, y.shape, jnp.iscomplexobj(y))
        if omit:
            x, y = _omit_inputs(x, y, bound.traits.reads)
        noise, _ = read_noise(y, None, None, *settings[:4])
        noise, limits = jax.tree.map(jnp.array, (noise, box))
        vector = nan_if_out_of_range(bound, x, vector, noise.kept(y))
        problem = LeastSquares(bound, x, y, noise, vector, limits, omit, detailed=False)
        theta, status = _implicit(problem, cube, max_steps)
        return parameters.unpack(bound.merged(vector, theta)), status

    return solve


def _implicit(problem: LeastSquares, cube: Any, max_steps: int) -> tuple[Array, Array]:
    """Solve, and differentiate the equations that hold at the solution."""
    p, equations = len(problem.model.parameters.free), functools.partial(_equations, problem)

    def find(_: Any, guess: Array) -> tuple[Array, Array]:
        solution = solve_from_starts(problem, cube, Effort(jnp.int32(max_steps)))
        levels = jnp.atleast_1d(solution.details.sigma)[: problem.level_count]
        return jnp.concatenate([solution.theta, levels]), solution.status.astype(guess.dtype)

    # With trivial equations, this keeps derivatives out of the loop, closed-over values included.
    guess = jnp.zeros(p + problem.level_count, problem.start.dtype)
    found, status = lax.custom_root(lambda z: z, guess, find, lambda _, v: v, has_aux=True)

    def solve_linear(apply: Callable[[Array], Array], vector: Array) -> Array:
        unit = jnp.eye(len(vector), dtype=vector.dtype)
        columns = jax.vmap(apply)(unit) if _has_forward_mode(problem) else jnp.nan * unit
        broken = ~jnp.isfinite(columns).all()
        columns = replace_if(broken, lambda: _differenced(problem, found), columns)
        return jnp.linalg.solve(columns.T, vector)

    point = lax.custom_root(equations, found, lambda _, point: point, solve_linear)
    return point[:p], status.astype(jnp.int32)


def _equations(problem: LeastSquares, point: Array) -> Array:
    """Zero at a solution, which is the free parameters followed by any estimated noise levels."""
    p = len(problem.model.parameters.free)
    theta, levels = point[:p], point[p:] if problem.level_count else None
    curve = _curve(problem, theta)
    weighting = Weighting(reweighting.weights_at(problem, curve.fitted), levels, jnp.bool_(True))
    white = problem.whitener(weighting)
    residuals = white(curve.fitted - jnp.nan_to_num(problem.y.ravel()))
    if problem.noise.form.loss != "squares":
        residuals = residuals * reweighting.robust_terms(problem, residuals, weighting)[1]
    gradient = white(curve.columns) @ residuals
    if _has_forward_mode(problem) and kinks.may_have_kinks(problem):
        gradient = kinks.along_kinks(problem, white, theta, curve, gradient)
    if problem.bounds is not None:
        low, high = problem.bounds
        gradient = jnp.where(
            theta <= low, theta - low, jnp.where(theta >= high, theta - high, gradient)
        )
    if levels is None:
        return gradient
    return jnp.concatenate(
        [gradient, levels - reweighting.refresh(problem, curve, weighting).levels]
    )


def _curve(problem: LeastSquares, theta: Array) -> Curve:
    """The curve, in a form that can be differentiated once more."""
    if _has_forward_mode(problem):
        return problem.curve(theta)

    def fitted(theta: Array) -> Array:
        return problem.flat(problem.model(problem.x, problem.model.merged(problem.start, theta)))

    value = fitted(theta)
    rough = central(fitted, theta, difference_steps(theta, value, jnp.zeros_like(theta)))
    return Curve(value, central(fitted, theta, difference_steps(theta, value, rough)))


def _differenced(problem: LeastSquares, point: Array) -> Array:
    """The derivatives of the equations, where JAX has none or gives 0 × ∞."""
    p = len(problem.model.parameters.free)
    curve = _curve(problem, point[:p])
    steps = jnp.concatenate(
        [
            difference_steps(point[:p], curve.fitted, curve.columns),
            jnp.finfo(point.dtype).eps ** (1 / 3) * point[p:],
        ]
    )
    columns = central(functools.partial(_equations, problem), point, steps)
    if problem.bounds is None:
        return columns
    # A step off a bound changes which equation holds, so those rows are written out.
    held = jnp.pad(
        (point[:p] <= problem.bounds[0]) | (point[:p] >= problem.bounds[1]), (0, len(point) - p)
    )
    return jnp.where(held, jnp.eye(len(point), dtype=point.dtype), columns)


def _has_forward_mode(problem: LeastSquares) -> bool:
    return problem.model.traits.columns is forward_columns


def _omit_inputs(x: Any, y: Array, reads: tuple[bool, ...]) -> tuple[Any, Array]:
    """`x` with its gaps filled, and `y` without the elements that they take with them."""
    leaves, structure = jax.tree.flatten(x)
    for i in np.flatnonzero(reads):
        gaps = ~jnp.isfinite(leaves[i])
        lost = on_y(gaps, y.shape)
        if lost is not None:
            leaves[i], y = filled(leaves[i], gaps), jnp.where(lost, jnp.nan, y)
    return jax.tree.unflatten(structure, leaves), y


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
