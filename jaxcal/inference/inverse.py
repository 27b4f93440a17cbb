"""Inverse prediction: the input behind a new reading, from a fitted curve and its band.

The limits are where the band for new observations crosses the reading, which for a straight line
is Fieller's (1954) interval.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_POINTS = 512  # inside the range, and as many beyond it
_FARTHEST = 1e9  # widths of the range, beyond which a limit counts as infinite


class Band(NamedTuple):
    value: np.ndarray
    stderr: np.ndarray  # that of a reading less the curve
    low: np.ndarray
    high: np.ndarray


BandAt = Callable[[np.ndarray], Band]


class Inverse(NamedTuple):
    """NaN, but for `solutions`, unless a reading has exactly one."""

    value: np.ndarray
    stderr: np.ndarray
    low: np.ndarray
    high: np.ndarray
    slope: np.ndarray  # of the curve at `value`
    solutions: np.ndarray
    reach: tuple[float, float]  # the least and greatest values of the curve in the range


def invert(
    band_at: BandAt, readings: np.ndarray, within: tuple[float, float], known: np.ndarray
) -> Inverse:
    """For a vector of readings. The grid that brackets them is finest near the `known` inputs."""
    grid = _grid(within, known)
    band = band_at(grid)
    solutions, cells = _cells(band.value, readings)
    parts = np.full((5, len(readings)), np.nan)
    found = solutions == 1
    if found.any():
        y, cells = readings[found], cells[found]
        x = _root(lambda x: band_at(x).value, y, grid[cells], grid[cells + 1])
        step = 1e-3 * (grid[cells + 1] - grid[cells])
        before, after = np.maximum(x - step, within[0]), np.minimum(x + step, within[1])
        slope = (band_at(after).value - band_at(before).value) / (after - before)
        mirrored = Band(*np.flip(band, axis=1))
        low = -_limit(lambda x: band_at(-x), -grid[::-1], mirrored, y, -x)
        high = _limit(band_at, grid, band, y, x)
        parts[:, found] = x, band_at(x).stderr / np.abs(slope), low, high, slope
    finite = band.value[np.isfinite(band.value)]
    return Inverse(*parts, solutions, (finite.min(initial=np.inf), finite.max(initial=-np.inf)))  # type: ignore[call-arg]


def _grid(within: tuple[float, float], known: np.ndarray) -> np.ndarray:
    known = np.union1d(known[(within[0] < known) & (known < within[1])], within)
    positions = np.linspace(0, len(known) - 1, _POINTS // 2)
    like_data = np.interp(positions, np.arange(len(known)), known)
    return np.union1d(np.linspace(*within, _POINTS // 2), like_data)


def _cells(curve: np.ndarray, readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often the curve meets each reading, and the sum of the positions of those cells."""
    cells = np.flatnonzero(np.isfinite(curve[:-1] + curve[1:]))
    begins, ends = curve[cells], curve[cells + 1]
    # A cell holds its beginning, and its end only if no other cell follows on.
    is_last = np.diff(cells, append=len(curve)) > 1
    ends = np.where(is_last, ends, np.nextafter(ends, begins))
    lows, highs = np.minimum(begins, ends), np.maximum(begins, ends)
    counts, sums = np.zeros((2, len(readings)), int)
    for edges, side, sign in ((lows, "right", 1), (highs, "left", -1)):
        order = np.argsort(edges)
        passed = np.searchsorted(edges[order], readings, side)  # type: ignore[call-overload]
        counts += sign * passed
        sums += sign * np.concatenate([[0], np.cumsum(cells[order])])[passed]
    return np.where(np.isnan(readings), 0, counts), sums


def _limit(
    band_at: BandAt, grid: np.ndarray, band: Band, readings: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """The first point above each `x` at which the band no longer holds its reading.

    `band` is that on the `grid`.
    """
    first = np.searchsorted(grid, x, "right")
    outside = _first_outside(band, readings, first)
    if (outside == len(grid)).any():
        width = grid[-1] - grid[0]
        beyond = grid[-1] + width * np.geomspace(1e-4, _FARTHEST, _POINTS)
        if grid[-1] < 0:  # a curve in logs or powers of x does much just before zero
            beyond = np.union1d(beyond, grid[-1] * np.geomspace(1 / _FARTHEST, 0.99, _POINTS // 4))
        grid = np.concatenate([grid, beyond])
        band = Band(*np.concatenate([band, band_at(beyond)], axis=1))
        outside = _first_outside(band, readings, first)
    limits, crossed = np.full(len(x), np.inf), outside < len(grid)
    outside, y = outside[crossed], readings[crossed]
    is_below = band.low[outside] > y

    def edge(points: np.ndarray, is_below: np.ndarray) -> np.ndarray:
        band = band_at(points)
        return np.where(is_below, band.low, band.high)

    last_inside = np.maximum(grid[outside - 1], x[crossed])
    limits[crossed] = _root(edge, y, last_inside, grid[outside], is_below)
    return limits


def _first_outside(band: Band, readings: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The first position from `first` on where the band misses the reading, or else its length.

    It skips the longest stretches first, by the extremes of the band over each power of two.
    """
    size = len(band.low)
    lows = [np.append(np.nan_to_num(band.low, nan=-np.inf), -np.inf)]
    highs = [np.append(np.nan_to_num(band.high, nan=np.inf), np.inf)]
    for power in range(size.bit_length() - 1):
        ahead = np.minimum(np.arange(size + 1) + 2**power, size)
        lows.append(np.maximum(lows[-1], lows[-1][ahead]))
        highs.append(np.minimum(highs[-1], highs[-1][ahead]))
    position = first
    for power in reversed(range(len(lows))):
        holds = (lows[power][position] <= readings) & (readings <= highs[power][position])
        position = np.where(holds, np.minimum(position + 2**power, size), position)
    return position


def _root(
    curve: Callable[..., np.ndarray],
    targets: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *more: np.ndarray,
) -> np.ndarray:
    if not len(targets):
        return targets
    # Imported here, since it would add half to the time of importing jaxcal.
    from scipy.optimize import elementwise

    found = elementwise.find_root(
        lambda x, target, *more: curve(x, *more) - target,
        (low, high),
        args=(targets, *more),
        tolerances={"xrtol": 1e-12, "xatol": 1e-10 * np.min(high - low)},
    )
    # Rounding can put a root that lies on a bracket's end just outside it.
    nearer = np.where(np.abs(found.f_bracket[0]) <= np.abs(found.f_bracket[1]), low, high)
    return np.where(found.success, found.x, nearer)
