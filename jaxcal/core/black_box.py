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
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.arrays import as_count, is_traced
from jaxcal.core.bounds import Box
from jaxcal.core.differences import Differences, Map, Smoothness, axes_of, still_serve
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
        if is_traced(arguments, keywords):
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

    def calls(self, parameters: Parameters, draws: bool, caller: int | None = None) -> Calls:
        """Those of this thread's job, or of the job of another `caller`."""
        job = self._jobs.get(callers.current().number if caller is None else caller)
        return Calls(self, job or _Job(), parameters, draws)

    def run_again(self, witness: Witness) -> np.ndarray:
        """The outputs that the function gives now."""
        return Calls(self, _Job(), witness.parameters, True).each_draw(witness.x, witness.theta)

    def traced(
        self,
        parameters: Parameters,
        draws: bool,
        arguments: tuple[PyTree, Array, Box | None],
        wanted: jax.ShapeDtypeStruct,
    ) -> Array:
        """The output at `(x, theta, bounds)` as a first row. Any further ones are its derivatives."""
        callers.enter_at_launch(self.in_use)
        layout, dtype = jax.eval_shape(lambda: arguments), wanted.dtype

        def callback(signal: Array, raw: PyTree) -> np.ndarray:
            x, theta, bounds = jax.tree.map(_from_bytes, raw, layout)
            rows = np.full(wanted.shape, np.nan, dtype)
            caller, stopped = callers.read(signal)
            calls, theta = self.calls(parameters, draws, caller), theta.astype(float)
            try:
                if calls.job.error is None and not stopped:
                    rows[0] = calls.output(x, theta).reshape(rows.shape[1:])
                    if len(rows) > 1:
                        rows[1:] = calls.columns(x, theta, bounds).reshape(rows[1:].shape)
            except BaseException as error:  # it cannot cross compiled code; `in_use` raises it
                calls.job.error = error
            return rows.reshape(-1).view(np.uint8)

        raw = jax.pure_callback(
            callback,
            jax.ShapeDtypeStruct((wanted.size * dtype.itemsize,), jnp.uint8),
            callers.traced_signal(),
            jax.tree.map(_to_bytes, lax.stop_gradient(arguments)),
            vmap_method="sequential",
        )
        real = jnp.finfo(dtype).dtype
        values = lax.bitcast_convert_type(raw.reshape(-1, real.itemsize), real)
        if dtype != real:
            values = lax.complex(values[::2], values[1::2])
        return values.reshape(wanted.shape)


class Calls(NamedTuple):
    """One job's calls to a black box, on the host."""

    box: BlackBox
    job: _Job
    parameters: Parameters
    draws: bool  # whether the first axis of `x` is a simulator's draws

    def output(self, x: PyTree, theta: np.ndarray) -> np.ndarray:
        job, point = self.job, (theta + 0.0).tobytes()  # the sum makes one number of 0 and -0
        if not self.draws:
            return job.runs.recall_whole((point, digest(x)), lambda: self._call(x, theta))

        def compute(positions: np.ndarray) -> np.ndarray:
            if job.check is not None:
                job.check()
                job.check = None
            outputs = self.each_draw(trees.take(x, positions), theta)
            if job.runs.witness is None or len(positions) >= _WITNESSES:
                few, theirs = trees.take(x, positions[:_WITNESSES]), outputs[:_WITNESSES].copy()
                job.runs.witness = Witness(self.parameters, few, theta.copy(), theirs)
            return outputs

        return job.runs.recall(point, draw_keys(x), compute)

    def columns(self, x: PyTree, theta: np.ndarray, bounds: Box | None) -> np.ndarray:
        """The derivatives. Each draw's are remembered, since their steps depend on its block."""
        if not self.draws:
            return self._differences(x, theta, bounds).columns
        runs = self.job.runs
        limits = None if bounds is None else np.array(bounds).tobytes()

        def compute(positions: np.ndarray) -> np.ndarray:
            some, last = trees.take(x, positions), runs.differenced
            rows = None if last is None else runs.known((last.tobytes(), limits), draw_keys(some))
            if last is not None and rows is not None:
                step = (theta - last)[list(self.parameters.free)]
                if still_serve(rows, step, self.output(some, last), self.output(some, theta)):
                    return rows
            found = self._differences(some, theta, bounds)
            runs.differenced = theta.copy()
            return found.columns.swapaxes(0, 1)

        return runs.recall((theta.tobytes(), limits), draw_keys(x), compute).swapaxes(0, 1)

    def resolution(self, x: PyTree, theta: np.ndarray, bounds: Box | None) -> float:
        """The relative noise of the output near `theta`."""
        found = self._differences(x, theta, bounds)
        if not found.value.any():  # zeros show no noise
            found = self._differences(x, found.nearby(), bounds)
        return found.resolution()

    def each_draw(self, x: PyTree, theta: np.ndarray) -> np.ndarray:
        """The outputs of new runs, which are not remembered."""
        count = trees.length(x)

        def call(rows: int | np.ndarray) -> np.ndarray:
            return self._call(trees.take(x, rows), theta)

        if not self.box.vectorized:
            return np.array(self._map(call, range(count)))
        parts = np.array_split(np.arange(count), min(self.box.workers, count))
        outputs = self._map(call, parts)
        if outputs[0].shape[:1] != parts[0].shape:
            raise ValueError(
                f"With vectorized=True, the black box must return a row for each draw, but for "
                f"{len(parts[0]):,} draws it returns shape {outputs[0].shape}."
            )
        return np.concatenate(outputs)

    def _differences(self, x: PyTree, theta: np.ndarray, bounds: Box | None) -> Differences:
        runs, axes = self.job.runs, axes_of(theta, self.parameters.free, bounds, jax.tree.leaves(x))
        # The workers share a simulator's draws, and a model's parameters.
        each: Map = map if self.draws else self._map
        found = Differences(functools.partial(self.output, x), theta, axes, each)
        # Among many draws, rounding never hides all of a parameter's effect.
        found.take(runs.smoothness, thorough=not self.draws)
        runs.smoothness = Smoothness(found.rounding, found.smooth)
        return found

    def _call(self, x: PyTree, theta: np.ndarray) -> np.ndarray:
        if self.job.ended:
            raise callers.Stopped
        # Copies, since the function may write to its arguments.
        x = jax.tree.map(lambda leaf: np.array(leaf)[()], x)
        return np.array(self.parameters.apply(self.box.function, x, theta.copy()))

    def _map(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`function` of each item, on the workers. No call begins after one has raised."""
        if self.box.workers == 1 or len(items) < 2:
            return [function(item) for item in items]
        failed = threading.Event()
        context = contextvars.copy_context()  # which holds NumPy's handling of errors

        def guarded(item: PyTree) -> Any:
            try:
                return None if failed.is_set() else context.copy().run(function, item)
            except BaseException:
                failed.set()
                raise

        pool = ThreadPoolExecutor(self.box.workers)
        try:
            return list(pool.map(guarded, items))
        finally:
            # After Ctrl-C, nothing waits for the calls that are under way.
            pool.shutdown(wait=failed.is_set(), cancel_futures=True)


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
