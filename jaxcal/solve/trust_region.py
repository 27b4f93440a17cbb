"""One step of bounded length on a quadratic model, inside a box."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.numerics.curvature import Curvature, add_up, damped_root, times
from jaxcal.numerics.namespace import AnyArray, namespace, while_loop

_OVERSHOOT = 1.2  # of the radius, that a step may take; MINPACK allows 1.1
_DAMPING_TRIES = 20


class Step(NamedTuple):
    move: Array
    decrement: Array  # gᵀH⁻¹g of the undamped step: twice the gain that is still to be had
    undamped: Array


class _Search(NamedTuple):
    move: Array
    decrement: Array
    damping: Array
    held: Array
    tries: Array
    again: Array


def norm(vector: Array) -> Array:
    return namespace(vector).sqrt(add_up(vector**2))


def predicted_gain(gradient: Array, curvature: Curvature, move: Array) -> Array:
    """How far the quadratic model falls along `move`."""
    quadratic = move * times(curvature.gram, move)
    if curvature.triangle is not None:
        by_triangle = times(curvature.triangle, move) ** 2
        quadratic = namespace(move).where(curvature.ill, by_triangle, quadratic)
    return -add_up(gradient * move + quadratic / 2)


def trust_step(
    gradient: Array,
    curvature: Curvature,
    metric: Array,
    radius: Array,
    room: tuple[Array, Array] | None,
    cutoff: AnyArray,
) -> Step:
    """The Gauss–Newton step, damped until `‖metric · move‖` is about `radius` at most.

    `room` is how far each parameter may move down and up. One that has none in the direction
    that it is pushed is held. The damping follows Moré's (1978) Newton iteration.
    """
    xp = namespace(gradient)

    def blocked(direction: Array) -> Array:
        if room is None:
            return xp.zeros(direction.shape, bool)
        return ((room[0] >= 0) & (direction <= 0)) | ((room[1] <= 0) & (direction >= 0))

    def refine(search: _Search) -> _Search:
        root = damped_root(curvature, xp.sqrt(search.damping) * metric, search.held, cutoff)
        half = root.half_solve(gradient)
        move = -times(root.basis, half)
        length = norm(metric * move)
        slope = add_up(root.half_solve(metric**2 * move / length) ** 2)
        newton = search.damping + (length / radius - 1) / slope
        # Steepest descent bounds the damping, and stands in where the iteration overflows.
        most = norm(xp.where(search.held, 0, gradient / metric)) / radius
        damping = xp.where((newton > 0) & (newton < most), newton, most)
        too_long = ~(length <= _OVERSHOOT * radius) & (most > 0)
        held = search.held | (blocked(move) & ~too_long)
        again = (too_long | xp.any(held != search.held)) & (search.tries < _DAMPING_TRIES)
        decrement = xp.where(search.tries == 0, add_up(half**2), search.decrement)
        damping = xp.where(too_long, damping, search.damping)
        return _Search(move, decrement, damping, held, search.tries + 1, again)

    zero = xp.zeros_like(radius)
    search = _Search(gradient, zero, zero, blocked(-gradient), xp.int32(0), xp.bool_(True))
    if room is None:
        # Most steps fit as they are, and skip the search.
        half = curvature.root.half_solve(gradient)
        move = -times(curvature.root.basis, half)
        fits = norm(metric * move) <= _OVERSHOOT * radius
        search = search._replace(move=move, decrement=add_up(half**2), again=~fits)
    search = while_loop(lambda search: search.again, refine, search)
    return Step(search.move, search.decrement, search.damping == 0)


class Secant(NamedTuple):
    """What the last accepted step showed."""

    proposed: Array  # its Gauss–Newton move
    taken: Array
    gradient_change: Array
    valid: Array


def extrapolated(step: Step, last: Secant, gradient: Array) -> Array:
    """`step.move`, corrected by Anderson's (1965) mixing with the step before.

    Where residuals remain, Gauss–Newton closes in by a constant factor a step. Two steps show that
    factor along their direction, and the correction removes it.
    """
    xp = namespace(gradient)
    change = step.move - last.proposed
    share = add_up(change * gradient) / add_up(change * last.gradient_change)
    # Within these limits the step still goes downhill. A parameter that is held stays so.
    correction = xp.clip(share, -0.5, 0.5) * (last.taken + change)
    usable = last.valid & step.undamped & ~xp.isnan(share) & (step.move != 0)
    return step.move - xp.where(usable, correction, 0)


def confine(move: Array, room: tuple[Array, Array], gradient: Array, curvature: Curvature) -> Array:
    """`move` projected on the box, or cut short where it first meets it: whichever gains more."""
    xp = namespace(move)
    projected = xp.clip(move, *room)
    fractions = xp.where((projected != move) & (projected != 0), projected / move, 1)
    fraction = xp.min(fractions)
    cut = xp.where(fractions == fraction, projected, xp.clip(fraction * move, *room))
    gains = [predicted_gain(gradient, curvature, option) for option in (projected, cut)]
    return xp.where(gains[0] >= gains[1], projected, cut)
