"""NIST's certified regressions, with default settings."""

import mpmath
import numpy as np
import pytest

import jaxcal as jc
from tests import nist

pytestmark = [pytest.mark.usefixtures("optimised"), pytest.mark.usefixtures("data")]
MODELS = nist.models()


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", MODELS)
def test_nonlinear_problems_reach_the_certified_values(name, start):
    problem = nist.nonlinear(name)
    fit = jc.fit(MODELS[name], problem.x, problem.y, problem.starts[start])
    assert nist.digits(fit.theta, problem.theta) >= 8
    if name == "Lanczos1":
        # Its residuals are 1e-13 of y, so float64 leaves three digits of sigma: see below.
        certified_sigma = 8.9156129349e-14
        assert nist.digits(fit.stderr / fit.sigma, problem.stderr / certified_sigma) >= 6
        rounding = np.finfo(float).eps * np.sqrt(np.mean(problem.y**2))
        assert abs(fit.sigma - certified_sigma) < rounding
    else:
        assert nist.digits(fit.stderr, problem.stderr) >= 6


def exact_lanczos_errors(x, y, start):
    """The standard errors at the least-squares solution, by Gauss–Newton at mpmath's precision."""
    b = mpmath.matrix(start)
    for _ in range(6):
        rows, residuals = mpmath.matrix(len(x), 6), mpmath.matrix(y)
        for i, t in enumerate(x):
            for j in (0, 2, 4):
                term = mpmath.exp(-b[j + 1] * t)
                rows[i, j], rows[i, j + 1] = term, -t * b[j] * term
                residuals[i] -= b[j] * term
        inverse = (rows.T * rows) ** -1
        b += inverse * rows.T * residuals
    variance = mpmath.norm(residuals) ** 2 / (len(x) - 6)
    return np.array([float(mpmath.sqrt(variance * inverse[j, j])) for j in range(6)])


def test_rounding_lanczos1_to_float64_puts_six_digits_of_its_errors_out_of_reach():
    problem = nist.nonlinear("Lanczos1")
    columns = problem.x.tolist(), problem.y.tolist()
    with mpmath.workdps(60):
        printed, rounded = (
            exact_lanczos_errors(
                *([mpmath.mpf(read(value)) for value in column] for column in columns),
                problem.theta.tolist(),
            )
            for read in (repr, float)
        )
    assert nist.digits(printed, problem.stderr) >= 10
    assert nist.digits(rounded, problem.stderr) < 4


@pytest.mark.parametrize("name", nist.LINEAR)
def test_linear_problems_reach_the_certified_values_at_full_rank(name):
    problem = nist.linear(name)
    fit = jc.fit_linear(problem.x, problem.y)
    wanted = 7 if name == "Filip" else 9
    assert fit.dof == len(problem.y) - len(problem.theta)
    assert nist.digits(fit.theta, problem.theta) >= wanted
    assert nist.digits(fit.stderr, problem.stderr) >= wanted
