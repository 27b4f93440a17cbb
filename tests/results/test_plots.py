"""What the figures of results show."""

import dataclasses
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from tests.fixtures import make

T = np.linspace(0, 4, 25)
NOISE = ((7 * np.arange(25) + 3) % 11 - 5) / 5
Y = 1 + 2 * T + 0.1 * NOISE


def line(t, a, sigma):
    return a + sigma * t


def drawn(result, *kind):
    """The figure, rendered, since Matplotlib finds many faults only then."""
    figure = result.plot(*kind)
    figure.canvas.draw()
    return figure


def artist(axes, label):
    return next(child for child in axes.get_children() if child.get_gid() == label)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def band_at(axes, x):
    corners = artist(axes, "95% confidence band").get_paths()[0].vertices
    return np.unique(corners[corners[:, 0] == x, 1])


def reloaded(result, folder):
    result.save(folder / "result")
    return jc.load(folder / "result")


@pytest.fixture(autouse=True)
def off_screen():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def fit():
    return jc.fit(line, T, Y, [1, 1])


@pytest.fixture(scope="module")
def calibration():
    return make.calibrate()


def test_a_fit_shows_data_curve_band_and_residuals(fit):
    figure = drawn(fit)
    top, bottom = figure.axes
    assert pyplot.fignum_exists(figure.number)
    assert_array_equal(artist(top, "data").get_data(), (T, Y))
    assert_array_equal(bottom.lines[0].get_data(), (T, fit.residuals))
    x, curve = artist(top, "fit").get_data()
    assert len(x) >= 200
    assert_allclose(curve, line(x, *fit.theta))


def test_without_its_model_a_fit_shows_the_same_band_at_the_data(fit, tmp_path):
    live, loaded = (drawn(result).axes[0] for result in (fit, reloaded(fit, tmp_path)))
    assert_array_equal(artist(loaded, "fit").get_data(), (T, fit.fitted))
    for x in T[::6]:
        assert len(band_at(live, x)) == 2
        assert_allclose(band_at(loaded, x), band_at(live, x))


def test_a_model_that_depends_on_its_grid_is_drawn_at_the_data():
    fit = jc.fit(lambda t, a: a * jnp.cumsum(t), T, np.cumsum(T) + NOISE, 1.0)
    assert_array_equal(artist(drawn(fit).axes[0], "fit").get_data(), (T, fit.fitted))


def test_a_polynomial_is_drawn_against_its_variable_even_with_repeats():
    x = np.tile([3.0, 1, 5, 2, 4], 5)
    fit = jc.fit_linear(np.vander(x, 3, increasing=True), x**2 + NOISE, names=["1", "x", "x2"])
    top, bottom = drawn(fit).axes
    assert bottom.get_xlabel() == "x"
    assert_array_equal(artist(top, "fit").get_xdata(), np.sort(x))


def test_unrelated_inputs_are_drawn_against_the_fitted_values():
    design = np.random.default_rng(0).normal(size=(25, 20))
    fit = jc.fit_linear(design, Y)
    assert_array_equal(artist(drawn(fit).axes[0], "data").get_data(), (fit.fitted, Y))


def test_a_constant_is_drawn_against_the_order_of_the_observations():
    top = drawn(jc.fit_linear(np.ones(25), Y)).axes[0]
    assert_array_equal(artist(top, "data").get_data(), (np.arange(25), Y))


def test_each_experiment_gets_its_own_curve():
    run = np.arange(25) % 2
    fit = jc.fit_linear(np.column_stack([T**0, T, run]), Y + run, names=["1", "t", "run"])
    figure = drawn(fit)
    assert legend(figure) == ["run = 0", "run = 1"]
    assert_array_equal(artist(figure.axes[0], "run = 1").get_xdata(), T[1::2])


def test_omitted_points_are_left_out_and_those_of_zero_weight_are_marked():
    design, y, weights = np.vander(T, 2), Y.copy(), np.ones(25)
    design[2, 0], y[4], weights[6] = np.nan, np.nan, 0
    top = drawn(jc.fit_linear(design, y, weights=weights, nan_policy="omit")).axes[0]
    x, shown = artist(top, "data").get_data()
    assert_array_equal(x[np.isfinite(shown)], np.delete(T, [2, 4, 6]))
    assert_array_equal(artist(top, "zero weight").get_xydata(), [[T[6], Y[6]]])


def test_each_output_and_each_complex_part_gets_a_panel(tmp_path):
    def model(t, a):
        return jnp.stack([a * t + 1j * t**2, t + 1j * a])

    y = np.stack([2 * T + 1j * T**2, T + 2j]) + 0.1 * NOISE
    tops = drawn(reloaded(jc.fit(model, T, y, 1.0), tmp_path)).axes[::2]
    shown = [artist(axes, "data").get_ydata() for axes in tops]
    assert_array_equal(shown, [y[0].real, y[0].imag, y[1].real, y[1].imag])


