"""Any optax optimizer, given bounds, a stopping rule and a status."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.status import Status
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import PyTree
from jaxcal.numerics.trees import zeros_like_result
from jaxcal.solve.local import RETRY_WITH_FALLBACKS, Accuracy, Linearise, Outcome, Search
from jaxcal.solve.trust_region import trust_step

_ROUND = 50  # steps between checks, each of which costs a Jacobian
_ARRIVED, _NEAR = 1e-3, 0.1  # distances from the optimum, in standard errors


class _Walk(NamedTuple):
    theta: Array
    state: PyTree
    value: Array
    gradient: Array
    stride: Array  # shortens the updates after one that led where the objective is not finite


def minimise_with(
    optimizer: Any,
    objective: Callable[[Array], Array],
    linearise: Linearise,
    search: Search,
    accuracy: Accuracy,
) -> Outcome:
    """Step on `objective` by its gradient alone. `linearise` only judges how near the end is."""
    import optax  # slow to import, and seldom needed

    optimizer = optax.with_extra_args_support(optimizer)
    _check_usable(optimizer, search.start)
    evaluate = jax.value_and_grad(objective)

    def step(_: int, walk: _Walk) -> _Walk:
        updates, state = optimizer.update(
            walk.gradient,
            walk.state,
            walk.theta,
            value=walk.value,
            grad=walk.gradient,
            value_fn=objective,
        )
        theta = walk.theta + walk.stride * updates
        theta = theta if search.bounds is None else jnp.clip(theta, *search.bounds)
        value, gradient = evaluate(theta)
        finite = jnp.isfinite(value + gradient.sum())
        stride = jnp.minimum(2 * walk.stride, 1)
        moved = _Walk(theta, state, value, _projected(gradient, theta, search), stride)
        return select(finite, moved, walk._replace(stride=walk.stride / 4))

    def judge(theta: Array, steps: Array, previous: Array) -> tuple[Outcome, Array]:
        local, kept = linearise(theta, jnp.zeros(len(theta), bool))
        room = search.bounds and (search.bounds[0] - theta, search.bounds[1] - theta)
        scale, radius = local.curvature.scale, jnp.full_like(local.value, jnp.inf)
        newton = trust_step(local.gradient, local.curvature, scale, radius, room, accuracy.cutoff)
        unit = local.decrement_at_one_se + local.noise_floor / _ARRIVED**2
        distance = jnp.sqrt(newton.decrement / unit)
        # A fixed learning rate hovers round the optimum, so near is enough once progress ends.
        near = (distance < _NEAR) & ((distance >= jnp.abs(previous)) | (steps >= search.max_steps))
        status = jnp.where((distance < _ARRIVED) | near, Status.CONVERGED, Status.MAX_STEPS)
        status = jnp.where(jnp.isfinite(local.value), status, Status.NOT_FINITE)
        if not accuracy.with_fallbacks:
            is_doubtful = local.curvature.ill | jnp.isnan(distance)
            status = jnp.where(is_doubtful, RETRY_WITH_FALLBACKS, status)
        return Outcome(theta, local, status.astype(jnp.int32), steps, kept), distance

    def advance(carry: tuple[_Walk, Outcome, Array]) -> tuple[_Walk, Outcome, Array]:
        walk, outcome, distance = carry
        count = jnp.minimum(_ROUND, search.max_steps - outcome.steps)
        walk = lax.fori_loop(0, count, step, walk)
        return walk, *judge(walk.theta, outcome.steps + count, distance)

    value, gradient = evaluate(search.start)
    gradient = _projected(gradient, search.start, search)
    walk = _Walk(search.start, optimizer.init(search.start), value, gradient, jnp.ones_like(value))
    infinity = jnp.full_like(value, jnp.inf)
    blank = zeros_like_result(judge, search.start, jnp.int32(0), infinity)[0]

    def running(carry: tuple[_Walk, Outcome, Array]) -> Array:
        _, outcome, distance = carry
        unjudged = (outcome.steps == 0) & (distance < 0)
        spent = (outcome.steps >= search.max_steps) | callers.has_left(outcome.steps)
        return unjudged | ((outcome.status == Status.MAX_STEPS) & ~spent)

    return lax.while_loop(running, advance, (walk, blank, -infinity))[1]


def _check_usable(optimizer: Any, start: Array) -> None:
    """Trace one update, which fails for optimizers that want more than the value and gradient."""

    def update(theta: Array) -> Any:
        extras = {"value": theta.sum(), "grad": theta, "value_fn": jnp.sum}
        return optimizer.update(theta, optimizer.init(theta), theta, **extras)

    try:
        jax.eval_shape(update, start)
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(
            "optimizer cannot take a step from a vector of parameters, the objective's value and "
            "its gradient. Some need more, such as optax's lookahead, contrib.sam and "
            f"contrib.sophia. Use optax.lbfgs() or optax.adam(rate). It says: {error}"
        ) from error


def _projected(gradient: Array, theta: Array, search: Search) -> Array:
    if search.bounds is None:
        return gradient
    low, high = search.bounds
    is_blocked = ((theta <= low) & (gradient > 0)) | ((theta >= high) & (gradient < 0))
    return jnp.where(is_blocked, 0, gradient)
