import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import signal

import jaxcal as jc

RANDOM = np.random.default_rng(0)
X = np.linspace(0, 4, 60)
DESIGN = np.c_[np.ones(60), X]
LABELS = RANDOM.choice(list("abcdefghijkl"), 60)
NUMBERS = np.unique(LABELS, return_inverse=True)[1]
Y = 1 + 0.5 * X + RANDOM.normal(0, 0.1 + 0.3 * X**2) + RANDOM.normal(0, 0.2, 12)[NUMBERS]


def line(x, a, b):
    return a + b * x


def series(key, rho, size):
    def advance(last, noise):
        return (rho * last + np.sqrt(1 - rho**2) * noise,) * 2

    noise = jax.random.normal(key, (size + 1,))
    return jax.lax.scan(advance, noise[0], noise[1:])[1]


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"errors": "sandwich"}, {"cov_type": "HC3"}),
        ({"clusters": LABELS}, {"cov_type": "cluster", "cov_kwds": {"groups": NUMBERS}}),
    ],
)
def test_errors_and_intervals_equal_statsmodels(options, theirs, tmp_path):
    weights = 1 / (1 + X)
    wanted = sm.WLS(Y, DESIGN, weights).fit(use_t=True, **theirs)
    jc.fit_linear(DESIGN, Y, weights=weights, **options).save(tmp_path / "fit")
    row = jc.fit_many(line, X, [Y], [0.0, 0.0], weights=weights, **options)[0]
    for fit in (jc.load(tmp_path / "fit"), row):
        assert_allclose(fit.cov, wanted.cov_params(), 1e-8)
        assert_allclose(np.transpose(fit.interval()), wanted.conf_int(), 1e-8)
        assert_allclose(
            fit.leverage,
            sm.OLS(Y, DESIGN * weights[:, None] ** 0.5).fit().get_influence().hat_matrix_diag,
        )
    assert_allclose(row.interval(method="profile"), row.interval(), 1e-5)
    gaps = np.subtract(row.interval(method="bootstrap"), row.interval())
    assert (np.abs(gaps) < 0.7 * row.stderr).all()


def test_clustered_counts_equal_statsmodels():
    counts = np.random.default_rng(1).poisson(np.exp(Y / 4))
    wanted = sm.Poisson(counts, DESIGN).fit(
        cov_type="cluster", cov_kwds={"groups": NUMBERS}, disp=0
    )
    fit = jc.fit(
        lambda x, a, b: jnp.exp(a + b * x),
        X,
        counts,
        [0.0, 0.0],
        family=jc.families.Poisson(),
        clusters=LABELS,
    )
    assert_allclose(fit.cov, wanted.cov_params(), 1e-6)


def test_serial_errors_of_a_long_series_equal_the_true_ones_and_statsmodels():
    n = 50_000
    x, noise = np.linspace(0, 1, n), np.random.default_rng(2).normal(size=n)
    design, y = np.c_[np.ones(n), x], signal.lfilter([1], [1, -0.7, 0.2], noise)
    fit = jc.fit_linear(design, y, errors="serial")
    true = np.sqrt(np.diag(np.linalg.inv(design.T @ design))) / (1 - 0.7 + 0.2)
    assert_allclose(fit.stderr, true, 0.15)
    assert_allclose(
        fit.stderr, sm.OLS(y, design).fit(cov_type="HAC", cov_kwds={"maxlags": 100}).bse, 0.1
    )


def test_serial_errors_cover_under_strong_correlation():
    x = np.linspace(0, 4, 200)
    study = jc.study_fit(
        line,
        x,
        [1.0, 0.5],
        generate=lambda key: 1 + 0.5 * x + series(key, 0.8, 200),
        errors="serial",
        replications=1000,
    )
    assert ((study.coverage > 0.9) & (study.coverage < 0.98)).all()


def test_an_observation_that_the_fit_passes_through_has_the_models_error():
    design = np.c_[np.ones(60), np.arange(60) == 0]
    assert_allclose(
        jc.fit_linear(design, Y, errors="sandwich").stderr, jc.fit_linear(design, Y).stderr, 0.02
    )


def test_the_report_names_the_option_that_the_residuals_call_for():
    even = np.random.default_rng(3).normal(size=60)
    assert "residuals are" not in repr(jc.fit_linear(DESIGN, even))
    assert 'errors="sandwich"' in repr(jc.fit_linear(DESIGN, Y))
    assert "uneven" not in repr(jc.fit_linear(DESIGN, Y, errors="sandwich"))
    drifting = signal.lfilter([1], [1, -0.9], even)
    assert 'correlation="ar1"' in " ".join(repr(jc.fit_linear(DESIGN, drifting)).split())
    assert "correlated" not in repr(jc.fit_linear(DESIGN, drifting, errors="serial"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": ["a"] * 60}, "clusters has a single label"),
        ({"clusters": LABELS[:5]}, "clusters has shape"),
        ({"clusters": LABELS, "errors": "serial"}, "clusters .* errors='serial'"),
        ({"errors": "robust"}, "errors must be one of"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit_linear(DESIGN, Y, **options)
