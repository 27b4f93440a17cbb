"""Observations under recorded conditions."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.contrasts import LogDensity, Mean, Quantile
from tests.simulation.base import N, calibrate


def under_load(x, theta):
    return theta[0] + theta[1] * x["load"] + jnp.exp(theta[2] + theta[3] * x["load"]) * x["z"]


def likelihood_estimate(y, load):
    def misfit(t):
        return -stats.norm.logpdf(y, t[0] + t[1] * load, np.exp(t[2] + t[3] * load)).sum()

    theta = optimize.minimize(misfit, [1, 30, 0, 1]).x
    rows, sd = np.stack([np.ones_like(load), load]), np.exp(theta[2] + theta[3] * load)
    parts = [np.linalg.inv(rows * weight @ rows.T).diagonal() for weight in (sd**-2, 2)]
    return theta, np.sqrt(np.concatenate(parts))


@pytest.mark.parametrize("distinct", [3, N], ids=["few", "one each"])
def test_conditions_give_nearly_the_likelihood_estimate(distinct):
    random = np.random.default_rng(0)
    load = random.permutation(np.resize(np.linspace(0, 1, distinct), N))
    y = 1 + 30 * load + np.exp(-0.5 + load) * random.normal(size=N)
    options = {"inputs": {"z": stats.norm()}, "conditions": {"load": load}, "m": 20_000}
    cal = calibrate(y, [0, 0, 0, 0], under_load, **options)
    best, errors = likelihood_estimate(y, load)
    assert (np.abs(cal.theta - best) < 0.7 * errors).all()
    np.testing.assert_allclose(cal.stderr, errors, rtol=0.25)
    assert cal.check.passed

    new = cal.predict(Mean(), at={"load": 1.5})
    gradient = np.array([1, 1.5, 0, 0])
    assert new.value == pytest.approx(gradient @ cal.theta, abs=0.08)
    assert new.stderr == pytest.approx((gradient @ cal.cov @ gradient) ** 0.5, rel=0.05)
    assert cal.simulate(20_000).mean() == pytest.approx(y.mean(), abs=0.4)
    with pytest.raises(ValueError, match="at names 'speed'"):
        cal.predict(Mean(), at={"speed": 1})


def test_quantile_with_a_condition_for_each_observation_is_quantile_regression():
    from statsmodels.api import QuantReg

    random = np.random.default_rng(0)
    load = random.random(N)
    y = 1 + 5 * load + random.exponential(size=N)
    cal = calibrate(
        y,
        simulator=lambda x, theta: theta[0] + theta[1] * x["load"] + x["z"],
        inputs={"z": stats.norm()},
        conditions={"load": load},
        contrast=Quantile(0.75),
        m=20_000,
    )
    reference = QuantReg(y, np.column_stack([np.ones(N), load])).fit(0.75)
    assert (
        np.abs(cal.theta + np.array([stats.norm.ppf(0.75), 0]) - reference.params)
        < 0.5 * reference.bse
    ).all()
    np.testing.assert_allclose(cal.stderr, reference.bse, rtol=0.4)


def test_a_point_mass_that_differs_by_condition_gives_the_likelihood_estimate():
    def capped(x, theta):
        return jnp.minimum(theta[0] * x["z"] ** (1 / theta[1]), x["cap"])

    caps = np.linspace(0.5, 4, N)
    levels = (np.arange(N) * 0.618034 + 0.5) % 1  # spread evenly under each range of caps
    y = np.minimum(stats.weibull_min(1.5, scale=2).ppf(levels), caps)
    options = {"inputs": {"z": stats.expon()}, "conditions": {"cap": caps}, "m": 20_000}
    cal = jc.calibrate(capped, y, [1, 1], **options)

    def misfit(theta):
        law = stats.weibull_min(theta[1], scale=theta[0])
        return -np.where(y < caps, law.logpdf(y), law.logsf(y)).sum()

    best = optimize.minimize(misfit, [2, 1.5]).x
    hessian = optimize.approx_fprime(best, lambda t: optimize.approx_fprime(t, misfit, 1e-5), 1e-3)
    errors = np.sqrt(np.diag(np.linalg.inv(hessian)))
    assert (np.abs(cal.theta - best) < errors).all()
    assert_allclose(cal.stderr, errors, rtol=0.25)
    assert cal.check.passed


def wave(x, theta):
    return theta[0] * jnp.sin(theta[1] * x["load"]) + theta[2] * x["z"]


@pytest.mark.filterwarnings("ignore::jaxcal.MisfitWarning")
@pytest.mark.parametrize(("contrast", "unit"), [(LogDensity(), 1), (Mean(), 1), (Mean(), 1e-4)])
def test_more_starts_find_the_best_optimum_across_zero_in_any_units(contrast, unit):
    load = np.resize(np.linspace(0, 3, 12), 400)
    y = unit * (np.random.default_rng(0).normal(size=400) - np.sin(2 * load))
    options = {"inputs": {"z": stats.norm()}, "conditions": {"load": load}, "m": 2048}
    options |= {"contrast": contrast, "bounds": {"theta[1]": (0.5, 6)}, "fixed": ["theta[2]"]}
    assert jc.calibrate(wave, y, [0.2 * unit, 5.5, unit], **options).theta[1] > 3
    cal = jc.calibrate(wave, y, [0.2 * unit, 5.5, unit], starts=8, **options)
    assert (np.abs(cal.theta - [-unit, 2, unit]) <= 4 * cal.stderr).all()
