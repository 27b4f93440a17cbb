"""Correct digits on ill-conditioned fits, against 50-digit arithmetic. No data file is needed."""

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxcal as jc
from tests.nist import digits

pytestmark = pytest.mark.usefixtures("optimised")


def arrhenius(x, b, exp=jnp.exp):
    return b[0] * exp(b[1] / (x + b[2]))


def two_decays(x, b, exp=jnp.exp):
    return b[0] + b[1] * exp(-b[2] * x) + b[3] * exp(-b[4] * x)


def rational(x, b, exp=None):
    return (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2)


# The model, the range of x, the truth, the noise and the start
PROBLEMS = {
    "arrhenius": (arrhenius, (40, 130), [4e-3, 6e3, 330], 3.0, [0.1, 3e3, 200]),
    "two decays": (
        two_decays,
        (0, 300),
        [0.4, 2, 0.012, -1.5, 0.023],
        1e-3,
        [1, 1, 5e-3, -1, 0.05],
    ),
    "rational": (rational, (10, 400), [1.5, -0.1, 3e-3, -2e-3, 2e-5], 0.2, [1, 0, 1e-3, 0, 1e-5]),
}


def exact_fit(model, x, y, start):
    """The least-squares estimate and its errors, by Gauss–Newton at mpmath's precision."""

    def curve(*b):
        return [model(mpmath.mpf(value), b, mpmath.exp) for value in x]

    b = mpmath.matrix(start)
    for _ in range(15):
        rows, residuals = mpmath.jacobian(curve, b), mpmath.matrix(y) - mpmath.matrix(curve(*b))
        inverse = (rows.T * rows) ** -1
        step = inverse * rows.T * residuals
        b += step
    assert max(abs(change / value) for change, value in zip(step, b, strict=True)) < 1e-13
    variance = mpmath.norm(residuals) ** 2 / (len(x) - len(b))
    errors = [mpmath.sqrt(variance * inverse[j, j]) for j in range(len(b))]
    return np.array(list(b), float), np.array(errors, float)


@pytest.mark.parametrize("name", PROBLEMS)
def test_estimates_have_eight_digits_and_errors_six(name):
    model, span, truth, noise, start = PROBLEMS[name]
    x = np.linspace(*span, 30)
    y = model(x, truth, np.exp) + np.random.default_rng(0).normal(0, noise, 30)
    fit = jc.fit(lambda x, b: model(x, b), x, y, start)
    with mpmath.workdps(50):
        theta, stderr = exact_fit(model, x.tolist(), y.tolist(), fit.theta.tolist())
    assert digits(fit.theta, theta) >= 8
    assert digits(fit.stderr, stderr) >= 6
