"""Models and simulators that JAX cannot trace: called on the host, differentiated by differences."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.arrays import as_count
from jaxcal.core.bounds import Box
from jaxcal.core.differences import Differences, Smoothness, axes_of, still_serve
from jaxcal.core.parameters import Parameters
from jaxcal.core.runs import Runs, Witness, digest, draw_keys
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree

T = TypeVar("T")

MOST_WORKERS = 1024
_WITNESSES = 16  # draws


@dataclasses.dataclass
class _Job:
    """One thread's use of a black box."""

    runs: Runs = dataclasses.field(default_factory=Runs)
    check: Callable[[], None] | None = None  # is still to pass before any new run
    error: BaseException | None = None
    ended: bool = False


class BlackBox:
    """What `black_box` returns."""

    def __init__(self, function: Callable[..., Any], vectorized: bool, workers: int = 1) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.vectorized = vectorized
        self.workers = workers
        self._jobs: dict[int, _Job] = {}  # by the number of their caller

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((arguments, keywords))):
            raise TypeError(
                "A black_box must be the whole model, not a part of one. Wrap the outer function "
                "instead."
            )
        return self.function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...] | str:
        # As a decorator, this has taken the name by which pickle would look for the function.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return BlackBox, (self.function, self.vectorized, self.workers)

    @contextlib.contextmanager
    def in_use(
        self, runs: Runs | None = None, check: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Cache the function's outputs, and on leaving raise whatever it raised in a callback.

        Every launch enters this. An entry point enters it too, so that its launches share a cache.
        That may hold earlier `runs`, and `check()` must then pass before a new one is added.
        """
        caller = callers.current().number
        outermost = caller not in self._jobs
        job = self._jobs.setdefault(caller, _Job(runs or Runs(), check))
        try:
            yield
        finally:
            error, job.error = job.error, None
            if outermost:
                self._jobs.pop(caller).ended = True
            if error is not None:
                raise error

    def on_host(
        self, parameters: Parameters, x: PyTree, theta: np.ndarray, draws: bool
    ) -> np.ndarray:
        """The output for all of `x`, or for each draw on its first axis."""
        return self._output(self._job(callers.current().number), parameters, x, draws, theta)

    def resolution(
        self, parameters: Parameters, x: PyTree, theta: np.ndarray, bounds: Box | None
    ) -> float:
        """The relative noise of the output near `theta`."""
        job = self._job(callers.current().number)
        found = self._differences(job, parameters, x, False, theta, bounds)
        if not found.value.any():  # zeros show no noise
            found = self._differences(job, parameters, x, False, found.nearby(), bounds)
        return found.resolution()

    def run_again(self, witness: Witness) -> np.ndarray:
        """The outputs that the function gives now."""
        return self._each_draw(_Job(), witness.parameters, witness.x, witness.theta)

    def _job(self, caller: int) -> _Job:
        return self._jobs.get(caller) or _Job()

    def _output(
        self, job: _Job, parameters: Parameters, x: PyTree, draws: bool, theta: np.ndarray
    ) -> np.ndarray:
        point = (theta + 0.0).tobytes()  # the sum makes one number of 0 and -0
        if not draws:
            call = functools.partial(self._call, job, parameters, x, theta)
            return job.runs.recall_whole((point, digest(x)), call)

        def compute(positions: np.ndarray) -> np.ndarray:
            if job.check is not None:
                job.check()
                job.check = None
            outputs = self._each_draw(job, parameters, trees.take(x, positions), theta)
            if job.runs.witness is None or len(positions) >= _WITNESSES:
                few = trees.take(x, positions[:_WITNESSES])
                job.runs.witness = Witness(
                    parameters, few, theta.copy(), outputs[:_WITNESSES].copy()
                )
            return outputs

        return job.runs.recall(point, draw_keys(x), compute)

    def _each_draw(
        self, job: _Job, parameters: Parameters, x: PyTree, theta: np.ndarray
    ) -> np.ndarray:
        count = trees.length(x)

        def call(rows: int | np.ndarray) -> np.ndarray:
            return self._call(job, parameters, trees.take(x, rows), theta)

        if not self.vectorized:
            return np.array(self._map(call, range(count)))
        parts = np.array_split(np.arange(count), min(self.workers, count))
        outputs = self._map(call, parts)
        if outputs[0].shape[:1] != parts[0].shape:
            raise ValueError(
                f"With vectorized=True, the black box must return a row for each draw, but for "
                f"{len(parts[0]):,} draws it returns shape {outputs[0].shape}."
            )
        return np.concatenate(outputs)

    def _call(self, job: _Job, parameters: Parameters, x: PyTree, theta: np.ndarray) -> np.ndarray:
        if job.ended:
            raise callers.Stopped
        # Copies, since the function may write to its arguments.
        x = jax.tree.map(lambda leaf: np.array(leaf)[()], x)
        return np.array(parameters.apply(self.function, x, theta.copy()))

    def _map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`function` of each item, on the workers. No call begins after one has raised."""
        if self.workers == 1 or len(items) < 2:
            return [function(item) for item in items]
        failed = threading.Event()
        context = contextvars.copy_context()  # which holds NumPy's handling of errors

        def guarded(item: Any) -> Any:
            try:
                return None if failed.is_set() else context.copy().run(function, item)
            except BaseException:
                failed.set()
                raise

        pool = ThreadPoolExecutor(self.workers)
        try:
            return list(pool.map(guarded, items))
        finally:
            # After Ctrl-C, nothing waits for the calls that are under way.
            pool.shutdown(wait=failed.is_set(), cancel_futures=True)

    def _differences(
        self,
        job: _Job,
        parameters: Parameters,
        x: PyTree,
        draws: bool,
        theta: np.ndarray,
        bounds: Box | None,
    ) -> Differences:
        output = functools.partial(self._output, job, parameters, x, draws)
        axes = axes_of(theta, parameters.free, bounds, jax.tree.leaves(x))
        # The workers share a simulator's draws, and a model's parameters.
        found = Differences(output, theta, axes, map if draws else self._map)
        # Among many draws, rounding never hides all of a parameter's effect.
        found.take(job.runs.smoothness, thorough=not draws)
        job.runs.smoothness = Smoothness(found.rounding, found.smooth)
        return found

    def _columns(
        self,
        job: _Job,
        parameters: Parameters,
        x: PyTree,
        draws: bool,
        theta: np.ndarray,
        bounds: Box | None,
    ) -> np.ndarray:
        """The derivatives. Each draw's are remembered, since their steps depend on its block."""
        if not draws:
            return self._differences(job, parameters, x, draws, theta, bounds).columns

        runs = job.runs
        limits = None if bounds is None else np.array(bounds).tobytes()

        def compute(positions: np.ndarray) -> np.ndarray:
            some = trees.take(x, positions)
            last = runs.differenced
            rows = None if last is None else runs.known((last.tobytes(), limits), draw_keys(some))
            if last is not None and rows is not None:
                before, now = (
                    self._output(job, parameters, some, True, at) for at in (last, theta)
                )
                if still_serve(rows, (theta - last)[list(parameters.free)], before, now):
                    return rows
            found = self._differences(job, parameters, some, True, theta, bounds)
            runs.differenced = theta.copy()
            return found.columns.swapaxes(0, 1)

        return runs.recall((theta.tobytes(), limits), draw_keys(x), compute).swapaxes(0, 1)

    def traced(
        self,
        parameters: Parameters,
        x: PyTree,
        theta: Array,
        output: jax.ShapeDtypeStruct,
        *,
        derivatives: bool,
        draws: bool,
        bounds: Box | None = None,
    ) -> Array:
        """The output, followed on the first axis by its derivatives if they are wanted."""
        callers.enter_at_launch(self.in_use)
        rows = 1 + len(parameters.free) if derivatives else 1
        dtype = output.dtype
        layout = jax.eval_shape(lambda: (x, theta, bounds))

        def callback(signal: Array, raw: PyTree) -> np.ndarray:
            x, theta, bounds = jax.tree.map(_from_bytes, raw, layout)
            result = np.full((rows, *output.shape), np.nan, dtype)
            caller, stopped = callers.read(signal)
            job = self._job(caller)
            theta = theta.astype(float)
            try:
                if job.error is None and not stopped:
                    result[0] = self._output(job, parameters, x, draws, theta).reshape(output.shape)
                    if derivatives:
                        columns = self._columns(job, parameters, x, draws, theta, bounds)
                        result[1:] = columns.reshape(result[1:].shape)
            except BaseException as error:  # it cannot cross compiled code; `in_use` raises it
                job.error = error
            return result.reshape(-1).view(np.uint8)

        size = rows * output.size * dtype.itemsize
        raw = jax.pure_callback(
            callback,
            jax.ShapeDtypeStruct((size,), jnp.uint8),
            callers.traced_signal(),
            jax.tree.map(_to_bytes, lax.stop_gradient((x, theta, bounds))),
            vmap_method="sequential",
        )
        real = jnp.finfo(dtype).dtype
        values = lax.bitcast_convert_type(raw.reshape(-1, real.itemsize), real)
        if dtype != real:
            values = lax.complex(values[::2], values[1::2])
        return values.reshape(rows, *output.shape)


def black_box(
    function: Callable[..., Any], vectorized: bool = False, *, workers: int = 1
) -> BlackBox:
    """Use NumPy code, or a call to an external program, as a model or simulator.

    It is called with NumPy values, once for the value and once for each free parameter's forward
    difference. Rounded or noisy output gets central differences, at two calls or more for each,
    and output of three or four digits takes about twenty.

    Args:
        function: A deterministic function with the signature of a model or simulator.
        vectorized: For a simulator, whether it takes a block of draws on the first axis of its
            inputs. Otherwise it is called on one draw at a time.
        workers: How many calls may run at once, each on its own thread. They share a simulator's
            draws, or the differences in a model's parameters. Threads gain where the function waits
            for another program, or leaves Python's lock. Each call needs files of its own.

    Examples:
        >>> import numpy as np, jaxcal as jc
        >>> model = jc.black_box(lambda t, k: np.exp(-k * t))
        >>> fit = jc.fit(model, [0, 1, 2, 3], [1.0, 0.61, 0.36, 0.22], start=1.0)
        >>> print(f"{fit.theta:.2f}")
        0.50
    """
    if not callable(function):
        raise TypeError(f"black_box needs a function, not {type(function).__name__}.")
    return BlackBox(function, bool(vectorized), as_count(workers, "workers", most=MOST_WORKERS))


# Callbacks run on threads that know nothing of our precision, where JAX would round 64-bit
# values. Raw bytes cross unchanged.
def _to_bytes(array: Array) -> Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype == bool:
        return array.astype(jnp.uint8)
    return lax.bitcast_convert_type(array, jnp.uint8)


def _from_bytes(raw: Array, like: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.asarray(raw).reshape(-1).view(like.dtype).reshape(like.shape)
