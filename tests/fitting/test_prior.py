import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxcal as jc

X = np.linspace(0, 1, 12)
DESIGN = np.c_[np.ones(12), X, X**2]
Y = DESIGN @ [1, 2, -1] + np.random.default_rng(0).normal(0, 0.2, 12)


def parabola(x, a, b, c):
    return a + b * x + c * x**2


def posterior(sigma, mean, sd):
    precision = np.diag([0, 0, sd**-2.0])
    cov = np.linalg.inv(DESIGN.T @ DESIGN / sigma**2 + precision)
    return cov @ (DESIGN.T @ Y / sigma**2 + precision @ [0, 0, mean]), cov


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(-3, 3), st.floats(1e-3, 1e3))
def test_known_noise_gives_the_closed_form(mean, sd):
    fit = jc.fit(parabola, X, Y, [0.0, 0.0, 0.0], sigma=0.2, priors={"c": (mean, sd)})
    theta, cov = posterior(0.2, mean, sd)
    assert_allclose(fit.theta, theta, atol=1e-8)
    assert_allclose(fit.cov, cov, 1e-7, 1e-14)
    assert fit.n == 12
    assert_allclose(fit.rss, np.sum(fit.residuals**2) / 0.04)
    assert_allclose(fit.leverage, np.diag(DESIGN @ cov @ DESIGN.T) / 0.04, 1e-7)


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_unknown_noise_gives_the_closed_form_at_its_estimate(unit, tmp_path):
    fit = jc.fit_linear(
        DESIGN, unit * Y, names=list("abc"), priors={"c": (-0.5 * unit, 0.3 * unit)}
    )
    theta, cov = posterior(fit.sigma / unit, -0.5, 0.3)
    assert_allclose(fit.theta / unit, theta, 1e-7)
    assert_allclose(fit.cov / unit**2, cov, 1e-6)
    assert_allclose(fit.sigma**2, np.sum(fit.residuals**2) / (12 - fit.leverage.sum()), 1e-6)
    fit.save(tmp_path / "fit")
    assert repr(jc.load(tmp_path / "fit")) == repr(fit)


def test_profile_and_bootstrap_count_the_prior():
    fit = jc.fit(parabola, X, Y, [0.0, 0.0, 0.0], sigma=0.2, priors={"c": (-0.5, 0.3)})
    assert_allclose(fit.interval(method="profile"), fit.interval(), 1e-5)
    gaps = np.subtract(fit.interval(method="bootstrap", replications=4000), fit.interval())
    assert (np.abs(gaps) < 0.15 * fit.stderr).all()


def test_a_study_redraws_the_priors_mean():
    study = jc.study_fit(
        parabola, X, [1.0, 2.0, -1.0], noise=0.2, priors={"c": (5.0, 0.3)}, replications=4000
    )
    assert ((study.coverage > 0.935) & (study.coverage < 0.965)).all()


def test_a_prior_stands_in_for_an_observation():
    fit = jc.fit_linear(DESIGN[:2], Y[:2], sigma=0.2, priors={"theta[2]": (-0.5, 0.3)})
    assert_allclose([fit.theta[2], fit.stderr[2]], [-0.5, 0.3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"d": (0, 1)}}, "priors names 'd', but the parameters are a, b, c"),
        ({"priors": {"c": (0, 0)}}, r"priors\['c'\] .* positive sd"),
        ({"priors": {"c": 1.0}}, r"\(mean, sd\)"),
        ({"priors": {"c": (0, 1)}, "fixed": ["c"]}, "both fixed and in priors"),
    ],
)
def test_bad_priors_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.fit(parabola, X, Y, [0.0, 0.0, 0.0], **options)
