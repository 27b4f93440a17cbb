"""Where work runs, and moving arrays there and back."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcal.core.arrays import on_device
from jaxcal.numerics import layout as layouts
from jaxcal.numerics.layout import Layout
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.tracing import precision

T = TypeVar("T")

AXIS = "jaxcal"


class Site(NamedTuple):
    """The devices that a job runs on, and its layout there."""

    layout: Layout
    device: jax.Device  # of this process
    mesh: Mesh | None = None  # every device of every process, as one line, if there are several

    @property
    def width(self) -> int:
        return self.mesh.size if self.mesh else 1

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A context in which code is traced and compiled for this site."""
        with layouts.using(self.layout), jax.default_device(self.device):
            yield

    def memory(self) -> int:
        """The bytes that one chunk of a batch may take on each device."""
        stats = self.device.memory_stats()
        if not stats or "bytes_limit" not in stats:
            return self.layout.memory
        # Processes must choose equal chunks, so they cannot go by what each has in use.
        in_use = stats["bytes_in_use"] if jax.process_count() == 1 else 0
        return min(self.layout.memory, (stats["bytes_limit"] - in_use) // 3)

    def place(self, tree: PyTree, dtype: str, split: bool = False) -> PyTree:
        """Put arrays on the devices: a copy on each, or `split` along the first axis.

        Every process holds the same arrays, and gives its own devices their part.
        """
        with precision(dtype), memory_errors():
            if self.mesh is None:
                return jax.block_until_ready(jax.device_put(tree, self.device))
            sharding = NamedSharding(self.mesh, P(AXIS) if split else P())

            def put(leaf: AnyArray) -> jax.Array:
                if placement(leaf) == sharding or sharding.is_fully_addressable:
                    return jax.device_put(leaf, sharding)
                array = on_host(leaf)
                return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

            return jax.tree.map(put, tree)


def site_for(work: float) -> Site:
    """Where to run a job that goes over `work` numbers in each pass."""
    layout = layouts.current()
    chosen = jax.default_device.value
    if isinstance(chosen, str):
        chosen = jax.local_devices(backend=chosen)[0]
    if chosen is not None:
        return Site(layout, chosen)
    if work < layout.least_work and (cpu := _cpu()) is not None:
        return Site(layouts.CPU, cpu)
    return Site(layout, jax.local_devices()[0], _mesh())


def site_of(arguments: PyTree) -> Site:
    """Where to run one program: beside any arrays that are on devices, or else by its size."""
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array):
            device = leaf.addressable_shards[0].device
            mesh = leaf.sharding.mesh if isinstance(leaf.sharding, NamedSharding) else None
            return Site(layouts.current(device), device, mesh)  # type: ignore[arg-type]
    return site_for(work_of(arguments))._replace(mesh=None)


def work_of(tree: PyTree) -> int:
    """The numbers in one pass over `tree`. Problems, simulations and models know their own."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "work"))
    return sum(node.work if hasattr(node, "work") else np.size(node) for node in nodes)


def on_device_of(*data: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which work stays on an accelerator that the user has committed `data` to."""
    for array in data:
        if on_device(array) and array.committed:
            device, *others = array.devices()
            if device.platform != "cpu" and not others and jax.process_count() == 1:
                return jax.default_device(device)
    return contextlib.nullcontext()


def on_new_thread(function: Callable[[], T]) -> T:
    """`function()` on a new thread, with this one's device and layout but not its trace or mesh."""
    layout, device = layouts.choices()

    def run() -> T:
        with layouts.using(layout), jax.default_device(device):
            return function()

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(contextvars.copy_context().run, run).result()
    finally:
        pool.shutdown(wait=False)


def with_automatic_axes(value: Any) -> Any:
    """`value`, with the compiler free to take rows from it, if it is a sharded array."""
    if not on_device(value) or not isinstance(value.sharding, NamedSharding):
        return value
    mesh = Mesh(value.sharding.mesh.devices, value.sharding.mesh.axis_names)  # type: ignore[arg-type]
    with precision("float64"):
        return jax.device_put(value, NamedSharding(mesh, value.sharding.spec))


@functools.cache
def _mesh() -> Mesh | None:
    return Mesh(np.array(jax.devices()), (AXIS,)) if jax.device_count() > 1 else None


@functools.cache
def _cpu() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Raise `MemoryError` where XLA runs out of memory."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise MemoryError(
            "The device ran out of memory. Free other arrays or processes on it, pass "
            'dtype="float32", or use fewer observations or parameters.'
        ) from error


def on_host(leaf: AnyArray) -> np.ndarray:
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


def placement(leaf: AnyArray) -> jax.sharding.Sharding | None:
    """How an array lies on the devices, or None if it is on the host."""
    return getattr(leaf, "sharding", None)


def gathered(outputs: PyTree, mesh: Mesh | None) -> PyTree:
    """Outputs that every process can read whole."""
    if mesh is None:
        return outputs
    return jax.lax.with_sharding_constraint(outputs, NamedSharding(mesh, P()))
