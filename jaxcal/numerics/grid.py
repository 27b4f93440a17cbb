"""Samples as masses on a regular grid, smooth in the samples, in time linear in their number."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.scatter import sum_by_cell

_FEW = 12  # fewer factors than this are written out
SPLINE_VARIANCE = 1 / 3  # in cells²: how much spreading a sample blurs it
# Row k: the coefficient of offset**k in the cubic B-spline's weight on each of four nodes.
_SPLINE = ((1, 4, 1, 0), (-3, 0, 3, 0), (3, -6, 3, 0), (-1, 3, -3, 1))


def spread(
    positions: Array, weights: Array, cells: int, group: Array | int = 0, groups: int = 1
) -> Array:
    """Spread weighted samples, of shape (size, d) and in units of cells, with a cubic B-spline.

    Each of `groups` has its own grid, on the first axis. Samples beyond the grid pile up on the
    three outermost nodes.
    """
    index, offsets, _ = _locate(positions, cells)
    index = index + group * (cells - 3) ** positions.shape[1]
    return _masses(_moments(index, offsets, [weights], cells, groups)[0])


def spread_linearised(positions: Array, moves: Array, weights: Array, cells: int) -> Array:
    """One grid's masses, followed by their derivative along each of `moves` (p, size, d).

    Differentiating `spread` gives the same, but with a scatter and a transpose for each.
    """
    p, size, d = moves.shape
    index, offsets, inside = _locate(positions, cells)
    moves = jnp.where(inside, moves * weights[:, None], 0).swapaxes(1, 2).reshape(p * d, size)
    moments = _moments(
        index,
        offsets,
        [weights, *moves] if p * d < _FEW else jnp.vstack([weights, moves]),
        cells,
        1,
    )[:, 0]
    # The derivative of a moment is a multiple of the one below it.
    lower = jnp.diag(jnp.arange(1, 4, dtype=moments.dtype), 1)
    changes = [
        jnp.moveaxis(jnp.moveaxis(moments[1 + axis :: d], axis - d, -1) @ lower, -1, axis - d)
        for axis in range(d)
    ]
    return _masses(jnp.concatenate([moments[:1], sum(changes[1:], changes[0])]))


def _locate(positions: Array, cells: int) -> tuple[Array, Array, Array]:
    """Each sample's cell, its offset there, and whether it is on the grid."""
    inside = (positions >= 1) & (positions <= cells - 2)
    # A NaN goes to the edge too, so that every index is in range.
    positions = jnp.where(inside, positions, jnp.where(positions > 1, cells - 2, 1))
    corner = jnp.minimum(jnp.floor(positions), cells - 3)
    index: Any = 0
    for axis in corner.astype(jnp.int32).T:
        index = index * (cells - 3) + axis - 1
    return index, positions - corner, inside


def _moments(index: Array, offsets: Array, factors: Any, cells: int, groups: int) -> Array:
    """For each of `factors`, its sum times the offsets' powers: (k, groups, cells…, powers…)."""
    d = offsets.shape[1]
    # Rows are built by selecting on the column's number: XLA vectorises that, but not a stack.
    column = jnp.arange(len(factors) * 4**d)
    if isinstance(factors, list):
        rows = factors[0][:, None]
        for k, factor in enumerate(factors[1:], start=1):
            rows = jnp.where(column >> 2 * d == k, factor[:, None], rows)
    else:
        rows = jnp.repeat(factors.T, 4**d, axis=1)
    for axis, offset in enumerate(offsets.T[..., None]):
        power = column >> 2 * (d - 1 - axis)
        rows = rows * jnp.where(power & 1, offset, 1) * jnp.where(power & 2, offset**2, 1)
    # One scatter of each sample's moments is far cheaper than one for each node.
    table = sum_by_cell(index, rows, groups * (cells - 3) ** d)
    table = table.reshape(len(table), -1, 4**d).swapaxes(0, 1)
    return table.reshape((-1, groups) + (cells - 3,) * d + (4,) * d)


def _masses(moments: Array) -> Array:
    """From moments (k, cells…, powers…) to the masses on the nodes (k, cells…)."""
    for axis in range(moments.ndim // 2, 0, -1):
        powers = jnp.unstack(moments, axis=-1)
        nodes: Any = [
            sum(c[k] / 6 * power for c, power in zip(_SPLINE, powers, strict=True))
            for k in range(4)
        ]
        first, *rest = (_pad(node, axis, k, 3 - k) for k, node in enumerate(nodes))
        moments = sum(rest, first)
    return moments


def without_overflow(masses: Array) -> Array:
    """The masses without those of the samples beyond the grid."""
    for axis, cells in enumerate(masses.shape):
        masses = _pad(lax.slice_in_dim(masses, 3, cells - 3, axis=axis), axis, 3, 3)
    return masses


def blur(masses: Array, widths: Array, reach: int) -> Array:
    """Convolve spread masses, so that each sample becomes a Gaussian of `widths` cells."""
    taps = jnp.arange(-reach, reach + 1)
    for axis in range(masses.ndim):
        kernel = jnp.exp(-(taps**2) / (2 * (widths[axis] ** 2 - SPLINE_VARIANCE)))
        masses = _convolve(masses, kernel / kernel.sum(), axis)
    return masses


def sharpen(masses: Array) -> Array:
    """Undo the spline's blur, to fourth order in the width of a cell."""
    for axis in range(masses.ndim):
        masses = _convolve(masses, jnp.array([-1, 8, -1], masses.dtype) / 6, axis)
    return masses


def _convolve(masses: Array, kernel: Array, axis: int) -> Array:
    # Each stretch of cells depends on itself and its two neighbours: one small matrix product.
    reach, cells = len(kernel) // 2, masses.shape[axis]
    stretch = max(reach, 16)
    assert cells % stretch == 0
    lag = jnp.arange(3 * stretch)[:, None] - jnp.arange(stretch) - stretch
    band = jnp.where(jnp.abs(lag) <= reach, kernel[jnp.clip(lag + reach, 0, 2 * reach)], 0)
    rows = jnp.moveaxis(masses, axis, -1)
    rows = _pad(rows.reshape(*rows.shape[:-1], -1, stretch), masses.ndim - 1, 1, 1)
    windows = jnp.concatenate([rows[..., :-2, :], rows[..., 1:-1, :], rows[..., 2:, :]], axis=-1)
    return jnp.moveaxis((windows @ band).reshape(*rows.shape[:-2], cells), -1, axis)


def _pad(array: Array, axis: int, before: int, after: int) -> Array:
    return jnp.pad(array, [(before, after) if i == axis else (0, 0) for i in range(array.ndim)])
