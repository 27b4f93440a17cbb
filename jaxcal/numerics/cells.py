"""Summarise weighted samples on a line by their moments in narrow cells.

A cell's width is a power of two and its centre is a multiple of that, so centres and offsets
are exact at any magnitude. Only occupied cells are kept, so the samples' spread does not matter.
Samples that are not finite, or have no weight, are left out.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxcal.numerics.dense_sum import split, usable

MOMENTS = 8
GRID = 2**14  # cells round the median that are addressed directly, with no sort
BLOCK = 2**13  # samples whose powers stay in cache
_MARGIN = 512  # cells, which are over 40 bandwidths: the kernel underflows there


class Cells(NamedTuple):
    """Occupied cells in increasing order, then empty ones centred at infinity."""

    centres: Array  # (cells,)
    moments: Array  # (cells, MOMENTS): Σ weight · ((sample − centre) / width)ᵏ


class Grid(NamedTuple):
    """`GRID` adjacent cells. Its methods take one weight for each sample, or one for all."""

    middle: Array  # in widths from zero
    width: Array
    probe: Array  # a few of the samples, in widths from zero, or infinity where they do not count

    @classmethod
    def around(cls, samples: Array, weights: Array, width: Array) -> "Grid":
        """Place the grid at the median of a few of the samples."""
        stride = len(samples) // 128 | 1  # odd, so as not to follow a pattern of even period
        steps = lax.stop_gradient(samples[::stride]) / width
        counts = _counts(steps, weights[::stride] if weights.ndim else weights)
        probe = jnp.sort(jnp.where(counts, steps, jnp.inf))
        return cls(jnp.where(counts.any(), jnp.round(probe[counts.sum() // 2]), 0), width, probe)

    def suffices(self, points: Array, ends: Array) -> Array:
        """Mark the points to which the samples outside add nothing, given the `extremes`.

        Heavy tails often miss the grid, but most points have a sample far nearer than its edges.
        """
        steps = points / self.width
        nearest = jnp.abs(steps[:, None] - self.probe).min(axis=1)
        to_edge = GRID // 2 - jnp.abs(steps - self.middle)
        return (nearest + _MARGIN < to_edge) | ~self.misses(ends, jnp.ones(())).any()

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """Return each sample's cell, or `GRID` if it is outside, and its offset in widths."""
        nearest = jnp.round(lax.stop_gradient(samples) * (1 / self.width))
        inside = jnp.abs(nearest - self.middle) < GRID // 2
        rows = jnp.where(inside, nearest - self.middle + GRID // 2, GRID).astype(jnp.int32)
        # Ending on a division stops XLA from repeating all this for each power of the offset.
        return rows, jnp.where(inside, samples - nearest * self.width, 0) / self.width

    def misses(self, samples: Array, weights: Array) -> Array:
        """Mark the samples that count, but lie outside."""
        return _counts(samples, weights) & (self.locate(samples)[0] == GRID)

    def cells(self, moments: Array) -> Cells:
        """Keep the occupied cells."""
        occupied = moments[:, 0] > 0
        ranks = jnp.where(occupied, jnp.cumsum(occupied, dtype=jnp.int32) - 1, GRID)
        centres = (self.middle + (jnp.arange(GRID) - GRID // 2)) * self.width
        kept = jnp.full_like(centres, jnp.inf).at[ranks].set(centres, mode="drop")
        return Cells(kept, jnp.zeros_like(moments).at[ranks].add(moments, mode="drop"))


def accumulate(
    locate: Callable[[Array], tuple[Array, Array]], table: Array, samples: Array, weights: Array
) -> Array:
    """Add the samples' moments to `table`. `locate` gives their rows and offsets.

    Samples that belong to no cell go to a last row, which is cheaper than a bounds check.
    """

    def add(table: Array, block: tuple[Array, Array | None]) -> tuple[Array, None]:
        rows, offsets = locate(block[0])
        w = weights if block[1] is None else block[1]
        terms = _terms(offsets, jnp.broadcast_to(jnp.where(w > 0, w, 0), rows.shape))
        start = table if table.dtype == jnp.float64 else jnp.zeros_like(table)
        sums = start.at[rows].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
        if start is table:
            return sums, None
        # Millions of terms would swamp a float32 sum, so each block is totalled apart.
        # Without the barrier XLA would scatter straight into the table again.
        return table + lax.optimization_barrier(sums), None

    blocks = split(samples, BLOCK, jnp.inf), split(weights, BLOCK) if weights.ndim else None
    return lax.scan(jax.checkpoint(add, prevent_cse=False), table, blocks)[0]


def extremes(samples: Array, weights: Array) -> tuple[Array, Array]:
    """Return the least and greatest sample, with no derivative, and whether all are `usable`.

    The extremes are `(∞, −∞)` if no sample counts.
    """
    samples = lax.stop_gradient(samples)
    counts = _counts(samples, weights)
    low = jnp.where(counts, samples, jnp.inf)
    high = jnp.where(counts, samples, -jnp.inf)
    faults = jnp.where(usable(samples, weights), 0, jnp.ones_like(low))

    def widen(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return jnp.where(a[0] < b[0], a[0], b[0]), jnp.where(a[1] > b[1], a[1], b[1]), a[2] + b[2]

    # One pass, where `min` and `max` would each write out a masked copy of the samples.
    nothing = tuple(jnp.array([jnp.inf, -jnp.inf, 0], samples.dtype))
    low, high, faults = lax.reduce((low, high, faults), nothing, widen, (0,))
    return jnp.stack([low, high]), faults == 0


def sorted_cells(samples: Array, weights: Array, width: Array) -> Cells:
    """Find the cells by sorting: slower than a grid, but the samples may lie anywhere."""
    m = len(samples)
    counts = _counts(samples, weights)
    fixed = lax.stop_gradient(samples)
    centres = jnp.round(fixed / width) * width
    # Where the quotient overflows, the sample is a multiple of the width already.
    centres = jnp.where(jnp.isfinite(centres), centres, fixed)
    offsets = jnp.where(counts, samples - centres, 0) / width
    keys = jnp.where(counts, centres, jnp.inf)
    keys, order = lax.sort((keys, jnp.arange(m, dtype=jnp.int32)), is_stable=False)
    ranks = jnp.cumsum(jnp.append(False, keys[1:] != keys[:-1]), dtype=jnp.int32)
    terms = _terms(offsets[order], jnp.where(counts, weights, 0)[order])
    empty = jnp.zeros_like(terms)
    rows = ranks
    if samples.dtype != jnp.float64 and m > BLOCK:
        # Subtotals again: a cell's run of samples is cut wherever it crosses into a new block.
        index = jnp.arange(m, dtype=jnp.int32)
        opens = jnp.append(False, (ranks[1:] != ranks[:-1]) | (index[1:] % BLOCK == 0))
        runs = jnp.cumsum(opens, dtype=jnp.int32)
        terms, rows = empty.at[runs].add(terms), jnp.zeros_like(ranks).at[runs].set(ranks)
    return Cells(jnp.full_like(keys, jnp.inf).at[ranks].set(keys), empty.at[rows].add(terms))


def _counts(samples: Array, weights: Array) -> Array:
    return (weights > 0) & jnp.isfinite(samples)


def _powers(values: Array, exponents: Array) -> Array:
    """Return a row of powers below 8 for each value: XLA vectorises this, but not a stack."""
    u = values[:, None]
    low = jnp.where(exponents & 1, u, 1) * jnp.where(exponents & 2, u**2, 1)
    return low * jnp.where(exponents & 4, u**4, 1)


@jax.custom_jvp
def _terms(offsets: Array, weights: Array) -> Array:
    return weights[:, None] * _powers(offsets, jnp.arange(MOMENTS))


@functools.partial(_terms.defjvp, symbolic_zeros=True)
def _terms_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    offsets, weights = primals
    d_offsets, d_weights = tangents
    k = jnp.arange(MOMENTS)

    def outer(column: Array, row: Array) -> Array:
        # Transposes to a matrix-vector product, several times as fast as a sum over a short axis.
        return jnp.dot(column[:, None], row[None].astype(column.dtype), precision="highest")

    changes = []
    if not isinstance(d_offsets, SymbolicZero):
        changes.append(outer(weights * d_offsets, k) * _powers(offsets, k - 1))
    if not isinstance(d_weights, SymbolicZero):
        changes.append(outer(d_weights, jnp.ones(MOMENTS)) * _powers(offsets, k))
    return _terms(offsets, weights), sum(changes[1:], changes[0])
