"""What is known of the observations' variances: nothing, each one's, a matrix, or a function."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcal.core.arrays import float_copy
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.numerics.trees import Struct, static
from jaxcal.runtime.fingerprint import KeyedCode, absent, fingerprint


class Weights(Struct):
    """Those of independent observations: equal, or `values` that broadcast to `y`, or a function."""

    values: AnyArray = None  # `sigma` if `known`, else `weights`
    known: bool = static(default=False)
    function: KeyedCode | None = None  # of the fitted values, in place of `values`

    @property
    def given(self) -> AnyArray:
        """`values`, as the user gave them."""
        return self.values

    @property
    def nonzero(self) -> AnyArray:
        """False where a weight of zero drops the observation; None if none can."""
        return None if self.values is None or self.known else self.values != 0

    def whitener(self, shape: tuple[int, ...], used: AnyArray) -> Whitener:
        if self.values is None:
            return Whitener(used)
        xp = namespace(self.values, used)
        values = xp.broadcast_to(self.values, shape).ravel()
        if self.known:
            return Whitener(used, 1 / xp.where(values > 0, values, np.nan))
        return Whitener(used, xp.sqrt(xp.where(used, values, 1)))

    def at(self, fitted: Array) -> Array | None:
        """The weights that follow from the fitted values, if any do. They are flat."""
        if self.function is None:
            return None
        weights = self.function.code(fitted)
        if jnp.iscomplexobj(weights):
            raise TypeError(
                "The weights function returns complex values, but weights must be real. Take the "
                "modulus of the fitted values first, as in weights=lambda f: abs(f) ** -2."
            )
        return jnp.broadcast_to(weights, fitted.shape).ravel().astype(fitted.real.dtype)

    def kept(self, y: AnyArray, per_fit: bool = False) -> AnyArray:
        """`y` with NaN for the observations that a weight of zero drops."""
        if (nonzero := self.nonzero) is None:
            return y
        xp = namespace(y, nonzero)
        lacking = tuple(range(per_fit, per_fit + y.ndim - nonzero.ndim))
        return xp.where(xp.expand_dims(nonzero, lacking), y, np.nan)

    def common_sd(self) -> float | None:
        """Every observation's standard deviation at a noise level of one; None if they differ."""
        if self.values is None:
            return 1.0 if self.function is None else None
        distinct = np.unique(self.values[self.values > 0])
        if len(distinct) > 1:
            return None
        return distinct[0] if self.known else 1 / np.sqrt(distinct[0])

    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        """With the user's code identified as it is now."""
        if self.function is None:
            return self
        code = self.function.code
        if code is None:
            raise absent("the weights function", "weights")
        return dataclasses.replace(self, function=fingerprint(code, code, (y,), dtype))


class Covariance(Weights):
    """A covariance matrix if `known`, and else a multiple of its inverse."""

    # Set where checking a covariance has factored it in place, so that one matrix serves for both.
    # `values` then has the Cholesky factor on and below its diagonal, and the covariance above.
    variances: AnyArray = None

    nonzero = None

    @property
    def given(self) -> AnyArray:
        if self.variances is None:
            return self.values
        xp = namespace(self.values)
        above = xp.triu(self.values, 1)
        return above + above.T + xp.diag(self.variances)

    def whitener(self, shape: tuple[int, ...], used: AnyArray) -> Whitener:
        if self.variances is not None and used is None:
            return Whitener(None, lower=self.values)
        xp = namespace(self.values, used)
        covariance = self.given if self.known else xp.linalg.inv(self.given)
        if used is not None:
            covariance = xp.where(used & used[:, None], covariance, xp.eye(len(used)))
        if xp is np:
            return Whitener(used, lower=factored(float_copy(covariance)))
        return Whitener(used, lower=jnp.linalg.cholesky(covariance))

    def common_sd(self) -> None:
        return None


def factored(matrix: np.ndarray) -> np.ndarray:
    """Overwrite the lower triangle with the Cholesky factor.

    All factoring on the host goes through here, so that a loaded fit keeps every bit.
    """
    return scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)[0].T
