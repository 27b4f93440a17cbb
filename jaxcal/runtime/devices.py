"""Every device of every process, as one line over which work is dealt."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcal.runtime.tracing import precision

AXIS = "jaxcal"


@functools.cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (AXIS,))


def count() -> int:
    return jax.device_count()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def threads() -> int:
    """How many chunks to run at once. XLA leaves a small CPU program on one core."""
    if count() > 1 or not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def place(tree: Any, dtype: str, split: bool = False) -> Any:
    """Put host arrays on the devices: a copy on each, or `split` along the first axis.

    Every process holds the same arrays, and gives its own devices their part.
    """
    with precision(dtype):
        if count() == 1:
            return jax.device_put(tree)
        sharding = NamedSharding(mesh(), P(AXIS) if split else P())

        def put(leaf: Any) -> Any:
            if placement(leaf) is not None:
                return leaf
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

        return jax.tree.map(put, tree)


def on_host(leaf: Any) -> np.ndarray:
    """An array whole, even if other processes hold parts of it."""
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        with precision("float64"):
            return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def from_first(content: bytes) -> bytes:
    """The first process's `content`, in every process."""
    if jax.process_count() == 1:
        return content
    with precision("float64"):
        size = int(multihost_utils.broadcast_one_to_all(np.int64(len(content))))
        padded = np.frombuffer(content[:size].ljust(size + 1), np.uint8)  # never empty
        return multihost_utils.broadcast_one_to_all(padded).astype(np.uint8).tobytes()[:size]


def spread(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Run `function(shared, part)` on each device's part, and join the results."""
    if count() == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh(), in_specs=(P(), P(AXIS)), out_specs=P(AXIS), check_vma=False
    )


def placement(leaf: Any) -> Any:
    """How an array lies on the mesh, or None if it does not."""
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def on_mesh(leaves: list[Any]) -> bool:
    return any(placement(leaf) is not None for leaf in leaves)


def gathered(outputs: Any, spread_out: bool) -> Any:
    """Outputs that every process can read whole."""
    if not spread_out:
        return outputs
    return jax.lax.with_sharding_constraint(outputs, NamedSharding(mesh(), P()))
