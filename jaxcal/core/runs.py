"""What a black box has returned, so that it is not run twice at one point."""

from __future__ import annotations

import collections
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np

from jaxcal.core.caching import BoundedCache
from jaxcal.core.differences import Smoothness
from jaxcal.core.parameters import Parameters
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree

MOST_BYTES = 2**28
_LARGEST_BLOCK = 2**14
_OVERHEAD = 500  # about the bytes that Python takes for one table


class Witness(NamedTuple):
    """A few runs, which show whether the function has changed if they are made again."""

    parameters: Parameters
    x: PyTree
    theta: np.ndarray
    outputs: np.ndarray


class Keys(NamedTuple):
    """What identifies each of some draws, as `np.unique` gives it."""

    distinct: np.ndarray
    first: np.ndarray
    inverse: np.ndarray


_KEYS: BoundedCache[Keys] = BoundedCache(64)


class _Table(NamedTuple):
    keys: np.ndarray  # sorted
    rows: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, rows: np.ndarray) -> _Table:
        order = np.argsort(keys, kind="stable")
        return cls(keys[order], rows[order])

    @property
    def size(self) -> int:
        return self.keys.nbytes + self.rows.nbytes + _OVERHEAD


class Runs:
    """Outputs by point and draw, up to `MOST_BYTES`. The points that were used last are kept.

    Attributes:
        smoothness: What the last differences showed of the function.
        differenced: The parameters at which they were taken.
        witness: Some runs of a simulator.
        watched: A key for each value that the function read when it was last used.
        unwatched: The names of those that it changes itself, such as a count of its calls.
    """

    def __init__(self) -> None:
        self.smoothness = Smoothness()
        self.differenced: np.ndarray | None = None
        self.witness: Witness | None = None
        self.watched: dict[str, Hashable] = {}
        self.unwatched: set[str] = set()
        self.size = 0
        self._tables: collections.OrderedDict[Hashable, list[_Table]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def recall(
        self, point: Hashable, keys: Keys, compute: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """A row for each of `keys`. `compute(positions)` gives those that are not remembered."""
        distinct, first, inverse = keys
        with self._lock:
            tables = list(self._tables.get(point, ()))
            if tables:
                self._tables.move_to_end(point)
        missing = np.ones(len(distinct), bool)
        parts = []
        for table in tables:
            places = np.minimum(np.searchsorted(table.keys, distinct), len(table.keys) - 1)
            found = table.keys[places] == distinct
            parts.append((found, table.rows[places[found]]))
            missing &= ~found
        if missing.any():
            is_new = np.zeros(len(inverse), bool)
            is_new[first[missing]] = True
            rows = compute(np.flatnonzero(is_new))  # in the draws' own order
            new = _Table(distinct[missing], rows[np.cumsum(is_new)[first[missing]] - 1])
            self._keep(point, new)
            parts.append((missing, new.rows))
        for found, rows in parts:
            if found.all():
                return rows[inverse]
        kind = np.result_type(*(rows for _, rows in parts))
        whole = np.empty((len(distinct), *parts[0][1].shape[1:]), kind)
        for found, rows in parts:
            whole[found] = rows
        return whole[inverse]

    def recall_whole(self, point: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """As `recall`, for an output that is not divided into draws."""
        with self._lock:
            if point in self._tables:
                self._tables.move_to_end(point)
                return self._tables[point][0].rows[0]
        output = compute()
        self._keep(point, _Table(np.zeros(1, np.uint64), output[None]))
        return output

    def known(self, point: Hashable, keys: Keys) -> np.ndarray | None:
        """A row for each of `keys`, if all are remembered."""

        def unknown(_: np.ndarray) -> np.ndarray:
            raise LookupError

        try:
            return self.recall(point, keys, unknown)
        except LookupError:
            return None

    def _keep(self, point: Hashable, new: _Table) -> None:
        with self._lock:
            tables = self._tables.setdefault(point, [])
            # Merging tables of like size keeps them few, however many blocks there are.
            while tables and len(tables[-1].keys) <= len(new.keys):
                last = tables.pop()
                self.size -= last.size
                new = _Table.of(*map(np.concatenate, zip(last, new, strict=True)))
            tables.append(new)
            self.size += new.size
            while self.size > MOST_BYTES:
                _, oldest = self._tables.popitem(last=False)
                self.size -= sum(table.size for table in oldest)


def digest(x: PyTree) -> bytes:
    content = hashlib.sha1()
    for leaf in jax.tree.leaves(x):
        content.update(f"{leaf.dtype.char}{leaf.shape}".encode())
        content.update(np.ascontiguousarray(leaf).data)
    return content.digest()


def draw_keys(x: PyTree) -> Keys:
    """Those of a block are kept, since each pass asks for them again."""

    def compute() -> Keys:
        return Keys(*np.unique(_hashes(x), return_index=True, return_inverse=True))

    return _KEYS.get(digest(x), compute) if trees.length(x) <= _LARGEST_BLOCK else compute()


def _hashes(x: PyTree) -> np.ndarray:
    """A 64-bit hash of each draw, by the finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)]
    numbers = np.concatenate(leaves, axis=1, dtype=np.result_type(float, *leaves))
    bits = np.ascontiguousarray(numbers).view(np.uint64)
    places = np.arange(1, bits.shape[1] + 1, dtype=np.uint64)
    words: np.ndarray = bits + places * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words.sum(axis=1)
