"""The worked examples give the figures of their sources."""

import functools
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from jaxcal.examples import (
    assay,
    conditional_expectation,
    density_prediction,
    flood,
    fuel_mass,
    heat_rod,
    height_weight,
    spring,
)
from jaxcal.examples.__main__ import NAMES, main
from tests.compiler import optimiser


def assert_printed(actual, *figures):
    """Each value rounds to its figure, at the digits that the figure has."""
    for value, figure in zip(np.ravel(actual), figures, strict=True):
        mantissa, _, exponent = figure.partition("e")
        place = int(exponent or 0) - len(mantissa.partition(".")[2])
        assert value == pytest.approx(float(figure), abs=0.5 * 10.0**place)


@pytest.fixture(scope="module", autouse=True)
def spring_study_runs_once():
    """Its own test and the command share it. It runs for longer than it compiles."""
    study = functools.cache(optimiser(on=True)(spring.study))
    with mock.patch.object(spring, "study", study):
        yield


@pytest.fixture(scope="module")
def spring_fit():
    return spring.estimate()


def test_height_and_weight_gives_the_published_figures():
    fit = height_weight.estimate()
    low, high = fit.interval()
    assert_printed(fit.theta, "261.87818358", "-88.17983193", "11.96121526")
    assert_printed(fit.sigma**2, "0.14750593")
    assert_printed(np.diag(fit.cov), "634.877", "87.092", "0.7414")
    assert_printed(np.linalg.cond(fit.sensitivities) ** 2, "6.717e7")
    assert_printed((high - fit.theta) / fit.stderr, *["2.178813"] * 3)
    assert_printed(low, "206.979", "-108.513", "10.0851")
    assert_printed(high, "316.777", "-67.846", "13.8373")


def test_the_spring_has_the_published_variance_at_the_truth():
    t, damping = spring.TIMES, spring.DAMPING
    exact = 2 * np.exp(-damping * t / 2) * np.cos(t * np.sqrt(spring.STIFFNESS - damping**2 / 4))
    fit = jc.fit(spring.displacement, t, exact, 1.0, sigma=spring.NOISE)
    assert fit.theta == pytest.approx(damping, rel=1e-10)
    assert_printed([fit.cov[0, 0], fit.stderr], "3.3454e-4", "0.018290")


def test_the_springs_sensitivity_equals_its_closed_form(spring_fit):
    t, damping = spring.TIMES, spring_fit.theta
    frequency = np.sqrt(spring.STIFFNESS - damping**2 / 4)
    wave = damping / (2 * frequency) * np.sin(frequency * t) - np.cos(frequency * t)
    assert_allclose(spring_fit.sensitivities[:, 0], t * np.exp(-damping * t / 2) * wave, atol=1e-13)


def test_the_springs_intervals_cover_and_its_estimates_spread_as_predicted():
    study = spring.study()
    assert (len(study), study.failures) == (10_000, 0)
    assert 0.943 <= study.coverage <= 0.957
    assert study.theta.std(ddof=1) == pytest.approx(0.018290, rel=0.03)


def test_solving_the_springs_equation_gives_the_closed_forms_fit(spring_fit):
    from jaxcal.examples import spring_ode

    fit = spring_ode.estimate()
    assert_allclose([fit.theta, fit.stderr], [spring_fit.theta, spring_fit.stderr], rtol=1e-7)


def test_the_heat_rod_gives_the_published_figures():
    fit = heat_rod.estimate()
    assert_printed([fit.theta["flux"], fit.stderr["flux"]], "-18.414851", "0.139248")
    assert_printed([fit.theta["h"], fit.stderr["h"]], "1.91432145e-3", "1.392989e-5")
    assert_printed(fit.sigma, "0.239725")


def test_the_heat_rod_gives_the_lectures_errors_at_its_rounded_point():
    def curve(theta):
        return heat_rod.temperature(heat_rod.POSITIONS.copy(), *theta)

    point = np.array([-18.41, 0.00191])
    with jax.enable_x64():
        fitted, design = (np.array(jax.jit(f)(point)) for f in (curve, jax.jacfwd(curve)))
    sigma = np.sqrt(np.sum((heat_rod.TEMPERATURES - fitted) ** 2) / 13)
    errors = jc.fit_linear(design, heat_rod.TEMPERATURES - fitted, sigma=sigma).stderr
    assert_allclose([sigma, *errors], [0.2504, 0.1450, 1.4482e-5], rtol=0.002)


