"""Telling `f(x, a, k=1.0)` from `f(x, theta, scale=1.0)`, by what each does with a vector."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcal.core.arrays import squeezed
from jaxcal.core.black_box import BlackBox
from jaxcal.core.caching import BoundedCache
from jaxcal.core.model import evaluate
from jaxcal.core.parameters import VECTOR_NAMES, Parameters
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.fingerprint import fingerprint
from jaxcal.runtime.tracing import with_trace

Shape = tuple[int, ...]
# The shape of the output for these parameters and this vector, or what the model raised.
Probe = Callable[[Parameters, AnyArray], Shape | Exception]

NOT_JAX = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_MANY_AXES = 8
_SPREADS: BoundedCache[bool] = BoundedCache()


def resolve_signature(
    function: Callable[..., Any],
    parameters: Parameters,
    x: PyTree,
    vector: AnyArray,
    dtype: str | None,
    wanted: Shape | None,
) -> Parameters:
    """`parameters` with one way to call `function`. `wanted` is the shape of `y`, if it is known.

    Without a `dtype` this is the user's own trace, where nothing is cached.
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
        return isinstance(spread, NOT_JAX)  # so that this is the error that the user sees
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
