"""One formula for NumPy on the host and for JAX in compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

T = TypeVar("T")
_NUMPY = (np.ndarray, np.generic)

AnyArray: TypeAlias = Any  # NumPy's on the host, and JAX's in compiled code
PyTree: TypeAlias = Any  # nested containers of arrays


def namespace(*arrays: object) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    for array in arrays:
        # The first test is the quicker.
        if not isinstance(array, _NUMPY) and isinstance(array, jax.Array):
            return jnp
    return np


def special(*arrays: object) -> Any:
    """The special functions that go with `namespace`."""
    return scipy.special if namespace(*arrays) is np else jax.scipy.special


def in_numpy(tree: PyTree) -> bool:
    """Whether none of the leaves is JAX's."""
    return namespace(*jax.tree.leaves(tree)) is np


def stop_gradient(tree: T) -> T:
    return tree if in_numpy(tree) else lax.stop_gradient(tree)


def cummax(vector: AnyArray) -> AnyArray:
    return np.maximum.accumulate(vector) if in_numpy(vector) else lax.cummax(vector)


def with_rows(array: AnyArray, rows: AnyArray, values: AnyArray) -> AnyArray:
    """A copy of `array`, with `values` in these rows."""
    if not in_numpy((array, rows, values)):
        return jnp.asarray(array).at[rows].set(values)
    copy = array.copy()
    copy[rows] = values
    return copy


def segment_sum(values: AnyArray, segments: AnyArray, count: int) -> AnyArray:
    """For each of `count` segments, the sum of the rows of `values` that have its number."""
    if namespace(values, segments) is jnp:
        return jax.ops.segment_sum(values, segments, count)
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, segments, values)
    return sums


def cond(condition: AnyArray, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if in_numpy(condition):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def while_loop(goes_on: Callable[[T], AnyArray], advance: Callable[[T], T], state: T) -> T:
    if not in_numpy(state):
        return lax.while_loop(goes_on, advance, state)
    while goes_on(state):
        state = advance(state)
    return state


def vmap(function: Callable[..., T], in_axes: int | tuple[int | None, ...] = 0) -> Callable[..., T]:
    """`jax.vmap`. In NumPy it is a loop, which suits only a short axis."""

    def mapped(*arguments: PyTree) -> T:
        if not in_numpy(arguments):
            return jax.vmap(function, in_axes)(*arguments)
        axes = (in_axes,) * len(arguments) if isinstance(in_axes, int) else in_axes
        pairs = list(zip(arguments, axes, strict=True))
        mapped_tree, mapped_axis = next(pair for pair in pairs if pair[1] is not None)
        size = jax.tree.leaves(mapped_tree)[0].shape[mapped_axis]
        results = [function(*(_part(tree, i, axis) for tree, axis in pairs)) for i in range(size)]
        return jax.tree.map(lambda *parts: namespace(*parts).stack(parts), *results)

    return mapped


def _part(tree: T, index: int, axis: int | None) -> T:
    return tree if axis is None else jax.tree.map(lambda leaf: leaf.take(index, axis), tree)
