import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, L2Density, LogDensity, Mean, Quantile
from jaxcal.simulation.draws.randomness import check_sampler
from tests.simulation.base import GRID, N, Y, calibrate, location_scale

RANDOM = np.random.default_rng(0)
SUMS = 1e-12  # a GPU adds the same numbers in another order each time


@pytest.fixture(scope="module")
def base():
    return calibrate()


def test_base_calibration_has_the_errors_of_maximum_likelihood(base):
    np.testing.assert_allclose(base.theta, [1, 2], atol=0.03)
    np.testing.assert_allclose(base.stderr, [2 / N**0.5, 2 / (2 * N) ** 0.5], rtol=0.03)
    assert (base.simulation_share < N / 100_000).all()
    assert (base.m, base.draws) == (16_384, "sobol")
    assert base.check.passed
    assert not jax.config.jax_enable_x64


@settings(derandomize=True, deadline=None, max_examples=12)
@given(power=st.integers(-9, 9), shift=st.sampled_from([0, 1e6, -1e3]), seed=st.integers(0, 99))
def test_units_origin_and_row_order_change_nothing_else(base, power, shift, seed):
    unit = 10.0**power
    y = unit * (np.random.default_rng(seed).permutation(Y) + shift)
    moved = calibrate(y, [unit * shift, unit])
    np.testing.assert_allclose(moved.theta / unit - [shift, 0], base.theta, rtol=1e-5)
    np.testing.assert_allclose(moved.stderr / unit, base.stderr, rtol=1e-5)


@pytest.mark.parametrize("start", [(200, 1), (1, 0.001), (-1e5, 1e4)])
def test_far_start_gives_the_base_result(base, start):
    found = calibrate(start=start)
    # The scale's sign is not determined, and a start this far off may end on either side.
    wanted = base if found.theta[1] > 0 else calibrate(start=(0, -1))
    np.testing.assert_allclose(found.theta, wanted.theta, atol=1e-3 * base.stderr[1])


@pytest.mark.parametrize("held", [list, pd.Series, lambda y: y[:, None]])
def test_data_as_users_hold_it_give_the_same_result(base, held):
    np.testing.assert_allclose(calibrate(held(Y)).theta, base.theta, rtol=SUMS)


def test_missing_observations_are_refused_or_omitted(base):
    gappy = np.insert(Y, 7, np.nan)
    with pytest.raises(ValueError, match=r"y is not finite at position 7.*nan_policy"):
        calibrate(gappy)
    np.testing.assert_allclose(calibrate(gappy, nan_policy="omit").theta, base.theta, rtol=SUMS)
    wild = np.ma.masked_greater(np.insert(Y, 7, 1e9), 1e3)
    np.testing.assert_allclose(calibrate(wild).theta, base.theta, rtol=SUMS)


def test_cauchy_data_give_nearly_the_likelihood_estimate():
    y = stats.cauchy(1, 2).rvs(N, random_state=np.random.default_rng(0))
    cal = calibrate(y, inputs=stats.cauchy())
    best = stats.cauchy.fit(y)
    error = best[1] * (2 / N) ** 0.5
    np.testing.assert_allclose(cal.theta, best, atol=error)
    np.testing.assert_allclose(cal.stderr, error, rtol=0.3)
    points = np.linspace(-5, 4, 9)
    np.testing.assert_allclose(cal.density(points), stats.cauchy(*cal.theta).pdf(points), rtol=0.06)


@pytest.mark.parametrize("law", [stats.expon(), stats.uniform()], ids=["exponential", "uniform"])
def test_edge_of_the_support_leaves_no_bias(law):
    study = jc.study_calibration(
        lambda x, theta: theta * x, 2.0, n=N, m=8000, inputs=law, start=1.0, replications=200
    )
    assert abs(study.bias) < 0.5 * min(study.stderr.mean(), study.theta.std())


def test_ties_that_the_simulator_lacks_give_a_finite_result():
    y = np.where(abs(Y - 1) < 1.8, 1, Y)
    with pytest.warns(jc.MisfitWarning):
        cal = calibrate(y)
    np.testing.assert_allclose(cal.theta, [y.mean(), y.std()], rtol=0.1)
    assert np.isfinite(cal.stderr).all()


@pytest.mark.parametrize("contrast", [LogDensity(), L2Density(), Mean(), Quantile(0.5)])
def test_data_without_spread_are_refused(contrast):
    with pytest.raises(ValueError, match="no spread"):
        calibrate(np.full(N, 3.0), contrast=contrast)


