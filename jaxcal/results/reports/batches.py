"""The reports of many estimates: `Fits` and `Study`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcal.core.status import Status
from jaxcal.results.fits import Fits
from jaxcal.results.study import Study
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
        return _over(np.mean, finite if len(finite) else self.stderr)


class _Count(Column):
    """A zero is blank in print, and stays zero in a DataFrame."""

    def cell(self, row: int) -> str:
        return super().cell(row) if self.values[row] else ""


def of_fits(fits: Fits) -> Report:
    kept, levels = fits.converged, (0.5, 0.025, 0.975)
    median, low, high = np.transpose([_over(np.quantile, t[kept], levels) for t in fits._theta.T])
    stderr = np.array([_over(np.median, errors[kept]) for errors in fits._stderr.T])
    summary = [
        Column("median", median, stderr),
        Column("2.5% of fits", low, stderr),
        Column("97.5% of fits", high, stderr),
        Column("median stderr", stderr, stderr),
        _count("on a bound", fits._at_bound[kept]),
        _count("not determined", np.isinf(fits._stderr[kept])),
    ]
    return Report(
        f"{len(fits):,} least-squares fits: {kept.sum():,} converged",
        [Table("parameter", fits.names, summary)],
        [("median rss", f"{_over(np.median, fits.rss[kept]):.6g}")],
        alerts=failure_alerts(fits.status),
        detail=Table("fit", range(len(fits)), list(_each_fit(fits))),
    )


def of_study(study: Study) -> Report:
    groups = {"parameter": list(parameters_of(study)), "prediction": list(predictions_of(study))}
    judged = any(np.isfinite(row.truth) for rows in groups.values() for row in rows)
    note = (
        f"Coverage is that of {percent(study.level)} Wald intervals, +/- its Monte Carlo error. "
        "Where the errors are right, their mean is near the estimates' sd."
    )
    return Report(
        f"Study of {len(study):,} replications: {tally([study])}",
        [_summary(subject, rows, len(study)) for subject, rows in groups.items() if rows],
        notes=[note + not_covering([study])] * judged,
        alerts=failure_alerts(study.status),
    )


def tally(studies: Iterable[Study]) -> str:
    """How many replications gave no interval, and why."""
    failures, undetermined = _without_intervals(studies)
    if not undetermined:
        return f"{failures:,} failed"
    return f"{failures:,} failed, {undetermined:,} with an infinite error"


def not_covering(studies: Iterable[Study]) -> str:
    failures, undetermined = _without_intervals(studies)
    note = " A failed replication does not cover." if failures else ""
    if undetermined:
        note += " An infinite error does not cover, and is left out of the errors' mean."
    return note


def undetermined_column(counts: Any) -> Column:
    return _Count("undetermined", counts, form=",d", heading="not determined")


def _without_intervals(studies: Iterable[Study]) -> tuple[int, int]:
    failures = undetermined = 0
    for study in studies:
        errors = [study._stderr, *(p.stderr for p in study.predictions.values())]
        infinite = np.hstack([np.isinf(part).reshape(len(study), -1) for part in errors])
        failures += study.failures
        undetermined += int(infinite.any(axis=1).sum())
    return failures, undetermined


def parameters_of(study: Study) -> Iterator[Replicated]:
    parts = study._theta, study._stderr, study._truth, study._coverage
    return _replicated(list(study.names), study.converged, *parts)


def predictions_of(study: Study) -> Iterator[Replicated]:
    for name, p in study.predictions.items():
        names = [name + (str(list(i)) if i else "") for i in np.ndindex(p.value.shape[1:])]
        yield from _replicated(names, study.converged, p.value, p.stderr, p.truth, p.coverage)


def _replicated(
    names: list[str], kept: np.ndarray, values: Any, stderr: Any, truth: Any, coverage: Any
) -> Iterator[Replicated]:
    truth, coverage = (
        np.broadcast_to(np.nan if part is None else part, values.shape[1:]).ravel()
        for part in (truth, coverage)
    )
    values, stderr = (part.reshape(len(kept), -1) for part in (values, stderr))
    for i, name in enumerate(names):
        yield Replicated(name, values[kept, i], stderr[kept, i], truth[i], coverage[i])


def _summary(subject: str, rows: list[Replicated], count: int) -> Table:
    truth, coverage = np.array([(row.truth, row.coverage) for row in rows]).T
    mean = np.array([_over(np.mean, row.values) for row in rows])
    sd = np.array([row.values.std(ddof=1) if len(row.values) > 1 else np.nan for row in rows])
    rmse = np.sqrt([_over(np.mean, (row.values - row.truth) ** 2) for row in rows])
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


def _each_fit(fits: Fits) -> Iterator[Column]:
    yield from map(Column, fits.names, fits._theta.T)
    yield from map(Column, (f"{name}_stderr" for name in fits.names), fits._stderr.T)
    noise_names = [f"sigma_{group}" for group in fits.groups] or ["sigma"]
    yield from map(Column, noise_names, fits.sigma.reshape(len(fits), -1).T)
    yield from (Column(name, getattr(fits, name)) for name in ("rss", "dof", "converged"))
    yield Column("status", np.array([str(status) for status in Status], object)[fits.status])


def failure_alerts(statuses: np.ndarray) -> list[str]:
    counts = np.bincount(statuses, minlength=len(Status))
    return [
        f"{counts[status]:,} failed ({status}). {status.message}"
        for status in Status
        if counts[status] and status != Status.CONVERGED
    ]


def _count(name: str, marks: np.ndarray) -> Column:
    return Column(name, np.ma.masked_equal(marks.sum(axis=0), 0), form=",d")


def _over(statistic: Callable[..., Any], values: np.ndarray, *arguments: Any) -> Any:
    """The statistic; NaN, without NumPy's warning, where every estimate failed."""
    return statistic(values if len(values) else [np.nan], *arguments)
