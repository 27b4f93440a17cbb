"""Kernel densities of the data and of the simulation, and the risks between them."""

from __future__ import annotations

import abc
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.numerics import grid
from jaxcal.numerics.namespace import in_numpy, namespace, stop_gradient, vmap
from jaxcal.simulation.contrasts.protocol import Binned, Matcher, Numbers, Sample, each_grid
from jaxcal.simulation.contrasts.scales import (
    centre_and_scale,
    finest_scale,
    rounding_step,
    silverman,
)
from jaxcal.simulation.contrasts.warps import (
    Asinh,
    Linear,
    Spline,
    Warp,
    by_group,
    through_quantiles,
)

_FARTHEST = 30.0  # in warped scales: a million scales from the centre


class Frame(NamedTuple):
    warp: Warp
    origin: Array  # of the grid, after warping
    step: Array
    blur: Array  # the bandwidth, in cells


class CellSlopes(NamedTuple):
    """The risk's derivatives in each cell's smoothed mass."""

    first: Array
    second: Array
    mixed: Array  # in the simulation's mass and the data's


def centres_and_scales(sample: Sample) -> tuple[Array, Array]:
    """Those of each group."""
    xp = namespace(sample.y)
    y, group = sample.y, sample.group
    centre, scale = xp.zeros_like(sample.pilot[:, 0]), xp.ones_like(sample.pilot[:, 0])
    if sample.conditional:
        # A group may hold one observation, so the simulator says where each lies.
        centre, scale = vmap(centre_and_scale)(xp.sort(sample.pilot, axis=1))
        scale = xp.where(scale > 0, scale, xp.where(scale.max(0) > 0, scale.max(0), y.std(0)))
    shift, stretch = centre_and_scale(sample.sorted((y - centre[group]) / scale[group]))
    return centre + shift * scale, scale * stretch


def _through_quantiles(sample: Sample, width: Array | float) -> Spline:
    """Through the data's quantiles or, since a group may hold one observation, the simulator's.

    The data count without their weights, so that each kernel holds about as many observations.
    """
    xp = namespace(sample.y)
    ordered = xp.sort(stop_gradient(sample.y), axis=0)
    guides = xp.sort(sample.pilot, axis=1) if sample.conditional else ordered[None]
    step = rounding_step(ordered)
    if sample.resolution is not None:
        step = xp.maximum(step, sample.resolution)
    finest = step / (2 * width)  # a kernel spans half a step of rounded data

    def one(guide: Array, finest: Array, spread: Array) -> Spline:
        return through_quantiles(guide, len(ordered), sample.m, finest, spread)

    if guides[:, 0].size == 1:  # `vmap` would trace it all twice more
        spline = one(guides[0, :, 0], finest[0], ordered.std())
        return jax.tree.map(lambda part: part[None, None], spline)
    return vmap(vmap(one, (1, 0, 0)), (0, None, None))(guides, finest, ordered.std(axis=0))


class Grids(Binned):
    """One grid of the warped outputs or, with several, one for each pair of them."""

    frames: Frame

    def __init__(self, frames: Frame, cells: int, mix: Array | None) -> None:
        self.frames, self.cells, self.mix = frames, cells, mix

    def positions(self, frame: Frame, outputs: Array) -> Array:
        """In cells: (draws, d)."""
        z = frame.warp(outputs)
        return ((z if self.mix is None else z @ self.mix) - frame.origin) / frame.step

    def on_grids(self, frame: Frame, outputs: Array) -> Array:
        return _by_grid(self.positions(frame, outputs))


def _axes(d: int) -> np.ndarray:
    """The outputs on each grid."""
    return np.array(list(itertools.combinations(range(d), min(d, 2))))


def _by_grid(positions: Array) -> Array:
    d = positions.shape[1]
    return positions[None] if d <= 2 else positions[:, _axes(d)].swapaxes(0, 1)


