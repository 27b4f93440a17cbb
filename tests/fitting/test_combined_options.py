"""Options of fits in the combinations that need code of their own. Each compiles new programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from tests.direct import assert_near_wald, maximise

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = np.linspace(0, 4, 120)
NOISE = RANDOM.normal(size=(3, len(X)))
MEANS = np.array([[30], [20], [50]]) * np.exp(-0.8 * X)
YS = MEANS + NOISE
Y = YS[0]
COUNTS = RANDOM.negative_binomial(5, 5 / (5 + MEANS[0]))
CHANCES = np.exp(-0.5 * X) * 0.9
SUCCESSES = RANDOM.binomial(20, CHANCES)
DAYS = np.arange(len(X)) // 3
START = (10.0, 0.3)
POISSON, NEGATIVE_BINOMIAL = jc.families.Poisson(), jc.families.NegativeBinomial()


def decay(x, a, k):
    return a * jnp.exp(-k * x)


def dense_decay(x, a, k):
    return decay(x, a[:, None], k)


def numpy_decay(theta):
    return theta[0] * np.exp(-theta[1] * X)


def series(rho):
    values = NOISE[0].copy()
    for i in range(1, len(values)):
        values[i] = rho * values[i - 1] + np.sqrt(1 - rho**2) * values[i]
    return values


class Normal:
    def logpdf(self, y, fitted):
        return jax.scipy.stats.norm.logpdf(y, fitted)

    def logcdf(self, y, fitted):
        return jax.scipy.stats.norm.logcdf(y, fitted)

    def logsf(self, y, fitted):
        return jax.scipy.stats.norm.logsf(y, fitted)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"sigma": 1.0, "sigma_x": 0.01}),
        (np.where(np.arange(120) % 17, MEANS[0] + series(0.6), np.nan), {"correlation": "ar1"}),
        (MEANS[0] + series(0.3), {"errors": "serial"}),
        (COUNTS, {"family": NEGATIVE_BINOMIAL}),
        (
            np.minimum(COUNTS, 25),
            {"family": POISSON, "right_censored": COUNTS >= 25, "errors": "sandwich"},
        ),
    ],
    ids=["noise in x", "AR(1) with gaps", "serial", "negative binomial", "censored counts"],
)
def test_a_bootstrap_agrees_with_wald(y, options):
    fit = jc.fit(decay, X, y, START, nan_policy="omit", **options)
    assert_near_wald(fit.interval(method="bootstrap", replications=300), fit.interval())


@pytest.mark.parametrize("options", [{}, {"clusters": DAYS}], ids=["plain", "clustered"])
def test_a_joint_fits_bootstrap_agrees_with_wald(options):
    row = jc.fit_many(decay, X, YS, START, shared="k", **options)[1]
    assert_near_wald(row.interval(method="bootstrap", replications=200), row.interval())


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (START, {"starts": 4}),
        ([[1e-6, 0.3], [2e-6, 1.0], [1e-6, 2.0]], {"per_fit": "start"}),
    ],
    ids=["several starts", "far starts of their own"],
)
def test_a_joint_fit_equals_the_dense_one_from_any_starts(start, options):
    dense = jc.fit(dense_decay, X, YS, {"a": np.full(3, 10.0), "k": 0.3})
    fits = jc.fit_many(decay, X, YS, start, shared="k", **options)
    assert_allclose(fits.theta[:, 0], dense.theta["a"], 1e-6)
    assert_allclose(fits.stderr[:, 1], dense.stderr["k"], 1e-5)


def test_a_joint_fit_that_shares_everything_is_one_fit_and_ignores_a_bad_rows_weights():
    def weights(fitted):
        return 1 / (1 + fitted)

    ys = MEANS[0] + NOISE
    whole = jc.fit(decay, np.tile(X, 3), ys.ravel(), START, weights=weights)
    with pytest.warns(jc.ConvergenceWarning, match="1 bad data"):
        fits = jc.fit_many(decay, X, [*ys, np.nan * X], START, shared=["a", "k"], weights=weights)
    assert_allclose(fits.theta[0], whole.theta, 1e-6)
    assert_allclose(fits.stderr[0], whole.stderr, 1e-5)


@pytest.mark.parametrize(
    ("name", "each", "options"),
    [
        ("clusters", [DAYS, DAYS // 2, DAYS % 30], {}),
        ("sigma_x", [0.01, 0.02, 0.05], {"sigma": 1.0}),
    ],
)
def test_each_row_may_have_its_own_clusters_or_noise_in_x(name, each, options):
    fits = jc.fit_many(decay, X, YS, START, per_fit=name, **{name: np.array(each)}, **options)
    alone = jc.fit(decay, X, YS[2], START, **{name: each[2]}, **options)
    assert_allclose(fits.theta[2], alone.theta, 1e-6)
    assert_allclose(fits.interval()[0][2], alone.interval()[0], 1e-6)
    assert_allclose(fits[2].stderr, alone.stderr, 1e-5)


def test_noise_in_x_is_the_same_by_name_by_position_and_by_row():
    options = {"sigma": 1.0}
    plain = jc.fit(decay, X, Y, START, sigma_x=0.02, **options)
    ones = np.ones_like(X)

    def model(x, a, k):
        return x[1] * decay(x[0], a, k)

    for x, sigma_x in [
        ({0: X, 1: ones}, {0: 0.02}),
        ((X, ones), (0.02, 0.0)),
        (np.stack([X, ones]), [0.02, 0.0]),
    ]:
        fit = jc.fit(model, x, Y, START, sigma_x=sigma_x, **options)
        assert_allclose([fit.theta, fit.stderr], [plain.theta, plain.stderr], 1e-5)
    assert "noise in x" in repr(plain)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (MEANS[0] + series(0.6), {"correlation": "ar1"}),
        (Y, {"sigma": 1.0, "sigma_x": 0.02}),
        (COUNTS, {"family": NEGATIVE_BINOMIAL}),
    ],
    ids=["AR(1)", "noise in x", "negative binomial"],
)
def test_a_solvers_derivative_in_x_matches_differences_of_fits(y, options):
    direction = np.cos(np.arange(len(X)))
    up, down = (jc.fit(decay, X + s * direction, y, START, **options) for s in (1e-3, -1e-3))
    solve = jc.solver(decay, START, **options)
    with jax.enable_x64(True):
        gradient = np.asarray(jax.jit(jax.grad(lambda x: solve(x, y)[0][1]))(jnp.array(X)))
    assert_allclose(gradient @ direction, (up.theta[1] - down.theta[1]) / 2e-3, 1e-3)


def test_censored_successes_equal_direct_maximum_likelihood():
    few, many = SUCCESSES <= 2, SUCCESSES >= 16
    y = np.clip(SUCCESSES, 2, 16)

    def loglik(theta):
        law = stats.binom(20, numpy_decay(theta))
        return np.select([few, many], [law.logcdf(2), law.logsf(15)], law.logpmf(y)).sum()

    theta, stderr, best = maximise(loglik, [0.9, 0.5])
    family = jc.families.Binomial(20)
    fit = jc.fit(decay, X, y, (0.5, 0.3), family=family, left_censored=few, right_censored=many)
    assert_allclose([*fit.theta, fit.loglik], [*theta, best], 1e-6)
    assert_allclose(fit.stderr, stderr, 1e-4)


def test_your_own_censored_family_equals_the_built_in_normal():
    masks = {"left_censored": Y < 2, "right_censored": Y > 25}
    y = np.clip(Y, 2, 25)
    own = jc.fit(decay, X, y, START, family=Normal(), **masks)
    built_in = jc.fit(decay, X, y, START, sigma=1.0, **masks)
    assert_allclose([*own.theta, own.loglik], [*built_in.theta, built_in.loglik], 1e-7)
    assert_allclose(own.stderr, built_in.stderr, 0.01)  # only the former has the model's curvature
    with pytest.raises(TypeError, match=r"needs the family Normal to have sample\(key, fitted\)"):
        own.predict(X, noise=True)


def test_a_start_that_the_family_cannot_have_is_located():
    with pytest.raises(ValueError, match=r"position 0 .* a probability lies between 0 and 1"):
        jc.fit(decay, X, SUCCESSES, (2.0, 0.3), family=jc.families.Binomial(20))


def test_a_study_of_successes_covers():
    study = jc.study_fit(decay, X, (0.9, 0.5), family=jc.families.Binomial(20), replications=1000)
    assert_allclose(study.coverage, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / 1000))


def test_a_study_takes_each_samples_clusters_from_generate():
    def generate(key):
        for_days, for_effects, for_noise = jax.random.split(key, 3)
        days = jax.random.permutation(for_days, DAYS)
        effects = jax.random.normal(for_effects, (len(X),))[days]
        return {"y": MEANS[0] + effects + jax.random.normal(for_noise, X.shape), "clusters": days}

    study = jc.study_fit(decay, X, (30.0, 0.8), generate=generate, replications=1000)
    assert_allclose(study.coverage, 0.95, atol=0.03)


@pytest.mark.parametrize("family", [POISSON, NEGATIVE_BINOMIAL])
def test_a_band_for_new_counts_is_a_little_wider_than_the_familys_own(family):
    fit = jc.fit(decay, X, COUNTS, START, family=family)
    band = fit.predict(X[::20], noise=True)
    law = stats.poisson(band.value)
    if fit.dispersion is not None:
        law = stats.nbinom(1 / fit.dispersion, 1 / (1 + fit.dispersion * band.value))
    low, high = law.interval(0.95)
    assert ((low - 1 <= band.low) & (band.low <= low)).all()
    assert ((high <= band.high) & (band.high <= high + 1)).all()


def test_the_input_behind_a_count_has_the_counts_own_error():
    fit = jc.fit(decay, X, COUNTS, START, family=POISSON)
    (a, k), found = fit.theta, fit.invert(10.0)
    assert_allclose(found.value, np.log(a / 10) / k)
    assert_allclose(
        found.stderr, np.hypot(10**0.5, fit.predict(found.value).stderr) / (10 * k), 1e-4
    )


def test_a_bootstrap_band_for_new_observations_agrees_with_wald():
    fit = jc.fit(decay, X, Y, START)
    wald, band = (fit.predict(X[:3], noise=True, method=way) for way in ("wald", "bootstrap"))
    assert_near_wald((band.low, band.high), (wald.low, wald.high))


@pytest.mark.parametrize(
    "options", [{"loss": "huber"}, {"left_censored": Y < 2}], ids=["robust", "censored"]
)
def test_the_noise_levels_interval_widens_where_the_residuals_tell_less(options):
    y = np.maximum(Y, 2) if "left_censored" in options else Y
    low, high = jc.fit(decay, X, y, START, **options).sigma_interval()
    least, most = jc.fit(decay, X, Y, START).sigma_interval()
    assert low < NOISE[0].std() < high
    assert most / least < high / low < (most / least) ** 2


def test_a_prior_under_a_matrix_of_weights_equals_that_under_its_diagonal():
    weights, priors = np.linspace(1, 2, len(X)), {"k": (0.7, 0.01)}
    full, plain = (
        jc.fit(decay, X, Y, START, weights=own, priors=priors)
        for own in (np.diag(weights), weights)
    )
    assert_allclose([full.theta, full.stderr], [plain.theta, plain.stderr], 1e-7)


def test_a_black_box_takes_truth_values_and_complex_numbers():
    x = {"z": X * np.exp(0.3j), "is_on": X > 1}
    y = 30 * np.exp(-0.8 * x["z"]) + 2 * x["is_on"] + NOISE[0] + 1j * NOISE[1]

    def model(x, a, k, step, exp=np.exp):
        return a * exp(-k * x["z"]) + step * x["is_on"]

    traced = jc.fit(lambda x, a, k, step: model(x, a, k, step, jnp.exp), x, y, (*START, 1))
    boxed = jc.fit(jc.black_box(model), x, y, (*START, 1))
    assert_allclose([boxed.theta, boxed.stderr], [traced.theta, traced.stderr], 1e-5)
    ratio = boxed.derive(jc.black_box(lambda a, k: float(a) / float(k)))
    assert_allclose(ratio.stderr, traced.derive(lambda a, k: a / k).stderr, 1e-4)


def test_derive_takes_structured_arguments_by_name():
    fit = jc.fit(dense_decay, X, YS, [np.full(3, 10.0), 0.3])
    assert_allclose(fit.derive(lambda k, a: a[1] + 0 * k).stderr, fit.stderr[0][1])


@pytest.mark.parametrize("transposed", [False, True])
def test_a_gap_in_stacked_or_shared_inputs_takes_its_own_elements(transposed):
    gappy = np.where(np.arange(len(X)) == 7, np.nan, X)
    kept = np.isfinite(gappy)
    if transposed:  # inputs that all the rows of y share
        given = dense_decay, gappy, YS, {"a": np.full(3, 10.0), "k": 0.3}
        clean = dense_decay, X[kept], YS[:, kept], given[3]
    else:
        given = lambda x, a, k: x[1] * decay(x[0], a, k), np.stack([gappy, 1 + 0 * X]), Y, START
        clean = decay, X[kept], Y[kept], START
    assert_allclose(jc.fit(*given, nan_policy="omit").cov, jc.fit(*clean).cov, 1e-6)


def test_a_large_sum_of_peaks_has_the_errors_of_its_analytic_jacobian():
    x, centres = np.linspace(0, 30, 10_000), np.arange(15) * 2.0 + 1

    def peaks(x, heights, places):
        return (heights * jnp.exp(-((x[:, None] - places) ** 2))).sum(axis=1)

    y = np.exp(-((x[:, None] - centres) ** 2)).sum(axis=1) + 0.1 * np.cos(np.arange(len(x)) ** 2.0)
    fit = jc.fit(peaks, x, y, {"heights": np.full(15, 0.8), "places": centres + 0.1})
    gaps = x[:, None] - fit.theta["places"]
    shapes = np.exp(-(gaps**2))
    rows = np.hstack([shapes, 2 * fit.theta["heights"] * gaps * shapes])
    assert_allclose(fit.sensitivities, rows, atol=1e-12)
    assert_allclose(np.diag(fit.cov), fit.sigma**2 * np.diag(np.linalg.inv(rows.T @ rows)))
