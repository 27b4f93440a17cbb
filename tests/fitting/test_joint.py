import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxcal as jc

RANDOM = np.random.default_rng(0)
X = np.linspace(0, 4, 20)
MEANS = np.array([[30], [20], [50]]) * np.exp(-0.8 * X) + np.array([[5], [9], [3]])
YS = MEANS + RANDOM.normal(0, 1.5, MEANS.shape)
START = {"a": 10.0, "k": 0.3, "c": 1.0}
DENSE_START = {"a": np.full(3, 10.0), "k": 0.3, "c": np.ones(3)}


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def dense_decay(x, a, k, c):
    return decay(x, a[:, None], k, c[:, None])


def assert_like_dense(fits, dense, tolerance=1e-6):
    for name in START:
        assert_allclose(fits.theta[name][:3], dense.theta[name], tolerance)
        assert_allclose(fits.stderr[name][:3], dense.stderr[name], 10 * tolerance)
    assert_allclose(fits.cov[1], dense.cov[np.ix_([1, 3, 5], [1, 3, 5])], 100 * tolerance)
    assert_allclose(fits.aic[:3], dense.aic, tolerance)
    assert_allclose(fits.rss[:3].sum(), dense.rss, 10 * tolerance)


def test_it_equals_scipys_dense_fit_and_leaves_a_bad_row_out(tmp_path):
    def flat(_, *p):
        return (np.array(p[:3])[:, None] * np.exp(-p[3] * X) + np.array(p[4:])[:, None]).ravel()

    theta, cov = optimize.curve_fit(
        flat, X, YS.ravel(), [10, 10, 10, 0.3, 1, 1, 1], xtol=1e-14, ftol=1e-14
    )
    with pytest.warns(jc.ConvergenceWarning, match="1 bad data"):
        jc.fit_many(decay, X, [*YS, np.nan * X], START, shared=["k"]).save(tmp_path / "fits")
    fits = jc.load(tmp_path / "fits", decay)
    assert_allclose([*fits.theta["a"][:3], fits.theta["k"][2], *fits.theta["c"][:3]], theta, 1e-6)
    assert_allclose(fits.cov[0], cov[np.ix_([0, 3, 4], [0, 3, 4])], 1e-5)
    assert fits.dof[0] == 60 - 7 and "shared" in repr(fits)

    dense, row = jc.fit(dense_decay, X, YS, DENSE_START), fits[1]
    assert_like_dense(fits, dense)
    assert_allclose(row.leverage, dense.leverage[1], 1e-5)
    for limits, wanted in zip(
        row.interval(method="profile"), dense.interval(method="profile"), strict=True
    ):
        assert_allclose([limits["a"], limits["k"]], [wanted["a"][1], wanted["k"]], 1e-5)
    row.save(tmp_path / "row")
    with pytest.raises(ValueError, match="one row of a joint fit"):
        jc.load(tmp_path / "row", decay).interval(method="profile")


@pytest.mark.parametrize(
    ("ys", "options"),
    [
        (RANDOM.poisson(MEANS), {"family": jc.families.Poisson(), "bounds": {"c": (4, None)}}),
        (np.maximum(YS, 6), {"left_censored": YS < 6, "priors": {"k": (0.7, 0.05)}}),
    ],
    ids=["counts on a bound", "censored with a prior"],
)
def test_options_apply_as_in_the_dense_fit(ys, options):
    fits = jc.fit_many(decay, X, ys, START | {"c": 5.0}, shared="k", **options)
    assert_like_dense(
        fits, jc.fit(dense_decay, X, ys, DENSE_START | {"c": np.full(3, 5.0)}, **options), 1e-5
    )


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="shared names 'rate', but the parameters are a, k, c"):
        jc.fit_many(decay, X, YS, START, shared=["rate"])
