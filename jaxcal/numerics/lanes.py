"""Control flow that stays cheap under `vmap`, where each member of the batch is a lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcal.numerics.namespace import PyTree, in_numpy, namespace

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
    return flag if in_numpy(flag) else _any_lane(flag)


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
    return state if in_numpy(like) else _in_each_lane(state, like)


@custom_vmap
def _in_each_lane(state: T, like: Array) -> T:
    return state


@_in_each_lane.def_vmap
def _copied_to_lanes(size: int, batched: list[PyTree], state: T, like: Array) -> tuple[T, PyTree]:
    copies = in_each_lane(with_lanes(state, batched[0], size), like)
    return copies, jax.tree.map(lambda _: True, state)


def with_lanes(tree: T, batched: PyTree, size: int) -> T:
    """In a rule for `vmap`: `tree`, with a first axis of lanes on the leaves that lack one."""
    return jax.tree.map(lambda a, own: a if own else lax.broadcast(a, (size,)), tree, batched)


def replace_if(condition: Array, compute: Callable[[], T], usual: T) -> T:
    """`compute()` where `condition` holds, else `usual`.

    A batched `lax.cond` always runs both branches. This runs the rare one only when some lane
    needs it, and a lane's result never depends on its neighbours.
    """
    if in_numpy(condition):
        return compute() if condition else usual
    return lax.cond(any_lane(condition), lambda: select(condition, compute(), usual), lambda: usual)


def select_computed(condition: Array, compute: Callable[[], T], usual: T) -> T:
    """As `replace_if`, for work so light that compiled code is better off without the branch."""
    if in_numpy(condition) and not condition:
        return usual
    return select(condition, compute(), usual)
