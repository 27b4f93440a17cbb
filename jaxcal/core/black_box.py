"""Models and simulators that JAX cannot trace: called on the host, differentiated by differences."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core import callers
from jaxcal.core.bounds import Box
from jaxcal.core.differences import Differences, Smoothness, axes_of
from jaxcal.core.parameters import Parameters
from jaxcal.numerics.namespace import PyTree

_CACHE_BYTES = 2**28


@dataclasses.dataclass
class _Job:
    """One thread's use of a black box."""

    outputs: dict[bytes, np.ndarray] = dataclasses.field(default_factory=dict)
    error: BaseException | None = None
    smoothness: Smoothness = dataclasses.field(default_factory=Smoothness)
    ended: bool = False


class BlackBox:
    """What `black_box` returns."""

    def __init__(self, function: Callable[..., Any], vectorized: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.vectorized = vectorized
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
        return BlackBox, (self.function, self.vectorized)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Cache the function's outputs, and on leaving raise whatever it raised in a callback.

        Every launch enters this. An entry point enters it too, so that its launches share a cache.
        """
        caller = callers.current().number
        outermost = caller not in self._jobs
        job = self._jobs.setdefault(caller, _Job())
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

    def _job(self, caller: int) -> _Job:
        return self._jobs.get(caller) or _Job()

    def _output(
        self, job: _Job, parameters: Parameters, x: PyTree, draws: bool, theta: np.ndarray
    ) -> np.ndarray:
        digest = hashlib.sha1(theta.tobytes())
        for leaf in jax.tree.leaves(x):
            digest.update(np.ascontiguousarray(leaf).data)
        key = digest.digest()
        if key in job.outputs:
            return job.outputs[key]

        def call(inputs: PyTree) -> np.ndarray:
            if job.ended:
                raise callers.Stopped
            # Copies, since the function may write to its arguments.
            inputs = jax.tree.map(lambda leaf: np.array(leaf)[()], inputs)
            return np.array(parameters.apply(self.function, inputs, theta.copy()))

        if draws and not self.vectorized:
            leaves, structure = jax.tree.flatten(x)
            rows = zip(*leaves, strict=True)
            output = np.array([call(jax.tree.unflatten(structure, row)) for row in rows])
        else:
            output = call(x)
        while len(job.outputs) * (output.nbytes + 200) > _CACHE_BYTES:
            del job.outputs[next(iter(job.outputs))]
        job.outputs[key] = output
        return output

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
        # Among many draws, rounding never hides all of a parameter's effect.
        found = Differences(output, theta, axes).take(job.smoothness, thorough=not draws)
        job.smoothness = Smoothness(found.rounding, found.smooth)
        return found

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
                        found = self._differences(job, parameters, x, draws, theta, bounds)
                        result[1:] = found.columns.reshape(result[1:].shape)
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


def black_box(function: Callable[..., Any], vectorized: bool = False) -> BlackBox:
    """Use NumPy code, or a call to an external program, as a model or simulator.

    It is called with NumPy values, once for the value and once for each free parameter's forward
    difference. Rounded or noisy output gets central differences, at two calls or more for each,
    and output of three or four digits takes about twenty.

    Args:
        function: A deterministic function with the signature of a model or simulator.
        vectorized: For a simulator, whether it takes a block of draws on the first axis of its
            inputs. Otherwise it is called on one draw at a time.

    Examples:
        >>> import numpy as np, jaxcal as jc
        >>> model = jc.black_box(lambda t, k: np.exp(-k * t))
        >>> fit = jc.fit(model, [0, 1, 2, 3], [1.0, 0.61, 0.36, 0.22], start=1.0)
        >>> print(f"{fit.theta:.2f}")
        0.50
    """
    if not callable(function):
        raise TypeError(f"black_box needs a function, not {type(function).__name__}.")
    return BlackBox(function, bool(vectorized))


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
