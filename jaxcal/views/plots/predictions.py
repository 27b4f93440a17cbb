"""Predicted values with their intervals."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from jaxcal.views.digits import percent
from jaxcal.views.plots import canvas
from jaxcal.views.plots.canvas import ALERT, GUIDE, MODEL, keyed

_MOST_BARS = 100


def draw_prediction(parts: Sequence[np.ndarray], level: float, truth: ArrayLike) -> Figure:
    """A panel for each element of the later axes, along the first axis.

    `parts` are the value and its lower and upper limits, all of one shape.
    """
    shape = parts[0].shape or (1,)
    value, low, high = (part.reshape(shape[0], -1) for part in parts)
    components = {"Re ": np.real, "Im ": np.imag} if np.iscomplexobj(value) else {"": np.real}
    views = [(k, name) for k in range(value.shape[1]) for name in components]
    figure, every = canvas.panels(len(views), "Prediction")
    label = f"{percent(level)} interval"
    for axes, (k, name) in zip(every, views, strict=False):
        columns = [components[name](table[:, k]) for table in (value, low, high)]
        if truth is not None:
            _replications(axes, columns, np.broadcast_to(truth, shape[1:]).ravel()[k], label)
        else:
            _along_index(axes, columns, label)
        index = "".join(f", {i}" for i in np.unravel_index(k, shape[1:])) if shape[1:] else ""
        axes.set_ylabel(f"{name}value[:{index}]" if index else f"{name}value")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    canvas.legend(figure, every)
    return figure


def _along_index(axes: Axes, columns: list[np.ndarray], label: str) -> None:
    value, low, high = columns
    index = np.arange(len(value))
    if len(value) <= _MOST_BARS:
        axes.vlines(index, low, high, color=MODEL, **keyed(label))
        canvas.points(axes, index, value, **keyed("value"))
    else:
        axes.plot(index, value, color=MODEL, **keyed("value"))
        canvas.band(axes, index, low, high, **keyed(label))
    unbounded = np.count_nonzero(np.isinf(low) | np.isinf(high))
    if unbounded:
        canvas.remark(axes, f"{unbounded:,} not determined")
    axes.set_xlabel("index")


def _replications(axes: Axes, columns: list[np.ndarray], truth: float, label: str) -> None:
    value, low, high = shown = [column[:_MOST_BARS] for column in columns]
    _along_index(axes, shown, label)
    missed = np.flatnonzero((low > truth) | (high < truth))
    axes.vlines(missed, low[missed], high[missed], color=ALERT, **keyed("misses the truth"))
    axes.axhline(truth, **GUIDE, **keyed("truth"))
    axes.set_xlabel("replication" + canvas.first_of(len(value), len(columns[0])))
