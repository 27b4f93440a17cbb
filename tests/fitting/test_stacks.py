import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcal as jc

X = np.linspace(0, 1, 7)
YS = np.random.default_rng(0).normal(size=(2, 3, 7))
SIGMA = np.random.default_rng(1).uniform(1, 2, (2, 3))
START = {"a": 0.0, "b": 0.0}


def line(x, a, b):
    return a + b * x


def test_a_stack_keeps_its_axes_and_equals_single_fits(tmp_path):
    starts = {"a": np.zeros((2, 3)), "b": np.ones((2, 3))}
    jc.fit_many(line, X, YS, starts, sigma=SIGMA, per_fit=["sigma", "start"]).save(
        tmp_path / "fits"
    )
    fits = jc.load(tmp_path / "fits", line)
    assert (
        fits.shape == fits.status.shape == fits.aic.shape == fits.interval()[0]["a"].shape == (2, 3)
    )
    assert len(fits.to_frame()) == len(list(fits)) == 6
    for i, j in np.ndindex(2, 3):
        alone = jc.fit_linear(np.c_[np.ones(7), X], YS[i, j], sigma=SIGMA[i, j])
        assert_allclose([fits.theta["b"][i, j], fits.aic[i, j]], [alone.theta[1], alone.aic])
        assert_allclose(fits.corr[i, j], alone.corr)
        assert_allclose([fits.fitted[i, j], fits.residuals[i, j]], [alone.fitted, alone.residuals])
    assert_array_equal(fits[-1, 1].cov, fits.cov[1, 1])
    assert_allclose(fits.derive(lambda b: 2 * b).stderr, 2 * fits.stderr["b"])
    with pytest.raises(IndexError, match="2 indices"):
        fits[0]


def test_a_model_with_two_axes_still_takes_one_axis_of_fits():
    assert jc.fit_many(line, np.tile(X, (3, 1)), YS, START).shape == (2,)
