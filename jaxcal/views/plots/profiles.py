"""Each parameter's profile, against the straight lines that Wald intervals assume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from jaxcal.views.digits import percent
from jaxcal.views.plots import canvas
from jaxcal.views.plots.canvas import ALERT, GUIDE, MODEL, keyed, literal
from jaxcal.views.tables import LEVEL


class Profile(NamedTuple):
    name: str
    values: np.ndarray
    heights: np.ndarray  # in standard errors
    estimate: float
    stderr: float
    limit: float  # the height at which the interval ends


def draw_profiles(profiles: Sequence[Profile]) -> Figure:
    figure, every = canvas.panels(len(profiles), "Profiles")
    figure.supylabel("height, in standard errors", size="medium")
    for axes, profile in zip(every, profiles, strict=False):
        name, values, heights, estimate, stderr, limit = profile
        axes.set_xlabel(literal(name))
        if not np.isfinite(heights).any():
            canvas.remark(axes, "no profile: the error is zero or infinite")
            continue
        wald = np.abs(values - estimate) / stderr
        axes.plot(values, heights, color=MODEL, **keyed("profile"))
        axes.plot(values, wald, "--", **GUIDE, **keyed("Wald"))
        axes.axhline(limit, color=ALERT, linewidth=0.8, **keyed(f"{percent(LEVEL)} limit"))
        axes.set_ylim(0, 1.4 * limit)
    canvas.legend(figure, every)
    return figure
