"""A figure for each kind of result. Importing this needs Matplotlib."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.results.estimate import Estimate
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.grid import StudyGrid
from jaxcal.results.plots import (
    batches,
    calibrations,
    comparisons,
    fits,
    grids,
    predictions,
    profiles,
)
from jaxcal.results.prediction import Prediction
from jaxcal.results.study import Study

_PLOTS: dict[type, Callable[[Any], Figure]] = {
    Fit: fits.of_fit,
    Calibration: calibrations.of_calibration,
    Fits: batches.of_fits,
    Study: batches.of_study,
    StudyGrid: grids.of_grid,
    FitComparison: comparisons.of_fits,
    CalibrationComparison: comparisons.of_calibrations,
    Prediction: predictions.of_prediction,
}


def draw(result: Any, kind: str | None) -> Figure:
    if kind == "profile" and isinstance(result, Estimate):
        return profiles.of_estimate(result)
    if kind is not None:
        known = 'None or "profile"' if isinstance(result, Estimate) else "None"
        raise ValueError(f"kind must be {known} for a {type(result).__name__}, not {kind!r}.")
    # Parts that are not finite are left out of the figure.
    with np.errstate(all="ignore"):
        return _PLOTS[type(result)](result)
