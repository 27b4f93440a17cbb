"""Weight as a quadratic in height, by linear least squares.

The data are from the World Almanac (1975), as used in R. C. Smith's lecture "Frequentist
Techniques for Model Calibration".
"""

import numpy as np

import jaxcal as jc
from jaxcal.examples import Plots

FEET = np.arange(58, 73) / 12
POUNDS = np.array([115, 117, 120, 123, 126, 129, 132, 135, 139, 142, 146, 150, 154, 159, 164.0])
DESIGN = np.column_stack([np.ones_like(FEET), FEET, FEET**2])


def estimate() -> jc.Fit:
    return jc.fit_linear(DESIGN, POUNDS, names=["constant", "feet", "feet^2"])


def main() -> Plots:
    fit = estimate()
    print(fit)
    print("\nThe residuals follow a pattern, so the errors are not independent.")
    return {"height_weight": fit.plot}
