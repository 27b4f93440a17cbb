"""The distributions of many estimates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.views.plots import canvas
from jaxcal.views.plots.canvas import ALERT, MODEL, keyed, literal
from jaxcal.views.plots.distributions import histogram
from jaxcal.views.studies import Figures, Outcomes, tally


def draw_estimates(title: str, estimates: Sequence[tuple[str, np.ndarray]]) -> Figure:
    """A histogram of each named parameter's estimates."""
    figure, every = canvas.panels(len(estimates), title)
    for axes, (name, values) in zip(every, estimates, strict=False):
        _estimates(axes, name, values)
    return figure


def draw_study(study: Outcomes, free: Sequence[int]) -> Figure:
    """A panel for each of the `free` parameters, and for each prediction."""
    rows = [study.parameters[i] for i in free] + study.predictions
    title = f"{study.replications:,} replications: {tally([study])}"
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


def _against_normal(axes: Axes, row: Figures) -> None:
    """The law that the median error claims, centred on the truth so that a bias shows."""
    judged = np.isfinite(row.truth)
    marks = [np.array([row.truth])] if judged else []
    _estimates(axes, row.parameter, row.values, *marks)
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
