"""Black boxes whose output is rounded, or whose parameters lie far from zero."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcal as jc
from jaxcal.core.differences import Differences, Smoothness, axes_of
from tests.base_fit import wiggle

SPAN = np.linspace(0, 1, 200)
ROUNDINGS = {
    "none": lambda values: values,
    "float32": np.float32,
    "six digits": lambda values: np.array([float(f"{v:.6g}") for v in values]),
    "six decimals": lambda values: np.round(values, 6),
    "float32 in other units": lambda values: np.float32(values / 1.7).astype(float) * 1.7,
}


def peak(x, a, m, w):
    return a * np.exp(-(((x - m) / w) ** 2) / 2)


def peak_slopes(x, a, m, w):
    u, values = (x - m) / w, peak(x, a, m, w)
    return np.array([values / a, values * u / w, values * u**2 / w])


BOX = jc.black_box(lambda x, p: BOX.behaviour(x, p))


def fit_as_black_box(function, x, y, start):
    """All through one black box, so one compilation."""
    BOX.behaviour = function
    return jc.fit(BOX, x, y, start)


@pytest.mark.parametrize("rounding", ["none", "float32", "six digits"])
@pytest.mark.parametrize(("origin", "length"), [(2459000, 1), (1.7e9, 0.01)])
def test_a_peak_far_from_zero_gives_the_fit_that_scipy_finds_near_zero(rounding, origin, length):
    x, shift = origin + length * SPAN, np.array([0, origin, 0])
    truth = np.array([2, 0.5 * length, 0.05 * length])
    y = peak(x - origin, *truth) + 0.05 * wiggle(200)
    theta, cov = optimize.curve_fit(peak, x - origin, y, truth, xtol=1e-14, ftol=1e-14)
    errors = np.sqrt(np.diag(cov))
    start = shift + np.array([1, 0.47 * length, 0.07 * length])
    fit = fit_as_black_box(lambda x, p: ROUNDINGS[rounding](peak(x, *p)), x, y, start)
    # At 1.7e9, floats lie a tenth of the position's error apart.
    assert np.all(np.abs(fit.theta - shift - theta) <= 0.01 * errors + np.spacing(fit.theta))
    assert_allclose(fit.stderr, errors, rtol=2e-3)


def differences(function, theta, bounds=None):
    """With no inputs from which to guess a scale."""
    theta = np.array(theta, float)
    axes = axes_of(theta, range(len(theta)), bounds, [])
    return Differences(lambda point: function(*point), theta, axes).take(Smoothness(), True)


def assert_slopes(found, wanted, allowed=2e-3):
    misses = np.linalg.norm(found.columns - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert misses.max() < allowed


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("origin", "length"), [(0, 1), (-5e4, 1e-3), (2459000, 1), (1.7e9, 0.01)])
def test_steps_are_found_for_peaks_and_waves_anywhere(rounding, origin, length):
    x, rounded = origin + length * SPAN, ROUNDINGS[rounding]
    theta = 2, origin + 0.5 * length, 0.05 * length
    assert_slopes(differences(lambda *p: rounded(peak(x, *p)), theta), peak_slopes(x, *theta))
    for rate in np.linspace(5, 50, 20) / length:
        found = differences(lambda m, rate=rate: rounded(np.sin(rate * (x - m))), theta[1:2])
        assert_slopes(found, -rate * np.cos(rate * (x - theta[1]))[None])


@pytest.mark.parametrize(("text", "allowed"), [(".3g", 0.03), (".2f", 0.05), (".4g", 3e-3)])
@pytest.mark.parametrize(("origin", "length"), [(0, 1), (1.7e9, 0.01)])
def test_slopes_of_a_few_digits_are_smoothed(text, allowed, origin, length):
    def printed(values):
        return np.array([float(format(value, text)) for value in values])

    x, theta = origin + length * SPAN, (2, origin + 0.5 * length, 0.05 * length)
    found = differences(lambda *p: printed(peak(x, *p)), theta)
    assert_slopes(found, peak_slopes(x, *theta), allowed)
    for rate in np.linspace(5, 120, 8) / length:
        found = differences(lambda m, rate=rate: printed(2 * np.sin(rate * (x - m))), theta[1:2])
        assert_slopes(found, -2 * rate * np.cos(rate * (x - theta[1]))[None], allowed)


def test_a_faint_peak_is_not_lost_beside_a_large_slope():
    x, theta = 2459000 + SPAN, (2, 2459000.5, 0.05)
    assert_slopes(differences(lambda *p: 1e6 * SPAN + peak(x, *p), theta), peak_slopes(x, *theta))


def test_central_steps_stay_inside_the_bounds_and_the_domain():
    theta, low, high = (2, 0.5, 0.05), np.array([2, 0, 0]), np.array([3, 0.5, 1])

    def fenced(*point):
        assert np.all((low <= point) & (point <= high))
        return np.float32(peak(SPAN, *point)) * (1 if point[2] <= 0.05 else np.nan)

    found = differences(fenced, theta, (low, high))
    assert_slopes(found, peak_slopes(SPAN, *theta))
    assert found.resolution() == 1e-7


@pytest.mark.parametrize(
    ("function", "least", "most"),
    [
        (lambda a, b: a + b * np.arange(200.0), 1e-14, 1e-14),  # round numbers by chance
        (lambda a, b: ROUNDINGS["six digits"](a + b * SPAN) * np.pi, 1e-6, 1e-5),
        (lambda a, b: np.exp(float(np.float32(a)) + float(np.float32(b)) * SPAN), 1e-8, 1e-7),
    ],
)
def test_noise_is_measured_where_the_digits_mislead(function, least, most):
    assert least <= differences(function, (1, 1)).resolution() <= most


def test_three_digits_determine_a_parabola():
    y = np.polyval([-1, 3, 2], SPAN) + 0.1 * wiggle(200)
    theta, cov = np.polyfit(SPAN, y, 2, cov=True)
    fit = fit_as_black_box(lambda x, p: np.round(np.polyval(p, x), 2), SPAN, y, [1, 1, 1])
    errors = np.sqrt(np.diag(cov))
    # The rounding is a twentieth of the noise, and moves the estimate by about that many errors.
    assert_allclose((fit.theta - theta) / errors, 0, atol=0.2)
    assert_allclose(fit.stderr, errors, rtol=0.03)
