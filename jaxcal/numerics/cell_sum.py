"""The Gaussian kernel sum at given points, from the moments of the cells near each."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.cells import MOMENTS, Cells, accumulate
from jaxcal.numerics.dense_sum import map_points, shifted_log, shifted_sum, standardise
from jaxcal.numerics.elementary import polynomial
from jaxcal.numerics.lanes import any_lane

WINDOW = 176  # occupied cells, which reach over 7 bandwidths each way: the kernel is then 1e-11
FAR_WINDOW = 64  # far out, the kernel falls faster from one cell to the next
NEAR = 16  # bandwidths from the nearest cell, within which the series is used
REACH = 24  # bandwidths, beyond which a cell is negligible for a point that has one within NEAR
POINT_BLOCK = 128
END_CELLS, END_GROWTH, END_SCALE = 96, 1.15, 2**-13  # together they span 80 ordinary cells


def cell_width(bandwidth: Array) -> Array:
    """Return the power of two in `(bandwidth / 12, bandwidth / 6]`."""
    sixth = lax.stop_gradient(bandwidth) / 6
    width = jnp.ldexp(jnp.ones_like(sixth), jnp.frexp(sixth)[1] - 1)
    # Hidden from constant folding, which would remove a division that `Grid.locate` relies on.
    return lax.optimization_barrier(width)


def if_any(needed: Array, function: Callable[[], Array], points: Array) -> Array:
    """Return `function()`, a value for each point, or skip it and return −∞ if none is needed."""
    # Unless checkpointed, a branch that is not taken still fills its residuals with zeros.
    return lax.cond(
        any_lane(needed.any()),
        jax.checkpoint(function, prevent_cse=False),
        lambda: jnp.full_like(points, -jnp.inf),
    )


def log_cell_sum(
    points: Array, cells: Cells, width: Array, bandwidth: Array, with_fallbacks: bool = True
) -> Array:
    """Return `log Σ weight · exp(−((point − sample) / bandwidth)² / 2)` over the cells' samples.

    Without the fallbacks, it is NaN for a point that is far from every cell.
    """
    polynomials = _polynomials(cells.moments, standardise(width, bandwidth))
    places = jnp.searchsorted(cells.centres, lax.stop_gradient(points))
    # A block's gradient is as large as the table, so large tables get large blocks.
    block = max(POINT_BLOCK, len(cells.centres) // 128)

    def by_series(points: Array, places: Array) -> Array:
        gaps = points[:, None] - _windows(cells.centres, places, WINDOW)
        return _series(gaps, [_windows(row, places, WINDOW) for row in polynomials], bandwidth)

    def by_quadrature(points: Array, places: Array) -> Array:
        gaps = points[:, None] - _windows(cells.centres, places, FAR_WINDOW)
        moments = _windows(cells.moments[:, :4], places, FAR_WINDOW)
        return _quadrature(gaps, moments, width, bandwidth)

    nearest = jnp.abs(points[:, None] - _windows(cells.centres, places, 2)).min(-1)
    near = nearest < NEAR * bandwidth
    values = map_points(by_series, block, points, places)
    if not with_fallbacks:
        return jnp.where(near, values, jnp.nan)
    far_values = if_any(~near, lambda: map_points(by_quadrature, block, points, places), points)
    return jnp.where(near, values, far_values)


def _windows(table: Array, places: Array, size: int) -> Array:
    """The `size` rows of `table` round each place."""
    starts = (places - size // 2).clip(0, len(table) - size)

    def window(start: Array) -> Array:
        return lax.dynamic_slice_in_dim(table, start, size, allow_negative_indices=False)

    return jax.vmap(window)(starts)


def beyond(points: Array, ends: Array, bandwidth: Array) -> Array:
    """Mark the points far below `ends[0]`, and those far above `ends[1]`: shape `(2, n)`."""
    return jnp.stack([ends[0] - points, points - ends[1]]) > NEAR * bandwidth


def log_end_sum(
    points: Array, samples: Array, weights: Array, ends: Array, bandwidth: Array
) -> Array:
    """Return `log_cell_sum` for the points `beyond` the ends, and −∞ for the rest.

    From `t` bandwidths away, only the last `1 / t` of a bandwidth matters, which is less than a
    cell. So these cells shrink geometrically towards the last sample, and suit every `t`.
    """
    unit = END_SCALE * cell_width(bandwidth)
    edges = END_GROWTH ** jnp.arange(END_CELLS + 1, dtype=points.dtype) - 1
    centres = (edges[1:] + edges[:-1]) / 2 * unit
    widths = jnp.diff(edges) * unit

    def one_end(side: tuple[Array, Array, Array]) -> Array:
        inwards, end, chosen = side

        def locate(samples: Array) -> tuple[Array, Array]:
            depths = inwards * (samples - end)
            levels = jnp.log1p(lax.stop_gradient(depths) / unit) / math.log(END_GROWTH)
            inside = (depths >= 0) & (levels < END_CELLS)
            rows = jnp.where(inside, levels, END_CELLS).astype(jnp.int32)
            offsets = jnp.where(inside, depths - centres.at[rows].get(mode="clip"), 0)
            return rows, offsets / widths.at[rows].get(mode="clip")

        def log_sums() -> Array:
            blank = jnp.zeros((END_CELLS + 1, MOMENTS), samples.dtype)
            moments = accumulate(locate, blank, samples, weights)[None, :END_CELLS]
            return map_points(
                lambda depths: _quadrature(depths[:, None] - centres, moments, widths, bandwidth),
                POINT_BLOCK,
                inwards * (points - end),
            )

        return jnp.where(chosen, if_any(chosen, log_sums, points), -jnp.inf)

    signs = jnp.array([1, -1], points.dtype)
    chosen = beyond(points, ends, bandwidth)
    below, above = lax.map(one_end, (signs, ends, chosen))
    return jnp.where(chosen[0], below, above)


def _polynomials(moments: Array, step: Array) -> Array:
    """Expand `exp(−(t − u)² / 2) = exp(−t² / 2) Σ Heₖ(t) uᵏ / k!`, with a row for each power."""
    hermite = [[0.0] * MOMENTS for _ in range(MOMENTS)]
    for k in range(MOMENTS):
        for i in range(k // 2 + 1):
            hermite[k][k - 2 * i] = (-0.5) ** i / (math.factorial(i) * math.factorial(k - 2 * i))
    matrix = step ** jnp.arange(MOMENTS)[:, None] * jnp.array(hermite, step.dtype)
    return jnp.dot(matrix.T, moments.T, precision=lax.Precision.HIGHEST)


def _series(gaps: Array, polynomials: list[Array], bandwidth: Array) -> Array:
    kept = jnp.abs(gaps) < REACH * bandwidth
    t = standardise(jnp.where(kept, gaps, 0), bandwidth)
    exponents = jnp.where(kept, -(t**2) / 2, -jnp.inf)
    shift = lax.stop_gradient(exponents).max(-1, initial=-(REACH**2) / 2)
    series = polynomial(t, polynomials)
    return shifted_log(shift, (series * jnp.exp(exponents - shift[:, None])).sum(-1))


def _quadrature(gaps: Array, moments: Array, width: Array, bandwidth: Array) -> Array:
    """Replace each cell by the two weighted samples that share its first four moments.

    This is two-point Gaussian quadrature. Unlike the series, it stays positive at any distance.
    """
    mass = moments[..., 0]
    shares = moments[..., 1:4] / jnp.where(mass > 0, mass, 1)[..., None]
    mean, second, third = jnp.unstack(shares, axis=-1)
    variance = second - mean**2
    spread = variance > jnp.finfo(mass.dtype).eps ** 0.5  # less may be rounding error
    variance = jnp.where(spread, variance, 1)
    skew = jnp.where(spread, (third - 3 * mean * second + 2 * mean**3) / (2 * variance), 0)
    radius = jnp.sqrt(skew**2 + variance)
    sides = jnp.array([-1, 1])[:, None, None]
    nodes = mean + jnp.where(spread, skew + sides * radius, 0)
    masses = mass * (1 - sides * skew / radius) / 2
    gaps, masses = (jnp.concatenate(pair, axis=-1) for pair in (gaps - nodes * width, masses))
    return shifted_log(*shifted_sum([gaps], masses, bandwidth[None]))
