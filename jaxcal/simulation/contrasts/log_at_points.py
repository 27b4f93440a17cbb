"""The log-density contrast as published."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.numerics.kernel_sum import log_kernel_sum
from jaxcal.numerics.namespace import PyTree
from jaxcal.numerics.trees import with_each
from jaxcal.simulation.contrasts.density_matchers import centres_and_scales
from jaxcal.simulation.contrasts.protocol import Matcher, Numbers, Sample, Summary
from jaxcal.simulation.contrasts.scales import silverman


class _KernelSums(Summary):
    """The log of the simulation's kernel density at each observation."""

    logarithmic = True

    def __init__(self, frames: tuple[Array, Array], with_fallbacks: bool = True) -> None:
        self.frames = frames  # each group's observations, and its bandwidth
        self.with_fallbacks = with_fallbacks  # as in `log_kernel_sum`

    def summarise(self, frame: PyTree, outputs: Array, weights: Array) -> Array:
        points, width = frame
        return log_kernel_sum(points, outputs, weights, width, self.with_fallbacks)

    def linearise(
        self, frame: PyTree, outputs: Array, columns: Array, weights: Array
    ) -> tuple[Array, Array]:
        # The kernel sum keeps no intermediate values, so `jax.linearize` would work it out twice.
        def along(column: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda y: self.summarise(frame, y, weights), (outputs,), (column,))

        return jax.vmap(along, out_axes=(None, 0))(columns)


def without_fallbacks(summary: Summary) -> Summary:
    """One that compiles sooner, but whose summaries are NaN in rare cases."""
    return with_each(summary, _KernelSums, lambda own: _KernelSums(own.frames, False))


class LogAtPoints(Matcher):
    """Minus the log of the draws' kernel density, summed over the observations."""

    sees_whole_law = True

    def __init__(self, sample: Sample, bandwidth: Numbers | None) -> None:
        self.sample = sample
        n, d = sample.y.shape
        scale = centres_and_scales(sample)[1]
        width = silverman(scale, sample.m, d)
        if bandwidth is not None:
            width = jnp.array(bandwidth, scale.dtype) + 0 * scale
        # Each group's observations, as a row that is padded with the first of all.
        order = jnp.argsort(sample.group)
        counts = sample.by_group(jnp.ones(n, jnp.int32))
        rank = jnp.arange(n) - (jnp.cumsum(counts) - counts)[sample.group[order]]
        self.slot = sample.group, jnp.zeros_like(rank).at[order].set(rank)
        points = jnp.broadcast_to(sample.y[0], (len(counts), sample.largest_group, d))
        self.summary = _KernelSums((points.at[self.slot].set(sample.y), width))
        self.log_peak = -jnp.log(sample.m) - jnp.log(math.sqrt(2 * math.pi) * width).sum(axis=1)

    def risk(self, summaries: Array, weights: Array | None = None) -> Array:
        return -self.sample.total(summaries[self.slot], weights)

    def rows(self, summaries: Array, change: Array, expected: bool) -> Array:
        scores = change[self.slot] * jnp.sqrt(self.sample.own_weights)
        if expected:
            return scores
        # At `t` bandwidths from the nearest draw the loss is `t² / 2`, whose score is `t` times too
        # large for its curvature.
        squares = 2 * (self.log_peak[:, None] - summaries)[self.slot]
        return scores / jnp.sqrt(jnp.maximum(squares, 1))

    def mean_risk(self, summaries: Array) -> Array:
        return self.risk(summaries) / len(self.sample.y)
