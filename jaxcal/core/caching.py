"""A cache for values whose key is not the list of arguments that computes them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class BoundedCache(Generic[T]):
    """Keeps the `size` newest values. Threads may share it."""

    def __init__(self, size: int = 256) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The value for `key`, from `compute()` if it is not kept."""
        try:
            return self._values[key]
        except KeyError:
            pass
        value = compute()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._size:
                del self._values[next(iter(self._values))]
        return value
