"""The reports of estimates side by side."""

from __future__ import annotations

import numpy as np

from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.views.tables import Column, Report, Table


def of_fits(comparison: FitComparison) -> Report:
    untested = np.isnan(comparison.pvalue)
    columns = [
        Column("dof", comparison.dof, form=",.0f"),
        Column("rss", comparison.rss),
        Column("aic", comparison.aic, heading="AIC"),
        Column("delta_aic", comparison.delta_aic, form=".2f", heading="delta AIC"),
        Column("bic", comparison.bic, heading="BIC"),
        Column("delta_bic", comparison.delta_bic, form=".2f", heading="delta BIC"),
        Column("f_statistic", np.ma.array(comparison.f_statistic, mask=untested), None, ".4g", "F"),
        Column("pvalue", np.ma.array(comparison.pvalue, mask=untested), None, ".2g", "p"),
    ]
    facts = [
        (f"least {name}", comparison.labels[np.argmin(values)])
        for name, values in (("AIC", comparison.aic), ("BIC", comparison.bic))
    ]
    note = (
        "F tests each fit against the largest one with fewer parameters. It holds only if that "
        "one is a special case of it."
    )
    return Report(
        f"Comparison of {len(comparison.labels)} fits",
        [Table("fit", comparison.labels, columns)],
        facts,
        [] if untested.all() else [note],
    )


def of_calibrations(comparison: CalibrationComparison) -> Report:
    judges = risk_columns(comparison)
    winners = (
        f"{judge.name}: {comparison.labels[np.argmin(np.nan_to_num(judge.values, nan=np.inf))]}"
        for judge in judges
    )
    return Report(
        f"Comparison of {len(comparison.labels)} calibrations: the risk under each contrast",
        [Table("calibration", comparison.labels, judges)],
        [("" if i else "least risk under", text) for i, text in enumerate(winners)],
        ["Lower is better. Risks compare down a column, not across columns."],
    )


def risk_columns(comparison: CalibrationComparison) -> list[Column]:
    """The risks under each contrast, with enough digits to tell the calibrations apart."""
    columns = []
    for name, risks in zip(comparison.contrasts, comparison.risks.T, strict=True):
        distinct = np.unique(risks[np.isfinite(risks)])
        size = np.abs(risks)
        step = np.clip(np.diff(distinct).min(initial=np.inf), 1e-5 * size, 1e-2 * size)
        columns.append(Column(name, risks, step))
    return columns
