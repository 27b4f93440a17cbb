"""Checking the user's model or simulator once, by tracing it, and finding how it is called."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.stages import Traced

from jaxcal.core.arrays import CODE_LABELS, squeezed
from jaxcal.core.black_box import BlackBox
from jaxcal.core.caching import BoundedCache
from jaxcal.core.model import BlackBoxModel, Model, Traits, evaluate
from jaxcal.core.parameters import VECTOR_NAMES, Parameters
from jaxcal.numerics import derivatives
from jaxcal.numerics.jaxprs import LOOPS, Program, largest_array, operations
from jaxcal.numerics.lookups import unchecked_lookups
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.fingerprint import fingerprint
from jaxcal.runtime.tracing import unmixed, with_trace

_TRAITS: BoundedCache[Traits] = BoundedCache(1024)
Shape = tuple[int, ...]
# The shape of the output for these parameters and this vector, or what the model raised.
Probe = Callable[[Parameters, AnyArray], Shape | Exception]

_NOT_JAX = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_MANY_AXES = 8
_SPREADS: BoundedCache[bool] = BoundedCache()


def bind(
    function: Callable[..., Any],
    parameters: Parameters,
    x: PyTree,
    vector: AnyArray,
    dtype: str | None,
    each_draw: bool = False,
    wanted: tuple[int, ...] | None = None,
) -> Model:
    """Identify and check `function`, on inputs like `x`: one draw, if `each_draw`.

    `wanted` is the shape that its output should have, which may settle how it is called.
    Without a `dtype` this is the user's own trace, where nothing is cached.
    """
    if dtype is None and isinstance(function, BlackBox):
        raise TypeError("A black_box is not pure JAX. Use jc.fit or jc.calibrate with it.")
    parameters = _resolve_signature(function, parameters, x, vector, dtype, wanted)
    if isinstance(function, BlackBox):
        assert dtype is not None
        inputs = jax.tree.map(lambda leaf: np.asarray(leaf)[None], x) if each_draw else x
        try:
            output = function.calls(parameters, each_draw).output(inputs, vector)
        except KeyError as error:
            _explain_lookup(error, x)
            raise
        if output.dtype.kind not in "biufc":
            raise TypeError(f"The black box must return numbers, not {output.ravel()[:1]!r}.")
        reads = (True,) * len(jax.tree.leaves(x))
        shape = output.shape[1:] if each_draw else output.shape
        traits = Traits(shape, output.dtype.kind == "c", None, reads, input_size=_size(x))
        return BlackBoxModel(function, function, parameters, dtype, traits, each_draw)

    call = functools.partial(evaluate, function, parameters)
    leaves, structure = jax.tree.flatten(x)
    with _explained(x):
        key = fingerprint(function, call, (x, vector), dtype).key
        if dtype is None:
            program = jax.make_jaxpr(call)(x, vector)
            traits = _with_structure(_traits(call, x, vector), program, x)
        else:
            known = (key, parameters, dtype, structure, *[(a.shape, a.dtype) for a in leaves])
            traits = _TRAITS.get(known, lambda: _trace_traits(call, x, vector, dtype))
    return Model(function, key, parameters, dtype or str(vector.dtype), traits, each_draw)


def own_precision(function: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """A context for a model in the user's own trace, if it may have run in another precision."""
    dtype = str(jax.dtypes.canonicalize_dtype(float))
    fingerprint(function, None, None, dtype)  # notes the arrays that it reads
    return unmixed(dtype)


def _size(x: PyTree) -> int:
    return sum(map(np.size, jax.tree.leaves(x)))


@contextlib.contextmanager
def _explained(x: PyTree) -> Iterator[None]:
    try:
        yield
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        explain(error)
        _explain_lookup(error, x)
        raise


def _trace_traits(call: Callable[..., Array], x: PyTree, vector: np.ndarray, dtype: str) -> Traits:
    found = []

    def probe(x: PyTree, vector: Array) -> Array:
        found.append(_traits(call, x, vector))
        return call(x, vector)

    def inspect(traced: Traced) -> Traits:
        return _with_structure(found[-1], traced.jaxpr, x)

    return with_trace(probe, (x, vector), dtype, inspect)


def _with_structure(traits: Traits, program: Program, x: PyTree) -> Traits:
    """`traits`, completed from the operations of the model's trace."""
    return traits._replace(
        reads=_reads(program),
        loops=any(e.primitive.name in LOOPS for e in operations(program.eqns)),
        width=largest_array(program.eqns),
        input_size=_size(x),
        has_lookups=any(unchecked_lookups(program)),
    )


