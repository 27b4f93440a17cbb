"""Contrasts: what it means for a simulator's output to match the data.

Calibrate with the contrast of the quantity that you want to predict. `Mean`, `Exceedance`,
`Quantile` and `Moments` also name the quantities that `Calibration.predict` takes.
"""

from jaxcal.contrasts.custom import Contrast
from jaxcal.contrasts.density import L2Density, LogDensity
from jaxcal.contrasts.exceedance import Exceedance
from jaxcal.contrasts.moments import Mean, Moments
from jaxcal.contrasts.quantile import Quantile
from jaxcal.contrasts.regression import Regression

__all__ = [
    "Contrast",
    "Exceedance",
    "L2Density",
    "LogDensity",
    "Mean",
    "Moments",
    "Quantile",
    "Regression",
]
