"""Samples as masses on a regular grid, smooth in the samples, in time linear in their number."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

SPLINE_VARIANCE = 1 / 3  # in cells²: how much spreading a sample blurs it
# Row k: the coefficient of offset**k in the cubic B-spline's weight on each of four nodes.
_SPLINE = ((1, 4, 1, 0), (-3, 0, 3, 0), (3, -6, 3, 0), (-1, 3, -3, 1))


def spread(positions: Array, weights: Array, cells: int) -> Array:
    """Spread weighted samples, of shape (size, d) and in units of cells, with a cubic B-spline.

    Samples beyond the grid pile up on the three outermost nodes.
    """
    return spread_by_group(positions, weights, cells, 0, 1)[0]


def spread_by_group(
    positions: Array, weights: Array, cells: int, group: Array | int, groups: int
) -> Array:
    """As `spread`, on a grid for each group."""
    size, d = positions.shape
    positions = jnp.clip(positions, 1, cells - 2)
    corner = jnp.clip(jnp.floor(positions), 1, cells - 3)
    offset, power = (positions - corner)[..., None], jnp.arange(4)
    powers = jnp.where(power % 2 == 1, offset, 1) * jnp.where(power >= 2, offset**2, 1)
    corner = jnp.clip(corner.astype(jnp.int32), 1, cells - 3) - 1  # a NaN must stay in bounds too
    rows, index = weights[:, None] * powers[:, 0], group * (cells - 3) + corner[:, 0]
    for axis in range(1, d):
        rows = (rows[:, :, None] * powers[:, axis, None]).reshape(size, -1)
        index = index * (cells - 3) + corner[:, axis]
    # One scatter of each sample's moments is far cheaper than one for each node.
    table = jnp.zeros((groups * (cells - 3) ** d, 4**d), rows.dtype)
    table = (
        table.at[index]
        .add(rows, mode="promise_in_bounds")
        .reshape((groups,) + (cells - 3,) * d + (4,) * d)
    )
    for axis in reversed(range(d)):
        nodes = table @ (jnp.array(_SPLINE, table.dtype) / 6)
        table = sum(_pad(nodes[..., k], 1 + axis, k, 3 - k) for k in range(4))  # type: ignore[assignment]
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
