"""Weighted, censored and dependent observations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, Mean, Quantile, Regression
from jaxcal.inference.errors.read import read_errors
from jaxcal.results.sampling import dependence_notes
from jaxcal.simulation.build import CalibrateOptions
from jaxcal.simulation.check import check_fit
from jaxcal.simulation.misfit import is_clear_misfit
from jaxcal.simulation.sampling.design import Records, Sampling, weighted_on_host
from jaxcal.simulation.sampling.read import read_sample

N = 300
RANDOM = np.random.default_rng(0)
LIFE = 2 * RANDOM.weibull(1.5, N)
END = RANDOM.uniform(0, 5, N)
Y, RIGHT = np.minimum(LIFE, END), LIFE > END
WEIGHTS = RANDOM.lognormal(0, 0.5, N)
LABELS = np.arange(N) % 30
GROUP = np.zeros(N, np.int32)
EVEN = (np.arange(20_000) + 0.5) / 20_000
NORMAL = stats.norm.ppf(EVEN)


def shift(x, theta):
    return x + theta


def weibull(e, theta):
    return theta[0] * e ** (1 / theta[1])


def by_mean(y=LIFE, **options):
    """The draws are nearly constant, so that the estimate is the data's mean, with its error."""
    return jc.calibrate(shift, y, 1.0, inputs=1e-6 * NORMAL[25::50], contrast=Mean(), **options)


def weighted(y, left=None, right=None, weights=None):
    masks = (None if mask is None else mask[:, None] for mask in (left, right))
    found = weighted_on_host(Sampling(weights, *masks), Records(y[:, None], GROUP), "float64")
    return found.y[:, 0], found.weights / N, found.caps


def read(y=Y, conditions=None, **options):
    return read_sample(y, conditions, CalibrateOptions(**options))


def series(rho, seed):
    noise = np.random.default_rng(seed).normal(size=N + 200) * np.sqrt(1 - rho**2)
    return np.convolve(noise, rho ** np.arange(201), "valid")


@pytest.fixture(scope="module")
def life_test():
    return jc.calibrate(weibull, Y, [20, 1], inputs=stats.expon.ppf(EVEN), right_censored=RIGHT)


def test_weights_and_clusters_give_the_mean_and_error_of_statsmodels():
    reference = sm.WLS(LIFE, np.ones(N), WEIGHTS).fit("pinv", "cluster", {"groups": LABELS})
    for scale in (1, 1e-200):
        cal = by_mean(weights=scale * WEIGHTS, clusters=[f"site {label}" for label in LABELS])
        assert cal.theta == pytest.approx(reference.params[0], abs=1e-4 * reference.bse[0])
        assert cal.stderr == pytest.approx(reference.bse[0], rel=1e-6)
    assert cal.interval()[1] - cal.theta == pytest.approx(stats.t.ppf(0.975, 29) * cal.stderr)


def test_options_that_change_nothing_leave_the_plain_problem():
    none = np.zeros(N, bool)
    _, _, sampling = read(weights=np.full(N, 7), left_censored=none, right_censored=none)
    assert not jax.tree.leaves(sampling)


def test_a_zero_weight_drops_its_row_of_everything():
    weights, y = np.where(LABELS == 0, 0, WEIGHTS), np.where(LABELS == 0, np.nan, Y)
    whole = {"weights": weights, "right_censored": RIGHT, "clusters": LABELS}
    part = {name: values[LABELS > 0] for name, values in whole.items()}
    jax.tree.map(np.testing.assert_array_equal, read(y, **whole), read(Y[LABELS > 0], **part))


@pytest.mark.parametrize("values", [Y, Y.round(1)], ids=["distinct", "tied"])
def test_the_weights_are_kaplan_and_meiers(values):
    y, shares, caps = weighted(values, right=RIGHT)
    points = values[values < caps.high[0]]
    reference = stats.ecdf(stats.CensoredData.right_censored(values, RIGHT)).sf
    assert shares @ (y[:, None] > points) == pytest.approx(reference.evaluate(points))


