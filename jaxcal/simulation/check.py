"""Whether a calibrated simulator reproduces the data."""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy

from jaxcal.simulation.resolution import rounded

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
    y: np.ndarray,
    group: np.ndarray,
    probe: np.ndarray,
    extremes: np.ndarray | None = None,
    steps: np.ndarray | None = None,
) -> FitCheck:
    """From the observations (n, d), and outputs (groups, draws, d) with their extremes over all.

    The outputs are compared after rounding to any `steps`, and kept as they are.
    """
    n, d = y.shape
    draws = probe.shape[1]
    random = np.random.default_rng(0)
    ordered = np.sort(probe, axis=1)
    y = y.astype(probe.dtype)  # or a point mass would miss its own ties
    if steps is not None:
        y, ordered, extremes = (rounded(part, steps, y[0]) for part in (y, ordered, extremes))
    ordered = _onto_point_masses(ordered, y)
    ranks = np.empty((n, d))
    order = np.argsort(group, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
        for k in range(d):
            outputs = ordered[group[rows[0]], :, k]
            below = np.searchsorted(outputs, y[rows, k], "left")
            upto = np.searchsorted(outputs, y[rows, k], "right")
            # Ties are broken at random, so that a discrete output can be uniform too.
            shares = _tie_breaks(y[rows, k], random)
            ranks[rows, k] = (below + shares * (upto - below + 1)) / (draws + 1)
    gaps = np.abs(np.sort(ranks, axis=0) - (np.arange(n)[:, None] + 0.5) / n)
    distance = float(gaps.max() + 0.5 / n)
    # Kolmogorov's law for two samples, with the corrections of Stephens (1970) and Bonferroni.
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


def _tie_breaks(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Uniforms that are spread evenly among equal values, so that they add no misfit by chance."""
    uniforms = random.random(len(values))
    if len(np.unique(values)) == len(values):
        return uniforms
    order = np.lexsort((random.random(len(values)), values))
    first, end = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (np.argsort(order) - first + uniforms) / (end - first)


def _onto_point_masses(ordered: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The sorted outputs, with each point mass moved onto any of the data's that is within error.

    Where a parameter sets its place, as that of a cap, the estimate is never exact. The least miss
    would open a gap of the whole mass between the distribution functions.
    """
    ordered = ordered.copy()
    for column, outputs in zip(y.T, np.moveaxis(ordered, -1, 0), strict=True):
        values, counts = np.unique(column, return_counts=True)
        masses = values[counts > max(1, 0.01 * len(y))]
        if not len(masses):
            continue
        tied = np.pad(np.diff(outputs) == 0, ((0, 0), (1, 1)))
        tied = tied[:, 1:] | tied[:, :-1]
        nearest = masses[np.searchsorted((masses[1:] + masses[:-1]) / 2, outputs)]
        median = outputs[:, [outputs.shape[1] // 2]]
        reach = 2 * np.abs(outputs - median).mean(axis=1, keepdims=True)
        moved = tied & (np.abs(nearest - outputs) < reach / np.sqrt(len(y)))
        outputs[:] = np.sort(np.where(moved, nearest, outputs))
    return ordered
