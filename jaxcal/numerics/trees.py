"""Dataclasses that are pytrees, and array operations on every leaf of a pytree."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxcal.numerics.namespace import PyTree

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field of a `Struct` that is no array. Each of its values compiles a program of its own."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Struct:
    """Each subclass is a frozen dataclass and a pytree, whose leaves are the arrays in its fields."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, kw_only=kw_only))

    @classmethod
    def from_fields(cls, other: Struct, **given: Any) -> Self:
        """With the `given` fields, and the rest as `other` has them."""
        names = (field.name for field in dataclasses.fields(cls) if field.name not in given)
        return cls(**{name: getattr(other, name) for name in names}, **given)


def take(tree: T, index: Any) -> T:
    """`leaf[index]`, for any index that the leaves accept."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def add(first: T, second: T) -> T:
    return jax.tree.map(operator.add, first, second)


def length(tree: PyTree) -> int:
    """The length of the leaves' first axis."""
    return len(jax.tree.leaves(tree)[0])


def join_rows(tree: T) -> T:
    """The first two axes as one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def split_rows(tree: T, width: int) -> T:
    """The first axis as two, of which the second has this `width`."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, width, *leaf.shape[1:]), tree)


def zeros_like_result(function: Callable[..., T], *arguments: PyTree) -> T:
    """Zeros in the shapes of `function(*arguments)`, which is only traced."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))


def with_each(tree: T, kind: type, change: Callable[[Any], Any]) -> T:
    """`tree`, with `change(part)` in place of each of its parts of this kind."""

    def changed(part: object) -> object:
        return change(part) if isinstance(part, kind) else part

    return jax.tree.map(changed, tree, is_leaf=lambda part: isinstance(part, kind))


def map_in_order(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """As `jax.tree.map`, but a dict keeps its order, and nested lists are one array."""
    if isinstance(tree, dict):
        return {key: map_in_order(function, part) for key, part in tree.items()}

    def mapped(part: Any) -> Any:
        return map_in_order(function, part) if isinstance(part, dict) else function(part)

    return jax.tree.map(mapped, tree, is_leaf=lambda part: isinstance(part, list | dict))
