"""The linear map that makes the noise of observations independent and equal."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
import scipy
from jax import Array

from jaxcal.numerics.namespace import AnyArray, namespace


class Whitener(NamedTuple):
    """Maps the elements of `y` to real numbers with independent, equal noise."""

    used: AnyArray  # None if all are
    weights: AnyArray = None  # 1 / standard deviation, or None
    lower: AnyArray = None  # the covariance's Cholesky factor in the lower triangle, or None

    def __call__(self, values: AnyArray) -> AnyArray:
        """Whiten along the last axis. Imaginary parts follow the real ones."""
        xp = namespace(values, *self)
        if values.dtype.kind == "c":
            return xp.concatenate([self(values.real), self(values.imag)], axis=-1)
        if self.weights is not None:
            values = values * self.weights
        if self.used is not None:
            values = xp.where(self.used, values, 0)
        if self.lower is None:
            return values
        linalg = scipy.linalg if xp is np else jax.scipy.linalg
        # LAPACK reads by columns, so the transposes spare it a copy of the factor.
        return linalg.solve_triangular(self.lower.T, values.T, trans="T").T

    def colour(self, white: Array) -> Array:
        """The inverse, for one real vector."""
        values = white if self.lower is None else jax.numpy.tril(self.lower) @ white
        return values if self.weights is None else values / self.weights

    def scaled(self, factor: AnyArray) -> Whitener:
        if self.lower is not None:
            return self._replace(lower=self.lower / factor)
        return self._replace(weights=factor * (1 if self.weights is None else self.weights))

    def log_det(self, size: int) -> AnyArray:
        xp = namespace(*self)
        if self.lower is not None:
            return -xp.log(xp.diag(self.lower)).sum()
        if self.weights is None:
            return np.float64(0)
        logs = xp.broadcast_to(xp.log(self.weights), size)
        return (logs if self.used is None else xp.where(self.used, logs, 0)).sum()
