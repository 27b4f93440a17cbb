"""The damped Gauss–Newton loop that solves every problem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.status import Status
from jaxcal.numerics.curvature import Curvature, Root, add_up
from jaxcal.numerics.lanes import any_lane, select
from jaxcal.solve.trust_region import (
    Secant,
    confine,
    extrapolated,
    norm,
    predicted_gain,
    trust_step,
)

RUNNING = -1
NEEDS_CARE = 99  # how a solve that is not `careful` ends when it meets what only such a one handles
FAR = 30  # a start is far if the first step would be this many times its own size
_CLOSE = 1  # standard errors from a stationary point, within which steps are extrapolated
NEAR = 1e-2  # within this many standard errors of a stationary point, a stall is not a failure


class Search(NamedTuple):
    """Where to start, where to look, and for how long."""

    start: Array
    bounds: tuple[Array, Array] | None
    max_steps: Array


class Accuracy(NamedTuple):
    tolerance: float  # distance to the stationary point at which to stop, in standard errors
    cutoff: float  # relative size below which a singular value of the Jacobian is noise
    # Whether ill-conditioning, broken derivatives and stalls are dealt with. Most solves meet
    # none of them, and compile and run twice as fast without that code.
    careful: bool = True
    smooth: bool = False  # whether the objective is smooth enough to extrapolate the last steps


class Local(NamedTuple):
    """The objective near one point."""

    value: Array
    gradient: Array
    curvature: Curvature
    unit: Array  # the decrement at one standard error from the optimum
    rounding: Array  # the decrement that rounding alone can cause


class Outcome(NamedTuple):
    theta: Array
    local: Local
    status: Array
    steps: Array
    kept: Any  # what `linearise` returned beside `local`, at `theta`


# Called with a point, and a mask of the parameters whose derivatives are to be taken as zero.
Linearise = Callable[[Array, Array], tuple[Local, Any]]


class _Loop(NamedTuple):
    theta: Array
    local: Local
    status: Array
    steps: Array
    kept: Any
    stale: Array  # whether `kept` is that of a refused trial
    trial: Array
    fresh: Array  # the trial is a start or restart: take it as it is
    widest: Array  # the largest norm that each column has had
    radius: Array
    length: Array  # of the step to the trial
    gain: Array  # that the quadratic model predicts for the trial
    near: Array
    best: Array  # the least decrement so far
    idle: Array  # steps since `best` last fell
    goal: Array
    dead: Array
    pressed: Array  # the bounds that cut the last step short
    stalled_at: Array
    proposed: Array  # the Gauss–Newton move behind the trial
    close: Array  # whether that was undamped, and short enough to extrapolate from


def minimise(
    linearise: Linearise,
    search: Search,
    accuracy: Accuracy,
    blank: Any = None,
    enough: Array | float = 0.0,
) -> Outcome:
    """Minimise from `search.start`, or only until the decrement falls by the factor `enough`.

    `blank` has the structure of what `linearise` keeps. Carrying that out of the loop spares a
    second copy of the model in the program.
    """
    start = search.start
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(old: _Loop) -> _Loop:
        # In a batch, a lane that has ended stands still until the others have.
        running = old.status == RUNNING
        tried, kept = linearise(old.trial, old.dead)
        move = old.trial - old.theta
        finite = jnp.isfinite(tried.value + add_up(tried.gradient + tried.curvature.scale))
        ratio = _gain_ratio(old, tried, move, finite, eps)
        accept = running & (old.fresh | (ratio > 1e-4))
        theta, local = select(accept, (old.trial, tried), (old.theta, old.local))

        scale, size = local.curvature.scale, jnp.maximum(jnp.abs(theta), jnp.abs(start))
        live = jnp.where(local.gradient == 0, 0, scale)
        widest = jnp.where(old.fresh, live, jnp.maximum(old.widest, live))
        extent, descent = norm(theta * widest), norm(local.gradient / scale)
        radius = jnp.where(
            old.fresh,
            jnp.where(extent > 1e-14 * descent, extent, descent),
            _next_radius(old.radius, old.length, ratio),
        )
        # A parameter with little effect would be free to run off to where it has none.
        leash = jnp.minimum(radius, extent) / 2 / jnp.where(size > 0, size, jnp.inf)
        metric = jnp.maximum(jnp.where(widest > 0, widest, scale), leash)
        radius = jnp.where(running, radius, jnp.inf)
        room = search.bounds and (search.bounds[0] - theta, search.bounds[1] - theta)
        step = trust_step(local.gradient, local.curvature, metric, radius, room, accuracy.cutoff)
        ahead, decrement = step.move, step.decrement
        if accuracy.smooth:
            change = tried.gradient - old.local.gradient
            last = Secant(old.proposed, move, change, accept & old.close & ~old.fresh)
            ahead = extrapolated(step, last, local.gradient)
        trial, pressed = _inside(search.bounds, theta, ahead, local, old.pressed)
        gain = predicted_gain(local.gradient, local.curvature, trial - theta)

        near = decrement <= NEAR**2 * local.unit + 1e4 * local.rounding
        idle = jnp.where(near & (decrement >= old.best), old.idle + 1, 0)
        patience = jnp.where(decrement <= 1e-12 * local.unit + 10 * local.rounding, 2, 8)
        goal = jnp.where(old.steps < 0, enough * decrement, old.goal)
        tolerated = accuracy.tolerance**2 * local.unit + 0.01 * local.rounding
        length = norm(metric * (trial - theta))
        stuck = running & ((~accept & ~near & (gain / local.unit <= eps)) | (length == 0))
        arrived = (decrement <= jnp.maximum(tolerated, goal)) | (idle >= patience) | (stuck & near)

        steps = old.steps + running
        endings: list[tuple[Array, int]] = [
            ((steps >= search.max_steps) | callers.has_left(steps), Status.MAX_STEPS),
            (arrived, Status.CONVERGED),
        ]
        dead, stalled_at = old.dead, old.stalled_at
        if accuracy.careful:
            # A stall may be the metric's fault, or that of a parameter that has lost all effect.
            # Restart without either, for as long as restarts gain something.
            hopeless = stuck & ~arrived & (local.value >= stalled_at - NEAR**2 * local.unit)
            faded = (scale < 1e-6 * widest) & (scale * size < 1e-5 * jnp.sqrt(local.unit))
            dead = dead | (stuck & ~arrived & ~hopeless & faded)
            stalled_at = jnp.where(stuck, local.value, stalled_at)
            endings += [(hopeless, Status.STALLED), (old.fresh & ~finite, Status.NOT_FINITE)]
        else:
            far = old.fresh & (extent > 0) & (FAR * extent < descent)
            broken = (old.fresh | jnp.isfinite(tried.value)) & ~finite
            endings += [(local.curvature.ill | broken | far | (stuck & ~arrived), NEEDS_CARE)]
            endings += [(old.fresh & ~jnp.isfinite(tried.value), Status.NOT_FINITE)]
        status = jnp.int32(RUNNING)
        for condition, ending in endings:
            status = jnp.where(condition, jnp.int32(ending), status)
        status = jnp.where(running, status, old.status)
        return _Loop(
            theta=theta,
            local=local,
            status=status,
            steps=steps,
            kept=kept,
            stale=(blank is not None) & running & ~accept,
            trial=jnp.where(stuck | (status != RUNNING), theta, trial),
            fresh=stuck,
            widest=widest,
            radius=radius,
            length=length,
            gain=gain,
            near=near,
            best=jnp.where(near, jnp.minimum(old.best, decrement), jnp.inf),
            idle=idle,
            goal=goal,
            dead=dead,
            pressed=pressed,
            stalled_at=stalled_at,
            proposed=step.move,
            close=step.undamped & (decrement <= _CLOSE**2 * local.unit),
        )

    def unfinished(loop: _Loop) -> Array:
        return any_lane((loop.status == RUNNING) | loop.stale)

    return Outcome(*lax.while_loop(unfinished, advance, _beginning(start, blank, accuracy))[:5])


def unstarted(start: Array, blank: Any, accuracy: Accuracy) -> Outcome:
    """An outcome of the right structure, for a loop to begin with."""
    return Outcome(*_beginning(start, blank, accuracy)[:5])._replace(steps=jnp.int32(0))


def _gain_ratio(old: _Loop, tried: Local, move: Array, finite: Array, eps: float) -> Array:
    """The actual gain of a step over the predicted one; negative where either is of no use."""
    local = old.local
    gain = local.value - tried.value
    # A difference of values is mostly rounding long before the gradient is, so small gains are
    # measured by the trapezoid rule on the gradient. This supplies the last digits.
    noise = 100 * eps * jnp.abs(local.value) + jnp.sqrt(local.rounding * local.unit) * 10
    small = (old.near | (old.gain < noise)) & (gain > -noise - 10 * NEAR**2 * local.unit)
    gain = jnp.where(small, -add_up((local.gradient + tried.gradient) * move) / 2, gain)
    usable = finite & (old.gain > 0)
    return jnp.where(usable, gain, -1) / jnp.where(usable, old.gain, 1)


def _next_radius(radius: Array, length: Array, ratio: Array) -> Array:
    grown = jnp.maximum(radius, jnp.where(ratio > 0.95, 3, 2) * length)
    shrunk = jnp.minimum(radius, length) * jnp.where(ratio > 0, 0.5, 0.25)
    return jnp.where(ratio > 0.75, grown, jnp.where(ratio > 0.25, radius, shrunk))


def _inside(
    bounds: tuple[Array, Array] | None, theta: Array, wanted: Array, local: Local, pressed: Array
) -> tuple[Array, Array]:
    """The trial point for the `wanted` move, and the parameters that a bound cut short."""
    if bounds is None:
        return theta + wanted, pressed
    low, high = bounds
    # Models are often degenerate on a bound (a zero width), so only a second push reaches it.
    reach = jnp.where(pressed, 1, 0.9).astype(theta.dtype)
    allowed = (reach * (low - theta), reach * (high - theta))
    move = confine(wanted, allowed, local.gradient, local.curvature)
    trial = jnp.where(move <= low - theta, low, jnp.where(move >= high - theta, high, theta + move))
    return jnp.clip(trial, low, high), (wanted < allowed[0]) | (wanted > allowed[1])


def _beginning(start: Array, blank: Any, accuracy: Accuracy) -> _Loop:
    p = len(start)
    zero, infinity = jnp.zeros((), start.dtype), jnp.full((), jnp.inf, start.dtype)
    vector, matrix = jnp.zeros_like(start), jnp.zeros((p, p), start.dtype)
    no, none = jnp.bool_(False), jnp.zeros(p, bool)
    curvature = Curvature(
        matrix, vector, no, matrix if accuracy.careful else None, Root(matrix, none)
    )
    return _Loop(
        theta=start,
        local=Local(zero, vector, curvature, zero, zero),
        status=jnp.int32(RUNNING),
        steps=jnp.int32(-1),
        kept=blank,
        stale=no,
        trial=start,
        fresh=~no,
        widest=vector,
        radius=zero,
        length=zero,
        gain=zero,
        near=no,
        best=infinity,
        idle=jnp.int32(0),
        goal=zero,
        dead=none,
        pressed=none,
        stalled_at=infinity,
        proposed=vector,
        close=no,
    )
