"""A risk near one point, as the solver takes it: its value, gradient and Jacobian.

All of it works in NumPy too.
"""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.numerics.curvature import curvature_of
from jaxcal.numerics.namespace import namespace
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.pilot import Pilot
from jaxcal.simulation.simulation import Totals
from jaxcal.solve.local import Accuracy, Local

_PILOT_TOLERANCE = 0.3  # rough is enough
_PILOT_DAMPING = 0.03  # keeps it from chasing noise in directions that quantiles barely see


class Slopes(NamedTuple):
    value: Array
    gradient: Array
    rows: Array  # (p, k): the columns of a Jacobian
    scale: Array
    unit: Array  # as `Local.decrement_at_one_se`

    def local(self, theta: Array, frozen: Array, cutoff: float) -> Local:
        xp = namespace(theta)
        rows = xp.where(frozen[:, None], 0, self.rows)
        curvature = curvature_of(lambda: rows, rows @ rows.T, cutoff, self.scale)
        noise_floor = xp.finfo(theta.dtype).eps ** 2 * xp.sum((self.scale * theta) ** 2)
        gradient = xp.where(frozen, 0, self.gradient)
        return Local(self.value, gradient, curvature, self.unit, noise_floor)


def slopes_of_contrast(
    matcher: Matcher, totals: Totals, sample: Sample, scale: Array | None = None
) -> Slopes:
    xp = namespace(totals.summaries)
    summaries, tangents = totals.summaries, totals.tangents
    value, cotangent = matcher.risk_and_slope(summaries)
    rows = matcher.all_rows(summaries, tangents, expected=False)
    gradient = tangents.reshape(len(rows), -1) @ cotangent.ravel()
    if scale is None and matcher.sees_whole_law:
        scale = xp.linalg.norm(rows, axis=1)
    elif scale is None:
        scale = _scale_by_effect(rows, totals.effect, sample)
    value = value + totals.failed
    return Slopes(value, gradient, rows, xp.where(scale > 0, scale, 1), xp.ones_like(value))


def slopes_of_pilot(
    pilot: Pilot, sample: Sample, accuracy: Accuracy, linearised: tuple[Array, Array]
) -> Slopes:
    outputs, columns = linearised
    xp = namespace(outputs)
    value, gradient, rows = pilot(outputs, columns)
    scale = _scale_by_effect(rows, xp.abs(columns).sum(axis=(0, 2)), sample)
    rows = xp.concatenate([rows, xp.diag(_PILOT_DAMPING * scale)], axis=1)
    value = xp.where(xp.isfinite(outputs).all(), value, xp.nan)
    unit = xp.full_like(value, (_PILOT_TOLERANCE / accuracy.tolerance) ** 2)
    return Slopes(value, gradient, rows, xp.where(scale > 0, scale, 1), unit)


def _scale_by_effect(rows: Array, effect: Array, sample: Sample) -> Array:
    """Each parameter's effect on single draws, in the units of `rows`.

    Its effect on a feature may be the simulation's noise alone. Measured by that, the parameter
    would look cheap to move, and would take the place of those that the feature determines.
    """
    xp = namespace(rows)
    spread = sample.y.std(axis=0)
    effect = xp.sum(effect / xp.where(spread > 0, spread, 1), axis=1)
    return effect * xp.max(xp.linalg.norm(rows, axis=1) / xp.where(effect > 0, effect, xp.inf))
