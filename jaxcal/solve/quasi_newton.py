"""BFGS steps from where Gauss–Newton has stalled.

Gauss–Newton never sees that it has reached a minimum at a kink, where the slope is not zero, nor
one where two terms merge, and the Jacobian misses the curvature that holds them together. BFGS
with a weak Wolfe line search learns the curvature in both cases (Lewis and Overton, *Nonsmooth
optimization via quasi-Newton methods*, 2013).
"""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.core import callers
from jaxcal.core.status import Status
from jaxcal.numerics.curvature import Curvature, add_up, damped_root, times, with_rank
from jaxcal.numerics.lanes import any_lane, select
from jaxcal.numerics.namespace import namespace, while_loop
from jaxcal.solve.local import (
    NEAR,
    RUNNING,
    Accuracy,
    Linearise,
    Local,
    Search,
    generic_direction,
    on_bound,
)
from jaxcal.solve.trust_region import norm

_DAMPING = 1e-2  # of the first curvature, which may be singular
_ARMIJO, _WOLFE = 1e-4, 0.5
_ROUGH = 1e-4  # standard errors
_BASE_STEPS, _STEPS_A_PARAMETER = 100, 50  # which make the limit on steps
_TRIALS = 30  # in one line search
_STEPS_IN_NOISE = 3  # that the gradient alone guides, once gains are below the value's rounding


class Polished(NamedTuple):
    theta: Array
    status: Array  # `RUNNING` if it gained something, but did not arrive
    steps: Array


class _Point(NamedTuple):
    theta: Array
    value: Array
    gradient: Array


class _LineSearch(NamedTuple):
    length: Array
    too_short: Array
    too_long: Array
    trials: Array


class _Loop(NamedTuple):
    point: _Point
    root: Array  # of the inverse Hessian
    line: _LineSearch
    steps: Array
    steps_in_noise: Array
    running: Array


def polish(
    linearise: Linearise,
    search: Search,
    accuracy: Accuracy,
    local: Local,
    frozen: Array,
    wanted: Array,
    enough: Array | float,
) -> Polished:
    """Minimise from `search.start`, where the objective is `local`. Does nothing unless `wanted`.

    If `enough` is positive, the objective will change again, and a rougher minimum will do.
    """
    xp = namespace(search.start)
    start, bounds = search.start, search.bounds
    scale, error = local.curvature.scale, xp.sqrt(local.decrement_at_one_se)
    held = frozen if bounds is None else frozen | (bounds[0] == bounds[1])
    plain = local.curvature._replace(triangle=None)  # the damping makes it well conditioned
    root = damped_root(plain, _DAMPING * scale, held, accuracy.cutoff).basis
    limit = xp.minimum(search.max_steps, _BASE_STEPS + _STEPS_A_PARAMETER * len(start))
    tolerance = xp.where(enough > 0, max(accuracy.tolerance, _ROUGH), accuracy.tolerance)
    noise = local.value_noise
    tolerated = tolerance**2 * local.decrement_at_one_se + local.noise_floor

    def evaluate(theta: Array) -> _Point:
        theta = theta.astype(start.dtype)
        inside = theta if bounds is None else xp.clip(theta, *bounds)
        found, _ = linearise(inside, frozen)
        # Beyond a bound the objective rises in a straight line, which makes the bound a kink.
        slope = xp.sign(theta - inside) * scale * error
        value = found.value + add_up(slope * (theta - inside))
        return _Point(theta, value, xp.where(theta == inside, found.gradient, slope))

    def advance(old: _Loop) -> _Loop:
        first = old.steps == 0
        half = -old.line.length * times(old.root.T, old.point.gradient)
        move = times(old.root, half)
        tried = evaluate(old.point.theta + move)
        slope = add_up(old.point.gradient * move)
        finite = xp.isfinite(tried.value + add_up(tried.gradient))
        falls = finite & (tried.value <= old.point.value + _ARMIJO * slope + noise)
        flattens = add_up(tried.gradient * move) >= _WOLFE * slope
        accept = falls & flattens & ~first

        point = select(accept | first, tried, old.point)
        updated = _updated(old.root, half, move, tried.gradient - old.point.gradient)
        root = xp.where(accept & xp.isfinite(updated).all(), updated, old.root)
        line = select(accept | first, _new_line(noise), _next_trial(old.line, falls))
        decrement = add_up(times(root.T, point.gradient) ** 2)
        steps_in_noise = xp.where(decrement < noise, old.steps_in_noise + accept, 0)
        goes_on = (decrement > tolerated) & (steps_in_noise <= _STEPS_IN_NOISE)
        has_steps = (line.trials < _TRIALS) & (old.steps + 1 < limit)
        running = goes_on & has_steps & xp.logical_not(callers.has_left(old.steps))
        new = _Loop(point, root, line, old.steps + 1, steps_in_noise, running)
        return select(old.running, new, old)

    # From the kink itself, the first line search would find no point that is lower.
    aside = start + NEAR * error * times(root, generic_direction(start))
    point = _Point(aside, local.value, xp.zeros_like(start))
    first = _Loop(point, root, _new_line(noise), xp.int32(0), xp.int32(0), wanted & (limit > 0))
    last = while_loop(lambda loop: any_lane(loop.running), advance, first)

    gain, slight = local.value - last.point.value, NEAR**2 * local.decrement_at_one_se + noise
    decrement = add_up(times(last.root.T, last.point.gradient) ** 2)
    cut_short = last.steps >= limit
    arrived = (decrement <= slight) & (gain >= -slight) & ~(cut_short & (gain > slight))
    status = xp.where(gain > slight, RUNNING, Status.STALLED)
    status = xp.where(arrived, Status.CONVERGED, status)
    status = xp.where(last.steps >= search.max_steps, Status.MAX_STEPS, status)
    theta = _settled(last.point, local, held, bounds, accuracy)
    theta = xp.where(arrived | (gain > 0), theta.astype(start.dtype), start)
    return Polished(theta, status.astype(xp.int32), last.steps)


