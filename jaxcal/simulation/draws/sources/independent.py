"""Independent uniforms: plain Monte Carlo."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_2x32

from jaxcal.numerics.curvature import cross, sum_rows
from jaxcal.simulation.draws.sources.protocol import Source


@dataclasses.dataclass(frozen=True)
class Independent(Source):
    name = "random"
    dof = math.inf
    best_rate = 1

    def default_m(self, dimensions: float) -> int:
        return 100_000

    def words(
        self, stream: Array, numbers: Array, dimensions: np.ndarray, shards: int = 1
    ) -> Array:
        """The Threefry hash of each place (Salmon and others, 2011), which no setting changes."""
        places = jnp.stack(jnp.broadcast_arrays(numbers[:, None], dimensions), dtype=jnp.uint32)
        return threefry_2x32((stream[0], stream[1]), places)[0]

    def ranks(self, numbers: Array, m: Array, shards: int) -> Array:
        return numbers

    def bootstrap_weights(self, stream: Array, numbers: Array, shards: int) -> Array:
        """0 or 2: mean 1 and variance 1, like multinomial counts. Draw `j` takes the `j`th bit."""
        places = numbers[0] // 32 + jnp.arange(len(numbers) // 32 + 2, dtype=jnp.int32)
        words = self.words(stream, places, np.zeros(1, np.uint32))
        bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
        return 2 * lax.dynamic_slice_in_dim(bits.ravel(), numbers[0] % 32, len(numbers))

    def moments(
        self, influence: Array, weights: Array, numbers: Array, shards: int
    ) -> tuple[Array, ...]:
        """Each shard's `Σ w` and `Σ w g`, and `Σ w g gᵀ` over all."""
        weighted = weights * influence.T
        both = jnp.vstack([weights, weighted]).reshape(len(weighted) + 1, -1, shards)
        by_shard = sum_rows(both.swapaxes(1, 2))
        return by_shard[0], by_shard[1:].T, cross(weighted, influence.T)

    def covariance(self, moments: tuple[Array, ...]) -> Array:
        """`Σ w (g − ḡ)(g − ḡ)ᵀ`, with `ḡ` the mean of each draw's own shard."""
        weight, first, second = moments
        return second - (first / weight[:, None]).T @ first


INDEPENDENT = Independent()
