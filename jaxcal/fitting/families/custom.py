"""A user's own family."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.fitting.families.law import Fault, Law, Pointwise
from jaxcal.numerics.namespace import AnyArray
from jaxcal.numerics.newton import elementwise_slope
from jaxcal.numerics.trees import static
from jaxcal.runtime.fingerprint import ABSENT, KeyedCode, absent, fingerprint
from jaxcal.runtime.programs import run

_DRAWS = 4000  # of each new observation, from which its quantiles and variance are found
_DRAWN_AT_ONCE = 256  # observations


class Custom(Law):
    """An object with `logpdf(y, fitted)`, and `sample(key, fitted)` for whatever must draw.

    Its errors come from the observed information: the Hessian of minus the log-likelihood.
    """

    code: KeyedCode = ABSENT  # type: ignore[misc]
    label: str = static(default="")

    @classmethod
    def of(cls, family: object, y: AnyArray, dtype: str | None) -> Custom:
        def probe(y: Array, fitted: Array) -> list[Array]:
            names = [name for name in ("logpdf", "logcdf", "logsf") if hasattr(family, name)]
            values = [getattr(family, name)(y, fitted) for name in names]
            if hasattr(family, "sample"):
                values.append(family.sample(jax.random.key(0), fitted))
            return values

        return cls(fingerprint(family, probe, (y, y), dtype), type(family).__name__)

    @property
    def name(self) -> str:
        return self.label

    def logpdf(self, y: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        values = jnp.asarray(self._method("logpdf", "A fit")(y, fitted), fitted.dtype)
        if values.shape != y.shape:
            raise ValueError(
                f"family.logpdf returns shape {values.shape}, but must give a value for each element "
                f"of y, which has shape {y.shape}. Do not sum them."
            )
        return values

    def pointwise(self, y: Array, fitted: Array, dispersion: AnyArray) -> Pointwise:
        return differentiated(lambda fitted: -self.logpdf(y, fitted), fitted)

    def variance(self, fitted: AnyArray, dispersion: AnyArray) -> AnyArray:
        return self._over_draws(np.var, fitted)

    def sample(self, key: Array, fitted: Array, dispersion: AnyArray = None) -> Array:
        sample = self._method("sample", "A study, a bootstrap or a band for new observations")
        return jnp.asarray(sample(key, fitted), fitted.dtype).reshape(fitted.shape)

    def quantile(self, level: float, fitted: np.ndarray, dispersion: AnyArray) -> np.ndarray:
        return self._over_draws(lambda draws, axis: np.quantile(draws, level, axis), fitted)

    def log_tail(self, y: Array, fitted: Array, dispersion: AnyArray, above: Array) -> Array:
        at_most = self._method("logcdf", "left_censored or right_censored")
        at_least = self._method("logsf", "left_censored or right_censored")
        return jnp.where(above, at_least(y, fitted), at_most(y, fitted))

    def start_faults(self, y: np.ndarray, fitted: np.ndarray) -> list[Fault]:
        logs = run(Custom.logpdf, "float64", self, y, fitted)
        return [(~np.isfinite(logs), "the family's logpdf is not finite there")]

    def rebound(self, y: np.ndarray, dtype: str) -> Self:
        self._method("logpdf", "This")
        return dataclasses.replace(self, code=Custom.of(self.code.code, y, dtype).code)

    def arrays(self) -> dict[str, AnyArray]:
        return {}

    def _method(self, name: str, user: str) -> Callable[..., Array]:
        if self.code.code is None:
            raise absent(f"the family {self.label}", "family")
        if not hasattr(self.code.code, name):
            arguments = "key, fitted" if name == "sample" else "y, fitted"
            raise TypeError(f"{user} needs the family {self.label} to have {name}({arguments}).")
        return getattr(self.code.code, name)

    def _over_draws(self, statistic: Callable[..., np.ndarray], fitted: np.ndarray) -> np.ndarray:
        values = np.pad(np.ravel(fitted), (0, -np.size(fitted) % _DRAWN_AT_ONCE), mode="edge")
        blocks = values.reshape(-1, _DRAWN_AT_ONCE)
        found = [statistic(run(_draws, "float64", self, block), axis=0) for block in blocks]
        return np.concatenate(found)[: np.size(fitted)].reshape(np.shape(fitted))


def _draws(law: Custom, fitted: Array) -> Array:
    """Every element gets the same keys, so that a band is smooth."""
    keys = jax.random.split(jax.random.key(0), _DRAWS)
    of_each = jax.vmap(lambda key, own: law.sample(key, own[None])[0], (None, 0))
    return jax.vmap(of_each, (0, None))(keys, fitted)


def differentiated(loss: Callable[[Array], Array], fitted: Array) -> Pointwise:
    """The terms of any elementwise loss. Where it is not convex, its squared slope is the weight."""
    slope, second = jax.jvp(elementwise_slope(loss), (fitted,), (jnp.ones_like(fitted),))
    weight = jnp.where(second > 0, second, slope**2)
    return Pointwise(loss(fitted), slope, jnp.maximum(weight, jnp.finfo(fitted.dtype).tiny ** 0.5))
