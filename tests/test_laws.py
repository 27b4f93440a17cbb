"""The quantile functions of `jc.laws`, against SciPy's."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxcal as jc
from jaxcal import laws
from jaxcal.simulation.jumps.tracing import suspicion

TAILS = 10.0 ** -np.linspace(0.5, 15.5, 50)
U = np.concatenate([np.linspace(0.005, 0.995, 99), [0.5], TAILS, 1 - TAILS])
SHAPES = st.floats(-1.5, 4).map(lambda power: 10.0**power)
examples = settings(derandomize=True, deadline=None, max_examples=40)

tabulated_gamma = jax.jit(jax.vmap(laws.gamma, (0, None)))


def exactly(function, *arguments):
    with jax.enable_x64():
        return np.array(function(*(np.asarray(argument, float) for argument in arguments)))


def by_nearer_tail(law, u=U):
    return np.where(u <= 0.5, law.ppf(u), law.isf(1 - u))


@examples
@given(shape=SHAPES)
def test_gamma_alone_and_from_a_table(shape):
    u = np.where(U == 0.5, 1e-200, U)
    wanted = by_nearer_tail(stats.gamma(shape), u)
    assert_allclose(exactly(laws.gamma, u, shape), wanted, rtol=1e-9, atol=1e-300)
    assert_allclose(exactly(tabulated_gamma, u, shape), wanted, rtol=1e-6, atol=1e-300)


@examples
@given(a=SHAPES, b=SHAPES)
def test_beta(a, b):
    wanted = np.where(U <= 0.5, special.betaincinv(a, b, U), special.betainccinv(a, b, 1 - U))
    assert_allclose(exactly(laws.beta, U, a, b), wanted, rtol=1e-8, atol=1e-290)


@pytest.mark.parametrize("df", [0.5, 1, 2.5, 30, 1e6, np.inf])
def test_student(df):
    assert_allclose(exactly(laws.student, U, df), by_nearer_tail(stats.t(df)), 1e-8, 1e-9)


def assert_least_count(found, law, u=U):
    """By definition, since SciPy's own `ppf` loses digits in the upper tail."""
    enough = np.where(u <= 0.5, law.cdf(found) / u, (1 - u) / np.maximum(law.sf(found), 1e-99))
    fewer = np.where(u <= 0.5, law.cdf(found - 1) / u, (1 - u) / law.sf(found - 1))
    assert (enough > 1 - 1e-12).all() and (fewer < 1).all()


@pytest.mark.parametrize("mean", [0, 1e-6, 0.7, 15.5, 1000, 80_000, 200_000])
def test_poisson(mean):
    u = np.where(U == 0.5, 1e-100, U)
    assert_least_count(exactly(laws.poisson, u, mean), stats.poisson(mean), u)


@pytest.mark.parametrize(
    ("trials", "p"), [(0, 0.3), (1, 0.5), (7, 0), (7, 1), (40, 0.99), (10**6, 1e-5), (10**6, 0.3)]
)
def test_binomial(trials, p):
    assert_least_count(exactly(laws.binomial, U, trials, p), stats.binom(trials, p))


def test_the_ends_are_those_of_the_support_and_anything_else_is_nan():
    u = np.resize([0, 1, -0.1, 1.1, np.nan], len(U))
    assert_array_equal(exactly(laws.student, u, 3), stats.t.ppf(u, 3))
    assert_array_equal(exactly(tabulated_gamma, u, 2), stats.gamma.ppf(u, 2))
    assert np.isnan(exactly(laws.beta, U, 2, -1)).all()
    assert np.isnan(exactly(laws.poisson, U, -1)).all()
    assert np.isnan(exactly(laws.binomial, U, 2.5, 0.5)).all()
    with pytest.raises(TypeError, match=r"not a random key.*stats\.uniform"):
        laws.gamma(jax.random.key(0), 2.0)


def test_derivatives_are_the_differences_of_scipys_quantiles():
    def differences(law, step=1e-5):
        return (by_nearer_tail(law(step)) - by_nearer_tail(law(-step))) / (2 * step)

    slopes = exactly(jax.jit(jax.jacfwd(tabulated_gamma, 1)), U, 0.7)
    assert_allclose(slopes, differences(lambda step: stats.gamma(0.7 + step)), rtol=1e-5)
    each = jax.jit(jax.vmap(jax.grad(laws.beta, (0, 1, 2)), (0, 0, None)))
    wanted = [
        1 / stats.beta(2, 5).pdf(by_nearer_tail(stats.beta(2, 5))),
        differences(lambda step: stats.beta(2 + step, 5)),
        differences(lambda step: stats.beta(2, 5 + step)),
    ]
    assert_allclose(exactly(each, U, np.full(len(U), 2), 5), wanted, rtol=1e-6, atol=1e-10)


def test_counts_and_rejection_samplers_are_suspected_of_jumps_but_quantiles_are_not():
    assert suspicion(jax.make_jaxpr(jax.random.gamma)(jax.random.key(0), 2.0).jaxpr)
    assert not suspicion(jax.make_jaxpr(tabulated_gamma)(U, 2.0).jaxpr)
    assert suspicion(jax.make_jaxpr(laws.poisson)(U, 2.0).jaxpr)


def test_a_calibrated_shape_has_the_error_of_its_moment():
    y = stats.gamma(2.5).ppf((np.arange(200) + 0.5) / 200)
    cal = jc.calibrate(laws.gamma, y, 1.0, inputs=stats.uniform(), contrast=jc.contrasts.Mean())
    assert cal.theta == pytest.approx(y.mean(), abs=1e-3)
    assert cal.stderr == pytest.approx((2.5 / 200) ** 0.5, rel=0.02)
