"""Batches whose fits lie on several leading axes, as the pixels of an image stack do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcal.core.arrays import as_tree, on_device, squeezed
from jaxcal.core.parameters import read_start
from jaxcal.runtime.binding import bind
from jaxcal.runtime.tracing import precision


def leading_shape(
    function: Callable[..., Any],
    x: Any,
    shape: tuple[int, ...],
    start: Any,
    per_fit: set[str],
    dtype: str,
) -> tuple[int, ...]:
    """The fewest axes of `ys` after which the model's output follows. Else the first alone."""
    for count in range(1, len(shape) if len(shape) > 2 else 0):
        lead, rest = shape[:count], shape[count:]
        # A model that fails under every count says why when the first is used.
        with contextlib.suppress(ValueError, TypeError, LookupError), precision("float64"):
            inputs = _first(x, lead, "x") if "x" in per_fit else as_tree(x, "x")
            own = _first(start, lead, "start") if "start" in per_fit else start
            parameters, vector = read_start(own, function)
            output = bind(function, parameters, inputs, vector, dtype, wanted=rest).traits.shape
            if output == () or squeezed(output) == squeezed(rest):
                return lead
    return shape[:1]


def flattened(value: Any, lead: tuple[int, ...], name: str) -> Any:
    """Each array of `value`, with the `lead` axes as one."""
    if len(lead) == 1:
        return value

    def flat(array: Any) -> Any:
        array = array if isinstance(array, np.ndarray) or on_device(array) else np.asarray(array)
        if array.shape[: len(lead)] != lead:
            raise ValueError(
                f"{name} is in per_fit, so it needs the fits' axes {lead} first, but it has shape "
                f"{array.shape}."
            )
        with precision("float64"):
            return array.reshape(math.prod(lead), *array.shape[len(lead) :])

    return _map(flat, value)


def _first(value: Any, lead: tuple[int, ...], name: str) -> Any:
    return as_tree(
        _map(lambda array: np.asarray(array[(0,) * len(lead)]), as_tree(value, name)), name
    )


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """As `jax.tree.map`, but a dict keeps its order, and nested lists are one array."""
    if isinstance(value, dict):
        return {key: _map(function, part) for key, part in value.items()}
    return jax.tree.map(function, value, is_leaf=lambda part: isinstance(part, list))