def at_merged_terms(theta: Array, local: Local, bounds: tuple[Array, Array] | None) -> Curvature:
    """The curvature at a polished minimum, without the directions that vanish exactly there.

    The minimum is located only so closely, which leaves them small singular values. They show by a
    Gauss–Newton step that is long, although the slope is zero.
    """
    xp = namespace(theta)
    curvature, error = local.curvature, xp.sqrt(local.decrement_at_one_se)
    gradient = xp.where(on_bound(theta, bounds), 0, local.gradient)
    long = xp.abs(curvature.root.half_solve(gradient)) > NEAR * error
    flat = norm(gradient / curvature.scale) < NEAR / 10 * error
    rank = xp.where(flat & long.any(), xp.argmax(long), len(theta))
    return with_rank(curvature, rank)


def _updated(root: Array, half: Array, move: Array, gradient_change: Array) -> Array:
    """The BFGS update in product form, for `move = root @ half`. It stays positive definite."""
    curvature = add_up(move * gradient_change)
    length = namespace(root).sqrt(curvature * add_up(half**2))
    row = half / length - times(root.T, gradient_change) / curvature
    return root + move[:, None] * row


def _new_line(like: Array) -> _LineSearch:
    xp = namespace(like)
    one = xp.ones_like(like)
    return _LineSearch(one, 0 * one, xp.inf * one, xp.int32(0))


def _next_trial(line: _LineSearch, too_short: Array) -> _LineSearch:
    xp = namespace(too_short)
    low = xp.where(too_short, line.length, line.too_short)
    high = xp.where(too_short, line.too_long, line.length)
    length = xp.where(xp.isinf(high), 2 * low, (low + high) / 2)
    return _LineSearch(length, low, high, line.trials + 1)


def _settled(
    point: _Point, local: Local, held: Array, bounds: tuple[Array, Array] | None, accuracy: Accuracy
) -> Array:
    """The point, put on any bound that it all but touches, and on a definite side of any kink.

    The errors differ between the sides of a kink, and rounding must not choose between them.
    """
    xp = namespace(held)
    slack = accuracy.tolerance * xp.sqrt(local.decrement_at_one_se) / local.curvature.scale
    nudge = slack * generic_direction(slack)
    theta = point.theta + xp.where(held, 0, nudge)
    if bounds is None:
        return theta
    low, high = bounds
    theta = xp.where(point.theta <= low + 2 * slack, low, theta)
    return xp.where(point.theta >= high - 2 * slack, high, theta)
