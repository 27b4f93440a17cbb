"""The report of a grid of studies."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxcal.views import studies
from jaxcal.views.digits import percent
from jaxcal.views.studies import Figures, Outcomes
from jaxcal.views.tables import Column, Counts, Report, Table

Cells = Mapping[tuple[Any, ...], Outcomes]  # by their labels

_MOST_ROWS = 120


def describe_cell(names: tuple[str, ...], labels: tuple[Hashable, ...]) -> str:
    return ", ".join(f"{name}={label}" for name, label in zip(names, labels, strict=True))


def figures_of(cells: Cells) -> Iterator[tuple[tuple[Hashable, ...], Figures]]:
    for labels, study in cells.items():
        names = {row.parameter for row in study.parameters}
        for row in study.parameters:
            yield labels, row
        for row in study.predictions:
            suffix = " (prediction)" if row.parameter in names else ""
            yield labels, row._replace(parameter=row.parameter + suffix)


def grid_report(varied: tuple[str, ...], cells: Cells) -> Report:
    grid = cells.values()
    rows = list(figures_of(cells))
    names = dict.fromkeys(figures.parameter for _, figures in rows)
    tables = [
        _table(varied, name, [row for row in rows if row[1].parameter == name]) for name in names
    ]
    total = sum(study.replications for study in grid)
    levels = " and ".join(dict.fromkeys(percent(study.level) for study in grid))
    note = f"Coverage is that of {levels} Wald intervals. Each +/- is a Monte Carlo error."
    note += studies.not_covering(grid)
    columns = [Column(name, [labels[i] for labels, _ in rows]) for i, name in enumerate(varied)]
    for name in Figures._fields[: Figures._fields.index("values")]:
        columns.append(Column(name, [getattr(figures, name) for _, figures in rows]))
    return Report(
        f"Grid of {len(grid):,} studies, {total:,} replications in all: {studies.tally(grid)}",
        tables,
        notes=[note],
        alerts=studies.failure_alerts(
            np.concatenate([np.zeros(0, int), *(s.status for s in grid)])
        ),
        detail=Table("", range(len(rows)), columns),
    )


def _table(
    varied: tuple[str, ...], name: str, rows: list[tuple[tuple[Hashable, ...], Figures]]
) -> Table:
    def values(field: str) -> Any:
        return np.ma.masked_invalid([getattr(figures, field) for _, figures in rows])

    columns = [
        Column(heading, [str(labels[i]) for labels, _ in rows], form="")
        for i, heading in enumerate(varied)
    ]
    if values("truth").count():
        for field, heading in (("bias", "bias"), ("rmse", "RMSE")):
            errors = values(f"{field}_stderr")
            columns.append(Column(heading, values(field), errors.filled(np.nan)))
            columns.append(Column("+/-", errors, errors.filled(np.nan)))
    else:
        columns += [Column("mean", values("mean")), Column("sd", values("sd"), form=".3g")]
    columns += [
        Column("coverage", values("coverage"), form=".1%"),
        Column("+/-", values("coverage_stderr"), form=".1%"),
        Counts("failed", values("failures")),
        Counts("not determined", values("undetermined")),
    ]
    return Table("parameter", [name] * len(rows), columns, _MOST_ROWS)
