"""One Gauss–Newton step: judge the last trial, and choose the next."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.core import callers
from jaxcal.core.status import Status
from jaxcal.numerics.curvature import Curvature, Root, add_up
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import PyTree, namespace
from jaxcal.solve.convergence import Approach
from jaxcal.solve.local import (
    FAR,
    NEAR,
    RETRY_WITH_FALLBACKS,
    RUNNING,
    Accuracy,
    Linearise,
    Local,
    Search,
)
from jaxcal.solve.trust_region import (
    Secant,
    confine,
    extrapolated,
    norm,
    predicted_gain,
    trust_step,
)

# Ratios of the actual gain to the predicted one. All but the last are MINPACK's (Moré, 1978).
_ACCEPTED, _POOR, _GOOD, _EXACT = 1e-4, 0.25, 0.75, 0.95
# The new radius, as a multiple of the last step, after an exact, good, poor or negative ratio.
_AFTER_EXACT, _AFTER_GOOD, _AFTER_POOR, _AFTER_LOSS = 3, 2, 0.5, 0.25
_AS_GOOD_AS_ZERO = 1e-14  # of the first step's length: a start this small sets no radius
_CLOSE = 1  # standard errors from a stationary point, within which steps are extrapolated
_FIRST_REACH = 0.9  # of the way to a bound
_LONG = 200  # steps, after which the fast path may be stuck without knowing it


class Region(NamedTuple):
    """The trust region, in which each parameter is scaled by the largest norm of its column."""

    radius: Array
    column_norms: Array


class Trial(NamedTuple):
    """The next point to evaluate."""

    theta: Array
    is_start: Array  # or restart, which is taken as it is
    length: Array  # of the step to it, in the region's metric
    gain: Array  # that the quadratic model predicts
    hit_bound: Array  # the parameters whose move was cut short
    proposed: Array  # the Gauss–Newton move behind it
    is_close: Array  # whether that was undamped, and short enough to extrapolate from


class Iterate(NamedTuple):
    theta: Array
    local: Local
    status: Array
    steps: Array
    kept: PyTree  # what `linearise` returned beside `local`
    stale: Array  # whether `kept` is that of a refused trial
    trial: Trial
    region: Region
    approach: Approach
    frozen: Array  # the parameters that have lost all effect, whose derivatives count as zero
    predicted: Array  # the largest decrement lately, of those that were not near

    @classmethod
    def unstarted(cls, start: Array, blank: PyTree, accuracy: Accuracy) -> Iterate:
        xp = namespace(start)
        zero = xp.zeros((), start.dtype)
        vector = xp.zeros_like(start)
        matrix = xp.zeros(2 * start.shape, start.dtype)
        no, none = xp.bool_(False), xp.zeros(start.shape, bool)
        triangle = matrix if accuracy.with_fallbacks else None
        curvature = Curvature(matrix, vector, no, triangle, Root(matrix, none))
        return cls(
            theta=start,
            local=Local(zero, vector, curvature, zero, zero),
            status=xp.int32(RUNNING),
            steps=xp.int32(0),
            kept=blank,
            stale=no,
            trial=Trial(start, ~no, zero, zero, none, vector, no),
            region=Region(zero, vector),
            approach=Approach.unstarted(zero),
            frozen=none,
            predicted=zero,
        )

    def restarted(self, condition: Array, theta: Array) -> Iterate:
        """Where `condition` holds, running again from `theta` in a new region."""
        xp = namespace(theta)
        point = xp.where(condition, theta, self.trial.theta)
        trial = self.trial._replace(theta=point, is_start=self.trial.is_start | condition)
        return self._replace(trial=trial, status=xp.where(condition, RUNNING, self.status))

    def ended(self, condition: Array, status: Array | int) -> Iterate:
        """Where `condition` holds, ended with `status`. Only what is stale is evaluated again."""
        xp = namespace(self.theta)
        trial = self.trial._replace(theta=xp.where(condition, self.theta, self.trial.theta))
        return self._replace(trial=trial, status=xp.where(condition, status, self.status))


def step(
    old: Iterate, linearise: Linearise, search: Search, accuracy: Accuracy, enough: Array | float
) -> Iterate:
    """In a batch, a lane that has ended stands still until the others have. In NumPy or JAX."""
    xp = namespace(old.theta)
    running = old.status == RUNNING
    is_start = old.trial.is_start
    if search.resume is not None:
        distance = 2 * old.trial.gain / old.local.decrement_at_one_se
        linearise = search.resume(old.kept, xp.where(is_start | old.stale, xp.inf, distance))
    tried, kept = linearise(old.trial.theta, old.frozen)
    finite = xp.isfinite(tried.value + add_up(tried.gradient + tried.curvature.scale))
    ratio = _gain_ratio(old, tried, finite)
    accept = running & (is_start | (ratio > _ACCEPTED))
    theta, local = select(accept, (old.trial.theta, tried), (old.theta, old.local))

    region, metric, is_far = _next_region(old, theta, local, ratio, search.start)
    radius = xp.where(running, region.radius, xp.inf)
    secant = Secant(
        proposed=old.trial.proposed,
        taken=old.trial.theta - old.theta,
        gradient_change=tried.gradient - old.local.gradient,
        valid=accept & old.trial.is_close & ~is_start,
    )
    trial, decrement = _next_trial(
        theta, local, metric, radius, secant, old.trial.hit_bound, search, accuracy
    )
    approach, arrived = old.approach.advanced(local, decrement, accuracy.tolerance, enough)
    # A step that has overflowed promises nothing either.
    promising = trial.gain / local.decrement_at_one_se > float(xp.finfo(theta.dtype).eps)
    stuck = (~accept & ~approach.near & ~promising) | (trial.length == 0)
    arrived |= stuck & approach.near

    steps = old.steps + (running & ~is_start)
    endings: list[tuple[Array, int]] = [
        (stuck, Status.STALLED),
        ((steps >= search.max_steps) | callers.has_left(steps), Status.MAX_STEPS),
        (arrived, Status.CONVERGED),
    ]
    if accuracy.with_fallbacks:
        endings.append((is_start & ~finite, Status.NOT_FINITE))
    else:
        broken = (is_start | xp.isfinite(tried.value)) & ~finite
        ill = local.curvature.ill
        long = (steps >= _LONG) & ~arrived
        if accuracy.watchful:
            # A Cholesky factor of few digits still shows whether the search runs to infinity.
            doubt = ill & (is_start | approach.near | ~xp.isfinite(decrement) | long)
        else:
            doubt = ill | long
        has_trouble = doubt | broken | (is_start & is_far) | (stuck & ~arrived)
        endings.append((has_trouble, RETRY_WITH_FALLBACKS))
        endings.append((is_start & ~xp.isfinite(tried.value), Status.NOT_FINITE))
    status = xp.int32(RUNNING)
    for condition, ending in endings:  # the last that holds decides
        status = xp.where(condition, xp.int32(ending), status)
    status = xp.where(running, status, old.status)
    return Iterate(
        theta=theta,
        local=local,
        status=status,
        steps=steps,
        kept=kept,
        stale=(kept is not None) & running & ~accept,
        trial=trial._replace(theta=xp.where(status == RUNNING, trial.theta, theta)),
        region=region,
        approach=approach,
        frozen=old.frozen,
        predicted=xp.maximum(old.predicted, xp.where(approach.near, 0, decrement)),
    )


def _gain_ratio(old: Iterate, tried: Local, finite: Array) -> Array:
    """The actual gain of a step over the predicted one; negative where either is of no use."""
    xp = namespace(old.theta)
    local, predicted = old.local, old.trial.gain
    gain = local.value - tried.value
    noise = local.value_noise
    # A difference of values is mostly rounding long before the gradient is, so small gains are
    # measured by the trapezoid rule on the gradient. This supplies the last digits.
    is_no_clear_loss = gain > -noise - 10 * NEAR**2 * local.decrement_at_one_se
    small = (old.approach.near | (predicted < noise)) & is_no_clear_loss
    by_gradient = -add_up((local.gradient + tried.gradient) * (old.trial.theta - old.theta)) / 2
    gain = xp.where(small, by_gradient, gain)
    usable = finite & (predicted > 0)
    return xp.where(usable, gain, -1) / xp.where(usable, predicted, 1)


def _next_region(
    old: Iterate, theta: Array, local: Local, ratio: Array, start: Array
) -> tuple[Region, Array, Array]:
    """The region, its metric, and whether the way down is far longer than `theta` itself."""
    xp = namespace(theta)
    scale, is_start = local.curvature.scale, old.trial.is_start
    norms = xp.where(local.gradient == 0, 0, scale)
    norms = xp.where(is_start, norms, xp.maximum(old.region.column_norms, norms))
    extent = norm(theta * norms)
    descent = norm(local.gradient / scale)

    radius, length = old.region.radius, old.trial.length
    grown = xp.maximum(radius, xp.where(ratio > _EXACT, _AFTER_EXACT, _AFTER_GOOD) * length)
    shrunk = xp.minimum(radius, length) * xp.where(ratio > 0, _AFTER_POOR, _AFTER_LOSS)
    radius = xp.where(ratio > _GOOD, grown, xp.where(ratio > _POOR, radius, shrunk))
    first_radius = xp.where(extent > _AS_GOOD_AS_ZERO * descent, extent, descent)
    radius = xp.where(is_start, first_radius, radius)

    # Cap the steps of an insensitive parameter, or it would drift to where its gradient vanishes.
    size = xp.maximum(xp.abs(theta), xp.abs(start))
    min_scale = xp.minimum(radius, extent) / 2 / xp.where(size > 0, size, xp.inf)
    metric = xp.maximum(xp.where(norms > 0, norms, scale), min_scale)
    return Region(radius, norms), metric, (extent > 0) & (FAR * extent < descent)


def _next_trial(
    theta: Array,
    local: Local,
    metric: Array,
    radius: Array,
    secant: Secant,
    hit_bound: Array,
    search: Search,
    accuracy: Accuracy,
) -> tuple[Trial, Array]:
    """The trial, and the decrement at `theta`."""
    room = search.bounds and (search.bounds[0] - theta, search.bounds[1] - theta)
    damped = trust_step(local.gradient, local.curvature, metric, radius, room, accuracy.cutoff)
    move = extrapolated(damped, secant, local.gradient) if accuracy.smooth else damped.move
    point, hit_bound = _inside(search.bounds, theta, move, local, hit_bound)
    trial = Trial(
        theta=point.astype(theta.dtype),
        is_start=namespace(theta).bool_(False),
        length=norm(metric * (point - theta)),
        gain=predicted_gain(local.gradient, local.curvature, point - theta),
        hit_bound=hit_bound,
        proposed=damped.move,
        is_close=damped.undamped & (damped.decrement <= _CLOSE**2 * local.decrement_at_one_se),
    )
    return trial, damped.decrement


def _inside(
    bounds: tuple[Array, Array] | None, theta: Array, wanted: Array, local: Local, hit_bound: Array
) -> tuple[Array, Array]:
    """The trial point for the `wanted` move, and the parameters that a bound cut short."""
    xp = namespace(theta)
    if bounds is None:
        return theta + wanted, hit_bound
    low, high = bounds
    # Models are often degenerate on a bound (a zero width), so only a second push reaches it.
    reach = xp.where(hit_bound, 1, _FIRST_REACH).astype(theta.dtype)
    allowed = (reach * (low - theta), reach * (high - theta))
    move = confine(wanted, allowed, local.gradient, local.curvature)
    point = xp.where(move <= low - theta, low, xp.where(move >= high - theta, high, theta + move))
    return xp.clip(point, low, high), (wanted < allowed[0]) | (wanted > allowed[1])
