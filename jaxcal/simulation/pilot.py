"""A first estimate from a few quantiles, which have a slope however far off the start is."""

from __future__ import annotations

from collections.abc import Callable

from jax import Array

from jaxcal.numerics.namespace import namespace
from jaxcal.simulation.contrasts.protocol import Builtin, Caps, Sample
from jaxcal.simulation.contrasts.scales import (
    centre_and_scale,
    for_each_output,
    quantile,
    spans_decades,
)

# From outputs (groups, draws, d) and their derivatives (groups, p, draws, d): the objective, its
# gradient, and the columns of a Jacobian.
Pilot = Callable[[Array, Array], tuple[Array, Array, Array]]


LEAK = 0.02  # the slope that is left beyond a cap, so that a start there finds its way back


def leaky_clip(caps: Caps, values: Array) -> Array:
    clipped = caps.clip(values)
    return clipped + LEAK * (values - clipped)


def quantile_pilot(sample: Sample, contrast: Builtin) -> Pilot:
    """Least squares on quantiles or, where each observation has its own, quantile regression."""
    xp = namespace(sample.y)
    y, draws = sample.y, sample.pilot.shape[1]
    ordered = sample.sorted(y)
    levels = contrast.pilot_levels(ordered)
    if levels is None:  # censored data, for which one quantile leads back inside the caps
        levels = for_each_output(0.5, y)
    if sample.caps is not None and contrast.reads_tails:
        lowest, highest = sample.seen_levels
        levels = lowest + levels * (highest - lowest)
    if not sample.conditional:
        # Over many decades, only the logs of quantiles have a useful slope from far below.
        logged = spans_decades(ordered)
        least = xp.where(logged, quantile(ordered, 0.01) / 100, 1)

        def scaled(values: Array) -> Array:
            return xp.where(logged, xp.arcsinh(values / least), values)

        ordered = scaled(ordered)
    noise = xp.sqrt(levels * (1 - levels) * (1 / sample.size + 1 / draws))
    # Averaging over nearby ranks steadies the derivatives.
    ranks = (xp.arange(draws, dtype=y.dtype)[:, None, None] + 0.5) / draws
    width = xp.sqrt(levels * (1 - levels) / draws) + 1 / draws
    window = xp.exp(-0.5 * ((ranks - levels) / width) ** 2)
    window = window / window.sum(axis=0)
    floor = 1e-2 * centre_and_scale(ordered)[1] * noise

    def quantiles(outputs: Array, columns: Array) -> tuple[Array, Array]:
        order = xp.argsort(outputs, axis=1)
        both = xp.concatenate([outputs[:, None], columns], axis=1)
        both = xp.take_along_axis(both, order[:, None], axis=2)
        both = xp.einsum("gpjd,jld->pgld", both, window)
        return both[0], both[1:]

    def matching(outputs: Array, columns: Array) -> tuple[Array, Array, Array]:
        # A quantile in a gap between modes is barely known, and gets a weight to match.
        error = (quantile(ordered, levels + 3 * noise) - quantile(ordered, levels - 3 * noise)) / 6
        error = xp.maximum(error, floor)
        slope = xp.where(logged, 1 / xp.hypot(outputs, least), 1)
        values, slopes = quantiles(scaled(outputs), columns * slope[:, None])
        gaps = ((values - quantile(ordered, levels)) / error).ravel()
        slopes = (slopes / error).reshape(len(slopes), -1)
        return gaps @ gaps / 2, slopes @ gaps, slopes

    if not sample.conditional:
        return matching
    misses = xp.abs(y - sample.pilot.mean(axis=1)[sample.group])
    scale = xp.minimum(xp.median(misses, axis=0), centre_and_scale(ordered)[1])
    scale = xp.maximum(scale, floor)

    def regression(outputs: Array, columns: Array) -> tuple[Array, Array, Array]:
        values, slopes = quantiles(outputs, columns)
        if sample.caps is not None:  # as in Powell's (1986) censored quantile regression
            caps = Caps(*(cap[:, None] for cap in sample.caps))
            slopes = slopes * xp.where(caps.holds(values), 1, LEAK)
            values = leaky_clip(caps, values)
        u = (y[:, None] - values[sample.group]) / scale
        size = xp.sqrt(u**2 + 0.1)  # the pinball loss, with its kink rounded
        score = sample.by_group(sample.weigh(levels - 0.5 + u / size / 2)) / scale
        gradient = -xp.einsum("pgld,gld->p", slopes, score)
        rows = slopes * xp.sqrt(sample.by_group(sample.weigh(1 / size / 2))) / scale
        return sample.total((levels - 0.5) * u + size / 2), gradient, rows.reshape(len(rows), -1)

    return regression
