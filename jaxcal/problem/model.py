"""The user's model or simulator, checked once and callable on a flat vector."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.numerics import derivatives
from jaxcal.numerics.jaxprs import LOOPS, operations
from jaxcal.numerics.lanes import replace_if
from jaxcal.problem.black_box import BlackBox
from jaxcal.problem.fingerprint import pin
from jaxcal.problem.parameters import Parameters, signature_of
from jaxcal.problem.tracing import with_trace

_NOT_JAX = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Traits(NamedTuple):
    """What tracing the model shows."""

    shape: tuple[int, ...]
    is_complex: bool
    columns: Any  # the routine from `numerics.derivatives` that suits it; None for a black box
    reads: tuple[bool, ...]  # whether it uses each leaf of x
    resolution: float = 0.0  # the relative rounding of a black box's output, once measured
    loops: bool = False


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Model:
    function: Any = dataclasses.field(compare=False)
    key: Hashable
    parameters: Parameters
    dtype: str
    traits: Traits
    each_draw: bool = False  # whether `function` takes one draw, and is mapped over a block of them

    @property
    def is_black_box(self) -> bool:
        return isinstance(self.function, BlackBox)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return in_use(self.function)

    def measured(self, x: Any, vector: np.ndarray, bounds: Any) -> Model:
        """With a black box's resolution, found from the calls that a solve would begin with."""
        if not self.is_black_box or self.each_draw:
            return self
        resolution = self.function.resolution(self.parameters, x, vector, bounds)
        return dataclasses.replace(self, traits=self.traits._replace(resolution=resolution))

    def free_part(self, vector: Any) -> Any:
        free = self.parameters.free
        return vector if len(free) == vector.shape[-1] else vector[..., np.array(free)]

    def merged(self, vector: Array, theta: Array) -> Array:
        """`vector` with its free entries replaced by `theta`."""
        if len(theta) == len(vector):
            return theta
        # A scatter would split the solver's kernel in two.
        place = self.parameters.widen(np.arange(len(theta)), -1)
        return jnp.where(place < 0, vector, jnp.asarray(theta)[np.maximum(place, 0)])

    def __call__(self, x: Any, vector: Array) -> Array:
        if self.is_black_box:
            return self._on_host(x, vector, derivatives=False)[0]
        call = functools.partial(_evaluate, self.function, self.parameters)
        return (jax.vmap(call, (0, None)) if self.each_draw else call)(x, vector)

    def linearised(self, x: Any, vector: Array, bounds: Any = None) -> tuple[Array, Array]:
        """The output, and its derivative in each free parameter on a new first axis.

        The differences of a black box stay within the free parameters' `bounds`.
        """
        if self.is_black_box:
            rows = self._on_host(x, vector, derivatives=True, bounds=bounds)
            return rows[0], rows[1:]

        def columns(x: Any) -> tuple[Array, Array]:
            def call(theta: Array) -> Array:
                return _evaluate(self.function, self.parameters, x, self.merged(vector, theta))

            return self.traits.columns(call, self.free_part(vector))

        return (jax.vmap(columns, out_axes=(0, 1)) if self.each_draw else columns)(x)

    def linearised_safely(self, x: Any, vector: Array, bounds: Any = None) -> tuple[Array, Array]:
        """As `linearised`, mended where it must be."""
        value, columns = self.linearised(x, vector, bounds)
        broken = jnp.any(jnp.isfinite(value) & ~jnp.isfinite(columns))
        return value, replace_if(broken, lambda: self.mended(x, vector, columns, value), columns)

    def mended(self, x: Any, vector: Array, columns: Array, value: Array | None = None) -> Array:
        """`columns`, with differences in place of derivatives that are not finite."""
        if self.is_black_box:
            return columns
        value = self(x, vector) if value is None else value
        return derivatives.mend_columns(
            lambda t: self(x, self.merged(vector, t)), self.free_part(vector), value, columns
        )

    def _on_host(self, x: Any, vector: Array, derivatives: bool, bounds: Any = None) -> Array:
        dtype = jnp.result_type(complex if self.traits.is_complex else float)
        lead = jax.tree.leaves(x)[0].shape[:1] if self.each_draw else ()
        output = jax.ShapeDtypeStruct(lead + self.traits.shape, dtype)
        return self.function.traced(
            self.parameters,
            x,
            vector,
            output,
            derivatives=derivatives,
            draws=self.each_draw,
            bounds=bounds,
        )


def in_use(function: Any) -> contextlib.AbstractContextManager[None]:
    """The context for one job with this model."""
    return function.in_use() if isinstance(function, BlackBox) else contextlib.nullcontext()


_TRAITS: dict[Hashable, Traits] = {}


