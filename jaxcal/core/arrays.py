"""Data as users hold it, turned into float64 arrays."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxcal.core.frames import numeric_columns, unlabelled
from jaxcal.core.units import check_unitless
from jaxcal.numerics.namespace import PyTree

_MIN_ALIGNED = 2**14  # elements
CODE_LABELS = "number the labels, as with np.unique(labels, return_inverse=True)[1]"


def as_array(value: object, name: str, *, allow_complex: bool = False) -> np.ndarray:
    """A float64 (or complex128) copy, with NaN for masked and missing entries."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by jit, vmap or grad. Inside those, use jc.solver or "
            "jc.objective, which are pure JAX."
        )
    check_unitless(value, name)
    value = unlabelled(value, name)
    try:
        array = with_mask(value) if has_mask(value) else np.asarray(value)
        if array.dtype.kind in "mM" or (array.dtype.kind == "O" and any(map(_is_time, array.flat))):
            raise ValueError("it holds dates or durations; subtract an origin and divide by a unit")
        if array.dtype.kind in "US":
            raise ValueError(f"it holds text; {CODE_LABELS}")
        if array.dtype.names:
            raise ValueError("it is a table of named columns; choose one, or stack them")
        if hasattr(type(value), "toarray"):
            raise ValueError("it is sparse; pass its .toarray()")
        if value is None or isinstance(value, Mapping):
            raise ValueError(f"it is {type(value).__name__}")
        array = array.astype(np.complex128) if array.dtype.kind == "c" else float_copy(array)
    except (TypeError, ValueError) as error:
        if "convert string" in str(error):
            error = ValueError(f"it holds text; {CODE_LABELS}")
        raise TypeError(f"{name} must be a rectangular array of numbers, but {error}.") from None
    if array.dtype.kind == "c" and not allow_complex:
        raise TypeError(f"{name} must be real. Split it into its real and imaginary parts.")
    return np.ma.filled(array, np.nan)


def float_copy(array: np.ndarray) -> np.ndarray:
    """A float64 copy. A large one is aligned, so that XLA reads it in place on a CPU."""
    if array.size < _MIN_ALIGNED or not array.flags.c_contiguous or has_mask(array):
        return array.astype(np.float64)
    copy = aligned_zeros(array.size, np.float64).reshape(array.shape)
    copy[...] = array
    return copy


def aligned_zeros(size: int, dtype: DTypeLike) -> np.ndarray:
    """A vector that begins on a 64-byte boundary. JAX copies any other before it reads it."""
    length = size * np.dtype(dtype).itemsize
    memory = np.zeros(length + 64, np.uint8)
    begin = -memory.ctypes.data % 64
    return memory[begin : begin + length].view(dtype)


def as_tree(value: object, name: str) -> PyTree:
    """Inputs as a pytree of arrays. A table becomes a dict of its numeric columns."""
    if value is None:
        return None
    if (columns := numeric_columns(value, name)) is not None:
        value = columns
    if isinstance(value, Mapping):
        return {key: as_tree(part, f"{name}[{key!r}]") for key, part in value.items()}
    check_unitless(value, name)
    if type(value) in (list, tuple) and is_rectangular(value, arrays=type(value) is list):
        value = with_mask(value) if has_mask(value) else np.array(unlabelled(value, name))
        return as_tree(value, name)
    if not jax.tree_util.all_leaves([value]):
        parts, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
        parts = [as_tree(part, f"{name}[{i}]") for i, part in enumerate(parts)]
        return jax.tree.unflatten(structure, parts)
    array = as_array(value, name, allow_complex=True)
    if np.asarray(value).dtype == np.bool_ and not np.isnan(array).any():
        return array.astype(bool)
    return array


def is_rectangular(sequence: Any, arrays: bool = False) -> bool:
    """Whether a sequence spells one array: of numbers, of lists or, if allowed, of arrays."""
    first = sequence[0] if len(sequence) else 0
    if isinstance(first, Mapping) or (len(getattr(first, "shape", ())) > 0 and not arrays):
        return False
    try:
        array = np.array(sequence)
    except ValueError:
        return False
    are_numbers = (item is None or isinstance(item, numbers.Number) for item in array.flat)
    return array.dtype.kind != "O" or all(are_numbers)


def inexact(value: Any, name: str = "An argument") -> jax.Array:
    """A JAX copy of `value` in the current precision, with integers as floats."""
    check_unitless(value, name)
    array = jnp.array(value)
    if array.dtype == bool:
        return array
    return array.astype(jnp.promote_types(array.dtype, jnp.result_type(float)))


def one_row(tree: PyTree, n: int, name: str) -> PyTree:
    """The first row of inputs that must have one for each of `n` observations."""
    leaves = jax.tree.leaves(tree)
    if not leaves or any(leaf.shape[:1] != (n,) for leaf in leaves):
        shapes = ", ".join(str(leaf.shape) for leaf in leaves) or "no arrays"
        raise ValueError(f"{name} needs a row for each of the {n} observations, but has {shapes}.")
    return jax.tree.map(lambda leaf: np.array(leaf[0]), tree)


def on_device(value: object) -> bool:
    """Whether `value` is a JAX array of numbers that exists, unlike one that is being traced."""
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    return getattr(value.dtype, "kind", "V") in "biufc"


def is_traced(*values: Any) -> bool:
    """Whether the user's own `jit`, `vmap` or `grad` is tracing any part of them."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def read_only(array: ArrayLike) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def has_mask(value: Any) -> bool:
    """Whether `value` is a masked array or a list of them, whose masks `np.array` would drop."""
    if type(value) in (list, tuple) and value and hasattr(value[0], "__len__"):
        return any(map(has_mask, value))
    # NumPy's, or astropy's own, which is no subclass of it.
    return isinstance(value, np.ndarray) and hasattr(type(value), "mask")


def with_mask(value: Any) -> np.ma.MaskedArray:
    """`value` as one masked array. NumPy itself looks for masks only one list deep."""
    if type(value) in (list, tuple) and has_mask(value):
        return np.ma.stack(list(map(with_mask, value)))
    return np.ma.asarray(value)


def masked(value: object) -> np.ndarray | bool:
    """Where the user has masked `value`."""
    return np.ma.getmaskarray(with_mask(value)) if has_mask(value) else False


def first_position(flags: np.ndarray) -> str:
    """The first true entry's index, as a user would write it."""
    index = np.unravel_index(np.argmax(flags), flags.shape)
    return str(int(index[0])) if len(index) == 1 else str(tuple(map(int, index)))


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(own in (1, wanted) for own, wanted in pairs)


def check_each(values: np.ndarray, bad: np.ndarray, rule: str, advice: str = "") -> None:
    """Raise if any of `values` is `bad`, and name the first."""
    if bad.any():
        where = f" at position {first_position(bad)}" if bad.ndim else ""
        value = np.broadcast_to(values, bad.shape)[bad][0]
        raise ValueError(f"{rule}, but it is {value:g}{where}.{advice}")


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_count(value: Any, name: str, least: int = 1, most: int = 2**31 - 1) -> int:
    """A whole number in a range. `1e6` counts as one."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not whole or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def _is_time(item: object) -> bool:
    return isinstance(item, np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta)
