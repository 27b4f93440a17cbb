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
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array, lax

from jaxcal.core.arrays import aligned_zeros

# Two copies of the request to stop, and the caller's number.
BLANK = np.zeros(3, np.int32)

Context = Callable[[], contextlib.AbstractContextManager[None]]

_numbers = itertools.count(1)


class Stopped(Exception):
    """Ends work that its caller has cancelled."""


class Caller:
    """A thread, or the threads of one batch."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.stopped = False
        self._signal = aligned_zeros(3, np.int32)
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
        self.contexts: set[Context] | None = None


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
def tracing(signal: Array | np.ndarray, contexts: set[Context]) -> Iterator[None]:
    """The context for tracing a program that takes `signal`. `enter_at_launch` fills `contexts`."""
    outer = _thread.traced, _thread.contexts
    _thread.traced = signal
    _thread.contexts = contexts
    try:
        yield
    finally:
        _thread.traced, _thread.contexts = outer


def enter_at_launch(context: Context) -> None:
    """Have every launch of the program that is being traced run inside `context()`."""
    if _thread.contexts is not None:
        _thread.contexts.add(context)


def traced_signal() -> Array | np.ndarray:
    return _thread.traced


def read(signal: Array) -> tuple[int, bool]:
    """In a callback: the caller's number, and whether it has cancelled the work."""
    stopped, _, number = np.asarray(signal).tolist()
    return number, bool(stopped)


def has_left(step: Array) -> Array | bool:
    """In a loop: whether the work is cancelled. Indexing by `step` keeps the read in the loop."""
    if _thread.traced is BLANK:
        return False
    return lax.dynamic_index_in_dim(_thread.traced, step & 1, keepdims=False) != 0
