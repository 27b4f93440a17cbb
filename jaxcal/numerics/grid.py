"""Samples as masses on a regular grid, smooth in the samples, in time linear in their number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcal.numerics import layout
from jaxcal.numerics.elementary import polynomial
from jaxcal.numerics.lanes import with_lanes
from jaxcal.numerics.namespace import AnyArray, in_numpy, namespace
from jaxcal.numerics.scatter_add import sum_windows, window_places

_FEW = 12  # fewer factors than this are written out
SPLINE_VARIANCE = 1 / 3  # in cells²: how much spreading a sample blurs it
# Row k: the coefficient of offset**k in the cubic B-spline's weight on each of four nodes.
_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_SLOPE = np.diag([1, 2, 3], 1) @ _SPLINE


def spread(
    positions: Array, weights: Array, cells: int, group: Array | int = 0, groups: int = 1
) -> Array:
    """Spread weighted samples, of shape (size, d) and in units of cells, with a cubic B-spline.

    Each of `groups` has its own grid, on the first axis. Samples beyond the grid pile up on the
    three outermost nodes.
    """
    size, d = positions.shape
    corners, offsets, _ = _locate(positions, cells)
    if groups > 1:
        corners = namespace(positions).column_stack([corners[:, 0] + group * cells, corners[:, 1:]])
    windows = _windows(offsets.T, weights).reshape(size, *[4] * d)
    masses = sum_windows(corners, windows, (groups * cells, *[cells] * (d - 1)))
    return masses.reshape(groups, *[cells] * d)


def spread_linearised(positions: Array, moves: Array, weights: Array, cells: int) -> Array:
    """One grid's masses, followed by their derivative along each of `moves` (p, size, d).

    Differentiating `spread` gives the same, but with a scatter for each.
    """
    corners, offsets, inside = _locate(_stored(positions), cells)
    moves = jnp.where(inside, moves * weights[:, None], 0).swapaxes(1, 2)
    if layout.current().side_by_side:
        return _interleaved(cells, 1)(corners, offsets, weights, moves)[0]
    return _on_grids(cells, 1, corners, offsets, weights, moves)[0]


def _on_grids(
    cells: int, grids: int, corners: Array, offsets: Array, weights: Array, moves: Array
) -> Array:
    """Masses and derivatives (grids, p + 1, cells…). The corners' first axis runs through all grids."""
    p, d, size = moves.shape
    # The mass and its derivatives lie side by side, so a window's last axis is one run.
    windows = _windows(offsets.T, weights, moves).reshape(size, *[4] * (d - 1), -1)
    stride = [1] * (d - 1) + [p + 1]
    shape = np.multiply([grids * cells, *[cells] * (d - 1)], stride).tolist()
    table = sum_windows(corners * jnp.array(stride, corners.dtype), windows, tuple(shape))
    return jnp.moveaxis(table.reshape(grids, *[cells] * d, p + 1), -1, 1)


def _interleaved(cells: int, grids: int) -> Callable[..., Array]:
    """`_on_grids`, which under `vmap` takes a sample from each lane in turn.

    A GPU adds neighbouring samples at once, and those for one cell of one grid would queue for it.
    """
    function = custom_vmap(functools.partial(_on_grids, cells, grids))

    @function.def_vmap
    def rule(lanes: int, batched: list[bool], *samples: Array) -> tuple[Array, bool]:
        corners, offsets, weights, moves = with_lanes(list(samples), batched, lanes)
        first_axis = jnp.arange(corners.shape[-1]) == 0
        shifts = grids * cells * jnp.arange(lanes, dtype=corners.dtype)[:, None, None]
        corners = corners + jnp.where(first_axis, shifts, 0)

        def merged(array: Array, axis: int) -> Array:
            """With the lanes inside the samples' `axis`."""
            array = jnp.moveaxis(array, 0, axis + 1)
            return lax.collapse(array, axis, axis + 2)

        samples = merged(corners, 0), merged(offsets, 0), merged(weights, 0), merged(moves, 2)
        tables = _interleaved(cells, lanes * grids)(*samples)
        return tables.reshape(lanes, grids, *tables.shape[1:]), True

    return function


def interpolate(tables: Array, positions: Array) -> AnyArray:
    """For each of `tables` (k, cells…) and each sample, the sum of its masses times the table.

    This is the transpose of `spread`. It has derivatives in the positions alone.
    """
    cells = tables.shape[1]
    if in_numpy((tables, positions)):
        corners, offsets, _ = _locate(positions, cells)
        nodes = tables.reshape(len(tables), -1)[:, window_places(corners, 4, tables.shape[1:])]
        return np.einsum("kjw,jw->kj", nodes, _windows(offsets.T, np.ones(1)))
    pieces = lax.stop_gradient(tables)
    corners, offsets, _ = _locate(_stored(positions), cells)
    index: Any = 0
    for axis, corner in enumerate(corners.T):
        # Between nodes the sum is a cubic, whose coefficients go on a new axis.
        place = 2 * axis + 1
        near = jnp.stack([lax.slice_in_dim(pieces, k, k + cells - 3, axis=place) for k in range(4)])
        pieces = jnp.moveaxis(jnp.tensordot(_SPLINE.astype(near.dtype), near, 1), 0, axis)
        index = index * (cells - 3) + corner
    return _piecewise(pieces.reshape(*pieces.shape[: corners.shape[1] + 1], -1), index, offsets.T)


