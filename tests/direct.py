"""Maximum likelihood with SciPy alone, to test against."""

import numpy as np
from scipy import optimize
from statsmodels.tools.numdiff import approx_hess


def maximise(loglik, start):
    """The estimate, its errors from the observed information, and the log-likelihood."""
    found = optimize.minimize(
        lambda p: -loglik(p), start, method="Nelder-Mead", tol=1e-11, options={"maxfev": 10**4}
    )
    return found.x, np.sqrt(np.diag(np.linalg.inv(-approx_hess(found.x, loglik)))), -found.fun
