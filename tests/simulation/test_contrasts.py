import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, L2Density, LogDensity, Mean, Moments, Quantile, Regression
from tests.simulation.base import GRID, N, Y, calibrate, location_scale
from tests.simulation.dense import dense_risk

SKEWED = stats.gamma(3).ppf(GRID)
DRAWS = np.random.default_rng(0).normal(size=3000)


def shifted(x, theta):
    return theta + x


@pytest.mark.parametrize("smoothing", ["both", "simulation"])
@pytest.mark.parametrize("kind", [LogDensity, L2Density])
def test_objective_and_its_gradient_follow_the_formula(kind, smoothing):
    bandwidth = 1.06 * stats.iqr(SKEWED) / 1.349 * N**-0.2 if smoothing == "both" else None
    contrast, theta = kind(bandwidth, smoothing), np.array([2.5, 1.4])
    with jax.enable_x64():
        risk = jc.objective(location_scale, SKEWED, inputs=DRAWS, contrast=contrast)
        value, gradient = jax.jit(jax.value_and_grad(risk))(theta)

    def dense(theta):
        return dense_risk(contrast, SKEWED, location_scale(DRAWS, theta))

    assert float(value) == pytest.approx(dense(theta), rel=2e-5, abs=1e-6)
    slope = optimize.approx_fprime(theta, dense, 1e-6)
    np.testing.assert_allclose(np.array(gradient), slope, atol=1e-3 * np.abs(slope).max())


def test_objective_runs_in_the_users_precision_under_vmap():
    def sampler(key, size):
        return jax.random.normal(key, (size,))

    risk = jc.objective(lambda x, p: p["mean"] + p["sd"] * x, Y, inputs=sampler, m=20_001)
    means = np.linspace(0, 2, 5, dtype=np.float32)
    risks = jax.jit(jax.vmap(lambda mean: risk({"sd": 2, "mean": mean})))(means)
    assert risks.dtype == jnp.float32
    assert means[np.argmin(np.array(risks))] == 1


@pytest.mark.parametrize("kind", [LogDensity, L2Density])
def test_published_estimator_minimises_the_dense_risk(kind):
    contrast, draws = kind(smoothing="simulation"), stats.norm.ppf((np.arange(1500) + 0.5) / 1500)
    cal = calibrate(inputs=draws, contrast=contrast)

    def dense(theta):
        return dense_risk(contrast, Y, location_scale(draws, theta))

    for move in (*np.diag(cal.stderr / 100), *np.diag(-cal.stderr / 100)):
        assert dense(cal.theta + move) > dense(cal.theta)
    np.testing.assert_allclose(cal.theta, [1, 2], atol=0.1)
    np.testing.assert_allclose(cal.stderr, [0.17, 0.13], rtol=0.25)
    np.testing.assert_allclose(cal.simulation_share, N / (N + 1500), rtol=0.6)


def test_published_log_density_counts_an_observation_far_beyond_the_draws():
    contrast, y = LogDensity(smoothing="simulation"), np.append(Y[1:], 50)
    draws = stats.norm.ppf((np.arange(1500) + 0.5) / 1500)
    with pytest.warns(jc.MisfitWarning):
        cal = calibrate(y, inputs=draws, contrast=contrast)

    def dense(theta):
        return dense_risk(contrast, y, location_scale(draws, theta))

    for move in (*np.diag(cal.stderr / 100), *np.diag(-cal.stderr / 100)):
        assert dense(cal.theta + move) > dense(cal.theta)


def test_mean_of_a_wrong_simulator_has_the_samples_own_error():
    with pytest.warns(jc.IdentifiabilityWarning, match=r"determine theta\[1\]:"):
        cal = calibrate(SKEWED, [0, 10], inputs=DRAWS, contrast=Mean())
    assert cal.theta[1] == pytest.approx(10, abs=0.2)
    data, simulation = SKEWED.var(ddof=1) / N, (cal.theta[1] * DRAWS).var() / len(DRAWS)
    assert cal.stderr[0] == pytest.approx((data + simulation) ** 0.5, rel=0.01)
    assert cal.simulation_share[0] == pytest.approx(simulation / (data + simulation), rel=0.01)
    assert 19 * simulation / data * 3000 <= cal.enough_m < 40 * simulation / data * 3000
    # The draws' error moves the estimate and the simulated mean in opposite ways.
    mean = cal.predict(Mean())
    assert mean.value == pytest.approx(SKEWED.mean(), abs=1e-4)
    assert mean.stderr == pytest.approx(data**0.5, rel=1e-3)


