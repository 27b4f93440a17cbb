"""Refusing a model whose output depends on an index that is out of range."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.model import Model, evaluate
from jaxcal.core.observations import any_in_row
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace
from jaxcal.numerics.out_of_range import EVERY_LOOKUP, OutOfRange, track_out_of_range
from jaxcal.runtime.programs import run

# The values at indices out of range are scaled by these, to see whether the output depends on them.
_FACTORS = (1.0, 8.0, 0.125)


def check_indices(
    model: Model,
    x: PyTree,
    vector: np.ndarray,
    y: np.ndarray | None = None,
    first_row: int | None = None,
) -> None:
    """Raise if an index out of range reaches the output, at an element where `y` is not missing.

    With `first_row`, `x` and `y` hold the fits from that one on. Costs nothing without lookups.
    """
    if not model.traits.has_lookups:
        return
    function = _trial_of_rows if model.each_draw or first_row is not None else _trial

    def trial(point: np.ndarray, lookup: int, factor: float) -> tuple[np.ndarray, OutOfRange]:
        return run(function, model.dtype, model, x, point, np.int32(lookup), np.float64(factor))

    found = trial(vector, EVERY_LOOKUP, 1)[1]
    missed = np.isfinite(np.atleast_2d(found.excess)).any(axis=0)
    for lookup in np.flatnonzero(missed).tolist():
        for point in (vector, _perturbed(vector)):
            outputs = np.array([trial(point, lookup, factor)[0] for factor in _FACTORS])
            affected = _affected(outputs, y)
            if not affected.any():
                continue
            where = ""
            if function is _trial_of_rows:
                row = int(np.argmax(any_in_row(affected)))
                found = OutOfRange(*(part[row] for part in trial(point, lookup, 1)[1]))
                where = "" if first_row is None else f" in fit {first_row + row}"
            raise _out_of_range(found, lookup, where)


def nan_if_out_of_range(model: Model, x: PyTree, vector: Array, y: Array | None = None) -> Array:
    """`vector`, after the same check in pure JAX. Where values are traced, NaN stands for the error."""
    if not model.traits.has_lookups:
        return vector
    function = _trial_of_rows if model.each_draw else _trial
    x, point = lax.stop_gradient((x, vector))

    def trials(point: Array) -> tuple[Array, OutOfRange]:
        factors = jnp.array(_FACTORS, vector.dtype)
        return lax.map(lambda factor: function(model, x, point, EVERY_LOOKUP, factor), factors)

    outputs, found = lax.stop_gradient(lax.map(trials, jnp.stack([point, _perturbed(point)])))
    missed = jnp.isfinite(found.excess[0]).any()  # at the start itself
    affected = missed & (_affected(outputs[0], y).any() | _affected(outputs[1], y).any())
    if not isinstance(affected, jax.core.Tracer) and affected:
        found = OutOfRange(*(np.asarray(part)[:, 0].ravel() for part in found))
        raise _out_of_range(found, int(np.argmin(found.excess)))
    return jnp.where(affected, np.nan, vector)


def _trial(
    model: Model, x: PyTree, vector: Array, lookup: Array | int, factor: Array
) -> tuple[Array, OutOfRange]:
    def call(x: PyTree, vector: Array) -> Array:
        return evaluate(model.function, model.parameters, x, vector)

    return track_out_of_range(call, (x, vector), lookup, factor)


def _trial_of_rows(
    model: Model, x: PyTree, vector: Array, lookup: Array | int, factor: Array
) -> tuple[Array, OutOfRange]:
    return jax.vmap(lambda row: _trial(model, row, vector, lookup, factor))(x)


def _perturbed(vector: AnyArray) -> AnyArray:
    """Zeros, ones and equal values in a start would hide whatever they multiply or raise."""
    shares = 1e-3 * np.sqrt(np.linspace(1, 2, len(vector), dtype=vector.dtype))
    return vector + shares * namespace(vector).where(vector == 0, 1, vector)


def _affected(outputs: AnyArray, y: AnyArray | None) -> AnyArray:
    """Where the first of `outputs` differs from another by more than rounding."""
    xp = namespace(outputs, y)
    plain = outputs[0]
    floor = 1e-12 * xp.where(xp.isfinite(plain), xp.abs(plain), 0).max(initial=0)
    affected = ~xp.isclose(outputs[1:], plain, 0, floor, equal_nan=True).all(axis=0)
    if y is None or y.size != affected.size:
        return affected
    return affected & xp.isfinite(y).reshape(affected.shape)


def _out_of_range(found: OutOfRange, lookup: int, where: str = "") -> ValueError:
    index, length = int(found.value[lookup]), int(found.length[lookup])
    return ValueError(
        f"The model uses the index {index}{where}, which is out of range for an axis of {length} "
        f"elements (0 to {length - 1}). JAX would read another element, or drop what is written. If "
        "labels count from 1, subtract 1; if parameters are missing, lengthen start; if this is "
        'meant, say so with a.at[i].get(mode="clip") or mode="drop".'
    )
