import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc

X = np.linspace(1, 5, 12)
NOISE = np.random.default_rng(0).normal(0, 0.3, 12)


def fieller(fit, y0, replicates):
    (a, b), cov, t2 = fit.theta, fit.cov, stats.t.ppf(0.975, fit.dof) ** 2
    noise = cov[0, 0] + fit.sigma**2 / replicates
    terms = b**2 - t2 * cov[1, 1], -2 * (b * (y0 - a) + t2 * cov[0, 1]), (y0 - a) ** 2 - t2 * noise
    return np.sort(np.roots(terms))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sampled_from([-50, -0.4, 0.4, 3]), st.floats(1, 5), st.integers(1, 4))
def test_a_line_gives_fiellers_interval(slope, x0, replicates):
    fit = jc.fit_linear(np.c_[np.ones(12), X], 2 + slope * X + NOISE)
    y0 = fit.theta @ [1, x0]
    found = fit.invert(y0, replicates=replicates, within=(0.5, 5.5))
    assert_allclose(found.value, x0, 1e-9)
    assert_allclose([found.low, found.high], fieller(fit, y0, replicates), 1e-8, 1e-9)
    variance = [1, x0] @ fit.cov @ [1, x0] + fit.sigma**2 / replicates
    assert_allclose(found.stderr, np.sqrt(variance) / abs(fit.theta[1]), 1e-7)
    assert_allclose(found.gradient, -np.array([1, x0]) / fit.theta[1], 1e-7)


def test_limits_are_where_the_band_crosses_or_infinite():
    def saturating(x, top, half):
        return top * x**3 / (half**3 + x**3)

    fit = jc.fit(saturating, X, saturating(X, 10, 1.8) + NOISE, [5.0, 2.0])
    readings = [[fit.fitted[0], 6.0], [fit.fitted[-1], np.nan], [0.0, 20.0]]
    with pytest.warns(
        jc.JaxcalWarning, match=r"2 of the 6 readings .* position \(2, 0\)"
    ) as caught:
        found = fit.invert(readings)
    assert len(caught) == 1 and np.isnan(found.value.ravel()[3:]).all()
    assert_allclose([found.value[0, 0], found.value[1, 0]], [1, 5])
    band = fit.predict([found.low[0, 1], found.high[0, 1]], noise=True)
    assert_allclose([band.high[0], band.low[1]], 6, 1e-9)
    assert found.high[1, 0] == np.inf and found.low[0, 0] < 1
    with pytest.raises(ValueError, match="y0 is 20, but the curve runs only from"):
        fit.invert(20)


def test_several_solutions_need_a_choice_of_branch():
    fit = jc.fit(lambda x, a, c: a * (x - c) ** 2, X, 3 * (X - 3) ** 2 + NOISE, [1.0, 2.0])
    with pytest.raises(ValueError, match=r"2 times .* within="):
        fit.invert(3.0)
    assert_allclose(
        fit.invert(3.0, within=(3.1, 5)).value, fit.theta[1] + np.sqrt(3 / fit.theta[0])
    )


def test_only_a_curve_of_one_input_can_be_inverted():
    with pytest.raises(ValueError, match="one real input"):
        jc.fit_linear(np.c_[X, X**2], X + NOISE).invert(2.0)
    with pytest.raises(ValueError, match="each point alone"):
        jc.fit(lambda x, k: k * jnp.cumsum(x), X, np.cumsum(X) + NOISE, 2.0).invert(9.0)