def test_observations_out_of_reach_are_counted_and_do_little_harm():
    y = np.append(1 + 2 * stats.norm.ppf((np.arange(N - 2) + 0.5) / (N - 2)), [60, -1e9])
    with pytest.warns(jc.OutOfReachWarning, match="2 of the 200") as caught:
        cal = calibrate(y)
    assert caught[0].filename.endswith("base.py")
    np.testing.assert_allclose(cal.theta, [1, 2], atol=0.03)
    assert not cal.check.passed


def test_check_of_fit_sees_a_wrong_simulator():
    cal = calibrate(stats.expon.ppf(GRID))
    gap = stats.kstest(stats.expon.ppf(GRID), stats.norm(*cal.theta).cdf).statistic
    assert cal.check.distance == pytest.approx(gap, abs=0.015)
    assert not cal.check.passed
    assert cal.check.pvalue > 0.001  # and so no warning


def test_a_clear_misfit_gives_a_warning_and_about_the_likelihood_estimate():
    y = stats.beta(0.2, 0.2).ppf(GRID)
    with pytest.warns(jc.MisfitWarning, match="does not reproduce the data") as caught:
        cal = calibrate(y)
    np.testing.assert_allclose(cal.theta, [y.mean(), y.std()], rtol=0.1)
    assert caught[0].filename.endswith("base.py")


def test_a_study_of_a_grossly_wrong_simulator_settles():
    study = jc.study_calibration(
        location_scale,
        None,
        start=(0, 1),
        n=N,
        inputs=stats.norm(),
        generate=lambda key: jax.random.normal(key, (N,)) ** 2,
        replications=10,
    )
    assert study.failures == 0
    assert np.isfinite(study.stderr).all()
    # Ten estimates tell their own spread to within a factor of two.
    ratios = np.median(study.stderr, axis=0) / np.abs(study.theta).std(axis=0, ddof=1)
    assert ((ratios > 0.5) & (ratios < 2)).all()


@pytest.mark.parametrize("contrast", [Exceedance(20), Exceedance([0, -20]), Quantile(0.999)])
def test_empty_tail_points_to_the_density(contrast):
    with pytest.raises(ValueError, match=r"LogDensity.*predict"):
        calibrate(contrast=contrast)


def test_failed_draws_are_reported_at_the_start_and_refuse_a_step_later():
    def simulator(x, theta):
        return jnp.sqrt(x + theta)

    draws = (np.arange(4000) + 0.5) / 4000
    y = np.sqrt(GRID + 0.02)
    with pytest.raises(ValueError, match=r"for 1,000 of the draws, such as x = 0\.000125"):
        calibrate(y, -0.25, simulator, inputs=draws)
    assert calibrate(y, 30.0, simulator, inputs=draws).theta == pytest.approx(0.02, abs=1e-3)


def test_two_noises_that_act_alike_are_not_told_apart():
    def simulator(x, theta):
        return theta[0] + theta[1] * x[0] + theta[2] * x[1]

    with pytest.warns(jc.IdentifiabilityWarning, match=r"determine theta\[1\], theta\[2\]:"):
        cal = calibrate(Y, [0, 1, 1], simulator, inputs=(stats.norm(), stats.norm()))
    assert cal.stderr[0] == pytest.approx(2 / N**0.5, rel=0.05)
    spread = cal.derive(lambda theta: jnp.hypot(theta[1], theta[2]))
    assert spread.value == pytest.approx(2, abs=0.03)
    assert spread.stderr == pytest.approx(0.1, rel=0.05)


def test_profile_interval_is_that_of_the_likelihood(base):
    def rise(sd):
        return 2 * N * (np.log(sd / base.theta[1]) + (base.theta[1] ** 2 / sd**2 - 1) / 2)

    t = stats.t.ppf(0.975, N - 2)
    limits = [optimize.brentq(lambda sd: rise(sd) - t**2, *side) for side in ((1, 1.99), (2, 3))]
    low, high = base.interval(method="profile")
    np.testing.assert_allclose([low[1], high[1]], limits, atol=0.1 * base.stderr[1])
    assert high[1] - base.theta[1] > base.theta[1] - low[1]


def test_predictions_match_their_closed_forms(base):
    (mean, sd), dof = base.theta, N - 2
    z = stats.norm.ppf([0.5, 0.99])
    quantiles = base.predict(Quantile([0.5, 0.99]))
    np.testing.assert_allclose(quantiles.value, mean + sd * z, atol=4 * 7.5 / base.m**0.5)
    np.testing.assert_allclose(quantiles.stderr, sd * np.sqrt((1 + z**2 / 2) / N), rtol=0.04)
    np.testing.assert_allclose(
        quantiles.high - quantiles.value, stats.t.ppf(0.975, dof) * quantiles.stderr
    )

    tail = base.predict(Exceedance([3, 7, 10.5, 30]))
    np.testing.assert_allclose(
        tail.value, stats.norm(mean, sd).sf([3, 7, 10.5, 30]), rtol=0.3, atol=2e-5
    )
    assert tail.stderr[0] == pytest.approx(stats.norm.pdf(1) * (1.5 / N) ** 0.5, rel=0.05)
    assert (
        (tail.low >= 0) & (tail.low <= tail.value) & (tail.value < tail.high) & (tail.high < 1)
    ).all()
    assert tail.high[1] - tail.value[1] > tail.value[1] - tail.low[1]


