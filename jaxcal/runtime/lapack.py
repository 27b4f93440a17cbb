"""A guard against a deadlock in jaxlib's calls to LAPACK.

jaxlib divides a large stack of matrices among XLA's threads, and waits for them on one of those
same threads. If every thread does so at once, none is left to do the work. A small stack is not
divided, so large ones are passed a few matrices at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
from jax import Array, lax

from jaxcal.numerics.jaxprs import Equation
from jaxcal.numerics.namespace import PyTree

_ROUTINES = frozenset(
    {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
    | {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal"}
)
_MAX_WORK = 2000  # rows × columns × the longer side, over a stack: a hundredth of jaxlib's limit


def in_small_stacks(equation: Equation) -> Callable[..., PyTree] | None:
    """A safe function to run in place of this operation, or None if it is safe already."""
    if equation.primitive.name not in _ROUTINES:
        return None
    shapes = [variable.aval.shape for variable in equation.invars]
    stack = shapes[0][:-2]
    matrices = [shape[len(stack) :] for shape in shapes]
    work = max(math.prod(shape) * max(shape) for shape in matrices)
    batch_size = max(1, _MAX_WORK // max(work, 1))
    if math.prod(stack) <= batch_size:
        return None

    def replacement(*operands: Array) -> PyTree:
        results = lax.map(
            lambda parts: equation.primitive.bind(*parts, **equation.params),
            [array.reshape(math.prod(stack), *array.shape[len(stack) :]) for array in operands],
            batch_size=batch_size,
        )
        return jax.tree.map(lambda result: result.reshape(*stack, *result.shape[1:]), results)

    return replacement
