"""Quantiles of the logit of a beta variable, from which gamma, beta and Student's follow.

Let `w` be the logit less its mode, `log(a / b)`. Its density is `exp(−D(w))` over a constant, with

    D(w) = (a + b) · (log(1 + p (eʷ − 1)) − p w),      p = a / (a + b).

`D` is convex, so each tail's mass `T(w)` is log-concave. Gauss–Legendre quadrature gives it, and
Halley's method inverts it. Neither needs more steps for large shapes or far tails, and both have
derivatives in the shapes, which JAX's incomplete beta function lacks.

Each side of the mode is treated as the upper one, since `−w` has the shapes in the other order.
A point's *depth* is `log(T(0) / T(w))`.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics.elementary import polynomial

_NODES, _ROUGH_NODES = 32, 12  # of the quadrature
_DECAY, _ROUGH_DECAY = 30.0, 10.0  # by how much `D` rises over its range
_PIECES = 64  # of a table, on each side
TABLE_SIZE = 2 * _PIECES


class _Side(NamedTuple):
    a: Array
    b: Array

    def rise(self, w: Array) -> Array:
        """`D(w)`, from the smaller shape's share so that nothing cancels."""
        total = self.a + self.b
        mirrored = self.a > self.b
        share = jnp.where(mirrored, self.b, self.a) / total
        w = jnp.where(mirrored, -w, w)
        capped = jnp.minimum(w, 0.9 * np.log(jnp.finfo(w.dtype).max))  # it is linear from there on
        return total * (jnp.log1p(share * jnp.expm1(capped)) + (w - capped) - share * w)

    def slope(self, w: Array) -> Array:
        """`D′(w)`, for `w ≥ 0`."""
        return -self.a * jnp.expm1(-w) * (self.b / (self.a + self.b * jnp.exp(-w)))

    def reach(self, w: Array, rise: Array | float) -> Array:
        """A little more than the distance from `w` over which `D` rises by this much."""
        a, b = self.a, self.b * jnp.exp(-w)
        p = a / (a + b)
        q = jnp.maximum(b / (a + b), jnp.finfo(w.dtype).tiny ** 0.5)
        level = rise / (self.a + self.b)
        bound = jnp.sqrt(2 * level / (p * q)) + level / q
        # One step of a fixed-point iteration, which matters where the density falls as exp(−eʷ).
        bound = jnp.minimum(bound, jnp.log1p(jnp.expm1(level + p * bound) / p))
        return jnp.minimum(bound, rise / jnp.abs(self.slope(w)))

    def mills_ratio(self, w: Array, rough: bool = False) -> Array:
        """`T(w)` over the density at `w`."""
        nodes, weights = np.polynomial.legendre.leggauss(_ROUGH_NODES if rough else _NODES)
        s = jnp.asarray((nodes + 1) / 2, w.dtype)
        reach = lax.stop_gradient(self.reach(w, _ROUGH_DECAY if rough else _DECAY))[..., None]
        # Small shapes have a long tail, but still a bend of width one. The nodes crowd towards it.
        linear = 1 / (1 + reach / 30)
        offsets = reach * s * (linear + (1 - linear) * s**3)
        widths = reach * (linear + 4 * (1 - linear) * s**3) * jnp.asarray(weights / 2, w.dtype)
        rises = _Side(self.a[..., None], self.b[..., None]).rise(w[..., None] + offsets)
        return jnp.sum(widths * jnp.exp(self.rise(w)[..., None] - rises), axis=-1)

    def depth(self, w: Array, mass: Array, rough: bool = False) -> tuple[Array, Array, Array]:
        """The depth at `w`, given `T(0)`, and the first two derivatives of `w` in it."""
        ratio = self.mills_ratio(w, rough)
        return self.rise(w) + jnp.log(mass / ratio), ratio, ratio * (ratio * self.slope(w) - 1)

    def halley_step(self, w: Array, depth: Array, mass: Array, rough: bool = False) -> Array:
        found, first, second = self.depth(w, mass, rough)
        gap = depth - found
        return w + gap * first / jnp.clip(1 - gap * second / first / 2, 0.25, 4)

    def rough_root(self, depth: Array, mass: Array, steps: int) -> Array:
        """About the `w` at this depth, without derivatives."""
        side, depth, mass = lax.stop_gradient((self, depth, mass))

        def step(_: int, w: Array) -> Array:
            return jnp.maximum(side.halley_step(w, depth, mass, rough=True), 0)

        # Both bounds follow from log-concavity.
        bound = jnp.fmin(side.reach(jnp.zeros_like(depth), depth), depth * mass)
        return lax.fori_loop(0, steps, step, bound)