def test_a_million_points_are_rasterised_under_a_light_band():
    x = np.linspace(0, 1, 10**6)
    top = jc.fit_linear(np.vander(x, 2), x + np.sin(1e4 * x)).plot().axes[0]
    assert artist(top, "data").get_rasterized()
    assert len(artist(top, "95% confidence band").get_paths()[0].vertices) < 10**4


def test_a_linear_profile_lies_on_the_wald_lines(fit):
    figure = drawn(fit, "profile")
    assert [axes.get_xlabel() for axes in figure.axes] == ["a", "sigma"]
    for axes in figure.axes:
        profile, wald = (artist(axes, label).get_ydata() for label in ("profile", "Wald"))
        assert_allclose(profile, wald, atol=1e-6)


def test_a_calibration_shows_the_simulated_density_and_the_quantiles(calibration, tmp_path):
    left, right = drawn(reloaded(calibration, tmp_path)).axes
    y, density = artist(left, "simulator").get_data()
    truth = stats.norm(*calibration.theta).pdf(y)
    assert np.trapezoid(np.abs(density - truth), y) < 0.1
    assert_array_equal(right.lines[1].get_ydata(), np.sort(calibration._y[:, 0]))


def test_under_conditions_the_quantile_plot_shows_each_outputs_ranks():
    random, speed = np.random.default_rng(0), np.repeat([1.0, 5.0], 50)
    calibration = jc.calibrate(
        lambda x, gain: gain * x["speed"] + x["noise"],
        2 * speed[:, None] + random.normal(size=(100, 2)),
        1.0,
        inputs={"noise": random.normal(size=(1000, 2))},
        conditions={"speed": speed},
        contrast=jc.contrasts.Mean(),
    )
    shown = [axes.lines[1].get_ydata() for axes in drawn(calibration).axes[1::2]]
    assert_array_equal(shown, np.sort(calibration.check.ranks.T))


def test_an_outlier_is_counted_and_does_not_squeeze_the_histogram(calibration):
    y = calibration._y.copy()
    y[0] = 1e9
    problem = dataclasses.replace(calibration._problem, y=y)
    left = drawn(dataclasses.replace(calibration, _problem=problem)).axes[0]
    assert left.get_xlim()[1] < 20
    assert [text.get_text() for text in left.texts] == ["1 not shown"]


def test_a_study_shows_its_estimates_against_the_normal_law_of_its_errors():
    study = jc.study_fit(line, T, [1, 2], noise=0.1, replications=200)
    axes = drawn(study).axes[1]
    x, density = artist(axes, "normal approximation").get_data()
    assert_allclose(density, stats.norm(2, np.median(study.stderr[:, 1])).pdf(x))
    heights, edges, _ = artist(axes, "estimates").get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)


def test_fits_show_a_histogram_even_of_equal_estimates():
    fits = jc.fit_many(line, T, np.tile(Y, (40, 1)), [1, 1])
    for axes, estimate in zip(drawn(fits).axes, fits.theta[0], strict=True):
        low, high = axes.get_xlim()
        assert low < estimate < high


def test_a_comparison_of_fits_shows_each_ones_excess():
    comparison = jc.compare(*(jc.fit_linear(np.vander(T, k), Y) for k in (1, 2, 3)))
    shown = [[bar.get_width() for bar in axes.patches] for axes in drawn(comparison).axes]
    assert_allclose(shown, [comparison.delta_aic, comparison.delta_bic])


def test_names_are_neither_mathematics_nor_lost_from_the_legend(calibration):
    labels, outputs = ("_hidden", r"$\nonsense{$"), (calibration.check.outputs,) * 2
    comparison = jc.CalibrationComparison(labels, labels, np.eye(2), calibration._y, outputs)
    figure = drawn(comparison)
    assert legend(figure)[:2] == ["_hidden", r"\$\nonsense{\$"]
    assert not any("$" in text.get_text().replace(r"\$", "") for text in figure.findobj(Text))


def test_a_studys_prediction_marks_the_intervals_that_miss():
    value = np.array([0.0, 3.0, 0.5])
    prediction = jc.Prediction(value, np.ones(3), value - 2, value + 2, 0.95, 0.0)
    missed = artist(drawn(prediction).axes[0], "misses the truth").get_segments()
    assert_array_equal(missed, [[[1, 1], [1, 5]]])


def test_a_prediction_that_is_not_determined_says_so():
    axes = drawn(jc.Prediction(1.0, np.inf, -np.inf, np.inf, 0.95)).axes[0]
    assert [text.get_text() for text in axes.texts] == ["1 not determined"]


def test_an_unknown_kind_is_refused(fit):
    with pytest.raises(ValueError, match='kind must be None or "profile"'):
        fit.plot("residuals")


def test_without_matplotlib_plot_says_how_to_install_it(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        fit.plot()