class _OnGrid(Matcher):
    """Both sides as masses on the same grids."""

    sees_whole_law = True

    def __init__(
        self, sample: Sample, bandwidth: Numbers | None, published: bool, by_quantiles: bool
    ) -> None:
        self.summary = self._set_grids(sample, bandwidth, published, by_quantiles)
        self.data = self._observed(sample.own_weights)
        self.is_smooth = bandwidth is None and not published and not sample.conditional
        self.takes_numpy = in_numpy(sample.y) and not sample.conditional

    def _set_grids(
        self, sample: Sample, bandwidth: Numbers | None, published: bool, by_quantiles: bool
    ) -> Grids:
        xp = namespace(sample.y)
        d = sample.y.shape[1]
        if published and d > 2:
            raise ValueError(f"The published L² risk takes two outputs at most, but y has {d}.")
        self.sample, self.published = sample, published
        self.counts = sample.counts[:, None, None]
        self.dimensions = min(d, 2)  # of each grid
        self.cells = _cell_count(d, len(sample.pilot), published)
        is_default = bandwidth is None and not published
        usual = silverman(1.0, self._kernel_count(sample), self.dimensions)
        warp: Warp
        if by_quantiles and is_default:
            warp = _through_quantiles(sample, usual)
        else:
            warp = (Linear if published else Asinh)(*centres_and_scales(sample))
        z, mix = by_group(warp, sample.y, sample.group), None
        if d > 1 and is_default:
            # A round kernel would blur a strong correlation away.
            centred = z - sample.mean(z)
            standard = centred / xp.sqrt(sample.mean(centred**2))
            correlation = standard.T @ sample.weigh(standard) / len(z)
            values, vectors = xp.linalg.eigh(xp.nan_to_num(correlation))
            mix = vectors / xp.sqrt(xp.maximum(values, 1e-3)) @ vectors.T
            z = z @ mix

        width = self._kernel_width(bandwidth, usual, warp, z)
        self.frames = self._lay_grid(warp, z, width, may_widen=is_default)
        step, axes = self.frames.step, _axes(d)
        reach = 16 if d == 1 else 8  # of the kernel, in cells
        blurring = vmap(vmap(lambda cells: grid.blurring(cells, reach)))
        self.bands = blurring(self.frames.blur)[:, axes]
        self.area = xp.prod(step[:, axes], axis=-1)  # of a cell, in standard units
        self.units = xp.prod(warp.scale[:, axes], axis=-1)
        self.positions = (z - self.frames.origin[sample.group]) / step[sample.group]
        return Grids(self.frames, self.cells, mix)

    @property
    def axes(self) -> np.ndarray:
        return _axes(self.sample.y.shape[1])

    @staticmethod
    def _kernel_count(sample: Sample) -> Array | float:
        """The number of observations that sets the bandwidth."""
        return sample.size

    def _kernel_width(self, bandwidth: Numbers | None, usual: Array, warp: Warp, z: Array) -> Array:
        """The bandwidth on the warped scale: by default the `usual` one, less for narrow modes."""
        xp = namespace(z)
        d = z.shape[1]
        scale = warp.scale
        if bandwidth is not None:
            return xp.array(bandwidth, scale.dtype) / scale
        if self.published:
            return xp.full_like(scale, silverman(1.0, self.sample.m, d))
        if d == 1 and isinstance(warp, Spline):
            # Nothing lies between the points of a lattice, so a narrower kernel adds no noise.
            return xp.full_like(scale, usual if self.sample.resolution is None else usual / 2)
        width = usual * xp.minimum(1, 4 * finest_scale(self.sample.sorted(z)))
        return xp.maximum(width, xp.minimum(rounding_step(xp.sort(z, axis=0)), 1)) + 0 * scale

    def _lay_grid(self, warp: Warp, z: Array, width: Array, may_widen: bool) -> Frame:
        """Cover the data `z`. If the kernel may not widen, the farthest tails are left out."""
        xp = namespace(z)
        margin = xp.minimum(2, 8 * width) + 5 * width
        farthest = xp.inf if self.published else _FARTHEST
        low = xp.maximum(z.min(axis=0), -farthest) - margin
        high = xp.minimum(z.max(axis=0), farthest) + margin
        per_bandwidth = 3 if z.shape[1] == 1 else 1.5
        step = xp.maximum(width / per_bandwidth, (high - low) / (self.cells - 6))
        if may_widen:
            width = xp.maximum(width, step)
        step = xp.minimum(step, width / (1.5 if self.published else 1))
        half = step * (self.cells - 6) / 2
        nearest_zero = xp.clip(0, low + half, high - half)
        middle = xp.where(high - low > 2 * half, nearest_zero, (low + high) / 2)
        return Frame(warp, middle - step * self.cells / 2, step, width / step)

    def rows(self, summaries: Array, change: Array, expected: bool) -> Array:
        return self.all_rows(summaries, change[None], expected)[0]

    def all_rows(self, summaries: Array, changes: Array, expected: bool) -> Array:
        rows = self.smooth(changes) * self._row_weights(summaries, expected)
        return rows.reshape(len(changes), -1)

    @abc.abstractmethod
    def _row_weights(self, summaries: Array, expected: bool) -> Array:
        """The root of each cell's curvature."""

    @abc.abstractmethod
    def _cell_slopes(self, summaries: Array) -> CellSlopes: ...

    # In NumPy, the derivatives follow from `_cell_slopes` by the chain rule.

    def risk_and_slope(self, summaries: Array) -> tuple[Array, Array]:
        if not self.takes_numpy:
            return super().risk_and_slope(summaries)
        return self.risk(summaries), self._unsmooth(self._cell_slopes(summaries).first)

    def curvature_along(self, summaries: Array, changes: Array) -> Array:
        if not self.takes_numpy:
            return super().curvature_along(summaries, changes)
        return self._unsmooth(self._cell_slopes(summaries).second * self.smooth(changes))

    def scores(self, summaries: Array, changes: Array, weights: Array) -> Array:
        if not self.takes_numpy:
            return super().scores(summaries, changes, weights)
        tables = self._unsmooth(self._cell_slopes(summaries).mixed * self.smooth(changes))[:, 0]
        by_grid = each_grid(grid.interpolate, tables.swapaxes(0, 1), _by_grid(self.positions))
        return by_grid.sum(axis=0)

    def transposed_rows(self, summaries: Array, vectors: Array) -> Array:
        if not self.takes_numpy:
            return super().transposed_rows(summaries, vectors)
        weights = self._row_weights(summaries, expected=True)
        return self._unsmooth(vectors.reshape(-1, *self.data.shape) * weights)

    def _unsmooth(self, values: Array) -> Array:
        """The transpose of `smooth`. The kernel is symmetric."""
        d = self.dimensions
        masses = values.reshape(*values.shape[:-1], *d * [self.cells])
        return grid.without_overflow(grid.convolve(masses, self.bands), d)

    def smooth(self, summaries: Array) -> Array:
        """The kernel density's mass in each cell: (..., groups, pairs, cells)."""
        return self._blurred(summaries)

    def _blurred(self, summaries: Array) -> Array:
        d = self.dimensions
        masses = grid.convolve(grid.without_overflow(summaries, d), self.bands)
        return masses.reshape(*masses.shape[:-d], -1)

    def observed(self, weights: Array | None) -> Array:
        """As `smooth`, for the observations: masses that sum to each group's count."""
        return self.data if weights is None else self._observed(weights)

    def _observed(self, weights: Array) -> Array:
        groups = len(self.sample.pilot)

        def pair(positions: Array) -> Array:
            return grid.spread(positions, weights, self.cells, self.sample.group, groups)

        masses = each_grid(pair, _by_grid(self.positions)).swapaxes(0, 1)
        if not self.published:
            return self._blurred(masses)
        d = self.dimensions
        return grid.sharpen(grid.without_overflow(masses, d), d).reshape(groups, len(self.axes), -1)


