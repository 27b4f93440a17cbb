"""What each kind of result says about itself. Only stored values are used, never the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.grid import StudyGrid
from jaxcal.results.prediction import Prediction
from jaxcal.results.reports import batches, comparisons, estimates, grids, predictions
from jaxcal.results.study import Study
from jaxcal.views.tables import Report

_REPORTS: dict[type, Callable[[Any], Report]] = {
    Fit: estimates.of_fit,
    Calibration: estimates.of_calibration,
    Fits: batches.of_fits,
    Study: batches.of_study,
    StudyGrid: grids.of_grid,
    FitComparison: comparisons.of_fits,
    CalibrationComparison: comparisons.of_calibrations,
    Prediction: predictions.of_prediction,
}


def describe(result: Any) -> Report:
    # A failed or exact fit has NaN and infinite parts, which are printed as they are.
    with np.errstate(all="ignore"):
        return _REPORTS[type(result)](result)
