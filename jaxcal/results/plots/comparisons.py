"""Estimates side by side."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.results.plots import canvas
from jaxcal.results.plots.calibrations import MOST_OUTPUTS, output_name
from jaxcal.results.plots.canvas import literal
from jaxcal.results.plots.distributions import data_and_densities
from jaxcal.results.reports.comparisons import risk_columns


def of_fits(comparison: FitComparison) -> Figure:
    rows = np.arange(len(comparison.labels))
    figure = canvas.new_figure(8, 1.4 + 0.4 * len(rows))
    every = figure.subplots(1, 2, sharey=True)
    excesses = {"AIC": comparison.delta_aic, "BIC": comparison.delta_bic}
    for axes, (name, excess) in zip(every, excesses.items(), strict=True):
        bars = axes.barh(rows, np.where(np.isfinite(excess), excess, 0), 0.6)
        # An exact fit's criterion is -inf, and its own excess NaN.
        axes.bar_label(bars, [f"{e:.1f}" if e > 0 else "best" for e in excess], padding=3)
        axes.set_xlabel(f"{name} above the best")
        axes.margins(x=0.2)
        axes.set_xlim(left=0)
    every[0].set_yticks(rows, map(literal, comparison.labels))
    every[0].invert_yaxis()
    return figure


def of_calibrations(comparison: CalibrationComparison) -> Figure:
    y, count = comparison._y, len(comparison.labels)
    outputs = min(y.shape[1], MOST_OUTPUTS)
    table_width = 1.8 + 0.9 * count
    figure = canvas.new_figure(5.5 + table_width, 1.5 + max(2.8 * outputs, 0.45 * count))
    grid = figure.add_gridspec(outputs, 2, width_ratios=[5, table_width - 1.5])
    for k in range(outputs):
        axes = figure.add_subplot(grid[k, 0])
        samples = [sample[:, k] for sample in comparison._outputs]
        data_and_densities(axes, y[:, k], list(zip(comparison.labels, samples, strict=True)))
        axes.set_xlabel(output_name(k, y.shape[1]))
    figure.axes[0].set_title("Outputs" + canvas.first_of(outputs, y.shape[1]), size="medium")
    canvas.legend(figure, figure.axes)
    _risks(figure.add_subplot(grid[:, 1]), comparison)
    return figure


def _risks(axes: Axes, comparison: CalibrationComparison) -> None:
    """Shaded by rank, since each contrast has units of its own."""
    ranks = np.sum(comparison.risks[:, None] > comparison.risks[None], axis=1)
    ranks[np.isnan(comparison.risks)] = len(ranks) - 1
    axes.imshow(ranks, cmap="Blues_r", vmin=1 - len(ranks), vmax=len(ranks) - 1, aspect="auto")
    for j, column in enumerate(risk_columns(comparison)):
        for i, rank in enumerate(ranks[:, j]):
            weight = "normal" if rank else "bold"
            axes.text(j, i, column.cell(i), ha="center", va="center", size="small", weight=weight)
    places = range(len(ranks))
    axes.set_xticks(places, [literal(c, 28) for c in comparison.contrasts], rotation=25, ha="right")
    axes.set_yticks(places, [literal(label, 28) for label in comparison.labels])
    axes.set_title("Risk (the least in bold)", size="medium")
    axes.set(xlabel="judged by", ylabel="calibration")
