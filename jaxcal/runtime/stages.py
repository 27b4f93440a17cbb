"""Small programs that the host runs one after another, and that hand objects to each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime import devices
from jaxcal.runtime.batches import map_ahead
from jaxcal.runtime.programs import Call

T = TypeVar("T")


@jax.tree_util.register_pytree_node_class
class Mixed:
    """A pytree whose leaves are arrays or constants. The constants count as its structure."""

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree

    @property
    def work(self) -> int:
        return devices.work_of(self.tree)

    def tree_flatten(self) -> tuple[list[AnyArray], PyTree]:
        leaves, structure = jax.tree.flatten(self.tree)
        arrays, constants = [], []
        for leaf in leaves:
            is_array = isinstance(leaf, np.ndarray | np.generic | jax.Array)
            constants.append(None if is_array else leaf)
            if is_array:
                arrays.append(leaf)
        return arrays, (structure, tuple(constants))

    @classmethod
    def tree_unflatten(cls, fixed: PyTree, arrays: Sequence[AnyArray]) -> Mixed:
        structure, constants = fixed
        remaining = iter(arrays)
        leaves = [next(remaining) if constant is None else constant for constant in constants]
        return cls(jax.tree.unflatten(structure, leaves))


def run_stage(function: Callable[..., T], dtype: str, *arguments: PyTree) -> T:
    """As `run`, but Python's numbers and functions may be among the arguments and results."""
    return _call(function, dtype, arguments).launch().tree


def run_on_cores(function: Callable[..., T], dtype: str, each: list[tuple[PyTree, ...]]) -> list[T]:
    """`run_stage` on each of these sets of arguments, which have equal shapes, all at once."""
    calls = [_call(function, dtype, arguments) for arguments in each]
    # This compiles on the caller's thread, whose device and layout the others do not share.
    may_overlap = not calls[0].program().calls_back  # the user's Python may not be thread-safe
    threads = len(calls) if may_overlap and len(calls) > 1 else 0
    return [result.tree for result in map_ahead(Call.launch, calls, threads)]


def _call(function: Callable[..., PyTree], dtype: str, arguments: tuple[PyTree, ...]) -> Call:
    return Call(_apply, dtype, (Mixed((function, arguments)),))


def _apply(given: Mixed) -> Mixed:
    function, arguments = given.tree
    return Mixed(function(*arguments))