def logit_quantile(u: Array, a: Array, b: Array) -> Array:
    """`w` at the probabilities `u`, strictly between 0 and 1. The arguments broadcast."""
    _, masses = _sides(a, b)
    upper, depth = _locate(u, masses)
    side = _Side(jnp.where(upper, a, b), jnp.where(upper, b, a))
    mass = jnp.where(upper, masses[1], masses[0])
    # The last step cubes the error, so it also carries the root's first and second derivatives.
    w = side.halley_step(side.rough_root(depth, mass, steps=4), depth, mass)
    return jnp.where(upper, w, -w)


def tabulated_logit_quantile(u: Array, a: Array, b: Array) -> Array:
    """As `logit_quantile` for one pair of shapes, from quintic Hermite pieces in the depth."""
    sides, masses = _sides(a, b)
    sides = _Side(sides.a[:, None], sides.b[:, None])
    # The knots' depths, plus this offset, grow geometrically up to that of the least probability.
    offset = lax.stop_gradient(jnp.minimum(jnp.minimum(a, b), 0.5))
    growth = jnp.log1p(-np.log(jnp.finfo(u.dtype).tiny) / offset) / _PIECES
    wanted = offset * jnp.expm1(growth * jnp.arange(_PIECES + 1, dtype=u.dtype))
    knots = sides.rough_root(jnp.stack([wanted, wanted]), masses[:, None], steps=2)
    table = _hermite_pieces(knots, *sides.depth(knots, masses[:, None]))
    # Without the barrier, XLA would work out a piece again for each draw that reads it.
    table = lax.optimization_barrier(table.reshape(TABLE_SIZE, -1))

    upper, depth = _locate(u, masses)
    place = jnp.log(1 + lax.stop_gradient(depth / offset).astype(np.float32)) / growth
    piece = jnp.clip(place.astype(np.int32), 0, _PIECES - 1) + upper * np.int32(_PIECES)
    rows = table.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False)
    start, _, *coefficients = jnp.unstack(rows, axis=-1)
    w = polynomial(depth - start, coefficients)
    return jnp.where(upper, w, -w)


def _sides(a: Array, b: Array) -> tuple[_Side, Array]:
    """The lower and upper sides on a new first axis, and `T(0)` of each."""
    a, b = jnp.broadcast_arrays(a, b)
    sides = _Side(jnp.stack([b, a]), jnp.stack([a, b]))
    return sides, sides.mills_ratio(jnp.zeros_like(sides.a))


def _locate(u: Array, masses: Array) -> tuple[Array, Array]:
    """Whether each probability lies above the mode's, and its depth on that side."""
    below, above = masses / masses.sum(axis=0)
    upper = u > below
    return upper, -jnp.log(jnp.where(upper, (1 - u) / above, u / below))


def _hermite_pieces(values: Array, places: Array, first: Array, second: Array) -> Array:
    """Each piece's start and width, and the coefficients of the quintic that fits its ends."""
    width = jnp.diff(places)
    # What is left at the far end after the near end's Taylor series, over powers of the width.
    value = (jnp.diff(values) / width - first[:, :-1]) / width - second[:, :-1] / 2
    slope = jnp.diff(first) / width - second[:, :-1]
    bend = jnp.diff(second) / 2
    columns = [
        places[:, :-1],
        width,
        values[:, :-1],
        first[:, :-1],
        second[:, :-1] / 2,
        (10 * value - 4 * slope + bend) / width,
        (-15 * value + 7 * slope - 2 * bend) / width**2,
        (6 * value - 3 * slope + bend) / width**3,
    ]
    return jnp.stack(columns, axis=-1)
