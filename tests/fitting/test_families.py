import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from jaxcal.families import Binomial, NegativeBinomial, Poisson
from jaxcal.fitting.families.law import Law, Pointwise
from tests.direct import maximise

X = np.linspace(0, 4, 40)
DESIGN = sm.add_constant(X)
RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.poisson(np.exp(2.5 - X))
WIDE_COUNTS = RANDOM.poisson(np.exp(4 - X) * RANDOM.gamma(3, 1 / 3, 40))
TRIALS = RANDOM.integers(1, 12, 40)
SUCCESSES = RANDOM.binomial(TRIALS, stats.logistic.cdf(3 - 1.5 * X))
START = [1.0, 0.0]


def growth(x, a, b):
    return jnp.exp(a + b * x)


def logistic(x, a, b):
    return jax.nn.sigmoid(a + b * x)


class Student:
    def logpdf(self, y, fitted):
        return jax.scipy.stats.t.logpdf(y, 3, fitted, 0.5)

    def sample(self, key, fitted):
        return fitted + 0.5 * jax.random.t(key, 3, fitted.shape)


def count_fit(y=COUNTS, start=START, **options):
    return jc.fit(growth, X, y, start, family=Poisson(), **options)


def assert_like_glm(fit, glm):
    assert_allclose(fit.theta, glm.params, 1e-7)
    assert_allclose(fit.stderr, glm.bse, 1e-6)
    found = fit.deviance, fit.loglik, fit.aic, fit.rss
    assert_allclose(found, (glm.deviance, glm.llf, glm.aic, glm.pearson_chi2), 1e-7)
    assert_allclose(np.transpose(fit.interval()), glm.conf_int(), 1e-6)
    assert_allclose(fit.residuals, glm.resid_response, atol=1e-6)
    assert_allclose(fit.leverage, glm.get_hat_matrix_diag(observed=False), atol=1e-6)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.floats(1, 12))
def test_poisson_equals_statsmodels_at_any_size_of_count(seed, level):
    y = np.random.default_rng(seed).poisson(np.exp(level - X / 2))
    glm = sm.GLM(y, DESIGN, sm.families.Poisson()).fit(tol=1e-12)
    assert_like_glm(count_fit(y, [level, 0.0]), glm)


def test_binomial_equals_statsmodels():
    glm = sm.GLM(np.c_[SUCCESSES, TRIALS - SUCCESSES], DESIGN, sm.families.Binomial()).fit(
        tol=1e-12
    )
    fit = jc.fit(logistic, X, SUCCESSES, START, family=Binomial(TRIALS))
    assert_like_glm(fit, glm)
    with pytest.raises(ValueError, match=r"noise=jc.families.Binomial\(trials\)"):
        fit.predict(X, noise=True)
    band = fit.predict(X, noise=Binomial(20))
    assert_allclose(band.value, 20 * fit.fitted)
    assert (band.low <= stats.binom.ppf(0.025, 20, fit.fitted)).all() and band.high.max() == 20


def test_negative_binomial_equals_statsmodels_and_tends_to_poisson():
    wanted = sm.NegativeBinomial(WIDE_COUNTS, DESIGN).fit(method="newton", disp=0, tol=1e-12)
    fit = jc.fit(growth, X, WIDE_COUNTS, START, family=NegativeBinomial())
    assert_allclose([*fit.theta, fit.dispersion], wanted.params, 1e-6)
    assert_allclose([fit.loglik, fit.aic], [wanted.llf, wanted.aic], 1e-9)
    glm = sm.GLM(WIDE_COUNTS, DESIGN, sm.families.NegativeBinomial(alpha=fit.dispersion)).fit()
    assert_allclose([*fit.stderr, fit.deviance], [*glm.bse, glm.deviance], 1e-5)

    even = np.round(np.exp(4 - X))
    fit = jc.fit(growth, X, even, START, family=NegativeBinomial())
    assert fit.dispersion < 1e-8
    assert_allclose(
        [*fit.theta, fit.loglik], [*count_fit(even).theta, count_fit(even).loglik], 1e-6
    )


