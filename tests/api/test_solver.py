"""Fits under the user's own `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from tests.base_fit import START, STDERR, THETA, X, Y, changed, decay, numpy_decay, wiggle

# With large residuals, JᵀJ is far from the Hessian.
ROUGH = numpy_decay(X, 2.5, 1.3, 0.5) + 0.3 * np.sin(np.arange(25) ** 2.0)


@pytest.fixture
def double():
    with jax.enable_x64(True):
        yield


def with_gradients(estimate, count):
    return jax.jit(jax.value_and_grad(estimate, range(count), has_aux=True))


def assert_gradient(run, *arguments):
    """Compare reverse mode with central differences, along one direction in each argument."""
    arguments = [np.array(argument, float) for argument in arguments]

    def value_with(i, moved):
        return float(run(*arguments[:i], np.array(moved), *arguments[i + 1 :])[0][0])

    (_, status), gradients = jax.device_get(run(*arguments))
    assert status == jc.Status.CONVERGED
    for i, gradient in enumerate(gradients):
        direction = np.cos(np.arange(gradient.size)).reshape(gradient.shape)
        up, down = (value_with(i, arguments[i] + step * direction) for step in (1e-4, -1e-4))
        assert_allclose(np.sum(gradient * direction), (up - down) / 2e-4, rtol=1e-5)


def rate(x, y, power, model=decay, **options):
    def warped(x, a, k, c):
        return model((1 + x) ** power - 1, a, k, c)

    theta, status = jc.solver(warped, START, **options)(x, y)
    return theta[1], status


def test_solver_runs_in_the_users_single_precision():
    theta, status = jax.jit(jc.solver(decay, dict(zip("akc", START, strict=True))))(X, Y)
    assert status == jc.Status.CONVERGED
    assert theta["k"].dtype == jnp.float32
    assert_allclose((np.array([theta[name] for name in "akc"]) - THETA) / STDERR, 0, atol=2e-3)


def test_under_vmap_each_fit_has_its_own_start_and_status(double):
    def solve(start, y):
        return jc.solver(decay, start)(X, y)

    ys = np.stack([Y, changed(Y, 3, np.nan), 1e12 * Y, Y])
    starts = np.array([START, START, (1e12, 1, 0), (1, -1e3, 0)])
    theta, status = jax.jit(jax.vmap(solve))(starts, ys)
    assert status.tolist() == [0, jc.Status.BAD_DATA, 0, jc.Status.NOT_FINITE]
    assert_allclose(theta[::2], [THETA, THETA * [1e12, 1, 1e12]], rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "huber"},
        {"weights": lambda f: 1 / f, "noise_groups": np.arange(25) % 2},
        {"left_censored": ROUGH < 0.4, "priors": {"k": (1.0, 0.2)}},
    ],
    ids=["robust", "estimated noise", "censored, with a prior"],
)
def test_gradients_in_x_y_and_closed_over_values_match_differences(double, options):
    assert_gradient(with_gradients(lambda *given: rate(*given, **options), 3), X, ROUGH, 1.0)


def test_gradients_on_and_off_a_bound_match_differences_in_known_noise_too(double):
    def estimate(x, y, power, sigma):
        return rate(x, y, power, sigma=sigma, bounds={"c": (None, 0.3)})

    run = with_gradients(estimate, 4)
    for y, is_held in ((ROUGH, True), (ROUGH - 0.5, False)):
        assert_gradient(run, X, y, 1.0, 1 + X)
        # A free offset takes up a shift of all the data, which then leaves the rate alone.
        in_y = np.asarray(run(X, y, np.array(1.0), 1 + X)[1][1])
        assert (abs(in_y.sum()) > 1e-6) == is_held


def test_a_model_with_only_a_reverse_rule_has_gradients(double):
    exp = jax.custom_vjp(lambda z: jnp.exp(z))
    exp.defvjp(lambda z: (exp(z),) * 2, lambda value, g: (value * g,))

    def model(x, a, k, c):
        return a * exp(-k * x) + c

    assert_gradient(with_gradients(lambda *given: rate(*given, model=model), 3), X, ROUGH, 1.0)


def test_zero_times_infinity_does_not_spoil_the_gradient(double):
    t = np.arange(10.0)

    def diffusivity(y):
        theta, status = jc.solver(lambda t, D, b: jnp.sqrt(D * t) + b, (1, 0))(t, y)
        return theta[0], status

    assert_gradient(with_gradients(diffusivity, 1), np.sqrt(3 * t) + 1 + 0.05 * wiggle(10))


def test_omitted_observations_have_no_effect_and_no_gradient(double):
    def estimate(x, y):
        return jc.solver(decay, START, nan_policy="omit")(x, y)[0][1]

    x, y = changed(X, 3, np.nan), changed(Y, 7, np.nan)
    value, gradients = jax.jit(jax.value_and_grad(estimate, (0, 1)))(x, y)
    assert value == pytest.approx(jc.fit(decay, x, y, START, nan_policy="omit").theta[1], rel=1e-9)
    for gradient in gradients:
        assert np.isfinite(gradient).all()
        assert np.flatnonzero(gradient == 0).tolist() == [3, 7]


def test_masked_observations_are_left_out():
    y = np.ma.array([2.0, 1e6, 6], mask=[0, 1, 0])
    theta, status = jax.jit(lambda: jc.solver(lambda x, k: k * x, 1.0)([1, 2, 3], y))()
    assert (theta, status) == (pytest.approx(2), jc.Status.CONVERGED)


def test_second_derivatives_match_the_closed_form(double):
    def estimate(scale):
        return jc.solver(lambda x, k: jnp.exp(k) * x, 0.0)(X, scale * Y)[0]

    assert jax.jit(jax.hessian(estimate))(2.0) == pytest.approx(-1 / 4, rel=1e-7)


@pytest.mark.parametrize("option", ["dtype", "tolerance"])
def test_options_that_do_not_apply_are_refused(option):
    with pytest.raises(TypeError, match=option):
        jc.solver(decay, START, **{option: None})
