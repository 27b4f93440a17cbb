"""Contrasts: what it means for a simulator's output to match the data.

Calibrate with the contrast of the quantity that you want to predict. `Mean`, `Exceedance`,
`Quantile` and `Moments` also name the quantities that `Calibration.predict` takes.
"""

from jaxcal.simulation.contrasts.custom import Contrast
from jaxcal.simulation.contrasts.density import L2Density, LogDensity
from jaxcal.simulation.contrasts.exceedance import Exceedance
from jaxcal.simulation.contrasts.moments import Mean, Moments
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.contrasts.regression import Regression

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
