"""What to test against: maximum likelihood with SciPy alone, and Wald's intervals."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize
from statsmodels.tools.numdiff import approx_hess


def maximise(loglik, start):
    """The estimate, its errors from the observed information, and the log-likelihood."""
    found = optimize.minimize(
        lambda p: -loglik(p), start, method="Nelder-Mead", tol=1e-11, options={"maxfev": 10**4}
    )
    return found.x, np.sqrt(np.diag(np.linalg.inv(-approx_hess(found.x, loglik)))), -found.fun


def assert_near_wald(interval, wald):
    """With a hundred observations or more, each limit is within a quarter of the interval's width."""
    width = np.subtract(wald[1], wald[0])
    assert_allclose(np.subtract(interval, wald) / width, 0, atol=0.25)
