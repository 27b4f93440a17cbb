"""Tracing users' code afresh, at our precision, without disturbing theirs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcal.numerics import settings

T = TypeVar("T")

# Part of JAX's cache keys. A new value makes jitted helpers and scan bodies read globals again.
_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)


def precision(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX computes in `dtype`, with its usual settings, in this thread alone."""
    width = jax.enable_x64(dtype == "float64")
    return width if settings.are_usual() else _with_usual_settings(width)


@contextlib.contextmanager
def _with_usual_settings(width: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with settings.usual(), width:
        yield


def with_trace(
    function: Callable[..., Any], arguments: Any, dtype: str, use: Callable[[Any], T]
) -> T:
    """`use(traced)`, for a fresh trace of `function`. The result must not hold the trace.

    JAX remembers the precision at which it first saw a NumPy array for as long as a cached trace
    holds that array. Where its caches would hand the user's precision to us, or ours to the user,
    they are cleared; our executables survive that.
    """

    def attempt(wary: bool) -> tuple[T, list[weakref.ref[np.ndarray]]]:
        with (
            precision(dtype),
            _epoch(next(_epochs)),
            jax.default_matmul_precision("highest"),
            _no_collections(),
        ):
            traced = jax.jit(lambda *leaves: function(*leaves)).trace(*arguments)
            captured = [
                a for a in captured_arrays(traced.jaxpr) if isinstance(a, np.ndarray) and a.ndim
            ]
            if wary and any(array.dtype.kind == "f" and array.dtype != dtype for array in captured):
                raise _OtherPrecision
            return use(traced), [weakref.ref(array) for array in captured]

    if jax.enable_x64.value == (dtype == "float64"):
        return attempt(wary=False)[0]
    try:
        result, captured = attempt(wary=True)
    except (_OtherPrecision, ValueError, TypeError) as error:
        if not isinstance(error, _OtherPrecision) and "32" not in str(error):
            raise
        result = None
    if result is None:
        _forget()
        result, captured = attempt(wary=False)
    if any(array() is not None for array in captured):
        gc.collect()
        if any(array() is not None for array in captured):
            _forget()
    return result


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A trace makes many objects and little garbage, and looking for it took a fifth of the time."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


class _OtherPrecision(Exception):
    pass


def _forget() -> None:
    jax.clear_caches()
    gc.collect()


def captured_arrays(node: Any) -> Iterator[Any]:
    """The constant arrays in a jaxpr, at any depth."""
    if isinstance(node, np.ndarray | jax.Array):
        yield node
    elif isinstance(node, tuple | list):
        for part in node:
            yield from captured_arrays(part)
    elif hasattr(node, "eqns"):
        yield from captured_arrays(getattr(node, "consts", ()))
        for equation in node.eqns:
            literals = [getattr(variable, "val", None) for variable in equation.invars]
            yield from captured_arrays([*literals, *equation.params.values()])