def test_density_simulate_and_risk_are_those_of_the_calibrated_law(base):
    law, points = stats.norm(*base.theta), np.linspace(-3, 5, 9)
    np.testing.assert_allclose(base.density(points), law.pdf(points), atol=0.005)
    assert stats.kstest(base.simulate(5000), law.cdf).pvalue > 1e-3
    assert not np.array_equal(base.simulate(5000), base.simulate(5000, seed=1))
    assert base.risk() == pytest.approx(-law.logpdf(Y).mean(), abs=0.005)
    assert base.risk(Mean()) == pytest.approx(Y.var(), abs=1e-3)
    l2 = 1 / (2 * base.theta[1] * np.pi**0.5) - 2 * law.pdf(Y).mean()
    assert base.risk(L2Density()) == pytest.approx(l2, abs=1e-3)


def normal(key, size):
    return jax.random.normal(key, (size,))


def partly_by_numpy(key, size):
    return normal(key, size) + RANDOM.normal(size=size)


def one_input_by_numpy(key, size):
    return normal(key, size), np.random.default_rng(0).normal(size=size)


def test_a_sampler_may_hold_constants_and_grids():
    check_sampler(lambda key, size: (normal(key, size), np.ones(size), np.arange(size)), "float64")
    with pytest.raises(ValueError, match="from its key"):
        check_sampler(lambda key, size: (np.ones(size), np.arange(size)), "float64")


@pytest.mark.parametrize(
    "generate",
    [
        lambda key: RANDOM.normal(size=N),
        lambda key: partly_by_numpy(key, N),
        lambda key: (normal(key, N), Y),
    ],
)
def test_generate_must_draw_from_its_key(generate):
    options = {"generate": generate, "replications": 5}
    with pytest.raises(ValueError, match=r"generate does not.*jax\.random"):
        jc.study_fit(location_scale, Y, [0, 1], **options)
    with pytest.raises(ValueError, match="generate does not"):
        jc.study_calibration(location_scale, [0, 1], n=N, inputs=stats.norm(), **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": None}, ValueError, "inputs is missing"),
        ({"inputs": np.zeros(10), "m": 11}, ValueError, "only 10 draws"),
        ({"inputs": [np.zeros(10), np.zeros(9)]}, ValueError, "same number of draws"),
        ({"inputs": np.array([0, np.nan])}, ValueError, "inputs is not finite at position 1"),
        ({"inputs": lambda key, size: jnp.zeros(3)}, ValueError, "first axis"),
        ({"inputs": lambda key, size: RANDOM.normal(size=size)}, ValueError, "from its key"),
        ({"inputs": lambda key, size: normal(jax.random.key(0), size)}, ValueError, "from its key"),
        ({"inputs": partly_by_numpy}, ValueError, r"over and over.*jax\.random"),
        ({"inputs": one_input_by_numpy}, ValueError, "from its key"),
        ({"m": 2.5}, ValueError, "m must be a whole number"),
        ({"m": 1e12}, ValueError, "m must be a whole number"),
        ({"contrast": LogDensity}, TypeError, "with brackets"),
        ({"contrast": "mean"}, TypeError, "jc.contrasts"),
        ({"optimizer": "adam"}, TypeError, "optax"),
        ({"y": [1.0]}, ValueError, "too few"),
        ({"y": np.ones((3, 3, 3))}, ValueError, r"must be \(n,\)"),
        ({"y": Y.reshape(-1, 2)}, ValueError, r"returns shape \(\) for one draw"),
        ({"y": Y.reshape(-1, 20)}, ValueError, "8 at most"),
        ({"conditions": {"v": [1, 2]}}, ValueError, "a row for each of the 200"),
        ({"conditions": {"v": Y}}, TypeError, "inputs must be a dict"),
        ({"simulator": lambda x, theta: np.exp(theta[0] * x)}, TypeError, r"jnp\.exp.*black_box"),
        ({"simulator": jc.black_box(lambda x, theta: x)}, ValueError, "explicit m"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        calibrate(**options)


@pytest.mark.parametrize(
    "make", [lambda: Quantile(95), lambda: LogDensity(-1), lambda: L2Density(smoothing="data")]
)
def test_bad_contrast_is_refused_when_it_is_made(make):
    with pytest.raises(ValueError, match="must"):
        make()
