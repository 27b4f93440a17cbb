"""Safeguarded Newton steps on several independent functions of one variable each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_STEPS = 80
_LONGEST_STEP = 1.5  # the variables are logarithms, or like them


class _Search(NamedTuple):
    point: Array
    low: Array
    high: Array
    moved: Array
    steps: Array


def elementwise_slope(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of a function whose every output depends only on its own input."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def stationary_point(
    slope: Callable[[Array], Array], start: Array, low: Array, high: Array
) -> Array:
    """Where each element of `slope` rises through zero, or else the limit that it pushes against."""
    tolerance = jnp.finfo(start.dtype).eps ** 0.5

    def advance(old: _Search) -> _Search:
        gradient, curvature = jax.jvp(slope, (old.point,), (jnp.ones_like(old.point),))
        step = jnp.where(curvature > 0, -gradient / curvature, -jnp.sign(gradient) * _LONGEST_STEP)
        point = old.point + jnp.clip(jnp.nan_to_num(step), -_LONGEST_STEP, _LONGEST_STEP)
        below = jnp.where(gradient < 0, old.point, old.low)
        above = jnp.where(gradient > 0, old.point, old.high)
        point = jnp.where((point < below) | (point > above), (below + above) / 2, point)
        point = jnp.clip(point, low, high)
        return _Search(point, below, above, jnp.abs(point - old.point).max(), old.steps + 1)

    def goes_on(search: _Search) -> Array:
        return (search.moved > tolerance) & (search.steps < _MOST_STEPS)

    far = jnp.full_like(start, jnp.inf)
    first = _Search(jnp.clip(start, low, high), -far, far, far.max(), jnp.int32(0))
    return lax.while_loop(goes_on, advance, first).point
