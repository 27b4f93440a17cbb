"""A fit: the data, the curve with its band, and the residuals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.views.digits import percent
from jaxcal.views.plots import canvas
from jaxcal.views.plots.canvas import ALERT, DATA, GUIDE, MODEL, keyed, literal
from jaxcal.views.plots.layout import Layout
from jaxcal.views.tables import LEVEL

_SMOOTH = 100  # with this many distinct inputs, the fitted values make a smooth curve themselves
Part = Callable[[np.ndarray], np.ndarray]


class FitValues(NamedTuple):
    """What a fit's figure shows. The arrays are flat, with an entry for each element of `y`."""

    y: np.ndarray
    sides: np.ndarray  # −1 or 1 where `y` is a limit that the value lay below or above; else 0
    fitted: np.ndarray
    root_weights: np.ndarray  # what each residual is multiplied by
    layout: Layout
    # The limits of the band, for some elements' real or imaginary parts.
    limits: Callable[[np.ndarray, Part], tuple[np.ndarray, np.ndarray]]
    # The values and limits at new inputs; None where the model cannot give them.
    predict: Callable[[np.ndarray], Sequence[np.ndarray]] | None
    # Whether other values agree with those of the fit, to rounding.
    agree: Callable[[np.ndarray, np.ndarray], bool]
    alert: str | None


class _Curve(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def draw_fit(fit: FitValues) -> Figure:
    layout = fit.layout
    outputs = layout.elements.shape[1]
    parts: dict[str, Part] = {"y": np.real}
    if np.iscomplexobj(fit.fitted):
        parts = {"Re y": np.real, "Im y": np.imag}
    views = [(k, name) for k in range(outputs) for name in parts]
    columns = len(views) if len(views) <= 3 else math.ceil(len(views) / math.ceil(len(views) / 3))
    rows = math.ceil(len(views) / columns)
    figure = canvas.new_figure(2.8 + 3.8 * columns, 1 + 4.2 * rows)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[3, 1] * rows)
    fine = _on_finer_grid(fit)
    for i, (k, name) in enumerate(views):
        row, column = divmod(i, columns)
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        _draw_data(top, bottom, fit, k, parts[name])
        _draw_curves(top, fit, k, parts[name], fine)
        top.set_ylabel(f"{name}, output {k}" if outputs > 1 else name)
        top.tick_params(labelbottom=False)
        bottom.set_xlabel(literal(layout.name))
        if layout.x is not None and _is_geometric(layout.x):
            top.set_xscale("log")
    if fit.alert:
        figure.suptitle(fit.alert, color=ALERT)
    canvas.legend(figure, figure.axes)
    return figure


def _draw_data(top: Axes, bottom: Axes, fit: FitValues, k: int, part: Part) -> None:
    layout = fit.layout
    elements = layout.elements[:, k]
    y = part(fit.y[elements])
    fitted = part(fit.fitted[elements])
    x = fitted if layout.x is None else layout.x
    weights = fit.root_weights[elements]
    sides = fit.sides[elements]
    ignored = (weights == 0) & np.isfinite(y)
    uneven = len(np.unique(weights[weights > 0])) > 1
    residuals = (y - fitted) * (weights if uneven else 1)
    for i, (label, rows) in enumerate(layout.series or [("", np.arange(len(y)))]):
        rows, colour = rows[~ignored[rows] & (sides[rows] == 0)], f"C{i}" if label else DATA
        canvas.points(top, x[rows], y[rows], colour, **keyed(label or "data"))
        canvas.points(bottom, x[rows], residuals[rows], colour)
    if ignored.any():
        top.plot(x[ignored], y[ignored], "x", color=ALERT, **keyed("zero weight"))
    for side, marker, label in ((-1, "v", "below this limit"), (1, "^", "above this limit")):
        if (limits := (sides == side) & ~ignored).any():
            top.plot(x[limits], y[limits], marker, color=DATA, fillstyle="none", **keyed(label))
    bottom.axhline(0, **GUIDE)
    bottom.set_ylabel("weighted\nresidual" if uneven else "residual")


def _draw_curves(axes: Axes, fit: FitValues, k: int, part: Part, fine: _Curve | None) -> None:
    layout = fit.layout
    elements = layout.elements[:, k]
    if layout.x is None:
        fitted = part(fit.fitted[elements])
        ends = [np.fmin.reduce(fitted), np.fmax.reduce(fitted)]
        axes.plot(ends, ends, color=MODEL, **keyed("y = fitted"))
        return
    for i, (label, rows) in enumerate(layout.series):
        if fine is None:
            shown = elements[rows]
            curve = _Curve(layout.x[rows], part(fit.fitted[shown]), *fit.limits(shown, part))
        else:
            curve = _Curve(fine.x, *(part(values[:, k]) for values in fine[1:]))
        keys = ({}, {}) if label else (keyed("fit"), keyed(f"{percent(LEVEL)} confidence band"))
        axes.plot(curve.x, curve.value, color=f"C{i}", **keys[0])
        canvas.band(axes, curve.x, curve.low, curve.high, f"C{i}", **keys[1])


def _on_finer_grid(fit: FitValues) -> _Curve | None:
    """The curves (grid, outputs) between sparse data, where the model can give them."""
    x = fit.layout.x
    if x is None or fit.predict is None or len(np.unique(x)) >= _SMOOTH:
        return None
    spaced = np.geomspace if _is_geometric(x) else np.linspace
    grid = np.union1d(x, spaced(x.min(), x.max(), 2 * _SMOOTH))
    try:
        band = fit.predict(grid)
        axis = band[0].shape.index(len(grid))
    except Exception:  # a model tied to its own inputs may fail in any way; the data's grid serves
        return None
    value, low, high = (np.moveaxis(values, axis, 0).reshape(len(grid), -1) for values in band)
    # A model that sums or steps along its inputs gives another curve on another grid.
    known = fit.fitted[fit.layout.elements]
    agrees = fit.agree(value[np.searchsorted(grid, x)].ravel(), known.ravel())
    return _Curve(grid, value, low, high) if agrees else None


def _is_geometric(x: np.ndarray) -> bool:
    """Whether a linear axis would crowd half of the inputs into its first tenth."""
    return bool(x.min() > 0 and x.max() >= 100 * x.min() and np.median(x) <= 0.11 * x.max())
