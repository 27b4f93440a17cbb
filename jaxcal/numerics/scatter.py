"""Adding many small windows into one table, in the way that suits the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics import layout
from jaxcal.numerics.kernels import as_kernel


def sum_windows(corners: Array, windows: Array, shape: tuple[int, ...]) -> Array:
    """A table with each window added at its corner, which has an index for the first axes.

    Every window must lie inside. A GPU adds them at once, and those for one cell queue for it. So
    neighbours go to separate copies of the table, which are summed at the end.
    """
    size, d = corners.shape
    copies = copies_for(size, shape[:d])
    if copies > 1:
        shifts = shape[0] * (jnp.arange(size, dtype=corners.dtype) % copies)
        corners = jnp.column_stack([corners[:, 0] + shifts, corners[:, 1:]])
    table = lax.scatter_add(
        jnp.zeros((copies * shape[0], *shape[1:]), windows.dtype),
        corners,
        windows,
        lax.ScatterDimensionNumbers(tuple(range(1, windows.ndim)), (), tuple(range(d))),
        mode="promise_in_bounds",
    )
    return table if copies == 1 else table.reshape(copies, *shape).sum(axis=0)


def sum_in_turn(starts: Array, window: Callable[..., Array], parts: Any, length: int) -> Array:
    """As `sum_windows` for a vector, with each window made from its `parts` as it is added.

    Where `kernels` are available, that takes half as long as storing them first.
    """

    def add(table: Array, item: Any) -> tuple[Array, None]:
        start, new = item[0], window(*item[1])
        old = lax.dynamic_slice(table, [start], new.shape, allow_negative_indices=False)
        return lax.dynamic_update_slice(
            table, old + new, [start], allow_negative_indices=False
        ), None

    dtype = jnp.result_type(*jax.tree.leaves(parts))
    return as_kernel(
        lambda *items: lax.scan(add, jnp.zeros(length, dtype), items)[0], starts, parts
    )


def copies_for(windows: int, cells: tuple[int, ...]) -> int:
    return max(1, min(layout.current().table_copies, windows // (4 * math.prod(cells))))
