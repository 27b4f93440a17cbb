"""Calibrate models and stochastic simulators against data, and know how sure the result is."""

from jaxcal import contrasts, kde
from jaxcal.estimators.calibrate import calibrate
from jaxcal.estimators.compare import compare
from jaxcal.estimators.fit import fit, fit_linear
from jaxcal.estimators.fit_many import fit_many
from jaxcal.estimators.objective import objective
from jaxcal.estimators.solver import solver
from jaxcal.estimators.study import study_calibration, study_fit
from jaxcal.inference.check import FitCheck
from jaxcal.problem.black_box import black_box
from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, Comparison, FitComparison
from jaxcal.results.estimate import Estimate
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.prediction import Prediction
from jaxcal.results.storage import load
from jaxcal.results.study import Study
from jaxcal.status import (
    ConvergenceError,
    ConvergenceWarning,
    IdentifiabilityWarning,
    JaxcalWarning,
    OutOfReachWarning,
    Status,
)

__version__ = "0.1.0"

__all__ = [
    "Calibration",
    "CalibrationComparison",
    "Comparison",
    "ConvergenceError",
    "ConvergenceWarning",
    "Estimate",
    "Fit",
    "FitCheck",
    "FitComparison",
    "Fits",
    "IdentifiabilityWarning",
    "JaxcalWarning",
    "OutOfReachWarning",
    "Prediction",
    "Status",
    "Study",
    "black_box",
    "calibrate",
    "compare",
    "contrasts",
    "fit",
    "fit_linear",
    "fit_many",
    "kde",
    "load",
    "objective",
    "solver",
    "study_calibration",
    "study_fit",
]
