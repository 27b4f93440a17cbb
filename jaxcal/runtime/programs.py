"""Compiled programs, cached by what they were compiled for."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Traced

from jaxcal.core import callers
from jaxcal.numerics import layout
from jaxcal.numerics.jaxprs import operations
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime import devices
from jaxcal.runtime.compiling import compile_traced
from jaxcal.runtime.devices import Site
from jaxcal.runtime.tracing import (
    captured_arrays,
    forget_helpers,
    precision,
    tracing_lock,
    with_trace,
)

_MAX_PROGRAMS = 256
_MAX_PACKED = 4096  # outputs up to this size are fetched together: each transfer costs microseconds
_LARGE_ARGUMENTS = 2**19  # elements


class _Packed(NamedTuple):
    """Where a small output lies in the vector that holds them all."""

    place: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class _Program:
    """An executable on flat arguments. Unlike a jitted function, it holds no trace."""

    def __init__(self, call: Call, site: Site, shared: bool = False) -> None:
        on_cpu = site.device.platform == "cpu"
        arguments = [callers.BLANK, *call.leaves]
        self.dtype = call.dtype
        self.device = site.device if site.mesh is None else None
        self.reads_large_arrays = on_cpu and sum(a.size for a in call.leaves) > _LARGE_ARGUMENTS
        self.calls_back = False
        self.contexts: set[callers.Context] = set()
        self.packing: list[_Packed | None] = []

        def flat(signal: Array, *leaves: Array) -> list[Array]:
            # Devices that stopped at different steps would wait for each other for ever.
            with callers.tracing(signal if site.mesh is None else callers.BLANK, self.contexts):
                found = call.function(*jax.tree.unflatten(call.structure, leaves))
            outputs, self.structure = jax.tree.flatten(found)
            if call.site is not None:
                return outputs
            return devices.gathered(self._pack(outputs), site.mesh)

        def compiled(traced: Traced) -> tuple[Compiled, list[tuple[np.ndarray, bytes]]]:
            names = (equation.primitive.name for equation in operations(traced.jaxpr.eqns))
            self.calls_back = any("callback" in name for name in names)
            if self.calls_back:
                forget_helpers()  # whose traces may hold this program's signal
            return compile_traced(traced, arguments, on_cpu), _borrowed(traced)

        with site.entered(), devices.memory_errors():
            self.executable, self.borrowed = with_trace(
                flat, arguments, call.dtype, compiled, shared
            )
        self.last_used = time.perf_counter()

    @functools.cached_property
    def memory(self) -> int:
        """The bytes that a call takes on each device, beside its arguments."""
        stats = self.executable.memory_analysis()
        return stats.temp_size_in_bytes + stats.output_size_in_bytes if stats else 0

    def is_intact(self) -> bool:
        return all(array.tobytes() == content for array, content in self.borrowed)

    def launch(self, leaves: list[AnyArray]) -> list[Array]:
        """The flat results, once they are ready. To read one that has failed could hang."""
        caller = callers.current()
        start = self._start_on_new_thread if self.calls_back else self.executable
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            try:
                results = start(caller.signal(self.device), *leaves)
                results[0].block_until_ready()  # they all end together
            except BaseException:  # such as Ctrl-C, which ends the wait but not the program
                callers.abandon()
                raise
        if caller.stopped:
            raise callers.Stopped
        if self.reads_large_arrays:
            gc.collect(0)  # JAX releases the arrays that it read in place only when this runs
        return results

    def _start_on_new_thread(self, *arguments: AnyArray) -> list[Array]:
        """A program with a callback blocks the thread that starts it, which would ignore Ctrl-C."""

        def start() -> list[Array]:
            with precision(self.dtype):
                return self.executable(*arguments)

        return devices.on_new_thread(start)

    def _pack(self, outputs: list[Array]) -> list[Array]:
        """One vector of floats that holds all small outputs, followed by the other outputs."""
        small = [jnp.zeros(1)]  # never empty, since a launch waits for this vector
        large = []
        offset = 1
        self.packing = []
        for output in map(jnp.asarray, outputs):
            would_round = self.dtype == "float32" and output.dtype.kind in "iu"
            if output.size > _MAX_PACKED or jnp.iscomplexobj(output) or would_round:
                large.append(output)
                self.packing.append(None)
                continue
            small.append(output.ravel().astype(float))
            dtype = np.dtype(float) if jnp.issubdtype(output.dtype, jnp.floating) else output.dtype
            self.packing.append(_Packed(slice(offset, offset + output.size), output.shape, dtype))
            offset += output.size
        return [jnp.concatenate(small), *large]

    def unpack(self, results: list[Array]) -> list[np.ndarray]:
        vector, *large = map(_to_host, results)
        outputs = []
        for packed in self.packing:
            if packed is None:
                outputs.append(large.pop(0))
            elif not packed.shape:
                outputs.append(packed.dtype.type(vector[packed.place.start]))
            else:
                output = vector[packed.place].reshape(packed.shape)
                outputs.append(output.astype(packed.dtype, copy=False))
        return outputs


_programs: dict[Hashable, _Program] = {}


class Call:
    """`function(*arguments)`, compiled in `dtype`.

    `function` is identified by equality, so whatever varies belongs in `arguments`: arrays as
    leaves, and the rest as static nodes. With a `site`, it runs there and its results stay there.
    Without, its arguments decide where it runs, and its results come to the host.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        dtype: str,
        arguments: tuple[PyTree, ...],
        site: Site | None = None,
    ) -> None:
        self.function = function
        self.dtype = dtype
        self.arguments = arguments
        self.site = site
        self.leaves, self.structure = jax.tree.flatten(arguments)
        where = site or layout.choices()
        # On one device, a program takes arguments whether they are there yet or not.
        anywhere = site is not None and site.mesh is None
        kinds = [(a.shape, a.dtype, anywhere or devices.placement(a)) for a in self.leaves]
        self.key = (function, dtype, self.structure, where, *kinds)

    def launch(self) -> PyTree:
        program = self.program()
        with precision(self.dtype), devices.memory_errors():
            try:
                results = program.launch(self.leaves)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                _explain(error)
                raise
            outputs = program.unpack(results) if self.site is None else results
        return jax.tree.unflatten(program.structure, outputs)

    def is_compiled(self) -> bool:
        return self.key in _programs

    def check(self) -> None:
        """Raise whatever tracing would, without compiling."""

        def flat(*leaves: Array) -> PyTree:
            return self.function(*jax.tree.unflatten(self.structure, leaves))

        with self._site().entered():
            with_trace(flat, self.leaves, self.dtype, lambda traced: True)

    def _site(self) -> Site:
        return self.site or devices.site_of(self.arguments)

    def program(self) -> _Program:
        """Compiled now, if it is not in the cache."""
        program = self._cached()
        if program is None:
            with tracing_lock():
                # Another thread may have compiled it while this one waited.
                program = self._cached() or _Program(self, self._site(), shared=True)
                _store(self.key, program)
        program.last_used = time.perf_counter()
        return program

    def _cached(self) -> _Program | None:
        program = _programs.get(self.key)
        return program if program is not None and program.is_intact() else None


