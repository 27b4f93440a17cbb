"""Results as text, HTML and DataFrames."""

import dataclasses
import decimal
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.examples import height_weight
from jaxcal.views.digits import rounded
from tests.fixtures import make

pytestmark = pytest.mark.filterwarnings("ignore::jaxcal.OutOfReachWarning")

T = np.linspace(0, 4, 25)
NOISE = ((7 * np.arange(25) + 3) % 11 - 5) / 5
Y = 1 + 2 * T + 0.1 * NOISE
SKEWED = stats.expon.ppf((np.arange(500) + 0.5) / 500)


def line(t, a, sigma):
    return a + sigma * t


def row(result, label):
    """The words on the first line that starts with `label`."""
    return next(text for text in str(result).splitlines() if text.startswith(label + " ")).split()


def prose(result):
    return " ".join(str(result).split())


@pytest.fixture(scope="module")
def misfit():
    with pytest.warns(jc.MisfitWarning):
        return make.calibrate(SKEWED)


@pytest.fixture(scope="module")
def results(misfit):
    ys = np.tile(Y, (40, 1))
    ys[3] = np.nan
    with pytest.warns(jc.ConvergenceWarning):
        fits = jc.fit_many(line, T, ys, [1, 1])
    polynomials = [jc.fit_linear(np.vander(T, k), Y) for k in (1, 2, 3)]
    risks = np.array([[1.0, 2.31], [1.5, 2.3]])
    return {
        "fit": height_weight.estimate(),
        "calibration": misfit,
        "fits": fits,
        "study": jc.study_fit(line, T, [1, 2], noise=0.1, replications=200),
        "fit comparison": jc.compare(*polynomials),
        "calibration comparison": jc.CalibrationComparison(
            ("a", "b"), ("Mean()", "LogDensity()"), risks, misfit._y, (misfit.check.outputs,) * 2
        ),
        "prediction": jc.Prediction(2.0, 0.123, 1.759, 2.241, 0.95),
    }


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (2.5029324, 0.0104433, ("2.503", "0.010")),
        (2.5029324e-12, 1.04433e-14, ("2.503e-12", "1.0e-14")),
        (2.5029324e12, 1.04433e10, ("2.503e+12", "1.0e+10")),
        (1.7e9 + 0.123456, 0.00123, ("1700000000.1235", "0.0012")),
        (12345.6, 1234.0, ("12300", "1200")),
        (1.0, 0.0996, ("1.00", "0.10")),
        (-1e-9, 0.25, ("0.00", "0.25")),
        (0.0, 3e-12, ("0", "3.0e-12")),
        (1e300, 1e-300, ("1.0000000000000001e+300", "1.0e-300")),
        (1700000000.5, 0.0, ("1700000000.5", "0")),
        (1.23456789, np.inf, ("1.23457", "inf")),
        (np.nan, np.nan, ("nan", "nan")),
        (3.014 - 0.21291j, 0.18 + 0.0038j, ("3.01-0.2129j", "0.18+0.0038j")),
    ],
)
def test_digits_match_the_error(value, error, shown):
    with decimal.localcontext(prec=2):
        assert (rounded(value, error), rounded(error, error)) == shown


def test_a_fit_reports_estimates_intervals_statistics_and_correlations(results):
    fit = results["fit"]
    assert row(fit, "feet^2") == ["feet^2", "11.96", "0.86", "10.09", "13.84"]
    facts = {name: row(fit, name)[1] for name in ("n", "dof", "sigma", "loss", "rss", "AIC", "BIC")}
    assert facts.pop("loss") == "squares"
    assert {name: float(text) for name, text in facts.items()} == pytest.approx(
        {name: getattr(fit, name.lower()) for name in facts}, rel=1e-3
    )
    assert row(fit, "correlations")[1:] == ["-0.99956", "feet,", "feet^2"]


def test_fixed_and_bounded_parameters_are_marked_and_each_group_has_its_sigma():
    groups = np.where(T < 2, "early", "late")
    bounds = {"sigma": (0, 1.9)}
    fit = jc.fit(line, T, Y, [1, 1], fixed=["a"], bounds=bounds, noise_groups=groups)
    assert row(fit, "a") == ["a", "1", "0", "1", "1", "fixed"]
    assert row(fit, "sigma")[-3:] == ["on", "a", "bound"]
    assert f"early: {fit.sigma[0]:.4g}, late: {fit.sigma[1]:.4g}" in prose(fit)


def test_a_parameter_that_is_not_determined_is_marked():
    with pytest.warns(jc.IdentifiabilityWarning):
        fit = jc.fit_linear(np.column_stack([T**0, T, 2 * T]), Y, names=list("abc"))
    assert list(fit.to_frame()["note"]) == ["", "not determined", "not determined"]
    assert row(fit, "b")[2:] == ["inf", "-inf", "inf", "not", "determined"]