def _reads(closed: Program) -> tuple[bool, ...]:
    """Whether the program `call(x, vector)` uses each leaf of `x`, also inside jitted helpers."""

    def used(jaxpr: Program) -> list[bool]:
        live = set(map(id, jaxpr.outvars))
        for equation in jaxpr.eqns:
            inputs = equation.invars
            if equation.primitive.name == "jit":
                inputs = itertools.compress(inputs, used(equation.params["jaxpr"].jaxpr))
            live.update(map(id, inputs))
        return [id(variable) in live for variable in jaxpr.invars]

    return tuple(used(closed.jaxpr)[:-1])


def _traits(call: Callable[..., Array], x: PyTree, vector: Array) -> Traits:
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
    if "float32" in str(failure) and "float64" in str(failure):
        raise TypeError(
            "The model mixes float32 and float64. If a jitted function in it has run in the other "
            "precision, JAX remembers that: call jax.clear_caches() first."
        ) from failure
    raise TypeError(
        "JAX cannot differentiate the model. Wrap it in jc.black_box to use finite differences."
    ) from failure


def _explain_lookup(error: Exception, x: PyTree) -> None:
    """Raise a clearer error, where the model asks a dict of inputs for what it does not hold."""
    if not isinstance(x, dict):
        return
    held = ", ".join(map(repr, x))
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str | int):
        raise ValueError(
            f"The model looks up {error.args[0]!r}, but x has only {held}. Check the name, in x and "
            "in start. A table's columns of text, categories or dates are left out of x: to use "
            f"one, {CODE_LABELS}."
        ) from error
    if any(sign in str(error) for sign in ("'slice'", "slice(None", "'dict'")):
        error.add_note(
            f"x is a dict of arrays, as any table becomes. Read it by name ({held}), or pass an array."
        )


def explain(error: Exception, subject: str = "model") -> None:
    """Raise a clearer error, where the cause is code that is not written for JAX."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, _NOT_JAX):
        cause = cause.__cause__ or cause.__context__
    if cause is not None or "item assignment" in str(error):
        advice = (
            f"The {subject} is not written in JAX. Use jax.numpy in place of numpy or math (jnp.exp "
            "for np.exp), jnp.where(condition, a, b) in place of a Python `if` or a boolean index, "
            "and a.at[i].set(v) in place of a[i] = v."
        )
        if subject == "model":
            advice += " Or keep the code as it is and pass jc.black_box(model)."
        raise TypeError(advice) from error
    if "integer or boolean type" in str(error):
        raise TypeError(
            "The model indexes with its inputs, which arrive as floats. Use x.astype(int) there."
        ) from error


def _resolve_signature(
    function: Callable[..., Any],
    parameters: Parameters,
    x: PyTree,
    vector: AnyArray,
    dtype: str | None,
    wanted: Shape | None,
) -> Parameters:
    """`parameters` with one way to call `function`. The arguments are those of `bind`.

    It tells `f(x, a, k=1.0)` from `f(x, theta, scale=1.0)`, by what each does with a vector.
    """
    if not parameters.arguments:
        return parameters
    probe = functools.partial(_output_shape, function, x, dtype)
    if dtype is None or isinstance(function, BlackBox):
        return parameters.called(_spreads(probe, parameters, vector, wanted))
    leaves, structure = jax.tree.flatten(x)
    shapes = [leaf.shape for leaf in leaves]
    key = (fingerprint(function, None, None, dtype).key, parameters, wanted, structure, *shapes)
    return parameters.called(_SPREADS.get(key, lambda: _spreads(probe, parameters, vector, wanted)))


def _spreads(probe: Probe, parameters: Parameters, vector: AnyArray, wanted: Shape | None) -> bool:
    """Whether the model takes one value for each argument, as in `curve_fit`."""
    spread = probe(parameters.called(spread=True), vector)
    if isinstance(spread, Exception):
        return isinstance(spread, _NOT_JAX)  # so that this is the error that the user sees
    whole = probe(parameters, vector)
    if isinstance(whole, Exception):
        return True
    if wanted is not None:
        spread_fits, whole_fits = (squeezed(own) == squeezed(wanted) for own in (spread, whole))
        if spread_fits != whole_fits:
            return spread_fits
    if parameters.arguments[0] in VECTOR_NAMES:
        return False
    # Extra axes come out again only if the vector is merely broadcast, and not indexed or summed.
    padded = probe(parameters, vector.reshape(*[1] * (_MANY_AXES - 1), -1))
    return not isinstance(padded, Exception) and len(padded) == _MANY_AXES


def _output_shape(
    function: Callable[..., Any],
    x: PyTree,
    dtype: str | None,
    parameters: Parameters,
    vector: AnyArray,
) -> Shape | Exception:
    call = functools.partial(evaluate, function, parameters)
    try:
        if isinstance(function, BlackBox):
            return np.shape(parameters.apply(function, jax.tree.map(np.array, x), vector.copy()))
        if dtype is None:
            return jax.eval_shape(call, x, vector).shape
        return with_trace(call, (x, vector), dtype, lambda traced: traced.out_info.shape)
    except Exception as error:  # called in the wrong way, the model may raise anything
        return error
