"""The linear map that makes the noise of observations independent and equal."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcal.numerics.namespace import AnyArray, namespace


class Lags(NamedTuple):
    """How AR(1) noise ties each element to the last used one before it on the first axis."""

    previous: AnyArray  # that element's flat position
    correlation: AnyArray  # with it; zero where there is none
    width: int  # the elements in one step along the axis

    @classmethod
    def of(cls, rho: AnyArray, shape: tuple[int, ...], used: AnyArray) -> Lags:
        xp, size, width = namespace(rho, used), math.prod(shape), math.prod(shape[1:])
        positions = np.arange(size, dtype=np.int32)
        if used is None:
            return cls(np.maximum(positions - width, 0), xp.where(positions < width, 0, rho), width)
        latest = xp.maximum.accumulate(xp.where(used, positions, -1).reshape(-1, width)).ravel()
        previous = xp.pad(latest, (width, 0), constant_values=-1)[:size]
        is_tied = used & (previous >= 0)
        steps = xp.where(is_tied, (positions - previous) // width, 1)
        return cls(xp.maximum(previous, 0), xp.where(is_tied, rho**steps, 0), width)

    def innovations(self, values: AnyArray) -> AnyArray:
        unexplained = values - self.correlation * values[..., self.previous]
        return unexplained * (1 - self.correlation**2) ** -0.5

    def series(self, innovations: Array, used: AnyArray) -> Array:
        """The inverse of `innovations`, for one vector."""
        kept, added = self.correlation, innovations * (1 - self.correlation**2) ** 0.5
        if used is not None:
            kept, added = jnp.where(used, kept, 1), jnp.where(used, added, 0)

        def advance(last: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return (step[0] * last + step[1],) * 2

        steps = kept.reshape(-1, self.width), added.reshape(-1, self.width)
        return jax.lax.scan(advance, jnp.zeros(self.width, added.dtype), steps)[1].ravel()


class Whitener(NamedTuple):
    """Maps the elements of `y` to real numbers with independent, equal noise."""

    used: AnyArray  # None if all are
    weights: AnyArray = None  # 1 / standard deviation, or None
    lower: AnyArray = None  # the covariance's Cholesky factor in the lower triangle, or None
    lags: Lags | None = None

    def __call__(self, values: AnyArray) -> AnyArray:
        """Whiten along the last axis. Imaginary parts follow the real ones."""
        xp = namespace(values, *self)
        if values.dtype.kind == "c":
            return xp.concatenate([self(values.real), self(values.imag)], axis=-1)
        if self.weights is not None:
            values = values * self.weights
        if self.used is not None:
            values = xp.where(self.used, values, 0)
        if self.lags is not None:
            return self.lags.innovations(values)
        if self.lower is None:
            return values
        linalg = scipy.linalg if xp is np else jax.scipy.linalg
        return linalg.solve_triangular(self.lower, values.T, lower=True).T

    def colour(self, white: Array) -> Array:
        """The inverse, for one real vector."""
        values = white if self.lower is None else jnp.tril(self.lower) @ white
        if self.lags is not None:
            values = self.lags.series(values, self.used)
        return values if self.weights is None else values / self.weights

    def scaled(self, factor: AnyArray) -> Whitener:
        if self.lower is not None:
            return self._replace(lower=self.lower / factor)
        return self._replace(weights=factor * (1 if self.weights is None else self.weights))

    def log_det(self, size: int) -> AnyArray:
        xp = namespace(*self)
        if self.lags is not None:
            rho = self.lags.correlation
            of_lags = namespace(rho).log1p(-(rho**2)).sum() / 2
            return self._replace(lags=None).log_det(size) - of_lags
        if self.lower is not None:
            return -xp.log(xp.diag(self.lower)).sum()
        if self.weights is None:
            return np.float64(0)
        logs = xp.broadcast_to(xp.log(self.weights), size)
        return (logs if self.used is None else xp.where(self.used, logs, 0)).sum()
