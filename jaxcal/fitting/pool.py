"""Sums over the data sets of a joint fit, so that a family is written for one data set."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcal.numerics.namespace import AnyArray


class Pool(NamedTuple):
    """The data sets that share a nuisance: the lanes of a named `vmap`, or by default one alone."""

    axis: str | None = None
    counts: AnyArray = True  # whether this data set is sound, and so takes part
    shared: np.ndarray | None = None  # which free parameters are common to all

    def total(self, value: AnyArray) -> AnyArray:
        if self.axis is None:
            return value
        return lax.psum(jnp.where(self.counts, value, 0), self.axis)

    def gathered(self, values: AnyArray) -> AnyArray:
        """Those of all data sets, joined on the last axis. Those that take no part are zero."""
        if self.axis is None:
            return values
        own = jnp.where(self.counts, values, jnp.zeros_like(values))
        every = lax.all_gather(own, self.axis, axis=values.ndim - 1)
        return every.reshape(*values.shape[:-1], -1)

    def joined_vector(self, vector: AnyArray) -> AnyArray:
        """A sum over observations, with an entry for each parameter on the last axis."""
        return vector if self.shared is None else jnp.where(self.shared, self.total(vector), vector)

    def joined_matrix(self, matrix: AnyArray) -> AnyArray:
        """As `joined_vector`, for a matrix."""
        if self.shared is None:
            return matrix
        return jnp.where(self.shared & self.shared[:, None], self.total(matrix), matrix)

    def over_parameters(self, values: AnyArray) -> AnyArray:
        """The sum over the last axis and all data sets, in which a shared parameter counts once."""
        if self.shared is None:
            return values.sum(axis=-1)
        own = jnp.where(self.shared, 0, values).sum(axis=-1)
        return self.total(own) + jnp.where(self.shared, values, 0).sum(axis=-1)
