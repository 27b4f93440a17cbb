"""Quantile functions as piecewise polynomials, made once on the host and evaluated on the device.

This is numerical inversion, as in Hörmann and Leydold (2003). Its error is measured in probability.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics.elementary import polynomial
from jaxcal.numerics.namespace import AnyArray
from jaxcal.numerics.sizes import power_of_two_above
from jaxcal.numerics.trees import Struct, static
from jaxcal.simulation.draws.sources.protocol import WORDS

TOLERANCE = 1e-9  # in probability
_TAIL_TOLERANCE = 1e-4  # of a piece's own probability, where that is the stricter
_MOST_PIECES = 2**14
_BITS = 4  # each halving of a tail's probability is cut into 2⁴ pieces
# Places in a piece, near Chebyshev's. Being dyadic, they give probabilities with no rounding.
_NODES = np.array([0, 1, 3, 5, 7, 8]) / 8
_CHECKS = np.array([1, 16, 31]) / 32


def _regular_starts() -> np.ndarray:
    """Pieces that narrow towards both ends, as floating-point numbers do towards zero."""
    count = 2**_BITS
    octaves = [np.arange(count, 2 * count) << shift for shift in range(31 - _BITS)]
    lower = np.concatenate([np.arange(count), *octaves, [WORDS // 2]])
    return np.concatenate([lower[:-1], WORDS - lower[:0:-1]])


_REGULAR = _regular_starts()


class Table(Struct):
    """One or more quantile functions, one after another, with equally many pieces each."""

    starts: np.ndarray  # the first word of each piece
    # (powers, all pieces), for the place in a piece as a share of its length. A step has one power.
    coefficients: np.ndarray
    steps: np.ndarray  # that share, for one word
    limits: np.ndarray  # (2, functions): the least and greatest value, which rounding must not pass
    pieces: int = static()
    regular: bool = static()  # whether no search is needed

    def __call__(self, words: Array, function: AnyArray) -> Array:
        """The quantiles of uniforms (draws, k), each column by its own `function`."""
        first = function * self.pieces
        piece = first + _regular_piece(words) if self.regular else self._search(words, first)
        coefficients = [_at(row, piece) for row in self.coefficients]
        if len(coefficients) == 1:
            return coefficients[0]
        offset = (words - _at(self.starts, piece)).astype(jnp.int32).astype(float)
        values = polynomial(offset * _at(self.steps, piece), coefficients)
        low, high = self.limits[:, function]
        if values.dtype == jnp.float32:
            high = jnp.nextafter(high, low)  # or a uniform could round to 1, which has no quantile
        return jnp.clip(values, low, high)

    def _search(self, words: Array, first: Array) -> Array:
        """The last piece that starts at or before each word. `pieces` is a power of two."""
        piece = jnp.broadcast_to(first, words.shape)

        def halve(level: Array, piece: Array) -> Array:
            further = piece + (self.pieces >> (level + 1)).astype(piece.dtype)
            return jnp.where(_at(self.starts, further) <= words, further, piece)

        return lax.fori_loop(np.int32(0), np.int32(self.pieces.bit_length() - 1), halve, piece)


def _at(values: AnyArray, index: Array) -> Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _regular_piece(words: Array) -> Array:
    upper = words >= np.uint32(WORDS // 2)
    tail = jnp.where(upper, ~words, words).astype(jnp.int32)
    shift = jnp.maximum(31 - _BITS - lax.clz(tail), 0)
    piece = (shift << _BITS) + (tail >> shift)
    return jnp.where(upper, len(_REGULAR) - 1 - piece, piece)


def of_continuous(quantile: Callable[[np.ndarray], np.ndarray]) -> Table | None:
    """Halve each piece until it is accurate. None if `quantile` is too rough, or is not finite."""
    starts, ends = _REGULAR, np.append(_REGULAR[1:], WORDS)
    done: list[tuple[np.ndarray, np.ndarray]] = []
    while len(starts):
        if len(starts) + sum(len(part) for part, _ in done) > _MOST_PIECES:
            return None
        places = starts + np.append(_NODES, _CHECKS)[:, None] * (ends - starts - 1)
        values = np.asarray(quantile(((places + 0.5) / WORDS).ravel()), float).reshape(places.shape)
        if not np.isfinite(values).all():
            return None
        nodes, checks = np.split(values - values[0], [len(_NODES)])
        coefficients = np.linalg.solve(np.vander(_NODES, increasing=True), nodes)
        errors = np.abs(np.polynomial.polynomial.polyval(_CHECKS, coefficients).T - checks)
        share = np.minimum(TOLERANCE * WORDS / (ends - starts), _TAIL_TOLERANCE)
        rounding = 16 * np.spacing(np.abs(values).max(axis=0)) + np.finfo(float).tiny
        good = (errors.max(axis=0) <= share * nodes[-1] + rounding) | (ends - starts <= 2)
        coefficients[0] = values[0]
        done.append((starts[good], coefficients[:, good]))
        starts, ends = starts[~good], ends[~good]
        middles = (starts + ends) // 2
        starts, ends = np.append(starts, middles), np.append(middles, ends)
    starts, coefficients = (np.concatenate(parts, axis=-1) for parts in zip(*done, strict=True))
    order = np.argsort(starts)
    return _table(starts[order], coefficients[:, order], regular=len(starts) == len(_REGULAR))


def of_discrete(values: np.ndarray, masses: np.ndarray) -> Table:
    """For increasing `values`. Each gets the words whose uniforms fall in its step."""
    ends = np.round(np.cumsum(masses) / np.sum(masses) * WORDS).astype(np.int64)
    starts = np.append(0, ends[:-1])
    reached = ends > starts
    return _table(starts[reached], values[reached].astype(float)[None], regular=False)


def joined(tables: Sequence[Table]) -> Table:
    """Several functions of one family in one table."""
    if len(tables) == 1:
        return tables[0]
    regular = all(table.regular for table in tables)
    pieces = len(_REGULAR) if regular else power_of_two_above(max(table.pieces for table in tables))

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([_padded(array, pieces) for array in arrays], axis=-1)

    return Table(
        join([table.starts for table in tables]),
        join([table.coefficients for table in tables]),
        join([table.steps for table in tables]),
        np.concatenate([table.limits for table in tables], axis=1),
        pieces,
        regular,
    )


def _table(starts: np.ndarray, coefficients: np.ndarray, regular: bool) -> Table:
    steps = 1 / np.maximum(np.diff(starts, append=WORDS) - 1, 1)
    pieces = len(starts) if regular else power_of_two_above(len(starts))
    limits = np.array([[coefficients[0, 0]], [coefficients[0, -1]]])
    starts, coefficients, steps = (_padded(part, pieces) for part in (starts, coefficients, steps))
    return Table(starts.astype(np.uint32), coefficients, steps, limits, pieces, regular)


def _padded(array: np.ndarray, pieces: int) -> np.ndarray:
    """With its last piece repeated, which changes no value."""
    return array[..., np.minimum(np.arange(pieces), array.shape[-1] - 1)]
