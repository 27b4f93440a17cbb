"""Known noise, weights, noise groups and robust losses."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxcal as jc
from tests.base_fit import (
    DESIGN,
    SIGMA,
    START,
    STDERR,
    THETA,
    X,
    Y,
    assert_base,
    assert_optimal,
    assert_same,
    changed,
    decay,
    jacobian,
    numpy_decay,
    wiggle,
)

UNEVEN = 0.01 + 0.01 * X
COVARIANCE = UNEVEN * UNEVEN[:, None] * 0.6 ** np.abs(np.arange(25) - np.arange(25)[:, None])
OUTLIERS = Y + changed(np.zeros(25), [4, 15], [1.0, -0.7])
GROUPS = np.where(np.arange(25) % 2, "coarse", "fine")
MIXED = numpy_decay(X, 2.5, 1.3, 0.5) + np.where(GROUPS == "fine", 0.01, 0.2) * wiggle(25)


def linear(design, theta):
    return design @ theta


def test_known_noise_is_not_rescaled():
    fit = jc.fit(decay, X, Y, START, sigma=0.02)
    assert_allclose([fit.theta, fit.stderr], [THETA, STDERR * 0.02 / SIGMA], rtol=2e-8)
    assert fit.sigma == pytest.approx(SIGMA / 0.02)
    assert_allclose(fit.interval()[1], fit.theta + stats.norm.ppf(0.975) * fit.stderr)
    assert fit.loglik == pytest.approx(stats.norm.logpdf(fit.residuals, scale=0.02).sum())
    assert fit.aic == pytest.approx(6 - 2 * fit.loglik)


def test_weights_are_relative():
    assert_base(jc.fit(decay, X, Y, START, weights=np.full(25, 1e6)))
    assert_optimal(jc.fit(decay, X, Y, START, weights=UNEVEN**-2), weights=UNEVEN**-2)


def test_rows_of_zero_weight_are_not_counted():
    fit = jc.fit(decay, X, Y, START, weights=np.arange(25) >= 3)
    assert_optimal(fit, slice(3, None))
    assert fit.dof == 19


def test_a_full_covariance_agrees_with_scipy():
    fit = jc.fit(decay, X, Y, START, sigma=COVARIANCE)
    theta, cov = optimize.curve_fit(
        numpy_decay, X, Y, START, COVARIANCE, True, jac=jacobian, ftol=1e-15, xtol=1e-15
    )
    assert_allclose(fit.theta, theta, rtol=1e-8)
    assert_allclose(fit.cov, cov, rtol=1e-7)
    assert fit.loglik == pytest.approx(stats.multivariate_normal.logpdf(Y, fit.fitted, COVARIANCE))


def test_factoring_a_covariance_loses_nothing_of_it():
    given = COVARIANCE.copy()
    ys = np.stack([Y, changed(Y, 7, np.nan)])
    fits, kept = (
        jc.fit_many(decay, X, ys, START, sigma=given, nan_policy="omit"),
        np.arange(25) != 7,
    )
    np.testing.assert_array_equal(given, COVARIANCE)
    assert_same(fits[1], jc.fit(decay, X[kept], Y[kept], START, sigma=given[np.ix_(kept, kept)]))
    study = jc.study_fit(linear, DESIGN, np.ones(3), sigma=given, replications=4000)
    assert_allclose(study.rmse, jc.fit_linear(DESIGN, Y, sigma=given).stderr, rtol=0.05)


@pytest.mark.parametrize(
    ("weights", "reference"),
    [
        (UNEVEN**-2, sm.WLS(Y, DESIGN, UNEVEN**-2)),
        (np.linalg.inv(COVARIANCE), sm.GLS(Y, DESIGN, COVARIANCE)),
    ],
    ids=["weighted", "generalised"],
)
def test_weighted_fits_agree_with_statsmodels(weights, reference):
    wanted, rows = reference.fit(), reference.wexog
    for fit in (
        jc.fit(linear, DESIGN, Y, np.zeros(3), weights=weights),
        jc.fit_linear(DESIGN, Y, weights=weights),
    ):
        assert_allclose(fit.theta, wanted.params, rtol=1e-8)
        assert_allclose(fit.cov, wanted.cov_params(), rtol=1e-8)
        assert_allclose(np.transpose(fit.interval(0.9)), wanted.conf_int(0.1), rtol=1e-8)
        assert_allclose(fit.leverage, np.diag(rows @ np.linalg.pinv(rows)), rtol=1e-8)
        # statsmodels does not count the noise level as a parameter.
        criteria = [wanted.llf, wanted.aic + 2, wanted.bic + np.log(25), wanted.ssr]
        assert_allclose([fit.loglik, fit.aic, fit.bic, fit.rss], criteria, rtol=1e-8)


@pytest.mark.parametrize("name", ["sigma", "weights"])
def test_an_omitted_row_leaves_the_marginal_covariance_of_the_rest(name):
    kept, form = np.arange(25) != 7, np.asarray if name == "sigma" else np.linalg.inv
    fit = jc.fit_linear(
        DESIGN, changed(Y, 7, np.nan), nan_policy="omit", **{name: form(COVARIANCE)}
    )
    wanted = jc.fit_linear(DESIGN[kept], Y[kept], **{name: form(COVARIANCE[np.ix_(kept, kept)])})
    assert_same(fit, wanted)
    assert fit.loglik == pytest.approx(wanted.loglik)


def inverse(fitted):
    return 1 / fitted


def test_weights_that_follow_the_fit_reach_their_fixed_point():
    fit = jc.fit(decay, X, Y, START, weights=inverse)
    assert_optimal(fit, weights=1 / fit.fitted)
    mean, new = (fit.predict(X, noise=noise) for noise in (False, True))
    assert_allclose(new.stderr, np.hypot(mean.stderr, fit.sigma * mean.value**0.5), rtol=1e-10)


@pytest.mark.filterwarnings("ignore:The Identity link")
def test_weights_that_follow_a_linear_fit_give_the_gamma_regression():
    fit = jc.fit_linear(DESIGN, Y, weights=lambda f: f**-2)
    family = sm.families.Gamma(sm.families.links.Identity())
    wanted = sm.GLM(Y, DESIGN, family).fit(tol=1e-14, tol_criterion="params")
    assert_allclose([fit.theta, fit.stderr], [wanted.params, wanted.bse], rtol=1e-8)


def test_a_weights_function_that_turns_negative_is_reported():
    with pytest.raises(jc.ConvergenceError, match="weights"):
        jc.fit(decay, X, Y - 1, START, weights=inverse)


def test_complex_weights_are_refused():
    with pytest.raises(TypeError, match=r"weights must be real.*abs\(f\)"):
        jc.fit(lambda x, a: a / (1 + 1j * x), X, 2 / (1 + 1j * X), 1.0, weights=lambda f: f**-2)


def test_each_group_gets_its_own_noise_level():
    fit = jc.fit(decay, X, MIXED, START, noise_groups=GROUPS)
    assert fit.groups == ("coarse", "fine")
    assert_optimal(fit, y=MIXED, weights=np.where(GROUPS == "fine", *fit.sigma[::-1]) ** -2)
    for label, level, low, high in zip(fit.groups, fit.sigma, *fit.sigma_interval(), strict=True):
        own = label == GROUPS
        dof = np.sum(1 - fit.leverage[own])
        assert level**2 == pytest.approx(np.sum(fit.residuals[own] ** 2) / dof, rel=1e-7)
        assert_allclose(dof * (level / [high, low]) ** 2, stats.chi2.interval(0.95, dof), 1e-7)


def test_a_small_group_widens_only_the_intervals_that_rest_on_it():
    small = (np.arange(25) < 3).astype(float)
    y = np.where(small, 5 + 0.001 * wiggle(25), 1 + wiggle(25))
    # The mean of the small group is the sum of two parameters, which both rest on the large one.
    design = np.column_stack([np.ones(25), small])
    wanted = [stats.ttest_1samp(y[small == own], 0).confidence_interval() for own in (0, 1)]
    fit = jc.fit(linear, design, y, np.zeros(2), noise_groups=small)
    assert_allclose(np.array(fit.interval())[:, 0], wanted[0], rtol=1e-8)
    assert_allclose(np.array(fit.interval(method="profile"))[:, 0], wanted[0], rtol=1e-5)
    band = fit.predict(design)
    assert_allclose(np.transpose([band.low, band.high])[[-1, 0]], wanted, rtol=1e-8)

    fits = jc.fit_many(linear, design, [y, y], np.zeros(2), noise_groups=small)
    total = fits.derive(lambda theta: theta.sum())
    assert_allclose(np.array(fits.interval())[:, 1], fit.interval(), rtol=1e-8)
    assert_allclose(fits[1].interval(), fit.interval(), rtol=1e-8)
    assert_allclose([total.low[1], total.high[1]], wanted[1], rtol=1e-8)


def test_a_redundant_parameter_does_not_change_the_groups_levels():
    def redundant(x, a, b, k, c):
        return decay(x, a + b, k, c)

    with pytest.warns(jc.IdentifiabilityWarning):
        fit = jc.fit(redundant, X, MIXED, (1, 0, 1, 0), noise_groups=GROUPS)
    assert_allclose(fit.sigma, jc.fit(decay, X, MIXED, START, noise_groups=GROUPS).sigma, 1e-7)


def test_hubers_loss_agrees_with_statsmodels():
    y = DESIGN @ [1, 2, 3] + OUTLIERS - numpy_decay(X, 2.5, 1.3, 0.5)
    fit = jc.fit(linear, DESIGN, y, np.zeros(3), loss="huber")
    wanted = sm.RLM(y, DESIGN, sm.robust.norms.HuberT()).fit(conv="coefs", tol=1e-14, maxiter=500)
    assert_allclose(fit.theta, wanted.params, rtol=1e-8)
    assert_allclose(fit.stderr, wanted.bse, rtol=1e-7)
    assert fit.sigma == pytest.approx(wanted.scale, rel=1e-7)


@pytest.mark.parametrize(
    ("loss", "tuning", "sigma"), [("cauchy", 2.385, None), ("huber", 1.345, 0.015)]
)
def test_robust_fits_agree_with_scipy_at_their_scale(loss, tuning, sigma):
    fit = jc.fit(decay, X, OUTLIERS, START, loss=loss, sigma=sigma)
    wanted = optimize.least_squares(
        lambda theta: numpy_decay(X, *theta) - OUTLIERS,
        THETA,
        lambda theta: jacobian(X, *theta),
        loss=loss,
        f_scale=tuning * (sigma or fit.sigma),
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
    )
    assert_allclose(fit.theta, wanted.x, rtol=1e-7)
    assert (np.abs(fit.theta - THETA) < 2 * STDERR).all()
    assert_allclose(fit.stderr, STDERR, rtol=0.5)


def test_small_residuals_do_not_shrink_the_errors_of_known_noise():
    squares = jc.fit(decay, X, Y, START, sigma=10 * SIGMA)
    huber = jc.fit(decay, X, Y, START, sigma=10 * SIGMA, loss="huber")
    assert_allclose(huber.stderr, squares.stderr / np.sqrt(0.95), rtol=1e-7)
    for method, tolerance in (("wald", 0.03), ("bootstrap", 0.2)):
        widths = np.diff(huber.interval(method=method), axis=0), np.diff(squares.interval(), axis=0)
        assert_allclose(*widths, rtol=tolerance)


def test_outliers_widen_the_errors_of_known_noise():
    y = Y + changed(np.zeros(25), [4, 9, 15, 20], [1.0, -1.0, 1.0, -1.0])
    squares = jc.fit(decay, X, Y, START, sigma=SIGMA)
    assert (
        jc.fit(decay, X, y, START, sigma=SIGMA, loss="huber").stderr > 1.2 * squares.stderr
    ).all()


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_robust_fit_does_not_depend_on_units(unit):
    units = np.array([unit, 1, unit])
    fit = jc.fit(decay, X, OUTLIERS * unit, START * units, loss="cauchy")
    wanted = jc.fit(decay, X, OUTLIERS, START, loss="cauchy")
    assert_allclose([fit.theta, fit.stderr] / units, [wanted.theta, wanted.stderr], rtol=1e-7)


@pytest.mark.parametrize("outlier", [0, 5, 1e6])
def test_a_robust_fit_recovers_exact_data(outlier):
    y = numpy_decay(X, 2.5, 1.3, 0.5) + changed(np.zeros(25), 9, outlier)
    assert_allclose(jc.fit(decay, X, y, START, loss="cauchy").theta, [2.5, 1.3, 0.5], rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"sigma": changed(UNEVEN, 3, bad)}, "sigma .* position 3") for bad in (0, -1, np.nan)),
        ({"sigma": UNEVEN[1:]}, r"sigma has shape \(24,\)"),
        ({"sigma": 0}, "sigma must be positive"),
        ({"sigma": np.ones((25, 25))}, "positive definite"),
        ({"sigma": changed(COVARIANCE, (2, 5), 1)}, r"symmetric.*\(2, 5\)"),
        ({"weights": changed(UNEVEN, 3, -1)}, "weights .* position 3"),
        ({"weights": np.zeros(25)}, "0 usable"),
        ({"sigma": 1, "weights": 1}, "not both"),
    ],
)
def test_bad_noise_is_explained_by_every_entry_point(options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(decay, X, Y, START, **options)
    with pytest.raises(ValueError, match=message):
        jc.fit_linear(DESIGN, Y, **options)
    with pytest.raises(ValueError, match=message):
        jc.fit_many(decay, X, [Y], START, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_groups": GROUPS, "sigma": 1}, "cannot be combined"),
        ({"noise_groups": np.arange(25) == 0}, "one observation"),
        ({"noise_groups": changed(np.ones(25), 3, np.nan)}, "missing"),
        ({"noise_groups": GROUPS[1:]}, "noise_groups has shape"),
    ],
)
def test_bad_groups_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(decay, X, Y, START, **options)
