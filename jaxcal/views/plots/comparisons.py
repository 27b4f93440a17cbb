"""Estimates side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.views.plots import canvas
from jaxcal.views.plots.calibrations import MOST_OUTPUTS, output_name
from jaxcal.views.plots.canvas import literal
from jaxcal.views.plots.distributions import data_and_densities
from jaxcal.views.tables import Column


def draw_criteria(labels: Sequence[str], excesses: Mapping[str, np.ndarray]) -> Figure:
    """A panel of bars for each criterion, by its excess over the best fit's."""
    rows = np.arange(len(labels))
    figure = canvas.new_figure(8, 1.4 + 0.4 * len(rows))
    every = figure.subplots(1, len(excesses), sharey=True)
    for axes, (name, excess) in zip(every, excesses.items(), strict=True):
        bars = axes.barh(rows, np.where(np.isfinite(excess), excess, 0), 0.6)
        # An exact fit's criterion is -inf, and its own excess NaN.
        axes.bar_label(bars, [f"{e:.1f}" if e > 0 else "best" for e in excess], padding=3)
        axes.set_xlabel(f"{name} above the best")
        axes.margins(x=0.2)
        axes.set_xlim(left=0)
    every[0].set_yticks(rows, map(literal, labels))
    every[0].invert_yaxis()
    return figure


def draw_risks(
    labels: Sequence[str], y: np.ndarray, simulated: Sequence[np.ndarray], judges: Sequence[Column]
) -> Figure:
    """Each calibration's outputs over the data, beside its risk under each contrast in `judges`."""
    count = len(labels)
    outputs = min(y.shape[1], MOST_OUTPUTS)
    table_width = 1.8 + 0.9 * count
    figure = canvas.new_figure(5.5 + table_width, 1.5 + max(2.8 * outputs, 0.45 * count))
    grid = figure.add_gridspec(outputs, 2, width_ratios=[5, table_width - 1.5])
    for k in range(outputs):
        axes = figure.add_subplot(grid[k, 0])
        samples = [sample[:, k] for sample in simulated]
        data_and_densities(axes, y[:, k], list(zip(labels, samples, strict=True)))
        axes.set_xlabel(output_name(k, y.shape[1]))
    figure.axes[0].set_title("Outputs" + canvas.first_of(outputs, y.shape[1]), size="medium")
    canvas.legend(figure, figure.axes)
    _risks(figure.add_subplot(grid[:, 1]), labels, judges)
    return figure


def _risks(axes: Axes, labels: Sequence[str], judges: Sequence[Column]) -> None:
    """Shaded by rank, since each contrast has units of its own."""
    risks = np.column_stack([judge.values for judge in judges])
    ranks = np.sum(risks[:, None] > risks[None], axis=1)
    ranks[np.isnan(risks)] = len(ranks) - 1
    axes.imshow(ranks, cmap="Blues_r", vmin=1 - len(ranks), vmax=len(ranks) - 1, aspect="auto")
    for j, column in enumerate(judges):
        for i, rank in enumerate(ranks[:, j]):
            weight = "normal" if rank else "bold"
            axes.text(j, i, column.cell(i), ha="center", va="center", size="small", weight=weight)
    places = range(len(ranks))
    axes.set_xticks(places, [literal(judge.name, 28) for judge in judges], rotation=25, ha="right")
    axes.set_yticks(places, [literal(label, 28) for label in labels])
    axes.set_title("Risk (the least in bold)", size="medium")
    axes.set(xlabel="judged by", ylabel="calibration")
