"""What all figures share: panels, literal labels, points and bands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcal.views.rendering import printable

MOST_PANELS = 24
DATA, MODEL, ALERT = "0.25", "C0", "C3"
GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8}
_MOST_VERTICES = 2000


def new_figure(width: float, height: float) -> Figure:
    # Through pyplot, so that notebooks and plt.show() find it.
    return pyplot.figure(figsize=(width, height), layout="constrained")


def panels(count: int, title: str) -> tuple[Figure, list[Axes]]:
    """A panel for each of `count` things, or for as many as stay legible."""
    shown = min(count, MOST_PANELS)
    columns = shown if shown <= 3 else math.ceil(math.sqrt(shown))
    rows = math.ceil(shown / columns)
    width, height = (6.4, 3.8) if shown == 1 else (3.6, 2.9) if shown <= 6 else (2.8, 2.1)
    figure = new_figure(width * columns, height * rows + 0.7)
    figure.suptitle(title + first_of(shown, count))
    every = [figure.add_subplot(rows, columns, i + 1) for i in range(shown)]
    for axes in every:
        axes.locator_params(nbins=4 if shown > 1 else 7)
    return figure, every


def first_of(shown: int, count: int) -> str:
    return f" (the first {shown:,} of {count:,})" if shown < count else ""


def literal(text: object, most: int = 48) -> str:
    """Users' text, which Matplotlib is not to read as mathematics, cut to fit a label."""
    label = printable(text)
    if len(label) > most:
        label = f"{label[: most // 2]}…{label[1 - most // 2 :]}"
    return label.replace("$", r"\$")


def legend(figure: Figure, every: Sequence[Axes]) -> None:
    """One legend under all panels, where it hides nothing, of the artists marked by `keyed`."""
    entries = {
        artist.get_gid(): artist
        for axes in every
        for artist in (*axes.lines, *axes.collections, *axes.patches)
        if artist.get_gid()
    }
    if not entries:
        return
    longest = max(len(str(label)) for label in entries)
    columns = max(1, int(figure.get_figwidth() / (0.07 * longest + 0.3)))
    # Labels are set afterwards, since `legend` drops those with a leading underscore.
    box = figure.legend(
        entries.values(), [""] * len(entries), loc="outside lower center", ncols=columns
    )
    box.set_frame_on(False)
    for text, label in zip(box.get_texts(), entries, strict=True):
        text.set_text(label)


def keyed(label: object) -> dict[str, Any]:
    """The options that put an artist in the legend."""
    return {"gid": literal(label)}


def points(axes: Axes, x: Any, y: Any, colour: str = DATA, **options: Any) -> None:
    """Every point, smaller and paler the more there are, so that a curve shows through."""
    crowded = len(x) > 2000
    style = {
        "marker": "o",
        "markersize": float(np.clip(45 / math.sqrt(len(x) + 1), 1.2, 5)),
        "markeredgewidth": 0,
        "color": "0.65" if crowded and colour == DATA else colour,
        "rasterized": crowded,
        "zorder": 1.5 if crowded else 2.5,
    }
    axes.plot(x, y, linestyle="none", **{**style, **options})


def band(axes: Axes, x: Any, low: Any, high: Any, colour: str = MODEL, **options: Any) -> None:
    """The area between two limits, along a sorted `x`, wherever both are finite."""
    kept = thinned(len(x))
    if np.isfinite(high[kept] - low[kept]).any():
        style = {"color": colour, "alpha": 0.25, "linewidth": 0, "zorder": 1.8}
        axes.fill_between(x[kept], low[kept], high[kept], **{**style, **options})


def thinned(count: int) -> np.ndarray:
    """Evenly spread positions, as many as a figure can resolve."""
    return np.linspace(0, count - 1, min(count, _MOST_VERTICES)).round().astype(int)


def remark(axes: Axes, text: str) -> None:
    axes.text(0.98, 0.97, text, transform=axes.transAxes, ha="right", va="top", size="small")
