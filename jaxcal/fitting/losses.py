"""Robust losses on standardised residuals, each 95% efficient under normal noise."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

HUBER = 1.345
CAUCHY = 2.385
EFFICIENCY = 0.95


class Loss(NamedTuple):
    rho: Callable[[Array], Array]
    weight: Callable[[Array], Array]  # ρ'(r) / r
    bend: Callable[[Array], Array]  # ρ''(r)


def _huber_rho(r: Array) -> Array:
    inner = jnp.minimum(jnp.abs(r), HUBER)
    return inner * (jnp.abs(r) - inner / 2)


def _cauchy_weight(r: Array) -> Array:
    return 1 / (1 + (r / CAUCHY) ** 2)


ROBUST = {
    "huber": Loss(
        rho=_huber_rho,
        weight=lambda r: HUBER / jnp.maximum(jnp.abs(r), HUBER),
        bend=lambda r: (jnp.abs(r) <= HUBER).astype(r.dtype),
    ),
    "cauchy": Loss(
        rho=lambda r: CAUCHY**2 / 2 * jnp.log1p((r / CAUCHY) ** 2),
        weight=_cauchy_weight,
        bend=lambda r: _cauchy_weight(r) * (2 * _cauchy_weight(r) - 1),
    ),
}


def effective_noise(loss: Loss, residuals: Array, used: Array, dof: Array) -> tuple[Array, Array]:
    """The noise level at which least squares would be as precise, and the loss's mean bend.

    This is Huber's (1973) covariance of an M-estimate, with his small-sample factor.
    """
    count = used.sum()
    bends = loss.bend(residuals)
    bend = jnp.mean(bends, where=used)
    correction = 1 + (count - dof) / count * jnp.var(bends, where=used) / bend**2
    scores = residuals * loss.weight(residuals)
    return correction * jnp.sqrt(scores @ scores / dof) / jnp.maximum(bend, 0), bend
