"""How a running program knows who launched it, and whether they still want its result.

Threads share programs, and XLA cannot cancel one. So each launch gets a small array, its caller's
signal, which a CPU reads in place: a write to it reaches the solver's loop at its next step. That
needs no callback, which would keep the program out of JAX's cache on disk. Another device reads a
copy, and runs to the end.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array, lax

# Two copies of the request to stop, and the caller's number.
BLANK = np.zeros(3, np.int32)

_numbers = itertools.count(1)


class Stopped(Exception):
    """Ends work whose caller has left."""


class Caller:
    """A thread, or the threads of one batch."""

    def __init__(self) -> None:
        self.number, self.stopped = next(_numbers), False
        memory = np.zeros(32, np.int32)
        self._signal = memory[-memory.ctypes.data % 64 // 4 :][:3]  # aligned, or JAX would copy it
        self._signal[2] = self.number
        self._placed: dict[jax.Device | None, Array | np.ndarray] = {None: BLANK}

    def signal(self, device: jax.Device | None) -> Array | np.ndarray:
        """The argument for a program on `device`; a blank one for a program on several."""
        if device not in self._placed:
            with jax.ensure_compile_time_eval():  # the user may be tracing
                placed = jax.device_put(self._signal, device, may_alias=True)
            self._placed.setdefault(device, placed)
        return self._placed[device]

    def stop(self) -> None:
        self.stopped = True
        self._signal[:2] = 1


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caller = Caller()
        self.traced: Array | np.ndarray = BLANK


_thread = _Thread()


def current() -> Caller:
    return _thread.caller


def adopt(caller: Caller) -> None:
    """Launch this thread's programs on behalf of `caller`."""
    _thread.caller = caller


def abandon() -> None:
    """Stop what this thread has launched. Its later programs are not affected."""
    _thread.caller.stop()
    adopt(Caller())


@contextlib.contextmanager
def tracing(signal: Array | np.ndarray) -> Iterator[None]:
    """The context in which a program is traced, whose argument `signal` is."""
    outer, _thread.traced = _thread.traced, signal
    try:
        yield
    finally:
        _thread.traced = outer


def traced_signal() -> Array | np.ndarray:
    return _thread.traced


def read(signal: Array) -> tuple[int, bool]:
    """In a callback: the caller's number, and whether they have left."""
    stopped, _, number = np.asarray(signal).tolist()
    return number, bool(stopped)


def has_left(step: Array) -> Array | bool:
    """In a loop: whether to give up. To index by `step` keeps the read from being hoisted out."""
    if _thread.traced is BLANK:
        return False
    return lax.dynamic_index_in_dim(_thread.traced, step & 1, keepdims=False) != 0