def test_with_both_sides_censored_the_weights_are_self_consistent():
    start = np.random.default_rng(1).uniform(0, 0.3, N) * END
    left, values = start > LIFE, np.maximum(Y, start)
    y, shares, caps = weighted(values, left, RIGHT, WEIGHTS)
    possible = np.select(
        [(left & (y > caps.low[0]))[:, None], (RIGHT & (y < caps.high[0]))[:, None]],
        [y < values[:, None], y > values[:, None]],
        np.eye(N),
    )
    expected = WEIGHTS @ (possible * shares / (possible @ shares)[:, None]) / WEIGHTS.sum()
    assert shares == pytest.approx(expected, rel=1e-5)


def test_the_scores_count_the_noise_of_the_weights_as_greenwood_does():
    sampling, records = Sampling(right=RIGHT[:, None]), Records(Y[:, None], GROUP)
    reference = stats.ecdf(stats.CensoredData.right_censored(Y, RIGHT)).sf
    with jax.enable_x64():
        by_weight = ((Y > 2) - reference.evaluate(2))[None] / N
        scores = np.array(jax.jit(Sampling.scores)(sampling, records, by_weight))
    at_risk = np.sum(Y[~RIGHT & (Y <= 2), None] <= Y, axis=1)
    greenwood = reference.evaluate(2) ** 2 * np.sum(1 / at_risk / (at_risk - 1))
    assert np.sum(scores**2) == pytest.approx(greenwood)


def test_the_default_contrast_agrees_with_censored_maximum_likelihood(life_test):
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(Y, RIGHT), floc=0)
    assert (np.abs(life_test.theta - [scale, shape]) < life_test.stderr).all()
    assert life_test.check.passed
    assert f"right-censored  {RIGHT.sum()}" in str(life_test)


def test_a_saved_calibration_keeps_its_censoring(life_test, tmp_path):
    life_test.save(tmp_path / "life")
    loaded = jc.load(tmp_path / "life")
    assert str(loaded) == str(life_test)
    histogram = loaded.plot().axes[0].patches[0].get_data()
    reference = stats.ecdf(stats.CensoredData.right_censored(Y, RIGHT)).cdf
    area = histogram.values @ np.diff(histogram.edges)
    assert area == pytest.approx(reference.evaluate(histogram.edges[-1]), abs=0.02)


def test_censoring_is_estimated_apart_only_where_it_follows_the_conditions():
    def strata(x, end):
        options = {"conditions": {"other": WEIGHTS * (x % 1), "x": x}, "right_censored": end < LIFE}
        _, _, sampling = read(np.minimum(LIFE, end), **options)
        return sampling.strata

    spread, levels = np.linspace(0, 1, N), LABELS * 1.0
    assert strata(spread, 2) is None
    assert strata(levels, END) is None
    assert strata(spread, 1 + 2 * spread) == (1, 8)
    assert strata(levels, 1 + LABELS % 2).count == N


def test_the_check_of_fit_allows_for_dependence_and_still_sees_a_misfit():
    def misfits(shift, sampling):
        samples = (series(0.9, seed)[:, None] + shift for seed in range(20))
        probe = NORMAL[None, ::10, None]
        checks = (check_fit(y, GROUP, probe, sampling=sampling) for y in samples)
        return np.mean(list(map(is_clear_misfit, checks)))

    serial = Sampling(errors=read_errors("serial", None))
    assert misfits(0, Sampling()) > 0.3
    assert misfits(0, serial) == 0
    assert misfits(3, serial) > 0.5


def test_the_check_of_fit_allows_for_weights():
    y = np.random.default_rng(0).normal(1, 1, (N, 1))
    probe = NORMAL[None, :, None]
    assert is_clear_misfit(check_fit(y, GROUP, probe))
    assert check_fit(y, GROUP, probe, sampling=Sampling(np.exp(-y[:, 0]))).passed


def test_only_a_clear_correlation_is_reported():
    def notes(y, errors=None):
        return dependence_notes(Sampling(errors=read_errors(errors, None)), y[:, None])

    assert 'errors="serial"' in notes(series(0.6, 0))[0]
    assert not notes(series(0.6, 0), "serial")
    assert not any(notes(series(0, seed)) for seed in range(50))
    assert not notes(np.sort(series(0, 0)))


