"""Rounded data: telling them, and matching them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, LogDensity, Mean, Moments, Quantile, Regression
from jaxcal.simulation.check import check_fit
from jaxcal.simulation.resolution import read_steps
from tests.simulation.base import GRID, N, Y, calibrate, location_scale

TRUTH = np.array([0.3, 0.7])
ROUNDED = np.round(stats.norm(*TRUTH).ppf(GRID))
DRAWS = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)


@pytest.fixture(scope="module")
def cal():
    return calibrate(ROUNDED)


@pytest.mark.parametrize(
    ("y", "step"),
    [
        (ROUNDED, 1),
        (0.25 + ROUNDED / 2, 0.5),
        (1e9 + 20 * ROUNDED, 20),
        ((7 + ROUNDED / 10).astype("float32"), 0.1),
        (np.round(ROUNDED / 3, 4), 1 / 3),
        (np.array([0, 2, 2, 5, 7, 10]), 1),
        (np.round(Y, 1), None),  # too fine
        (np.arange(5), None),  # no ties
        (ROUNDED > 0, None),  # two values
        (np.maximum(Y, 0), None),  # ties, but no lattice
    ],
)
def test_a_coarse_lattice_with_ties_is_recognised(y, step):
    found = read_steps(None, LogDensity(), y.astype(float)[:, None])
    assert found is None if step is None else found == pytest.approx([step], rel=1e-3)


def test_each_output_has_its_own_step_and_only_a_density_reads_it():
    y = np.column_stack([Y, ROUNDED])
    assert_array_equal(read_steps(None, LogDensity(), y), [0, 1])
    assert read_steps(None, Mean(), y) is None
    assert read_steps(0, LogDensity(), y) is None


def test_under_conditions_the_step_is_judged_beside_the_noise():
    group = np.arange(N) % 4
    y = (np.random.default_rng(0).permutation(ROUNDED) + 50 * group)[:, None]
    assert read_steps(None, LogDensity(), y) is None
    assert read_steps(None, LogDensity(), y, group) == [1]


def test_rounded_data_give_the_estimate_of_their_own_likelihood(cal):
    def misfit(theta):
        law = stats.norm(*theta)
        return -np.log(law.cdf(ROUNDED + 0.5) - law.cdf(ROUNDED - 0.5)).sum()

    best = optimize.minimize(misfit, TRUTH).x
    hessian = optimize.approx_fprime(best, lambda t: optimize.approx_fprime(t, misfit, 1e-6), 1e-4)
    assert_allclose(cal.theta, best, atol=0.01)
    # Few draws lie at the outermost boundaries, so the scale's error varies by 3% with the seed.
    errors = np.mean([calibrate(ROUNDED, seed=seed).stderr for seed in range(20)], axis=0)
    assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(hessian))), rtol=0.05)
    assert cal.resolution == 1
    assert cal.check.passed
    assert "matched as rounded" in str(cal)
    assert len(np.unique(cal.simulate(5000))) == 5000


def test_a_resolution_of_zero_takes_the_data_as_exact():
    with pytest.warns(jc.MisfitWarning):
        exact = calibrate(ROUNDED, resolution=0)
    assert exact.theta[1] == pytest.approx(ROUNDED.std(), abs=0.02)
    assert exact.resolution == 0
    assert "rounded" not in str(exact)


def test_a_file_keeps_the_resolution(cal, tmp_path):
    cal.save(tmp_path / "rounded")
    loaded = jc.load(tmp_path / "rounded")
    assert loaded.resolution == 1
    assert str(loaded) == str(cal)


@pytest.mark.parametrize("contrast", [Exceedance([0, 0.7]), Quantile([0.1, 0.6])], ids=repr)
def test_thresholds_and_quantiles_are_matched_at_the_boundaries_of_classes(contrast):
    risk = jc.objective(location_scale, ROUNDED, inputs=DRAWS, contrast=contrast, resolution=1)
    low, high = stats.norm.ppf([np.mean(ROUNDED < 0), np.mean(ROUNDED < 1)])
    exact = np.array([-0.5 * (high + low), 1]) / (high - low)
    slopes = np.array(jax.jit(jax.vmap(jax.grad(risk)))(np.array([exact, exact + 0.05])))
    miss = 0.05 * np.linalg.norm(slopes[0]) / np.linalg.norm(slopes[1])
    assert miss < TRUTH[1] / np.sqrt(len(DRAWS))  # the error of as many random draws


def test_several_outputs_are_each_rounded_to_their_own_step():
    def simulator(x, shift):
        return shift + x

    def features(y):
        return jnp.array([y[0] ** 2 * y[1], y[0] * y[2] ** 2]).sum()

    steps = np.array([1, 0, 2])
    draws = np.random.default_rng(0).normal(size=(20_000, 1)) * [0.7, 1, 1.5]
    rounded = np.where(steps, np.round((draws + 1) / np.maximum(steps, 1)) * steps, draws + 1)
    values, unrounded = (
        np.array(jax.jit(jax.vmap(features))(part)) for part in (rounded, draws + 1)
    )
    options = {"inputs": draws, "contrast": Moments(features), "resolution": steps}
    excess = jax.jit(jc.objective(simulator, rounded, **options))(1.0) - values.var()
    assert excess < 0.05 * (values.mean() - unrounded.mean()) ** 2


def test_a_study_rounds_its_samples_and_covers():
    def scaled(x, theta):
        return theta * x

    options = {"inputs": stats.expon(), "m": 2048, "contrast": Mean(), "resolution": 4}
    study = jc.study_calibration(scaled, 2.0, n=N, replications=400, **options)
    assert abs(study.bias) < 0.2 * study.rmse
    assert 0.92 <= study.coverage <= 0.98
    # The rounded mean is 2 / sinh(2 / θ), and has this variance.
    k = np.arange(1, 50)
    variance = 16 * (2 * k - 1) @ np.exp(1 - 2 * k) - (2 / np.sinh(1)) ** 2
    slope = np.cosh(1) / np.sinh(1) ** 2
    assert study.stderr.mean() == pytest.approx(np.sqrt(variance / N) / slope, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": -1}, "must be the step"),
        ({"resolution": [1, 1]}, "y has 1"),
        ({"resolution": np.nan}, "finite"),
        ({"resolution": 0.3}, "not a whole number of such steps"),
        (
            {"resolution": 1, "contrast": Regression(Y)},
            "resolution has no meaning under Regression",
        ),
    ],
)
def test_a_bad_resolution_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        calibrate(ROUNDED, **options)


def test_the_check_allows_a_point_mass_to_miss_by_its_error_and_no_more():
    def passes(cap):
        y, outputs = np.minimum(stats.norm.ppf(GRID), 0.5), np.minimum(DRAWS, cap)
        return check_fit(y[:, None], np.zeros(N, int), outputs[None, :, None]).passed

    assert passes(0.49) and passes(0.51)
    assert not passes(0.8)


def test_a_scale_of_a_discrete_input_is_not_hidden_by_the_datas_lattice():
    law = stats.poisson(3)
    cal = calibrate(2 * law.ppf(GRID), [0, 1.5], inputs=law)
    assert cal.resolution == 0
    assert abs(cal.theta[1] - 2) < cal.stderr[1] < 1.5 * 2 / (2 * N) ** 0.5