def test_a_fit_that_did_not_converge_says_so_with_advice(results):
    fit = results["fit"]
    stalled = dataclasses.replace(fit, _solution=fit._solution._replace(status=jc.Status.STALLED))
    assert "NOT CONVERGED" in str(stalled).splitlines()[0]
    assert jc.Status.STALLED.message in prose(stalled)


def test_a_calibration_says_plainly_that_the_simulator_misses_the_data(misfit):
    assert "DOES NOT REPRODUCE THE DATA" in str(misfit).splitlines()[1]
    facts = [row(misfit, name)[1] for name in ("contrast", "n", "m")]
    assert facts == ["LogDensity()", "500", "2,000"]


def test_a_misfit_is_only_a_fact_for_a_contrast_that_does_not_aim_at_the_distribution(misfit):
    text = prose(dataclasses.replace(misfit, contrast=jc.contrasts.Mean()))
    assert "distribution differs from the data's" in text
    assert "does not aim at" in text
    assert "reproduce" not in text.lower()


def test_a_right_simulator_raises_no_alarm_and_a_large_share_names_a_larger_m():
    calibration = make.calibrate(draws="random")
    assert "no misfit detected" in prose(calibration)
    assert row(calibration, "theta[0]")[-1] == f"{calibration.simulation_share[0]:.1%}"
    assert f"m = {calibration.enough_m:,} would" in prose(calibration)


def test_fits_print_a_summary_and_give_a_row_for_each_fit(results):
    fits = results["fits"]
    assert "40 least-squares fits: 39 converged 1 failed (bad data)" in prose(fits)
    frame = fits.to_frame()
    assert_array_equal(frame[["a", "sigma"]], fits.theta)
    assert_array_equal(frame["sigma_"], fits.sigma)
    assert list(frame["status"][2:4]) == ["converged", "bad data"]


def test_a_studys_table_holds_its_statistics(results):
    study, frame = results["study"], results["study"].to_frame()
    for name in ("truth", "bias", "rmse", "coverage", "coverage_stderr"):
        assert frame[name].to_numpy() == pytest.approx(getattr(study, name))
    assert frame["sd"].to_numpy() == pytest.approx(study.theta.std(axis=0, ddof=1))
    assert frame["mean_stderr"].to_numpy() == pytest.approx(study.stderr.mean(axis=0))


def test_a_study_lists_its_predictions_and_needs_no_truth(results):
    study = results["study"]
    parts = (part[:, 1] for part in (study.theta, study.stderr, *study.interval()))
    predictions = {"slope": jc.Prediction(*parts, 0.95, 2.0)}
    study = dataclasses.replace(study, _truth=None, predictions=predictions)
    assert row(study, "parameter") == ["parameter", "mean", "sd", "mean", "stderr"]
    assert f"{predictions['slope'].coverage:.1%}" in row(study, "slope")


def test_a_study_in_which_everything_failed_still_prints(results):
    study = dataclasses.replace(results["study"], status=np.full(200, jc.Status.MAX_STEPS))
    assert "200 failed (max steps)" in prose(study)


def test_comparisons_name_the_best(results):
    assert "least BIC fit 2" in prose(results["fit comparison"])
    assert "Mean(): a LogDensity(): b" in prose(results["calibration comparison"])


def test_long_tables_are_cut_in_print_but_not_in_the_frame():
    value = np.arange(10.0**6)
    prediction = jc.Prediction(value, value * 0 + 1, value - 2, value + 2, 0.9)
    assert len(str(prediction).splitlines()) < 30
    assert "... 999,980 more" in str(prediction)
    assert row(prediction, "999999")[1:] == ["999999.0", "1.0", "999997.0", "1000001.0"]
    assert_array_equal(prediction.to_frame()["value"], value)


def test_names_stay_text():
    fit = jc.fit_linear(np.vander(T, 2), Y, names=["<script>&", "two\nlines"])
    assert "<script>" not in fit._repr_html_()
    assert "&lt;script&gt;&amp;" in fit._repr_html_()
    assert row(fit, r"two\nlines")[1] == rounded(fit.theta[1], fit.stderr[1])
    assert tuple(fit.to_frame().index) == fit.names


def test_every_report_is_ascii_and_its_html_has_the_same_numbers(results):
    for result in results.values():
        text, cells = str(result), re.sub("<[^>]*>", " ", result._repr_html_())
        assert text == repr(result)
        assert text.isascii()
        assert re.findall(r"\d[\d.]*", text) == re.findall(r"\d[\d.]*", re.sub("&.*?;", "", cells))


def test_every_result_prints_the_same_when_loaded_without_its_model(results, tmp_path):
    for name, result in results.items():
        result.save(tmp_path / name)
        loaded = jc.load(tmp_path / name)
        assert str(loaded) == str(result)
        assert loaded.to_frame().equals(result.to_frame())


def test_without_pandas_to_frame_says_how_to_install_it(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        results["fit"].to_frame()
