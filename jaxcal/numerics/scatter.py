"""Adding many rows into few cells, in the way that suits the device."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

_MOST_COPIES = 256


def sum_by_cell(index: Array, rows: Array, cells: int) -> Array:
    """The sum of the rows that fall in each cell. Every index must be in range.

    A GPU adds rows at once, and those for one cell queue for it. So neighbouring rows go to
    separate copies of the table, which are summed at the end.
    """
    copies = copies_for(len(rows), cells)
    if copies > 1:
        index = index + cells * (jnp.arange(len(rows), dtype=index.dtype) % copies)
    table = jnp.zeros((copies * cells, *rows.shape[1:]), rows.dtype)
    table = table.at[index].add(rows, mode="promise_in_bounds")
    return table if copies == 1 else table.reshape(copies, cells, *rows.shape[1:]).sum(axis=0)


def copies_for(rows: int, cells: int) -> int:
    return 1 if jax.default_backend() == "cpu" else max(1, min(_MOST_COPIES, rows // (4 * cells)))
