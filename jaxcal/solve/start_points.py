"""Where to start again: spread round the user's start, or beside a point that will not do."""

from __future__ import annotations

import numpy as np
from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.core.status import Status
from jaxcal.numerics.curvature import times
from jaxcal.numerics.namespace import namespace
from jaxcal.solve.local import generic_direction

_PROBE = 0.3  # of a parameter's size


def latin_hypercube(count: int, size: int, seed: int) -> np.ndarray:
    # SciPy's would import all of scipy.stats, which takes as long as a first fit compiles.
    random = np.random.default_rng(seed)
    strata = random.permuted(np.tile(np.arange(count), (size, 1)), axis=1).T
    return (strata + random.random((count, size))) / count


def probe(solution: Solution, start: Array, bounds: Box | None, second: Array) -> Array:
    """The first or `second` point from which a search may get past `solution`.

    Where rank is lost, the point may be a saddle, such as two equal terms: so step either way along
    the null space. A valley that runs to infinity often comes back with the signs of its
    parameters reversed, as a decay passes through a straight line into a growth.
    """
    xp = namespace(start)
    theta, scale = solution.theta, solution.scale
    size = xp.maximum(xp.abs(theta), xp.abs(start))
    size = xp.where(size > 0, size, 1)
    generic = generic_direction(theta)
    # A projection does not depend on which basis of the null space the solve happened to find.
    null_space = xp.where(solution.determined, 0, solution.cov_factor)
    along = times(null_space, times(null_space.T, scale**2 * size * generic))
    step = _PROBE * along / xp.max(xp.abs(along) / size)
    aside = theta + xp.where(second, -step, step)

    # Near infinity the way back is slow, so go about one standard error beyond it.
    vagueness = standard_errors(solution) / xp.abs(theta)
    factor = xp.clip(xp.min(xp.where(vagueness > 1, vagueness, xp.inf)), 1, 1e3)
    reflected = -theta * xp.where(xp.abs(theta) > xp.abs(start), 1 / factor, factor)
    reflected = xp.where(vagueness > 1, reflected, theta)
    shaken = start + xp.where(start == 0, 1, start) * (generic - 1)
    again = xp.where(second, shaken, reflected)
    point = xp.where(solution.status == Status.CONVERGED, aside, again)
    point = xp.where(xp.isfinite(point), point, shaken)
    return point if bounds is None else xp.clip(point, *bounds)


def spread(cube: Array, start: Array, bounds: Box | None) -> Array:
    """Spread the cube over the bounds or, on an open side, over two decades round the start."""
    xp = namespace(start)
    low, high = bounds or (xp.full_like(start, -xp.inf), xp.full_like(start, xp.inf))

    def around(distance: Array, unit: Array) -> Array:
        return xp.where(distance == 0, 1, distance) * 10 ** (2 * unit - 1)

    # With no bounds, a fifth of the points try the other sign; from zero, half do.
    flipped = xp.where(start == 0, 0.5, 0.2)
    other_sign = -around(start, cube / flipped)
    same_sign = around(start, (cube - flipped) / (1 - flipped))
    unbounded = xp.where(cube < flipped, other_sign, same_sign)
    decades = (low > 0) & (high > 1e3 * low)
    inside = xp.where(decades, low * (high / low) ** cube, low + cube * (high - low))
    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    above, below = low + around(start - low, cube), high - around(high - start, cube)
    return xp.select([has_low & has_high, has_low, has_high], [inside, above, below], unbounded)
