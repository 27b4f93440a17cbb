"""What a calibration's report and plot say of how its data were collected."""

from __future__ import annotations

import numpy as np

from jaxcal.fitting.diagnostics import lag_correlation
from jaxcal.simulation.contrasts.protocol import Caps
from jaxcal.simulation.contrasts.scales import evenly_weighted
from jaxcal.simulation.sampling.design import Sampling, Weighted, kish_size

_SORTED = 0.8  # the share of steps in one direction, from which the order is not that of time


def sampling_facts(sampling: Sampling, caps: Caps | None, dof: float) -> list[tuple[str, str]]:
    facts = []
    if sampling.weights is not None:
        facts.append(("weights", f"worth about {kish_size(sampling.weights):,.0f} equal ones"))
    low, high = caps or Caps(np.inf, np.inf)
    if sampling.left is not None:
        facts.append(("left-censored", f"{sampling.left.sum():,}{_pooled(low, 'below')}"))
    if sampling.right is not None:
        facts.append(("right-censored", f"{sampling.right.sum():,}{_pooled(high, 'above')}"))
    if sampling.errors is not None:
        facts.append(("errors", f"{sampling.errors.name}, on {dof:,.0f} degrees of freedom"))
    return facts


def dependence_notes(sampling: Sampling, residuals: np.ndarray) -> list[str]:
    """From residuals or ranks (n, d), in the order of observation. NaN marks a gap."""
    if sampling.errors is not None and sampling.errors.allows_dependence:
        return []
    found = [lag_correlation(column) for column in residuals.T if not _is_sorted(column)]
    correlation = max(filter(None, found), default=None)
    if correlation is None:
        return []
    return [
        f"Consecutive observations are correlated ({correlation:.2f}), but the errors and the check "
        'of fit take them to be independent. Pass errors="serial" for a series, or clusters= for '
        "groups."
    ]


def as_equal_weights(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Columns with the law of the weighted ones, to plot."""
    if weights is None:
        return values
    return np.column_stack([evenly_weighted(own, weights / weights.mean()) for own in values.T])


def plotted_sample(weighted: Weighted) -> np.ndarray:
    """Observations of equal weight, which are infinite where they lie beyond a cap."""
    y, weights, caps = weighted
    if caps is None:
        return as_equal_weights(y, weights)
    sides = (y >= caps.high).astype(int) - (y <= caps.low)
    shown = np.full(y.shape, np.inf)
    for k, side in enumerate(sides.T):
        inside = weights * (side == 0)
        below = round(weights @ (side < 0))
        count = round(weights @ (side <= 0)) - below
        shown[:below, k] = -np.inf
        if count:
            values = evenly_weighted(y[:, k], inside / inside.mean())
            shown[below : below + count, k] = np.quantile(values, (np.arange(count) + 0.5) / count)
    return shown


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(max((steps >= 0).sum(), (steps <= 0).sum()) > _SORTED * len(steps))


def _pooled(cap: np.ndarray, beyond: str) -> str:
    finite = np.unique(np.extract(np.isfinite(cap), cap))
    if not len(finite):
        return ""
    if len(finite) == 1:
        return f" (values {beyond} {finite[0]:.4g} count as one class)"
    return f" (values {beyond} caps from {finite[0]:.4g} to {finite[-1]:.4g} count as one class)"
