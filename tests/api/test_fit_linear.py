"""Linear least squares, and comparisons of fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from tests.base_fit import DESIGN, X, Y, assert_same, changed, wiggle

WEIGHTS = 1 / (1 + X)


@pytest.mark.parametrize("noise", [False, True])
def test_bands_agree_with_statsmodels(noise):
    new = np.vander([-1, 0.5, 6], 3, increasing=True)
    band = jc.fit_linear(DESIGN, Y).predict(new, 0.9, noise=noise)
    wanted = sm.OLS(Y, DESIGN).fit().get_prediction(new)
    assert_allclose(band.value, wanted.predicted_mean, rtol=1e-8)
    assert_allclose(np.transpose([band.low, band.high]), wanted.conf_int(noise, 0.1), rtol=1e-8)


def test_bands_under_uneven_noise_need_the_new_observations_noise():
    fit = jc.fit_linear(DESIGN, Y, weights=WEIGHTS)
    with pytest.raises(ValueError, match="uneven"):
        fit.predict(DESIGN, noise=True)
    with pytest.raises(ValueError, match="noise must be"):
        fit.predict(DESIGN, noise=[1, 2])
    band = fit.predict(DESIGN, noise=fit.sigma / np.sqrt(WEIGHTS))
    wanted = sm.WLS(Y, DESIGN, WEIGHTS).fit().get_prediction(DESIGN, weights=WEIGHTS)
    assert_allclose(np.transpose([band.low, band.high]), wanted.conf_int(obs=True), rtol=1e-8)


def test_leverage_agrees_with_statsmodels():
    wanted = sm.OLS(Y, DESIGN).fit().get_influence().hat_matrix_diag
    assert_allclose(jc.fit_linear(DESIGN, Y).leverage, wanted, rtol=1e-8)


def test_the_noise_level_has_a_chi_square_interval():
    fit = jc.fit_linear(DESIGN, Y)
    wanted = np.sqrt(fit.rss / stats.chi2.ppf([0.95, 0.05], 22))
    assert_allclose(fit.sigma_interval(0.9), wanted, rtol=1e-12)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.tuples(*[st.floats(-100, 100)] * 3), st.permutations(range(25)), st.permutations(range(3))
)
def test_units_and_orders_change_nothing_else(powers, rows, columns):
    units, plain = 10 ** np.array(powers), jc.fit_linear(DESIGN, Y)
    fit = jc.fit_linear(DESIGN[np.ix_(rows, columns)] * units, Y[rows])
    assert_allclose(fit.theta * units, plain.theta[columns], rtol=1e-11)
    assert_allclose(fit.stderr * units, plain.stderr[columns], rtol=1e-11)


@pytest.mark.parametrize("step", [1e14, 1e6])
def test_a_huge_column_keeps_full_rank(step):
    u = np.arange(25.0)
    fit = jc.fit_linear(np.column_stack([np.ones(25), 1e15 + step * u]), Y)
    wanted = stats.linregress(u, Y)
    assert_allclose(
        [fit.theta[1], fit.stderr[1]], np.array([wanted.slope, wanted.stderr]) / step, 1e-7
    )
    assert fit.dof == 23


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_errors_survive_units_whose_squares_are_beyond_the_range_of_floats(unit):
    fit, plain = jc.fit_linear(DESIGN, Y * unit), jc.fit_linear(DESIGN, Y)
    assert_allclose([fit.theta / unit, fit.stderr / unit], [plain.theta, plain.stderr], rtol=1e-10)


@pytest.mark.parametrize(("extra", "named"), [(3 * X, "b, d"), (0 * X, "d")])
def test_dependent_columns_are_named_and_spoil_nothing_else(extra, named):
    with pytest.warns(jc.IdentifiabilityWarning, match=f"determine {named}:"):
        fit = jc.fit_linear(np.column_stack([DESIGN, extra]), Y, names=list("abcd"))
    plain = jc.fit_linear(DESIGN, Y)
    assert_allclose(fit.stderr[[0, 2]], plain.stderr[[0, 2]], rtol=1e-10)
    assert_allclose(fit.fitted, plain.fitted, rtol=1e-10)
    assert (fit.dof, fit.aic) == (22, pytest.approx(plain.aic))


def test_no_spare_points_give_the_exact_fit_and_a_warning():
    with pytest.warns(jc.IdentifiabilityWarning, match="no more observations"):
        fit = jc.fit_linear(DESIGN[::12], Y[::12])
    assert_allclose(fit.residuals, 0, atol=1e-14)
    assert not np.isfinite(fit.stderr).any()


def test_missing_masked_and_weightless_rows_are_left_out_alike():
    kept = np.arange(25) != 7
    wanted, gappy = jc.fit_linear(DESIGN[kept], Y[kept]), changed(DESIGN, (7, 1), np.inf)
    for fit in (
        jc.fit_linear(gappy, Y, nan_policy="omit"),
        jc.fit_linear(np.ma.masked_invalid(gappy), Y),
        jc.fit_linear(DESIGN, np.ma.array(changed(Y, 7, 1e6), mask=~kept)),
        jc.fit_linear(DESIGN, Y[:, None], weights=kept),
    ):
        assert_same(fit, wanted, 1e-11)
        assert fit.bic == pytest.approx(wanted.bic)


def test_a_data_frame_names_the_parameters_and_is_matched_by_name_in_predictions():
    frame = pd.DataFrame(DESIGN, columns=["one", "t", "t2"])
    fit = jc.fit_linear(frame, pd.Series(Y))
    assert fit.names == ("one", "t", "t2")
    assert_allclose(fit.predict(frame[["t2", "one", "t"]]).value, fit.fitted)
    with pytest.raises(ValueError, match="lacks the columns t2"):
        fit.predict(frame.rename(columns={"t2": "other"}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"X": changed(DESIGN, (7, 1), np.nan)},
            r"X is not finite at position \(7, 1\).*nan_policy",
        ),
        ({"y": changed(Y, 7, np.nan)}, "y is not finite at position 7.*nan_policy"),
        ({"X": DESIGN[:2], "y": Y[:2]}, "2 usable.*3 free"),
        ({"X": DESIGN.T}, "X has shape"),
        ({"X": np.ones((25, 5001))}, "limit is 5,000"),
        ({"names": ["a", "a", "b"]}, "distinct name"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        jc.fit_linear(**{"X": DESIGN, "y": Y, **change})


def test_a_tall_ill_conditioned_design_is_solved_across_blocks():
    design = np.vander(np.tile(np.arange(100.0, 120), 2000), 5)
    theta = np.array([1.0, -2, 3, -4, 5])
    assert_allclose(jc.fit_linear(design, design @ theta).theta, theta, rtol=1e-10)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_the_f_test_and_criteria_agree_with_statsmodels(weights):
    y, sizes = 1 + 0.1 * X + wiggle(25), (3, 1, 2)
    table = jc.compare(*(jc.fit_linear(DESIGN[:, :p], y, weights=weights) for p in sizes))
    fits = [sm.WLS(y, DESIGN[:, :p], 1 if weights is None else weights).fit() for p in sizes]
    for larger, smaller in ((0, 2), (2, 1)):
        wanted = fits[larger].compare_f_test(fits[smaller])[:2]
        assert_allclose([table.f_statistic[larger], table.pvalue[larger]], wanted, rtol=1e-8)
    assert np.isnan(table.pvalue[1])
    for name in ("aic", "bic"):
        values = np.array([getattr(fit, name) for fit in fits])
        assert_allclose(getattr(table, f"delta_{name}"), values - values.min(), atol=1e-9)


def test_known_noise_gives_the_chi_square_test():
    small, large = (jc.fit_linear(DESIGN[:, :p], Y, sigma=1.0) for p in (1, 3))
    table = jc.compare(small=small, large=large)
    assert table.labels == ("small", "large")
    assert table.pvalue[1] == pytest.approx(stats.chi2.sf(small.rss - large.rss, 2))


def test_the_f_test_needs_the_same_weights_but_not_the_same_order_of_rows():
    small = jc.fit_linear(DESIGN[1:, :2], Y[1:], weights=WEIGHTS[1:])
    fits = [
        jc.fit_linear(DESIGN[1:], Y[1:], weights=WEIGHTS[1:]),
        jc.fit_linear(DESIGN[::-1], Y[::-1], weights=changed(WEIGHTS, 0, 0)[::-1]),
        jc.fit_linear(DESIGN[1:], Y[1:], weights=WEIGHTS[:0:-1]),
    ]
    plain, reordered, other = (jc.compare(small, fit).pvalue[1] for fit in fits)
    assert reordered == pytest.approx(plain)
    assert np.isnan(other)


def test_only_fits_to_the_same_data_compare():
    fit = jc.fit_linear(DESIGN, Y)
    with pytest.raises(ValueError, match="same observations"):
        jc.compare(fit, jc.fit_linear(DESIGN, np.log(Y)))
    with pytest.raises(TypeError, match="two or more"):
        jc.compare([fit, fit])


@pytest.mark.parametrize("unit", [1e-160, 1e170])
def test_errors_follow_a_column_whose_square_is_out_of_range(unit):
    x = np.linspace(0.1, 3, 12)
    plain, scaled = (jc.fit_linear(np.c_[size * x, x * x], np.exp(-x)) for size in (1, unit))
    assert_allclose(scaled.stderr * [unit, 1], plain.stderr, rtol=1e-12)
