"""Options of calibrations in the combinations that need code of their own.

Each compiles new programs. An estimate is judged against maximum likelihood on the same data.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, LogDensity, Mean, Quantile, Regression
from tests.direct import assert_near_wald, maximise
from tests.simulation.base import calibrate, location_scale

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

N = 600
RANDOM = np.random.default_rng(0)
Z, OTHER = RANDOM.normal(size=(2, N))
Y = 1 + 2 * Z
DOSE = np.tile([0.0, 1.0, 2.0], N // 3)
RESPONSE = Y + 1.5 * DOSE
WEIGHTS = RANDOM.uniform(0.5, 2, N)
NOISE = {"noise": stats.norm()}
TRUTH = np.array([1.0, 2.0, 1.5])


def dosed(x, theta):
    return theta[0] + theta[1] * x["noise"] + theta[2] * x["dose"]


def calibrate_dosed(y=RESPONSE, dose=DOSE, **options):
    return jc.calibrate(dosed, y, (0, 1, 1), inputs=NOISE, conditions={"dose": dose}, **options)


def normal_loglik(y, dose=0, left=False, right=False, step=0):
    def loglik(theta):
        law = stats.norm(theta[0] + theta[-1] * dose, theta[1])
        exact = np.log(law.cdf(y + step / 2) - law.cdf(y - step / 2)) if step else law.logpdf(y)
        return np.where(left, law.logcdf(y), np.where(right, law.logsf(y), exact)).sum()

    return loglik


def assert_like_likelihood(cal, loglik, start=TRUTH[:2], loss=1.2):
    """An estimate whose error is `loss` times as large differs by √(loss² − 1) errors, or twice."""
    theta, stderr, _ = maximise(loglik, start)
    assert_allclose((cal.theta - theta) / stderr, 0, atol=2 * np.sqrt(loss**2 - 1))
    assert (cal.stderr > 0.85 * stderr).all() and (cal.stderr < loss * stderr).all()


def assert_covers(coverage, replications):
    assert_allclose(coverage, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / replications))


def test_random_limits_on_the_left():
    limits = 2 * OTHER - 1
    y, left = np.maximum(Y, limits), limits > Y
    cal = calibrate(y, left_censored=left)
    assert_like_likelihood(cal, normal_loglik(y, left=left))
    assert f"left-censored  {left.sum()}" in repr(cal)
    assert cal.risk(Quantile(0.7)) < cal.risk(Quantile(0.5))  # the pinball loss peaks in the middle


@pytest.mark.parametrize("contrast", [LogDensity(), Quantile([0.2, 0.5, 0.7])], ids=repr)
def test_rounded_values_beside_exact_limits(contrast):
    limits = 3.5 + OTHER
    right = limits < Y
    y = np.where(right, limits, np.round(Y))
    cal = calibrate(y, right_censored=right, resolution=1, contrast=contrast)
    loss = 1.2 if contrast == LogDensity() else 1.6
    assert_like_likelihood(cal, normal_loglik(y, right=right, step=1), loss=loss)


def test_quantiles_near_a_cap():
    right = Y > 2.5
    y = np.minimum(Y, 2.5)
    cal = calibrate(y, right_censored=right, contrast=Quantile([0.1, 0.4, 0.72]))
    assert_like_likelihood(cal, normal_loglik(y, right=right), loss=1.4)


def test_two_outputs_with_a_limit_each():

    y, limits = 1 + 2 * np.column_stack([Z, OTHER]), np.array([3.0, 4.0])
    right, y = y > limits, np.minimum(y, limits)
    cal = calibrate(y, inputs=stats.norm(np.zeros(2)), right_censored=right)
    assert_like_likelihood(cal, normal_loglik(y, right=right))


@pytest.mark.parametrize("contrast", [LogDensity(), Quantile([0.2, 0.5])], ids=repr)
def test_limits_that_depend_on_the_conditions(contrast):
    limits = 3 + DOSE + OTHER
    y, right = np.minimum(RESPONSE, limits), limits < RESPONSE
    cal = calibrate_dosed(y, right_censored=right, contrast=contrast)
    loss = 1.3 if contrast == LogDensity() else 2
    assert_like_likelihood(cal, normal_loglik(y, DOSE, right=right), TRUTH, loss)


def test_a_given_bandwidth_under_conditions_with_gaps():
    dose = np.where(np.arange(N) == 5, np.nan, DOSE)
    weights = np.where(np.arange(N) == 9, np.nan, 1)
    cal = calibrate_dosed(dose=dose, weights=weights, contrast=LogDensity(0.6), nan_policy="omit")
    kept = np.isfinite(dose + weights)
    assert cal.n == N - 2
    assert_like_likelihood(cal, normal_loglik(RESPONSE[kept], DOSE[kept]), TRUTH)


def test_weights_set_the_conditions_that_a_prediction_leaves_open():
    weights = 1 + DOSE
    cal = calibrate_dosed(weights=weights)
    mean = cal.theta[0] + cal.theta[2] * np.average(DOSE, weights=weights)
    assert_allclose(cal.predict(Mean()).value, mean, atol=0.01)
    assert cal.plot().axes


def test_an_optimizer_follows_the_pilot_within_bounds():
    options = {"start": (30, 1), "bounds": {"theta[1]": (0.5, 1.8)}}
    plain, own = calibrate(Y, **options), calibrate(Y, optimizer=optax.lbfgs(), **options)
    assert own.theta[1] == 1.8
    assert_allclose(own.theta, plain.theta, atol=0.1 * plain.stderr[0])


@pytest.mark.parametrize(
    "options", [{"clusters": np.arange(N) // 5}, {"errors": "serial"}], ids=["clusters", "serial"]
)
def test_a_predictions_bootstrap_allows_for_dependence(options):
    y = np.repeat(Z[: N // 5], 5) + OTHER
    cal = jc.calibrate(lambda x, a: a + x, y, 1.0, inputs=stats.norm(), contrast=Mean(), **options)
    wald = cal.predict(Exceedance(1.0))
    found = cal.predict(Exceedance(1.0), method="bootstrap", replications=300)
    assert cal.stderr > 1.4 * stats.sem(y)
    assert_near_wald((found.low, found.high), (wald.low, wald.high))
    assert "degrees of freedom" in repr(cal)


def test_regression_has_the_intervals_of_its_fit():
    y, clusters = Y + OTHER, np.arange(N) // 5
    fit = jc.fit(location_scale, Z, y, (0, 1), clusters=clusters)
    cal = calibrate(y, contrast=Regression(Z), clusters=clusters)
    assert_allclose(cal.interval(method="profile"), fit.interval(method="profile"), 1e-6)
    wald, found = (cal.predict(Mean(), method=way) for way in ("wald", "bootstrap"))
    assert_near_wald((found.low, found.high), (wald.low, wald.high))


def test_weighted_regression_by_an_optimizer_has_its_own_least_risk():
    y = Y + OTHER
    slope, level = np.polyfit(Z, y, 1, w=WEIGHTS**0.5)
    least = np.average((y - level - slope * Z) ** 2, weights=WEIGHTS)
    options = {"contrast": Regression(Z), "weights": WEIGHTS}
    cal = calibrate(y, optimizer=optax.lbfgs(), **options)
    assert_allclose(cal.theta, [level, slope], atol=0.1 * cal.stderr.min())
    assert_allclose(cal.risk(), least, 1e-4)
    assert_allclose(jc.objective(location_scale, y, **options)([level, slope]), least, 1e-5)


@pytest.mark.parametrize("predict", [None, {"mean": (Mean(), 1.0)}], ids=["alone", "predicting"])
def test_a_study_of_regression_covers(predict):
    def generate(key):
        x, noise = jax.random.normal(key, (2, 100))
        return x, 1 + 2 * x + noise

    options = {"inputs": stats.norm(), "m": 2048, "contrast": Regression(Z[:100])}
    study = jc.study_calibration(
        location_scale,
        (1.0, 2.0),
        n=100,
        replications=1000,
        generate=generate,
        predict=predict,
        **options,
    )
    assert_covers([*study.coverage, *(p.coverage for p in study.predictions.values())], 1000)


def test_a_study_takes_each_samples_conditions_and_weights_from_generate():
    def shifted(x, theta):
        return theta[0] + x["noise"] + theta[1] * x["dose"]

    def generate(key):
        dose, noise, weight = jax.random.uniform(key, (3, 60))
        y = 1 + jax.scipy.special.ndtri(noise) + 2 * dose
        return {"x": {"dose": dose}, "y": y, "weights": 1 + weight}

    options = {"inputs": NOISE, "m": 2048, "conditions": {"dose": np.zeros(60)}}
    study = jc.study_calibration(
        shifted,
        (1.0, 2.0),
        n=60,
        replications=400,
        generate=generate,
        contrast=Mean(),
        predict={"mean": (Mean(), None)},
        **options,
    )
    assert_covers(study.coverage, 400)
    # Each sample's own doses scatter its prediction, beside the noise.
    expected = np.sqrt((1 + 4 / 12) * (1 + 1 / 27) / 60)
    assert_allclose(study.predictions["mean"].value.std(), expected, 0.12)


def test_an_objective_is_differentiable_in_its_data_and_weights():
    def risk(y, weights):
        options = {"inputs": stats.norm(), "contrast": Mean(), "weights": weights}
        return jc.objective(location_scale, y, **options)(jnp.array([0.5, 2.0]))

    with jax.enable_x64(True):
        value, (in_y, in_weights) = jax.device_get(
            jax.jit(jax.value_and_grad(risk, (0, 1)))(Y.copy(), WEIGHTS.copy())
        )
    assert_allclose(value, np.average((Y - 0.5) ** 2, weights=WEIGHTS), 1e-4)
    assert_allclose(in_y, 2 * (Y - 0.5) * WEIGHTS / WEIGHTS.sum(), atol=1e-5)
    assert_allclose(in_weights, ((Y - 0.5) ** 2 - value) / WEIGHTS.sum(), atol=1e-5)


def test_a_black_box_takes_a_samplers_draws():
    def sampler(key, size):
        return jax.random.normal(key, (size,))

    options = {"inputs": sampler, "m": 4096}
    boxed = calibrate(Y, simulator=jc.black_box(location_scale, vectorized=True), **options)
    assert_allclose(boxed.theta, calibrate(Y, **options).theta, atol=0.05 * boxed.stderr.min())


def counts(x, rate):
    return jc.laws.poisson(x, rate)


COUNTS = RANDOM.poisson(3 * np.exp(0.4 * DOSE))


def test_censored_counts_under_conditions():
    def simulator(x, theta):
        return jc.laws.poisson(x["u"], jnp.exp(theta[0] + theta[1] * x["dose"]))

    y, right = np.minimum(COUNTS, 8), COUNTS > 8

    def loglik(theta):
        law = stats.poisson(np.exp(theta[0] + theta[1] * DOSE))
        return np.where(right, law.logsf(y), law.logpmf(y)).sum()

    options = {"conditions": {"dose": DOSE}, "right_censored": right, "m": 2**14}
    cal = jc.calibrate(simulator, y, (0.5, 0.1), inputs={"u": stats.uniform()}, **options)
    assert_like_likelihood(cal, loglik, (1.1, 0.4), loss=1.3)


def test_counts_from_an_exceedance_give_their_far_tail():
    y = COUNTS[DOSE == 0]
    cal = jc.calibrate(counts, y, 1.0, inputs=stats.uniform(), contrast=Exceedance(3))
    assert_allclose(stats.poisson.sf(2, cal.theta), np.mean(y >= 3), atol=0.005)
    tail = cal.predict(Exceedance(18))
    assert_allclose(tail.value, stats.poisson.sf(17, cal.theta), 0.1)
    assert_allclose(tail.gradient, stats.poisson.pmf(17, cal.theta), 0.2)


def test_a_study_without_a_truth_finds_a_jump_where_its_first_sample_leads():
    def simulator(x, theta):
        return x[0] + 3.0 * (x[1] < theta) + jnp.minimum(theta, -20) / 10

    def generate(key):
        noise, chance = jax.random.normal(key, (2, 200))
        return noise + 3.0 * (chance < 0.5) - 2

    options = {"inputs": stats.norm(np.zeros(2)), "contrast": Mean(), "m": 4096}
    study = jc.study_calibration(
        simulator, None, n=200, replications=100, generate=generate, start=-1.0, **options
    )
    assert not study.failures and study.coverage is None
    assert_allclose(study.theta.mean(), 0.5, atol=0.05)
    assert_allclose(study.stderr.mean(), study.theta.std(), 0.25)


def test_a_far_quantile_of_scipys_newer_laws_has_its_closed_form():
    law = stats.make_distribution(stats.gumbel_r)()
    cal = calibrate(1 + 2 * stats.gumbel_r.ppf(stats.norm.cdf(Z)), inputs=law)
    far, standard = cal.predict(Quantile(1 - 1e-7)), stats.gumbel_r.isf(1e-7)
    assert_allclose(far.value, cal.theta @ [1, standard], 0.005)
    assert_allclose(far.gradient, [1, standard], 0.02)


def test_changed_features_are_refused_in_float32(tmp_path):
    def features(y):
        return jnp.stack([y, jnp.abs(y) ** power, jnp.tanh(y)])

    def simulator(x, mean, sd):
        return mean + sd * x

    power, contrast = 2.0, jc.contrasts.Moments(features)
    y = np.random.default_rng(0).normal(1, 1, 200)
    options = {"inputs": stats.norm(), "contrast": contrast, "dtype": "float32"}
    cal = jc.calibrate(simulator, y, {"mean": 1, "sd": 1}, **options)
    cal.save(tmp_path / "cal.jaxcal")
    load = functools.partial(jc.load, tmp_path / "cal.jaxcal", simulator, contrast=contrast)
    assert load().risk() == pytest.approx(cal.risk())
    power = 3.0
    for use in (cal.profile, cal.risk, load):
        with pytest.raises(ValueError, match=r"no longer gives|contrast does not reproduce"):
            use()
