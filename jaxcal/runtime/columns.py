"""A batch's inputs and results, with the members on the first axis, on the host or on devices."""

from __future__ import annotations

import bisect
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime import devices
from jaxcal.runtime.programs import launch
from jaxcal.runtime.tracing import precision

_MIN_THREADED = 2**22  # elements
_MIN_PINNED = 2**18  # elements


class Span(NamedTuple):
    """Members `begin` to `end`, padded to `size` by repeating the last."""

    begin: int
    end: int
    size: int

    def numbers(self) -> np.ndarray:
        numbers = np.arange(self.begin, self.begin + self.size, dtype=np.uint32)
        numbers[self.end - self.begin :] = self.end - 1
        return numbers

    def of(self, tree: PyTree, dtype: str = "float64") -> PyTree:
        """These rows of each array. One on a device stays there, with no more than `dtype`."""

        def rows(array: AnyArray) -> AnyArray:
            if isinstance(array, jax.Array):
                check_alive(array)
                ends = np.array([self.begin, self.end - 1])
                return launch(_Rows(self.size, dtype), "float64", array, ends)
            if self.end - self.begin == self.size:
                return array[self.begin : self.end]
            return array[self.numbers()]

        return jax.tree.map(rows, tree)


def check_alive(tree: PyTree) -> None:
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(tree)):
        raise ValueError(
            "This needs the JAX arrays that were fitted, and one has been deleted or donated since. "
            "Keep it, or pass a copy to fit_many."
        )


@dataclasses.dataclass(frozen=True)
class _Rows:
    size: int
    dtype: str

    def __call__(self, array: jax.Array, ends: jax.Array) -> jax.Array:
        rows = array[jnp.minimum(ends[0] + jnp.arange(self.size), ends[1])]
        if rows.dtype == bool:
            return rows
        kind = np.complex64 if jnp.iscomplexobj(rows) else np.float32
        return rows.astype(np.promote_types(kind, self.dtype))


class Column:
    """One result of every member. Its chunks stay where they were made until it is read."""

    def __init__(self) -> None:
        self._chunks: list[AnyArray] = []  # each may end in padding
        self._edges = [0]
        self._whole: np.ndarray | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._edges[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.read(),)  # whatever takes a column takes an array too

    def append(self, chunk: AnyArray, length: int) -> None:
        self._chunks.append(chunk)
        self._edges.append(self._edges[-1] + length)

    def read(self) -> np.ndarray:
        """The values in NumPy, with floats in 64 bits. This frees them on the device."""
        with self._lock:
            if self._whole is None:
                self._whole = self._fetch()
                self._chunks = []
            return self._whole

    def row(self, index: int) -> np.ndarray:
        """One member's value, for which only its chunk is fetched."""
        with self._lock:
            if self._whole is not None:
                return self._whole[index]
            chunk = bisect.bisect_right(self._edges, index) - 1
            values = np.asarray(self._chunks[chunk])
            return values[index - self._edges[chunk]].astype(_widened(values.dtype))

    def without_transfer(self) -> AnyArray:
        """The values for another batch to read: without leaving the device, if one chunk has all."""
        with self._lock:
            if len(self._chunks) == 1:
                return self._chunks[0]
        return self.read()

    def _fetch(self) -> np.ndarray:
        first = self._chunks[0]
        whole = np.empty((len(self), *first.shape[1:]), _widened(first.dtype))

        def fetch(chunk: AnyArray, begin: int, end: int) -> None:
            whole[begin:end] = _on_host(chunk)[: end - begin]

        jobs = self._chunks, self._edges, self._edges[1:]
        if whole.size < _MIN_THREADED:
            list(map(fetch, *jobs))
        else:
            with ThreadPoolExecutor(devices.cores()) as pool:
                list(pool.map(fetch, *jobs))
        return whole


def _on_host(chunk: AnyArray) -> np.ndarray:
    """A large chunk leaves a GPU through pinned memory, which is several times as fast."""
    on_gpu = isinstance(chunk, jax.Array) and next(iter(chunk.devices())).platform == "gpu"
    if on_gpu and chunk.size >= _MIN_PINNED:
        with precision("float64"):
            chunk = jax.device_put(chunk, chunk.sharding.with_memory_kind("pinned_host"))
    return np.asarray(chunk)


def _widened(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def read(columns: PyTree) -> PyTree:
    """A pytree of columns as one of NumPy arrays."""
    return jax.tree.map(Column.read, columns)


class Lazy:
    """Stands for a named tuple of columns or arrays, and reads each field when it is asked for."""

    def __init__(self, fields: Any) -> None:
        self.fields = fields

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        field = getattr(self.fields, name)
        if isinstance(field, Column):
            return field.read()
        return Lazy(field) if isinstance(field, tuple) else field


def row_of(tree: PyTree, index: int) -> PyTree:
    """One member's part of a pytree of columns or arrays."""
    return jax.tree.map(
        lambda leaf: leaf.row(index) if isinstance(leaf, Column) else leaf[index], tree
    )


def as_items(tree: PyTree) -> PyTree:
    """A pytree of columns or arrays, as one from which a `Span` can take rows."""
    return trees.with_each(tree, Column, Column.without_transfer)
