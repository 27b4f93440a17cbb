"""A rough match of the whole law, which has a slope however far off the start is.

The quantiles of a discrete output stand still between their jumps. Expectiles (Newey and Powell,
1987) move with every probability, and a single observation has a loss for them.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.numerics.elementary import asinh
from jaxcal.simulation.contrasts.protocol import Caps, Sample
from jaxcal.simulation.contrasts.scales import centre_and_scale
from jaxcal.simulation.contrasts.warps import needs_logs
from jaxcal.simulation.pilot import leaky_clip

_LEVELS = (0.002, 0.06, 0.5, 0.94, 0.998)
_ITERATIONS = 7


class Expectiles:
    """Expectile regression on outputs whose tails are drawn in. Summaries are (groups, levels, d)."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        ordered = sample.sorted(sample.y)
        self.logged = jax.vmap(needs_logs, 1)(ordered)
        self.least = jnp.where(self.logged, ordered[0], 1)
        self.centre, self.scale = centre_and_scale(self._scaled(ordered))
        self.levels = jnp.array(_LEVELS, sample.y.dtype)[:, None]
        self.observed = self._warp(sample.y)
        variance = sample.mean((self.observed - sample.mean(self.observed)) ** 2)
        if sample.conditional:
            means = self._seen(sample.pilot).mean(axis=1)
            misses = sample.mean((self.observed - means[sample.group]) ** 2)
            variance = jnp.where(misses > 0, jnp.minimum(variance, misses), variance)
        evened = 1 / jnp.sqrt(self.levels * (1 - self.levels))
        count = len(sample.y) * len(_LEVELS)
        # The shift that costs ½, in spreads of the output: a few times the draws' own error.
        self.unit = min(max(3 * sample.pilot.shape[1] ** -0.5, len(sample.y) ** -0.5), 0.15)
        self.weight = evened / (count * self.unit**2 * jnp.where(variance > 0, variance, 1))

    def summarise(self, outputs: Array) -> Array:
        """From outputs (groups, draws, d)."""
        values = self._seen(outputs).swapaxes(1, 2)[:, None]

        def newton(_: int, expectiles: Array) -> Array:
            levels = self.levels[..., None]
            weights = jnp.where(values > expectiles[..., None], levels, 1 - levels)
            return jnp.sum(weights * values, axis=-1) / weights.sum(axis=-1)

        means = jnp.repeat(values.mean(axis=-1), len(_LEVELS), axis=1)
        return lax.fori_loop(0, _ITERATIONS, newton, means)

    def risk(self, expectiles: Array) -> Array:
        gaps, weights = self._gaps(expectiles)
        return jnp.sum(weights * gaps**2) / 2

    def misfit(self, outputs: Array) -> Array:
        return self.risk(self.summarise(outputs))

    def rows(self, expectiles: Array, change: Array) -> Array:
        """As `Matcher.rows`."""
        return (jnp.sqrt(self.sample.by_group(self._gaps(expectiles)[1])) * change).ravel()

    def _gaps(self, expectiles: Array) -> tuple[Array, Array]:
        gaps = self.observed[:, None] - expectiles[self.sample.group]
        weights = self.weight * jnp.where(gaps > 0, self.levels, 1 - self.levels)
        return gaps, self.sample.weigh(weights)

    def _seen(self, outputs: Array) -> Array:
        """Warped outputs (groups, draws, d), nearly capped as the data are."""
        caps, values = self.sample.caps, self._warp(outputs)
        if caps is None:
            return values
        warped = Caps(*(jnp.where(jnp.isinf(cap), cap, self._warp(cap))[:, None] for cap in caps))
        return leaky_clip(warped, values)

    def _scaled(self, outputs: Array) -> Array:
        """Where the data need them, logs that also take outputs of any sign."""
        return jnp.where(self.logged, jnp.arcsinh(outputs / self.least), outputs)

    def _warp(self, outputs: Array) -> Array:
        outputs = self._scaled(outputs)
        return 2 * asinh((outputs - self.centre) / jnp.where(self.scale > 0, 2 * self.scale, 1))
