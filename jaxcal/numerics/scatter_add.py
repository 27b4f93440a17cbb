"""Adding many small windows into one table, in the way that suits the device."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics import layout
from jaxcal.numerics.namespace import AnyArray, in_numpy


def sum_windows(corners: Array, windows: Array, shape: tuple[int, ...]) -> AnyArray:
    """A table with each window added at its corner, which has an index for the first axes.

    Every window must lie inside. A GPU adds them at once, and those for one cell queue for it. So
    neighbours go to separate copies of the table, which are summed at the end.
    """
    size, d = corners.shape
    if in_numpy((corners, windows)):
        places = window_places(corners, windows.shape[1], shape)
        return np.bincount(places.ravel(), windows.ravel(), math.prod(shape)).reshape(shape)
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


def window_places(corners: AnyArray, width: int, shape: tuple[int, ...]) -> AnyArray:
    """In NumPy: where each cubic window's cells lie in the flattened table."""
    nodes = np.ravel_multi_index(tuple(np.indices(len(shape) * [width])), shape).ravel()
    return np.ravel_multi_index(tuple(corners.T), shape)[:, None] + nodes


def copies_for(windows: int, cells: tuple[int, ...]) -> int:
    return max(1, min(layout.current().table_copies, windows // (4 * math.prod(cells))))
