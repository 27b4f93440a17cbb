"""Estimates from the same data, side by side."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxcal.results.presentation import Presentable
from jaxcal.storage.fields import fields
from jaxcal.views.tables import Column, Report, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Evidence(NamedTuple):
    """What `compare` must know of a fit, beside its public figures."""

    observations: np.ndarray  # those that were used, sorted
    is_likelihood: bool
    misfit: float  # the sum of squares, or else minus twice the log-likelihood
    is_noise_known: bool  # so that differences of `misfit` are χ²
    noise_kind: tuple[object, ...]
    noise_mark: np.ndarray | None  # equal for fits of equal weights; None if no test holds


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Presentable):
    """The base of what `compare` returns. Every array has a row for each estimate, in order.

    Attributes:
        labels: The estimates' names.
    """

    labels: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitComparison(Comparison):
    """Fits to the same data.

    Attributes:
        dof: The residual degrees of freedom.
        rss: The weighted sum of squared residuals.
        aic: Akaike's criterion.
        bic: The Bayesian criterion.
        f_statistic: The F test of each fit against the largest one with fewer parameters, which
            holds only if that one is nested in it. NaN for the smallest, and for fits whose
            noise is described differently, or that have priors or `errors`.
        pvalue: That test's p-value; with known `sigma`, a `family` or censoring, that of the
            likelihood-ratio χ² test.
    """

    dof: np.ndarray
    rss: np.ndarray
    aic: np.ndarray
    bic: np.ndarray
    f_statistic: np.ndarray
    pvalue: np.ndarray

    _kind = "fit_comparison"
    _stored = fields(dict, "labels", "dof", "rss", "aic", "bic", "f_statistic", "pvalue")

    @property
    def delta_aic(self) -> np.ndarray:
        """AIC less the best one's."""
        return self.aic - self.aic.min()

    @property
    def delta_bic(self) -> np.ndarray:
        """BIC less the best one's."""
        return self.bic - self.bic.min()

    def _report(self) -> Report:
        untested = np.isnan(self.pvalue)
        columns = [
            Column("dof", self.dof, form=",.0f"),
            Column("rss", self.rss),
            Column("aic", self.aic, heading="AIC"),
            Column("delta_aic", self.delta_aic, form=".2f", heading="delta AIC"),
            Column("bic", self.bic, heading="BIC"),
            Column("delta_bic", self.delta_bic, form=".2f", heading="delta BIC"),
            Column(
                "f_statistic", np.ma.array(self.f_statistic, mask=untested), form=".4g", heading="F"
            ),
            Column("pvalue", np.ma.array(self.pvalue, mask=untested), form=".2g", heading="p"),
        ]
        criteria = {"AIC": self.aic, "BIC": self.bic}
        facts = [(f"least {name}", self.labels[own.argmin()]) for name, own in criteria.items()]
        note = (
            "F tests each fit against the largest one with fewer parameters. It holds only if that "
            "one is a special case of it."
        )
        return Report(
            f"Comparison of {len(self.labels)} fits",
            [Table("fit", self.labels, columns)],
            facts,
            [] if untested.all() else [note],
        )

    def _draw(self) -> Figure:
        from jaxcal.views.plots.comparisons import draw_criteria

        return draw_criteria(self.labels, {"AIC": self.delta_aic, "BIC": self.delta_bic})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CalibrationComparison(Comparison):
    """Calibrations against the same data, each judged by every contrast.

    Attributes:
        contrasts: The contrasts' names, one for each calibration.
        risks: Row `i`, column `j`: the risk of calibration `i` under the contrast of `j`.
    """

    contrasts: tuple[str, ...]
    risks: np.ndarray
    _y: np.ndarray  # (n, d)
    _outputs: tuple[np.ndarray, ...]  # a sample (size, d) from each calibrated simulator

    _kind = "calibration_comparison"
    _stored = fields(dict, "labels", "contrasts", "risks", y="_y", outputs="_outputs")

    def _report(self) -> Report:
        judges = self._risk_columns()
        winners = (
            f"{judge.name}: {self.labels[np.argmin(np.nan_to_num(judge.values, nan=np.inf))]}"
            for judge in judges
        )
        return Report(
            f"Comparison of {len(self.labels)} calibrations: the risk under each contrast",
            [Table("calibration", self.labels, judges)],
            [("" if i else "least risk under", text) for i, text in enumerate(winners)],
            ["Lower is better. Risks compare down a column, not across columns."],
        )

    def _risk_columns(self) -> list[Column]:
        """The risks under each contrast, with enough digits to tell the calibrations apart."""
        columns = []
        for name, risks in zip(self.contrasts, self.risks.T, strict=True):
            distinct = np.unique(risks[np.isfinite(risks)])
            size = np.abs(risks)
            step = np.clip(np.diff(distinct).min(initial=np.inf), 1e-5 * size, 1e-2 * size)
            columns.append(Column(name, risks, step))
        return columns

    def _draw(self) -> Figure:
        from jaxcal.views.plots.comparisons import draw_risks

        return draw_risks(self.labels, self._y, self._outputs, self._risk_columns())
