"""Comparing estimates from the same data."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy

from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, Comparison, Evidence, FitComparison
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
    are_alike = any(all(isinstance(e, kind) for e in every) for kind in (Fit, Calibration))
    if len(every) < 2 or not are_alike:
        raise TypeError(
            "compare takes two or more fits, or two or more calibrations, as separate arguments."
        )
    if isinstance(every[0], Fit):
        return _of_fits(every, (*(f"fit {i + 1}" for i in range(len(estimates))), *named))
    return _of_calibrations(every, tuple(named))


def _check_same(observations: list[np.ndarray]) -> None:
    if not all(np.array_equal(observations[0], other) for other in observations):
        raise ValueError(
            "These estimates are not from the same observations, so they cannot be compared."
        )


def _of_calibrations(
    every: list[Calibration], last_labels: tuple[str, ...]
) -> CalibrationComparison:
    _check_same([calibration._observations() for calibration in every])
    contrasts = tuple(repr(read_contrast(e.contrast)) for e in every)
    labels = [
        name if contrasts.count(name) == 1 else f"{name} {i + 1}"
        for i, name in enumerate(contrasts[: len(every) - len(last_labels)])
    ]
    risks = np.array([[row.risk(column.contrast) for column in every] for row in every])
    outputs = tuple(e.check.outputs for e in every)
    y = every[0]._plotted()
    return CalibrationComparison((*labels, *last_labels), contrasts, risks, y, outputs)


def _of_fits(fits: list[Fit], labels: tuple[str, ...]) -> FitComparison:
    evidence = [fit._evidence() for fit in fits]
    _check_same([own.observations for own in evidence])
    if not all(own.is_likelihood for own in evidence):
        raise ValueError(
            "A robust loss is not a likelihood, so AIC and the F test do not apply to it."
        )
    dof, rss, aic, bic = np.array([(f.dof, f.rss, f.aic, f.bic) for f in fits], float).T
    statistic, pvalue = np.full((2, len(fits)), np.nan)
    for i, own in enumerate(evidence):
        alike = [j for j, other in enumerate(evidence) if _same_noise(own, other)]
        smaller = [j for j in alike if dof[j] > dof[i] > 0]
        if not smaller:
            continue
        j = min(smaller, key=lambda j: (dof[j], evidence[j].misfit))
        extra = dof[j] - dof[i]
        gain = max(evidence[j].misfit - own.misfit, 0)
        if own.is_noise_known:
            statistic[i] = gain / extra
            pvalue[i] = scipy.special.chdtrc(extra, gain)
        else:
            with np.errstate(all="ignore"):
                statistic[i] = gain / extra / (rss[i] / dof[i])
            pvalue[i] = scipy.special.fdtrc(extra, dof[i], statistic[i])
    return FitComparison(labels, dof, rss, aic, bic, statistic, pvalue)


def _same_noise(a: Evidence, b: Evidence) -> bool:
    if a.noise_mark is None or b.noise_mark is None or a.noise_kind != b.noise_kind:
        return False
    return bool(np.allclose(a.noise_mark, b.noise_mark, rtol=1e-9, atol=0))
