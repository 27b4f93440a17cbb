"""The error and coverage of the cells of a grid of studies."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.views.grids import Cells, describe_cell, figures_of
from jaxcal.views.plots import canvas
from jaxcal.views.plots.canvas import GUIDE, keyed, literal
from jaxcal.views.studies import Figures

_MOST_PARAMETERS = 6
_COLOURS = 10
_MARKERS = "os^Dv"


def draw_grid(labels: dict[str, tuple[Any, ...]], cells: Cells) -> Figure:
    """Each parameter's error and coverage along one varied name, with a line for each of the rest."""
    along = max(labels, key=lambda name: (len(labels[name]) > 1, _are_numbers(labels[name])))
    axis = list(labels).index(along)
    others = tuple(name for name in labels if name != along)
    places = {label: label for label in labels[along]}
    if not _are_numbers(labels[along]):
        places = {label: i for i, label in enumerate(labels[along])}

    lines: dict[str, dict[tuple[Any, ...], list[tuple[Any, Figures]]]] = {}
    styles: dict[tuple[Any, ...], dict[str, Any]] = {}
    for cell, figures in figures_of(cells):
        rest = cell[:axis] + cell[axis + 1 :]
        if rest not in styles:
            styles[rest] = _style(len(styles), describe_cell(others, rest))
        if figures.mean_stderr != 0:  # a fixed parameter has nothing to show
            line = lines.setdefault(figures.parameter, {}).setdefault(rest, [])
            line.append((places[cell[axis]], figures))

    shown = list(lines)[:_MOST_PARAMETERS]
    rows = max(len(shown), 1)
    figure = canvas.new_figure(9, 2.6 * rows + 0.8 + 0.07 * min(len(styles), 50))
    figure.suptitle(f"{len(cells):,} studies" + canvas.first_of(len(shown), len(lines)))
    panels = figure.subplots(rows, 2, squeeze=False)
    for name, (left, right) in zip(shown, panels, strict=False):
        _draw(left, right, name, lines[name], styles)
        for level in {study.level for study in cells.values()}:
            right.axhline(level, **GUIDE)
        for axes in (left, right):
            _label_axis(axes, along, places)
    canvas.legend(figure, list(panels.ravel()))
    return figure


def _draw(
    left: Axes, right: Axes, name: str, lines: dict[Any, Any], styles: dict[Any, Any]
) -> None:
    judged = any(np.isfinite(figures.rmse) for line in lines.values() for _, figures in line)
    positive = []
    for rest, line in lines.items():
        x, rows = zip(*sorted(line, key=lambda point: point[0]), strict=True)
        spread = np.array([row.rmse if judged else row.sd for row in rows])
        _with_errors(left, x, spread, [row.rmse_stderr for row in rows], styles[rest])
        coverage = [row.coverage for row in rows]
        _with_errors(right, x, coverage, [row.coverage_stderr for row in rows], styles[rest])
        positive += list(spread[np.isfinite(spread)] > 0)
    left.set_ylabel(literal(f"{'RMSE' if judged else 'sd'} of {name}"))
    if positive and all(positive):
        left.set_yscale("log")
    right.set_ylabel("coverage")
    if not judged:
        canvas.remark(right, "no truth")


def _with_errors(axes: Axes, x: Any, y: Any, errors: Any, style: dict[str, Any]) -> None:
    """A line with bars of two Monte Carlo errors."""
    axes.plot(x, y, **style)
    axes.errorbar(x, y, 2 * np.array(errors), linestyle="none", color=style["color"], linewidth=0.8)


def _style(index: int, label: str) -> dict[str, Any]:
    marker = _MARKERS[index // _COLOURS % len(_MARKERS)]
    style = {"color": f"C{index % _COLOURS}", "marker": marker, "markersize": 4, "linewidth": 1}
    distinct = label and index < _COLOURS * len(_MARKERS)
    return {**style, **keyed(label)} if distinct else style


def _label_axis(axes: Axes, name: str, places: dict[Any, Any]) -> None:
    axes.set_xlabel(literal(name))
    if not _are_numbers(tuple(places)):
        axes.set_xticks(list(places.values()), [literal(label, 20) for label in places])
    elif min(places) > 0 and max(places) >= 8 * min(places):
        axes.set_xscale("log")


def _are_numbers(labels: tuple[Any, ...]) -> bool:
    return all(isinstance(label, numbers.Real) and np.isfinite(float(label)) for label in labels)