def test_exceedance_matches_its_own_probability():
    cal = calibrate(SKEWED, -50.0, shifted, contrast=Exceedance(4.0))
    share = np.mean(SKEWED >= 4)
    assert cal.theta == pytest.approx(4 - stats.norm.isf(share), abs=0.02)
    predicted = cal.predict(Exceedance(4.0))
    assert predicted.value == pytest.approx(share, abs=(share * (1 - share) / cal.m) ** 0.5)
    assert predicted.stderr == pytest.approx((share * (1 - share) / N) ** 0.5, rel=0.05)


def test_quantile_is_determined_though_the_parameters_are_not():
    with pytest.warns(jc.IdentifiabilityWarning):
        cal = calibrate(SKEWED, [0, 0.2], contrast=Quantile(0.8))
    assert np.isinf(cal.stderr).all()
    predicted, law = cal.predict(Quantile([0.8, 0.1])), stats.gamma(3)
    assert predicted.value[0] == pytest.approx(law.ppf(0.8), abs=0.01)
    assert predicted.stderr[0] == pytest.approx((0.16 / N) ** 0.5 / law.pdf(law.ppf(0.8)), rel=0.1)
    assert predicted.stderr[1] == np.inf


def test_moments_give_the_method_of_moments():
    cal = calibrate(SKEWED, inputs=DRAWS, contrast=Moments(lambda y: jnp.array([y, y**2])))
    scale = SKEWED.std() / DRAWS.std()
    np.testing.assert_allclose(cal.theta, [SKEWED.mean() - scale * DRAWS.mean(), scale], rtol=1e-5)


def test_users_own_contrast_gets_inference():
    class Poisson:
        def features(self, y):
            return y

        def psi(self, rho, y):
            return 1e-9 * (rho - y * jnp.log(rho))

    draws = np.exp(DRAWS / 2)
    cal = calibrate(SKEWED, 1.0, lambda x, theta: theta * x, inputs=draws, contrast=Poisson())
    assert cal.theta == pytest.approx(SKEWED.mean() / draws.mean(), rel=1e-5)
    relative = SKEWED.var(ddof=1) / SKEWED.mean() ** 2 / N + draws.var() / draws.mean() ** 2 / 3000
    assert cal.stderr == pytest.approx(cal.theta * relative**0.5, rel=0.01)


def test_regression_is_least_squares_and_each_contrast_wins_on_its_own_risk():
    x = np.random.default_rng(1).normal(size=N)
    y = np.sin(x) + np.random.default_rng(2).normal(size=N)
    regression = calibrate(y, contrast=Regression(x))
    fit = jc.fit_linear(np.column_stack([np.ones(N), x]), y)
    np.testing.assert_allclose(regression.theta, fit.theta, rtol=1e-8)
    np.testing.assert_allclose(regression.stderr, fit.stderr, rtol=1e-8)
    assert regression.predict(Mean()).stderr == pytest.approx(fit.stderr[0], rel=0.05)

    comparison = jc.compare(regression, calibrate(y))
    assert comparison.risks[0, 0] == pytest.approx(fit.rss / N)
    np.testing.assert_array_equal(comparison.risks.argmin(axis=0), [0, 1])
    with pytest.raises(ValueError, match="same observations"):
        jc.compare(regression, calibrate())


def test_correlated_outputs_give_nearly_the_likelihood_estimate():
    def simulator(x, p):
        return p["mean"] + jnp.array([p["a"] * x[0], p["b"] * x[0] + p["c"] * x[1]])

    n, law = 600, stats.multivariate_normal(np.zeros(2))
    y = np.random.default_rng(0).multivariate_normal([1, -300], [[4, 180], [180, 10_000]], n)
    start = {"mean": [0, 0], "a": 1, "b": 0, "c": 10}
    cal = calibrate(y, start, simulator, inputs=law, m=30_000)
    lower = np.linalg.cholesky(np.cov(y.T))
    best = np.array([*y.mean(axis=0), lower[0, 0], *lower[1]])
    errors = np.sqrt(np.diag(cal.cov))
    assert (np.abs(np.hstack(list(cal.theta.values())) - best) < 0.7 * errors).all()
    np.testing.assert_allclose(errors[:2], y.std(axis=0) / n**0.5, rtol=0.15)
    assert cal.density([[1, -300]]) == pytest.approx(
        1 / (2 * np.pi * lower.diagonal().prod()), rel=0.2
    )
    assert cal.simulate(7).shape == (7, 2)
