"""The decay fit that most least-squares tests vary. Equal models on equal shapes compile once."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose


def wiggle(n):
    """Noise that needs no seed."""
    return ((7 * np.arange(n) + 3) % 11 - 5) / 5


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def numpy_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def jacobian(x, a, k, c):
    return np.column_stack([np.exp(-k * x), -a * x * np.exp(-k * x), np.ones_like(x)])


X = np.linspace(0, 4, 25)
Y = numpy_decay(X, 2.5, 1.3, 0.5) + 0.02 * wiggle(25)
START = (1.0, 1.0, 0.0)
THETA = np.array([2.5029324409, 1.3023761081, 0.5008540933])
STDERR = np.array([0.0104433409, 0.0121635771, 0.0049057202])
SIGMA = 0.0134381167
DESIGN = np.vander(X, 3, increasing=True)


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


def assert_base(fit, units=1.0):
    assert_allclose(fit.theta / units, THETA, rtol=1e-9)
    assert_allclose(fit.stderr / np.abs(units), STDERR, rtol=2e-8)


def assert_same(fit, other, rtol=1e-8):
    assert_allclose(fit.theta, other.theta, rtol=rtol)
    assert_allclose(fit.stderr, other.stderr, rtol=rtol)
    assert fit.dof == other.dof


def assert_optimal(fit, keep=slice(None), y=Y, weights=1.0):
    """`fit` solves the weighted normal equations on the kept rows, and has their covariance."""
    root = np.sqrt(np.broadcast_to(weights, X.shape)[keep])
    rows = jacobian(X[keep], *fit.theta) * root[:, None]
    residuals = (y[keep] - numpy_decay(X[keep], *fit.theta)) * root
    cov = np.linalg.inv(rows.T @ rows) * (residuals @ residuals) / (len(rows) - 3)
    assert_allclose(np.linalg.lstsq(rows, residuals)[0] / fit.stderr, 0, atol=1e-7)
    assert_allclose(fit.cov, cov, rtol=1e-7)
    assert fit.dof == len(rows) - 3
