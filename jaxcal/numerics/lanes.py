"""Control flow that stays cheap under `vmap`, where each member of the batch is a lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcal.numerics.namespace import PyTree, namespace, on_host

T = TypeVar("T")


def select(condition: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` on two pytrees of the same structure."""
    if isinstance(condition, bool | np.bool_):
        return chosen if condition else otherwise
    return jax.tree.map(
        lambda a, b: namespace(condition, a, b).where(condition, a, b), chosen, otherwise
    )


def any_lane(flag: Array) -> Array:
    """`flag` itself, or under `vmap`, whether it holds in any lane."""
    return flag if on_host(flag) else _any_lane(flag)


@custom_vmap
def _any_lane(flag: Array) -> Array:
    return flag


@_any_lane.def_vmap
def _any_over_lanes(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_lane(jnp.any(flag)), False


def in_each_lane(state: T, like: Array) -> T:
    """`state` itself, or under a `vmap` of `like`, a copy in each lane.

    Unless a loop begins with such a state, `vmap` traces its body again for each part that varies.
    """
    return state if on_host(like) else _in_each_lane(state, like)


@custom_vmap
def _in_each_lane(state: T, like: Array) -> T:
    return state


@_in_each_lane.def_vmap
def _copied_to_lanes(size: int, batched: list[PyTree], state: T, like: Array) -> tuple[T, PyTree]:
    def copied(leaf: Array, has_lanes: bool) -> Array:
        return leaf if has_lanes else lax.broadcast(leaf, (size,))

    copies = in_each_lane(jax.tree.map(copied, state, batched[0]), like)
    return copies, jax.tree.map(lambda _: True, state)


def replace_if(condition: Array, compute: Callable[[], T], usual: T) -> T:
    """`compute()` where `condition` holds, else `usual`.

    A batched `lax.cond` always runs both branches. This runs the rare one only when some lane
    needs it, and a lane's result never depends on its neighbours.
    """
    if on_host(condition):
        return compute() if condition else usual
    return lax.cond(any_lane(condition), lambda: select(condition, compute(), usual), lambda: usual)


def select_computed(condition: Array, compute: Callable[[], T], usual: T) -> T:
    """As `replace_if`, for work so light that compiled code is better off without the branch."""
    if on_host(condition) and not condition:
        return usual
    return select(condition, compute(), usual)
