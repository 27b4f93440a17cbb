"""Draws from SciPy's laws, made on the device from uniforms."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.numerics import layout
from jaxcal.results.grid import label_of
from jaxcal.runtime.programs import run
from jaxcal.simulation.draws import tables
from jaxcal.simulation.draws.inputs import read_inputs
from jaxcal.simulation.draws.laws import Law, Laws, tabulate

RANDOM = np.random.default_rng(0)
ENDS = [0, 1, 15, 16, 17, 33, 1000, 2**20, 2**31 - 1]
WORDS = np.array([*ENDS, *(2**32 - 1 - np.array(ENDS)), *RANDOM.integers(2**32, size=2000)], "u4")
UNIFORMS = (WORDS + 0.5) / 2**32


def quantiles(law):
    tabulated = tabulate(law)
    words = np.repeat(WORDS[:, None], tabulated.dimensions, axis=1)
    return run(Law.__call__, "float64", tabulated, words)


def draw(inputs, size, stream=(0, 0), dtype="float64"):
    laws = read_inputs(inputs).laws
    return run(Laws.draw, dtype, laws, np.array(stream, "u4"), np.arange(size), None)


@pytest.mark.parametrize(
    "law",
    [
        stats.norm(3, 1e-4),
        stats.uniform(226, 8),
        stats.t(2),
        stats.cauchy(),
        stats.lognorm(4, scale=2),
        stats.beta(7, 2, loc=18.7, scale=0.35),
        stats.gamma(a=0.05),
        stats.truncnorm(0, np.inf),
        stats.triang(0.3),
        stats.dweibull(2),
        stats.rv_histogram(([1, 0, 3, 2], [0, 1, 2, 4, 7.5]), density=False),
        stats.Normal(mu=1, sigma=2),
        stats.Uniform(a=-1, b=3),
        stats.truncate(stats.Normal(), lb=0),
        stats.Mixture([stats.Normal(mu=-5), stats.Normal(mu=5)]),
    ],
    ids=label_of,
)
def test_a_continuous_law_follows_scipys_distribution_function(law):
    values = quantiles(law)
    assert_allclose(law.cdf(values), UNIFORMS, rtol=0, atol=2 * tables.TOLERANCE)
    tails = np.minimum(UNIFORMS, 1 - UNIFORMS)
    assert (np.abs(law.cdf(values) - UNIFORMS) < 1e-3 * tails).all()
    low, high = law.support()
    assert low <= values.min() and values.max() <= high


@pytest.mark.parametrize(
    "law",
    [
        stats.poisson(3.5, loc=2),
        stats.poisson(1e6),
        stats.bernoulli(0.01),
        stats.randint(-3, 1000),
        stats.rv_discrete(values=([1.5, 2, 7], [0.2, 0.3, 0.5])),
    ],
    ids=label_of,
)
def test_a_discrete_law_has_scipys_quantiles_exactly(law):
    inner = np.minimum(UNIFORMS, 1 - UNIFORMS) > 1e-6  # further out, rounding may move a step
    assert_array_equal(quantiles(law)[inner], law.ppf(UNIFORMS[inner]))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(shape=st.floats(0.2, 50), other=st.floats(0.5, 50), power=st.integers(-12, 12))
def test_any_shapes_and_units_are_as_accurate(shape, other, power):
    for law in (stats.beta(shape, other, scale=10.0**power), stats.weibull_min(shape)):
        assert_allclose(law.cdf(quantiles(law)), UNIFORMS, rtol=0, atol=1e-8)


def test_each_element_of_an_array_of_laws_has_its_own():
    law = stats.triang([[0.5, 0.3, 0.5]], loc=[[0], [10]], scale=[1, 2, 3])
    assert_allclose(law.cdf(quantiles(law)), np.tile(UNIFORMS[:, None, None], (2, 3)), atol=2e-9)


def test_draws_have_their_joint_law_and_are_otherwise_independent():
    covariance = np.array([[400, 0.12], [0.12, 1e-4]])
    joint = stats.multivariate_normal([5, -1], covariance)
    inputs = {"joint": joint, "pair": stats.expon(scale=[1, 2]), "c": 2.5, "u": stats.uniform()}
    x, other = draw(inputs, 200_000), draw(inputs, 200_000, stream=(0, 1))
    assert_array_equal(x["c"], 2.5)
    columns = np.column_stack([x["joint"], x["pair"], x["u"], other["u"], np.roll(x["u"], 1)])
    wanted = np.eye(7)
    wanted[0, 1] = wanted[1, 0] = 0.6
    assert_allclose(np.corrcoef(columns.T), wanted, atol=4.5 / np.sqrt(200_000))
    laws = [stats.norm(5, 20), stats.norm(-1, 0.01), stats.expon(), stats.expon(0, 2), inputs["u"]]
    for column, law in zip(columns.T, laws, strict=False):
        assert stats.kstest(column, law.cdf).pvalue > 1e-4


def test_single_precision_gets_the_same_draws():
    single, double = (draw(stats.t(3), 1000, dtype=dtype) for dtype in ("float32", "float64"))
    assert_allclose(single, double, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "law",
    [stats.vonmises(2), stats.wrapcauchy(0.3, loc=2), stats.dirichlet([1, 2]), stats.zipf(1.5)],
    ids=label_of,
)
def test_the_host_draws_a_law_that_no_table_can_follow(law):
    assert read_inputs({"a": law, "b": stats.norm()}).tabulated == (1,)


@pytest.mark.parametrize(
    ("law", "mean"),
    [
        (stats.poisson_binom([0.1, 0.5, 0.9], loc=2), 3.5),
        (stats.poisson_binom([[0.1, 0.5, 0.9], [0.2, 0.2, 0.2]]), [1.5, 0.6]),
        (stats.gaussian_kde([1.0, 2, 3]), 2),
        (stats.gaussian_kde([[1.0, 2, 3, 2], [0, 1, 0, 1]]), [2, 0.5]),
        (stats.normal_inverse_gamma(5, 1, 4, 3), [5, 1]),
    ],
)
def test_a_law_of_unusual_form_is_drawn_in_its_own_shape(law, mean):
    values = read_inputs(law).draw(4000, (0,))
    assert values.shape == (4000, *np.shape(mean))
    assert_allclose(values.mean(axis=0), mean, atol=4 * values.std() / 4000**0.5)


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (stats.Normal(sigma=-1), "Normal, draws NaN"),
        (stats.gamma(-1), "gamma, cannot be drawn"),
        (stats.poisson(3, loc=0.5), "poisson, has a loc"),
        (stats.binom(5, 0.5, 0.5), "binom, has a loc"),
        (stats.unitary_group(2), "unitary_group, does not give real draws"),
        (stats.random_correlation([1.5, 0.5]), "random_correlation, cannot be drawn"),
        (stats.dirichlet_multinomial([1, 2], 5), "dirichlet_multinomial, which has no rvs"),
    ],
)
def test_a_law_that_cannot_serve_is_refused_by_name(law, message):
    with pytest.raises((ValueError, TypeError), match=rf"inputs\['a'\].*{message}"):
        read_inputs({"a": law})


class Wrapper:
    dist = stats.expon

    def rvs(self, size, random_state):
        return self.dist.rvs(scale=3, size=size, random_state=random_state)


class Widened(type(stats.norm)):
    def _rvs(self, size=None, random_state=None):
        return 3 * random_state.standard_normal(size)


@pytest.mark.parametrize("law", [Wrapper(), Widened(name="norm")()], ids=["wrapper", "subclass"])
def test_a_law_that_draws_by_its_own_code_is_not_taken_for_scipys(law):
    assert tabulate(law) is None


def test_a_users_law_gets_a_whole_number_as_one():
    class Coins(stats.rv_discrete):
        def _pmf(self, k, n):
            return np.vectorize(lambda k, n: math.comb(n, int(k)) / 2**n)(k, n)

    assert_array_equal(quantiles(Coins(a=0, b=6)(6)), stats.binom(6, 0.5).ppf(UNIFORMS))


def test_an_objective_works_with_jit_disabled():
    risk = jc.objective(
        lambda x, t: t * x,
        [1.0, 3.0],
        inputs=stats.expon(),
        m=500,
        draws="random",
        contrast=jc.contrasts.Mean(),
    )
    with jax.disable_jit():
        found = risk(2.0)
    assert_allclose(found, 1 + (2 - 2 * draw(stats.expon(), 500).mean()) ** 2, rtol=1e-5)


def summed(x, theta):
    return theta * x["gain"] + x["angle"]


@pytest.mark.parametrize("angle", [stats.norm(), stats.vonmises(2)], ids=["device", "host"])
def test_draws_that_are_made_in_each_pass_equal_those_that_are_kept(angle):
    inputs, y = {"angle": angle, "gain": stats.expon()}, 2 + RANDOM.normal(size=50)
    options = {"inputs": inputs, "m": 20_001, "contrast": jc.contrasts.Mean()}
    kept = jc.calibrate(summed, y, 1.0, **options)
    with layout.using(dataclasses.replace(layout.CPU, held=0, block=3000)):
        made = jc.calibrate(summed, y, 1.0, **options)
        assert made._simulation.draws.laws is not None
        assert_allclose(made.simulate(5), kept.simulate(5), rtol=1e-10)
    assert_allclose([made.theta, made.stderr], [kept.theta, kept.stderr], rtol=1e-10)
    assert abs(kept.theta - y.mean()) < 4 * np.sqrt(6 / 20_001)


def test_m_is_limited_by_memory_only_where_the_host_draws():
    def make(law):
        return jc.objective(lambda x, t: t * x, [1.0, 2.0, 4.0], inputs=law, m=2 * 10**9)

    program = jax.jit(jax.grad(make(stats.gamma(2)))).lower(jnp.array(1.0)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**30
    with pytest.raises(ValueError, match="too many to hold in memory"):
        make(stats.vonmises(2))
