"""A law for importance sampling: a mixture of unit normal laws, centred on the ways to fail."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics import trees
from jaxcal.simulation.rare.budget import Budget
from jaxcal.simulation.rare.sampling import FIRST_STEP, Height, Points, move, normal

_WIDTHS = (1.5, 4.5)  # the least and greatest standard deviation of the scouts
# Many clusters follow many modes, and few have exact centres in many dimensions. Each of these
# clusterings gets an equal share of the mixture, so that none has to be chosen.
_CLUSTERS = (1, 3, 12)
_ROUNDS = 8  # of k-means


class Mixture(NamedTuple):
    centres: Array  # (components, dimensions)
    shares: Array

    def draw(self, numbers: Array, count: int, key: Array) -> Array:
        """These of `count` draws, which are dealt to the components by their shares."""
        places = (numbers + 0.5) / count
        component = jnp.sum(places[:, None] > jnp.cumsum(self.shares)[:-1], axis=1)
        shape = self.centres.shape[1:]
        noise = jax.vmap(lambda number: normal(jax.random.fold_in(key, number), shape))(numbers)
        return self.centres[component] + noise

    def likelihood_ratio(self, scores: Array) -> Array:
        """The standard normal density over the mixture's: `1 / Σ π exp(z·μ − |μ|²/2)`."""
        return 1 / (jnp.exp(_closeness(scores, self.centres)) @ self.shares)


def find_proposal(
    height: Height, dimensions: int, level: Array, budget: Budget, key: Array
) -> Mixture:
    """Draw widely to enter the event, move to its likely parts, and cluster the points there.

    The wide draws need no slope to follow, so they also find a way to fail that begins with a jump.
    Whatever they find, the result is a valid proposal.
    """
    for_scouts, for_moves = jax.random.split(key)
    widths = jnp.geomspace(*_WIDTHS, budget.scouts)
    scores = widths[:, None] * normal(for_scouts, (budget.scouts, dimensions))
    scouts = Points(scores, height(scores))
    # The narrowest that enter are the likeliest. If they are too few, the highest others climb.
    order = jnp.argsort(-jnp.minimum(scouts.heights, level), stable=True)
    seeds = trees.take(scouts, order[: budget.chains])

    def advance(state: tuple[Points, Array], key: Array) -> tuple[tuple[Points, Array], None]:
        points, step = state
        return move(height, jnp.minimum(points.heights, level), points, step, key), None

    keys = jax.random.split(for_moves, budget.chain_steps)
    (points, _), _ = lax.scan(advance, (seeds, jnp.full((), FIRST_STEP, float)), keys)
    entered = points.heights >= level
    (inside,) = jnp.nonzero(entered, size=budget.chains)
    in_turn = jnp.arange(budget.chains) % jnp.maximum(entered.sum(), 1)
    return _clustered(points.scores[inside[in_turn]])


def _clustered(scores: Array) -> Mixture:
    """By k-means, from points that lie far apart (Gonzalez, 1985)."""
    most = max(_CLUSTERS)

    def farthest(distances: Array, _: None) -> tuple[Array, Array]:
        centre = scores[jnp.argmax(distances)]
        return jnp.minimum(distances, jnp.sum((scores - centre) ** 2, axis=1)), centre

    _, starts = lax.scan(farthest, jnp.full(len(scores), jnp.inf, float), length=most)

    def k_means(used: Array) -> Mixture:
        def improve(_: Array, mixture: Mixture) -> Mixture:
            nearest = jnp.where(used, _closeness(scores, mixture.centres), -jnp.inf).argmax(axis=1)
            members = jax.nn.one_hot(nearest, most, dtype=scores.dtype)
            counts = members.sum(axis=0)
            return Mixture(members.T @ scores / jnp.maximum(counts, 1)[:, None], counts)

        centres, counts = lax.fori_loop(0, _ROUNDS, improve, Mixture(starts, jnp.zeros(most)))
        # The counts are only a rough guide to each mode's probability, so they are evened out.
        shares = jnp.sqrt(counts)
        return Mixture(centres, shares / shares.sum() / len(_CLUSTERS))

    used = np.arange(most) < np.array(_CLUSTERS)[:, None]
    return trees.take(jax.vmap(k_means)(jnp.array(used)), np.nonzero(used))


def _closeness(scores: Array, centres: Array) -> Array:
    """`(|z|² − |z − μ|²) / 2`, for each point and centre."""
    return scores @ centres.T - jnp.sum(centres**2, axis=1) / 2
