"""Estimates from the same data, side by side."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxcal.results.presentation import Presentable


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
            weights differ.
        pvalue: That test's p-value; with known `sigma`, that of the χ² test.
    """

    dof: np.ndarray
    rss: np.ndarray
    aic: np.ndarray
    bic: np.ndarray
    f_statistic: np.ndarray
    pvalue: np.ndarray

    @property
    def delta_aic(self) -> np.ndarray:
        """AIC less the best one's."""
        return self.aic - self.aic.min()

    @property
    def delta_bic(self) -> np.ndarray:
        """BIC less the best one's."""
        return self.bic - self.bic.min()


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
