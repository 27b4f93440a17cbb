"""The scale on which densities are compared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxcal.contrasts import Quantile
from jaxcal.runtime.programs import run
from jaxcal.simulation.contrasts.warps import through_quantiles
from tests.simulation.base import N, calibrate

SIZE = 1000
SCORES = stats.norm.ppf((np.arange(SIZE) + 0.5) / SIZE)
BANDWIDTH = 1.06 * SIZE**-0.2
NOISE = np.random.default_rng(0).normal(size=N)


def _own_warp(ordered):
    warp = through_quantiles(ordered, SIZE, 1e6, 1e-300, 1.0)
    return jax.jvp(warp, (ordered,), (jnp.ones_like(ordered),))


def warped(sample):
    """A sorted sample through its own warp, and the slopes there."""
    return run(_own_warp, "float64", np.sort(sample))


@pytest.mark.parametrize("spread", [0.5, 2, 4, 20])
def test_a_lognormal_sample_comes_out_as_its_log_does(spread):
    inner = np.abs(SCORES) < 2.3
    found, wanted = warped(np.exp(spread * SCORES))[0], warped(SCORES)[0]
    assert_allclose(found[inner], wanted[inner], atol=BANDWIDTH)


def test_the_slope_is_the_derivative_of_the_warp():
    sample = np.sinh(2 * SCORES)
    values, slopes = warped(sample)
    assert_allclose(slopes[5:-5], np.gradient(values, sample)[5:-5], rtol=0.03)


@pytest.mark.parametrize("ties", [100, 249, 700, 995])
def test_a_point_mass_leaves_the_warp_increasing(ties):
    sample = np.minimum(SCORES, SCORES[-ties])
    values, slopes = warped(sample)
    assert (np.diff(values[: SIZE - ties]) > 0).all()
    assert slopes.min() > 0 and slopes.max() < 100


@pytest.mark.parametrize("far", [3, 20, 300])
def test_a_far_mode_stays_apart(far):
    sample = np.append(
        stats.norm.ppf((np.arange(SIZE - far) + 0.5) / (SIZE - far)), 30 + SCORES[:far]
    )
    values, _ = warped(sample)
    assert values[-far] - values[-far - 1] > 4 * BANDWIDTH


@pytest.mark.parametrize(
    ("count", "centre", "spread"),
    [(20, -12, 2), (300, -12, 2), (20, -6, 1), (20, -8, 2), (7, 25, 4)],
)
def test_a_mode_that_is_decades_away_is_resolved_as_in_logs(count, centre, spread):
    mode, bulk = (stats.norm.ppf((np.arange(k) + 0.5) / k) for k in (count, SIZE - count))
    logs = np.sort(np.append(centre + mode / 2, spread * bulk))
    (found, slopes), (wanted, log_slopes) = warped(np.exp(logs)), warped(logs)
    assert_allclose(found - found[SIZE // 2], wanted - wanted[SIZE // 2], atol=BANDWIDTH)
    assert np.abs(np.log(slopes * np.exp(logs) / log_slopes)).max() < np.log(2)


def exponentiated(x, theta):
    return jnp.exp(theta[0] + theta[1] * x)


@pytest.mark.parametrize("spread", [2, 4, 12])
def test_many_decades_give_what_their_logs_do(spread):
    logs = 5 + spread * NOISE
    found, wanted = calibrate(np.exp(logs), simulator=exponentiated), calibrate(logs)
    assert (np.abs(found.theta - wanted.theta) < 0.5 * wanted.stderr).all()
    assert_allclose(found.stderr, wanted.stderr, rtol=0.15)
    assert_allclose(found.stderr, logs.std() / np.sqrt([N, 2 * N]), rtol=0.15)


def test_predictions_over_many_decades_are_the_lognormals():
    cal = calibrate(np.exp(5 + 4 * NOISE), simulator=exponentiated)
    (centre, spread), levels = cal.theta, np.array([0.01, 0.99])
    law, z = stats.lognorm(spread, scale=np.exp(centre)), stats.norm.ppf(levels)
    found = cal.predict(Quantile(levels))
    assert_allclose(found.value, law.ppf(levels), rtol=0.15)
    gradients = np.column_stack([np.ones(2), z])
    errors = np.sqrt(np.diag(gradients @ cal.cov @ gradients.T))
    assert_allclose(found.stderr / found.value, errors, rtol=0.1)
    points = np.append(law.ppf(np.linspace(0.01, 0.99, 8)), -1)
    assert_allclose(cal.density(points), law.pdf(points), rtol=0.1)
