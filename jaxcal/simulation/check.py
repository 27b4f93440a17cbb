"""Whether a calibrated simulator reproduces the data."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy

from jaxcal.simulation.contrasts.protocol import Caps
from jaxcal.simulation.resolution import rounded
from jaxcal.simulation.sampling.design import SIMPLE, Sampling, representative_rows

_KEPT = 2**14
_LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])  # at which a distribution function's noise is taken
_TAIL = 0.005  # at which Student's t widens the test

_Groups = dict[int, np.ndarray]  # the rows of each


@dataclasses.dataclass(frozen=True, eq=False)
class FitCheck:
    """How well the calibrated simulator reproduces the distribution of the data.

    Attributes:
        distance: The largest gap between the two distribution functions, over all outputs.
        pvalue: Kolmogorov's test of that gap. It is too large, since the simulator was fitted to
            these data, so a small value is firm evidence of a misfit.
        out_of_reach: How many observations lie far beyond anything that the simulator produces.
        ranks: For each observation and output, the share of simulated values below it, under its
            own conditions. A censored one gets a random share beyond its limit. With any weights,
            they are uniform if the simulator is right.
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
    sampling: Sampling = SIMPLE,
    caps: Caps | None = None,
) -> FitCheck:
    """From the observations (n, d), and outputs (groups, draws, d) with their extremes over all.

    The outputs are compared after rounding to any `steps`, and kept as they are.
    """
    n, d = y.shape
    draws = probe.shape[1]
    random = np.random.default_rng(0)
    y = recorded = y.astype(probe.dtype)  # or a point mass would miss its own ties
    ordered = unrounded = np.sort(probe, axis=1)
    exact = sampling.is_exact(y)
    if steps is not None:
        origin = y[exact.argmax(axis=0), np.arange(d)]
        y, ordered = rounded(y, steps, origin), rounded(ordered, steps, origin)
        extremes = None if extremes is None else rounded(extremes, steps, origin)
        caps = caps and Caps(*(rounded(cap, steps, origin) for cap in caps))
    ordered = _onto_point_masses(ordered, y, exact)
    groups = _by_group(group)

    if caps is None:
        spans = _spans(ordered, y, groups)
    else:
        spans = _within_caps(_spans(ordered, caps.clip(y), groups), y, sampling, caps)
        spans = _beyond_limits(spans, _spans(unrounded, recorded, groups), y, sampling, caps)
    ranks = _ranks(spans, groups, random)
    distance = max(_distance(column, sampling.weights) for column in ranks.T)
    # Kolmogorov's law for two samples, with the corrections of Stephens (1970) and Bonferroni.
    root = (1 / effective_size(ranks, sampling) + 1 / draws) ** -0.5
    pvalue = min(1.0, d * float(scipy.special.kolmogorov((root + 0.12 + 0.11 / root) * distance)))

    least, most = _reach(ordered, extremes)
    left, right = sampling.masks(y)
    beyond = ((y < least[group]) & ~right) | ((y > most[group]) & ~left)
    size = min(_KEPT, draws * len(probe))
    rows = random.integers(n, size=size)
    if sampling.weights is not None:
        rows = representative_rows(sampling.weights, n)[rows]
    outputs = probe[group[rows], np.arange(size) % draws]
    return FitCheck(distance, pvalue, int(beyond.any(axis=1).sum()), ranks, outputs)


class _Spans(NamedTuple):
    """For each observation (n, d), the outputs that it may stand for, by their places in order."""

    first: np.ndarray
    end: np.ndarray
    ties: np.ndarray  # equal for the observations that share their span evenly
    draws: int


def _by_group(group: np.ndarray) -> _Groups:
    order = np.argsort(group, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(group[order])) + 1)
    return {group[rows[0]]: rows for rows in parts}


def _spans(ordered: np.ndarray, y: np.ndarray, groups: _Groups) -> _Spans:
    first, end = np.empty((2, *y.shape), int)
    for number, rows in groups.items():
        for k, outputs in enumerate(ordered[number].T):
            first[rows, k] = np.searchsorted(outputs, y[rows, k], "left")
            end[rows, k] = np.searchsorted(outputs, y[rows, k], "right")
    return _Spans(first, end, y, ordered.shape[1])


