"""An immunoassay: from a plate's standards to the concentrations of unknown samples.

The data are simulated. The signal follows a four-parameter logistic curve, and its noise is 4% of it.
"""

import numpy as np

import jaxcal as jc
from jaxcal.examples import Plots

WELLS = 2  # for each standard and each sample
STANDARDS = np.repeat(1000 / 3.0 ** np.arange(8), WELLS)  # pg/mL
UNKNOWNS = np.array([2.0, 15.0, 80.0, 600.0])  # what the assay should find


def signal(dose: np.ndarray, bottom: float, top: float, ec50: float, slope: float) -> np.ndarray:
    return bottom + (top - bottom) / (1 + (ec50 / dose) ** slope)


def _measure(concentrations: np.ndarray, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).normal(1, 0.04, concentrations.shape)
    return noise * signal(concentrations, 0.08, 2.9, 120.0, 1.1)


SIGNALS = _measure(STANDARDS, seed=0)
READINGS = _measure(np.repeat(UNKNOWNS[:, None], WELLS, axis=1), seed=1)


def estimate() -> jc.Fit:
    start = {"bottom": 0.1, "top": 3.0, "ec50": 100.0, "slope": 1.0}
    return jc.fit(signal, STANDARDS, SIGNALS, start, weights=lambda fitted: fitted**-2)


def main() -> Plots:
    fit = estimate()
    print(fit)
    print("\nThe samples' concentrations, in pg/mL. Near the curve's top, they are less precise.")
    print(fit.invert(READINGS.mean(axis=1), replicates=WELLS))
    return {"assay": fit.plot}
