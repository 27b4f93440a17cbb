"""Jacobians of users' functions, whichever way they can be differentiated."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

Function = Callable[[Array], Array]


def forward_columns(function: Function, theta: Array) -> tuple[Array, Array]:
    """The value, and its derivative in each parameter along a new first axis."""
    columns, value = jax.jacfwd(lambda t: (function(t),) * 2, has_aux=True)(theta)
    return value, jnp.moveaxis(columns, -1, 0)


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
        return pullback((jnp.arange(value.size) == index).astype(value.dtype).reshape(value.shape))[
            0
        ]

    blocks = -(-value.size // 256)
    indices = jnp.arange(blocks * -(-value.size // blocks)).reshape(blocks, -1)
    rows = lax.map(jax.vmap(row), indices).reshape(-1, len(theta))[: value.size]
    return value, rows.T.reshape(len(theta), *value.shape)


def mend_columns(function: Function, theta: Array, columns: Array) -> Array:
    """Replace derivatives that are not finite by differences.

    Automatic differentiation gives NaN for 0 × ∞, as in `sqrt(D * t)` at `t = 0`, and the NaN
    spreads to the other parameters, whose derivatives are not zero.
    """
    p = len(theta)
    relative = float(jnp.finfo(theta.dtype).eps) ** (1 / 3)
    steps = relative * jnp.where(theta == 0, 1, jnp.abs(theta))
    shifts = jnp.concatenate([jnp.diag(steps), -jnp.diag(steps), jnp.zeros((1, p), theta.dtype)])
    values = lax.map(function, theta + shifts)
    up, down, here = values[:p], values[p:-1], values[-1]
    # At the edge of the function's domain, one side has to do.
    sides = jnp.isfinite(up).astype(theta.dtype) + jnp.isfinite(down)
    rise = jnp.where(jnp.isfinite(up), up, here) - jnp.where(jnp.isfinite(down), down, here)
    differences = rise / (sides * steps.reshape(p, *[1] * here.ndim))
    return jnp.where(jnp.isfinite(columns), columns, differences)
