"""The estimate converges as n and m grow, with an error like sqrt(1/n + c/m).

Rachdi, Fort and Klein (2013) prove that it converges. Here a grid of studies shows how fast, for a
lognormal simulator under three contrasts, and whether the intervals cover on the way. The
draws are independent, as in their proof: the default Sobol points would leave no c/m to see.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.examples import Plots

TRUTH = np.array([0.3, 0.5])
SMALL = {"n": [250, 1000], "m": [1000, 2000, 4000, 16_000], "replications": 300}
LARGE = {"n": [1000, 10_000], "m": [10_000, 30_000, 100_000, 10**6], "replications": 2000}


def lognormal(x: Array, mu: Array, sigma: Array) -> Array:
    return jnp.exp(mu + sigma * x)


def log_moments(y: Array) -> Array:
    return jnp.array([jnp.log(y), jnp.log(y) ** 2])


CONTRASTS = {
    "LogDensity": jc.contrasts.LogDensity(),
    "L2Density": jc.contrasts.L2Density(),
    "Moments": jc.contrasts.Moments(log_moments),  # here, as precise as maximum likelihood
}


def estimate(sizes: dict[str, Any] = SMALL) -> jc.StudyGrid:
    return jc.study_grid(
        jc.study_calibration,
        lognormal,
        TRUTH,
        inputs=stats.norm(),
        draws="random",
        replications=sizes["replications"],
        vary={"contrast": CONTRASTS, "n": sizes["n"], "m": sizes["m"]},
    )


def summary(grid: jc.StudyGrid, contrast: str) -> np.ndarray:
    """The rows n, m, RMSE and coverage, with a column for each cell, over both parameters."""
    return np.transpose(
        [
            (n, m, np.sqrt(np.mean(study.rmse**2)), np.mean(study.coverage))
            for (name, n, m), study in grid.cells.items()
            if name == contrast
        ]
    )


def law(n: Any, m: Any, scale: float, c: float) -> Any:
    return scale * np.sqrt(1 / n + c / m)


def fitted_law(grid: jc.StudyGrid, contrast: str) -> tuple[float, float]:
    """The `scale` and `c` that best give the cells' errors, in proportion."""
    n, m, rmse, _ = summary(grid, contrast)
    (scale_squared, product), _ = optimize.nnls(
        np.column_stack([1 / n, 1 / m]) / rmse[:, None] ** 2, np.ones(len(n))
    )
    return np.sqrt(scale_squared), product / scale_squared


def plot(grid: jc.StudyGrid) -> Any:
    from matplotlib import pyplot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    draws = np.geomspace(min(grid.labels["m"]) / 1.5, max(grid.labels["m"]) * 1.5)
    for i, contrast in enumerate(CONTRASTS):
        n, m, rmse, coverage = summary(grid, contrast)
        scale, c = fitted_law(grid, contrast)
        left.plot([], [], f"C{i}", label=f"{contrast}: {scale:.2f} sqrt(1/n + {c:.1f}/m)")
        for size, marker in zip(grid.labels["n"], "os^", strict=False):
            own, shown = n == size, {"label": f"n = {size:,}"} if i == 0 else {}
            left.loglog(draws, law(size, draws, scale, c), f"C{i}", linewidth=1)
            left.plot(m[own], rmse[own], f"C{i}{marker}")
            right.semilogx(m[own] * 1.08 ** (i - 1), coverage[own], f"C{i}{marker}", **shown)
    margin = 2 * np.sqrt(0.95 * 0.05 / len(next(iter(grid))))
    right.axhspan(0.95 - margin, 0.95 + margin, color="0.9", label="95% ± 2 Monte Carlo errors")
    left.set(xlabel="draws, m", ylabel="RMSE")
    right.set(xlabel="draws, m", ylabel="coverage of 95% intervals", ylim=(0.85, 1))
    left.legend(fontsize="small")
    right.legend(fontsize="small", loc="lower right")
    return figure


def main(large: bool = False) -> Plots:
    grid = estimate(LARGE if large else SMALL)
    print(grid, end="\n\n")
    for contrast in CONTRASTS:
        scale, c = fitted_law(grid, contrast)
        print(f"{contrast:<12}RMSE = {scale:.2f} sqrt(1/n + {c:.1f}/m)")
    return {"consistency": lambda: plot(grid)}
