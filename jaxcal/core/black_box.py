"""Models and simulators that JAX cannot trace: called on the host, differentiated by differences."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.parameters import Parameters

_REMEMBERED_BYTES = 2**28


class BlackBox:
    """What `black_box` returns."""

    def __init__(self, function: Callable[..., Any], vectorized: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.vectorized = function, vectorized
        self._memory: dict[bytes, np.ndarray] = {}
        self._error: BaseException | None = None
        self._depth = 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((arguments, keywords))):
            raise TypeError(
                "A black_box must be the whole model, not a part of one. Wrap the outer function "
                "instead."
            )
        return self.function(*arguments, **keywords)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Remember calls for the length of one job, and raise whatever the function raised."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._memory.clear()
            error, self._error = self._error, None
            if error is not None:
                raise error

    def on_host(self, parameters: Parameters, x: Any, theta: np.ndarray, draws: bool) -> np.ndarray:
        """The output for all of `x`, or for each draw on its first axis."""
        digest = hashlib.sha1(theta.tobytes())
        for leaf in jax.tree.leaves(x):
            digest.update(np.ascontiguousarray(leaf).data)
        key = digest.digest()
        if key not in self._memory:

            def call(inputs: Any) -> np.ndarray:
                # Copies, since the function may write to its arguments.
                inputs = jax.tree.map(lambda leaf: np.array(leaf)[()], inputs)
                return np.array(parameters.apply(self.function, inputs, theta.copy()))

            if draws and not self.vectorized:
                leaves, structure = jax.tree.flatten(x)
                rows = zip(*leaves, strict=True)
                output = np.array([call(jax.tree.unflatten(structure, row)) for row in rows])
            else:
                output = call(x)
            while len(self._memory) * (output.nbytes + 200) > _REMEMBERED_BYTES:
                del self._memory[next(iter(self._memory))]
            self._memory[key] = output
        return self._memory[key]

    def resolution(self, parameters: Parameters, x: Any, theta: np.ndarray, bounds: Any) -> float:
        """The rounding of the output. That at `theta` alone may be round numbers by chance."""
        found = []

        def run(point: np.ndarray) -> np.ndarray:
            output = self.on_host(parameters, x, point, draws=False)
            found.append(_resolution(output))
            return output

        _with_differences(run, theta, parameters.free, bounds)
        return min(found)

    def traced(
        self,
        parameters: Parameters,
        x: Any,
        theta: Array,
        output: jax.ShapeDtypeStruct,
        *,
        derivatives: bool,
        draws: bool,
        bounds: Any = None,
    ) -> Array:
        """The output, followed on the first axis by its derivatives if they are wanted."""
        rows = 1 + derivatives * len(parameters.free)
        dtype, layout = output.dtype, jax.eval_shape(lambda: (x, theta, bounds))

        def callback(words: Any) -> np.ndarray:
            x, theta, bounds = jax.tree.map(_from_words, words, layout)
            result = np.full((rows, *output.shape), np.nan, dtype)

            def run(point: np.ndarray) -> np.ndarray:
                return self.on_host(parameters, x, point, draws).reshape(output.shape)

            try:
                if self._error is None:
                    free = parameters.free[: rows - 1]
                    result[...] = _with_differences(run, theta.astype(float), free, bounds)
            except BaseException as error:  # it cannot cross compiled code; `in_use` raises it
                self._error = error
            return result.reshape(-1).view(np.uint8)

        size = rows * output.size * dtype.itemsize
        words = jax.pure_callback(
            callback,
            jax.ShapeDtypeStruct((size,), jnp.uint8),
            jax.tree.map(_to_words, lax.stop_gradient((x, theta, bounds))),
            vmap_method="sequential",
        )
        real = jnp.finfo(dtype).dtype
        values = lax.bitcast_convert_type(words.reshape(-1, real.itemsize), real)
        if dtype != real:
            values = lax.complex(values[::2], values[1::2])
        return values.reshape(rows, *output.shape)


def black_box(function: Callable[..., Any], vectorized: bool = False) -> BlackBox:
    """Use NumPy code, or a call to an external program, as a model or simulator.

    It is called with NumPy values, once for the value and once for each free parameter's forward
    difference. The step suits the number of digits that the function returns.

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


def _with_differences(
    run: Callable[[np.ndarray], np.ndarray], theta: np.ndarray, free: tuple[int, ...], bounds: Any
) -> np.ndarray:
    value = run(theta)
    rows = np.full((1 + len(free), *value.shape), np.nan, np.result_type(value, float))
    rows[0] = value
    if not np.isfinite(value).all():
        return rows
    resolution, size = _resolution(value), np.abs(value).max()
    wanted = np.sqrt(resolution) * size  # the change that balances rounding against curvature
    for row, index in enumerate(free, start=1):
        step = np.sqrt(resolution) * (abs(theta[index]) or 1.0)
        low, high = (-np.inf, np.inf) if bounds is None else (side[row - 1] for side in bounds)
        if low == high:  # held, in a profile
            rows[row] = 0
            continue
        for _ in range(4):
            moved = theta.copy()
            ends = np.clip(theta[index] + np.array([step, -step]), low, high)
            moved[index] = max(ends, key=lambda end: min(abs(end - theta[index]), abs(step) / 2))
            with np.errstate(all="ignore"):
                change = run(moved) - rows[0]
                rows[row] = change / (moved[index] - theta[index])
            largest = np.abs(change).max()
            if not np.isfinite(largest):
                step = -step  # the edge of the function's domain
            elif size == 0 or resolution**0.25 < largest / wanted < 1e3:
                break
            elif largest > 0:
                limit = np.spacing(theta[index]) * 16, max(0.1 * abs(theta[index]), 0.1, wanted)
                step = np.copysign(np.clip(abs(step) * wanted / largest, *np.abs(limit)), step)
            elif abs(step) < np.sqrt(resolution):
                step = np.sqrt(resolution)
            elif abs(step) < wanted:
                step = wanted  # it may be an offset, in the output's units
            else:
                break
    return rows


def _resolution(value: np.ndarray) -> float:
    """The relative rounding of outputs that may have passed through float32 or text."""
    sample = np.real(value).ravel()[:32].astype(float).tolist()
    for digits in range(4, 14):
        if all(float(f"{number:.{digits}g}") == number for number in sample):
            return 10.0**-digits
    with np.errstate(over="ignore"):
        return 1e-7 if all(float(np.float32(number)) == number for number in sample) else 1e-14


# Callbacks run on threads that know nothing of our precision, where JAX would round 64-bit
# values. Raw bytes cross unchanged.
def _to_words(array: Array) -> Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    return (
        array.astype(jnp.uint8)
        if array.dtype == bool
        else lax.bitcast_convert_type(array, jnp.uint8)
    )


def _from_words(words: Array, like: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.asarray(words).reshape(-1).view(like.dtype).reshape(like.shape)
