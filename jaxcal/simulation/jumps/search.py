"""Gauss–Newton on an objective that is rough at scales below its standard errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.bounds import Box
from jaxcal.core.status import Status
from jaxcal.numerics.lanes import any_lane, select
from jaxcal.numerics.namespace import PyTree
from jaxcal.simulation.jumps.stencil import are_well_scaled, steps_for
from jaxcal.solve.local import RUNNING, Outcome, Search

_FIRST_RADIUS = 2.0
# A step with little effect grows, but beyond its parameter's size only if nothing else helps.
_FIRST_REACH, _LAST_REACH = 0.5, 500
_RIDGE = 0.02  # keeps the search from following noise where the objective is level
_ROUGHEST = 0.25  # a larger error in the gain that gradients imply is no longer noise
_SLIGHT, _PATIENCE = 0.01, 12
_RENEWALS = 12  # the most times that the search stays in place to rescale its steps


class Quadratic(NamedTuple):
    """The objective near a point, scaled so that a step of the differences costs about ½."""

    value: Array
    gradient: Array
    gram: Array
    metric: Array  # in which such a step has length one


# Takes differences at a point with given steps. It may return anything else to keep.
Expand = Callable[[Array, Array], tuple[Quadratic, PyTree]]


class _Point(NamedTuple):
    theta: Array
    local: Quadratic
    kept: PyTree  # what `expand` returned beside that
    well_scaled: Array  # whether the steps behind `local` had the right size
    limited: Array  # whether `reach` kept one of them from growing


class _Loop(NamedTuple):
    point: _Point  # the last that was accepted
    status: Array
    trials: Array
    reach: Array  # the longest step, as a multiple of its parameter's size
    steps: Array  # for the differences at the trial
    trial: Array
    fresh: Array  # the trial is the start, or the same point with other steps
    radius: Array
    renewals: Array
    best: Array  # the value when it last fell by more than a slight amount
    stale_trials: Array  # trials since then


def minimise(
    expand: Expand, search: Search, steps: Array, tolerance: Array, blank: PyTree
) -> Outcome:
    """Find where the differenced gradient vanishes, to `tolerance` in units of its steps.

    `blank` has the structure of what `expand` keeps.
    """

    size = jnp.maximum(jnp.abs(search.start), 1)

    def advance(old: _Loop) -> _Loop:
        tried, kept = expand(old.trial, old.steps)
        longest = old.reach * jnp.maximum(jnp.abs(old.trial), size)
        limited = (jnp.diag(steps_for(tried.metric)) > 2 * longest).any()
        tried = tried._replace(metric=tried.metric + jnp.diag(1 / longest**2))
        finite = jnp.isfinite(tried.value + tried.gradient.sum() + tried.metric.sum())
        move = old.trial - old.point.theta
        length = _length(move, old.point.local.metric)
        ratio = jnp.where(finite, _gain_ratio(old.point, tried, move, length), -1)
        accept = old.fresh | (ratio > 0)
        found = _Point(old.trial, tried, kept, are_well_scaled(old.steps, tried.metric), limited)
        theta, local, _, well_scaled, limited = point = select(accept, found, old.point)
        may_renew = ~well_scaled & (old.renewals < _RENEWALS)
        radius = jnp.where(ratio > 0.75, jnp.maximum(old.radius, 2.5 * length), old.radius)
        radius = jnp.where(ratio < 0.25, 0.4 * length, radius)
        radius = jnp.where(old.fresh | (~accept & may_renew & finite), old.radius, radius)

        newton, step = _moves(local, theta, radius, search.bounds)
        distance = _length(newton, local.gram + _RIDGE * local.metric)
        # If the gradient changes sign within so short a move, its noise hides any better point.
        radius_collapsed = radius < tolerance
        # Along an unidentified direction, noise would keep the search moving without end.
        gained = old.fresh | (local.value < old.best - _SLIGHT)
        stale_trials = jnp.where(gained, 0, old.stale_trials + 1)
        is_stale = (stale_trials >= _PATIENCE) & (distance < 1)
        done = (distance < tolerance) | radius_collapsed | is_stale
        extend = done & limited & (old.reach < _LAST_REACH)
        renew = extend | (may_renew & (done | (~accept & finite)))
        stalled = radius_collapsed & (distance > 1) & ~(finite & well_scaled)

        trials = old.trials + 1
        out_of_steps = (trials >= search.max_steps) | callers.has_left(trials)
        status = jnp.where(out_of_steps, Status.MAX_STEPS, RUNNING)
        status = jnp.where(done & ~renew, Status.CONVERGED, status)
        status = jnp.where(stalled & ~renew, Status.STALLED, status)
        status = jnp.where(old.fresh & ~finite, Status.NOT_FINITE, status)
        step = step / jnp.maximum(jnp.max(jnp.abs(step) / (2 * longest)), 1)
        trial = theta + step
        if search.bounds is not None:
            low, high = search.bounds
            trial = jnp.where(step >= high - theta, high, trial)
            trial = jnp.where(step <= low - theta, low, trial)
        new = _Loop(
            point=point,
            status=status.astype(jnp.int32),
            trials=trials,
            reach=jnp.where(extend, 4 * old.reach, old.reach),
            steps=jnp.where(well_scaled, old.steps, steps_for(local.metric)),
            trial=jnp.where(renew | (status != RUNNING), theta, trial),
            fresh=renew,
            radius=jnp.where(renew, jnp.maximum(radius, 1), radius),
            renewals=old.renewals + renew,
            best=jnp.where(gained, local.value, old.best),
            stale_trials=stale_trials,
        )
        return select(old.status == RUNNING, new, old)

    start = search.start
    zero, matrix = jnp.zeros((), start.dtype), jnp.zeros_like(steps)
    nowhere = Quadratic(zero, jnp.zeros_like(start), matrix, matrix)
    first = _Loop(
        point=_Point(start, nowhere, blank, jnp.bool_(False), jnp.bool_(False)),
        status=jnp.int32(RUNNING),
        trials=jnp.int32(-1),
        reach=zero + _FIRST_REACH,
        steps=steps,
        trial=start,
        fresh=jnp.bool_(True),
        radius=zero + _FIRST_RADIUS,
        renewals=jnp.int32(0),
        best=zero,
        stale_trials=jnp.int32(0),
    )
    end = lax.while_loop(lambda loop: any_lane(loop.status == RUNNING), advance, first)
    return Outcome(end.point.theta, None, end.status, end.trials, end.point.kept)  # type: ignore[arg-type]


def settle(expand: Expand, theta: Array, steps: Array, blank: PyTree) -> PyTree:
    """What `expand` keeps at `theta`, once its steps have the right size."""
    floor = jnp.diag(1 / (_FIRST_REACH * jnp.maximum(jnp.abs(theta), 1)) ** 2)

    def renew(state: tuple[Array, Array, PyTree]) -> tuple[Array, Array, PyTree]:
        left, steps, _ = state
        local, kept = expand(theta, steps)
        metric = local.metric + floor
        done = are_well_scaled(steps, metric) | ~jnp.isfinite(metric).all()
        return jnp.where(done, 0, left - 1), steps_for(metric), kept

    first = jnp.int32(_RENEWALS), steps, blank
    return lax.while_loop(lambda state: state[0] > 0, renew, first)[2]


def _gain_ratio(old: _Point, tried: Quadratic, move: Array, length: Array) -> Array:
    """The actual gain of a move over the predicted one."""
    local = old.local
    predicted = -move @ (local.gradient + local.gram @ move / 2)
    # Over less than a step, a difference of values is mostly roughness. The gradients average it.
    by_gradients = -move @ (local.gradient + tried.gradient) / 2
    by_values = local.value - tried.value
    smooth = old.well_scaled & (length <= 1) & (jnp.abs(by_gradients - by_values) < _ROUGHEST)
    gain = jnp.where(smooth, by_gradients, by_values)
    return jnp.where(predicted > 0, gain / predicted, -1)


def _moves(
    local: Quadratic, theta: Array, radius: Array, bounds: Box | None
) -> tuple[Array, Array]:
    """The Gauss–Newton move, and a damped one that stays within `radius`."""
    scale = jnp.sqrt(jnp.diag(local.metric))
    gradient = local.gradient / scale
    room = None
    if bounds is not None:
        # A simulator is often degenerate on a bound, so only a move from close by reaches it.
        sides = jnp.stack(bounds) - theta
        room = jnp.where(jnp.abs(sides) * scale < 0.3, sides, 0.9 * sides)

    def damped(damping: Array) -> Array:
        matrix = (local.gram + damping * local.metric) / scale / scale[:, None]
        if room is None:
            return -jnp.linalg.solve(matrix, gradient) / scale
        return _within(matrix, gradient, room, scale)

    slope = jnp.linalg.norm(steps_for(local.metric) @ local.gradient)
    damping = jnp.maximum(_RIDGE, slope / radius - 1)
    newton, move = jax.vmap(damped)(jnp.stack([jnp.full_like(damping, _RIDGE), damping]))
    return newton, move * jnp.minimum(1, radius / _length(move, local.metric))


def _within(matrix: Array, gradient: Array, room: Array, scale: Array) -> Array:
    """Minimise a scaled quadratic, holding each parameter that leaves its `room` at the edge."""
    low, high = room
    identity = jnp.eye(len(gradient), dtype=gradient.dtype)

    def refine(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        move, held = state
        system = jnp.where(held[:, None], identity, matrix)
        free = jnp.linalg.solve(system, jnp.where(held, move * scale, -gradient)) / scale
        wanted = jnp.where(held, move, free)
        return jnp.clip(wanted, low, high), held | (wanted < low) | (wanted > high)

    hit_bound = ((low == 0) & (gradient > 0)) | ((high == 0) & (gradient < 0)) | (low == high)
    return lax.fori_loop(0, 3, refine, (jnp.zeros_like(gradient), hit_bound))[0]


def _length(move: Array, metric: Array) -> Array:
    return jnp.sqrt(jnp.maximum(move @ metric @ move, 0))
