"""A fit as a differentiable function of its data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_tree, has_mask, inexact, is_traced
from jaxcal.core.bounds import constrain
from jaxcal.core.observations import filled, on_y
from jaxcal.core.options import read_options
from jaxcal.core.parameters import read_start, read_traced
from jaxcal.fitting.build import build_problem, check_labels, check_output
from jaxcal.fitting.implicit import solve_implicitly
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.read_family import Data
from jaxcal.fitting.read_input_noise import couples_points
from jaxcal.numerics.namespace import PyTree, in_numpy
from jaxcal.numerics.settings import in_users_trace
from jaxcal.runtime.binding import bind, own_precision
from jaxcal.runtime.indices import nan_if_out_of_range
from jaxcal.solve.starts import extra_starts


def solver(
    model: Callable[..., Any], start: PyTree, **options: Any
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
    first: Any
    if is_traced(start):
        parameters, first = read_traced(start, model, "start")
        known = np.full(first.shape, np.nan)
    else:
        parameters, known = read_start(start, model)
        first = known
    parameters, box = constrain(parameters, known, settings.bounds, settings.fixed, settings.names)
    cube = extra_starts(settings.starts, len(parameters.free), settings.seed)

    @in_users_trace()
    def solve(x: PyTree, y: ArrayLike) -> tuple[Any, Array]:
        with own_precision(model):
            return solved(x, y)

    def solved(x: PyTree, y: ArrayLike) -> tuple[Any, Array]:
        check_labels(x, y, settings)
        omit = settings.nan_policy == "omit" or any(map(has_mask, jax.tree.leaves((x, y))))
        vector = jnp.array(first, float)
        x = jax.tree.map(inexact, as_tree(x, "x") if in_numpy(x) else x)
        y = inexact(as_tree(y, "y") if in_numpy(y) else y)
        bound = bind(model, parameters, x, vector, None, wanted=y.shape)
        check_output(bound, y.shape, jnp.iscomplexobj(y))
        if omit:
            x, y = _omit_inputs(x, y, bound.traits.reads)
        problem, _ = build_problem(bound, x, Data(y), vector, box, settings)
        problem = jax.tree.map(jnp.array, problem)
        vector = nan_if_out_of_range(bound, x, vector, problem.family.weights.kept(y))
        if problem.input_noise is not None:
            is_coupled = couples_points(problem.input_noise, bound, x, vector)
            vector = jnp.where(is_coupled, jnp.nan, vector)
        problem = dataclasses.replace(problem, start=vector, omit=omit, detailed=False, errors=None)
        theta, status = solve_implicitly(problem, cube, settings.step_limit)
        return parameters.unpack(bound.merged(vector, theta)), status

    return solve


def _omit_inputs(x: PyTree, y: Array, reads: tuple[bool, ...]) -> tuple[Any, Array]:
    """`x` with its gaps filled, and `y` without the elements that they take with them."""
    leaves, structure = jax.tree.flatten(x)
    for i in np.flatnonzero(reads):
        gaps = ~jnp.isfinite(leaves[i])
        lost = on_y(gaps, y.shape)
        if lost is not None:
            leaves[i], y = filled(leaves[i], gaps), jnp.where(lost, jnp.nan, y)
    return jax.tree.unflatten(structure, leaves), y
