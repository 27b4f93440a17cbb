"""The report of a study, and the summaries that other reports of many estimates share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcal.core.status import Status
from jaxcal.views.digits import percent
from jaxcal.views.tables import Column, Counts, Report, Table


class Figures(NamedTuple):
    """One parameter or prediction in one study. Each `_stderr` is a Monte Carlo error."""

    parameter: str
    truth: float  # NaN if unknown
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
    # Not figures, but what they come from: the replications that converged.
    values: np.ndarray
    stderr: np.ndarray


class Outcomes(NamedTuple):
    """What a study found."""

    level: float
    status: np.ndarray  # of each replication
    parameters: list[Figures]
    predictions: list[Figures]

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


def figures_of_each(
    names: Sequence[str], kept: np.ndarray, values: Any, stderr: Any, truth: Any, coverage: Any
) -> list[Figures]:
    """For each element of `values` after its first axis, over the replications `kept`."""
    truth, coverage = (
        np.broadcast_to(np.nan if part is None else part, values.shape[1:]).ravel()
        for part in (truth, coverage)
    )
    values, stderr = (part.reshape(len(kept), -1) for part in (values, stderr))
    return [
        _figures(name, values[kept, i], stderr[kept, i], truth[i], coverage[i], len(kept))
        for i, name in enumerate(names)
    ]


def _figures(
    name: str, values: np.ndarray, stderr: np.ndarray, truth: float, coverage: float, count: int
) -> Figures:
    kept = len(values)
    failures = count - kept
    finite = stderr[~np.isinf(stderr)]
    undetermined = kept - len(finite)

    def mean_and_error(values: np.ndarray) -> tuple[float, float]:
        mean = values.mean() if kept else np.nan
        return mean, values.std(ddof=1) / np.sqrt(kept) if kept > 1 else np.nan

    mean, mean_error = mean_and_error(values)
    square, square_error = mean_and_error((values - truth) ** 2)
    return Figures(
        parameter=name,
        truth=truth,
        mean=mean,
        bias=mean - truth,
        bias_stderr=mean_error if np.isfinite(truth) else np.nan,
        rmse=np.sqrt(square),
        rmse_stderr=square_error / (2 * np.sqrt(square)) if square else 0.0,  # the delta method
        sd=values.std(ddof=1) if kept > 1 else np.nan,
        mean_stderr=or_nan(np.mean, finite if len(finite) else stderr),
        coverage=coverage,
        coverage_stderr=np.sqrt(coverage * (1 - coverage) / count),
        failures=failures,
        failures_stderr=np.sqrt(failures * (1 - failures / count)),
        undetermined=undetermined,
        undetermined_stderr=np.sqrt(undetermined * (1 - undetermined / count)),
        replications=count,
        values=values,
        stderr=stderr,
    )


def study_report(study: Outcomes) -> Report:
    groups = {"parameter": study.parameters, "prediction": study.predictions}
    judged = any(np.isfinite(row.truth) for rows in groups.values() for row in rows)
    note = (
        f"Coverage is that of {percent(study.level)} Wald intervals, +/- its Monte Carlo error. "
        "Where the errors are right, their mean is near the estimates' sd."
    )
    return Report(
        f"Study of {study.replications:,} replications: {tally([study])}",
        [_summary(subject, rows) for subject, rows in groups.items() if rows],
        notes=[note + not_covering([study])] if judged else [],
        alerts=failure_alerts(study.status),
    )


def tally(studies: Collection[Outcomes]) -> str:
    """How many replications gave no interval, and why."""
    failed = f"{sum(study.failures for study in studies):,} failed"
    undetermined = sum(study.undetermined for study in studies)
    return f"{failed}, {undetermined:,} with an infinite error" if undetermined else failed


def not_covering(studies: Collection[Outcomes]) -> str:
    note = ""
    if any(study.failures for study in studies):
        note += " A failed replication does not cover."
    if any(study.undetermined for study in studies):
        note += " An infinite error does not cover, and is left out of the errors' mean."
    return note


def _summary(subject: str, rows: list[Figures]) -> Table:

    def each(field: str) -> np.ndarray:
        return np.array([getattr(row, field) for row in rows])

    def judged(field: str) -> np.ndarray:
        return np.ma.array(each(field), mask=np.isnan(each("truth")))

    precision = each("sd") / np.sqrt(len(rows[0].values))  # the Monte Carlo error of the mean
    columns = [
        Column("truth", judged("truth"), form=".12g"),
        Column("mean", each("mean"), precision),
        Column("bias", judged("bias"), precision),
        Column("rmse", judged("rmse"), form=".3g", heading="RMSE"),
        Column("sd", each("sd"), form=".3g"),
        Column("mean_stderr", each("mean_stderr"), form=".3g", heading="mean stderr"),
        Column("coverage", judged("coverage"), form=".1%"),
        Column("coverage_stderr", judged("coverage_stderr"), form=".2%", heading="+/-"),
        Counts("undetermined", each("undetermined"), heading="not determined"),
    ]
    return Table(subject, [row.parameter for row in rows], columns)


def failure_alerts(statuses: np.ndarray) -> list[str]:
    counts = np.bincount(statuses, minlength=len(Status))
    return [
        f"{counts[status]:,} failed ({status}). {status.message}"
        for status in Status
        if counts[status] and status != Status.CONVERGED
    ]


def or_nan(statistic: Callable[..., Any], values: np.ndarray, *arguments: Any) -> Any:
    """The statistic; NaN, without NumPy's warning, where every estimate failed."""
    return statistic(values if len(values) else [np.nan], *arguments)
