"""Finding where a traced program indexes an array without a choice of what happens out of range.

JAX reads the nearest element there, or NaN, and drops what is written. A trace does not say whether
the user asked for that with `mode=`, nor whether a library relies on it, so the call stack is read.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from jaxcal.numerics.jaxprs import LOOPS, Equation, Program
from jaxcal.numerics.namespace import AnyArray, namespace

READS = frozenset({"gather", "dynamic_slice"})
WRITES = frozenset(
    {"dynamic_update_slice", "scatter"}
    | {f"scatter-{way}" for way in ("add", "sub", "mul", "min", "max")}
)
# JAX's functions that index as they are told to, by how their names begin. `op` is `a[i]`.
_INDEXERS = re.compile("op|get|set|add|subtract|multiply|min|max|segment_|dynamic_")
_JITTED_INDEXERS = ("_take", "take_along_axis", "dynamic_")
_LIBRARIES = ("diffrax", "equinox", "lineax", "optimistix", "jaxcal.numerics")


def unchecked_lookups(
    program: Program, indexer: str = "", in_loop: bool = False
) -> Iterator[Equation]:
    """The equations, at any depth, whose indices may be out of range without the user's knowing."""
    jaxpr: Program = getattr(program, "jaxpr", program)
    constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False))
    producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        # A recurrence often sets `a[i + 1]` once too often. JAX drops that, and nothing is lost.
        is_recurrence = in_loop and name == "scatter" and equation.invars[1].aval.ndim == 1
        if (name in READS or name in WRITES) and not is_recurrence:
            is_numeric = getattr(equation.invars[0].aval.dtype, "kind", "V") in "biufc"
            is_in_indexer = indexer and _has_usual_mode(equation, indexer)
            is_unchecked = is_numeric and (is_in_indexer or _has_no_chosen_mode(equation))
            if is_unchecked and not _is_surely_in_range(equation, constants, producers):
                yield equation
        called = equation.params["name"] if name == "jit" else ""
        is_indexer = called.startswith(_JITTED_INDEXERS) and _has_no_chosen_mode(equation)
        for inner in programs_of(equation):
            inner_indexer = called if is_indexer else ""
            yield from unchecked_lookups(inner, inner_indexer, in_loop or name in LOOPS)


def programs_of(equation: Equation) -> list[Program]:
    """The programs that `equation` calls, with their constants."""
    values = (value if type(value) is tuple else [value] for value in equation.params.values())
    parts = itertools.chain.from_iterable(values)
    return [part for part in parts if isinstance(part, core.Jaxpr | core.ClosedJaxpr)]


def starts_and_limits(
    equation: Equation, operands: Sequence[AnyArray]
) -> tuple[AnyArray, np.ndarray, np.ndarray]:
    """The indices, with the indexed axes last; the greatest allowed; and each axis's length."""
    name = equation.primitive.name
    params = equation.params
    shapes = [variable.aval.shape for variable in equation.invars]
    lengths = np.array(shapes[0], int)
    if name.startswith("dynamic"):
        window = params["slice_sizes"] if name == "dynamic_slice" else shapes[1]
        starts = operands[-len(lengths) :]
        return namespace(*starts).stack(starts), lengths - window, lengths
    numbers = params["dimension_numbers"]
    if name == "gather":
        axes = list(numbers.start_index_map)
        window = np.array(params["slice_sizes"])
    else:
        axes = list(numbers.scatter_dims_to_operand_dims)
        window = np.ones_like(lengths)
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        spanned = [axis for axis in range(len(lengths)) if axis not in single]
        window[spanned] = [shapes[2][axis] for axis in numbers.update_window_dims]
    return operands[1], (lengths - window)[axes], lengths[axes]


def _has_usual_mode(equation: Equation, indexer: str) -> bool:
    if indexer.startswith("dynamic_"):  # these take no mode, but get one under vmap
        return True
    return equation.params.get("mode") in (None, lax.GatherScatterMode.FILL_OR_DROP)


def _has_no_chosen_mode(equation: Equation) -> bool:
    """Whether the user's own code asked for this indexing, and chose no `mode`."""
    traceback = equation.source_info.traceback
    entry, caller = _boundary(traceback.raw_frames()[0] if traceback else [])
    if entry is None or caller is None or any(_is_in(caller, name) for name in _LIBRARIES):
        return False
    if entry.co_name == "op":
        return True
    if equation.primitive.name == "jit":
        is_indexer = equation.params["name"].lstrip("_") in caller.co_names
    else:
        is_indexer = bool(_INDEXERS.match(entry.co_name))
    keywords = {name for names in caller.co_consts if type(names) is tuple for name in names}
    return is_indexer and not keywords & {"mode", "fill_value"}


def _boundary(stack: Sequence[CodeType]) -> tuple[CodeType | None, CodeType | None]:
    """The function of JAX's that was called from outside, and its caller. `stack` runs outwards."""
    entry = None
    for code in stack:
        if not _is_in(code, "jax"):
            return entry, code
        if "traceback" not in code.co_name:  # a decorator of many public functions
            entry = code
    return entry, None


def _is_in(code: CodeType, package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return code.co_filename.startswith(tuple(folder + os.sep for folder in folders))


def _is_surely_in_range(
    equation: Equation, constants: dict[Any, Any], producers: dict[Any, Any]
) -> bool:
    """Whether the indices are constants that are in range, as in `a.at[0].set(b)`."""

    def value(variable: Any) -> np.ndarray:
        if isinstance(variable, core.Literal):
            return np.asarray(variable.val)
        if variable in constants:
            return np.asarray(constants[variable])
        producer = producers[variable]
        return _FOLDED[producer.primitive.name](producer.params, *map(value, producer.invars))

    is_dynamic = equation.primitive.name.startswith("dynamic")
    first = len(equation.invars) - equation.invars[0].aval.ndim
    positions = range(first, len(equation.invars)) if is_dynamic else [1]
    try:
        operands = [value(v) if i in positions else None for i, v in enumerate(equation.invars)]
    except (KeyError, TypeError, RecursionError):  # an argument, a tracer or another operation
        return False
    if not positions:
        return True
    starts, limits, _ = starts_and_limits(equation, operands)
    return bool(((starts >= 0) & (starts <= limits)).all())


def _broadcast(params: dict[str, Any], value: np.ndarray) -> np.ndarray:
    shape = np.ones(len(params["shape"]), int)
    shape[list(params["broadcast_dimensions"])] = value.shape
    return np.broadcast_to(value.reshape(shape), params["shape"])


# The operations by which JAX prepares constant indices.
_FOLDED: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda params, a, b: a + b,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *parts: np.concatenate(parts, params["dimension"]),
    "convert_element_type": lambda params, a: a.astype(params["new_dtype"]),
    "lt": lambda params, a, b: a < b,
    "select_n": lambda params, which, *cases: np.choose(which, cases),
}