def test_regression_gives_sampling_weights_sandwich_errors():
    weights, y = np.where(LABELS == 0, 0, WEIGHTS), np.sort(END) + LIFE
    x, kept = np.sort(END), LABELS > 0
    cal = jc.calibrate(shift, y, 1.0, contrast=Regression(x), weights=weights)
    reference = sm.WLS(LIFE[kept], np.ones(kept.sum()), WEIGHTS[kept]).fit(cov_type="HC3")
    assert (cal.theta, cal.stderr) == pytest.approx((reference.params[0], reference.bse[0]))
    assert cal.n == kept.sum()
    assert "correlated" not in str(cal)  # y is, through x, but its residuals are not


def test_a_study_takes_all_of_each_samples_design_from_generate():
    def generate(key):
        shared, own, end, weights = jax.random.normal(key, (4, N))
        y = 1 + 0.6 * shared[LABELS] + 0.8 * own
        return {
            "y": jnp.minimum(y, 2 + end),
            "right_censored": y > 2 + end,
            "weights": jnp.exp(weights / 2),
            "clusters": LABELS,
        }

    far_beyond_the_cap = 50.0
    options = {"inputs": stats.norm(), "m": 2000, "contrast": Mean(), "generate": generate}
    study = jc.study_calibration(
        shift, 1.0, n=N, replications=400, start=far_beyond_the_cap, **options
    )
    assert study.coverage == pytest.approx(0.95, abs=0.035)  # three Monte Carlo errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -WEIGHTS}, "weights is negative at position 0"),
        ({"weights": 0 * WEIGHTS}, "weights is zero for every"),
        ({"weights": WEIGHTS[1:]}, "one value for each of the 300"),
        ({"weights": np.where(RIGHT, np.nan, 1)}, "weights is not finite.*nan_policy"),
        ({"right_censored": np.ones(N, bool)}, "Every observation .* is censored"),
        ({"right_censored": np.flatnonzero(RIGHT)}, "right_censored has shape.*not the positions"),
        ({"left_censored": END}, "left_censored must be true or false"),
        ({"left_censored": RIGHT, "right_censored": RIGHT}, "both true"),
        ({"clusters": np.ones(N)}, "clusters has a single label"),
        ({"clusters": LABELS, "errors": "serial"}, "clusters .* errors='serial'"),
        ({"errors": "robust"}, "errors must be one of"),
        ({"y": pd.Series(Y), "weights": pd.Series(WEIGHTS)[::-1]}, "indexes of y and weights"),
        ({"right_censored": RIGHT, "contrast": Quantile(0.97)}, "Quantile.*right_censored"),
        ({"right_censored": RIGHT, "contrast": Exceedance(3.4)}, "Exceedance.*right_censored"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        jc.calibrate(shift, **{"y": Y, "start": 1.0, "inputs": NORMAL, **options})


@pytest.mark.parametrize("contrast", [Mean(), Regression(END)], ids=["Mean", "Regression"])
def test_a_traced_mask_is_refused_by_name(contrast):
    def estimate(mask):
        return jc.calibrate(shift, Y, 1.0, inputs=NORMAL, contrast=contrast, right_censored=mask)

    with pytest.raises(TypeError, match=r"right_censored is being traced.*jc.objective"):
        jax.jit(estimate)(RIGHT)


def test_a_study_refuses_a_fixed_mask():
    with pytest.raises(ValueError, match=r"no fixed right_censored.*generate"):
        jc.study_calibration(
            shift, 1.0, n=N, replications=2, inputs=stats.norm(), right_censored=RIGHT
        )


@pytest.mark.parametrize(("name", "values"), [("weights", WEIGHTS), ("clusters", LABELS)])
def test_no_study_takes_an_option_that_generate_also_returns(name, values):
    def generate(key):
        return {"y": jax.random.normal(key, (N,)), name: values}

    options = {"generate": generate, "replications": 2, name: values}
    message = f"generate returns {name}, so the study takes no {name}="
    with pytest.raises(ValueError, match=message):
        jc.study_fit(shift, END, 1.0, **options)
    for contrast in (Mean(), Regression(END)):
        with pytest.raises(ValueError, match=message):
            jc.study_calibration(shift, 1.0, n=N, inputs=stats.norm(), contrast=contrast, **options)