def bind(
    function: Callable[..., Any],
    parameters: Parameters,
    x: Any,
    vector: np.ndarray,
    dtype: str,
    each_draw: bool = False,
) -> Model:
    """Identify and check `function`, on inputs like `x`: one draw, if `each_draw`."""
    if isinstance(function, BlackBox):
        inputs = jax.tree.map(lambda leaf: np.asarray(leaf)[None], x) if each_draw else x
        output = function.on_host(parameters, inputs, vector, each_draw)
        if output.dtype.kind not in "biufc":
            raise TypeError(f"The black box must return numbers, not {output.ravel()[:1]!r}.")
        reads = (True,) * len(jax.tree.leaves(x))
        traits = Traits(output.shape[each_draw:], output.dtype.kind == "c", None, reads)
        return Model(function, function, parameters, dtype, traits, each_draw)

    call = functools.partial(_evaluate, function, parameters)
    leaves, structure = jax.tree.flatten(x)
    try:
        key = pin(function, call, (x, vector), dtype).key
        lookup = (key, parameters, dtype, structure, *[(a.shape, a.dtype) for a in leaves])
        traits = _TRAITS.get(lookup) or _remember(lookup, _trace_traits(call, x, vector, dtype))
    except (TypeError, IndexError, ValueError) as error:
        explain(error)
        _note_whole_call(error, function, parameters)
        raise
    return Model(function, key, parameters, dtype, traits, each_draw)


def bind_traced(
    function: Callable[..., Any],
    parameters: Parameters,
    x: Any,
    vector: Array,
    each_draw: bool = False,
) -> Model:
    """As `bind`, inside the user's own trace, where nothing is cached."""
    if isinstance(function, BlackBox):
        raise TypeError("A black_box is not pure JAX. Use jc.fit or jc.calibrate with it.")
    call = functools.partial(_evaluate, function, parameters)
    try:
        traits = _traits(call, x, vector)._replace(reads=_reads(jax.make_jaxpr(call)(x, vector)))
    except (TypeError, IndexError, ValueError) as error:
        explain(error)
        raise
    return Model(function, id(function), parameters, str(vector.dtype), traits, each_draw)


def _evaluate(function: Callable[..., Any], parameters: Parameters, x: Any, vector: Array) -> Array:
    output = parameters.apply(function, x, vector)
    if output is None or isinstance(output, dict):
        raise TypeError(f"The model must return an array, not {type(output).__name__}.")
    output = jnp.asarray(output)
    return output.astype(jnp.result_type(complex) if jnp.iscomplexobj(output) else vector.dtype)


def _remember(lookup: Hashable, traits: Traits) -> Traits:
    if len(_TRAITS) >= 1024:
        _TRAITS.clear()
    return _TRAITS.setdefault(lookup, traits)


def _trace_traits(call: Callable[..., Array], x: Any, vector: np.ndarray, dtype: str) -> Traits:
    found = []

    def probe(x: Any, vector: Array) -> Array:
        found.append(_traits(call, x, vector))
        return call(x, vector)

    def inspected(traced: Any) -> Traits:
        loops = any(e.primitive.name in LOOPS for e in operations(traced.jaxpr.eqns))
        return found[-1]._replace(reads=_reads(traced.jaxpr), loops=loops)

    return with_trace(probe, (x, vector), dtype, inspected)


def _reads(closed: Any) -> tuple[bool, ...]:
    """Whether the program `call(x, vector)` uses each leaf of `x`, also inside jitted helpers."""

    def used(jaxpr: Any) -> list[bool]:
        live = set(map(id, jaxpr.outvars))
        for equation in jaxpr.eqns:
            inputs = equation.invars
            if equation.primitive.name == "jit":
                inputs = itertools.compress(inputs, used(equation.params["jaxpr"].jaxpr))
            live.update(map(id, inputs))
        return [id(variable) in live for variable in jaxpr.invars]

    return tuple(used(closed.jaxpr)[:-1])


def _traits(call: Callable[..., Array], x: Any, vector: Array) -> Traits:
    output = jax.eval_shape(lambda t: call(x, t), vector)
    ways = [derivatives.forward_columns, derivatives.reverse_columns, derivatives.reverse_rows]
    if 0 < math.prod(output.shape) * 4 < len(vector) and output.dtype.kind != "c":
        ways.insert(0, derivatives.reverse_rows)
    for columns in ways:
        try:
            jax.eval_shape(functools.partial(columns, lambda t: call(x, t)), vector)
        except (TypeError, ValueError, NotImplementedError) as error:
            failure = error
        else:
            return Traits(output.shape, output.dtype.kind == "c", columns, ())
    raise TypeError(
        "JAX cannot differentiate the model. Wrap it in jc.black_box to use finite differences."
    ) from failure


def _note_whole_call(
    error: Exception, function: Callable[..., Any], parameters: Parameters
) -> None:
    """`f(x, a, b=1)` and `f(x, theta, scale=1)` look alike, so say which was assumed."""
    arguments = signature_of(function).positional
    if parameters.call == "theta" and parameters.tree.kind == "array" and len(arguments) > 1:
        error.add_note(
            f"The model got all of start as its argument {arguments[0]}, since the others have "
            "defaults. To fit those too, give start as a dict with the arguments' names as keys."
        )


def explain(error: Exception, subject: str = "model") -> None:
    """Raise a clearer error, where the cause is code that is not written for JAX."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, _NOT_JAX):
        cause = cause.__cause__ or cause.__context__
    if cause is not None or "item assignment" in str(error):
        raise TypeError(
            f"The {subject} is not written in JAX. Use jax.numpy in place of numpy or math (jnp.exp "
            "for np.exp), jnp.where(condition, a, b) in place of a Python `if` or a boolean index, "
            "and a.at[i].set(v) in place of a[i] = v."
            + " Or keep the code as it is and pass jc.black_box(model)."
            * (subject == "model")
        ) from error
    if "integer or boolean type" in str(error):
        raise TypeError(
            "The model indexes with its inputs, which arrive as floats. Use x.astype(int) there."
        ) from error
