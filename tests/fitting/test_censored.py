import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxcal as jc
from jaxcal.fitting.families.censored import _tail
from tests.direct import maximise

X = np.linspace(0, 4, 40)
DESIGN = np.c_[np.ones(40), X]
LATENT = 1 + 0.8 * X + np.random.default_rng(0).normal(0, 0.7, 40)
Y = np.clip(LATENT, 2.0, 3.5)
LIMITS = {"left_censored": LATENT < 2.0, "right_censored": LATENT > 3.5}


def line(x, a, b):
    return a + b * x


def loglik(mean, sd):
    law = stats.norm(mean, sd)
    return np.select(list(LIMITS.values()), [law.logcdf(Y), law.logsf(Y)], law.logpdf(Y)).sum()


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_estimate_and_errors_equal_direct_maximum_likelihood(unit):
    theta, stderr, best = maximise(lambda p: loglik(p[0] + p[1] * X, p[2]), [1, 1, 1])
    fit = jc.fit_linear(DESIGN, Y * unit, **LIMITS)
    assert_allclose(np.array([*fit.theta, fit.sigma]) / unit, theta, 1e-6)
    assert_allclose(fit.stderr / unit, stderr[:2] * np.sqrt(40 / 38), 1e-5)
    values = 40 - sum(map(np.sum, LIMITS.values()))
    assert_allclose(fit.aic, 6 - 2 * (best - values * np.log(unit)), 1e-8)


def test_the_normal_tail_and_its_derivatives_equal_scipys():
    slope = jax.grad(lambda u: _tail(u)[0])
    u = np.linspace(-60, 9, 70)
    with jax.enable_x64():
        found = jax.jit(jax.vmap(lambda u: (_tail(u)[0], *jax.value_and_grad(slope)(u))))(u)
    hazard = np.sqrt(2 / np.pi) / special.erfcx(-u / np.sqrt(2))
    assert_allclose(found, [-special.log_ndtr(u), -hazard, hazard * (hazard + u)], 1e-10, 1e-15)


def test_exact_data_give_the_exact_line():
    fit = jc.fit_linear(
        DESIGN, np.clip(1 + 0.8 * X, 2, 3.5), left_censored=X < 1.25, right_censored=X > 3.125
    )
    assert_allclose([*fit.theta, *fit.stderr], [1, 0.8, 0, 0], atol=1e-10)


def test_known_noise_and_a_start_far_beyond_the_limits():
    theta, stderr, _ = maximise(lambda p: loglik(p[0] + p[1] * X, 0.7), [1, 1])
    fit = jc.fit(line, X, Y, [1e6, -1e6], sigma=0.7, **LIMITS)
    assert_allclose([*fit.theta, *fit.stderr], [*theta, *stderr], 1e-5)
    low = fit.interval(method="profile")[0][1]
    held = maximise(lambda p: loglik(p[0] + low * X, 0.7), [1])[2]
    assert_allclose(2 * (fit.loglik - held), stats.chi2.ppf(0.95, 1), 1e-4)


def test_each_noise_group_has_its_own_level():
    odd = np.arange(40) % 2
    theta, stderr, _ = maximise(lambda p: loglik(p[0] + p[1] * X, p[2:][odd]), [1, 1, 1, 1])
    fit = jc.fit(line, X, Y, [1.0, 1.0], noise_groups=odd, **LIMITS)
    assert_allclose([*fit.theta, *fit.sigma], theta, 1e-5)
    assert_allclose(fit.stderr, stderr[:2] * np.sqrt(40 / 38), 1e-4)


def test_masks_shaped_like_a_batch_are_each_fits_own(tmp_path):
    masks = np.array([LATENT < 2, LATENT < -9, LATENT < 9])
    ys = np.where(masks, 2, LATENT)
    with pytest.warns(jc.ConvergenceWarning, match="1 bad data"):
        jc.fit_many(line, X, ys, [1.0, 1.0], left_censored=masks).save(tmp_path / "fits")
    fits = jc.load(tmp_path / "fits", line)
    left = masks[0].astype(int).tolist()
    alone = jc.fit_linear(DESIGN, ys[0], left_censored=left, right_censored=[0] * 40)
    plain = jc.fit_linear(DESIGN, LATENT)
    assert_allclose(fits.theta[:2], [alone.theta, plain.theta], 1e-7)
    assert_allclose(fits.stderr[:2], [alone.stderr, plain.stderr], 1e-7)
    assert f"{masks[0].sum()} on the left" in repr(fits[0])


def test_intervals_cover_where_a_third_is_below_the_limit():
    def generate(key):
        y = 3 * jnp.exp(-0.8 * X) + 0.2 * jax.random.normal(key, X.shape)
        return {"y": jnp.maximum(y, 0.35), "left_censored": y < 0.35}

    def decay(x, a, k):
        return a * jnp.exp(-k * x)

    study = jc.study_fit(decay, X, [3.0, 0.8], generate=generate, replications=2000)
    assert ((study.coverage > 0.93) & (study.coverage < 0.97)).all()
    with pytest.raises(ValueError, match="no fixed left_censored"):
        jc.study_fit(decay, X, [3.0, 0.8], noise=0.2, left_censored=X > 3, replications=9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"left_censored": np.ones(40, bool)}, "Every observation is censored"),
        ({"left_censored": X < 2, "right_censored": X > 1.9}, "both true at position 19"),
        ({"right_censored": Y}, "true or false .* position 0"),
        ({"right_censored": [True, False]}, "right_censored has shape"),
        ({"left_censored": X < 1, "loss": "huber"}, "left_censored cannot be combined with loss"),
    ],
)
def test_bad_masks_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(line, X, Y, [1.0, 1.0], **options)


def test_the_report_counts_the_limits_in_a_table_of_observations():
    limits = {name: mask.reshape(20, 2) for name, mask in LIMITS.items()}
    fit = jc.fit(line, X.reshape(20, 2), Y.reshape(20, 2), [1.0, 1.0], **limits)
    left, right = map(np.sum, LIMITS.values())
    assert f"{left} on the left, {right} on the right" in repr(fit)
