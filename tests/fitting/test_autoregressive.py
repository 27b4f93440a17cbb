import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, signal

import jaxcal as jc

X = np.linspace(0, 4, 100)
DESIGN = np.c_[np.ones(100), X]
NOISE = signal.lfilter([0.6], [1, -0.8], np.random.default_rng(0).normal(size=(1000, 200)))[:, 100:]
YS = 1 + 0.5 * X + NOISE


@pytest.mark.parametrize("gaps", [[], [0, 10, 11, 50]])
def test_rho_maximises_the_restricted_likelihood_and_the_rest_is_gls(gaps, tmp_path):
    kept = np.delete(np.arange(100), gaps)

    def gls(rho):
        return sm.GLS(YS[0, kept], DESIGN[kept], rho ** np.abs(kept - kept[:, None])).fit()

    def restricted(rho):
        fit = gls(rho)
        determinants = (
            np.linalg.slogdet(fit.model.sigma)[1] - np.linalg.slogdet(fit.normalized_cov_params)[1]
        )
        return fit.df_resid * np.log(fit.ssr) + determinants

    y = YS[0].copy()
    y[gaps] = np.nan
    fit = jc.fit_linear(DESIGN, y, correlation="ar1", nan_policy="omit")
    assert_allclose(
        fit.rho,
        optimize.minimize_scalar(restricted, bounds=(0, 0.99), options={"xatol": 1e-9}).x,
        1e-6,
    )
    wanted = gls(fit.rho)
    assert_allclose([*fit.theta, *fit.stderr], [*wanted.params, *wanted.bse], 1e-6)
    assert_allclose([fit.sigma**2, fit.loglik], [wanted.scale, wanted.llf], 1e-6)
    fit.save(tmp_path / "fit")
    assert repr(jc.load(tmp_path / "fit")) == repr(fit) and "correlated" not in repr(fit)


def test_intervals_cover_in_a_batch():
    fits = jc.fit_many(lambda x, a, b: a + b * x, X, YS, [0.0, 0.0], correlation="ar1")
    low, high = fits.interval()
    coverage = np.mean((low < [1, 0.5]) & (high > [1, 0.5]), axis=0)
    assert ((coverage > 0.93) & (coverage < 0.97)).all()
    assert abs(fits.rho.mean() - 0.8) < 0.02


def test_a_study_needs_generate():
    with pytest.raises(ValueError, match="correlation needs generate"):
        jc.study_fit(lambda x, k: k * x, X, 1.0, noise=1.0, correlation="ar1", replications=9)
