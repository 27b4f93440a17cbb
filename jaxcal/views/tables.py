"""A result described once, in a form from which text, HTML and a DataFrame all follow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcal.views.digits import correlation, percent, rounded
from jaxcal.views.extras import require

LEVEL = 0.95  # of the intervals and bands in reports and plots
_STRONG = 0.8  # a correlation worth reporting
_LISTED = 6  # correlations


class Column(NamedTuple):
    name: str
    values: Any  # one for each row; a mask hides those that do not apply
    errors: Any = None  # where given, they set each number's digits
    form: str = ".6g"  # otherwise this does; empty for text
    heading: str | None = None  # in print, where it differs from `name`

    @property
    def is_text(self) -> bool:
        return not self.form

    def cell(self, row: int) -> str:
        value = self.values[row]
        if value is np.ma.masked:
            return ""
        if self.errors is not None:
            return rounded(value, self.errors[row])
        return format(value, self.form)


class Counts(Column):
    """A zero is blank in print, and stays zero in a DataFrame."""

    def cell(self, row: int) -> str:
        return f"{self.values[row]:,d}" if self.values[row] else ""


class Table(NamedTuple):
    subject: str  # what a row is
    labels: Sequence[Any]
    columns: Sequence[Column]
    most_rows: int = 30  # to print in full


class Report(NamedTuple):
    title: str
    tables: Sequence[Table]
    facts: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    alerts: Sequence[str] = ()  # what must be read before the numbers
    detail: Table | None = None  # for the DataFrame, where `tables` only summarise


def measured(
    name: str, value: Any, stderr: Any, low: Any, high: Any, level: float
) -> tuple[Column, ...]:
    """The columns of values with their errors and intervals."""
    return (
        Column(name, value, stderr),
        Column("stderr", stderr, stderr),
        Column("low", low, stderr, heading=f"{percent(level)} low"),
        Column("high", high, stderr, heading=f"{percent(level)} high"),
    )


def as_frame(report: Report) -> Any:
    pandas = require("pandas")
    frames = []
    for table in report.tables if report.detail is None else [report.detail]:
        columns: dict[str, Any] = {}
        for column in table.columns:
            name = column.name
            while name in columns:  # a parameter may be called "sigma" too
                name += "_"
            columns[name] = column.values
        index = pandas.Index(table.labels, name=table.subject or None)
        frames.append(pandas.DataFrame(columns, index))
    return pandas.concat(frames)


def notes_column(marks: Mapping[str, np.ndarray]) -> Column:
    """For each row, the names of the marks that are true of it."""
    notes = [
        ", ".join(name for name, applies in zip(marks, row, strict=True) if applies)
        for row in zip(*marks.values(), strict=True)
    ]
    return Column("note", notes, form="")


def strong_correlations(corr: np.ndarray, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    rows, columns = np.nonzero(np.triu(np.abs(corr) >= _STRONG, 1))
    order = np.argsort(-np.abs(corr[rows, columns]), kind="stable")
    for rank, k in enumerate(order[:_LISTED]):
        i, j = rows[k], columns[k]
        yield "" if rank else "correlations", f"{correlation(corr[i, j])}  {names[i]}, {names[j]}"
    if len(order) > _LISTED:
        yield "", f"and {len(order) - _LISTED:,} more beyond {_STRONG}"
