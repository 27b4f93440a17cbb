"""Matching quantiles of the output."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxcal.numerics import grid
from jaxcal.numerics.elementary import asinh
from jaxcal.numerics.namespace import (
    AnyArray,
    PyTree,
    in_numpy,
    namespace,
    special,
    vmap,
    while_loop,
)
from jaxcal.simulation.contrasts.exceedance import CENSORED_TAIL, EMPTY_TAIL
from jaxcal.simulation.contrasts.matching import FeatureMatcher, Matching
from jaxcal.simulation.contrasts.moments import no_spread
from jaxcal.simulation.contrasts.protocol import (
    Binned,
    Caps,
    Fault,
    FeatureSummary,
    Matcher,
    Quantity,
    Sample,
    as_numbers,
)
from jaxcal.simulation.contrasts.scales import (
    for_each_output,
    quantile,
    scale_at,
    smoothing_width,
    sparsity,
)

_CELLS, _STEP = 128, 0.2
_NEWTON_STEPS = 8
_LOGISTIC = math.pi / math.sqrt(3)  # the slope that gives a logistic law a variance of one cell
_BLUR = _STEP * math.sqrt(1 + grid.SPLINE_VARIANCE)  # of the distribution function, in asinh units
_UNBLUR = math.exp(_BLUR**2 / 2)  # undoes the blur's bias where the density is level


def _smoothed(positions: AnyArray, masses: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The share of each node's mass that lies below a position on each grid, and the density there."""
    nodes = np.arange(_CELLS, dtype=masses.dtype)
    below = special(masses).expit(_LOGISTIC * (positions[:, None] - nodes))
    density = _LOGISTIC * (masses * below * (1 - below)).sum(axis=1)
    return below, namespace(masses).maximum(density, 1e-12)


def _root(masses: AnyArray, levels: AnyArray) -> AnyArray:
    """The position on each grid at which the distribution function reaches its level."""
    xp = namespace(masses)

    def newton(state: tuple[int, AnyArray]) -> tuple[int, AnyArray]:
        count, position = state
        below, density = _smoothed(position, masses)
        excess = xp.sum(masses * below, axis=1) - levels
        return count + 1, position - xp.clip(excess / density, -1, 1)

    first = xp.sum(xp.cumsum(masses, axis=1) < levels[:, None], axis=1, dtype=masses.dtype)
    return while_loop(lambda state: state[0] < _NEWTON_STEPS, newton, (0, first))[1]


_differentiable_root = jax.custom_jvp(_root)


@_differentiable_root.defjvp
def _root_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """By the implicit function theorem. Where Newton's method has not arrived, it is zero."""
    masses, levels = primals
    root = _differentiable_root(masses, levels)
    below, density = _smoothed(root, masses)
    arrived = jnp.abs(jnp.sum(masses * below, axis=1) - levels) < density
    return root, jnp.where(arrived, -jnp.sum(tangents[0] * below, axis=1) / density, 0)


