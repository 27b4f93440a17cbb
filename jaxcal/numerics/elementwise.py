"""A smooth function of a draw and some parameters, which is tabulated where draws share those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxcal.numerics.namespace import PyTree

# The name of its call in a trace. Whatever branches inside, the result has no jump.
CONTINUOUS = "continuous_function"

Elementwise = Callable[..., PyTree]


def with_table(direct: Elementwise, tabulated: Elementwise, least_size: int) -> Elementwise:
    """`direct(u, *parameters)`, with derivatives of any order in both modes.

    Under `vmap` over `u` alone it is `tabulated`, if that gives more than `least_size` values for
    scalar parameters. The two must agree, and broadcast their arguments.
    """

    @custom_vmap
    def values(*arguments: Array) -> PyTree:
        return direct(*arguments)

    @values.def_vmap
    def batched_values(size: int, batched: Sequence[bool], u: Array, *parameters: Array) -> PyTree:
        if any(batched[1:]) or any(parameter.ndim for parameter in parameters):
            found = jax.vmap(direct, [0 if flag else None for flag in batched])(u, *parameters)
        else:
            found = (tabulated if u.size > least_size else values)(u, *parameters)
        return found, jax.tree.map(lambda _: True, found)

    @functools.cache
    def with_slopes(moved: tuple[int, ...]) -> Elementwise:
        return with_table(_with_slopes(direct, moved), _with_slopes(tabulated, moved), least_size)

    # `custom_vmap` has no reverse mode, so the derivatives are values too.
    def jvp(arguments: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        moved = tuple(i for i, own in enumerate(tangents) if not isinstance(own, SymbolicZero))
        found, slopes = with_slopes(moved)(*arguments)

        def change(*slopes: Array) -> Array:
            terms = (slope * tangents[i] for slope, i in zip(slopes, moved, strict=True))
            return functools.reduce(jnp.add, terms)

        return found, jax.tree.map(change, *slopes)

    differentiable = jax.custom_jvp(lambda *arguments: values(*arguments))
    differentiable.defjvp(jvp, symbolic_zeros=True)

    def call(*arguments: Array) -> PyTree:
        return differentiable(*arguments)

    call.__name__ = CONTINUOUS
    return jax.jit(call)


def _with_slopes(function: Elementwise, moved: tuple[int, ...]) -> Elementwise:
    """`function`, which also returns its derivative in each of the `moved` arguments."""

    def both(*arguments: Array) -> tuple[PyTree, list[PyTree]]:
        def of_moved(*new: Array) -> PyTree:
            changed = dict(zip(moved, new, strict=True))
            return function(*(changed.get(i, own) for i, own in enumerate(arguments)))

        found, linear = jax.linearize(of_moved, *(arguments[i] for i in moved))
        units = [[jnp.full_like(arguments[i], i == own) for i in moved] for own in moved]
        return found, [linear(*unit) for unit in units]

    return both
