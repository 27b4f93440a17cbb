"""A predicted quantity with its interval."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxcal.core.arrays import read_only
from jaxcal.results.presentation import Presentable


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prediction(Presentable):
    """A value with its standard error and interval, each a number or an array.

    For a complex value, the real and imaginary parts of `stderr`, `low` and `high` belong to those
    of `value`.

    Attributes:
        value: The prediction at the estimate.
        stderr: Its standard error; infinite where the data do not determine it.
        low: The lower limit of the interval.
        high: The upper limit.
        level: The interval's level.
        truth: In a study, the value that the intervals should hold.
    """

    value: Any
    stderr: Any
    low: Any
    high: Any
    level: float
    truth: Any = None

    def __post_init__(self) -> None:
        for name in ("value", "stderr", "low", "high"):
            object.__setattr__(self, name, read_only(getattr(self, name))[()])

    @property
    def coverage(self) -> Any:
        """In a study, the share of replications whose interval holds `truth`, with a finite error."""
        if self.truth is None:
            return None
        return share_covering(self.low, self.high, self.stderr, self.truth)

    @property
    def undetermined(self) -> Any:
        """In a study, the number of replications whose error is infinite."""
        return np.isinf(self.stderr).sum(axis=0)


def share_covering(low: Any, high: Any, stderr: Any, truth: Any) -> Any:
    """An interval from an infinite error holds any value, and so does not count."""
    return np.mean((low <= truth) & (truth <= high) & ~np.isinf(stderr), axis=0)


def prediction(
    parts: tuple[np.ndarray, ...], level: float, complex_axis: int | None = None
) -> Prediction:
    """From value, error and limits, whose `complex_axis` holds real and imaginary parts."""
    if complex_axis is not None:
        paired = (np.ascontiguousarray(np.moveaxis(part, complex_axis, -1)) for part in parts)
        parts = tuple(part.view(complex)[..., 0] for part in paired)
    value, stderr, low, high = parts
    return Prediction(value, stderr, low, high, level)
