"""The reports of one fit and of one calibration."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from jaxcal.contrasts import Contrast
from jaxcal.results.calibration import Calibration
from jaxcal.results.estimate import Estimate
from jaxcal.results.fit import Fit
from jaxcal.simulation.build import read_contrast
from jaxcal.simulation.contrasts.density import Density
from jaxcal.views.digits import correlation
from jaxcal.views.tables import Column, Report, Table, measured

LEVEL = 0.95
_STRONG = 0.8  # a correlation worth reporting
_LARGE_SHARE = 0.1
_LISTED = 6


def of_fit(fit: Fit) -> Report:
    form = fit._problem.noise.form
    facts = [("n", f"{fit.n:,}"), ("dof", f"{fit.dof:,}"), ("loss", form.loss), *_noise(fit)]
    facts.append(("rss", f"{fit.rss:.6g}"))
    if form.loss == "squares":  # a robust loss is not a likelihood
        facts += [("AIC", f"{fit.aic:.6g}"), ("BIC", f"{fit.bic:.6g}")]
    return Report(
        f"Least-squares fit: {_ending(fit)}",
        [_parameters(fit)],
        [*facts, *_correlations(fit)],
        alerts=_advice(fit),
    )


def of_calibration(calibration: Calibration) -> Report:
    share, check = calibration._share, calibration.check
    table = _parameters(
        calibration, Column("simulation_share", share, form=".1%", heading="simulation share")
    )
    evidence = f"largest gap in probability {check.distance:.2g}, p = {check.pvalue:.2g}"
    if check.out_of_reach:
        evidence += f"; {check.out_of_reach:,} of the observations out of the simulator's reach"
    facts = [
        ("contrast", contrast_name(calibration)),
        ("n", f"{calibration.n:,}"),
        ("m", f"{calibration.m:,}"),
        *_rounding(calibration),
        *_correlations(calibration),
        ("check of fit", f"{verdict(calibration)} ({evidence})"),
    ]
    alerts, notes = _advice(calibration), []
    if not check.passed and isinstance(calibration.contrast, Density):
        alerts.append(
            "THE SIMULATOR DOES NOT REPRODUCE THE DATA. These are the parameters that bring it "
            "closest, and its predictions may be biased. See plot() for where it misses."
        )
    elif not check.passed:
        notes.append(
            "This contrast does not aim at the output's distribution. Use the result for the "
            "contrast's own quantity, and LogDensity to predict others."
        )
    if share.max() > _LARGE_SHARE:
        notes.append(
            f"The simulation's own noise is up to {share.max():.0%} of a variance. About "
            f"m = {calibration.enough_m:,} would bring that down to 5%."
        )
    return Report(f"Calibration: {_ending(calibration)}", [table], facts, notes, alerts)


def contrast_name(calibration: Calibration) -> str:
    contrast = calibration.contrast
    return repr(read_contrast(contrast) if isinstance(contrast, Contrast) else contrast)


def verdict(calibration: Calibration) -> str:
    """The check of fit in a few words. Only a density contrast can be said to fail it."""
    if calibration.check.passed:
        return "no misfit detected"
    if isinstance(calibration.contrast, Density):
        return "the simulator does not reproduce the data"
    return "the output's distribution differs from the data's"


def _ending(estimate: Estimate) -> str:
    steps = f" after {estimate.steps:,} step{'s' * (estimate.steps != 1)}" * bool(estimate.steps)
    return (
        f"converged{steps}" if estimate.converged else f"NOT CONVERGED{steps} ({estimate.status})"
    )


def _advice(estimate: Estimate) -> list[str]:
    return [] if estimate.converged else [f"{estimate.status.message} This is the last point."]


def _parameters(estimate: Estimate, *more: Column) -> Table:
    stderr = estimate._stderr
    marks = {
        "fixed": estimate._parameters.widen(np.zeros(len(estimate._solution.theta), bool), True),
        "on a bound": estimate._at_bound,
        "not determined": np.isinf(stderr),
    }
    notes = [", ".join(mark for mark in marks if marks[mark][i]) for i in range(len(stderr))]
    low, high = estimate._widened(estimate._wald(LEVEL))
    columns = measured("estimate", estimate._theta, stderr, low, high, LEVEL)
    return Table("parameter", estimate.names, [*columns, *more, Column("note", notes, form="")])


def _noise(fit: Fit) -> Iterator[tuple[str, str]]:
    if fit.groups:
        levels = (f"{g}: {s:.4g}" for g, s in zip(fit.groups, fit.sigma, strict=True))
        yield "sigma", _some(levels, len(fit.groups))
    elif fit._problem.noise.form.known:
        yield "sigma", f"known; the residuals are {fit.sigma:.4g} times as large"
    else:
        yield "sigma", f"{fit.sigma:.4g}"


def _rounding(calibration: Calibration) -> Iterator[tuple[str, str]]:
    if np.any(calibration.resolution):
        steps = ", ".join(f"{step:g}" for step in np.ravel(calibration.resolution))
        yield "resolution", f"{steps} (matched as rounded data; resolution=0 takes them as exact)"


def _correlations(estimate: Estimate) -> Iterator[tuple[str, str]]:
    corr, names = estimate.corr, estimate.names
    rows, columns = np.nonzero(np.triu(np.abs(corr) >= _STRONG, 1))
    order = np.argsort(-np.abs(corr[rows, columns]), kind="stable")
    for rank, k in enumerate(order[:_LISTED]):
        i, j = rows[k], columns[k]
        yield "" if rank else "correlations", f"{correlation(corr[i, j])}  {names[i]}, {names[j]}"
    if len(order) > _LISTED:
        yield "", f"and {len(order) - _LISTED:,} more beyond {_STRONG}"


def _some(items: Iterable[str], count: int, most: int = 20) -> str:
    shown = ", ".join(item for item, _ in zip(items, range(most), strict=False))
    return shown + f", and {count - most:,} more" * (count > most)