def test_the_fuel_masses_have_the_published_moments():
    masses = fuel_mass.MASSES
    assert_printed([len(masses), masses.mean(), masses.std(ddof=1)], "32", "7792.875", "126.28")


@pytest.mark.parametrize("bandwidth", [fuel_mass.BANDWIDTH, None], ids=["stated", "default"])
def test_the_fuel_calibration_gives_the_published_figures(bandwidth):
    calibration = fuel_mass.estimate(bandwidth)
    assert calibration.theta == pytest.approx({"mu": 17.44, "sigma": 0.19}, abs=0.01)
    assert calibration.stderr == pytest.approx({"mu": 0.05, "sigma": 0.04}, abs=0.01)


def test_the_flood_gives_the_closed_forms_probabilities_and_holds_the_true_ones():
    def exact(bed, strickler):
        """The depth is lognormal."""
        median = (1200 / (strickler * flood.WIDTH * flood.SLOPE**0.5)) ** 0.6
        return stats.lognorm(0.6 * np.hypot(0.45, 0.1), bed, median).sf(flood.CRESTS)

    calibration = flood.estimate()
    found = calibration.predict(jc.contrasts.Exceedance(flood.CRESTS))
    assert_allclose(found.value, exact(**calibration.theta), rtol=0.1)
    true = exact(**flood.TRUTH)
    assert ((found.low < true) & (true < found.high)).all()


def test_the_best_cubic_has_the_published_excess_risk():
    assert_printed(conditional_expectation.excess_risk([0, 0.909796, -0.101088]), "0.0031397")


def test_the_true_density_has_the_variance_of_a_sine_plus_noise():
    y = np.linspace(-8, 8, 801)
    moments = [np.trapezoid(y**k * density_prediction.true_density(y, 1.0), y) for k in (0, 2)]
    assert_allclose(moments, [1, stats.norm.expect(lambda x: np.sin(x) ** 2) + 1], rtol=1e-5)


def test_the_command_prints_every_example_in_order_and_saves_its_plot(tmp_path, capsys):
    # The grid of `consistency` is run with the accelerator's tests, which compile it anyway.
    names = [name for name in NAMES if name != "consistency"]
    main([*names, "--folder", str(tmp_path / "plots")])
    printed = capsys.readouterr().out
    assert printed.isascii()
    places = [printed.index(f"\n{name}: ") for name in names]
    assert places == sorted(places)
    assert str(tmp_path / "plots") in printed
    for name in names:
        assert (tmp_path / "plots" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_runs_in_a_process_of_its_own(tmp_path):
    command = [sys.executable, "-m", "jaxcal.examples", "height_weight", "--folder", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "11.96" in done.stdout


def test_without_the_extras_reports_print_and_say_how_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for package in ("matplotlib", "diffrax"):
        monkeypatch.setitem(sys.modules, package, None)
    main(["height_weight", "spring_ode"])
    printed = capsys.readouterr().out
    for text in ("11.96", "spring_ode: skipped", 'pip install ".[ode]"', 'pip install ".[plot]"'):
        assert text in printed
    assert not list(tmp_path.iterdir())


def test_an_unknown_example_is_refused_with_the_known_names(capsys):
    with pytest.raises(SystemExit):
        main(["sprung"])
    assert "Choose from height_weight, spring" in capsys.readouterr().err


def test_the_assays_concentrations_are_the_curves_closed_form_inverse():
    fit, readings = assay.estimate(), assay.READINGS.mean(axis=1)
    found = fit.invert(readings, replicates=assay.WELLS)
    bottom, top, ec50, slope = fit.theta.values()
    assert_allclose(found.value, ec50 * ((readings - bottom) / (top - readings)) ** (1 / slope))
    assert (np.abs(found.value - assay.UNKNOWNS) < 3 * found.stderr).all()
