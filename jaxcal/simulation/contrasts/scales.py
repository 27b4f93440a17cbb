"""Robust centres, scales and quantiles of samples that are sorted along their first axis."""

from __future__ import annotations

import numpy as np

from jaxcal.numerics.namespace import AnyArray, namespace


def for_each_output(levels: AnyArray, y: AnyArray) -> AnyArray:
    """The same levels (count, d) for each column of `y`."""
    return namespace(y).tile(np.array(levels, y.dtype).reshape(-1, 1), (1, y.shape[1]))


def at_rank(ordered: AnyArray, rank: AnyArray) -> AnyArray:
    """Interpolate `ordered` (size, d) at fractional ranks (count, d) or one for all."""
    xp = namespace(ordered, rank)
    size, d = ordered.shape
    rank = xp.clip(xp.asarray(rank, ordered.dtype) + xp.zeros(d, ordered.dtype), 0, size - 1)
    below = xp.floor(rank)
    low, high = (ordered[r.astype("int32"), xp.arange(d)] for r in (below, xp.ceil(rank)))
    return low + (rank - below) * (high - low)


def quantile(ordered: AnyArray, level: AnyArray) -> AnyArray:
    """The quantile that minimises the pinball loss, made continuous in `level`."""
    return at_rank(ordered, level * len(ordered) - 0.5)


def evenly_weighted(values: AnyArray, weights: AnyArray) -> AnyArray:
    """As many sorted values of equal weight, with the law of a vector whose weights average one."""
    xp = namespace(values, weights)
    # A value without weight becomes a tie, so that nothing is interpolated towards it.
    values = xp.where(weights > 0, values, values[weights.argmax()])
    order = xp.argsort(values)
    middles = xp.cumsum(weights[order]) - weights[order] / 2
    return xp.interp(xp.arange(len(values), dtype=values.dtype) + 0.5, middles, values[order])


def centre_and_scale(ordered: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The median, and the interquartile range over 1.349; with many ties, the mean deviation."""
    xp = namespace(ordered)
    low, centre, high = at_rank(ordered, xp.array([[0.25], [0.5], [0.75]]) * (len(ordered) - 1))
    by_deviation = 1.2533 * xp.abs(ordered - centre).mean(0)
    return centre, xp.where(high > low, (high - low) / 1.349, by_deviation)


def finest_scale(ordered: AnyArray) -> AnyArray:
    """The standard deviation of the normal law whose densest quarter is as short as the sample's.

    Infinite where ties fill a quarter, since a point mass says nothing of the structure round it.
    """
    xp = namespace(ordered)
    quarter = min(max(len(ordered) // 4, 8), len(ordered) - 1)
    shortest = (ordered[quarter:] - ordered[: len(ordered) - quarter]).min(0)
    return xp.where(shortest > 0, shortest / 0.637, xp.inf)


def rounding_step(ordered: AnyArray) -> AnyArray:
    """The least gap between distinct values."""
    xp = namespace(ordered)
    gaps = xp.diff(ordered, axis=0)
    return xp.where(gaps > 0, gaps, xp.inf).min(0)


def sparsity(
    ordered: AnyArray, level: AnyArray, within: tuple[AnyArray, AnyArray] | None = None
) -> AnyArray:
    """The slope of the quantile function, which is 1 / density, from any levels `within`."""
    xp = namespace(ordered, level)
    size = len(ordered)
    level = xp.clip(level, 2 / (size + 4), 1 - 2 / (size + 4))
    tail = xp.minimum(level, 1 - level)
    reach = xp.minimum(0.9 * tail, 0.6 * xp.sqrt(tail) * size**-0.25)
    if within is not None:
        reach = xp.minimum(reach, (within[1] - within[0]) / 2)
        level = xp.clip(level, within[0] + reach, within[1] - reach)
    low, high = quantile(ordered, level - reach), quantile(ordered, level + reach)
    # Over many decades, the chord of the quantiles is far steeper than that of their logs implies.
    logged = spans_decades(ordered)
    ratio = xp.where(logged, high, 1) / xp.where(logged, low, 1)
    return xp.where(logged, quantile(ordered, level) * xp.log(ratio), high - low) / (2 * reach)


def scale_at(ordered: AnyArray, level: AnyArray) -> AnyArray:
    """The sample's scale or, over many decades, the smaller size of its quantile."""
    xp = namespace(ordered, level)
    scale, size = centre_and_scale(ordered)[1], xp.abs(quantile(ordered, level))
    return xp.where(size > 0, xp.minimum(scale, size), scale)


def spans_decades(ordered: AnyArray) -> AnyArray:
    """Whether the sample is positive, with its deciles more than thirty times apart."""
    return (ordered[0] > 0) & (quantile(ordered, 0.9) > 30 * quantile(ordered, 0.1))


def smoothing_width(ordered: AnyArray, level: AnyArray, m: AnyArray) -> AnyArray:
    """A blur at a quantile whose bias stays below the error of `m` draws."""
    xp = namespace(ordered, level)
    tail = xp.clip(xp.minimum(level, 1 - level), 2 / (len(ordered) + 4), 0.5)
    width = 0.4 * sparsity(ordered, level) * tail * (2 * m * tail) ** -0.25
    # In a very long tail, the bulk of the sample is close beside such a width. It must stay out.
    own = quantile(ordered, level)
    bulk = xp.maximum(own - quantile(ordered, 0.25), quantile(ordered, 0.75) - own)
    width = xp.where(bulk > 0, xp.minimum(width, (0.02 + tail) * bulk), width)
    width = xp.where(spans_decades(ordered), xp.minimum(width, 0.1 * own), width)
    floor = 1e-4 * scale_at(ordered, level)
    return xp.maximum(width, xp.where(floor > 0, floor, 1e-6 * xp.abs(ordered[0]) + 1e-30))


def silverman(scale: AnyArray, size: AnyArray, d: int = 1) -> AnyArray:
    """The normal reference bandwidth, `1.06 s n^(−1/(d+4))` (Silverman, 1986)."""
    return 1.06 * scale * size ** (-1 / (d + 4))
