"""Whether a fit's residuals clearly contradict the noise that it assumed."""

from __future__ import annotations

import numpy as np

_FEWEST = 15  # residuals
_CLEAR = 3.3  # standard deviations: chance alone passes it once in a thousand fits
_NOTABLE = 0.2  # a weaker correlation hardly changes the errors
_OVERDISPERSED = 1.3
_OUTLYING = 3  # standard deviations, at which residuals are cut off


@np.errstate(invalid="ignore")  # equal residuals have no correlation
def lag_correlation(residuals: np.ndarray) -> float | None:
    """That of neighbours along the first axis, if it is clear. NaN marks a gap."""
    if np.isfinite(residuals).sum() < _FEWEST:
        return None
    limit = _OUTLYING * np.nanstd(residuals)
    values = np.clip(residuals, -limit, limit)
    values = values - np.nanmean(values)
    products = values[1:] * values[:-1]
    # Standardised by the products' own scatter, so that uneven noise does not pass for dependence.
    is_clear = np.nansum(products) > _CLEAR * np.sqrt(np.nansum(products**2))
    correlation = np.nansum(products) / np.nansum(values**2)
    return float(correlation) if is_clear and correlation > _NOTABLE else None


def is_uneven(residuals: np.ndarray, fitted: np.ndarray) -> bool:
    """Whether their size follows the fitted values or the order, by Spearman's rank correlation."""
    used = np.isfinite(residuals)
    if used.sum() < _FEWEST:
        return False
    sizes = _ranks(np.abs(residuals[used]))
    orders = _ranks(fitted[used]), np.arange(len(sizes))
    strongest = max(abs(np.corrcoef(sizes, order)[0, 1]) for order in orders)
    return bool(strongest > max(_NOTABLE, _CLEAR / np.sqrt(len(sizes) - 1)))


def overdispersion(pearson: float, dof: float, variances: np.ndarray) -> float | None:
    """The factor by which counts' variance exceeds the family's, if it is clear."""
    scatter = np.sqrt(np.sum(2 + 1 / variances))  # of Pearson's χ², with the counts' kurtosis
    is_clear = dof > 0 and pearson > max(dof + 1.5 * _CLEAR * scatter, _OVERDISPERSED * dof)
    return pearson / dof if is_clear else None


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(values, kind="stable"))
