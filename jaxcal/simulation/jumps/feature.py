"""Predicting by differences, and quantiles that fall on a point mass, such as those of a count."""

from __future__ import annotations

import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxcal.core.solution import Solution
from jaxcal.simulation.contrasts.protocol import FeatureSummary, Summary
from jaxcal.simulation.contrasts.quantile import Quantile
from jaxcal.simulation.features import Feature, Measured, Run, Setting
from jaxcal.simulation.influence import Pull
from jaxcal.simulation.jumps import differences
from jaxcal.simulation.jumps.stencil import steps_of_estimate
from jaxcal.simulation.problem import Simulating
from jaxcal.simulation.simulation import Totals

_CRITICAL = 1.96  # the normal quantile of a 95% interval


class JumpFeature(Feature):
    """A feature of a simulator that jumps, or one that jumps itself."""

    runs_from_host = False

    def elements(
        self,
        problem: Simulating,
        solution: Solution,
        pull: Pull | None = None,
        run: Run = operator.call,
    ) -> Measured:
        smooth = super().elements(problem, solution, pull)
        if not isinstance(self.quantity.code, Quantile):
            return smooth
        setting = self.setting(problem, solution)
        pilot, m = setting.pilot(), setting.simulation.draws.m

        def with_errors(summary: Summary) -> tuple[Array, Array]:
            totals = self.totals(setting, summary)
            shares = totals.summaries[0]
            gradients = totals.tangents.reshape(len(solution.theta), -1).T
            errors = setting.parameter_errors(gradients)
            return shares, jnp.sqrt(errors.reshape(shares.shape) ** 2 + shares * (1 - shares) / m)

        found = _on_atoms(with_errors, pilot[0], self.quantity.code.pilot_levels(pilot[0]), m)
        is_atom, atom, error = (part.ravel() for part in found)
        is_atom &= jnp.isfinite(smooth.value)
        value = jnp.where(is_atom, atom, smooth.value)
        return smooth._replace(value=value, stderr=jnp.where(is_atom, error, smooth.stderr))

    def totals(self, setting: Setting, summary: Summary) -> Totals:
        """Differences need no smoothing."""
        exact = summary.exact() if isinstance(summary, FeatureSummary) else None
        steps = steps_of_estimate(setting.solution, setting.n)
        return differences.summarise(setting.simulation, exact or summary, setting.vector, steps)[0]


class _Shares(Summary):
    """The shares of the outputs that are below, and up to, each of some values (..., d)."""

    def __init__(self, values: Array) -> None:
        self.frames = values[None]

    def summarise(self, frame: Array, outputs: Array, weights: Array) -> Array:
        sides = jnp.stack([frame[..., None] > outputs.T, frame[..., None] >= outputs.T])
        return sides.astype(weights.dtype) @ weights


def _on_atoms(
    measure: Callable[[Summary], tuple[Array, Array]], pilot: Array, levels: Array, m: Array | float
) -> tuple[Array, Array, Array]:
    """Whether each quantile (levels, d) is a point mass, with its value and its error if so.

    Smoothing would put it beside that value, with an error that says nothing of the next one. The
    error here is that of Woodruff's (1952) interval, which inverts one for the probability.
    `measure` gives a summary with its errors, and `pilot` holds some outputs (draws, d).
    """
    size, ordered = len(pilot), jnp.sort(pilot, axis=0)

    def at_rank(rank: Array) -> Array:
        index = jnp.clip(jnp.floor(rank), 0, size - 1).astype(jnp.int32)
        return ordered[index, jnp.arange(ordered.shape[1])]

    rank_error = jnp.sqrt(size * levels * (1 - levels))
    candidates = at_rank(size * levels + jnp.arange(-3, 4)[:, None, None] * rank_error)
    shares, errors = measure(_Shares(candidates))
    # A single draw may weigh 2 in a bootstrap.
    fits = (shares[0] < levels) & (levels <= shares[1]) & (shares[1] - shares[0] > 2.5 / m)

    def chosen(values: Array) -> Array:
        return jnp.take_along_axis(values, fits.argmax(axis=0)[None], axis=0)[0]

    value = chosen(candidates)
    beneath = chosen(shares[0] - levels + _CRITICAL * errors[0]) * size
    beyond = chosen(levels + _CRITICAL * errors[1] - shares[1]) * size
    first, last = jnp.sum(ordered[:, None] < value, 0), jnp.sum(ordered[:, None] <= value, 0)
    down = jnp.where(beneath > 0, value - at_rank(first - beneath), 0)
    up = jnp.where(beyond > 0, at_rank(last + beyond) - value, 0)
    error = jnp.where(jnp.isfinite(beneath + beyond), jnp.maximum(down, up) / _CRITICAL, jnp.inf)
    return fits.any(axis=0), value, error
