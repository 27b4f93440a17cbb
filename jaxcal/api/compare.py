"""Comparing estimates from the same data."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy

from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, Comparison, FitComparison
from jaxcal.results.fit import Fit
from jaxcal.simulation.build import read_contrast


def compare(*estimates: Fit | Calibration, **named: Fit | Calibration) -> Comparison:
    """Compare fits by AIC, BIC and the F test, or calibrations by each other's contrasts.

    Args:
        *estimates: Two or more fits, or two or more calibrations, from the same data.
        **named: More of them, labelled by their keywords.

    Examples:
        >>> import jaxcal as jc
        >>> y = [1.1, 2.9, 5.1, 6.9]
        >>> level = jc.fit_linear([[1]] * 4, y)
        >>> line = jc.fit_linear([[1, 0], [1, 1], [1, 2], [1, 3]], y)
        >>> print(f"{jc.compare(level, line).pvalue[1]:.4f}")
        0.0008
    """
    every: list[Any] = [*estimates, *named.values()]
    if len(every) < 2 or not any(
        all(isinstance(e, kind) for e in every) for kind in (Fit, Calibration)
    ):
        raise TypeError(
            "compare takes two or more fits, or two or more calibrations, as separate arguments."
        )
    data = [_data(estimate) for estimate in every]
    if not all(np.array_equal(data[0], other) for other in data):
        raise ValueError(
            "These estimates are not from the same observations, so they cannot be compared."
        )
    if isinstance(every[0], Fit):
        return _of_fits(every, (*(f"fit {i + 1}" for i in range(len(estimates))), *named))
    contrasts = tuple(repr(read_contrast(e.contrast)) for e in every)
    labels = [
        name if contrasts.count(name) == 1 else f"{name} {i + 1}"
        for i, name in enumerate(contrasts)
    ]
    risks = np.array([[row.risk(column.contrast) for column in every] for row in every])
    outputs = tuple(e.check.outputs for e in every)
    return CalibrationComparison(
        (*labels[: len(estimates)], *named), contrasts, risks, every[0]._y, outputs
    )


def _data(estimate: Any) -> np.ndarray:
    if isinstance(estimate, Calibration):
        return estimate._y
    problem = estimate._problem
    used = problem.whitener(None).used
    return np.sort(problem.y.ravel()[slice(None) if used is None else used])


def _of_fits(fits: list[Fit], labels: tuple[str, ...]) -> FitComparison:
    if any(fit._problem.noise.form.loss != "squares" for fit in fits):
        raise ValueError(
            "A robust loss is not a likelihood, so AIC and the F test do not apply to it."
        )
    dof, rss, aic, bic = (
        np.array([getattr(f, name) for f in fits], float) for name in ("dof", "rss", "aic", "bic")
    )
    statistic, pvalue = np.full((2, len(fits)), np.nan)
    for i, fit in enumerate(fits):
        smaller = [j for j in range(len(fits)) if dof[j] > dof[i] > 0 and _same_noise(fit, fits[j])]
        if not smaller:
            continue
        j = min(smaller, key=lambda j: (dof[j], rss[j]))
        extra, gain = dof[j] - dof[i], max(rss[j] - rss[i], 0)
        with np.errstate(all="ignore"):
            known = fit._problem.noise.form.known
            statistic[i] = gain / extra / (1 if known else rss[i] / dof[i])
        pvalue[i] = (
            scipy.special.chdtrc(extra, gain)
            if known
            else scipy.special.fdtrc(extra, dof[i], statistic[i])
        )
    return FitComparison(labels, dof, rss, aic, bic, statistic, pvalue)


def _same_noise(a: Fit, b: Fit) -> bool:
    first, second = a._problem, b._problem
    if first.reweights or second.reweights or first.noise.form.known != second.noise.form.known:
        return False
    if first.noise.form.matrix != second.noise.form.matrix:
        return False
    return bool(np.allclose(_weighted_data(a), _weighted_data(b), rtol=1e-9, atol=0))


def _weighted_data(fit: Fit) -> np.ndarray:
    """A mark of the weights, which neither the rows' order nor omitted rows affect."""
    problem = fit._problem
    white = problem.whitener(None)
    return np.array(
        [np.sum(white(problem.y.ravel()) ** 2), np.exp(white.log_det(problem.y.size) / fit.n)]
    )
