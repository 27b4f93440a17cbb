"""A fit as a differentiable function of its data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.problem.arrays import as_tree, inexact
from jaxcal.problem.bounds import constrain
from jaxcal.problem.fitting import FitOptions, check_common, check_output, read_options
from jaxcal.problem.least_squares import LeastSquares, Weighting
from jaxcal.problem.model import bind_traced
from jaxcal.problem.noise import read_noise
from jaxcal.problem.parameters import read_start, read_traced
from jaxcal.problem.starts import scatter, solve_from_starts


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
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(start)):
        parameters, first = read_traced(start, model, "start")
        known = np.full(first.shape, np.nan)
    else:
        parameters, known = read_start(start, model)
        first = known
    parameters, box = constrain(parameters, known, settings.bounds, settings.fixed)
    cube = scatter(settings.starts, len(parameters.free), settings.seed)

    def solve(x: Any, y: Any) -> tuple[Any, Array]:
        vector = jnp.array(first, float)
        x = jax.tree.map(inexact, x if _is_traced(x) else as_tree(x, "x"))
        y = inexact(y if _is_traced(y) else as_tree(y, "y"))
        bound = bind_traced(model, parameters, x, vector)
        check_output(bound, y.shape, jnp.iscomplexobj(y))
        noise, _ = read_noise(y, None, None, *settings[:4])
        noise, limits = jax.tree.map(jnp.array, (noise, box))
        problem = LeastSquares(
            bound, x, y, noise, vector, limits, settings.nan_policy == "omit", detailed=False
        )
        theta, status = _implicit(problem, cube, max_steps)
        return parameters.unpack(bound.merged(vector, theta)), status

    return solve


def _implicit(problem: LeastSquares, cube: Any, max_steps: int) -> tuple[Array, Array]:
    """Solve, and differentiate the equations that hold at the solution."""
    model, p = problem.model, len(problem.model.parameters.free)

    def find(_: Any, guess: Array) -> tuple[Array, Array]:
        solution = solve_from_starts(problem, cube, jnp.int32(max_steps))
        levels = jnp.atleast_1d(solution.details.sigma)[: problem.level_count]
        return jnp.concatenate([solution.theta, levels]), solution.status.astype(guess.dtype)

    def equations(point: Array) -> Array:
        theta, levels = point[:p], point[p:] if problem.level_count else None

        def fitted(theta: Array) -> Array:
            return problem.flat(model(problem.x, model.merged(problem.start, theta)))

        values, pullback = jax.vjp(fitted, theta)
        weighting = Weighting(problem.weights_at(values), levels, jnp.bool_(True))
        white = problem.whitener(weighting)

        def loss(values: Array) -> Array:
            residuals = white(values - jnp.nan_to_num(problem.y.ravel()))
            if problem.noise.form.loss == "squares":
                return residuals @ residuals / 2
            return problem.robust_terms(residuals, weighting)[0].sum()

        (gradient,) = pullback(jax.grad(loss)(values))
        if problem.bounds is not None:
            low, high = problem.bounds
            gradient = jnp.where(
                theta <= low, theta - low, jnp.where(theta >= high, theta - high, gradient)
            )
        if levels is None:
            return gradient
        return jnp.concatenate(
            [gradient, levels - problem.refresh(problem.curve(theta), weighting).levels]
        )

    def solve_linear(apply: Callable[[Array], Array], vector: Array) -> Array:
        return jnp.linalg.solve(
            jax.vmap(apply, out_axes=1)(jnp.eye(len(vector), dtype=vector.dtype)), vector
        )

    guess = jnp.zeros(p + problem.level_count, problem.start.dtype)
    point, status = lax.custom_root(equations, guess, find, solve_linear, has_aux=True)
    return point[:p], status.astype(jnp.int32)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
