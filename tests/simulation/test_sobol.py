"""Scrambled Sobol draws, and the honesty of the errors that they give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Mean, Regression
from jaxcal.simulation.draws.inputs import read_inputs
from jaxcal.simulation.draws.sources import SOBOL
from jaxcal.simulation.draws.sources.sobol import SCRAMBLES
from tests.simulation.base import N, Y, calibrate

M, SHARDS, SEEDS = 1024, 2, 400
POINTS = M // SHARDS // SCRAMBLES
DIMENSIONS = np.array([0, 1, 2, 31, 32, 500], np.uint32)
STREAMS = np.column_stack([np.zeros(SEEDS), np.arange(SEEDS)]).astype(np.uint32)
SPREAD = 4 * (2 / SEEDS) ** 0.5  # four standard errors of a variance

ranks = jax.jit(SOBOL.ranks, static_argnums=2)


@jax.jit
def words(stream, numbers):
    return SOBOL.words(stream, numbers, DIMENSIONS, SHARDS)


@pytest.fixture(scope="module")
def uniforms():
    """(seeds, draws, dimensions), less ½."""
    return (np.array([words(stream, np.arange(M)) for stream in STREAMS]) + 0.5) / 2**32 - 0.5


@settings(derandomize=True, deadline=None, max_examples=20)
@given(seed=st.integers(0, 2**32 - 1), run=st.sampled_from([0, 1, 255, 256, 10**6]))
def test_every_run_of_a_scramble_is_a_net(seed, run):
    found = np.array(words(np.array([seed, 0], np.uint32), run * M + np.arange(M)), np.int64)
    for points in found.reshape(POINTS, -1, len(DIMENSIONS)).swapaxes(0, 1):
        assert (np.arange(64) == np.sort(points >> 26, axis=0).T).all()
        for bits in range(7):  # the first two dimensions fill every box of 1/64 once
            boxes = (points[:, 0] >> (32 - bits) << 6) + (points[:, 1] >> (26 + bits))
            assert len(set(boxes)) == 64


def test_each_draw_is_uniform_and_a_mean_has_the_variance_of_stratified_sampling(uniforms):
    assert stats.kstest(uniforms[:, :16].ravel() + 0.5, "uniform").pvalue > 1e-4
    assert_allclose(np.mean(uniforms.mean(axis=1) ** 2, axis=0), 1 / (12 * M * POINTS**2), SPREAD)


def test_inputs_beyond_the_sequence_interact_as_independent_draws_do(uniforms):
    # A shuffled run of k points has k / (k − 1) times their variance, and the first runs are short.
    products = uniforms[..., [0, 0, 4, 3]] * uniforms[..., [4, 5, 5, 5]]
    assert_allclose(np.mean(products.mean(axis=1) ** 2, axis=0), 1.13 / (144 * M), SPREAD)


@pytest.mark.parametrize("rows", [2, 16, 64])
def test_draws_that_take_conditions_in_turn_are_no_worse_than_independent(uniforms, rows):
    first = np.array(ranks(np.arange(M), np.int32(M), SHARDS)) % rows == 0
    assert first.sum() == M / rows
    variances = np.mean(uniforms[:, first].mean(axis=1) ** 2, axis=0)
    assert variances.mean() < (1 + SPREAD) * rows / (12 * M)


def test_the_scrambles_and_the_bootstrap_both_tell_the_variance_over_seeds(uniforms):
    influence = 5 + np.cos(9 * uniforms[..., :3].sum(axis=-1, keepdims=True))
    numbers, ones = np.arange(M), np.ones(M)

    def estimates(stream, influence):
        blocks = [
            SOBOL.moments(influence[part], ones[part], numbers[part], SHARDS)
            for part in (slice(301), slice(301, M))
        ]
        weights = SOBOL.bootstrap_weights(stream, numbers, SHARDS)
        by_scrambles = SOBOL.covariance(jax.tree.map(jnp.add, *blocks))[0, 0]
        return by_scrambles, ((weights - 1) @ influence[:, 0]) ** 2

    found = np.mean(jax.jit(jax.vmap(estimates))(STREAMS, influence), axis=1)
    assert_allclose(found, influence.sum(axis=1).var(), rtol=1.4 * SPREAD)


def test_a_calibration_gains_thirtyfold_and_reports_its_own_noise():
    each = [calibrate(seed=seed) for seed in range(30)]
    variance = np.var([cal.theta for cal in each], axis=0, ddof=1)
    assert (30 * variance < each[0].stderr ** 2 * N / each[0].m).all()
    reported = np.mean([cal.simulation_share * cal.stderr**2 for cal in each], axis=0)
    assert ((reported > variance / 3) & (reported < 3 * variance)).all()


def shifted(x, theta):
    return theta + x


def test_enough_m_is_enough():
    enough = calibrate(Y, 0.0, shifted, contrast=Mean()).enough_m
    assert enough < 19 * N  # which independent draws would need
    assert calibrate(Y, 0.0, shifted, contrast=Mean(), m=enough).simulation_share < 0.05


def test_intervals_cover_where_a_few_scrambles_must_tell_nearly_all_the_variance():
    def rough(u, theta):
        return theta + jnp.sin(1e6 * u)

    options = {"inputs": stats.uniform(), "contrast": Mean(), "replications": 2000}
    study = jc.study_calibration(rough, 0.0, n=2000, m=64, **options)
    assert study.coverage == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / 2000) ** 0.5)
    assert study.rmse == pytest.approx((0.5 / 64 + 0.5 / 2000) ** 0.5, rel=0.1)


def test_simulated_outputs_are_independent():
    cal = calibrate()
    means = [cal.simulate(5000, seed=seed).mean() for seed in range(30)]
    assert np.std(means) == pytest.approx(cal.theta[1] / 5000**0.5, rel=0.5)


@pytest.mark.parametrize(
    ("inputs", "draws", "source", "m"),
    [
        ({"a": stats.norm([0, 0, 0]), "b": 1.0}, None, "sobol", 2**14),
        (stats.norm(np.zeros(8)), None, "sobol", 2**15),
        (stats.norm(np.zeros(9)), None, "sobol", 100_000),
        ({"a": stats.norm(), "b": stats.vonmises(2)}, None, "sobol", 100_000),
        ({"a": stats.norm(), "b": jc.keys()}, None, "sobol", 100_000),
        ({"a": stats.norm(), "b": Y}, None, "random", N),
        (stats.norm(), "random", "random", 100_000),
    ],
)
def test_the_defaults_follow_the_inputs(inputs, draws, source, m):
    read = read_inputs(inputs, draws)
    assert_array_equal([read.source.name, read.count(None, N)], [source, m])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": lambda key, size: jax.random.normal(key, (size,))}, "is a sampler"),
        ({"inputs": Y}, "ready arrays"),
        ({"inputs": None, "contrast": Regression(Y)}, "ready arrays"),
        ({"inputs": jc.keys()}, "none of the inputs has one"),
        ({"draws": "halton"}, "must be one of 'sobol', 'random'"),
    ],
)
def test_draws_that_cannot_be_made_are_refused(options, message):
    with pytest.raises(ValueError, match=f"draws.*{message}"):
        calibrate(**{"draws": "sobol", **options})
