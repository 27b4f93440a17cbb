"""The density of Y = sin X + 0.01 e, predicted by a cubic under three contrasts.

Regression sees each observation's X. LogDensity never does, and can still come close.
"""

import warnings
from typing import Any

import numpy as np
from jax import Array
from scipy import stats

import jaxcal as jc
from jaxcal.examples import Plots

NOISE = 0.01
X, ERRORS = np.random.default_rng(0).normal(size=(2, 50))
Y = np.sin(X) + NOISE * ERRORS
GRID = np.linspace(-3, 3, 1201)


def cubic(x: Array, theta: Array) -> Array:
    return theta[0] + theta[1] * x + theta[2] * x**3


def calibrations(y: np.ndarray) -> dict[str, jc.Calibration]:
    contrasts = {
        "Regression": jc.contrasts.Regression(X),
        "Mean": jc.contrasts.Mean(),
        "LogDensity": jc.contrasts.LogDensity(),
    }
    with warnings.catch_warnings():
        # One mean cannot determine three parameters, as the report shows.
        warnings.simplefilter("ignore", jc.IdentifiabilityWarning)
        return {
            name: jc.calibrate(cubic, y, [0, 1, 0], inputs=stats.norm(), m=1000, contrast=contrast)
            for name, contrast in contrasts.items()
        }


def true_density(y: np.ndarray, noise: float) -> np.ndarray:
    """The density of sin X + noise * e, by quadrature over X."""
    x, step = np.linspace(-5, 5, 2001, retstep=True)
    return stats.norm.pdf(y[:, None], np.sin(x), noise) @ stats.norm.pdf(x) * step


def plot(curves: dict[str, np.ndarray], truth: np.ndarray) -> Any:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(layout="constrained")
    axes.fill_between(GRID, truth, color="0.85", label="truth")
    for name, density in curves.items():
        axes.plot(GRID, density, label=name)
    axes.set(xlabel="y", ylabel="density", xlim=(-2, 2), ylim=(0, 1.5))
    axes.legend()
    return figure


def main() -> Plots:
    results = calibrations(Y)
    print(*results.values(), sep="\n\n")
    truth = true_density(GRID, NOISE)
    curves = {name: result.density(GRID) for name, result in results.items()}
    print("\nL1 error of the predicted density")
    for name, density in curves.items():
        # Both densities integrate to 1, so this counts what lies beyond the grid too.
        print(f"{name:<12}{2 - 2 * np.trapezoid(np.minimum(density, truth), GRID):.2f}")
    return {"density_prediction": lambda: plot(curves, truth)}
