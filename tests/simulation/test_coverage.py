"""A quick part of benchmarks/coverage.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxcal as jc
from benchmarks.simulators import KNOWN, LEVELS, Known
from jaxcal.contrasts import Exceedance, L2Density, LogDensity, Mean, Quantile
from tests.simulation.dense import dense_risk

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

NORMAL = KNOWN["normal"]


def study(known, replications=400, **options):
    return jc.study_calibration(
        known.simulator, known.truth, inputs=known.law, replications=replications, **options
    )


def assert_covers(coverage, replications, least=0.92):
    """Within the promised range, allowing two of this small study's own standard errors."""
    slack = 2 * (0.95 * 0.05 / replications) ** 0.5
    assert np.all((least - slack < coverage) & (coverage < 0.98 + slack))


@pytest.mark.parametrize(
    ("name", "contrast"),
    [
        ("g-and-k", LogDensity()),
        ("Student", L2Density()),
        ("lognormal", Quantile(LEVELS[::2])),
        ("normal", Exceedance(NORMAL.quantiles(LEVELS))),
        ("exponential", Mean()),
    ],
    ids=str,
)
def test_intervals_cover_where_half_the_variance_is_the_simulations(name, contrast):
    result = study(KNOWN[name], n=1000, m=1000, draws="random", contrast=contrast)
    assert result.failures == 0
    assert_covers(result.coverage, 400)
    np.testing.assert_allclose(result.stderr.mean(axis=0), result.rmse, rtol=0.15)
    # The draws double the variance. Three quantiles give a scale 1.5 times the least error.
    ratios = result.rmse / (2**0.5 * KNOWN[name].likelihood_errors(1000))
    assert ((ratios > 0.85) & (ratios < 1.7)).all()


def normal_or_two_modes(x, theta):
    """One simulator for two studies, which then share a program."""
    modes = jnp.where(x["u"] < 0.5, theta[0] * x["z"], theta[1] + x["z"])
    return jnp.where(x["modes"] == 2, modes, NORMAL.simulator(x["z"], theta))


def large_study(modes, truth, replications, **options):
    inputs = {"modes": modes, "u": stats.uniform(), "z": stats.norm()}
    known = Known(normal_or_two_modes, truth, inputs)
    return study(known, replications, n=1000, m=20_000, **options)


def test_narrow_modes_keep_errors_within_twice_those_of_maximum_likelihood():
    result = large_study(2, [0.5, 50.0], 400, start=[1, 40])
    best = np.array([0.5 / 1000**0.5, 1 / 500**0.5])
    assert (result.rmse < 2 * best).all()
    assert (result.stderr.mean(axis=0) < 2 * best).all()


def test_error_falls_with_n_and_m_as_that_of_maximum_likelihood():
    tail = {"q99": (Quantile(0.99), NORMAL.quantiles(0.99))}
    small = study(NORMAL, n=30, m=3000, predict=tail)
    large = large_study(1, NORMAL.truth, 400)
    for result, n in ((small, 30), (large, 1000)):
        np.testing.assert_allclose(result.rmse, [2 / n**0.5, 2 / (2 * n) ** 0.5], rtol=0.2)
    assert_covers(small.coverage, 400, least=0.9)
    assert_covers(small.predictions["q99"].coverage, 400, least=0.88)


def test_intervals_of_a_wrong_simulator_cover_the_contrasts_own_best():
    contrast = LogDensity(bandwidth=0.1)
    # At a fixed bandwidth, evenly spaced data and draws stand in for infinitely many.
    levels = (np.arange(1000) + 0.5) / 1000

    def risk(scale):
        return dense_risk(contrast, levels, stats.norm.ppf(levels, 0.5, scale), m=20_000)

    best = [0.5, optimize.minimize_scalar(risk, bounds=(0.2, 0.4)).x]
    result = study(
        NORMAL._replace(truth=best),
        n=1000,
        m=20_000,
        contrast=contrast,
        generate=lambda key: jax.random.uniform(key, (1000,)),
    )
    assert (np.abs(result.bias) < 0.3 * result.rmse).all()
    assert_covers(result.coverage[0], 400)
    # For the scale, the larger variance is that under the simulator, of normal data.
    assert result.coverage[1] >= 0.92
    assert result.rmse[1] < result.stderr[:, 1].mean() < 1.1 * best[1] / 2000**0.5


def test_ready_arrays_are_refused():
    with pytest.raises(ValueError, match="draws of its own"):
        study(NORMAL._replace(law=np.arange(9.0)), n=10)
