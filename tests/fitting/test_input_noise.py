import jax.numpy as jnp
import numpy as np
import odrpack
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc

RANDOM = np.random.default_rng(0)
TRUE_X = np.linspace(0, 4, 30)
SIGMA_X = np.linspace(0.05, 0.15, 30)
X = TRUE_X + RANDOM.normal(0, SIGMA_X)
Y = 3 * np.exp(-0.8 * TRUE_X) + RANDOM.normal(0, 0.05, 30)
TIGHT = {"sstol": 1e-15, "partol": 1e-13, "diff_scheme": "central"}


def decay(x, a, k):
    return a * jnp.exp(-k * x)


def assert_like_odrpack(fit, wanted):
    assert_allclose(fit.theta, wanted.beta, 1e-6)
    assert_allclose(fit.cov, wanted.cov_beta, 1e-4)
    assert_allclose(fit.rss, wanted.sum_square, 1e-8)


def test_one_input_equals_odrpack(tmp_path):
    wanted = odrpack.odr_fit(
        lambda x, p: p[0] * np.exp(-p[1] * x),
        X,
        Y,
        [1.0, 1.0],
        weight_x=SIGMA_X**-2,
        weight_y=400.0,
        **TIGHT,
    )
    jc.fit(decay, X, Y, [1.0, 1.0], sigma=0.05, sigma_x=SIGMA_X).save(tmp_path / "fit")
    fit = jc.load(tmp_path / "fit", decay)
    assert_like_odrpack(fit, wanted)
    assert_allclose(fit.fitted, fit.theta[0] * np.exp(-fit.theta[1] * X))
    gaps = np.subtract(fit.interval(method="profile"), fit.interval())
    assert (np.abs(gaps) < 0.3 * fit.stderr).all()
    assert_like_odrpack(
        jc.fit(
            jc.black_box(lambda x, a, k: a * np.exp(-k * x)),
            X,
            Y,
            [1.0, 1.0],
            sigma=0.05,
            sigma_x=SIGMA_X,
        ),
        wanted,
    )


def test_two_inputs_and_two_outputs_equal_odrpack():
    def model(x, p, xp=jnp):
        return xp.stack([p[0] * x[0] + xp.sin(p[1] * x[1]), p[0] * x[0] * x[1] + p[1]])

    random = np.random.default_rng(1)
    true = random.uniform(0, 2, (2, 30))
    x, y = (
        true + random.normal(0, 0.05, (2, 30)),
        model(true, [2, 1], np) + random.normal(0, 0.1, (2, 30)),
    )
    wanted = odrpack.odr_fit(
        lambda x, p: model(x, p, np), x, y, [1.5, 1.2], weight_x=400.0, weight_y=100.0, **TIGHT
    )
    assert_like_odrpack(jc.fit(model, x, y, [1.5, 1.2], sigma=0.1, sigma_x=0.05), wanted)


def test_a_study_draws_the_noise_in_x():
    study = jc.study_fit(decay, TRUE_X, [3.0, 0.8], sigma=0.05, sigma_x=SIGMA_X, replications=2000)
    assert ((study.coverage > 0.93) & (study.coverage < 0.97)).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            lambda x, a, k: a * jnp.cumsum(x) + k,
            {},
            "sigma_x needs a model that treats each point alone",
        ),
        (decay, {"sigma": None}, "sigma_x needs sigma"),
        (decay, {"sigma_x": -SIGMA_X}, "sigma_x must be .* position 0"),
        (decay, {"sigma_x": [0.1, 0.2]}, "sigma_x has shape"),
        (decay, {"sigma_x": {"t": 0.1}}, "sigma_x names 't'"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(model, X, Y, [0.0, 1.0], **{"sigma": 0.05, "sigma_x": 0.1, **options})
