"""A calibration's minimum may lie at a kink, or where a parameter loses its effect."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcal as jc

pytestmark = pytest.mark.usefixtures("optimised")  # many calibrations share each program


def test_a_simulator_that_is_too_wide_ends_at_its_narrowest_with_the_centre_determined():
    def simulator(x, centre, kinked, squared):
        return centre + (1 + jnp.abs(kinked)) * x[0] + squared**2 * x[1]

    y = stats.norm(1, 0.9).ppf((np.arange(500) + 0.5) / 500)
    with pytest.warns(jc.IdentifiabilityWarning, match="determine squared:"):
        cal = jc.calibrate(simulator, y, (0, 1, 1), inputs=[stats.norm()] * 2, m=20_000)
    assert cal.theta[:2] == pytest.approx([1, 0], abs=0.03)
    assert cal.stderr[0] == pytest.approx(1 / np.sqrt(500), rel=0.1)


def power_law(x, scale, exponent):
    return scale * x**exponent


@pytest.mark.parametrize("exponent", [0.4, -0.4])
def test_an_exponent_ends_with_the_right_sign_from_five_decades_away(exponent):
    for seed in range(20):
        y = power_law(np.random.default_rng(seed).exponential(size=600), 3e5, exponent)
        cal = jc.calibrate(power_law, y, (1, 1), inputs=stats.expon(), seed=seed)
        assert (np.abs(cal.theta - [3e5, exponent]) < 4.5 * cal.stderr).all()


def test_more_starts_leave_the_starts_signs_only_for_a_better_fit():
    def tilted(x, centre, scale, tilt):
        return centre + scale * x[0] + tilt * (x[1] - 1)

    for seed in range(3):
        random = np.random.default_rng(seed)
        y = tilted([random.normal(size=600), random.exponential(size=600)], 1, 0.5, -2)
        cal = jc.calibrate(tilted, y, (1, 1, 1), inputs=[stats.norm(), stats.expon()], starts=8)
        assert (np.abs(cal.theta - [1, 0.5, -2]) < 4.5 * cal.stderr).all()


def mixture(x, left, narrow, right, wide):
    return jnp.where(x[0] < 0.3, left + narrow * x[1], right + wide * x[1])


def of_mixture(n, seed):
    random = np.random.default_rng(seed)
    y = np.where(random.random(n) < 0.3, random.normal(1, 0.5, n), random.normal(6, 1, n))
    return jc.calibrate(mixture, y, (-1, 1, 3, 2), inputs=[stats.uniform(), stats.norm()])


def test_scales_keep_the_signs_of_the_start_and_a_location_need_not():
    for seed in range(20):
        cal = of_mixture(600, seed)
        assert (np.abs(cal.theta - [1, 0.5, 6, 1]) < 4.5 * cal.stderr).all()


@pytest.mark.filterwarnings("ignore::jaxcal.IdentifiabilityWarning")
def test_a_scale_that_a_small_sample_puts_at_zero_is_undetermined_and_no_failure():
    found = [of_mixture(40, seed) for seed in range(16)]
    at_zero = [cal for cal in found if abs(cal.theta[1]) < 1e-3]
    assert at_zero
    for cal in at_zero:
        assert np.isinf(cal.stderr).tolist() == [False, True, False, False]
