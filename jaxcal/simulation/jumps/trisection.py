"""Telling a jump from a kink or a steep slope, by closing in on it."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree
from jaxcal.simulation.jumps.tracing import Suspicion

# Uneven, so that a fine staircase cannot put equally many of its steps in each part.
_CUTS = np.array([0, 0.2917, 0.6733, 1])
_ROUNDS = 24  # which leave 10⁻¹⁰ of a path, or less
# The least jump that counts, in spreads of the output. An iterative solver makes smaller ones
# as its count of steps changes, but rounding of any fineness leaves no derivative at all.
_LEAST = {Suspicion.BRANCHES: 1e-3, Suspicion.ROUNDS: 1e-6}


def finds_jump(
    along: Callable[[PyTree, Array], Array], paths: PyTree, suspects: int, kind: Suspicion
) -> Array:
    """Whether a function jumps on any of many paths, which are on the first axis of `paths`.

    `along(paths, t)` gives its values (paths, d) at `t` from 0 to 1: one place for all, or one for
    each. The `suspects` least even paths are cut in three, again and again. If the function is
    continuous, the part that stands out from the others soon ceases to.
    """
    cuts = jnp.array(_CUTS, float)
    values = jax.vmap(along, (None, 0))(paths, cuts)
    eps = jnp.finfo(values.dtype).eps
    spread = _spread(values.reshape(-1, values.shape[-1]))
    least = max(_LEAST[kind], float(eps) ** 0.5) * spread

    def excess(values: Array) -> Array:
        """How far each part's rise is from the median slope's, where that counts: (3, paths, d)."""
        rises, widths = jnp.diff(values, axis=0), jnp.diff(cuts)[:, None, None]
        a, b, c = rises / widths
        median = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))
        gaps = jnp.abs(rises - widths * median)
        return jnp.where(gaps > least + 100 * eps * jnp.abs(values).max(axis=0), gaps, 0)

    travel = jnp.abs(jnp.diff(values, axis=0)).sum(axis=0)
    unevenness = jnp.nan_to_num(excess(values) / (travel + 0.1 * spread)).max(axis=(0, 2))
    chosen = lax.top_k(unevenness, min(suspects, len(unevenness)))[1]
    paths = trees.take(paths, chosen)
    each = jnp.arange(len(chosen))

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, places, values = state
        part = jnp.nan_to_num(excess(values) / spread).max(axis=2).argmax(axis=0)
        low, high = places[part, each], places[part + 1, each]
        inner = low + (high - low) * cuts[1:3, None]
        within = jax.vmap(along, (None, 0))(paths, inner)
        values = jnp.stack([values[part, each], *within, values[part + 1, each]])
        return count + 1, jnp.stack([low, *inner, high]), values

    def unresolved(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < _ROUNDS) & excess(state[2]).any()

    first = jnp.int32(0), jnp.tile(cuts[:, None], len(chosen)), values[:, chosen]
    return excess(lax.while_loop(unresolved, narrow, first)[2]).any()


def _spread(values: Array) -> Array:
    """Each column's usual distance between unequal neighbours: a mean that tails barely sway."""
    gaps = jnp.abs(jnp.diff(values, axis=0))
    gaps = jnp.where(jnp.isfinite(gaps), gaps, 0)
    count = jnp.maximum(jnp.sum(gaps > 0, axis=0), 1)
    return (jnp.sqrt(jnp.sqrt(gaps)).sum(axis=0) / count) ** 4
