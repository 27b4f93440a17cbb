"""The damped Gauss–Newton loop that solves every problem."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.status import Status
from jaxcal.numerics.curvature import Curvature, Root, add_up
from jaxcal.numerics.lanes import any_lane, replace_if, select
from jaxcal.solve.local import (
    NEAR,
    NEEDS_CARE,
    RUNNING,
    Accuracy,
    Linearise,
    Local,
    Outcome,
    Search,
)
from jaxcal.solve.quasi_newton import at_merged_terms, polish
from jaxcal.solve.stagnation import Drift, Progress
from jaxcal.solve.trust_region import (
    Secant,
    confine,
    extrapolated,
    norm,
    predicted_gain,
    trust_step,
)

FAR = 30  # a start is far if the first step would be this many times its own size
_CLOSE = 1  # standard errors from a stationary point, within which steps are extrapolated
_CLOSER = 0.999  # the factor by which the decrement must fall, for steps not to count as idle
_ROUGH_STEPS = 200  # after which a solve that is not careful gives up on an ill-conditioned path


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
    progress: Progress
    drift: Drift


class _Round(NamedTuple):
    """Gauss–Newton until it ends and, if it stalled, quasi-Newton steps from there."""

    outcome: Outcome
    dead: Array
    theta: Array  # where the next round starts
    verdict: Array  # unless `RUNNING`, the next round only evaluates `theta`, and ends with this


def minimise(
    linearise: Linearise,
    search: Search,
    accuracy: Accuracy,
    blank: Any = None,
    enough: Array | float = 0.0,
    at_kink: Array | None = None,
) -> Outcome:
    """Minimise from `search.start`, or only until the decrement falls by the factor `enough`.

    `blank` has the structure of what `linearise` keeps. Carrying that out of the loop spares a
    second copy of the model in the program. `at_kink` spares Gauss–Newton steps that would stall.
    """
    none = jnp.zeros(len(search.start), bool)
    if not (accuracy.careful and accuracy.polish):
        return Outcome(*_descend(linearise, search, accuracy, blank, enough, none)[:5])

    def advance(old: _Round) -> _Round:
        judged, steps = old.verdict != RUNNING, old.outcome.steps
        skip = ~judged & (steps == 0) & (False if at_kink is None else at_kink)
        rest = Search(
            old.theta, search.bounds, jnp.where(judged | skip, 0, search.max_steps - steps)
        )
        end = _descend(linearise, rest, accuracy, blank, enough, old.dead)
        steps += end.steps
        stalled = ~judged & (end.status == jnp.where(skip, Status.MAX_STEPS, Status.STALLED))
        rest = Search(end.theta, search.bounds, search.max_steps - steps)
        polished = polish(linearise, rest, accuracy, end.local, end.dead, stalled, enough)
        status = jnp.where(judged, old.verdict, jnp.where(stalled, RUNNING, end.status))
        outcome = Outcome(end.theta, end.local, status, steps + polished.steps, end.kept, judged)
        theta, verdict = select(stalled, polished[:2], (end.theta, status))
        return _Round(outcome, end.dead, theta, verdict)

    first = _Round(unstarted(search.start, blank, accuracy), none, search.start, jnp.int32(RUNNING))
    outcome = lax.while_loop(
        lambda round_: round_.outcome.status == RUNNING, advance, first
    ).outcome
    assert outcome.polished is not None
    local, arrived = outcome.local, outcome.polished & (outcome.status == Status.CONVERGED)
    merged = at_merged_terms(outcome.theta, local, search.bounds)
    curvature = select(arrived, merged, local.curvature)
    return outcome._replace(local=local._replace(curvature=curvature))


def _descend(
    linearise: Linearise,
    search: Search,
    accuracy: Accuracy,
    blank: Any,
    enough: Array | float,
    dead: Array,
) -> _Loop:
    start = search.start
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(old: _Loop) -> _Loop:
        # In a batch, a lane that has ended stands still until the others have.
        running = old.status == RUNNING
        tried, kept = linearise(old.trial, old.dead)
        move = old.trial - old.theta
        finite = jnp.isfinite(tried.value + add_up(tried.gradient + tried.curvature.scale))
        ratio = _gain_ratio(old, tried, move, finite)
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
        closer = decrement < _CLOSER * old.best
        idle = jnp.where(near & ~closer, old.idle + 1, 0)
        patience = jnp.where(decrement <= 1e-12 * local.unit + 10 * local.rounding, 2, 8)
        goal = jnp.where(old.steps < 0, enough * decrement, old.goal)
        tolerated = accuracy.tolerance**2 * local.unit + 0.01 * local.rounding
        length = norm(metric * (trial - theta))
        promising = gain / local.unit > eps  # which it is not if the step has overflowed
        stuck = running & ((~accept & ~near & ~promising) | (length == 0))
        arrived = (decrement <= jnp.maximum(tolerated, goal)) | (idle >= patience) | (stuck & near)

        predicted = jnp.where(near, 0, decrement)
        progress, closed = old.progress.advanced(accept & ~old.fresh, theta, local.value, predicted)
        progress = select(old.fresh, Progress.at(theta, local.value), progress)
        crawling = closed & progress.crawling
        drift = replace_if(
            closed, lambda: old.drift.advanced(theta, local, decrement, search), old.drift
        )
        drift = select(old.fresh, Drift.at(theta, local), drift)
        faded = (scale < 1e-6 * widest) & (scale * size < 1e-5 * jnp.sqrt(local.unit))
        fading = (faded & ~old.dead).any()
        stuck |= crawling & (fading | ~progress.moving)

        steps = old.steps + running
        endings: list[tuple[Array, int]] = [
            ((steps >= search.max_steps) | callers.has_left(steps), Status.MAX_STEPS),
            (drift.diverges, Status.DIVERGED),
            (arrived, Status.CONVERGED),
        ]
        dead, stalled_at = old.dead, old.stalled_at
        if accuracy.careful:
            # A stall may be the metric's fault, or that of a parameter that has lost all effect.
            # Restart without either, for as long as restarts gain something.
            gained = local.value < stalled_at - NEAR**2 * local.unit
            hopeless = stuck & ~arrived & ~gained & ~fading
            dead = dead | (stuck & ~arrived & ~hopeless & faded)
            stalled_at = jnp.where(stuck, local.value, stalled_at)
            endings += [(hopeless, Status.STALLED), (old.fresh & ~finite, Status.NOT_FINITE)]
        else:
            far = old.fresh & (extent > 0) & (FAR * extent < descent)
            broken = (old.fresh | jnp.isfinite(tried.value)) & ~finite
            # A Cholesky factor of few digits still shows whether the search runs to infinity.
            on_the_way = ~old.fresh & ~near & jnp.isfinite(decrement) & (steps < _ROUGH_STEPS)
            ill = local.curvature.ill & ~on_the_way
            endings += [(ill | broken | far | (stuck & ~arrived), NEEDS_CARE)]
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
            best=jnp.where(near, jnp.where(closer, decrement, old.best), jnp.inf),
            idle=idle,
            goal=goal,
            dead=dead,
            pressed=pressed,
            stalled_at=stalled_at,
            proposed=step.move,
            close=step.undamped & (decrement <= _CLOSE**2 * local.unit),
            progress=progress,
            drift=drift,
        )

    def unfinished(loop: _Loop) -> Array:
        return any_lane((loop.status == RUNNING) | loop.stale)

    return lax.while_loop(
        unfinished, advance, _beginning(start, blank, accuracy)._replace(dead=dead)
    )


def unstarted(start: Array, blank: Any, accuracy: Accuracy) -> Outcome:
    """An outcome of the right structure, for a loop to begin with."""
    polished = jnp.bool_(False) if accuracy.careful and accuracy.polish else None
    loop = _beginning(start, blank, accuracy)
    return Outcome(loop.theta, loop.local, loop.status, jnp.int32(0), loop.kept, polished)


def _gain_ratio(old: _Loop, tried: Local, move: Array, finite: Array) -> Array:
    """The actual gain of a step over the predicted one; negative where either is of no use."""
    local = old.local
    gain = local.value - tried.value
    # A difference of values is mostly rounding long before the gradient is, so small gains are
    # measured by the trapezoid rule on the gradient. This supplies the last digits.
    noise = local.value_noise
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
    local = Local(zero, vector, curvature, zero, zero)
    return _Loop(
        theta=start,
        local=local,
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
        progress=Progress.at(start, zero),
        drift=Drift.at(start, local),
    )
