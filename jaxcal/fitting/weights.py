"""What is known of the observations' variances: nothing, each one's, a matrix, or a function."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcal.core.arrays import float_copy
from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.runtime.fingerprint import ABSENT, KeyedCode, fingerprint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """Equal variances, and the base of the others."""

    values: AnyArray = None  # `sigma` if `known`, else `weights`
    known: bool = dataclasses.field(default=False, metadata={"static": True})
    function: KeyedCode | None = None  # of the fitted values, in place of `values`

    @property
    def given(self) -> AnyArray:
        """`values`, as the user gave them."""
        return self.values

    def whitener(self, shape: tuple[int, ...], present: AnyArray) -> Whitener:
        return Whitener(present)

    def at(self, fitted: Array) -> Array | None:
        """The weights that follow from the fitted values, if any do. They are flat."""
        return None

    def kept(self, y: AnyArray, per_fit: bool = False) -> AnyArray:
        """`y` with NaN for the observations that a weight of zero drops."""
        return y

    def common_sd(self) -> float | None:
        """Every observation's standard deviation at a noise level of one; None if they differ."""
        return 1.0

    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        """With the user's code identified as it is now."""
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagonal(Weights):
    """Independent observations. The values broadcast to `y`."""

    def whitener(self, shape: tuple[int, ...], present: AnyArray) -> Whitener:
        xp = namespace(self.values, present)
        values = xp.broadcast_to(self.values, shape).ravel()
        if self.known:
            return Whitener(present, 1 / xp.where(values > 0, values, np.nan))
        used = values != 0
        if present is not None:
            used = used & present
        return Whitener(used, xp.sqrt(xp.where(used, values, 1)))

    def kept(self, y: AnyArray, per_fit: bool = False) -> AnyArray:
        if self.known:
            return y
        xp = namespace(y, self.values)
        lacking = tuple(range(per_fit, per_fit + y.ndim - self.values.ndim))
        return xp.where(xp.expand_dims(self.values == 0, lacking), np.nan, y)

    def common_sd(self) -> float | None:
        distinct = np.unique(self.values[self.values > 0])
        if len(distinct) > 1:
            return None
        return distinct[0] if self.known else 1 / np.sqrt(distinct[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Covariance(Weights):
    """A covariance matrix if `known`, and else a multiple of its inverse."""

    # Set where checking a covariance has factored it in place, so that one matrix serves for both.
    # `values` then has the Cholesky factor on and below its diagonal, and the covariance above.
    variances: AnyArray = None

    @property
    def given(self) -> AnyArray:
        if self.variances is None:
            return self.values
        xp = namespace(self.values)
        above = xp.triu(self.values, 1)
        return above + above.T + xp.diag(self.variances)

    def whitener(self, shape: tuple[int, ...], present: AnyArray) -> Whitener:
        if self.variances is not None and present is None:
            return Whitener(None, lower=self.values)
        xp = namespace(self.values, present)
        covariance = self.given if self.known else xp.linalg.inv(self.given)
        if present is not None:
            covariance = xp.where(present & present[:, None], covariance, xp.eye(len(present)))
        if xp is np:
            return Whitener(present, lower=factored(float_copy(covariance)))
        return Whitener(present, lower=jnp.linalg.cholesky(covariance))

    def common_sd(self) -> None:
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OfFitted(Weights):
    """Weights that are the user's function of the fitted values."""

    function: KeyedCode = ABSENT

    def at(self, fitted: Array) -> Array:
        weights = self.function.code(fitted)
        if jnp.iscomplexobj(weights):
            raise TypeError(
                "The weights function returns complex values, but weights must be real. Take the "
                "modulus of the fitted values first, as in weights=lambda f: abs(f) ** -2."
            )
        return jnp.broadcast_to(weights, fitted.shape).ravel().astype(fitted.real.dtype)

    def common_sd(self) -> None:
        return None

    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        code = self.function.code
        if code is None:
            raise ValueError(
                "This needs the weights function, which a saved result does not hold. Load it with "
                "jc.load(path, model=..., weights=...)."
            )
        return dataclasses.replace(self, function=fingerprint(code, code, (y,), dtype))


def factored(matrix: np.ndarray) -> np.ndarray:
    """Overwrite the lower triangle with the Cholesky factor.

    All factoring on the host goes through here, so that a loaded fit keeps every bit.
    """
    return scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)[0].T