def test_own_family_equals_direct_maximum_likelihood_and_survives_saving(tmp_path):
    y = np.exp(2 - X) + 0.5 * np.random.default_rng(1).standard_t(3, 40)
    fit = jc.fit(growth, X, y, START, family=Student())
    theta, stderr, loglik = maximise(
        lambda p: stats.t.logpdf(y, 3, np.exp(p[0] + p[1] * X), 0.5).sum(), [2, -1]
    )
    assert_allclose([*fit.theta, *fit.stderr, fit.loglik], [*theta, *stderr, loglik], 1e-5)
    fit.save(tmp_path / "own")
    with pytest.raises(ValueError, match="family="):
        jc.load(tmp_path / "own", growth).predict(X, noise=True)
    band = jc.load(tmp_path / "own", growth, family=Student()).predict(X, noise=True)
    assert_allclose(band.high[-1] - band.value[-1], 0.5 * stats.t.ppf(0.975, 3), 0.1)

    class Wider(Student):
        def logpdf(self, y, fitted):
            return jax.scipy.stats.t.logpdf(y, 3, fitted, 0.6)

    with pytest.raises(ValueError, match="family does not reproduce"):
        jc.load(tmp_path / "own", growth, family=Wider())


def test_censored_counts_equal_direct_maximum_likelihood():
    full = COUNTS >= 6
    fit = count_fit(np.minimum(COUNTS, 6), right_censored=full)

    def loglik(p):
        law = stats.poisson(np.exp(p[0] + p[1] * X))
        return np.where(full, law.logsf(5), law.logpmf(COUNTS)).sum()

    theta, stderr, best = maximise(loglik, [2, -1])
    assert_allclose([*fit.theta, fit.loglik], [*theta, best], 1e-6)
    assert_allclose(fit.stderr, stderr, 1e-4)


def test_profile_and_compare_use_the_likelihood_ratio():
    fit = count_fit()
    low = fit.interval(method="profile")[0][1]
    held = sm.GLM(COUNTS, DESIGN[:, :1], sm.families.Poisson(), offset=low * X).fit()
    assert_allclose(held.deviance - fit.deviance, stats.chi2.ppf(0.95, 1), 1e-5)
    level = count_fit(fixed=["b"])
    wanted = stats.chi2.sf(level.deviance - fit.deviance, 1)
    assert_allclose(jc.compare(level, fit).pvalue[1], wanted, 1e-6)


def test_a_batch_gives_each_row_its_fit_and_bad_counts_a_status():
    ys = np.array([COUNTS, WIDE_COUNTS, COUNTS + 0.5, COUNTS - 1])
    with pytest.warns(jc.ConvergenceWarning, match="2 bad data"):
        fits = jc.fit_many(growth, X, ys, START, family=Poisson())
    for i in range(2):
        alone = count_fit(ys[i])
        assert_allclose([*fits.theta[i], *fits.stderr[i]], [*alone.theta, *alone.stderr], 1e-7)
        assert_allclose([fits.aic[i], fits[i].deviance], [alone.aic, alone.deviance])
        assert_allclose(fits.residuals[i], alone.residuals, atol=1e-6)
    assert "NegativeBinomial" in repr(fits[1]) and "NegativeBinomial" not in repr(fits[0])


def test_zero_counts_do_not_draw_a_background_below_zero():
    y = np.where(X < 2, COUNTS, 0)
    fit = jc.fit(lambda x, a, b, c: growth(x, a, b) + c, X, y, [2.0, -1.0, 0.5], family=Poisson())

    def loglik(p):
        curve = np.exp(p[0] + p[1] * X)
        return stats.poisson.logpmf(y, curve - curve[-1]).sum()

    assert_allclose(fit.theta[:2], maximise(loglik, [2, -1])[0], 1e-3)
    assert fit.fitted.min() > -1e-4 and fit.stderr[2] > 0.01


def test_perfectly_separated_outcomes_leave_the_curve_undetermined():
    with pytest.warns(jc.IdentifiabilityWarning):
        fit = jc.fit(logistic, X, np.where(X > 2, TRIALS, 0), START, family=Binomial(TRIALS))
    assert np.isinf(fit.stderr).all()


