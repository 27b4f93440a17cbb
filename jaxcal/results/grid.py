"""The result of `study_grid`."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxcal.core.frames import is_pandas
from jaxcal.results.presentation import Presentable
from jaxcal.results.study import Study
from jaxcal.storage.code import Code, dumps, loads
from jaxcal.storage.fields import Codec, fields, pairs
from jaxcal.views.grids import Cells, describe_cell, grid_report
from jaxcal.views.tables import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST = 8  # numbers in a label


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StudyGrid(Presentable):
    """A `Study` for each combination of the varied arguments.

    Attributes:
        varied: The names in `vary`.
        cells: Each cell's `Study`, by the tuple of its labels in the order of `varied`.
    """

    varied: tuple[str, ...]
    cells: Mapping[tuple[Hashable, ...], Study]
    _values: Mapping[str, Mapping[Any, Any]] | None = None  # by label; a file does not hold them

    _kind = "study_grid"
    _stored = fields(dict, "varied", cells=pairs(Codec(Study._record, Study._from_record)))

    def __post_init__(self) -> None:
        object.__setattr__(self, "cells", types.MappingProxyType(dict(self.cells)))

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[Study]:
        return iter(self.cells.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.varied, dict(self.cells), dumps(self._values))

    @property
    def labels(self) -> dict[str, tuple[Any, ...]]:
        """The labels of each varied name."""
        return {
            name: tuple(dict.fromkeys(labels[i] for labels in self.cells))
            for i, name in enumerate(self.varied)
        }

    def cell(self, **labels: Any) -> Study:
        """One cell, by a label or value for each varied name that has more than one."""
        known = self.labels
        for name in labels.keys() - known.keys():
            raise TypeError(f"The grid does not vary {name}. It varies {', '.join(known)}.")
        chosen = []
        for name, options in known.items():
            if name not in labels and len(options) > 1:
                raise TypeError(f"cell needs {name}=, which is one of {list(options)}.")
            label = self._label(name, labels[name]) if name in labels else options[0]
            if label not in options:
                raise KeyError(f"The grid has no cell with {name}={label!r}, only {list(options)}.")
            chosen.append(label)
        if tuple(chosen) not in self.cells:
            cell = describe_cell(self.varied, tuple(chosen))
            raise KeyError(f"The cell {cell} has no finished replications yet.")
        return self.cells[tuple(chosen)]

    def _label(self, name: str, given: object) -> Any:
        """The label that `given` is, or that of the value which it is."""
        label, options = label_of(given), self.labels[name]
        if label in options and isinstance(given, str | int | float):
            return label
        values = (self._values or {}).get(name, {})
        for own, value in values.items():
            if value is given:
                return own
        if values and not callable(given):
            alike = [own for own, value in values.items() if label_of(value) == label]
            label = alike[0] if len(alike) == 1 else label
        # Functions and other objects may share a label, and only their order told them apart.
        if f"{label} #2" in options or (values and callable(given)):
            raise KeyError(f"Give {name} by its label, which is one of {list(options)}.")
        return label

    def _outcomes(self) -> Cells:
        return {labels: study._outcomes() for labels, study in self.cells.items()}

    def _report(self) -> Report:
        return grid_report(self.varied, self._outcomes())

    def _draw(self) -> Figure:
        from jaxcal.views.plots.grids import draw_grid

        return draw_grid(self.labels, self._outcomes())

    def _code(self) -> dict[str, Any]:
        return {"start": None}

    def _with_code(self, code: Code) -> Self:
        cells = {labels: study._with_code(code) for labels, study in self.cells.items()}
        return dataclasses.replace(self, cells=cells)


def _unpickle(varied: tuple[str, ...], cells: dict[Any, Study], values: bytes | None) -> StudyGrid:
    return StudyGrid(varied, cells, loads(values))


def label_of(value: Any) -> Any:
    """A number, text or tuple for `value`, which is the same in any process and in a file."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) or is_pandas(value):
        array = np.asarray(value)
        if array.size <= _LONGEST or array.dtype.kind not in "biuf":
            return label_of(array.tolist())
        return f"array {array.shape} {_digest(array.astype(float).tobytes())}"
    if isinstance(value, set | frozenset):
        return label_of(sorted(value, key=str))
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        parts = tuple(map(label_of, value))
        if len(parts) <= _LONGEST:
            return parts
        return f"{len(parts)} values {_digest(repr(parts).encode())}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {label_of(part)}" for key, part in value.items()) + "}"
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a frozen distribution
        given = [str(label_of(part)) for part in value.args]
        given += [f"{key}={label_of(part)}" for key, part in value.kwds.items()]
        return f"{value.dist.name}({', '.join(given)})"
    if hasattr(value, "__name__"):
        return value.__name__
    text = repr(value)
    # An address would differ in the next process.
    return text if " at 0x" not in text and "\n" not in text else type(value).__name__


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
