"""The step to which the observations were rounded, as given or as they show it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import as_numbers
from jaxcal.simulation.contrasts.regression import Regression
from jaxcal.simulation.contrasts.scales import centre_and_scale

_COARSE = 0.1  # of the spread: a finer step adds under 0.1% to a variance
_MISS = 2e-3  # of a step: how far a recognised value may lie from the lattice
_MISS_IF_GIVEN = 0.05
_DIVISORS = range(1, 11)  # the closest two values may be several steps apart


def given_steps(resolution: ArrayLike | None, contrast: object, d: int) -> np.ndarray | None:
    """The step of each of `d` outputs. None unless some are rounded."""
    if resolution is None:
        return None
    steps = np.array(as_numbers(resolution, "resolution"))
    if isinstance(resolution, bool) or steps.shape not in ((), (d,)) or steps.min() < 0:
        raise ValueError(
            "resolution must be the step to which y was rounded, or 0 if it is exact: one number, "
            f"or one for each output, of which y has {d}. It is {resolution!r}."
        )
    if steps.any() and isinstance(contrast, Regression):
        raise ValueError(
            "resolution has no meaning under Regression, whose residuals hold any rounding. Leave "
            "it out, or use another contrast."
        )
    return steps + np.zeros(d) if steps.any() else None


def read_steps(
    resolution: ArrayLike | None,
    contrast: object,
    y: np.ndarray,
    group: np.ndarray | None = None,
    exact: np.ndarray | None = None,
) -> np.ndarray | None:
    """As `given_steps`, for observations (n, d) that must agree, or that tell it by default.

    Only the `exact` ones count, since a limit of censoring may lie anywhere.
    """
    exact = np.ones(y.shape, bool) if exact is None else exact
    group = np.zeros(len(y), int) if group is None else group
    columns = [column[rows] for column, rows in zip(y.T, exact.T, strict=True)]
    if resolution is None and isinstance(contrast, Density):
        groups = [group[rows] for rows in exact.T]
        resolution = list(map(_step_of, columns, groups))
    steps = given_steps(resolution, contrast, y.shape[1])
    for column, step in zip(columns, () if steps is None else steps, strict=False):
        if step and len(column) and (misses := _misses(column, step)).max() > _MISS_IF_GIVEN:
            raise ValueError(
                f"resolution is {step:g}, but y holds {column[0]:g} and {column[misses.argmax()]:g}, "
                "which are not a whole number of such steps apart. Give the step to which y was "
                "rounded, or leave resolution out."
            )
    return steps


def rounded(values: AnyArray, steps: AnyArray, origin: AnyArray = 0) -> AnyArray:
    """`values` (..., d) at the nearest points of the lattice. An output whose step is 0 is kept."""
    exact = steps == 0
    places = ((values - origin) / (steps + exact)).round()
    return namespace(values, steps).where(exact, values, origin + (steps + exact) * places)


def _step_of(values: np.ndarray, group: np.ndarray) -> float:
    """The step of a coarse lattice with ties, or 0."""
    if len(values) < 2:
        return 0.0
    ordered = np.sort(values)
    spread = centre_and_scale(ordered[:, None])[1][0]
    if group.any():
        # Rounding is coarse or fine beside the noise, and not beside the conditions' own effect.
        order = np.argsort(group, kind="stable")
        spread = min(spread, 0.886 * np.abs(np.diff(values[order])).mean())
    gaps = np.diff(ordered)
    gaps = gaps[gaps > 1e-5 * spread]  # the others are ties, to within arithmetic's own rounding
    if not 2 <= len(gaps) < len(values) - 1:
        return 0.0
    span = ordered[-1] - ordered[0]
    for divisor in _DIVISORS:
        step = span / np.round(span / gaps.min() * divisor)
        if step <= _COARSE * spread:
            break
        for candidate in (float(f"{step:.6g}"), step, gaps.min() / divisor):
            if _misses(values, candidate).max() < _MISS:
                return candidate
    return 0.0


def _misses(values: np.ndarray, step: float) -> np.ndarray:
    """How far each value is from the lattice through the first, in steps."""
    places = (values - values[0]) / step
    return np.abs(places - places.round())
