"""E[Y | X] for Y = sin X + e: calibrate with the contrast of what you want to predict.

With this much noise the cubic cannot give both the conditional mean and the density. Over many
samples, Regression does best on the first and LogDensity on the second.
"""

from typing import Any

import numpy as np

import jaxcal as jc
from jaxcal.examples import Plots
from jaxcal.examples.density_prediction import ERRORS, X, calibrations, cubic

Y = np.sin(X) + ERRORS


def excess_risk(theta: Any) -> float:
    """E (sin X - cubic(X, theta))^2 for a standard normal X, by Gauss-Hermite quadrature."""
    x: Any
    x, weights = np.polynomial.hermite_e.hermegauss(40)
    return float(np.average((np.sin(x) - cubic(x, theta)) ** 2, weights=weights))


def plot(results: dict[str, jc.Calibration]) -> Any:
    from matplotlib import pyplot

    x: Any = np.linspace(-3, 3, 200)
    figure, axes = pyplot.subplots(layout="constrained")
    axes.plot(X, Y, ".", color="0.4", label="data")
    axes.plot(x, np.sin(x), "k--", label="truth")
    for name, result in results.items():
        axes.plot(x, cubic(x, result.theta), label=name)
    axes.set(xlabel="x", ylabel="E[Y | X = x]", ylim=(-4, 4))
    axes.legend()
    return figure


def main() -> Plots:
    results = calibrations(Y)
    comparison = jc.compare(**results)
    print(comparison)
    print("\nOne sample is noisy, and Mean's result depends wholly on its start.")
    print("Excess regression risk against the truth (no cubic has less than 0.0031)")
    for name, result in results.items():
        print(f"{name:<12}{excess_risk(result.theta):.3f}  at theta = {result.theta.round(2)}")
    return {
        "conditional_expectation": lambda: plot(results),
        "conditional_expectation_risks": comparison.plot,
    }
