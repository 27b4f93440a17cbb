"""The report of a grid of studies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcal.views import studies
from jaxcal.views.digits import percent
from jaxcal.views.studies import Outcomes, Replicated
from jaxcal.views.tables import Column, Report, Table

Cells = Mapping[tuple[Any, ...], Outcomes]  # by their labels

_MOST_ROWS = 120


class Figures(NamedTuple):
    """One parameter or prediction in one cell. Each `_stderr` is a Monte Carlo error."""

    parameter: str
    truth: float
    mean: float
    bias: float
    bias_stderr: float
    rmse: float
    rmse_stderr: float
    sd: float
    mean_stderr: float  # the mean of the estimates' own finite errors
    coverage: float
    coverage_stderr: float
    failures: int
    failures_stderr: float
    undetermined: int  # replications whose error is infinite
    undetermined_stderr: float
    replications: int


def describe_cell(names: tuple[str, ...], labels: tuple[Any, ...]) -> str:
    return ", ".join(f"{name}={label}" for name, label in zip(names, labels, strict=True))


def figures_of(cells: Cells) -> Iterator[tuple[tuple[Any, ...], Figures]]:
    for labels, study in cells.items():
        names = {row.name for row in study.parameters}
        for row in study.parameters:
            yield labels, _figures(row, study)
        for row in study.predictions:
            name = f"{row.name} (prediction)" if row.name in names else row.name
            yield labels, _figures(row._replace(name=name), study)


def _figures(row: Replicated, study: Outcomes) -> Figures:
    count = study.replications
    failures = study.failures
    kept = len(row.values)

    def mean_and_error(values: np.ndarray) -> tuple[float, float]:
        mean = values.mean() if kept else np.nan
        return mean, values.std(ddof=1) / np.sqrt(kept) if kept > 1 else np.nan

    mean, mean_error = mean_and_error(row.values)
    square, square_error = mean_and_error((row.values - row.truth) ** 2)
    return Figures(
        parameter=row.name,
        truth=row.truth,
        mean=mean,
        bias=mean - row.truth,
        bias_stderr=mean_error if np.isfinite(row.truth) else np.nan,
        rmse=np.sqrt(square),
        rmse_stderr=square_error / (2 * np.sqrt(square)) if square else 0.0,  # the delta method
        sd=mean_error * np.sqrt(kept),
        mean_stderr=row.mean_stderr,
        coverage=row.coverage,
        coverage_stderr=np.sqrt(row.coverage * (1 - row.coverage) / count),
        failures=failures,
        failures_stderr=np.sqrt(failures * (1 - failures / count)),
        undetermined=row.undetermined,
        undetermined_stderr=np.sqrt(row.undetermined * (1 - row.undetermined / count)),
        replications=count,
    )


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
    for name in Figures._fields:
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
    varied: tuple[str, ...], name: str, rows: list[tuple[tuple[Any, ...], Figures]]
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
        Column("failed", np.ma.masked_equal(values("failures"), 0), form=",d"),
        studies.undetermined_column(values("undetermined")),
    ]
    return Table("parameter", [name] * len(rows), columns, _MOST_ROWS)
