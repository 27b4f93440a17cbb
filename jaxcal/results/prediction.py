"""A predicted quantity with its interval."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxcal.core.arrays import read_only
from jaxcal.core.parameters import Parameters
from jaxcal.results.presentation import Presentable
from jaxcal.storage.code import Code, own_start, restructured
from jaxcal.storage.fields import fields
from jaxcal.storage.values import PARAMETERS
from jaxcal.views.tables import Column, Report, Table, measured

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUMMARY = "value", "stderr", "low", "high", "level", "truth"  # all that a study saves of one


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
    _gradient: Any = None  # with the free parameters on its last axis
    _parameters: Parameters | None = None

    _kind = "prediction"
    _stored = fields(dict, *SUMMARY, gradient="_gradient", parameters=("_parameters", PARAMETERS))

    def __post_init__(self) -> None:
        for name in ("value", "stderr", "low", "high"):
            object.__setattr__(self, name, read_only(getattr(self, name))[()])

    @property
    def gradient(self) -> Any:
        """The derivative of `value` in each parameter, shaped like `start`; 0 for a fixed one.

        Each part has the axes of `value` first. A study's predictions have None.
        """
        if self._gradient is None or self._parameters is None:
            return None
        return self._parameters.unpack(read_only(self._parameters.widen(self._gradient)))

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

    def _chained(self, factor: Any, **parts: np.ndarray) -> Prediction:
        """That of another quantity, whose derivative in this one is `factor`."""
        gradient = None if self._gradient is None else self._gradient * np.expand_dims(factor, -1)
        return dataclasses.replace(self, _gradient=gradient, **parts)  # type: ignore[arg-type]

    def _report(self) -> Report:
        shape = np.shape(self.value)
        value, stderr, low, high = (part.ravel() for part in self._parts())
        notes = np.full(len(value), "", object)
        notes[np.isinf(stderr)] = "not determined"
        columns = measured("value", value, stderr, low, high, self.level)
        facts = []
        if self.truth is not None:
            facts = [
                ("truth", ", ".join(f"{v:.12g}" for v in np.ravel(self.truth))),
                ("coverage", ", ".join(f"{v:.1%}" for v in np.ravel(self.coverage))),
            ]
        labels = list(np.ndindex(shape)) if len(shape) > 1 else range(len(value))
        title = f"Prediction of shape {shape}" if shape else "Prediction"
        return Report(title, [Table("", labels, [*columns, Column("note", notes, form="")])], facts)

    def _draw(self) -> Figure:
        from jaxcal.views.plots.predictions import draw_prediction

        value, _, low, high = self._parts()
        return draw_prediction((value, low, high), self.level, self.truth)

    def _parts(self) -> tuple[np.ndarray, ...]:
        return np.broadcast_arrays(self.value, self.stderr, self.low, self.high)

    def _code(self) -> dict[str, Any]:
        return {"start": own_start(self._parameters)} if self._parameters else {}

    def _with_code(self, code: Code) -> Self:
        if self._parameters is None:
            return self
        return dataclasses.replace(self, _parameters=restructured(self._parameters, code.start))


def share_covering(low: Any, high: Any, stderr: Any, truth: Any) -> Any:
    """An interval from an infinite error holds any value, and so does not count."""
    return np.mean((low <= truth) & (truth <= high) & ~np.isinf(stderr), axis=0)


def prediction(
    parts: tuple[np.ndarray, ...],
    level: float,
    parameters: Parameters,
    complex_axis: int | None = None,
) -> Prediction:
    """From value, error, limits and gradient. `complex_axis` holds real and imaginary parts."""
    if complex_axis is not None:
        paired = (np.ascontiguousarray(np.moveaxis(part, complex_axis, -1)) for part in parts)
        parts = tuple(part.view(complex)[..., 0] for part in paired)
    value, stderr, low, high, gradient = parts
    return Prediction(value, stderr, low, high, level, _gradient=gradient, _parameters=parameters)
