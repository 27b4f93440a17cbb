"""A fit: the data, the curve with its band, and the residuals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.core.solution import degrees_of_freedom, standard_errors
from jaxcal.inference.wald import wald_interval
from jaxcal.results.fit import Fit
from jaxcal.results.plots import canvas
from jaxcal.results.plots.canvas import ALERT, DATA, GUIDE, MODEL, keyed, literal
from jaxcal.results.plots.layout import Layout, layout_of
from jaxcal.results.reports.estimates import LEVEL
from jaxcal.results.unchanged import same_values
from jaxcal.views.digits import percent

_SMOOTH = 100  # with this many distinct inputs, the fitted values make a smooth curve themselves
_Part = Callable[[np.ndarray], np.ndarray]


class _Curve(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def of_fit(fit: Fit) -> Figure:
    layout = layout_of(fit)
    outputs = layout.elements.shape[1]
    parts: dict[str, _Part] = {"y": np.real}
    if np.iscomplexobj(fit.fitted):
        parts = {"Re y": np.real, "Im y": np.imag}
    views = [(k, name) for k in range(outputs) for name in parts]
    columns = len(views) if len(views) <= 3 else math.ceil(len(views) / math.ceil(len(views) / 3))
    rows = math.ceil(len(views) / columns)
    figure = canvas.new_figure(2.8 + 3.8 * columns, 1 + 4.2 * rows)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[3, 1] * rows)
    fine = _on_finer_grid(fit, layout)
    for i, (k, name) in enumerate(views):
        row, column = divmod(i, columns)
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        _draw_data(top, bottom, fit, layout, k, parts[name])
        _draw_curves(top, fit, layout, k, parts[name], fine)
        top.set_ylabel(name + f", output {k}" * (outputs > 1))
        top.tick_params(labelbottom=False)
        bottom.set_xlabel(literal(layout.name))
        if layout.x is not None and _is_geometric(layout.x):
            top.set_xscale("log")
    if not fit.converged:
        figure.suptitle(f"Not converged ({fit.status})", color=ALERT)
    canvas.legend(figure, figure.axes)
    return figure


def _draw_data(top: Axes, bottom: Axes, fit: Fit, layout: Layout, k: int, part: _Part) -> None:
    elements = layout.elements[:, k]
    y, fitted = (part(values.ravel()[elements]) for values in (fit._problem.y, fit.fitted))
    x = fitted if layout.x is None else layout.x
    weights = _root_weights(fit)[elements]
    ignored = (weights == 0) & np.isfinite(y)
    uneven = len(np.unique(weights[weights > 0])) > 1
    residuals = (y - fitted) * (weights if uneven else 1)
    for i, (label, rows) in enumerate(layout.series or [("", np.arange(len(y)))]):
        rows, colour = rows[~ignored[rows]], f"C{i}" if label else DATA
        canvas.points(top, x[rows], y[rows], colour, **keyed(label or "data"))
        canvas.points(bottom, x[rows], residuals[rows], colour)
    if ignored.any():
        top.plot(x[ignored], y[ignored], "x", color=ALERT, **keyed("zero weight"))
    bottom.axhline(0, **GUIDE)
    bottom.set_ylabel("weighted\nresidual" if uneven else "residual")


def _draw_curves(
    axes: Axes, fit: Fit, layout: Layout, k: int, part: _Part, fine: _Curve | None
) -> None:
    elements = layout.elements[:, k]
    if layout.x is None:
        fitted = part(fit.fitted.ravel()[elements])
        ends = [np.fmin.reduce(fitted), np.fmax.reduce(fitted)]
        axes.plot(ends, ends, color=MODEL, **keyed("y = fitted"))
        return
    for i, (label, rows) in enumerate(layout.series):
        if fine is None:
            curve = _from_sensitivities(fit, layout.x[rows], elements[rows], part)
        else:
            curve = _Curve(fine.x, *(part(values[:, k]) for values in fine[1:]))
        keys = ({}, {}) if label else (keyed("fit"), keyed(f"{percent(LEVEL)} confidence band"))
        axes.plot(curve.x, curve.value, color=f"C{i}", **keys[0])
        canvas.band(axes, curve.x, curve.low, curve.high, f"C{i}", **keys[1])


def _root_weights(fit: Fit) -> np.ndarray:
    """What each residual is multiplied by in the fit; 1 under a full covariance."""
    problem = fit._problem
    if problem.noise.form.matrix:
        return np.ones(problem.y.size)
    return problem.whitener(fit._solution.details.weighting)(np.ones(problem.y.size))


def _from_sensitivities(fit: Fit, x: np.ndarray, elements: np.ndarray, part: _Part) -> _Curve:
    solution = fit._solution
    value = part(fit.fitted.ravel()[elements])
    gradients = part(solution.details.curve.columns[:, elements].T)
    stderr, dof = standard_errors(solution, gradients), degrees_of_freedom(solution, gradients)
    return _Curve(x, value, *wald_interval(value, stderr, LEVEL, dof))


def _on_finer_grid(fit: Fit, layout: Layout) -> _Curve | None:
    """The curves (grid, outputs) between sparse data, where the model can give them."""
    model, x = fit._problem.model, layout.x
    if x is None or model.function is None or model.is_black_box or not fit.converged:
        return None
    inputs = fit._problem.x
    if not isinstance(inputs, np.ndarray) or inputs.ndim > 1 or len(np.unique(x)) >= _SMOOTH:
        return None
    spaced = np.geomspace if _is_geometric(x) else np.linspace
    grid = np.union1d(x, spaced(x.min(), x.max(), 2 * _SMOOTH))
    try:
        band = fit.predict(grid, LEVEL)
        axis = band.value.shape.index(len(grid))
    except Exception:  # a model tied to its own inputs may fail in any way; the data's grid serves
        return None
    value, low, high = (
        np.moveaxis(values, axis, 0).reshape(len(grid), -1)
        for values in (band.value, band.low, band.high)
    )
    # A model that sums or steps along its inputs gives another curve on another grid.
    known = fit.fitted.ravel()[layout.elements]
    agrees = same_values(value[np.searchsorted(grid, x)].ravel(), known.ravel(), model.dtype)
    return _Curve(grid, value, low, high) if agrees else None


def _is_geometric(x: np.ndarray) -> bool:
    """Whether a linear axis would crowd half of the inputs into its first tenth."""
    return bool(x.min() > 0 and x.max() >= 100 * x.min() and np.median(x) <= 0.11 * x.max())
