"""The log-density contrast for one censored output, with a class of its own beyond each cap."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxcal.numerics.elementary import smoothstep
from jaxcal.numerics.namespace import namespace, vmap
from jaxcal.simulation.contrasts.density_matchers import Frame, Grids, LogOnGrid
from jaxcal.simulation.contrasts.protocol import Numbers, Sample, Summary

_BLENDED = 10  # times the root of the number of draws inside the caps: how many are shared
_WIDEST = 2  # bandwidths
_NARROWEST = 0.02

CensoredFrame = tuple[Frame, Array, Array]  # with each cap's place on the grid, and its blend


class _WithClasses(Summary):
    """The masses on a grid, followed by those of the lower and upper classes."""

    def __init__(self, grids: Grids, places: Array, blends: Array) -> None:
        self.grids = grids
        self.frames = grids.frames, places, blends

    def summarise(self, frame: CensoredFrame, outputs: Array, weights: Array) -> Array:
        inside, classes = _shares(self.grids.positions(frame[0], outputs), *frame[1:])
        masses = self.grids.summarise(frame[0], outputs, weights * inside)
        return jnp.concatenate([masses, (weights @ classes)[None]], axis=1)

    def parts(self, frame: CensoredFrame, cotangents: Array, outputs: Array) -> Array:
        inside, classes = _shares(self.grids.positions(frame[0], outputs), *frame[1:])
        on_grid = self.grids.parts(frame[0], cotangents[..., :-2], outputs)
        return on_grid * inside + cotangents[:, 0, -2:] @ classes.T


class CensoredLogOnGrid(LogOnGrid):
    """`LogOnGrid` with two more cells, which no kernel blurs. It tends to the censored likelihood.

    Left on the grid, a cap's mass would swamp the values within three bandwidths. Those just inside
    a cap are shared with its class, in the data and the draws alike, so the classes have slopes.
    """

    def __init__(self, sample: Sample, bandwidth: Numbers | None, by_quantiles: bool) -> None:
        xp = namespace(sample.y)
        grids = self._set_grids(sample, bandwidth, False, by_quantiles)
        assert sample.caps is not None
        caps = xp.stack(sample.caps, axis=1)
        places = vmap(grids.positions)(self.frames, xp.where(xp.isinf(caps), sample.y[0], caps))
        places = xp.where(xp.isinf(caps), caps, places)[..., 0]
        blends = self._blends(places)
        self.summary = _WithClasses(grids, places, blends)
        self.shares = _shares(self.positions, places[sample.group], blends[sample.group])
        self.data = self._observed(sample.own_weights)

    @staticmethod
    def _kernel_count(sample: Sample) -> Array:
        return namespace(sample.y).maximum(sample.size * sample.seen_share, 2)

    def _blends(self, places: Array) -> Array:
        """For each group and cap, the width in cells of the band whose values are shared."""
        xp = namespace(places)
        sample, blur = self.sample, self.frames.blur
        gaps = xp.abs(self.positions - places[sample.group]) / blur[sample.group]
        inside = (gaps > _NARROWEST).all(axis=1) & (sample.own_weights > 0)
        level = xp.minimum(_BLENDED / xp.sqrt(sample.m * sample.seen_share), 0.5)
        ordered = xp.sort(xp.where(inside[:, None], gaps, xp.inf), axis=0)
        return xp.minimum(ordered[(level * inside.sum()).astype(int)], _WIDEST) * blur

    def smooth(self, summaries: Array) -> Array:
        masses, classes = self._blurred(summaries[..., :-2]), summaries[..., -2:]
        return namespace(summaries).concatenate([masses, classes], axis=-1)

    def _observed(self, weights: Array) -> Array:
        inside, classes = self.shares
        counts = self.sample.by_group(weights[:, None] * classes)
        masses = super()._observed(weights * inside)
        return namespace(weights).concatenate([masses, counts[:, None]], axis=-1)


def _shares(positions: Array, places: Array, blends: Array) -> tuple[Array, Array]:
    """Each value's share on the grid (size,), and in the lower and upper classes (size, 2)."""
    xp = namespace(positions)
    is_open = xp.isinf(places)
    gaps = (positions - xp.where(is_open, 0, places)) * xp.array([1, -1]) / blends
    above_low, below_high = xp.where(is_open, 1, smoothstep(gaps)).T
    return above_low * below_high, xp.stack([1 - above_low, above_low * (1 - below_high)], axis=1)
