"""Swapping the operations that XLA runs badly on a CPU for equivalents that it runs well.

This edits a finished trace, whose derivatives are already taken, so it needs no rules for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics import elementary
from jaxcal.numerics.jaxprs import operations, within

_VECTORISED: dict[str, Any] = {"pow": elementary.power}
if jax.__version_info__ < (0, 12):
    _VECTORISED |= {"sin": elementary.sin, "cos": elementary.cos, "log": elementary.log}
_FEWEST = 32  # numbers: with fewer, the longer compilation does not pay

# jaxlib deals a stack of matrices to XLA's threads, and waits for them on one of those very
# threads. If all of them do that at once, they wait for ever. A small stack is not dealt.
_LAPACK = frozenset(
    {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
    | {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal"}
)
_SMALL_SOLVE = 2**17  # multiplications
_SMALL_STACK = 2000  # rows × columns × the longer side, in all: a hundredth of jaxlib's limit


def needs_swaps(equations: Sequence[Any]) -> bool:
    return any(map(_substitute, operations(equations)))


def swapped(jaxpr: Any) -> Any:
    return jaxpr.replace(eqns=[_swap(e) if needs_swaps([e]) else e for e in jaxpr.eqns])


def _swap(equation: Any) -> Any:
    function = _substitute(equation)
    if function is None:
        return within(equation, swapped)
    (call,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _substitute(equation: Any) -> Callable[..., Any] | None:
    name = equation.primitive.name
    if name in _VECTORISED:
        double = all(variable.aval.dtype == np.float64 for variable in equation.invars)
        return _VECTORISED[name] if double and equation.outvars[0].aval.size >= _FEWEST else None
    if name == "triangular_solve" and _is_small_solve(equation):
        return functools.partial(_solve_by_rows, equation.params)
    if name in _LAPACK:
        stack = equation.invars[0].aval.shape[:-2]
        matrices = [variable.aval.shape[len(stack) :] for variable in equation.invars]
        work = max(math.prod(shape) * max(shape) for shape in matrices)
        height = max(1, _SMALL_STACK // max(work, 1))
        if math.prod(stack) > height:
            return functools.partial(_in_small_stacks, equation, stack, height)
    return None


def _is_small_solve(equation: Any) -> bool:
    matrix, sides = (variable.aval for variable in equation.invars)
    ordinary = equation.params["left_side"] and not equation.params["unit_diagonal"]
    small = matrix.ndim == 2 and 0 < matrix.shape[0] * sides.size <= _SMALL_SOLVE
    return ordinary and small and matrix.dtype.kind == "f" and sides.shape[1] < matrix.shape[0]


def _solve_by_rows(params: dict[str, Any], matrix: Array, sides: Array) -> Array:
    """A triangular solve as a loop, which unlike a call to LAPACK can be part of a kernel."""
    size, forward = len(matrix), params["lower"] != params["transpose_a"]
    matrix, places = matrix.T if params["transpose_a"] else matrix, np.arange(size)

    def solve_one(step: Array, unknowns: Array) -> Array:
        place = step if forward else size - 1 - step
        solved = places < place if forward else places > place
        rest = jnp.where(solved, matrix[place] * unknowns, 0).sum(axis=1)
        value = (unknowns[:, place] - rest) / matrix[place, place]
        return lax.dynamic_update_index_in_dim(unknowns, value, place, 1)

    return lax.fori_loop(0, size, solve_one, sides.T).T


def _in_small_stacks(equation: Any, stack: tuple[int, ...], height: int, *operands: Array) -> Any:
    results = lax.map(
        lambda matrices: equation.primitive.bind(*matrices, **equation.params),
        [operand.reshape(math.prod(stack), *operand.shape[len(stack) :]) for operand in operands],
        batch_size=height,
    )
    return jax.tree.map(lambda result: result.reshape(*stack, *result.shape[1:]), results)