def test_study_and_bootstrap_draw_counts():
    study = jc.study_fit(growth, X, [2.5, -1.0], family=Poisson(), replications=2000)
    assert ((study.coverage > 0.93) & (study.coverage < 0.97)).all()
    fit = count_fit()
    gaps = np.subtract(fit.interval(method="bootstrap", replications=2000), fit.interval())
    assert (np.abs(gaps) < 0.3 * fit.stderr).all()


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.where(X[3] == X, -1, COUNTS), {}, "position 3 .* negative"),
        (np.where(X[5] == X, 2.5, COUNTS), {}, "2.5 at position 5 .* whole number"),
        (COUNTS, {"family": Binomial(10)}, "more successes than trials"),
        (COUNTS, {"family": Binomial([10, 20])}, "trials has shape"),
        (COUNTS, {"sigma": 1}, "family cannot be combined with sigma"),
        (COUNTS, {"correlation": "ar1"}, "correlation cannot be combined with family"),
        (COUNTS, {"family": "poisson"}, "family must be jc.families"),
        (COUNTS, {"family": Poisson}, "family must be jc.families"),
    ],
)
def test_bad_counts_and_options_are_named(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.fit(growth, X, y, START, **{"family": Poisson(), **options})


@pytest.mark.parametrize(
    ("start", "message"), [(-1.0, "position 1 .* negative"), (1.0, "position 0 .* zero")]
)
def test_an_impossible_mean_at_the_start_is_named(start, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(lambda x, k: k * x, X, COUNTS, start, family=Poisson())


def test_negative_binomial_tails_have_the_derivatives_of_scipys():
    y, above = np.tile([0.0, 3, 7], 2), np.repeat([False, True], 3)
    point, step = np.array([4.0, 0.3]), 1e-5

    def theirs(mean, dispersion):
        law = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
        return np.where(above, law.logsf(y - 1), law.logcdf(y))

    with jax.enable_x64():
        slopes = jax.jit(jax.jacfwd(lambda t: NegativeBinomial().log_tail(y, *t, above)))(point)
    wanted = [(theirs(*point + h) - theirs(*point - h)) / (2 * step) for h in step * np.eye(2)]
    assert_allclose(np.transpose(slopes), wanted, atol=1e-6)


def test_the_negative_binomial_density_equals_scipys_at_any_dispersion():
    y, dispersion = np.meshgrid([0.0, 1, 7, 300], np.geomspace(1e-4, 1e4, 9))
    with jax.enable_x64():
        found = jax.jit(NegativeBinomial().logpdf)(y, 5.0, dispersion)
    assert_allclose(found, stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + 5 * dispersion)), 1e-10)


class Gamma(Law):
    """A new family, as the manual says to write one."""

    order: np.ndarray

    def logpdf(self, y, fitted, dispersion=None):
        return jax.scipy.stats.gamma.logpdf(y, self.order, scale=fitted / self.order)

    def pointwise(self, y, fitted, dispersion):
        parts = y / fitted - 1 - jnp.log(y / fitted), (fitted - y) / fitted**2, 1 / fitted**2
        return Pointwise(*(self.order * part for part in parts))

    def variance(self, fitted, dispersion):
        return fitted**2 / self.order

    def faults(self, observations):
        return [(observations <= 0, "a time is positive")]

    sample = quantile = log_tail = None  # which a fit does not need


def test_a_new_law_fits_a_batch_with_each_rows_own_array_in_any_units():
    orders = np.array([TRIALS, TRIALS[::-1]])
    units = np.array([[1], [1e-3]])
    ys = units * np.random.default_rng(1).gamma(orders, np.exp(1 - X) / orders)
    fits = jc.fit_many(growth, X, ys, START, family=Gamma(orders))
    family = sm.families.Gamma(sm.families.links.Log())
    for y, order, theta, stderr in zip(ys, orders, fits.theta, fits.stderr, strict=True):
        model = sm.GLM(y, DESIGN, family, var_weights=order)
        assert_allclose(theta, model.fit(tol=1e-13).params, rtol=1e-6)
        information = -model.hessian(theta, scale=1, observed=True)
        assert_allclose(stderr, np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-6)
    assert_allclose(fits[1].leverage, model.fit().get_hat_matrix_diag(observed=False), rtol=1e-6)
