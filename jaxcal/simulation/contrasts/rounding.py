"""Matching rounded data: the simulation is rounded alike, in a way that has derivatives."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.elementary import smoothstep
from jaxcal.numerics.namespace import PyTree, namespace, stop_gradient
from jaxcal.simulation.contrasts.exceedance import Exceedance, Tail
from jaxcal.simulation.contrasts.matching import Matching
from jaxcal.simulation.contrasts.protocol import Builtin, Matcher, Sample, Summary
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.contrasts.scales import quantile


def match(contrast: Builtin, sample: Sample) -> Matcher:
    """The contrast's matcher, which allows for any rounding of the sample."""
    if sample.resolution is None:
        return contrast.match(sample)
    if isinstance(contrast, Exceedance):
        thresholds = namespace(sample.y).array(contrast.table(sample.y.shape[1]), sample.y.dtype)
        return _at_thresholds(sample, _boundary_below(sample, thresholds))
    if isinstance(contrast, Quantile):
        return _at_thresholds(sample, _boundary_near(sample, contrast.pilot_levels(sample.y)))
    matcher = contrast.match(sample)
    return matcher.through(_Rounded(matcher.summary, sample))


class _Rounded(Summary):
    """Each draw counts at its nearest lattice point. Near a boundary, the two classes share it."""

    def __init__(self, inner: Summary, sample: Sample) -> None:
        self.inner, self.frames, self.logarithmic = inner, inner.frames, inner.logarithmic
        self.origin, self.steps = stop_gradient(sample.y[0]), sample.resolution
        self.blend = _blend(sample)

    def summarise(self, frame: PyTree, outputs: Array, weights: Array) -> Array:
        points, shares = self._shared(outputs)
        return self.inner.summarise(frame, lax.collapse(points, 0, 2), (shares * weights).ravel())

    def parts(self, frame: PyTree, cotangents: Array, outputs: Array) -> Array:
        points, shares = self._shared(outputs)
        parts = self.inner.parts(frame, cotangents, lax.collapse(points, 0, 2))
        return jnp.sum(parts.reshape(-1, *shares.shape) * shares, axis=1)

    def _shared(self, outputs: Array) -> tuple[Array, Array]:
        """Lattice points (d + 1, draws, d) round each draw, with their shares of it.

        They run from the cell's lowest corner to its highest, raising the likeliest output first.
        That gives each output its own two shares, without all 2ᵈ corners.
        """
        rounded = self.steps > 0
        places = (outputs - self.origin) / jnp.where(rounded, self.steps, 1)
        below = jnp.floor(lax.stop_gradient(places))
        upper = jnp.where(rounded, smoothstep((places - below - 0.5) / self.blend + 0.5), 0)

        axes = jnp.arange(outputs.shape[1])
        own, other = upper[..., None], upper[:, None]
        turn = jnp.sum((other > own) | ((other == own) & (axes < axes[:, None])), axis=-1)
        corners = jnp.arange(len(axes) + 1)[:, None, None]
        points = jnp.where(rounded, self.origin + (below + (turn < corners)) * self.steps, outputs)
        reached = jnp.sum(upper * (turn == corners - 1), axis=-1) + (corners[..., 0] == 0)
        return points, reached - jnp.sum(upper * (turn == corners), axis=-1)


def _blend(sample: Sample) -> Array:
    """In steps. The bias goes with its square, and so stays below the error of m draws."""
    return namespace(sample.y).minimum(2 * sample.m**-0.25, 0.5)


def _at_thresholds(sample: Sample, thresholds: Array) -> Matcher:
    tail = Tail(sample, thresholds)
    # In `objective` the data set the smoothing, and their ties would leave none.
    tail.frames = namespace(thresholds).maximum(tail.frames, _blend(sample) * sample.resolution / 5)
    return Matching(sample, tail, tail.reached, counted=True)


def _boundary_below(sample: Sample, thresholds: Array) -> Array:
    """What an output must reach for its rounded value to reach each threshold."""
    xp = namespace(thresholds)
    steps, origin = sample.resolution, sample.y[0]
    places = xp.ceil((thresholds - origin) / xp.where(steps > 0, steps, 1) - 1e-4)
    return xp.where(steps > 0, origin + (places - 0.5) * steps, thresholds)


def _boundary_near(sample: Sample, levels: Array) -> Array:
    """The boundary between classes that is nearest to each quantile, in probability.

    A rounded quantile is a step function of the parameters. The share beyond that boundary is not.
    """
    y = sample.y
    lower = _boundary_below(sample, quantile(sample.sorted(y), levels))
    upper = lower + sample.resolution
    low, high = (sample.mean(y[:, None] < edge) for edge in (lower, upper))
    takes_upper = (low == 0) | ((high < 1) & (high - levels < levels - low))
    if sample.caps is not None:  # the far boundary of a cap's class was never seen
        takes_upper |= lower < sample.caps.low.max(axis=0)
        takes_upper &= upper < sample.caps.high.min(axis=0)
    return namespace(levels).where(takes_upper, upper, lower)
