"""Rare probabilities and far quantiles, against closed forms."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, Mean, Quantile
from jaxcal.numerics import layout
from jaxcal.runtime.programs import run
from jaxcal.simulation.rare.sampling import Points, Tail
from jaxcal.simulation.rare.sensitivity import log_gradient_by_differences
from tests.simulation import base

NORMAL, D = stats.norm(), 8
# Each is a function of the inputs, a level, and the probability of reaching it.
CASES = {
    "sum": (lambda z: z.sum() / D**0.5, 6.0, NORMAL.sf(6)),
    "two ways": (lambda z: jnp.maximum(z[0], -z[1]), 6.1, 2 * NORMAL.sf(6.1)),
    "a jump": (lambda z: z[0] + 50 * (z[1] > 6), 6.2, NORMAL.sf(6) + NORMAL.sf(6.2)),
    "every direction": (lambda z: z @ z, stats.chi2(D).isf(1e-9), 1e-9),
    "the centre": (lambda z: -z[:3] @ z[:3], -stats.chi2(3).ppf(1e-9), 1e-9),
    "bounded": (lambda z: jnp.tanh(z[0]), 2.0, 0.0),
    "undefined": (lambda z: jnp.where(z[1] < -5.5, jnp.nan, z[0]), 6.0, np.nan),
}


def simulator(x, shift):
    """Every case in one program, which `at=` chooses among."""
    values = jnp.stack([function(x["z"]) for function, _, _ in CASES.values()])
    return shift + jnp.sum(values, where=np.arange(len(CASES)) == x["case"])


@functools.cache
def calibration():
    inputs = {"z": stats.norm(np.zeros(D)), "case": 0.0}
    return jc.calibrate(simulator, (base.Y - 1) / 2, 0.5, inputs=inputs, m=512, contrast=Mean())


def predicted(cal, name):
    at = {"case": list(CASES).index(name)}
    return cal.predict(Exceedance(6.0), at=at, theta=6 - CASES[name][1])


@functools.cache
def reaching(name):
    return predicted(calibration(), name)


@pytest.mark.parametrize("name", list(CASES)[:5])
def test_a_probability_near_one_in_a_billion_is_within_its_small_error(name):
    found = reaching(name)
    assert found.stderr < 0.1 * found.value
    assert abs(found.value - CASES[name][2]) < 4 * found.stderr


def test_the_gradient_is_the_density():
    assert_allclose(reaching("sum").gradient, NORMAL.pdf(6), rtol=0.1)


def test_the_lower_tail_is_searched_too():
    found = calibration().predict(Exceedance(6.0), at={"case": 0}, theta=12.0)
    assert_allclose([1 - found.value, found.gradient], [NORMAL.sf(6), NORMAL.pdf(6)], rtol=0.1)


def test_an_impossible_event_keeps_the_bound_of_the_plain_draws():
    found = reaching("bounded")
    assert found.value == found.low == 0
    assert_allclose(found.high, 3.7 / 512, rtol=0.01)


def test_a_simulator_that_fails_on_inputs_as_likely_as_the_event_is_refused():
    with pytest.raises(ValueError, match="NaN for rare inputs"):
        reaching("undefined")


def test_a_loaded_result_finds_the_same(tmp_path):
    calibration().save(tmp_path / "saved")
    loaded = jc.load(tmp_path / "saved", simulator)
    assert predicted(loaded, "two ways").value == reaching("two ways").value


def test_far_quantiles_count_the_parameters_and_find_a_jump():
    cal, levels = calibration(), [1e-9, 1 - 1e-9]
    found = cal.predict(Quantile(levels), at={"case": 0})
    assert_allclose(found.value, cal.theta + NORMAL.ppf(levels), atol=0.02)
    assert_allclose(found.stderr, cal.stderr, rtol=0.02)
    # Half of the jump's probability lies beyond its middle.
    beyond = cal.predict(Quantile([1e-9, 1 - NORMAL.sf(6) / 2]), at={"case": 2})
    assert abs(beyond.value[1] - cal.theta - 50) < 0.15


def test_ready_draws_give_a_bound_or_say_what_to_pass():
    ready = NORMAL.ppf((np.arange(512) + 0.5) / 512)
    cal = jc.calibrate(lambda x, shift: shift + x, base.Y, 0.5, inputs=ready, contrast=Mean())
    with pytest.raises(ValueError, match=r"beyond the 512 draws.*scipy\.stats"):
        cal.predict(Quantile(1e-6))


def test_a_weighted_level_agrees_with_sorting():
    random = np.random.default_rng(0)
    tail = Tail(np.round(random.normal(size=300), 1), random.exponential(size=300) / 300)
    order = np.argsort(-tail.heights)
    for probability in (0.001, 0.2, 0.77):
        first = np.searchsorted(np.cumsum(tail.weights[order]), probability)
        assert run(Tail.level, "float64", tail, np.array(probability)) == tail.heights[order][first]


def _of_counts(scores, steps):
    def height(scores, change):
        return jnp.floor(change[0] + (1 + change[1]) * scores[:, 0])

    points = Points(scores, height(scores, jnp.zeros(2)))
    return log_gradient_by_differences(height, points, 6.0, steps)


def test_differences_give_the_gradient_of_a_simulator_that_jumps():
    scores = stats.truncnorm(6, np.inf).ppf((np.arange(8192) + 0.5) / 8192)[:, None]
    gradient = run(_of_counts, "float64", scores, np.array([[0.1, 0], [-0.05, 0.07]]))
    assert_allclose(gradient, NORMAL.pdf(6) / NORMAL.sf(6) * np.array([1, 6]), rtol=0.03)


def test_a_study_under_conditions_follows_each_estimate():
    gain = np.repeat([1.0, 2.0], [90, 10])

    def probability(scale):
        return np.exp(-36 / np.multiply.outer(scale, gain)).mean(axis=-1)

    with layout.using(layout.ACCELERATOR):
        study = jc.study_calibration(
            lambda x, scale: scale * x["gain"] * x["e"],
            1.0,
            n=len(gain),
            inputs={"e": stats.expon()},
            conditions={"gain": gain},
            m=512,
            contrast=Mean(),
            replications=4,
            predict={"tail": (Exceedance(36.0), probability(1.0))},
        )
    found = study.predictions["tail"]
    assert_allclose(found.value, probability(study.theta), rtol=0.15)
    log_error = 18 / study.theta**2 * study.stderr
    assert_allclose(found.stderr / found.value, log_error, rtol=0.15)
