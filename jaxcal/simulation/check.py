"""Whether a calibrated simulator reproduces the data."""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy

_KEPT = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class FitCheck:
    """How well the calibrated simulator reproduces the distribution of the data.

    Attributes:
        distance: The largest gap between the two distribution functions, over all outputs.
        pvalue: Kolmogorov's test of that gap. It is too large, since the simulator was fitted to
            these data, so a small value is firm evidence of a misfit.
        out_of_reach: How many observations lie far beyond anything that the simulator produces.
        ranks: For each observation and output, the share of simulated values below it, under its
            own conditions. They are uniform if the simulator is right.
        outputs: A sample of the simulator's outputs over the recorded conditions, `(size, d)`.
    """

    distance: float
    pvalue: float
    out_of_reach: int
    ranks: np.ndarray
    outputs: np.ndarray

    @property
    def passed(self) -> bool:
        """Whether nothing speaks against the simulator, at the 5% level."""
        return bool(self.pvalue >= 0.05 and not self.out_of_reach)


def check_fit(
    y: np.ndarray, group: np.ndarray, probe: np.ndarray, extremes: np.ndarray | None = None
) -> FitCheck:
    """From the observations (n, d), and outputs (groups, draws, d) with their extremes over all."""
    (n, d), draws = y.shape, probe.shape[1]
    random, ordered = np.random.default_rng(0), np.sort(probe, axis=1)
    ranks, order = np.empty((n, d)), np.argsort(group, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
        for k in range(d):
            below, upto = (
                np.searchsorted(ordered[group[rows[0]], :, k], y[rows, k], side)
                for side in ("left", "right")
            )
            # Ties are broken at random, so that a discrete output can be uniform too.
            ranks[rows, k] = (below + random.random(len(rows)) * (upto - below + 1)) / (draws + 1)
    gaps = np.abs(np.sort(ranks, axis=0) - (np.arange(n)[:, None] + 0.5) / n)
    distance = float(gaps.max() + 0.5 / n)
    root = (1 / n + 1 / draws) ** -0.5
    pvalue = min(1.0, d * float(scipy.special.kolmogorov((root + 0.12 + 0.11 / root) * distance)))

    least, most = (ordered[:, 0], ordered[:, -1]) if extremes is None else extremes.swapaxes(0, 1)
    low, high = ordered[:, draws // 10], ordered[:, -1 - draws // 10]

    def margin(tail: np.ndarray) -> np.ndarray:
        # The longer the tail that the draws show, the further the next value may lie.
        with np.errstate(all="ignore"):
            return high - low + tail * np.clip(np.nan_to_num(tail / (high - low)), 1, 20)

    beyond = (y < (least - margin(low - least))[group]) | (y > (most + margin(most - high))[group])
    size = min(_KEPT, draws * len(probe))
    outputs = probe[group[random.integers(n, size=size)], np.arange(size) % draws]
    return FitCheck(distance, pvalue, int(beyond.any(axis=1).sum()), ranks, outputs)
