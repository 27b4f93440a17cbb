"""Simulators that make their own noise from a key."""

import statistics

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Mean
from tests.simulation.base import GRID, N, calibrate

Y = stats.gamma(3).ppf(GRID)


def noisy(x, scale):
    assert jax.dtypes.issubdtype(x["key"].dtype, jax.dtypes.prng_key)
    return scale * (x["e"] + jax.random.exponential(x["key"], (2,)).sum())


def test_each_draw_has_its_own_key_also_after_saving(tmp_path):
    inputs = {"key": jc.keys(), "e": stats.expon()}
    cal = calibrate(Y, 2.0, noisy, inputs=inputs, contrast=Mean(), m=4096)
    assert cal.theta == pytest.approx(Y.mean() / 3, abs=4 * (2 / 4096) ** 0.5 / 3)
    assert cal.stderr == pytest.approx((3 / N + 2 / 4096) ** 0.5 / 3, rel=0.05)
    outputs = cal.simulate(2000)
    assert stats.kstest(outputs, stats.gamma(3, scale=cal.theta).cdf).pvalue > 1e-4
    with pytest.raises(ValueError, match="'key', which is a random key"):
        cal.simulate(1, at={"key": 3})
    cal.save(tmp_path / "keys")
    assert_array_equal(jc.load(tmp_path / "keys", noisy).simulate(2000), outputs)


@pytest.mark.parametrize("inputs", [jc.keys(), jax.random.split], ids=["keys", "sampler"])
def test_an_objective_takes_a_key_as_the_whole_draw(inputs):
    def simulator(key, scale):
        return scale * jax.random.uniform(key)

    risk = jc.objective(simulator, [1.0, 3.0], inputs=inputs, m=1000, contrast=Mean())
    assert jax.jit(risk)(2.0) == pytest.approx(2, abs=8 / (3 * 1000) ** 0.5)


class Foreign:
    """As those of NumPyro and PyTorch look."""

    def __call__(self, key): ...
    def sample(self, shape): ...
    def icdf(self, level): ...
    def log_prob(self, value): ...


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (Foreign(), r"inputs is Foreign, a distribution from .*scipy\.stats.*jc\.keys"),
        ({"z": statistics.NormalDist()}, r"inputs\['z'\] is NormalDist, .* from statistics"),
        (jc.keys, r"Call it: jc\.keys\(\)"),
        ({"k": jax.random.key(np.uint32(0))}, r"holds JAX random keys\. Pass jc\.keys\(\)"),
    ],
)
def test_inputs_of_another_kind_are_told_what_to_pass(inputs, message):
    with pytest.raises(TypeError, match=message):
        calibrate(inputs=inputs)
