"""Weighted Gaussian kernel sums in the log domain, in linear time in one dimension."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.cell_sum import beyond, cell_width, if_any, log_cell_sum, log_end_sum
from jaxcal.numerics.cells import GRID, MOMENTS, Grid, accumulate, extremes, sorted_cells
from jaxcal.numerics.dense_sum import dense_log_kernel_sum, log_sum, normalise, promoted, split
from jaxcal.numerics.sizes import ceil_div

# Each method takes longer to compile than the one before, so it starts where it clearly pays.
DENSE_POINTS, DENSE_SAMPLES, DENSE_PAIRS = 4, 512, 2**18  # up to any, every pair is summed
SORT_UP_TO = 2**14  # samples; of more, only those that miss the grid are sorted
PARTS = 16  # into which many samples are cut
CHUNKS = 8  # at most, for the samples of a part that miss the grid


@functools.partial(jax.jit, static_argnames="with_fallbacks")
def log_kernel_sum(
    points: Array, samples: Array, weights: Array, bandwidth: Array, with_fallbacks: bool = True
) -> Array:
    """Return `log Σⱼ weights[j] · K(point − samples[j])` for a normalised Gaussian kernel `K`.

    Differentiable in every argument, in both modes and to second order. A sample of weight zero
    is padding: it may hold anything, and derivatives in it and in its weight are zero. With no
    weight at all the result is −∞. Any other NaN sample, a negative weight or a bad bandwidth
    makes every result NaN.

    Args:
        points: Shape `(n, d)`.
        samples: Shape `(m, d)`, with `m ≥ 1`.
        weights: Not negative. Shape `(m,)`, or `()` for equal weights.
        bandwidth: The kernel's standard deviations, shape `(d,)`.
        with_fallbacks: Without them, far less is compiled, and the result is NaN for a point that
            is far from every sample or from the samples' bulk.

    Returns:
        Shape `(n,)`.
    """
    m, d = samples.shape
    n = len(points)
    if d > 1 or n <= DENSE_POINTS or m <= DENSE_SAMPLES or m * n <= DENSE_PAIRS:
        return dense_log_kernel_sum(points, samples, weights, bandwidth)
    points, samples, weights, bandwidth = promoted(points, samples, weights, bandwidth)
    # Without the barrier, XLA would work out the samples and store them again for each use.
    x, y, b = points[:, 0], lax.optimization_barrier(samples[:, 0]), bandwidth[0]
    ends, all_usable = extremes(y, weights)
    if not with_fallbacks:
        return normalise(_near_the_bulk(x, y, weights, ends, b), points, all_usable, bandwidth)
    far = beyond(x, ends, b).any(0)
    method = _by_sorting if m <= SORT_UP_TO else _on_grid
    values, far_values = method(x, y, weights, ends, b)
    return normalise(jnp.where(far, far_values, values), points, all_usable, bandwidth)


def _near_the_bulk(x: Array, y: Array, weights: Array, ends: Array, b: Array) -> Array:
    width = cell_width(b)
    if len(y) <= SORT_UP_TO:
        return log_cell_sum(x, sorted_cells(y, weights, width), width, b, with_fallbacks=False)
    grid = Grid.around(y, weights, width)
    moments = accumulate(grid.locate, jnp.zeros((GRID + 1, MOMENTS), y.dtype), y, weights)
    values = log_cell_sum(x, grid.cells(moments[:GRID]), width, b, with_fallbacks=False)
    return jnp.where(grid.suffices(x, ends), values, jnp.nan)


def _by_sorting(x: Array, y: Array, weights: Array, ends: Array, b: Array) -> tuple[Array, Array]:
    """Return the log sums from ordinary cells, and those for points far beyond the ends."""
    width = cell_width(b)
    values = log_cell_sum(x, sorted_cells(y, weights, width), width, b)
    return values, log_end_sum(x, y, weights, ends, b)


def _on_grid(x: Array, y: Array, weights: Array, ends: Array, b: Array) -> tuple[Array, Array]:
    """Do as `_by_sorting`, but sort only the samples that miss a grid round the median."""
    width = cell_width(b)
    grid = Grid.around(y, weights, width)
    far = beyond(x, ends, b).any(0)
    missed = ~(far | grid.suffices(x, ends)).all()

    def add(moments: Array, part: tuple[Array, Array | None]) -> tuple[Array, Array]:
        y = part[0]
        w = weights if part[1] is None else part[1]

        def rare() -> Array:
            by_chunk = _off_grid(x, y, w, grid, b, missed)
            return jnp.vstack([by_chunk, log_end_sum(x, y, w, ends, b)])

        moments = accumulate(grid.locate, moments, y, w)
        return moments, if_any(missed | far, rare, jnp.tile(x, (_chunk_count(y, x) + 1, 1)))

    # XLA reserves memory for a branch that it does not take, so the branch gets a part at a time.
    size = max(ceil_div(len(y), PARTS), 2**16, 64 * len(x))
    parts = split(y, size, jnp.inf), split(weights, size) if weights.ndim else None
    blank = jnp.zeros((GRID + 1, MOMENTS), y.dtype)
    moments, rare_sums = lax.scan(jax.checkpoint(add, prevent_cse=False), blank, parts)
    inside = log_cell_sum(x, grid.cells(moments[:GRID]), width, b)
    # Added up here, since a gradient would compile the rare branch once more to do it there.
    outside = rare_sums[:, :-1].reshape(-1, len(x))
    return log_sum(jnp.vstack([inside, outside])), log_sum(rare_sums[:, -1])


def _chunk_count(y: Array, x: Array) -> int:
    """Every chunk visits every point, so it must be large enough to keep the cost linear."""
    return min(CHUNKS, ceil_div(len(y), 4 * len(x)))


def _off_grid(x: Array, y: Array, weights: Array, grid: Grid, b: Array, needed: Array) -> Array:
    """The log sums over each chunk of the samples that miss the grid, if `needed`."""
    m = len(y)
    count = _chunk_count(y, x)
    size = ceil_div(m, count)
    misses = grid.misses(y, weights) & needed
    ranks = jnp.where(misses, jnp.cumsum(misses, dtype=jnp.int32) - 1, count * size)
    index = jnp.full(count * size, m, jnp.int32)
    index = index.at[ranks].set(jnp.arange(m, dtype=jnp.int32), mode="drop").reshape(count, size)

    def take(array: Array, fill: float) -> Array:
        return array.at[index].get(mode="fill", fill_value=fill)

    def chunk_sums(chunk: tuple[Array, Array]) -> Array:
        def log_sums() -> Array:
            return log_cell_sum(x, sorted_cells(*chunk, grid.width), grid.width, b)

        return if_any(jnp.isfinite(chunk[0][0]), log_sums, x)

    chunks = take(y, jnp.inf), take(weights, 0) if weights.ndim else jnp.full(count, weights)
    return lax.map(chunk_sums, chunks)
