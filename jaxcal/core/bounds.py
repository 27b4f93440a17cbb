"""Bounds and fixed parameters."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from jaxcal.core.arrays import as_array
from jaxcal.core.parameters import Parameters
from jaxcal.core.units import check_unitless, elements
from jaxcal.numerics.namespace import AnyArray

Box = tuple[AnyArray, AnyArray]

_FORMS = (
    "bounds must be {name: (low, high)} with None for no limit, one (low, high) of numbers for all "
    "parameters, or a scipy.optimize.Bounds. Nested lists are refused, since they can be read two "
    "ways."
)


def constrain(
    parameters: Parameters, start: np.ndarray, bounds: Any, fixed: Any, others: Sequence[Any] = ()
) -> tuple[Parameters, Box | None]:
    """The parameters with their free ones marked, and the limits of those, if any is finite.

    `others` are the names that other options use, which may settle how the model is called.
    """
    if bounds is None and isinstance(fixed, tuple) and not fixed and not others:
        return parameters, None
    if isinstance(fixed, Mapping):
        raise TypeError("fixed must list names. Give their values in start.")
    if fixed is None:
        fixed = []
    fixed = [fixed] if isinstance(fixed, str) else list(fixed)
    named = [*fixed, *others, *(bounds if isinstance(bounds, Mapping) else ())]
    if any(name in parameters.arguments and name != "theta" for name in named):
        parameters = parameters.called(spread=True)
    low, high = _limits(parameters, bounds)
    lowest = np.fmin.reduce(np.atleast_2d(start))
    highest = np.fmax.reduce(np.atleast_2d(start))
    for i, name in enumerate(parameters.names):
        if not low[i] <= high[i]:
            raise ValueError(
                f"bounds of {name}: low ({low[i]:g}) must not be above high ({high[i]:g})."
            )
        for value in (lowest[i], highest[i]):
            if value < low[i] or value > high[i]:
                raise ValueError(
                    f"The start of {name}, {value:g}, is outside its bounds "
                    f"({low[i]:g}, {high[i]:g}). Move the start or widen the bounds."
                )
    free = low < high
    for name in fixed:
        free[parameters.covered(name, "fixed")] = False
    if not free.any():
        raise ValueError("Every parameter is fixed, so there is nothing to estimate.")
    parameters = dataclasses.replace(parameters, free=tuple(np.flatnonzero(free).tolist()))
    box = low[free], high[free]
    return parameters, box if np.isfinite(box).any() else None


def _limits(parameters: Parameters, bounds: Any) -> Box:
    size = len(parameters.names)
    low = np.full(size, -np.inf)
    high = np.full(size, np.inf)
    entries: list[tuple[str, Any, Any]]
    if bounds is None:
        entries = []
    elif isinstance(bounds, Mapping):
        # Parents go first, so that an element's own entry overrides theirs.
        names = sorted(bounds, key=lambda name: len(str(name)))
        entries = [(f"[{n!r}]", parameters.covered(n, "bounds"), bounds[n]) for n in names]
    elif _is_pair(bounds) and all(b is None or isinstance(b, numbers.Real) for b in bounds):
        entries = [("", range(size), bounds)]
    elif isinstance(bounds, scipy.optimize.Bounds):
        entries = [("", range(size), (bounds.lb, bounds.ub))]
    else:
        _check_no_constraint(bounds)
        check_unitless(bounds, "bounds")
        raise ValueError(_FORMS)
    for label, positions, pair in entries:
        if not _is_pair(pair):
            raise ValueError(f"bounds{label} is {pair!r}. {_FORMS}")
        for side, limit, none in zip((low, high), pair, (-np.inf, np.inf), strict=True):
            values = as_array(none if limit is None else limit, f"bounds{label}").ravel()
            if len(values) not in (1, len(positions)):
                raise ValueError(
                    f"bounds{label} has {len(values)} limits for {len(positions)} parameters."
                )
            side[positions] = values
    return low, high


def _check_no_constraint(bounds: Any) -> None:
    for part in elements(bounds):
        if isinstance(part, scipy.optimize.LinearConstraint | scipy.optimize.NonlinearConstraint):
            raise ValueError(
                f"bounds holds a {type(part).__name__}, but takes only limits on single parameters. "
                "Make the constrained combination a parameter of its own and bound that; derive "
                "then gives the old parameters with their errors."
            )


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray) and len(value) == 2
