"""What a calibration's report and plot say of how its data were collected."""

from __future__ import annotations

import numpy as np

from jaxcal.simulation.check import clear_correlation
from jaxcal.simulation.contrasts.scales import evenly_weighted
from jaxcal.simulation.sampling.design import Sampling, Weighted


def sampling_facts(sampling: Sampling, weighted: Weighted, dof: float) -> list[tuple[str, str]]:
    facts = []
    if sampling.weights is not None:
        facts.append(("weights", f"worth about {kish_size(sampling.weights):,.0f} equal ones"))
    if weighted.caps is not None:
        sides = (("left", sampling.left, "below"), ("right", sampling.right, "above"))
        for (side, mask, beyond), cap in zip(sides, weighted.caps, strict=True):
            if mask is not None:
                facts.append((f"{side}-censored", f"{mask.sum():,}{_pooled(cap, beyond)}"))
    if sampling.errors is not None:
        facts.append(("errors", f"{sampling.errors.name}, on {dof:,.0f} degrees of freedom"))
    return facts


def dependence_notes(sampling: Sampling, ranks: np.ndarray) -> list[str]:
    if sampling.errors is not None and sampling.errors.name != "sandwich":
        return []
    correlation = clear_correlation(ranks)
    if correlation is None:
        return []
    return [
        f"Consecutive observations are correlated ({correlation:.2f}), but the errors and the check "
        'of fit take them to be independent. Pass errors="serial" for a series, or clusters= for '
        "groups."
    ]


def kish_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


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


def _pooled(cap: np.ndarray, beyond: str) -> str:
    finite = np.unique(cap[np.isfinite(cap)])
    if not len(finite):
        return ""
    if len(finite) == 1:
        return f" (values {beyond} {finite[0]:.4g} count as one class)"
    return f" (values {beyond} caps from {finite[0]:.4g} to {finite[-1]:.4g} count as one class)"
