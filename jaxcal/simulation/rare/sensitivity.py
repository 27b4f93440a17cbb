"""How a rare event moves with the parameters, from points that lie in it."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.simulation.rare.sampling import Points, Tail

_WINDOW = 0.7  # the fall in log probability over the points that a line is fitted to
# A chord reaches this far in log probability on either side: so many errors, within limits.
_CHORD_ERRORS = 8
_CHORD_LIMITS = (0.3, 1.0)
_ATOM = 0.1  # the share of the event that makes its lowest height a point mass
_SCALES = 3.0 ** np.arange(1, -5, -1)  # of the steps that are tried, from the longest
_LEAVING = 0.1  # the least share of the points that a step should move out of the event
_TRIAL = 32  # one point in this many serves to choose the steps


def difference_cost(parameters: int) -> int:
    """The runs that `log_gradient_by_differences` takes for each point."""
    return math.ceil(2 * parameters * (1 + len(_SCALES) / _TRIAL))


def level_slope(tail: Tail, level: Array, probability: Array, error: Array) -> Array:
    """How far the level rises as its log probability falls by one. At a point mass, on average."""
    half = jnp.clip(_CHORD_ERRORS * error, *_CHORD_LIMITS)
    higher, lower = lax.map(tail.level, probability * jnp.exp(jnp.stack([-half, half])))
    # The nearer side sets the width, since the other may lie across a gap.
    reach = jnp.minimum(higher - level, level - lower)
    reach = jnp.where(reach > 0, reach, higher - lower)
    chord = jnp.log(tail.probability(level - reach) / tail.probability(level + reach))
    slope = jnp.where(reach > 0, 2 * reach / chord, 0)
    above = tail.above(level)
    fall = jnp.log(tail.probability(level) / tail.probability(above))
    return jnp.where((fall > _ATOM) & jnp.isfinite(fall + above), (above - level) / fall, slope)


def level_gradient(points: Points, level: Array, slope: Array, derivatives: Array) -> Array:
    """`E[∂height/∂θ | height = level]`, which is the gradient of a quantile (Hong, 2009).

    It is read from a line through the `derivatives` (points, p) of the lowest points of the event.
    """
    inside = (points.heights >= level) & jnp.isfinite(derivatives).all(axis=1)
    excess = (points.heights - level) / jnp.where(slope > 0, slope, 1)
    used = inside & (excess <= jnp.min(excess, where=inside, initial=jnp.inf) + _WINDOW)
    mean = jnp.mean(excess, where=used)
    centred = jnp.where(used, excess - mean, 0)
    spread = centred @ centred
    is_one_height = spread <= jnp.finfo(spread.dtype).eps * used.sum()
    weights = used / used.sum() - jnp.where(is_one_height, 0, mean * centred / spread)
    return (weights @ jnp.where(used[:, None], derivatives, 0)).astype(level.dtype)


def log_gradient_by_differences(
    height: Callable[[Array, Array], Array], points: Points, level: Array, steps: Array
) -> Array:
    """The gradient of the event's log probability, where `height(scores, change)` may jump.

    To first order, what a step `δ` brings into the event is what `−δ` takes out. So with `K(δ)` the
    share of the points that stay, the change is `log K(δ) − log K(−δ)`. Each of `steps` (a row
    each) is shortened as far as it still moves enough points.
    """

    def log_kept(points: Points, step: Array) -> Array:
        inside = points.heights >= level

        def side(change: Array) -> Array:
            kept = jnp.sum(inside & (height(points.scores, change) >= level))
            return jnp.log((kept + 0.5) / (inside.sum() + 0.5)).astype(step.dtype)

        return lax.map(side, jnp.stack([step, -step]))

    def along(step: Array) -> Array:
        few = Points(points.scores[::_TRIAL], points.heights[::_TRIAL])
        scales = jnp.array(_SCALES, step.dtype)
        lost = -lax.map(lambda scale: log_kept(few, scale * step).sum(), scales)
        scale = jnp.min(scales, where=lost >= _LEAVING, initial=scales[0])
        ahead, back = log_kept(points, scale * step)
        return (ahead - back) / scale

    slopes = lax.map(along, steps)
    return lax.linalg.triangular_solve(steps, slopes[:, None], left_side=True, lower=True)[:, 0]
