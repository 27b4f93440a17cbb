"""Histograms and densities that survive heavy tails, ties and any units."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy import ndimage

from jaxcal.views.plots.canvas import keyed, remark

_CELLS = 1024


def extent(*samples: np.ndarray, margin: float = 0.05) -> tuple[float, float]:
    """Limits that hold the bulk of every sample, so that no outlier squeezes the rest."""
    ends = []
    for sample in samples:
        least, lower, upper, most = np.quantile(sample, [0, 0.1, 0.9, 1])
        reach = 1.5 * (upper - lower) or np.inf
        ends += [max(least, lower - reach), min(most, upper + reach)]
    low, high = min(ends), max(ends)
    # Even equal values need bins that are wider than their rounding.
    room = max(margin * (high - low), 1e-12 * abs(high)) if high > low else 0.05 * abs(high) or 1
    return low - room, high + room


def histogram(axes: Axes, sample: np.ndarray, label: str, *others: np.ndarray) -> None:
    """On the scale of a density, with a count of what is left out, and room for `others`.

    Infinite values stand for censored ones, which count in the scale.
    """
    size, sample = len(sample), sample[np.isfinite(sample)]
    if not len(sample):
        return
    bins = int(np.clip(2.5 * len(sample) ** (1 / 3), 5, 80))
    edges = np.linspace(*extent(sample, margin=0), bins + 1)
    counts, _ = np.histogram(sample, edges)
    density = counts / (size * np.diff(edges))
    axes.stairs(density, edges, fill=True, color="0.8", **keyed(label))
    if len(sample) <= 200:
        axes.plot(sample, np.zeros(len(sample)), "|", color="0.25", markersize=12)
    if len(sample) < size:
        remark(axes, f"{1 - counts.sum() / size:.0%} censored or not shown")
    elif counts.sum() < size:
        remark(axes, f"{len(sample) - counts.sum():,} not shown")
    axes.set_xlim(extent(sample, *others))


def data_and_densities(
    axes: Axes, data: np.ndarray, samples: Sequence[tuple[str, np.ndarray]]
) -> None:
    """A histogram of the data, under the density of each labelled sample of simulated outputs."""
    finite = [(label, s[np.isfinite(s)]) for label, s in samples if np.isfinite(s).any()]
    histogram(axes, data, "data", *(sample for _, sample in finite))
    limits = axes.get_xlim()
    for i, (label, sample) in enumerate(finite):
        axes.plot(*_density(sample, *limits), color=f"C{i}", **keyed(label))
    axes.set_ylim(bottom=0)
    axes.set_ylabel("density")


def _density(sample: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """A binned kernel density in NumPy, which needs neither the model nor a compiler."""
    step = (high - low) / _CELLS
    counts, _ = np.histogram((sample - low) / step, _CELLS, (0, _CELLS))
    # The shortest interval with a quarter of the sample sees narrow modes that are far apart.
    ordered, quarter = np.sort(sample), len(sample) // 4
    scale = min(sample.std(), 2 * np.min(ordered[quarter:] - ordered[: len(sample) - quarter]))
    width = max(scale * len(np.unique(sample)) ** -0.2 / step, 2)
    smooth = ndimage.gaussian_filter1d(counts / (len(sample) * step), width, mode="nearest")
    return low + step * (np.arange(_CELLS) + 0.5), smooth
