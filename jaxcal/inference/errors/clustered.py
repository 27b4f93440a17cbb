"""Errors that hold under any dependence within labelled groups."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.inference.errors.base import Errors, Scores, Variance, multiplicities
from jaxcal.numerics.namespace import AnyArray, namespace, segment_sum
from jaxcal.numerics.trees import static


class Clustered(Errors):
    """`G/(G−1) · (n−1)/(n−p) · Σ S Sᵀ`, for `S` the sum of the scores in each of `G` clusters.

    Intervals use Student's t with `G − 1` degrees of freedom (Cameron and Miller, 2015).
    """

    numbers: AnyArray  # (n,): each observation's cluster, counted from zero
    count: int = static()  # at least the number of clusters

    name = "clustered"
    allows_dependence = True

    @classmethod
    def of_labels(cls, labels: AnyArray) -> Clustered:
        """From numeric labels that may be traced."""
        size = labels.size
        if isinstance(labels, jax.Array):
            numbers = jnp.unique(labels.ravel(), return_inverse=True, size=size)[1]
        else:
            numbers = np.unique(labels.ravel(), return_inverse=True)[1]
        return cls(numbers.astype(jnp.int32), size)

    def variance(self, scores: Scores) -> Variance:
        xp, dtype = namespace(scores.values), scores.values.dtype
        sums = segment_sum(scores.values.T, self.numbers, self.count)
        sizes = segment_sum(scores.used.astype(dtype), self.numbers, self.count)
        clusters = (sizes > 0).sum().astype(dtype)
        n = scores.used.sum().astype(dtype)
        correction = clusters * (n - 1) / xp.maximum((clusters - 1) * (n - scores.rank), 1)
        return Variance(correction * sums.T @ sums, clusters - 1)

    def resample(self, key: Array, n: int) -> tuple[Array, Errors]:
        return multiplicities(key, self.count)[self.numbers], self
