"""The user's settings of JAX, its next release, and helpers that the user has called already."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.runtime import cpu_tuning
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import precision
from tests.base_fit import X, Y

SLOPE = X @ Y / (X @ X)


@contextlib.contextmanager
def strict():
    """Settings that refuse much code, or draw other numbers, and still let JAX trace."""
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.check_tracer_leaks(True),
        jax.default_prng_impl("rbg"),
        jax.threefry_partitionable(False),
        jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",))),
    ):
        yield


def test_fits_are_right_under_every_setting_at_once():
    def line(x, slope):
        return (x[None] * slope)[0]  # which no other test has compiled

    ys = np.array([Y, np.full_like(Y, np.nan)])
    with strict(), jax.disable_jit(), jax.transfer_guard("disallow"):
        fit = jc.fit(line, X, Y, 1.0)
        value = fit.predict([2.0]).value
        with pytest.warns(jc.ConvergenceWarning):
            fits = jc.fit_many(line, X, ys, 1.0)
        assert_allclose(fits.theta, [SLOPE, np.nan])
        assert jax.numpy_rank_promotion.value == "raise" and jax.config.jax_disable_jit
    assert_allclose([fit.theta, value[0] / 2], SLOPE)


def draws(seed):
    return jax.random.bits(jax.random.split(jax.random.key(seed))[1], (3,), jnp.uint32)


def test_draws_depend_on_the_seed_alone():
    with strict():
        found = run(draws, "float64", np.uint32(7))
    assert_array_equal(found, jax.jit(draws)(np.uint32(7)))


def test_a_setting_that_is_global_is_overruled_too():
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        with precision("float64"):
            assert jnp.sum(X) == pytest.approx(X.sum())
    finally:
        jax.config.update("jax_transfer_guard", None)


@pytest.mark.parametrize("name", ["solver", "objective", "kde"])
def test_pure_functions_trace_under_those_settings_and_never_allow_tf32(name):
    def mixed(x, p):
        return jnp.stack([x, x**2], axis=-1) @ p

    risk = jc.objective(mixed, Y, inputs=stats.norm(), m=64, contrast=jc.contrasts.Mean())
    function = {
        "solver": lambda p: jc.solver(mixed, [1.0, 1.0])(X, p[0] * jnp.float32(Y))[0].sum(),
        "objective": risk,
        "kde": lambda p: jc.kde.logpdf(X, p[0] * jnp.float32(Y), p[1]).sum(),
    }[name]
    with strict():
        traced = jax.jit(jax.vmap(jax.grad(function))).trace(np.ones((2, 2), np.float32))
    products = re.findall(r"stablehlo\.dot_general.*", traced.lower().as_text())
    assert products or name == "kde"  # whose small sums need none
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


def test_an_option_that_xla_has_dropped_gives_a_plain_compile(monkeypatch, on_cpu):
    monkeypatch.setitem(cpu_tuning.OPTIONS, "xla_cpu_option_of_the_past", True)

    def tripled(x):
        return jax.lax.fori_loop(0, 2, lambda _, total: total + x, x)

    assert_allclose(run(tripled, "float64", X), 3 * X)


@pytest.mark.parametrize("shape", [X / 3, np.array(1 / 3)], ids=["vector", "no axes"])
def test_a_helper_that_ran_in_float32_serves_a_fit_and_still_works(shape):
    helper = jax.jit(lambda a: a * shape)
    before, column = helper(2.0), shape * np.ones_like(X)
    fit = jc.fit(lambda x, a: helper(a), X, Y, 1.0)
    assert fit.theta == pytest.approx(column @ Y / (column @ column), rel=1e-12)
    assert_array_equal(helper(2.0), before, strict=True)


def test_such_a_helper_serves_solver_in_the_users_double_precision():
    shape = X / 3
    helper = jax.jit(lambda a: a * shape)
    before = helper(2.0)
    with jax.enable_x64(True):
        theta, _ = jax.eval_shape(jc.solver(lambda x, a: helper(a), 1.0), X, Y)
    assert theta.dtype == np.float64
    assert_array_equal(helper(2.0), before, strict=True)
