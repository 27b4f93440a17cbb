"""Scrambled Sobol points: randomised quasi-Monte Carlo.

The draws are dealt in turn to a few independent scrambles, whose scatter gives the error (Owen,
1997). Each is a nested uniform scramble, made by hashing as in Burley (2020), so a point follows
from its number alone.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics.curvature import sum_rows
from jaxcal.numerics.namespace import AnyArray, namespace
from jaxcal.simulation.draws.sources.protocol import Source

SCRAMBLES = 8  # for each shard
# Later dimensions of the sequence have poor pairs. So further inputs take these again, with the
# points in another random order, as in Latin supercube sampling (Owen, 1998).
_DIMENSIONS = 32
_INDEX_BITS = 14  # after this many doublings, the points go on in a new scramble
_SHUFFLED = 64  # points, among which the order is random
_FEISTEL_ROUNDS = 5  # with fewer, neighbours stay together too often
# The default m for up to this many uniforms in a draw, which is as accurate as 10⁵ independent draws.
_ENOUGH = {3: 2**14, 8: 2**15}


@dataclasses.dataclass(frozen=True)
class Sobol(Source):
    name = "sobol"
    dof = SCRAMBLES - 1
    best_rate = 3

    def default_m(self, dimensions: float) -> int:
        return next((m for most, m in _ENOUGH.items() if dimensions <= most), 100_000)

    def words(self, stream: Array, numbers: Array, dimensions: np.ndarray, shards: int) -> Array:
        index, scramble = divmod(numbers[:, None].astype(jnp.uint32), SCRAMBLES * shards)
        scramble += (index >> _INDEX_BITS) * (SCRAMBLES * shards)
        group, own = divmod(dimensions, _DIMENSIONS)
        if group.any():
            order = _shuffled(index, _seeds(~stream, group, scramble)[0])
            index = jnp.where(group == 0, index, order)
        directions = enumerate(_reversed_directions()[:, own])
        terms = [direction * ((index >> bit) & 1) for bit, direction in directions]
        while len(terms) > 1:  # in pairs, since XLA would simplify a chain one link at a time
            terms = [*terms[2:], terms[0] ^ terms[1]]
        words = _reversed(_nested_scramble(terms[0], *_seeds(stream, dimensions, scramble)))
        return lax.optimization_barrier(words)  # or XLA works them out again at each use

    def ranks(self, numbers: Array, m: Array, shards: int) -> Array:
        """Scramble after scramble. Every k-th point is far from uniform, so they are shuffled."""
        index, scramble = divmod(numbers.astype(jnp.uint32), SCRAMBLES * shards)
        size = m.astype(jnp.uint32) // (SCRAMBLES * shards)
        return (scramble * size + _shuffled(index, _hash(scramble))).astype(jnp.int32)

    def bootstrap_weights(self, stream: Array, numbers: Array, shards: int) -> Array:
        """2 for a random half of each shard's scrambles, and 0 for the others."""
        places = jnp.arange(SCRAMBLES * shards, dtype=jnp.uint32).reshape(SCRAMBLES, shards)
        lots, _ = _seeds(stream, jnp.uint32(0), places)
        chosen = jnp.sum(lots[:, None] > lots, axis=1) < SCRAMBLES // 2
        return 2 * chosen.ravel()[numbers % places.size]

    def moments(
        self, influence: Array, weights: Array, numbers: Array, shards: int
    ) -> tuple[Array, ...]:
        """Each scramble's `Σ w` and `Σ w g`, as (scrambles, shards) and (k, scrambles, shards)."""
        period = SCRAMBLES * shards
        both = jnp.vstack([weights, weights * influence.T])
        both = jnp.pad(both, ((0, 0), (0, -len(weights) % period)))
        sums = sum_rows(both.reshape(len(both), -1, period).swapaxes(1, 2))
        if len(weights) % period:
            sums = jnp.roll(sums, numbers[0], axis=1)
        sums = sums.reshape(-1, SCRAMBLES, shards)
        return sums[0], sums[1:]

    def covariance(self, moments: tuple[Array, ...]) -> Array:
        """`W² s² / R` over the shards, for `s²` the sample covariance of their scrambles' means."""
        weight, first = moments
        xp = namespace(weight)
        used = weight > 0  # not those that a bootstrap leaves out, or that a tiny m does not reach
        total = weight.sum(axis=0)
        mean = first.sum(axis=1, keepdims=True) / xp.maximum(total, 1)
        gaps = xp.where(used, first / xp.maximum(weight, 1) - mean, 0)
        divisor = xp.maximum(used.sum(axis=0) - 1, 1) * xp.clip(total, 1, SCRAMBLES)
        gaps = (gaps * total / xp.sqrt(divisor)).reshape(len(first), -1)
        return gaps @ gaps.T


SOBOL = Sobol()


@functools.cache
def _reversed_directions() -> np.ndarray:
    """The direction numbers (bits, dimensions) of Joe and Kuo (2008), with their bits reversed."""
    from scipy.stats import qmc  # slow to import, and a fit does not need it

    points = qmc.Sobol(_DIMENSIONS, scramble=False).random_base2(_INDEX_BITS)
    # SciPy gives the points in Gray code order, where point 2ᵏ⁺¹ − 1 is direction number k.
    directions = points[2 ** np.arange(1, _INDEX_BITS + 1) - 1]
    return _reversed((directions * 2**32).astype(np.uint32))


def _nested_scramble(x: Array, offset: Array, factor: Array) -> Array:
    """Flip each bit by a hash of the bits below it (Laine and Karras, 2011).

    On reversed bits, that permutes every binary interval's halves independently.
    """
    x ^= x * np.uint32(0x3D20ADEA)
    x = (x + offset) * (factor | 1)
    x ^= x * np.uint32(0x05526C56)
    x ^= x * np.uint32(0x53A22864)
    return x


def _shuffled(index: Array, seed: Array) -> Array:
    """A random permutation within short runs, which keeps the first 2ᵏ indices together."""
    mask = jnp.minimum(np.uint32(2**31 - 1) >> lax.clz(index | 1), _SHUFFLED - 1)
    # A Feistel network: the even and odd bits are flipped in turn, by a hash of all the others.
    for half in (0b010101, 0b101010) * _FEISTEL_ROUNDS:
        flipped = mask & half
        seed += np.uint32(0x9E3779B9)
        index ^= _hash(seed + (index & ~flipped)) & flipped
    return index


def _seeds(stream: Array, dimension: AnyArray, scramble: Array) -> tuple[Array, Array]:
    first = _hash(_hash(_hash(stream[0] + np.uint32(0x9E3779B9)) + dimension) ^ stream[1])
    second = _hash(_hash(first + stream[1]) ^ stream[0])
    offset = _hash(_hash(first ^ scramble) + second)
    return offset, _hash(offset ^ first)


def _hash(x: Array) -> Array:
    """The finaliser of MurmurHash3, in which every bit affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _reversed(x: AnyArray) -> AnyArray:
    """The 32 bits in the opposite order."""
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        x = ((x >> shift) & mask) | ((x & mask) << shift)
    return (x >> 16) | (x << 16)
