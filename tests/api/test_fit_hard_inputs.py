"""Scales, starts and models on which least squares tends to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxcal as jc
from tests.base_fit import (
    SIGMA,
    START,
    STDERR,
    THETA,
    X,
    Y,
    assert_base,
    assert_optimal,
    assert_same,
    decay,
    jacobian,
    wiggle,
)

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def line(x, a, b):
    return a + b * x


def logarithm(t, a, t0):
    return a * jnp.log(t - t0)


def test_the_base_fit_has_its_reference_values():
    fit = jc.fit(decay, X, Y, START)
    assert_base(fit)
    assert_optimal(fit)
    assert (fit.names, fit.dof, fit.status) == (("a", "k", "c"), 22, jc.Status.CONVERGED)
    assert fit.sigma == pytest.approx(SIGMA, rel=1e-8)
    assert_allclose(fit.sensitivities, jacobian(X, *fit.theta), rtol=1e-12)
    assert_allclose(fit.fitted + fit.residuals, Y, rtol=1e-15)


def test_results_cannot_be_changed_nor_follow_the_callers_arrays():
    x, y = X.copy(), Y.copy()
    fit = jc.fit(decay, x, y, START)
    x[:], y[:] = 0, 0
    assert_allclose(fit.fitted + fit.residuals, Y)
    for array in (fit.theta, fit.stderr, fit.cov, fit.fitted, fit.residuals):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_single_precision_data_are_fitted_in_double_precision():
    x, y = X.astype(np.float32), Y.astype(np.float32)
    wanted = jc.fit(decay, x.astype(float), y.astype(float), START)
    for convert in (np.asarray, jnp.asarray):
        fit = jc.fit(decay, convert(x), convert(y), START)
        assert_same(fit, wanted, 1e-9)
        assert fit.theta.dtype == np.float64
    assert jnp.ones(1).dtype == jnp.float32


def test_integer_inputs_do_not_overflow():
    x = np.arange(60, 85, dtype=np.int32)
    design = np.column_stack([np.ones(25), x.astype(float) ** 6])
    y = design @ [1, 1e-11] + 0.01 * wiggle(25)
    assert_same(jc.fit(lambda x, a, b: a + b * x**6, x, y, (0, 0)), jc.fit_linear(design, y))


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e-12), (1, 1e12), (1e9, 1)])
def test_extreme_units_give_the_base_fit(x_unit, y_unit):
    units = np.array([y_unit, 1 / x_unit, y_unit])
    assert_base(jc.fit(decay, X * x_unit, Y * y_unit, START * units), units)


@seeded
@given(st.floats(-40, 40), st.floats(-40, 40))
def test_a_change_of_units_changes_nothing_else(x_power, y_power):
    x_unit, y_unit = 10**x_power, 10**y_power
    units = np.array([y_unit, 1 / x_unit, y_unit])
    fit = jc.fit(decay, X * x_unit, Y * y_unit, START * units)
    assert_base(fit, units)
    assert fit.sigma / y_unit == pytest.approx(SIGMA, rel=1e-8)


@seeded
@given(st.permutations(range(25)))
def test_the_order_of_rows_changes_nothing_else(order):
    fit = jc.fit(decay, X[order], Y[order], START)
    assert_base(fit)
    assert_allclose(fit.leverage, jc.fit(decay, X, Y, START).leverage[order], rtol=1e-8)


@seeded
@given(st.permutations(range(3)), st.tuples(*[st.floats(0.3, 3)] * 3))
def test_the_order_of_parameters_changes_nothing_else(order, start):
    def shuffled(x, theta):
        return decay(x["t"], *theta[x["where"].astype(int)])

    fit = jc.fit(shuffled, {"t": X, "where": np.argsort(order)}, Y, np.array(start)[order])
    assert_allclose(fit.theta, THETA[order], rtol=1e-9)
    assert_allclose(fit.cov, jc.fit(decay, X, Y, START).cov[np.ix_(order, order)], rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_squares_beyond_the_range_of_floats_are_refused(unit):
    with pytest.raises(ValueError, match="overflows or underflows"):
        jc.fit(decay, X, Y * unit, (unit, 1, 0))


@pytest.mark.parametrize("start", [1e-12, 0, 1e12])
def test_the_size_of_the_start_does_not_matter(start):
    assert jc.fit(lambda x, k: k * x, X, 3 * X, start).theta == pytest.approx(3, rel=1e-14)


@pytest.mark.parametrize("unit", [1e3, -1e6, 1e12])
def test_a_start_of_ones_serves_data_of_any_size(unit):
    assert_base(jc.fit(decay, X, Y * unit, START), np.array([unit, 1, unit]))


def test_data_of_zeros_give_an_estimate_of_zero():
    assert jc.fit(lambda x, k: k * x, X, 0 * X, 1).theta == pytest.approx(0, abs=1e-15)


def test_timestamps_keep_the_slope_and_its_error():
    u = np.arange(15) / 8
    x, y = 1.7e9 + u, 2 + 45 * u + 0.1 * wiggle(15)
    centred = jc.fit_linear(np.column_stack([np.ones(15), u]), y).predict([[1, 1.0]])
    design = np.column_stack([np.ones(15), x])
    for fit, at in (
        (jc.fit(line, x, y, (0, 1)), x[8:9]),
        (jc.fit(line, x, y, (0, 0)), x[8:9]),
        (jc.fit_linear(design, y), design[8:9]),
    ):
        assert fit.theta[1] == pytest.approx(44.98857, abs=1e-5)
        assert fit.stderr[1] == pytest.approx(0.03221, abs=1e-5)
        assert_allclose(fit.predict(at).stderr, centred.stderr, rtol=1e-4)


def test_an_estimate_of_zero_has_its_finite_error():
    x = X - 2
    y = 1 + x**2 + 0.05 * (wiggle(25) + wiggle(25)[::-1])
    linear = jc.fit_linear(np.vander(x, 3), y)
    for fit in (jc.fit(lambda x, p: jnp.polyval(p, x), x, y, (1, 1, 1)), linear):
        assert abs(fit.theta[1]) < 1e-12
        assert fit.stderr[1] == pytest.approx(linear.sigma / np.linalg.norm(x), rel=1e-9)


def test_too_few_points_give_both_counts():
    with pytest.raises(ValueError, match=r"2 usable.*3 free"):
        jc.fit(decay, X[:2], Y[:2], START)
    with pytest.raises(ValueError, match=r"2 usable.*3 free"):
        jc.fit_many(decay, X[:2], [Y[:2]], START)


def test_no_spare_points_give_the_exact_fit_and_a_warning():
    with pytest.warns(jc.IdentifiabilityWarning, match="no more observations"):
        fit = jc.fit(decay, X[::12], Y[::12], START)
    assert_allclose(fit.residuals, 0, atol=1e-13)
    assert not np.isfinite(fit.stderr).any()
    assert not np.isfinite(fit.interval()).any()


def test_complex_data_count_twice():
    w = np.logspace(-1, 1, 20)
    y = 3 / (1 + 0.7j * w) + 0.01 * (wiggle(20) + 1j * wiggle(20)[::-1])
    fit = jc.fit(lambda w, r, tau: r / (1 + 1j * w * tau), w, y, (1, 1))
    assert_allclose(fit.theta, [3.0002746145, 0.6999674513], rtol=1e-9)
    assert_allclose(fit.stderr, [0.0020649, 0.0011460], atol=1e-7)
    assert fit.dof == 38
    assert fit.leverage.sum() == pytest.approx(2)
    band = fit.predict([0.0])
    assert_allclose([band.value[0], band.stderr[0]], [fit.theta[0], fit.stderr[0]], rtol=1e-12)


def test_redundant_parameters_are_named_and_spoil_nothing_else():
    with pytest.warns(jc.IdentifiabilityWarning, match="determine a, b:"):
        fit = jc.fit(lambda x, a, b, k, c: decay(x, a * b, k, c), X, Y, (1, 1, 1, 0))
    assert np.isinf(fit.stderr[:2]).all()
    assert_allclose([fit.theta[2:], fit.stderr[2:]], [THETA[1:], STDERR[1:]], rtol=2e-8)
    derived = fit.derive(lambda p: jnp.array([p[0] * p[1], p[0] / p[1]]))
    assert derived.value[0] == pytest.approx(THETA[0], rel=1e-9)
    assert_allclose(derived.stderr, [STDERR[0], np.inf], rtol=2e-8)
    assert_allclose(fit.predict(X).stderr, SIGMA * np.sqrt(fit.leverage), rtol=2e-8)
    assert fit.dof == 22


@pytest.mark.parametrize("start", [START, (0, 1, 0), (2, 0.5, 1)])
@pytest.mark.parametrize("level", [0, 0.5, 1, 3.7])
def test_constant_data_do_not_determine_a_rate(level, start):
    with pytest.warns(jc.IdentifiabilityWarning, match="determine .*k"):
        fit = jc.fit(decay, X, np.full(25, level), start)
    assert_allclose(fit.fitted, level, atol=1e-14)


def test_a_signal_on_a_huge_offset_is_not_taken_for_rounding():
    # Floats near 1e13 are 0.002 apart, which is a seventh of the noise.
    assert_allclose(jc.fit(decay, X, Y + 1e13, (1, 1, 1e13)).stderr, STDERR, rtol=0.1)


def test_exact_data_determine_coefficients_of_zero():
    fit = jc.fit(lambda x, p: jnp.polyval(p, x), X, np.full(25, 3.7), (1, 1, 1))
    assert_allclose([fit.theta, fit.stderr], [[0, 0, 3.7], [0, 0, 0]], atol=1e-13)


def test_the_position_of_a_step_is_not_determined():
    y = np.where(X < 2.1, 1, 3) + 0.02 * wiggle(25)
    with pytest.warns(jc.IdentifiabilityWarning, match=r"determine at:.*sigmoid"):
        fit = jc.fit(lambda x, at, low, high: jnp.where(x < at, low, high), X, y, (1.5, 0, 1))
    assert np.isinf(fit.stderr).tolist() == [True, False, False]


def test_a_dose_of_zero_does_not_spoil_the_hill_curve():
    c = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100])
    y = 10 * c**1.5 / (2**1.5 + c**1.5) + 0.1 * wiggle(8)
    fit = jc.fit(lambda c, top, half, n: top / (1 + (half / c) ** n), c, y, (1, 1, 1))
    assert_allclose(fit.theta, [9.9838598384, 1.9833960478, 1.520039881], rtol=1e-9)
    assert_allclose(fit.stderr, [0.057159, 0.039287, 0.039383], atol=1e-6)


def diffusion(x, D, b):
    return x["offset"] + jnp.sqrt(D * x["t"]) + b


def test_a_root_of_zero_keeps_the_other_derivatives_of_its_row():
    t = np.arange(10)
    y = np.sqrt(3 * t) + 1 + 0.05 * wiggle(10)
    x = {"t": t, "offset": 0}
    fit = jc.fit(diffusion, x, y, (1, 0))
    assert_allclose(fit.theta, [2.9704435589, 1.0145130573], rtol=1e-9)
    assert_allclose(fit.stderr, [0.043828, 0.026972], atol=1e-6)
    assert fit.predict(x).stderr[0] == pytest.approx(fit.stderr[1], rel=1e-8)


def test_a_mended_derivative_is_right_for_a_parameter_near_zero():
    t = np.arange(10.0)
    y = np.sqrt(3 * t) + 0.05 * wiggle(10)
    linear = jc.fit_linear(np.column_stack([np.sqrt(t), np.ones(10)]), y)
    fit = jc.fit(diffusion, {"t": t, "offset": 5}, 5 + y - linear.theta[1], (1, 1))
    assert abs(fit.theta[1]) < 1e-8
    assert fit.stderr[1] == pytest.approx(linear.stderr[1], rel=1e-7)


@pytest.mark.parametrize("origin", [0, 1e8])
def test_an_overflow_inside_a_logistic_does_no_harm(origin):
    u = np.concatenate([[-900, -400], np.linspace(-3, 3, 23)])
    y = 4 / (1 + np.exp(np.minimum(-2 * (u - 0.3), 700))) + 0.02 * wiggle(25)
    x, start = origin + u, (3, 1, origin)
    by_hand = jc.fit(lambda x, a, k, m: a / (1 + jnp.exp(-k * (x - m))), x, y, start)
    library = jc.fit(lambda x, a, k, m: a * jax.nn.sigmoid(k * (x - m)), x, y, start)
    assert_same(by_hand, library, 1e-7)
    assert_allclose(by_hand.sensitivities, library.sensitivities, atol=1e-6)


T = np.linspace(1, 10, 19)
LOGS = 2 * np.log(T - 0.9) + 0.02 * wiggle(19)


def test_a_step_into_nan_is_refused():
    assert_allclose(jc.fit(logarithm, T, LOGS, (1, 0)).theta, [2.0002547625, 0.9001972618], 1e-9)


def test_nan_at_the_start_is_located():
    with pytest.raises(ValueError, match=r"not finite at the start, at position 0 of y \(9 in"):
        jc.fit(logarithm, T, LOGS, (1, 5))


def test_running_out_of_steps_raises_with_the_last_point():
    with pytest.raises(jc.ConvergenceError, match="max_steps") as caught:
        jc.fit(decay, X, Y, START, max_steps=1)
    result = caught.value.result
    assert (result.converged, result.status, result.steps) == (False, jc.Status.MAX_STEPS, 1)
    assert result.rss <= np.sum((Y - np.exp(-X)) ** 2)


def test_a_stall_at_the_edge_of_the_domain_is_not_convergence():
    with pytest.raises(jc.ConvergenceError):
        jc.fit(lambda x, k: jnp.where(k < 2, k, jnp.nan) * x, X, 3 * X, 1)


@pytest.mark.filterwarnings("ignore::jaxcal.IdentifiabilityWarning")
def test_wild_starts_converge_only_at_stationary_points():
    random, converged = np.random.default_rng(0), 0
    for start in random.normal(size=(200, 3)) * 10 ** random.uniform(-3, 2, (200, 3)):
        if start[1] * X.max() < -300:  # Its square overflows, or nearly does.
            continue
        try:
            fit = jc.fit(decay, X, Y, start)
        except jc.ConvergenceError:
            continue
        converged += 1
        columns = fit.sensitivities[:, np.isfinite(fit.stderr)]
        assert columns.size, f"nothing is determined from {start}"
        cosines = fit.residuals @ columns / np.linalg.norm(columns, axis=0) / np.sqrt(fit.rss)
        assert_allclose(cosines, 0, atol=0.01, err_msg=f"from {start}")
    assert converged > 100


def test_float32_on_request_agrees_to_single_precision():
    seen = []

    def model(x, *theta):
        seen.append(x.dtype)
        return decay(x, *theta)

    fit = jc.fit(model, X, Y, START, dtype="float32")
    assert set(seen) == {np.dtype("float32")}
    assert fit.theta.dtype == np.float64
    assert_allclose((fit.theta - THETA) / STDERR, 0, atol=2e-3)
    assert_allclose(fit.stderr, STDERR, rtol=1e-4)
