"""The report of a study, and the summaries that other reports of many estimates share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcal.core.status import Status
from jaxcal.views.digits import percent
from jaxcal.views.tables import Column, Report, Table


class Replicated(NamedTuple):
    """One number that a study estimated, over the replications that converged."""

    name: str
    values: np.ndarray
    stderr: np.ndarray
    truth: float  # NaN if unknown
    coverage: float

    @property
    def undetermined(self) -> int:
        return int(np.isinf(self.stderr).sum())

    @property
    def mean_stderr(self) -> float:
        """The mean of the finite errors, if there are any."""
        finite = self.stderr[~np.isinf(self.stderr)]
        return or_nan(np.mean, finite if len(finite) else self.stderr)


class Outcomes(NamedTuple):
    """What a study found."""

    level: float
    status: np.ndarray  # of each replication
    parameters: list[Replicated]
    predictions: list[Replicated]

    @property
    def replications(self) -> int:
        return len(self.status)

    @property
    def failures(self) -> int:
        return int(np.sum(self.status != Status.CONVERGED))

    @property
    def undetermined(self) -> int:
        """The number of replications with an infinite error."""
        errors = [row.stderr for row in self.parameters + self.predictions]
        return int(np.isinf(errors).any(axis=0).sum())


class _Count(Column):
    """A zero is blank in print, and stays zero in a DataFrame."""

    def cell(self, row: int) -> str:
        return super().cell(row) if self.values[row] else ""


def study_report(study: Outcomes) -> Report:
    groups = {"parameter": study.parameters, "prediction": study.predictions}
    judged = any(np.isfinite(row.truth) for rows in groups.values() for row in rows)
    note = (
        f"Coverage is that of {percent(study.level)} Wald intervals, +/- its Monte Carlo error. "
        "Where the errors are right, their mean is near the estimates' sd."
    )
    return Report(
        f"Study of {study.replications:,} replications: {tally([study])}",
        [_summary(subject, rows, study.replications) for subject, rows in groups.items() if rows],
        notes=[note + not_covering([study])] if judged else [],
        alerts=failure_alerts(study.status),
    )


def tally(studies: Collection[Outcomes]) -> str:
    """How many replications gave no interval, and why."""
    failures, undetermined = _without_intervals(studies)
    if not undetermined:
        return f"{failures:,} failed"
    return f"{failures:,} failed, {undetermined:,} with an infinite error"


def not_covering(studies: Collection[Outcomes]) -> str:
    failures, undetermined = _without_intervals(studies)
    note = " A failed replication does not cover." if failures else ""
    if undetermined:
        note += " An infinite error does not cover, and is left out of the errors' mean."
    return note


def undetermined_column(counts: Any) -> Column:
    return _Count("undetermined", counts, form=",d", heading="not determined")


def _without_intervals(studies: Collection[Outcomes]) -> tuple[int, int]:
    return sum(study.failures for study in studies), sum(study.undetermined for study in studies)


def replicated(
    names: Sequence[str], kept: np.ndarray, values: Any, stderr: Any, truth: Any, coverage: Any
) -> Iterator[Replicated]:
    """One for each element of `values` after its first axis, over the replications `kept`."""
    truth, coverage = (
        np.broadcast_to(np.nan if part is None else part, values.shape[1:]).ravel()
        for part in (truth, coverage)
    )
    values, stderr = (part.reshape(len(kept), -1) for part in (values, stderr))
    for i, name in enumerate(names):
        yield Replicated(name, values[kept, i], stderr[kept, i], truth[i], coverage[i])


def _summary(subject: str, rows: list[Replicated], count: int) -> Table:
    truth, coverage = np.array([(row.truth, row.coverage) for row in rows]).T
    mean = np.array([or_nan(np.mean, row.values) for row in rows])
    sd = np.array([row.values.std(ddof=1) if len(row.values) > 1 else np.nan for row in rows])
    rmse = np.sqrt([or_nan(np.mean, (row.values - row.truth) ** 2) for row in rows])
    stderr = np.array([row.mean_stderr for row in rows])
    precision = sd / np.sqrt(len(rows[0].values))  # the Monte Carlo error of the mean

    def judged(values: np.ndarray) -> np.ndarray:
        return np.ma.array(values, mask=np.isnan(truth))

    columns = [
        Column("truth", judged(truth), form=".12g"),
        Column("mean", mean, precision),
        Column("bias", judged(mean - truth), precision),
        Column("rmse", judged(rmse), form=".3g", heading="RMSE"),
        Column("sd", sd, form=".3g"),
        Column("mean_stderr", stderr, form=".3g", heading="mean stderr"),
        Column("coverage", judged(coverage), form=".1%"),
        Column(
            "coverage_stderr",
            judged(np.sqrt(coverage * (1 - coverage) / count)),
            form=".2%",
            heading="+/-",
        ),
        undetermined_column([row.undetermined for row in rows]),
    ]
    return Table(subject, [row.name for row in rows], columns)


def failure_alerts(statuses: np.ndarray) -> list[str]:
    counts = np.bincount(statuses, minlength=len(Status))
    return [
        f"{counts[status]:,} failed ({status}). {status.message}"
        for status in Status
        if counts[status] and status != Status.CONVERGED
    ]


def count_column(name: str, marks: np.ndarray) -> Column:
    return Column(name, np.ma.masked_equal(marks.sum(axis=0), 0), form=",d")


def or_nan(statistic: Callable[..., Any], values: np.ndarray, *arguments: Any) -> Any:
    """The statistic; NaN, without NumPy's warning, where every estimate failed."""
    return statistic(values if len(values) else [np.nan], *arguments)
