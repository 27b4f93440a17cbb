"""Each parameter's profile, against the straight lines that Wald intervals assume."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from jaxcal.core.solution import degrees_of_freedom
from jaxcal.inference.wald import critical_value
from jaxcal.results.estimate import Estimate
from jaxcal.results.plots import canvas
from jaxcal.results.plots.canvas import ALERT, GUIDE, MODEL, keyed, literal
from jaxcal.results.reports.estimates import LEVEL
from jaxcal.views.digits import percent


def of_estimate(estimate: Estimate) -> Figure:
    curves = estimate.profile(LEVEL)
    limits = np.resize(critical_value(LEVEL, degrees_of_freedom(estimate._solution)), len(curves))
    figure, every = canvas.panels(len(curves), "Profiles")
    figure.supylabel("height, in standard errors", size="medium")
    for axes, limit, (name, (values, heights)) in zip(every, limits, curves.items(), strict=False):
        axes.set_xlabel(literal(name))
        if not np.isfinite(heights).any():
            canvas.remark(axes, "no profile: the error is zero or infinite")
            continue
        i = estimate.names.index(name)
        wald = np.abs(values - estimate._theta[i]) / estimate._stderr[i]
        axes.plot(values, heights, color=MODEL, **keyed("profile"))
        axes.plot(values, wald, "--", **GUIDE, **keyed("Wald"))
        axes.axhline(limit, color=ALERT, linewidth=0.8, **keyed(f"{percent(LEVEL)} limit"))
        axes.set_ylim(0, 1.4 * limit)
    canvas.legend(figure, every)
    return figure