def _within_caps(spans: _Spans, y: np.ndarray, sampling: Sampling, caps: Caps) -> _Spans:
    """A value that is censored, or reaches a cap, may be any output on that side."""
    left, right = sampling.masks(y)
    lower = left | ((y <= caps.low) & ~right)
    upper = right | ((y >= caps.high) & ~left)
    ties = np.select([lower, upper], [-np.inf, np.inf], y)
    first, end = np.where(lower, 0, spans.first), np.where(upper, spans.draws, spans.end)
    return _Spans(first, end, ties, spans.draws)


def _beyond_limits(
    spans: _Spans, unrounded: _Spans, y: np.ndarray, sampling: Sampling, caps: Caps
) -> _Spans:
    """Inside the caps, a limit is exact even where values are rounded, and is itself left out."""
    left, right = sampling.masks(y)
    first = np.where(right & (y < caps.high), unrounded.end, spans.first)
    end = np.where(left & (y > caps.low), unrounded.first, spans.end)
    return spans._replace(first=first, end=end)


def _ranks(spans: _Spans, groups: _Groups, random: np.random.Generator) -> np.ndarray:
    """A random place in each span, so that discrete and censored values can be uniform too."""
    shares = np.empty(spans.ties.shape)
    for rows in groups.values():
        for k, ties in enumerate(spans.ties[rows].T):
            shares[rows, k] = _tie_breaks(ties, random)
    return (spans.first + shares * (spans.end - spans.first + 1)) / (spans.draws + 1)


def _distance(ranks: np.ndarray, weights: np.ndarray | None) -> float:
    """The largest gap between the ranks' distribution function and the uniform one."""
    if weights is None:
        shares = np.full(len(ranks), 1 / len(ranks))
    else:
        shares = weights[np.argsort(ranks)] / weights.sum()
    gaps = np.cumsum(shares) - np.sort(ranks)
    return float(max(gaps.max(), (shares - gaps).max()))


def effective_size(ranks: np.ndarray, sampling: Sampling) -> float:
    """The number of independent, equal observations whose distribution function is as noisy."""
    n = len(ranks)
    if sampling.is_simple:
        return n
    weights = np.ones(n) if sampling.weights is None else sampling.weights
    weights = weights / weights.sum()
    size = float(n)
    for below in (ranks.T[:, None] < _LEVELS[:, None]).reshape(-1, n):
        variance, dof = sampling.variance((weights * (below - weights @ below))[None], 1)
        # The variance is an estimate, so its own noise widens the test as it would a t test.
        widening = scipy.special.stdtrit(max(dof, 1), _TAIL) / scipy.special.ndtri(_TAIL)
        size = min(size, 0.25 / max(variance[0, 0] * widening**2, 0.25 / n))
    return size


def _reach(ordered: np.ndarray, extremes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """For each group, the values beyond which the simulator cannot be expected to go."""
    draws = ordered.shape[1]
    least, most = (ordered[:, 0], ordered[:, -1]) if extremes is None else extremes.swapaxes(0, 1)
    low, high = ordered[:, draws // 10], ordered[:, -1 - draws // 10]

    def margin(tail: np.ndarray) -> np.ndarray:
        # The longer the tail that the draws show, the further the next value may lie.
        with np.errstate(all="ignore"):
            return high - low + tail * np.clip(np.nan_to_num(tail / (high - low)), 1, 20)

    return least - margin(low - least), most + margin(most - high)


def _tie_breaks(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Uniforms that are spread evenly among equal values, so that they add no misfit by chance."""
    uniforms = random.random(len(values))
    if len(np.unique(values)) == len(values):
        return uniforms
    order = np.lexsort((random.random(len(values)), values))
    first, end = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (np.argsort(order) - first + uniforms) / (end - first)


def _onto_point_masses(ordered: np.ndarray, y: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The sorted outputs, with each point mass moved onto any of the data's that is within error.

    Where a parameter sets its place, as that of a cap, the estimate is never exact. The least miss
    would open a gap of the whole mass between the distribution functions.
    """
    ordered = ordered.copy()
    for column, rows, outputs in zip(y.T, exact.T, np.moveaxis(ordered, -1, 0), strict=True):
        values, counts = np.unique(column[rows], return_counts=True)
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