def _cell_count(d: int, groups: int, published: bool) -> int:
    """Cells along each axis: fewer where there are many grids."""
    many = (groups > 2) + (groups > 16)
    if d == 1:
        return (16384, 4096, 512)[many] if published else (1024, 512, 128)[many]
    return (256, 128, 64)[many] if published else (96 if d == 2 else 64, 64, 32)[many]


def summary_size(d: int, published: bool) -> int:
    """The most cells that a group's grids have in all."""
    return _cell_count(d, 1, published) ** min(d, 2) * max(1, math.comb(d, 2))


class LogOnGrid(_OnGrid):
    """`−n ∫ f̂ log((m fᵐ + n f̂) / (m + n))`, with both sides smoothed (Basu and Lindsay, 1994)."""

    def _pooled(self, summaries: Array, data: Array) -> tuple[Array, Array, Array]:
        """The simulation's masses, those pooled with the data's, and the simulation's share."""
        xp = namespace(summaries)
        own = self.smooth(summaries)
        m, counts = self.sample.m, self.counts
        floor = xp.finfo(own.dtype).eps ** 2
        return own, xp.maximum(m * own + data, 0) / (m + counts) + floor, m / (m + counts)

    def risk(self, summaries: Array, weights: Array | None = None) -> Array:
        xp = namespace(summaries)
        data = self.observed(weights)
        return -xp.sum(data * xp.log(self._pooled(summaries, data)[1] / self.area[..., None]))

    def _row_weights(self, summaries: Array, expected: bool) -> Array:
        xp = namespace(summaries)
        own, pooled, share = self._pooled(summaries, self.data)
        own = xp.maximum(own, 0) * self.counts
        weight = own if expected else xp.maximum(own + self.data, 0) / 2
        # Floor the density at one draw's mass, so that sparse cells do not inflate the curvature.
        kernel_area = xp.prod(2.5 * (self.frames.blur * self.frames.step)[:, self.axes], -1)
        one_draw = self.area / kernel_area / self.sample.m
        floor = xp.where(self.data > pooled, 0, one_draw[..., None])
        return xp.sqrt(weight) * share / (pooled + floor)

    def _cell_slopes(self, summaries: Array) -> CellSlopes:
        _, pooled, share = self._pooled(summaries, self.data)
        first = -self.data * share / pooled
        mixed = -(1 + first / self.sample.m) * share / pooled
        return CellSlopes(first, -first * share / pooled, mixed)

    def mean_risk(self, summaries: Array) -> Array:
        y, group, warp = self.sample.y, self.sample.group, self.frames.warp
        slopes = 1 / warp.scale[group]
        if isinstance(warp, Spline):
            slopes = jax.jvp(lambda y: by_group(warp, y, group), (y,), (jnp.ones_like(y),))[1]
        logs = jnp.log(jnp.maximum(slopes, jnp.finfo(y.dtype).tiny))
        return (self.risk(summaries) - self.sample.total(logs[:, self.axes])) / len(y)


