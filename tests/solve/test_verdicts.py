"""What the solver says of kinks, saddles, merged terms and optima at infinity."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcal as jc
from jaxcal.solve.local import NEAR
from tests.base_fit import START, X, decay

KNOTS = np.linspace(0, 10, 30)
HOURS = np.array([0.25, 0.5, 0.75, 1, 1.25, 2, 3, 4, 5, 6, 8])
# R's Indometh, subject 2 (Kwan and others, 1976).
INDOMETH = np.array([2.03, 1.63, 0.71, 0.7, 0.64, 0.36, 0.32, 0.2, 0.25, 0.12, 0.08])


def hinge(x, a, b, knot):
    return a + b * jnp.maximum(x - knot, 0)


def bent(seed):
    return 1 + 0.5 * np.maximum(KNOTS - 4, 0) + np.random.default_rng(seed).normal(0, 0.3, 30)


def line_at(knot, y):
    """The best hinge with this knot is a linear fit."""
    design = np.column_stack([np.ones(30), np.maximum(KNOTS - knot, 0)])
    coefficients, (rss,), *_ = np.linalg.lstsq(design, y)
    return coefficients, rss


def two_decays(t, a, k, b, q):
    return a * jnp.exp(-k * t) + b * jnp.exp(-q * t)


def assert_hinge_minimum(theta, stderr, y):
    coefficients, rss = line_at(theta[2], y)
    assert_allclose((theta[:2] - coefficients) / stderr[:2], 0, atol=NEAR)
    assert rss <= min(line_at(theta[2] + step, y)[1] for step in (-1e-4, 1e-4))


def test_a_minimum_at_a_kink_converges_with_finite_errors():
    fit = jc.fit(hinge, KNOTS, bent(0), (0, 1, 5))
    assert_allclose([*fit.theta, fit.rss], [0.964592, 0.522939, KNOTS[12], 1.667999], atol=1e-6)
    assert np.isfinite(fit.stderr).all()


def test_hinges_end_at_minima_alone_and_in_a_batch():
    ys = np.array([bent(seed) for seed in range(100)])
    fits = jc.fit_many(hinge, KNOTS, ys, (0, 1, 5))
    assert np.isclose(fits.theta[:, 2, None], KNOTS, atol=1e-7).sum() > 10  # many are at a kink
    for y, theta, stderr in zip(ys, fits.theta, fits.stderr, strict=True):
        assert_hinge_minimum(theta, stderr, y)
        assert_allclose(jc.fit(hinge, KNOTS, y, (0, 1, 5)).stderr, stderr, rtol=1e-5)


def test_more_starts_keep_a_kink_and_name_a_better_point_that_did_not_converge():
    options = {"starts": 20, "bounds": {"b": (0, 2)}}
    fit = jc.fit(hinge, KNOTS, bent(0), (0, 1, 5), **options)
    assert fit.rss == pytest.approx(1.667999, abs=1e-6)
    # Three steps reach only the straight line of a knot outside the data.
    with (
        pytest.warns(jc.ConvergenceWarning, match=r"clearly better point.*knot = [345]\."),
        pytest.warns(jc.IdentifiabilityWarning),
    ):
        jc.fit(hinge, KNOTS, bent(0), (0, 1, 5), max_steps=3, **options)

    fit = jc.fit(hinge, KNOTS, bent(0), (0, 0.1, 5), starts=20, bounds={"b": (0, 0.5)})
    assert fit.theta[1] == 0.5
    knots = np.linspace(3, 5, 2001)
    residuals = bent(0) - 0.5 * np.maximum(KNOTS - knots[:, None], 0)
    assert fit.rss <= (30 * residuals.var(axis=1)).min() + 1e-9


def test_a_knot_that_starts_outside_the_data_is_brought_in():
    fit = jc.fit(hinge, KNOTS, bent(0), (1, 1, 30))
    assert fit.rss == pytest.approx(1.667999, abs=1e-6)


@pytest.mark.parametrize("start", [(1, 1, 1, 1), (2, 0.3, 2, 0.3), (1, 2, 3, 2), (0, 1, 0, 1)])
def test_equal_terms_at_the_start_do_not_end_at_a_saddle(start):
    fit = jc.fit(two_decays, HOURS, INDOMETH, start)
    terms = sorted(map(tuple, fit.theta.reshape(2, 2)))
    assert_allclose(terms, [(0.49891, 0.19488), (2.82767, 2.22847)], atol=1e-5)
    assert fit.rss == pytest.approx(0.144162, abs=1e-6)


def test_a_minimum_where_two_terms_merge_leaves_their_amplitudes_open():
    y = 2.5 * np.exp(-1.3 * X) + np.random.default_rng(0).normal(0, 0.02, 25)
    with pytest.warns(jc.IdentifiabilityWarning, match="determine a, .*b"):
        fit = jc.fit(two_decays, X, y, (1, 2, 1, 0.5))
    one, cov = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), X, y, ftol=1e-14, xtol=1e-14)
    assert fit.rss == pytest.approx(0.00714242, abs=1e-8)
    total = fit.derive(lambda p: p[0] + p[2])
    assert_allclose([total.value, total.stderr], [one[0], np.sqrt(cov[0, 0])], rtol=1e-5)


def test_an_optimum_at_infinity_has_its_own_status_and_ends_early():
    noise = np.random.default_rng(0).normal(0, 0.05, (37, 25))
    with (
        pytest.warns(jc.ConvergenceWarning, match="diverged"),
        pytest.warns(jc.IdentifiabilityWarning),
    ):
        fits = jc.fit_many(decay, X, noise, START)
    assert set(fits.status) == {jc.Status.CONVERGED, jc.Status.DIVERGED}
    assert fits.steps.mean() < 60
    for row in np.flatnonzero(~fits.converged):
        # The limit of a decay is a straight line, and the search ends within an error of it.
        line = jc.fit_linear(np.vander(X, 2), noise[row])
        assert 0 < fits.rss[row] - line.rss < line.sigma**2
        with pytest.raises(jc.ConvergenceError, match="grows without limit"):
            jc.fit(decay, X, noise[row], START)
