"""Predictions at other parameters and from more draws, and their gradients."""

import functools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, Mean, Moments, Quantile
from jaxcal.runtime import programs
from tests.simulation import base

calibration = functools.cache(base.calibrate)


def differences(function, theta, step):
    moves = step * np.eye(len(theta))
    slopes = [(function(theta + move) - function(theta - move)) / (2 * step) for move in moves]
    return np.stack(slopes, axis=-1)


@pytest.mark.parametrize("quantity", [Exceedance([0.0, 3.0]), Quantile(0.9)], ids=repr)
def test_the_gradient_follows_predictions_at_other_parameters(quantity):
    cal = calibration()
    at_estimate = cal.predict(quantity, theta=cal.theta)
    slopes = differences(lambda theta: cal.predict(quantity, theta=theta).value, cal.theta, 0.1)
    assert_allclose(at_estimate.gradient, slopes, rtol=0.05)


def test_given_parameters_leave_only_the_noise_of_the_draws():
    cal = calibration()
    usual = cal.predict(Quantile(0.9))
    given = cal.predict(Quantile(0.9), theta=cal.theta)
    assert_allclose([given.value, *given.gradient], [usual.value, *usual.gradient])
    assert_allclose(usual.stderr, np.sqrt(usual.gradient @ cal.cov @ usual.gradient), rtol=0.02)
    assert 0 < given.stderr < usual.stderr / 5
    other = cal.predict(Quantile(0.9), theta=[5, 3])
    assert abs(other.value - stats.norm(5, 3).ppf(0.9)) < 4 * other.stderr


def test_a_prediction_from_a_sample_of_another_size_compiles_nothing():
    calibration().predict(Quantile(0.9))
    compiled = set(programs._programs)
    base.calibrate(base.Y[1:-1]).predict(Quantile(0.8))
    assert set(programs._programs) == compiled


def test_the_draws_noise_cancels_in_a_mean_that_they_were_fitted_to():
    draws = np.random.default_rng(0).normal(size=base.N)
    cal = base.calibrate(inputs=draws)
    mean = cal.predict(Mean())
    # Were the noise in the estimate and that in the mean independent, they would triple the variance.
    assert_allclose(mean.stderr, base.Y.std() / base.N**0.5, rtol=0.15)
    in_one_program = cal.predict(Moments(lambda y: y))
    assert_allclose([mean.value, mean.stderr], [in_one_program.value, in_one_program.stderr])


def test_derivatives_that_are_nan_only_under_at_are_patched():
    def simulator(x, theta):
        return theta[0] + theta[1] * x["z"] + jnp.sqrt(theta[1] ** 2 * x["u"]) / 10

    cal = base.calibrate(simulator=simulator, inputs={"z": stats.norm(), "u": stats.uniform(1)})
    found = cal.predict(Quantile(0.9), at={"u": 0})
    assert_allclose(found.gradient, [1, stats.norm.ppf(0.9)], rtol=0.01)


def test_more_draws_lower_the_noise():
    cal = calibration()
    few, many = (cal.predict(Mean(), m=m, theta=[5, 3]) for m in (500, 500_000))
    assert many.stderr < few.stderr / 20
    assert abs(many.value - 5) < 4 * many.stderr


def test_simulate_takes_other_parameters():
    cal = calibration()
    standard = (cal.simulate(50) - cal.theta[0]) / cal.theta[1]
    assert_allclose(cal.simulate(50, theta=(5, 3)), 5 + 3 * standard)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"theta": [1, 2, 3]}, "theta has the parameters"),
        ({"theta": [1, np.nan]}, "theta is not finite"),
        ({"theta": [1, 2], "method": "bootstrap"}, "bootstrap.*theta="),
        ({"m": 0}, "m must"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        calibration().predict(Mean(), **options)


def test_the_gradient_of_a_fit_is_shaped_like_start_and_is_saved(tmp_path):
    t = np.linspace(0, 3, 12)
    y = 2 * np.exp(-0.5 * t) + 0.01 * np.cos(9 * t)
    start = {"k": 1.0, "a": 1.0, "c": 0.0}
    fit = jc.fit(lambda t, a, k, c: a * jnp.exp(-k * t) + c, t, y, start, fixed=["c"])
    a, k = fit.theta["a"], fit.theta["k"]
    band = fit.predict(t)
    band.save(tmp_path / "band")
    for found in (band, jc.load(tmp_path / "band"), pickle.loads(pickle.dumps(band))):
        assert list(found.gradient) == ["k", "a", "c"]
        assert_allclose(found.gradient["a"], np.exp(-k * t))
        assert_allclose(found.gradient["k"], -a * t * np.exp(-k * t))
        assert_array_equal(found.gradient["c"], np.zeros(12))
    complex_ratio = fit.derive(lambda a, k: a / k + 1j * k)
    assert_allclose(complex_ratio.gradient["k"], -a / k**2 + 1j)
