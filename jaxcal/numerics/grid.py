"""Samples as masses on a regular grid, smooth in the samples, in time linear in their number."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.scatter import sum_by_cell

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
    index, moments = _moments(positions, weights, cells)
    index = index + group * (cells - 3) ** positions.shape[1]
    return _collect(index, moments[:, None], cells, positions.shape[1], groups)[0]


def spread_linearised(positions: Array, moves: Array, weights: Array, cells: int) -> Array:
    """One grid's masses, followed by their derivative along each of `moves` (size, p, d).

    Differentiating `spread` gives the same, but with a scatter and a transpose for each.
    """
    moments, along, index = jax.linearize(
        lambda positions: _moments(positions, weights, cells)[::-1], positions, has_aux=True
    )
    rows = jnp.concatenate([moments[:, None], jax.vmap(along, 1, 1)(moves)], axis=1)
    return _collect(index, rows, cells, positions.shape[1], 1)[:, 0]


def _moments(positions: Array, weights: Array, cells: int) -> tuple[Array, Array]:
    """Each sample's cell, and the weighted powers of its offset there: (size, 4**d)."""
    size, d = positions.shape
    positions = jnp.clip(positions, 1, cells - 2)
    corner = jnp.minimum(jnp.floor(positions), cells - 3)
    offset, power = (positions - corner)[..., None], jnp.arange(4)
    powers = jnp.where(power % 2 == 1, offset, 1) * jnp.where(power >= 2, offset**2, 1)
    corner = jnp.clip(corner.astype(jnp.int32), 1, cells - 3) - 1  # a NaN must stay in bounds too
    moments, index = weights[:, None] * powers[:, 0], corner[:, 0]
    for axis in range(1, d):
        moments = (moments[:, :, None] * powers[:, axis, None]).reshape(size, -1)
        index = index * (cells - 3) + corner[:, axis]
    return index, moments


def _collect(index: Array, rows: Array, cells: int, d: int, groups: int) -> Array:
    """From rows of moments (size, k, 4**d) to masses (k, groups, cells, ...)."""
    # One scatter of each sample's moments is far cheaper than one for each node.
    table = sum_by_cell(index, rows, groups * (cells - 3) ** d)
    table = table.swapaxes(0, 1).reshape((-1, groups) + (cells - 3,) * d + (4,) * d)
    for axis in reversed(range(2, 2 + d)):
        nodes = table @ (jnp.array(_SPLINE, table.dtype) / 6)
        first, *rest = (_pad(nodes[..., k], axis, k, 3 - k) for k in range(4))
        table = sum(rest, first)
    return table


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
