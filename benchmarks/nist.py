"""Correct digits on NIST's 54 nonlinear runs, for jaxcal and its peers with their defaults.

Run from the project's root: python -m benchmarks.nist

Each cell has the digits of the worst parameter, then those of the worst standard error; a run that
raises has none. Optimistix reports no errors and has no default tolerances, so it gets double
precision and tolerances of 1e-8.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
from scipy import optimize

import jaxcal as jc
from tests import nist


def with_jaxcal(model, x, y, start):
    fit = jc.fit(model, x, y, start)
    return fit.theta, fit.stderr


def with_scipy(model, x, y, start):
    theta, cov = optimize.curve_fit(lambda x, *b: model(x, np.array(b)), x, y, start)
    return theta, np.sqrt(np.diag(cov))


def with_lmfit(model, x, y, start):
    parameters = lmfit.create_params(**{f"b{i}": value for i, value in enumerate(start)})
    result = lmfit.minimize(lambda p: model(x, np.array(p)) - y, parameters)
    return np.array([(p.value, p.stderr) for p in result.params.values()], float).T


def with_optimistix(model, x, y, start):
    with jax.enable_x64(True):
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        data = jnp.array(x), jnp.array(y)
        solution = optimistix.least_squares(
            Residuals(model), solver, jnp.array(start), data, throw=False
        )
        if solution.result != optimistix.RESULTS.successful:
            raise RuntimeError(optimistix.RESULTS[solution.result])
        return np.array(solution.value), np.nan


class Residuals(NamedTuple):
    """Equal for equal models, so that the second start compiles nothing."""

    model: Callable

    def __call__(self, theta, data):
        return self.model(data[0], theta) - data[1]


TOOLS = {
    "jaxcal": (with_jaxcal, nist.models(jnp)),
    "SciPy": (with_scipy, nist.models(np)),
    "lmfit": (with_lmfit, nist.models(np)),
    "Optimistix": (with_optimistix, nist.models(jnp)),
}


def correct_digits(tool, name, problem, start):
    solve, models = TOOLS[tool]
    try:
        theta, stderr = solve(models[name], problem.x, problem.y, start)
    except (RuntimeError, ValueError):
        return 0.0, 0.0
    return max(0.0, nist.digits(theta, problem.theta)), max(
        0.0, nist.digits(stderr, problem.stderr)
    )


def show(label, cells):
    print(f"{label:<28}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


def main():
    warnings.simplefilter("ignore")
    show("Problem and start", TOOLS)
    rows = []
    for name in nist.models():
        problem = nist.nonlinear(name)
        for number, start in enumerate(problem.starts, 1):
            rows.append([correct_digits(tool, name, problem, start) for tool in TOOLS])
            show(f"{name} {number}", (f"{theta:4.1f} {stderr:4.1f}" for theta, stderr in rows[-1]))
    digits = np.array(rows)
    print(f"\nRuns, of {len(rows)}, with at least")
    for least in (4, 6, 8):
        show(f"{least} digits in the parameters", (digits[..., 0] >= least).sum(axis=0))
    show("6 digits in the errors", (digits[..., 1] >= 6).sum(axis=0))


if __name__ == "__main__":
    main()