class _Inverse(Binned, FeatureSummary):
    """Quantiles from a smoothed distribution function, whose masses add over blocks.

    Each has its own grid, fine at a first guess and coarser in proportion further out.
    """

    cells = _CELLS

    def __init__(self, sample: Sample, levels: Array) -> None:
        self.levels = levels.ravel()

        def frame(outputs: Array) -> tuple[Array, Array]:
            ordered = namespace(outputs).sort(outputs, axis=0)
            width = smoothing_width(ordered, levels, sample.m) / _BLUR
            return quantile(ordered, levels).ravel(), width.ravel()

        self.frames = vmap(frame)(sample.pilot)

    def on_grids(self, frame: PyTree, outputs: Array) -> Array:
        anchor, width = (part[:, None, None] for part in frame)
        outputs = jnp.tile(outputs.T, (len(anchor) // outputs.shape[1], 1))[..., None]
        return asinh((outputs - anchor) / width) / _STEP + _CELLS / 2

    def estimate(self, frame: PyTree, summary: AnyArray) -> AnyArray:
        anchor, width = frame
        warped = (self._root(summary) - _CELLS / 2) * _STEP
        return anchor + width * namespace(summary).sinh(warped) * _UNBLUR

    def jacobian(self, frame: PyTree, summary: AnyArray) -> AnyArray:
        xp, root = namespace(summary), self._root(summary)
        below, density = _smoothed(root, summary)
        stretch = frame[1] * xp.cosh((root - _CELLS / 2) * _STEP) * _STEP * _UNBLUR
        return xp.diag(-stretch / density)[..., None] * below

    def _root(self, summary: AnyArray) -> AnyArray:
        return (_root if in_numpy(summary) else _differentiable_root)(summary, self.levels)

    def least_error(self, frame: PyTree, m: AnyArray) -> AnyArray:
        """The bias of the blur that `smoothing_width` gives, where the tail falls exponentially."""
        tail = namespace(self.levels).minimum(self.levels, 1 - self.levels)
        return 0.2 * frame[1] * _BLUR * (2 * m * tail) ** -0.25

    def refocus(self, summarise: Callable[[], Array]) -> None:
        self.frames = vmap(self.estimate)(self.frames, summarise()), self.frames[1]


def _pinball_loss(y: Array, levels: Array, quantiles: Array) -> Array:
    gaps = y - quantiles
    return gaps * (levels - (gaps <= 0))


class _Pinball(FeatureMatcher):
    """Quantile regression (Koenker and Bassett, 1978), for groups too small to have quantiles."""

    def __init__(
        self, sample: Sample, inverse: _Inverse, levels: Array, psi: Callable[[Array], Array]
    ) -> None:
        xp = namespace(sample.y)
        super().__init__(sample, inverse, psi)
        self.levels, self.y = inverse.levels, xp.tile(sample.y, len(levels))
        slopes = vmap(lambda own: sparsity(xp.sort(own, axis=0), levels).ravel())(sample.pilot)
        anchors, widths = inverse.frames
        self.slopes = xp.maximum(slopes, widths)
        # A wrong simulator may be narrower than the data, which would leave the loss a kink.
        misses = xp.abs(self.y - anchors[sample.group]) / self.slopes[sample.group]
        tail = xp.minimum(self.levels, 1 - self.levels)
        near = quantile(sample.sorted(misses), tail) / tail * 2
        self.slopes = self.slopes * xp.maximum(near, 1)
        self.width = 0.5 * xp.sqrt(tail) * sample.size ** (-1 / 3)
        self.weight = xp.broadcast_to(1 / (self.levels * (1 - self.levels)), anchors.shape)
        if sample.caps is not None:
            self._within(Caps(*(xp.tile(cap, len(levels)) for cap in sample.caps)), anchors)

    def _within(self, caps: Caps, anchors: Array) -> None:
        """Use only the groups whose quantile is inside the caps. For them, a limit's side is all."""
        group = self.sample.group
        self.weight = namespace(anchors).where(caps.holds(anchors), self.weight, 0)
        side = (self.y >= caps.high[group]).astype(self.y.dtype) - (self.y <= caps.low[group])
        self.y = self.y + side * self.slopes[group]

    def risk(self, summaries: Array, weights: Array | None = None) -> Array:
        group = self.sample.group
        u = (self.y - self.features(summaries)[group]) / self.slopes[group]
        losses = (self.levels - 1) * u + self.width * jax.nn.softplus(2 * u / self.width) / 2
        return self.sample.total(jnp.sum(losses * self.weight[group], axis=1), weights)

    def rows(self, summaries: Array, change: Array, expected: bool) -> Array:
        weight = jnp.sqrt(self.sample.counts[:, None] * self.weight)
        return (weight * self.change(summaries, change) / self.slopes).ravel()


@dataclasses.dataclass(frozen=True)
class Quantile(Quantity):
    """`Ψ(ρ, y) = (y − ρ)(α − 1{y ≤ ρ})`, whose best feature is the α-quantile.

    Args:
        level: `α`, between 0 and 1, or a sequence of levels.
    """

    level: Any
    kind = "quantile"
    reads_tails = False
    matches_in_numpy = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", as_numbers(self.level, "level"))
        if not 0 < np.min(self.level) <= np.max(self.level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {self.level!r}.")

    def pilot_levels(self, y: Array) -> Array:
        return for_each_output(self.level, y)

    def feature_summary(self, sample: Sample) -> _Inverse:
        return _Inverse(sample, self.pilot_levels(sample.y))

    def match(self, sample: Sample) -> Matcher:
        xp = namespace(sample.y)
        y, inverse, levels = sample.y, self.feature_summary(sample), self.pilot_levels(sample.y)
        psi = Partial(_pinball_loss, xp.tile(y, len(levels)), inverse.levels)
        if sample.conditional:
            return _Pinball(sample, inverse, levels, psi)
        # Each observation counts as the quantile plus its influence function (Bahadur, 1966).
        ordered = sample.sorted(y)
        quantiles = quantile(ordered, levels)
        seen = None if sample.caps is None else sample.seen_levels
        slopes = xp.maximum(sparsity(ordered, levels, seen), 1e-3 * scale_at(ordered, levels))

        def features(y: Array) -> Array:
            below = (y[:, None] <= quantiles).astype(y.dtype)
            return (quantiles + slopes * (sample.mean(below) - below)).reshape(len(y), -1)

        return Matching(sample, inverse, features, psi, counted=True)

    def shape(self, output: tuple[int, ...]) -> tuple[int, ...]:
        return np.shape(self.level) + output

    def width(self, d: int) -> int:
        return 4 * d * np.size(self.level)

    def check_shape(self, n: int, d: int) -> None:
        if n * self.tail < 1 - 1e-9:
            raise ValueError(
                f"{self!r}: with {n} observations, less than one is expected beyond this quantile, so "
                f"the data do not tell it. {EMPTY_TAIL}"
            )

    def faults(self, y: AnyArray) -> list[Fault]:
        return [no_spread((y == y[0]).all(axis=0).any())]

    def censoring_faults(
        self, y: AnyArray, weights: AnyArray, caps: Caps, conditional: bool
    ) -> list[Fault]:
        if conditional:  # it is enough that some groups show the quantile
            return []
        under = weights @ (y <= caps.low) / len(y)
        over = weights @ (y >= caps.high) / len(y)
        hidden = (under >= np.min(self.level)) | (1 - over <= np.max(self.level))
        return [(hidden.any(), f"{self!r}: the quantile {CENSORED_TAIL}")]

    @property
    def tail(self) -> float:
        """The probability beyond the most extreme level."""
        return float(min(np.min(self.level), 1 - np.max(self.level)))
