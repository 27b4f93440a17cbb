"""A calibration: the data against the simulated density, and a quantile plot."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from jaxcal.views.digits import rounded
from jaxcal.views.plots import canvas
from jaxcal.views.plots.canvas import ALERT, MODEL, keyed
from jaxcal.views.plots.distributions import data_and_densities, extent

MOST_OUTPUTS = 4


def draw_calibration(
    y: np.ndarray,
    simulated: np.ndarray,
    ranks: np.ndarray | None,
    size: float,
    title: Sequence[str],
    is_alert: bool,
) -> Figure:
    """A row of panels for each output. `ranks` are given where the observations have conditions.

    Censored values of `y` are infinite. `size` is the effective number of observations.
    """
    outputs = min(y.shape[1], MOST_OUTPUTS)
    figure = canvas.new_figure(9, 1.4 + 2.9 * outputs)
    for k, (left, right) in enumerate(figure.subplots(outputs, 2, squeeze=False)):
        data_and_densities(left, y[:, k], [("simulator", simulated[:, k])])
        left.set_xlabel(output_name(k, y.shape[1]))
        if ranks is not None:
            # Each observation has its own distribution, so only its rank there is comparable.
            _quantiles(right, ranks[:, k], np.array([0.0, 1.0]), size)
            right.set(xlabel="uniform quantile", ylabel="rank under own conditions")
        else:
            _quantiles(right, y[:, k], simulated[:, k], size)
            right.set(xlabel="simulated quantile", ylabel="observed quantile")
    if outputs < y.shape[1]:
        title = [*title, f"Outputs{canvas.first_of(outputs, y.shape[1])}"]
    figure.suptitle("\n".join(title), color=ALERT if is_alert else None)
    canvas.legend(figure, figure.axes)
    return figure


def output_name(k: int, count: int) -> str:
    return "y" if count == 1 else f"y[:, {k}]"


def _quantiles(axes: Axes, observed: np.ndarray, simulated: np.ndarray, size: float) -> None:
    """Order statistics against the simulator's, in the band where each falls 95% of the time."""
    simulated = simulated[np.isfinite(simulated)]
    ordered, n = np.sort(observed), len(observed)
    seen = np.flatnonzero(np.isfinite(ordered))
    if not len(simulated) or not len(seen):
        return
    rank = seen[canvas.thinned(len(seen))] + 1
    below, above = rank * size / n, (n + 1 - rank) * size / n
    levels = special.betaincinv(below, above, np.array([[0.025], [0.5], [0.975]]))
    low, middle, high = np.quantile(simulated, levels)
    shown = ordered[rank - 1]
    axes.plot(middle, middle, color=MODEL)
    canvas.band(axes, middle, low, high, **keyed("95% pointwise band"))
    canvas.points(axes, middle, shown)
    left, right = extent(middle, shown)
    if max(np.ptp(middle), np.ptp(shown)) > 5 * (right - left):
        _compress_tails(axes, (left + right) / 2, (right - left) / 4)


def _compress_tails(axes: Axes, centre: float, scale: float) -> None:
    """Linear near the centre and logarithmic far from it, so that both bulk and tails show."""
    warp = (lambda y: np.arcsinh((y - centre) / scale), lambda z: centre + scale * np.sinh(z))
    for axis, set_scale in ((axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale)):
        set_scale("function", functions=warp)
        low, high = warp[0](axis.get_data_interval())
        ticks = warp[1](np.linspace(low, high, 5))
        axis.set_ticks(ticks, [rounded(tick, max(abs(tick - centre), scale)) for tick in ticks])
