"""What to draw a fit against, whatever the form of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_OUTPUTS = 6
_MOST_SERIES = 10
_MOST_INPUTS = 32


class Layout(NamedTuple):
    """The elements of `y` as a table, with a row for each input and a column for each output."""

    elements: np.ndarray  # positions in the flattened y
    name: str = "fitted"
    x: np.ndarray | None = None  # None where no single input orders the data
    series: tuple[tuple[str, np.ndarray], ...] = ()  # labelled rows that make separate curves


def layout_of(
    fitted: np.ndarray, read: Sequence[tuple[str, np.ndarray]], column_names: Sequence[str] | None
) -> Layout:
    """`read` are the arrays of `x` that the model reads, each with its path in `x`."""
    positions = np.atleast_1d(np.arange(fitted.size).reshape(fitted.shape).squeeze())
    for axis in np.argsort(np.negative(positions.shape), kind="stable"):
        elements = np.moveaxis(positions, axis, 0).reshape(positions.shape[axis], -1)
        if elements.shape[1] > MOST_OUTPUTS:
            break
        # Missing inputs were filled with other rows' values, which must not count here.
        present = np.isfinite(fitted.ravel()[elements]).any(axis=1)
        inputs = _varying_inputs(read, column_names, present)
        if inputs:
            return _against_inputs(elements[present], inputs)
    if len(np.unique(fitted)) == 1:  # a constant, which would put every point on one spot
        rows = positions.ravel()
        return Layout(rows[:, None], "observation", rows.astype(float), (("", rows),))
    if positions.ndim == 2 and min(positions.shape) <= MOST_OUTPUTS:
        return Layout(positions if len(positions) > MOST_OUTPUTS else positions.T)
    return Layout(positions.reshape(-1, 1))


def _varying_inputs(
    read: Sequence[tuple[str, np.ndarray]], column_names: Sequence[str] | None, present: np.ndarray
) -> dict[str, np.ndarray]:
    """The columns of `x` that the model reads, and that have a value for each row."""
    columns = {}
    for name, array in read:
        table = np.squeeze(array)
        if table.ndim > 2 or len(present) not in table.shape or np.iscomplexobj(table):
            continue
        name = f"x[{name}]" if name.isdigit() else name or "x"
        if table.ndim == 1:
            columns[name] = table
            continue
        by_rows = len(table) == len(present)
        for k, column in enumerate(table.T if by_rows else table):
            index = f":, {k}" if by_rows else k
            columns[column_names[k] if column_names else f"{name}[{index}]"] = column
    kept = {name: column[present].astype(float) for name, column in columns.items()}
    return {name: column for name, column in kept.items() if (column != column[:1]).any()}


def _against_inputs(elements: np.ndarray, inputs: dict[str, np.ndarray]) -> Layout:
    if len(inputs) > _MOST_INPUTS:
        return Layout(elements)
    levels = {name: np.unique(column) for name, column in inputs.items()}
    few = min(_MOST_SERIES, len(elements) // 3)
    labels = [name for name in inputs if len(levels[name]) <= few]
    name = next((name for name in inputs if name not in labels), None)
    name = name or max(inputs, key=lambda name: len(levels[name]))
    x, others = inputs[name], [other for other in inputs if other != name]
    # One curve if that will do, else one for each value of an input that labels experiments.
    ways = [{"": np.arange(len(x))}] + [
        {f"{key} = {level:.12g}": np.flatnonzero(inputs[key] == level) for level in levels[key]}
        for key in others
        if key in labels
    ]
    for way in ways:
        series = {label: rows[np.argsort(x[rows], kind="stable")] for label, rows in way.items()}
        if all(_follows(inputs[key][rows], x[rows]) for key in others for rows in series.values()):
            return Layout(elements, name, x, tuple(series.items()))
    return Layout(elements)


def _follows(column: np.ndarray, x: np.ndarray) -> bool:
    """Whether a column is a smooth function of the sorted `x`, as a polynomial's terms are."""
    change = np.diff(column)
    if change[np.diff(x) == 0].any():
        return False
    turns = np.count_nonzero(np.diff(np.sign(change[change != 0])))
    return bool(turns <= len(x) // 5)
