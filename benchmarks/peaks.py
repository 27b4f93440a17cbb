"""A Gaussian peak on an offset, as each library wants it written."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from scipy.optimize import curve_fit

import jaxcal as jc

START = [1.5, 0.0, 1.0, 0.3]


def peak(x, height, centre, width, offset):
    return height * jnp.exp(-0.5 * ((x - centre) / width) ** 2) + offset


def numpy_peak(x, height, centre, width, offset):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + offset


def numpy_jacobian(x, height, centre, width, offset):
    u = (x - centre) / width
    bell = np.exp(-0.5 * u * u)
    slope = height / width * bell * u
    return np.array([bell, slope, slope * u, np.ones_like(x)]).T


def data(count, n=64):
    """Peaks of different shapes, at a signal-to-noise ratio near 20."""
    random, x = np.random.default_rng(0), np.linspace(-5, 5, n)
    truth = random.uniform([1.5, -0.5, 0.8, 0], [2.5, 0.5, 1.4, 1], (count, 4))
    return x, numpy_peak(x, *truth.T[..., None]) + 0.1 * random.normal(size=(count, n))


def by_jaxcal(x, y, **options):
    fit = jc.fit(peak, x, y, START, **options)
    return fit.theta, fit.stderr


def by_scipy(x, y, start=START, **options):
    theta, cov = curve_fit(numpy_peak, x, y, start, jac=numpy_jacobian, **options)
    return theta, np.sqrt(np.diag(cov))


def _optimistix(x, y):
    def residuals(theta, _=None):
        return peak(x, *theta) - y

    solver = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    theta = optx.least_squares(residuals, solver, jnp.array(START), throw=False).value
    jacobian, r = jax.jacfwd(residuals)(theta), residuals(theta)
    return theta, jnp.sqrt(jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)) * (r @ r) / (len(y) - 4))


_one, _many = jax.jit(_optimistix), jax.jit(jax.vmap(_optimistix, (None, 0)))


def by_optimistix(x, y):
    with jax.enable_x64():
        return jax.device_get((_one if y.ndim == 1 else _many)(x, y))
