"""Compiled programs, cached by what they were compiled for."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import math
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcal.core import callers
from jaxcal.numerics import layout
from jaxcal.numerics.jaxprs import operations
from jaxcal.runtime import devices
from jaxcal.runtime.compiling import compile_traced
from jaxcal.runtime.devices import Site
from jaxcal.runtime.tracing import captured_arrays, precision, turn, with_trace

_KEPT = 128
_PACKED = 4096  # outputs up to this size travel together: each transfer costs microseconds


class _Program:
    """An executable on flat arguments. Unlike a jitted function, it holds no trace."""

    def __init__(self, call: Call, site: Site) -> None:
        self.places: list[tuple[slice | None, tuple[int, ...], Any]] = []

        def flat(signal: Any, *leaves: Any) -> list[Any]:
            # Devices that stopped at different steps would wait for each other for ever.
            with callers.tracing(signal if site.mesh is None else callers.BLANK):
                found = call.function(*jax.tree.unflatten(call.structure, leaves))
            outputs, self.structure = jax.tree.flatten(found)
            if call.site is not None:
                return outputs
            return devices.gathered(self._packed(outputs, call.dtype), site.mesh)

        def compiled(traced: Any) -> tuple[Any, list[tuple[np.ndarray, bytes]]]:
            names = (equation.primitive.name for equation in operations(traced.jaxpr.eqns))
            self.calls_back = any("callback" in name for name in names)
            return compile_traced(traced, arguments, on_cpu), _borrowed(traced)

        arguments = [callers.BLANK, *call.leaves]
        self.dtype, self.calls_back = call.dtype, False
        self.device = site.device if site.mesh is None else None
        on_cpu = site.device.platform == "cpu"
        self.borrows_much = on_cpu and sum(leaf.size for leaf in call.leaves) > 2**19
        with site.entered(), devices.memory_errors():
            self.executable, self.borrowed = with_trace(flat, arguments, call.dtype, compiled)
        self.last_used = time.perf_counter()

    @functools.cached_property
    def memory(self) -> int:
        """The bytes that a call takes on each device, beside its arguments."""
        stats = self.executable.memory_analysis()
        return stats.temp_size_in_bytes + stats.output_size_in_bytes if stats else 0

    def is_intact(self) -> bool:
        return all(array.tobytes() == content for array, content in self.borrowed)

    def launch(self, leaves: list[Any]) -> list[Any]:
        """The flat results, once they are ready. To read one that has failed could hang."""
        caller = callers.current()
        try:
            start = self._start_aside if self.calls_back else self.executable
            results = start(caller.signal(self.device), *leaves)
            results[0].block_until_ready()  # they all end together
        except BaseException:  # such as Ctrl-C, which ends the wait but not the program
            callers.abandon()
            raise
        if caller.stopped:
            raise callers.Stopped
        if self.borrows_much:
            gc.collect(0)  # JAX lets go of the arrays that it read in place only when this runs
        return results

    def _start_aside(self, *arguments: Any) -> list[Any]:
        """A program with a callback runs within its launch, where Ctrl-C would not be heard."""

        def start() -> list[Any]:
            with precision(self.dtype):
                return self.executable(*arguments)

        return devices.on_new_thread(start)

    def _packed(self, outputs: list[Any], dtype: str) -> list[Any]:
        small: list[Any]
        small, large, offset = [], [], 0
        self.places.clear()
        for output in map(jnp.asarray, outputs):
            if (
                output.size > _PACKED
                or jnp.iscomplexobj(output)
                or (dtype == "float32" and output.dtype.kind in "iu")
            ):
                large.append(output)
                self.places.append((None, output.shape, None))
                continue
            small.append(output.ravel().astype(float))
            kind = None if jnp.issubdtype(output.dtype, jnp.floating) else output.dtype
            self.places.append((slice(offset, offset + output.size), output.shape, kind))
            offset += math.prod(output.shape)
        return [jnp.concatenate(small or [jnp.zeros(1)]), *large]

    def unpacked(self, results: list[Any]) -> list[Any]:
        packed, *large = map(_to_host, results)
        outputs = []
        for place, shape, kind in self.places:
            if place is None:
                outputs.append(large.pop(0))
            elif shape:
                output = packed[place].reshape(shape)
                outputs.append(output if kind is None else output.astype(kind))
            else:
                outputs.append(
                    packed[place.start] if kind is None else kind.type(packed[place.start])
                )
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
        function: Callable[..., Any],
        dtype: str,
        arguments: tuple[Any, ...],
        site: Site | None = None,
    ) -> None:
        self.function, self.dtype, self.arguments = function, dtype, arguments
        self.site = site
        self.leaves, self.structure = jax.tree.flatten(arguments)
        where = site or layout.choices()
        # On one device, a program takes arguments whether they are there yet or not.
        anywhere = site is not None and site.mesh is None
        kinds = [(a.shape, a.dtype, anywhere or devices.placement(a)) for a in self.leaves]
        self.key = (function, dtype, self.structure, where, *kinds)

    def launch(self) -> Any:
        program = self._program()
        with precision(self.dtype):
            try:
                results = program.launch(self.leaves)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                _explain(error)
                raise
            outputs = program.unpacked(results) if self.site is None else results
        return jax.tree.unflatten(program.structure, outputs)

    def memory(self) -> int:
        return self._program().memory

    def is_compiled(self) -> bool:
        return self.key in _programs

    def check(self) -> None:
        """Raise whatever tracing would, without compiling."""

        def flat(*leaves: Any) -> Any:
            return self.function(*jax.tree.unflatten(self.structure, leaves))

        with self._site().entered():
            with_trace(flat, self.leaves, self.dtype, lambda traced: True)

    def _site(self) -> Site:
        return self.site or devices.site_of(self.arguments)

    def _program(self) -> _Program:
        program = self._kept()
        if program is None:
            with turn():
                # Another thread may have compiled it while this one waited.
                program = self._kept() or _Program(self, self._site())
                _keep(self.key, program)
        program.last_used = time.perf_counter()
        return program

    def _kept(self) -> _Program | None:
        program = _programs.get(self.key)
        return program if program is not None and program.is_intact() else None


def run(function: Callable[..., Any], dtype: str, *arguments: Any) -> Any:
    """The results of a `Call`, read-only in NumPy, with floats in 64 bits."""
    return Call(function, dtype, arguments).launch()


def launch(function: Callable[..., Any], dtype: str, *arguments: Any) -> Any:
    """The results of a `Call`, left on the device."""
    return Call(function, dtype, arguments, site=devices.site_of(arguments)).launch()


def compile_together(calls: list[Call]) -> list[BaseException | None]:
    """Compile on every core, and return what each call raised."""
    futures = {}
    with turn():
        # Traces in two precisions must not overlap: see `with_trace`.
        for dtype in {call.dtype for call in calls}:
            pool = ThreadPoolExecutor(devices.cores())
            try:
                for call in (call for call in calls if call.dtype == dtype):
                    in_turn = contextvars.copy_context().run
                    futures[call.key] = pool.submit(in_turn, _Program, call, call._site())
                wait(futures.values())
            finally:
                pool.shutdown(cancel_futures=True)
        for key, future in futures.items():
            if future.exception() is None:
                _keep(key, future.result())
    return [futures[call.key].exception() for call in calls]


@contextlib.contextmanager
def dropped_after(drop: bool) -> Iterator[None]:
    """If `drop`, free the programs that were used in this context, once it ends."""
    began = time.perf_counter()
    yield
    if drop:
        with turn():
            for key in [key for key, program in _programs.items() if program.last_used > began]:
                del _programs[key]


def _keep(key: Hashable, program: _Program) -> None:
    _programs[key] = program
    if len(_programs) > _KEPT:
        del _programs[min(_programs, key=lambda key: _programs[key].last_used)]


def _explain(error: Exception) -> None:
    """Raise a clearer error for a failure in compiled code, where its cause is known."""
    devices.raise_if_out_of_memory(error)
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
