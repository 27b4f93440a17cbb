"""What a source of uniforms provides.

A uniform is held as a 32-bit word `w`, which stands for `(w + ½) / 2³²`. So both tails are resolved
equally well, and single and double precision get the same draws.
"""

import abc
from typing import ClassVar, Protocol

import numpy as np
from jax import Array

WORDS = 2**32


class Source(Protocol):
    """A frozen dataclass, since it is part of the key of each compiled program.

    Draw `j` belongs to shard `j % shards`, and each shard must be a sample of its own. Whatever a
    method gives for a draw depends only on `stream` (two integers) and `j`, never on the block.
    """

    name: ClassVar[str]  # in options and in saved files
    dof: ClassVar[float]  # the degrees of freedom of `covariance`
    # The variance of a mean falls at least as 1/m, and at most as this power of it.
    best_rate: ClassVar[int]

    @abc.abstractmethod
    def default_m(self, dimensions: float) -> int:
        """For draws of this many uniforms. It is infinite if they have any other randomness."""

    @abc.abstractmethod
    def words(self, stream: Array, numbers: Array, dimensions: np.ndarray, shards: int) -> Array:
        """The uniforms (numbers, dimensions) of the draws with these numbers."""

    @abc.abstractmethod
    def ranks(self, numbers: Array, m: Array, shards: int) -> Array:
        """The draws' places in an order in which they may take recorded conditions in turn."""

    @abc.abstractmethod
    def bootstrap_weights(self, stream: Array, numbers: Array, shards: int) -> Array:
        """Weights of mean 1 for consecutive draws, under which a sum varies as it does by seed."""

    @abc.abstractmethod
    def moments(
        self, influence: Array, weights: Array, numbers: Array, shards: int
    ) -> tuple[Array, ...]:
        """One block's sums for `covariance`, from influences (draws, k). They add over blocks."""

    @abc.abstractmethod
    def covariance(self, moments: tuple[Array, ...]) -> Array:
        """The covariance (k, k), over streams, of the weighted sum of all the influences."""
