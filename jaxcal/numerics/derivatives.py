"""Jacobians of users' functions, whichever way they can be differentiated."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics import layout
from jaxcal.numerics.curvature import UNROLLED
from jaxcal.numerics.jaxprs import LOOPS, largest_array, operations
from jaxcal.numerics.sizes import ceil_div

Function = Callable[[Array], Array]


def forward_columns(function: Function, theta: Array) -> tuple[Array, Array]:
    """The value, and its derivative in each parameter along a new first axis."""
    at_once = len(theta) if len(theta) <= UNROLLED else _columns_at_once(function, theta)
    if at_once < len(theta):
        value, along = jax.linearize(function, theta)
        return value, lax.map(along, jnp.eye(len(theta), dtype=theta.dtype), batch_size=at_once)
    columns, value = jax.jacfwd(lambda t: (function(t),) * 2, has_aux=True)(theta)
    return value, jnp.moveaxis(columns, -1, 0)


def _columns_at_once(function: Function, theta: Array) -> int:
    """How many directions to differentiate in together, so that the work stays in the cache."""
    traced = jax.make_jaxpr(function)(theta)
    inner = list(operations(traced.eqns))
    largest = largest_array(traced.eqns)
    # A loop would store every pass, and a matrix product is at its best on many columns.
    together = any(e.primitive.name in LOOPS | {"dot_general"} for e in inner)
    if together or largest <= 2 * traced.out_avals[0].size:
        return len(theta)
    return max(1, layout.current().fill // largest)


def reverse_columns(function: Function, theta: Array) -> tuple[Array, Array]:
    """As `forward_columns`, for a function that has only a reverse rule.

    The pullback is linear, so its own pullback is the pushforward: one pass for each parameter,
    where `jacrev` takes one for each output.
    """
    value, pullback = jax.vjp(function, theta)
    _, pushforward = jax.vjp(lambda cotangent: pullback(cotangent)[0], jnp.zeros_like(value))
    return value, jax.vmap(pushforward)(jnp.eye(len(theta), dtype=theta.dtype))[0]


def reverse_rows(function: Function, theta: Array) -> tuple[Array, Array]:
    """As `forward_columns`, by one reverse pass for each output: the last resort."""
    value, pullback = jax.vjp(function, theta)

    def row(index: Array) -> Array:
        unit = (jnp.arange(value.size) == index).astype(value.dtype).reshape(value.shape)
        real = pullback(unit)[0]
        return real + 1j * pullback(-1j * unit)[0] if jnp.iscomplexobj(value) else real

    blocks = ceil_div(value.size, 256)
    indices = jnp.arange(blocks * ceil_div(value.size, blocks)).reshape(blocks, -1)
    rows = lax.map(jax.vmap(row), indices).reshape(-1, len(theta))[: value.size]
    return value, rows.T.reshape(len(theta), *value.shape)


def patch_nonfinite_columns(
    function: Function, theta: Array, value: Array, columns: Array
) -> Array:
    """Replace derivatives that are not finite by differences.

    Automatic differentiation gives NaN for 0 × ∞, as in `sqrt(D * t)` at `t = 0`, and the NaN
    spreads to the other parameters, whose derivatives are not zero.
    """
    steps = difference_steps(theta, value, columns)
    return jnp.where(jnp.isfinite(columns), columns, central(function, theta, steps))


def central(function: Function, theta: Array, steps: Array) -> Array:
    """Central differences in each parameter, along a new first axis."""
    p = len(theta)
    shifts = jnp.concatenate([jnp.diag(steps), -jnp.diag(steps), jnp.zeros((1, p), theta.dtype)])
    values = lax.map(function, theta + shifts)
    up, down, here = values[:p], values[p:-1], values[-1]
    # At the edge of the function's domain, one side has to do.
    sides = jnp.isfinite(up).astype(theta.dtype) + jnp.isfinite(down)
    change = jnp.where(jnp.isfinite(up), up, here) - jnp.where(jnp.isfinite(down), down, here)
    return change / (sides * steps.reshape(p, *[1] * here.ndim))


def difference_steps(theta: Array, value: Array, columns: Array) -> Array:
    """Steps for differences, from what is known of the derivatives: the finite `columns`.

    A parameter's own size is no guide where it is near zero, or a position far from the origin. So
    the usual ε^(1/3) |θ| is kept between ε^(1/2) and ε^(1/3) times max |f| / max |∂f/∂θ|.
    """
    theta, value, columns = lax.stop_gradient((theta, value, columns))
    eps = float(jnp.finfo(theta.dtype).eps)
    size = jnp.abs(theta)
    magnitude = jnp.max(jnp.abs(value), where=jnp.isfinite(value), initial=0)
    columns = columns.reshape(len(theta), -1)
    distance = magnitude / jnp.max(jnp.abs(columns), axis=1, where=jnp.isfinite(columns), initial=0)
    scaled = jnp.clip(eps ** (1 / 3) * size, eps**0.5 * distance, eps ** (1 / 3) * distance)
    scaled = jnp.clip(scaled, 4 * eps * size, 0.01 * jnp.maximum(size, 1))
    plain = eps ** (1 / 3) * jnp.where(size == 0, 1, size)
    steps = jnp.where(jnp.isfinite(distance) & (distance > 0), scaled, plain)
    return lax.optimization_barrier(size + steps) - size  # a step that can be taken exactly
