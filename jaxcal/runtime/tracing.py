"""Tracing users' code afresh, at our precision, without disturbing theirs."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.stages import Traced

from jaxcal.numerics import settings
from jaxcal.numerics.namespace import AnyArray, PyTree

T = TypeVar("T")

# Part of JAX's cache keys. A new value makes jitted helpers and scan bodies read globals again.
_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)
_shared_epoch = next(_epochs)
# The arrays that users' code reads, and those among them that were noted since the last trace.
_noted: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_unchecked: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

_lock = threading.Lock()
_holds_lock = contextvars.ContextVar("holds_lock", default=False)


@contextlib.contextmanager
def tracing_lock() -> Iterator[None]:
    """Keep other threads from tracing, perhaps in another precision.

    A thread that runs in a copy of the holder's `contextvars` context shares the lock.
    """
    with contextlib.ExitStack() as stack:
        if not _holds_lock.get():
            stack.enter_context(_lock)
            stack.callback(_holds_lock.reset, _holds_lock.set(True))
        yield


def forget_helpers() -> None:
    """Have the next program trace users' helper functions again, since they may have changed."""
    global _shared_epoch
    _shared_epoch = next(_epochs)


def note(array: object) -> None:
    """Remember a value that users' code reads, if JAX could tie it to one precision."""
    if type(array) is np.ndarray and array.dtype.char in "dD":
        _noted[id(array)] = _unchecked[id(array)] = array


def precision(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX computes in `dtype`, with its usual settings, in this thread alone."""
    width = jax.enable_x64(dtype == "float64")
    return width if settings.are_usual() else _with_usual_settings(width)


@contextlib.contextmanager
def _with_usual_settings(width: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with settings.usual(), width:
        yield


@tracing_lock()
def with_trace(
    function: Callable[..., Any],
    arguments: Sequence[PyTree],
    dtype: str,
    use: Callable[[Traced], T],
    shared: bool = False,
) -> T:
    """`use(traced)`, for a fresh trace of `function`. The result must not hold the trace.

    If `shared`, all users' code in it has just been fingerprinted, and it may reuse the traces of
    JAX's own functions from the last such program.

    JAX remembers the precision at which it first saw a NumPy array for as long as a cached trace
    holds that array. Where its caches would hand the user's precision to us, or ours to the user,
    they are cleared; our executables survive that.
    """

    def attempt(check_precision: bool) -> tuple[T, list[weakref.ref[np.ndarray]]]:
        epoch = _shared_epoch if shared else next(_epochs)
        with precision(dtype), _epoch(epoch), jax.default_matmul_precision("highest"):
            traced = jax.jit(lambda *leaves: function(*leaves)).trace(*arguments)
            arrays = (a for a in captured_arrays(traced.jaxpr) if isinstance(a, np.ndarray))
            captured = [array for array in arrays if array.ndim or id(array.base) in _noted]
            if check_precision and any(_in_other_precision(array, dtype) for array in captured):
                raise _OtherPrecision
            lasting = [weakref.ref(array) for array in captured if _may_outlast(array, dtype)]
            return use(traced), lasting

    differs_from_user = jax.enable_x64.value != (dtype == "float64")
    # A conflict is better found before a trace, since JAX never frees what a failed one holds.
    noted = _noted_as_seen(dtype)
    conflict = any(_in_other_precision(array, dtype) for array in noted)
    probed = list(map(weakref.ref, noted))
    del noted
    if not conflict:
        try:
            result, captured = attempt(check_precision=differs_from_user)
        except (_OtherPrecision, ValueError, TypeError) as error:
            conflict = _may_be_conflict(error)
            if not conflict:
                raise
    if conflict:
        _clear_jax_caches()
        result, captured = attempt(check_precision=False)
    if differs_from_user and any(array() is not None for array in captured + probed):
        gc.collect()
        if any(array() is not None for array in captured):
            _clear_jax_caches()
    return result


@contextlib.contextmanager
def unmixed(dtype: str) -> Iterator[None]:
    """For code in the user's current precision, whose noted arrays JAX may have tied to another."""
    with contextlib.ExitStack() as stack:
        if any(_in_other_precision(array, dtype) for array in _noted_as_seen(dtype)):
            _clear_jax_caches()
            stack.callback(_clear_jax_caches)
        yield


class _OtherPrecision(Exception):
    pass


def _noted_as_seen(dtype: str) -> list[np.ndarray]:
    """The arrays noted since the last check, as a trace in `dtype` would get them."""
    arrays = [reference() for reference in _unchecked.valuerefs()]
    _unchecked.clear()
    if not arrays:
        return []
    # Not `precision`: this may be inside the user's jit, whose mesh must stay.
    with jax.enable_x64(dtype == "float64"):
        seen = jax.make_jaxpr(lambda: arrays)()
    literals = [getattr(variable, "val", None) for variable in seen.jaxpr.outvars]
    return [array for array in (*seen.consts, *literals) if isinstance(array, np.ndarray)]


def _in_other_precision(array: np.ndarray, dtype: str) -> bool:
    return array.dtype.kind in "fc" and array.real.dtype != dtype


def _may_outlast(array: np.ndarray, dtype: str) -> bool:
    """Whether a later trace in the other precision could be given this captured array.

    In double precision it is a view of the original. Most originals were made during the trace, and
    only that view still holds them.
    """
    if dtype == "float32":
        return True
    is_temporary = sys.getrefcount(array.base) == 2  # the view, and the argument here
    return array.itemsize >= 8 and not is_temporary


def _may_be_conflict(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, could come from mixing precisions."""
    if error is None:
        return False
    own = isinstance(error, _OtherPrecision) or "32" in str(error) or "complex64" in str(error)
    return own or _may_be_conflict(error.__cause__)


def _clear_jax_caches() -> None:
    jax.clear_caches()
    gc.collect()


def captured_arrays(program: object) -> Iterator[AnyArray]:
    """The constant arrays in a jaxpr, at any depth."""
    pending, seen = [program], set()
    while pending:
        node = pending.pop()
        if hasattr(node, "eqns") and id(node) not in seen:  # many calls share one program
            seen.add(id(node))
            pending += getattr(node, "consts", ())
            for equation in node.eqns:
                pending += [own.val for own in equation.invars if isinstance(own, core.Literal)]
                pending += equation.params.values()
        elif isinstance(node, tuple | list):
            pending += node
        elif hasattr(node, "dtype") and isinstance(node, np.ndarray | jax.Array):
            yield node
