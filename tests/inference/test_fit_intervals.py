"""Profile and bootstrap intervals of fits, and functions of their parameters."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from tests.base_fit import DESIGN, START, X, Y, changed, decay, jacobian


@pytest.fixture(scope="module")
def base():
    return jc.fit(decay, X, Y, START)


def test_puromycin_has_the_textbook_estimates_and_profile_intervals(data):
    rows = pd.read_csv(data / "puromycin.csv").query("state == 'treated'")
    fit = jc.fit(lambda c, Vm, K: Vm * c / (K + c), rows["conc"], rows["rate"], (200, 0.1))
    assert_allclose(fit.theta, [212.68374, 0.06412128], rtol=1e-7)
    assert_allclose(fit.stderr, [6.947155, 0.00828095], rtol=1e-6)
    top, half = np.transpose(fit.interval(method="profile"))
    assert_allclose(top, [197.302, 229.289], atol=1e-3)
    assert_allclose(half, [0.046920, 0.086157], atol=1e-6)


def test_an_open_profile_has_an_infinite_limit(data):
    rows = pd.read_csv(data / "bod.csv")
    fit = jc.fit(lambda t, A, k: A * (1 - jnp.exp(-k * t)), rows["time"], rows["demand"], (20, 0.5))
    assert fit.interval(0.99, "profile")[1].tolist() == [np.inf, np.inf]
    assert_allclose(np.array(fit.interval(0.95, "profile"))[:, 1], [0.13140, 1.80817], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.1 + X}])
def test_the_profile_of_a_linear_model_is_its_wald_interval(options):
    fit = jc.fit_linear(DESIGN, Y, **options)
    assert_allclose(fit.interval(0.9, "profile"), fit.interval(0.9), rtol=1e-6)
    for i, (values, heights) in enumerate(fit.profile().values()):
        assert_allclose(heights, np.abs(values - fit.theta[i]) / fit.stderr[i], atol=1e-5)


def test_a_robust_profile_is_near_its_wald_interval():
    fit = jc.fit(decay, X, changed(Y, 9, 5), START, loss="huber")
    assert_allclose(
        (np.array(fit.interval(method="profile")) - fit.interval()) / fit.stderr, 0, atol=0.3
    )


# A 2.5% quantile of 4,000 values of t has a standard error of 0.05.
BOOTSTRAP = {"method": "bootstrap", "replications": 4000}


def test_the_bootstrap_of_a_nearly_linear_fit_agrees_with_wald(base):
    shifts = (np.array(base.interval(**BOOTSTRAP)) - base.interval()) / base.stderr
    assert_allclose(shifts, 0, atol=0.2)


def test_the_bootstrap_gives_each_observation_its_own_noise_and_skips_gaps():
    y, weights = changed(Y, 7, np.nan), np.exp(2 * X)
    fit = jc.fit_linear(DESIGN, y, weights=weights, nan_policy="omit")
    mean = fit.predict(DESIGN[::12])
    band = fit.predict(DESIGN[::12], **BOOTSTRAP)
    assert_allclose((band.high - band.low) / (mean.high - mean.low), 1, atol=0.1)


def test_the_bootstrap_follows_its_seed(base):
    first, again, other = (base.interval(**BOOTSTRAP, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_derive_follows_the_delta_method(base):
    half_life = base.derive(lambda p: jnp.log(2) / p[1], level=0.9)
    value = np.log(2) / base.theta[1]
    stderr = value * base.stderr[1] / base.theta[1]
    assert_allclose([half_life.value, half_life.stderr], [value, stderr], rtol=1e-12)
    assert_allclose(
        [half_life.low, half_life.high], stats.t.interval(0.9, 22, value, stderr), 1e-12
    )


def test_predict_follows_the_delta_method(base):
    x = np.array([0.3, 9.0])
    rows = jacobian(x, *base.theta)
    variance = np.diag(rows @ base.cov @ rows.T)
    assert_allclose(base.predict(x).stderr ** 2, variance, rtol=1e-10)
    assert_allclose(base.predict(x, noise=True).stderr ** 2, variance + base.sigma**2, rtol=1e-10)
    assert_allclose(base.predict(x, noise=0.5).stderr ** 2, variance + 0.25, rtol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "level must lie between 0 and 1"),
        ({"method": "exact"}, "method must be one of"),
        ({"method": "bootstrap", "replications": 5}, "replications"),
        ({"method": "bootstrap", "replications": 10**9}, "replications"),
        ({"level": 0.9999, **BOOTSTRAP}, "needs at least"),
    ],
)
def test_bad_requests_for_intervals_are_explained(base, options, message):
    with pytest.raises(ValueError, match=message):
        base.interval(**options)
