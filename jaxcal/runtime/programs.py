"""Compiled programs, cached by what they were compiled for."""

from __future__ import annotations

import gc
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcal.runtime import devices
from jaxcal.runtime.compiling import compile_traced
from jaxcal.runtime.tracing import captured_arrays, precision, with_trace

_KEPT = 128
_PACKED = 4096  # outputs up to this size travel together: each transfer costs microseconds
_BRIEF = 4e-4  # seconds


class _Program:
    """An executable on flat arguments. Unlike a jitted function, it holds no trace."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Any,
        leaves: list[Any],
        dtype: str,
        is_small: bool,
    ) -> None:
        self.last_used = math.inf
        self.layout: list[tuple[slice | None, tuple[int, ...], Any]] = []

        def flat(*leaves: Any) -> list[Any]:
            outputs, self.structure = jax.tree.flatten(
                function(*jax.tree.unflatten(structure, leaves))
            )
            small: list[Any]
            small, large, offset = [], [], 0
            self.layout.clear()
            for output in map(jnp.asarray, outputs):
                if (
                    output.size > _PACKED
                    or jnp.iscomplexobj(output)
                    or (dtype == "float32" and output.dtype.kind in "iu")
                ):
                    large.append(output)
                    self.layout.append((None, output.shape, None))
                    continue
                small.append(output.ravel().astype(float))
                kind = None if jnp.issubdtype(output.dtype, jnp.floating) else output.dtype
                self.layout.append((slice(offset, offset + output.size), output.shape, kind))
                offset += math.prod(output.shape)
            return devices.gathered(
                [jnp.concatenate(small or [jnp.zeros(1)]), *large], leaves_on_mesh
            )

        self.borrows_much = sum(leaf.size for leaf in leaves) > 2**19
        leaves_on_mesh = devices.on_mesh(leaves)
        self.brief = self.spare_core = devices.threads() > 1
        self.executable, self.borrowed = with_trace(
            flat,
            leaves,
            dtype,
            lambda traced: (compile_traced(traced, leaves, is_small), _borrowed(traced)),
        )

    def is_intact(self) -> bool:
        return all(array.tobytes() == content for array, content in self.borrowed)

    def __call__(self, leaves: list[Any]) -> Any:
        results = self.executable(*leaves)
        # To sleep and be woken takes longer than a small fit does, so a brief program is polled.
        began = time.perf_counter()
        while self.brief and not results[0].is_ready() and time.perf_counter() - began < _BRIEF:
            pass
        packed, *large = map(_to_host, results)
        self.brief = self.spare_core and time.perf_counter() - began < _BRIEF
        if self.borrows_much:
            gc.collect(0)  # JAX lets go of the arrays that it read in place only when this runs
        outputs = []
        for place, shape, kind in self.layout:
            if place is None:
                outputs.append(large.pop(0))
            elif shape:
                output = packed[place].reshape(shape)
                outputs.append(output if kind is None else output.astype(kind))
            else:
                outputs.append(
                    packed[place.start] if kind is None else kind.type(packed[place.start])
                )
        return jax.tree.unflatten(self.structure, outputs)


_programs: dict[Hashable, _Program] = {}
_lock = threading.RLock()


def run(function: Callable[..., Any], dtype: str, *arguments: Any, small: bool = False) -> Any:
    """`function(*arguments)`, compiled in `dtype`, with read-only NumPy results in 64 bits.

    `function` is identified by equality, so whatever varies belongs in `arguments`: arrays as
    leaves, and the rest as static nodes. `small` is a hint for the compiler, which follows from
    those: see `Problem.is_small`.
    """
    leaves, structure = jax.tree.flatten(arguments)
    key = (function, dtype, structure, *[(a.shape, a.dtype, devices.placement(a)) for a in leaves])
    with _lock:
        program = _programs.get(key)
        if program is None or not program.is_intact():
            program = _programs[key] = _Program(function, structure, leaves, dtype, small)
            if len(_programs) > _KEPT:
                del _programs[min(_programs, key=lambda key: _programs[key].last_used)]
        program.last_used = time.perf_counter()
    with precision(dtype):
        try:
            return program(leaves)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "Incorrect output dtype" in str(error):
                error.add_note(
                    "A callback in the model runs on a thread that does not share jaxcal's double "
                    "precision. Wrap the NumPy code in jc.black_box, or turn on jax_enable_x64."
                )
            if "equinox" not in str(error).lower():
                raise
            raise RuntimeError(
                "The model raised an error from compiled code, which ends every fit in the batch. "
                "Pass throw=False to diffrax.diffeqsolve: a failed solve then gives values that "
                "are not finite, and only that step is refused."
            ) from error


def _borrowed(traced: Any) -> list[tuple[np.ndarray, bytes]]:
    """The user's arrays whose memory an executable may share, with what they hold now.

    Newer JAX does not copy a large constant that is well aligned, so writing to it would change
    a program that an equal model is about to use.
    """
    arrays = (array for array in captured_arrays(traced.jaxpr) if isinstance(array, np.ndarray))
    views = (array.view(np.ndarray) for array in arrays if array.ndim)
    return [(view, view.tobytes()) for view in views if view.ctypes.data % 32 == 0]


def _to_host(array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype.char in "fF":
        array = array.astype(np.promote_types(array.dtype, np.float64))
        array.flags.writeable = False
    return array