def run(function: Callable[..., PyTree], dtype: str, *arguments: PyTree) -> PyTree:
    """The results of a `Call`, read-only in NumPy, with floats in 64 bits."""
    return Call(function, dtype, arguments).launch()


def launch(function: Callable[..., PyTree], dtype: str, *arguments: PyTree) -> PyTree:
    """The results of a `Call`, left on the device."""
    return Call(function, dtype, arguments, site=devices.site_of(arguments)).launch()


def compile_together(calls: list[Call]) -> list[BaseException | None]:
    """Compile on every core, and return what each call raised."""
    futures = {}
    with tracing_lock():
        # Traces in two precisions must not overlap: see `with_trace`.
        for dtype in {call.dtype for call in calls}:
            pool = ThreadPoolExecutor(devices.cores())
            try:
                for call in (call for call in calls if call.dtype == dtype):
                    with_lock = contextvars.copy_context().run
                    futures[call.key] = pool.submit(with_lock, _Program, call, call._site())
                wait(futures.values())
            finally:
                pool.shutdown(cancel_futures=True)
        for key, future in futures.items():
            if future.exception() is None:
                _store(key, future.result())
    return [futures[call.key].exception() for call in calls]


@contextlib.contextmanager
def dropped_after(drop: bool) -> Iterator[None]:
    """If `drop`, free the programs that were used in this context, once it ends."""
    began = time.perf_counter()
    yield
    if drop:
        with tracing_lock():
            for key in [key for key, program in _programs.items() if program.last_used > began]:
                del _programs[key]


def _store(key: Hashable, program: _Program) -> None:
    _programs[key] = program
    if len(_programs) > _MAX_PROGRAMS:
        del _programs[min(_programs, key=lambda key: _programs[key].last_used)]


def _explain(error: Exception) -> None:
    """Raise a clearer error for a failure in compiled code, where its cause is known."""
    if "Incorrect output dtype" in str(error):
        error.add_note(
            "A callback in the model runs on a thread that does not share jaxcal's double "
            "precision. Wrap the NumPy code in jc.black_box, or turn on jax_enable_x64."
        )
    if "equinox" in str(error).lower():
        raise RuntimeError(
            "The model raised an error from compiled code, which ends every fit in the batch. "
            "Pass throw=False to diffrax.diffeqsolve: a failed solve then gives values that "
            "are not finite, and only that step is refused."
        ) from error


def _borrowed(traced: Traced) -> list[tuple[np.ndarray, bytes]]:
    """The user's arrays whose memory an executable may share, with what they hold now.

    Newer JAX does not copy a large constant that is well aligned, so writing to it would change
    a program that an equal model is about to use.
    """
    arrays = (array for array in captured_arrays(traced.jaxpr) if isinstance(array, np.ndarray))
    views = (array.view(np.ndarray) for array in arrays if array.ndim)
    return [(view, view.tobytes()) for view in views if view.ctypes.data % 32 == 0]


def _to_host(result: Array) -> np.ndarray:
    array = np.asarray(result)
    if array.dtype.char in "fF":
        array = array.astype(np.promote_types(array.dtype, np.float64))
        array.flags.writeable = False
    return array