class L2OnGrid(_OnGrid):
    """`2n ∫ (fᵐ² − 2 fᵐ f̂)`, which is `2n ∫ (fᵐ − f̂)²` less a constant."""

    def _risks(self, summaries: Array, weights: Array | None) -> Array:
        counts = self.counts if weights is None else self.sample.by_group(weights)[:, None, None]
        own = self.smooth(summaries)
        terms = own * (counts * own - 2 * self.observed(weights))
        return terms.sum(axis=-1) / self.area

    def risk(self, summaries: Array, weights: Array | None = None) -> Array:
        return 2 * self._risks(summaries, weights).sum()

    def _row_weights(self, summaries: Array, expected: bool) -> Array:
        return 2 * (self.counts / self.area[..., None]) ** 0.5

    def _cell_slopes(self, summaries: Array) -> CellSlopes:
        mixed = -4 / self.area[..., None]
        second = -mixed * self.counts
        return CellSlopes(second * self.smooth(summaries) + mixed * self.data, second, mixed)

    def mean_risk(self, summaries: Array) -> Array:
        risks = self._risks(summaries, None)
        if not self.published:
            counts = jnp.where(self.counts > 0, self.counts, 1)[..., 0]
            risks = risks + jnp.sum(self.data**2, axis=-1) / counts / self.area
        return jnp.sum(risks / self.units) / len(self.sample.y)
