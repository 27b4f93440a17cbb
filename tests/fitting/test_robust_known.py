"""A robust loss beside known noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from tests.base_fit import SIGMA, START, X, Y, changed, decay


def test_small_residuals_do_not_shrink_the_errors_of_known_noise():
    squares = jc.fit(decay, X, Y, START, sigma=10 * SIGMA)
    huber = jc.fit(decay, X, Y, START, sigma=10 * SIGMA, loss="huber")
    assert_allclose(huber.stderr, squares.stderr / np.sqrt(0.95), rtol=1e-7)
    for method, tolerance in (("wald", 0.03), ("bootstrap", 0.2)):
        widths = np.diff(huber.interval(method=method), axis=0), np.diff(squares.interval(), axis=0)
        assert_allclose(*widths, rtol=tolerance)


def test_outliers_widen_the_errors_of_known_noise():
    y = Y + changed(np.zeros(25), [4, 9, 15, 20], [1.0, -1.0, 1.0, -1.0])
    squares = jc.fit(decay, X, Y, START, sigma=SIGMA)
    assert (
        jc.fit(decay, X, y, START, sigma=SIGMA, loss="huber").stderr > 1.2 * squares.stderr
    ).all()


def test_complex_weights_are_refused():
    with pytest.raises(TypeError, match=r"weights must be real.*abs\(f\)"):
        jc.fit(lambda x, a: a / (1 + 1j * x), X, 2 / (1 + 1j * X), 1.0, weights=lambda f: f**-2)
