"""The distributions of many estimates: `Fits` and `Study`."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.results.fits import Fits
from jaxcal.results.plots import canvas
from jaxcal.results.plots.canvas import ALERT, MODEL, keyed, literal
from jaxcal.results.plots.distributions import histogram
from jaxcal.results.reports.batches import Replicated, parameters_of, predictions_of, tally
from jaxcal.results.study import Study


def of_fits(fits: Fits) -> Figure:
    free, kept = fits._parameters.free, fits.converged
    title = f"Estimates of {kept.sum():,} converged fits, of {len(fits):,}"
    figure, every = canvas.panels(len(free), title)
    for axes, i in zip(every, free, strict=False):
        _estimates(axes, fits.names[i], fits._theta[kept, i])
    return figure


def of_study(study: Study) -> Figure:
    free = set(study._parameters.free)
    rows = [row for i, row in enumerate(parameters_of(study)) if i in free]
    rows += predictions_of(study)
    title = f"{len(study):,} replications: {tally([study])}"
    figure, every = canvas.panels(len(rows), title)
    for axes, row in zip(every, rows, strict=False):
        _against_normal(axes, row)
    canvas.legend(figure, every)
    return figure


def _estimates(axes: Axes, name: str, values: np.ndarray, *marks: np.ndarray) -> None:
    """A histogram whose axis holds the `marks` too."""
    axes.set(xlabel=literal(name), yticks=[])
    values = values[np.isfinite(values)]
    if len(values):
        histogram(axes, values, "estimates", *marks)
    else:
        canvas.remark(axes, "no estimates")


def _against_normal(axes: Axes, row: Replicated) -> None:
    """The law that the median error claims, centred on the truth so that a bias shows."""
    judged = np.isfinite(row.truth)
    _estimates(axes, row.name, row.values, *[np.array([row.truth])] * int(judged))
    if judged:
        axes.axvline(row.truth, color=ALERT, linewidth=1, **keyed("truth"))
        axes.set_title(f"coverage {row.coverage:.1%}", size="medium")
    finite = row.stderr[np.isfinite(row.stderr)]
    spread = np.median(finite) if len(finite) else np.nan
    if 0 < spread < np.inf:
        z = np.linspace(-5, 5, 201)
        x = (row.truth if judged else np.median(row.values)) + spread * z
        density = np.exp(-(z**2) / 2) / (spread * np.sqrt(2 * np.pi))
        axes.plot(x, density, color=MODEL, **keyed("normal approximation"))
