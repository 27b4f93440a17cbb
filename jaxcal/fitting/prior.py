"""What is known of parameters from elsewhere, as independent normal laws."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import as_array
from jaxcal.core.parameters import Parameters
from jaxcal.fitting.terms import Terms
from jaxcal.numerics.namespace import AnyArray

_FORM = "priors must be {name: (mean, sd)}"


class Prior(NamedTuple):
    """It adds `(θ − mean)² / (2 sd²)` to the objective, like one more observation of `θ`."""

    mean: AnyArray  # of each free parameter
    weight: AnyArray  # 1 / sd, or zero for a parameter that has no prior

    def loss(self, theta: Array) -> Array:
        return jnp.sum((self.weight * (theta - self.mean)) ** 2) / 2

    def added_to(self, terms: Terms, theta: Array) -> Terms:
        residuals = self.weight * (theta - self.mean)
        losses = terms.losses
        if losses is not None:
            losses = jnp.concatenate([losses, residuals**2 / 2])
        return terms._replace(
            columns=jnp.concatenate([terms.columns, jnp.diag(self.weight)], axis=1),
            residuals=jnp.concatenate([terms.residuals, residuals]),
            losses=losses,
        )

    def precision_in(self, basis: AnyArray) -> AnyArray:
        """Its part of the curvature, in the coordinates of the columns of `basis`."""
        rows = self.weight[:, None] * basis
        return rows.T @ rows

    def redrawn(self, key: Array, centre: Array) -> Prior:
        """As another experiment would have given it, if the truth were `centre`."""
        noise = jax.random.normal(key, centre.shape, centre.dtype)
        return self._replace(mean=centre + noise / jnp.where(self.weight > 0, self.weight, 1))


def read_prior(priors: Any, parameters: Parameters) -> Prior | None:
    if priors is not None and not isinstance(priors, Mapping):
        raise TypeError(f"{_FORM}, not {type(priors).__name__}.")
    if not priors:
        return None
    mean, weight = np.zeros((2, len(parameters.names)))
    # Parents go first, so that an element's own entry overrides theirs.
    for name in sorted(priors, key=lambda name: len(str(name))):
        positions, label = parameters.covered(name, "priors"), f"priors[{name!r}]"
        if not set(positions) & set(parameters.free):
            raise ValueError(f"{name} is both fixed and in priors. Take it out of one of them.")
        mean[positions], spread = _read_pair(priors[name], label, len(positions))
        weight[positions] = 1 / spread
    free = np.array(parameters.free)
    return Prior(mean[free], weight[free])


def _read_pair(pair: object, label: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
        raise TypeError(f"{label} is {pair!r}, but {_FORM}.")
    mean, spread = (as_array(part, label).ravel() for part in pair)
    if {len(mean), len(spread)} - {1, size}:
        raise ValueError(f"{label} needs one mean and sd, or one for each of its {size} elements.")
    if not (np.isfinite(mean).all() and (spread > 0).all()):
        raise ValueError(
            f"{label} is {pair!r}, but needs a finite mean and a positive sd. To hold a parameter "
            "at a known value, use fixed=."
        )
    return mean, spread
