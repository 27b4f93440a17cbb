"""The user's model or simulator, checked once and callable on a flat vector."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.black_box import BlackBox
from jaxcal.core.bounds import Box
from jaxcal.core.new_inputs import NO_LABELS, InputLabels
from jaxcal.core.parameters import Parameters
from jaxcal.numerics import derivatives
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.numerics.pointwise import may_be_pointwise, pointwise_columns


class Traits(NamedTuple):
    """What tracing the model shows."""

    shape: tuple[int, ...]
    is_complex: bool
    columns: Any  # the routine from `numerics.derivatives` that suits it; None for a black box
    reads: tuple[bool, ...]  # whether it uses each leaf of x
    loops: bool = False
    width: int = 1  # the size of the largest array that it computes
    input_size: int = 1  # the numbers in x
    has_lookups: bool = False  # whether it uses indices that may be out of range


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Model:
    """A model that JAX can trace and differentiate. Models with equal keys share programs."""

    function: Any = dataclasses.field(compare=False)
    key: Hashable
    parameters: Parameters
    dtype: str
    traits: Traits
    each_draw: bool = False  # whether `function` takes one draw, and is mapped over a block of them
    labels: InputLabels = dataclasses.field(default=NO_LABELS, compare=False)  # of the fit's x

    @property
    def is_black_box(self) -> bool:
        return isinstance(self.function, BlackBox)

    @property
    def work(self) -> int:
        """The number of elements in its largest array and that array's derivatives."""
        return self.traits.width * (len(self.parameters.free) + 1)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return in_use(self.function)

    def rounding(self, x: PyTree, vector: np.ndarray, bounds: Box | None) -> AnyArray:
        """The relative rounding of its output near `vector`, where that must be measured."""
        return None

    def labelled(self, labels: InputLabels) -> Model:
        return self if labels == self.labels else dataclasses.replace(self, labels=labels)

    def free_part(self, vector: AnyArray) -> AnyArray:
        free = self.parameters.free
        return vector if len(free) == vector.shape[-1] else vector[..., np.array(free)]

    def merged(self, vector: Array, theta: Array) -> Array:
        """`vector` with its free entries replaced by `theta`."""
        if len(theta) == len(vector):
            return theta
        # Unlike a scatter, this fuses with the operations around it.
        place = self.parameters.widen(np.arange(len(theta)), -1)
        return namespace(vector, theta).where(place < 0, vector, theta[np.maximum(place, 0)])

    def __call__(self, x: PyTree, vector: Array) -> Array:
        call = functools.partial(evaluate, self.function, self.parameters)
        return (jax.vmap(call, (0, None)) if self.each_draw else call)(x, vector)

    def linearised(
        self, x: PyTree, vector: Array, bounds: Box | None = None
    ) -> tuple[Array, Array]:
        """The output, and its derivative in each free parameter on a new first axis."""
        theta = self.free_part(vector)

        def call(x: PyTree, theta: Array) -> Array:
            return evaluate(self.function, self.parameters, x, self.merged(vector, theta))

        def columns(x: PyTree) -> tuple[Array, Array]:
            return self.traits.columns(functools.partial(call, x), theta)

        if self.each_draw:
            return jax.vmap(columns, out_axes=(0, 1))(x)
        if self.traits.columns is derivatives.forward_columns and may_be_pointwise(call, x, theta):
            return pointwise_columns(call, x, theta)
        return columns(x)

    def linearised_safely(
        self, x: PyTree, vector: Array, bounds: Box | None = None
    ) -> tuple[Array, Array]:
        """As `linearised`, with differences in place of derivatives that are not finite."""
        value, columns = self.linearised(x, vector, bounds)
        broken = jnp.any(jnp.isfinite(value) & ~jnp.isfinite(columns))
        patched = functools.partial(self.patch_nonfinite_jacobian, x, vector, columns, value)
        return value, replace_if(broken, patched, columns)

    def patch_nonfinite_jacobian(
        self, x: PyTree, vector: Array, columns: Array, value: Array
    ) -> Array:
        """`columns`, with differences in place of derivatives that are not finite."""
        return derivatives.patch_nonfinite_columns(
            lambda t: self(x, self.merged(vector, t)), self.free_part(vector), value, columns
        )


@jax.tree_util.register_static
class BlackBoxModel(Model):
    """A model whose `function` is a `BlackBox`: called on the host, and never traced."""

    @property
    def work(self) -> int:
        return 0  # none of it is done on the device

    def rounding(self, x: PyTree, vector: np.ndarray, bounds: Box | None) -> AnyArray:
        if self.each_draw:
            return None
        return np.float64(self.function.calls(self.parameters, False).resolution(x, vector, bounds))

    def __call__(self, x: PyTree, vector: Array) -> Array:
        return self._on_host(x, vector, None, rows=1)[0]

    def linearised(
        self, x: PyTree, vector: Array, bounds: Box | None = None
    ) -> tuple[Array, Array]:
        """By finite differences, which stay within the free parameters' `bounds`."""
        rows = self._on_host(x, vector, bounds, rows=1 + len(self.parameters.free))
        return rows[0], rows[1:]

    def patch_nonfinite_jacobian(
        self, x: PyTree, vector: Array, columns: Array, value: Array
    ) -> Array:
        return columns  # they are differences already

    def _on_host(self, x: PyTree, vector: Array, bounds: Box | None, rows: int) -> Array:
        dtype = jnp.result_type(complex if self.traits.is_complex else float)
        lead = jax.tree.leaves(x)[0].shape[:1] if self.each_draw else ()
        wanted = jax.ShapeDtypeStruct((rows, *lead, *self.traits.shape), dtype)
        return self.function.traced(self.parameters, self.each_draw, (x, vector, bounds), wanted)


def in_use(function: object) -> contextlib.AbstractContextManager[None]:
    """A context in which a black box is never called twice with the same arguments."""
    return function.in_use() if isinstance(function, BlackBox) else contextlib.nullcontext()


def evaluate(
    function: Callable[..., Any], parameters: Parameters, x: PyTree, vector: Array
) -> Array:
    output = parameters.apply(function, _with_keys(x), vector)
    if output is None or isinstance(output, dict):
        raise TypeError(f"The model must return an array, not {type(output).__name__}.")
    output = jnp.asarray(output)
    return output.astype(jnp.result_type(complex) if jnp.iscomplexobj(output) else vector.dtype)


def is_key(value: object) -> bool:
    """Whether `value` is an array of JAX's random keys."""
    return isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _with_keys(x: PyTree) -> PyTree:
    """`x` with its random keys restored from their words. All other integers arrive as floats."""

    def are_words(leaf: AnyArray) -> bool:
        return jnp.shape(leaf)[-1:] == (2,) and leaf.dtype == np.uint32

    if not any(map(are_words, jax.tree.leaves(x))):
        return x
    return jax.tree.map(lambda leaf: jax.random.wrap_key_data(leaf) if are_words(leaf) else leaf, x)