@jax.custom_jvp
def _piecewise(pieces: Array, index: Array, offsets: Array) -> Array:
    """From coefficients (powers…, k, cells), each sample's polynomial at its offsets (d, size)."""
    if not len(offsets):
        options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return jax.vmap(lambda row: row.at[index].get(**options))(pieces)
    return polynomial(offsets[0], [_piecewise.fun(part, index, offsets[1:]) for part in pieces])


@_piecewise.defjvp
def _piecewise_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # Each derivative looks up coefficients of its own: XLA fuses only a lookup that has one use.
    pieces, index, offsets = primals
    slopes = []
    for axis, change in enumerate(tangents[2]):
        higher = jnp.moveaxis(pieces, axis, -1)[..., 1:]
        lowered = jnp.moveaxis(higher * jnp.arange(1, pieces.shape[axis]), -1, axis)
        slopes.append(_piecewise(lowered, index, offsets) * change)
    return _piecewise(*primals), sum(slopes[1:], slopes[0])


def _stored(positions: Array) -> Array:
    # Transposed, the result gets new memory: XLA may not vectorise work that is done in place.
    return lax.optimization_barrier(positions.T).T


def _locate(positions: Array, cells: int) -> tuple[Array, Array, Array]:
    """Each sample's first node, its offset from the second, and whether it is on the grid."""
    xp = namespace(positions)
    inside = (positions >= 1) & (positions <= cells - 2)
    # A NaN goes to the edge too, so that every index is in range.
    positions = xp.where(inside, positions, xp.where(positions > 1, cells - 2, 1))
    second = xp.minimum(xp.floor(positions), cells - 3)
    return second.astype(np.int32) - 1, positions - second, inside


def _windows(offsets: Any, weights: AnyArray, moves: Any = ()) -> Array:
    """What samples add to their 4ᵈ nodes: on each, the mass and then its derivatives.

    `offsets` has the axes first, and `moves` the derivatives and then the axes.
    """
    d = len(offsets)
    *nodes, factor = np.indices([4] * d + [1 + len(moves)]).reshape(d + 1, -1)
    terms = []
    for moved in range(d if len(moves) else 1):
        term = _by_column([weights * (moved == 0), *(move[moved] for move in moves)], factor)
        for axis, (offset, node) in enumerate(zip(offsets, nodes, strict=True)):
            table = np.where((axis == moved) & (factor > 0), _SLOPE[:, node], _SPLINE[:, node])
            term = term * polynomial(offset[..., None], list(table.astype(offset.dtype)))
        terms.append(term)
    return sum(terms[1:], terms[0])


def _by_column(factors: Sequence[Array], choice: np.ndarray) -> Array:
    """`factors[choice[j]]` in column `j`."""
    xp = namespace(*factors)
    if len(factors) >= _FEW:
        return xp.tile(xp.stack(factors, axis=-1), len(choice) // len(factors))
    # XLA vectorises a choice by the column's number, but not a stack.
    columns = factors[0][..., None]
    for k, factor in enumerate(factors[1:], start=1):
        columns = xp.where(choice == k, factor[..., None], columns)
    return columns


def without_overflow(masses: Array, d: int) -> Array:
    """The masses on the last `d` axes, without those of the samples beyond the grid."""
    nodes = np.arange(masses.shape[-1])
    inside = (nodes >= 3) & (nodes < len(nodes) - 3)
    return namespace(masses).where(functools.reduce(np.logical_and.outer, d * [inside]), masses, 0)


def blurring(width: Array, reach: int) -> Array:
    """The band for `convolve` that turns each spread sample into a Gaussian of `width` cells."""
    xp = namespace(width)
    lag = _lags(reach).astype(width.dtype)
    taps = xp.where(xp.abs(lag) <= reach, xp.exp(-(lag**2) / (2 * (width**2 - SPLINE_VARIANCE))), 0)
    return taps / taps[:, 0].sum()


def sharpen(masses: Array, d: int) -> Array:
    """Undo the spline's blur, to fourth order in the width of a cell."""
    lag = _lags(1)
    band = (8 * (lag == 0) - (np.abs(lag) == 1)).astype(masses.dtype) / 6
    return convolve(masses, np.stack(d * [band]))


def convolve(masses: Array, bands: AnyArray) -> Array:
    """Convolve along each of the last d axes with its band, from `bands` (..., d, rows, columns)."""
    # A calibration traces it some twenty times, which `jit` makes one.
    return (_convolve if in_numpy((masses, bands)) else jax.jit(_convolve))(masses, bands)


def _convolve(masses: Array, bands: Array) -> Array:
    # Each stretch of cells depends on itself and its two neighbours: one small matrix product.
    xp = namespace(masses, bands)
    d, _, stretch = bands.shape[-3:]
    for axis in range(-d, 0):
        rows = masses.swapaxes(axis, -1)
        middle = rows.reshape(*rows.shape[:-1], -1, stretch)
        edge = xp.zeros_like(middle[..., :1, :])
        padded = xp.concatenate([edge, middle, edge], -2)
        windows = xp.concatenate([padded[..., :-2, :], middle, padded[..., 2:, :]], -1)
        blurred = windows.reshape(*rows.shape[:-d], -1, 3 * stretch) @ bands[..., axis, :, :]
        masses = blurred.reshape(rows.shape).swapaxes(axis, -1)
    return masses


def _lags(reach: int) -> np.ndarray:
    """From each cell of three stretches to each of the middle one."""
    stretch = max(reach, 16)
    return np.arange(3 * stretch)[:, None] - np.arange(stretch) - stretch
