"""Finite differences of a function on the host, whose output may be rounded or noisy.

With relative noise ε in the output, a forward difference is most accurate at a step that changes the
output by about √ε, and a central one at about ε^(1/3). A parameter's size says little about that
step: a narrow peak may lie at 1.7e9. So every step is checked against the function's response.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]
Map = Callable[[Callable[[int], Any], Sequence[int]], Iterable[Any]]

EXACT = 1e-14  # the relative rounding of output that has all its digits
_FORWARD = math.sqrt(EXACT)  # the relative change that balances that against curvature
_CENTRAL = math.exp(-5)  # likewise for about seven digits. It is not a round number in any base.
# The second step over the first: no period or grid divides both.
_STEP_RATIO = (math.sqrt(5) - 1) / 2
_SATURATED = 0.3  # a curvature beyond this means only that the step is far too long
_COARSE = 5e-5  # rounding over the output's spread, beyond which three points give a poor slope
_SHORT_STEP = 0.05  # a step's effect over the outputs' spread, up to which derivatives may be kept
_STRAIGHT = 1e-3  # the share of that effect which they may miss


class Axis(NamedTuple):
    """One free parameter."""

    place: int  # in the vector
    low: float
    high: float
    scale: float  # a first guess at the distance over which the function is nonlinear


class Smoothness(NamedTuple):
    """What the differences at one point show of a function, which spares calls at the next."""

    rounding: float = EXACT  # relative, as the output's digits show it
    smooth: bool = False  # whether forward differences served for every parameter


class _Probe(NamedTuple):
    """Two steps along one axis. Changes are norms, relative to the largest output."""

    step: float
    slope: np.ndarray
    change: float
    # The two slopes' relative difference, from 0 to 1. The error in `slope` is about its square.
    curvature: float


def axes_of(
    theta: np.ndarray, free: Sequence[int], bounds: tuple | None, inputs: Sequence[np.ndarray]
) -> list[Axis]:
    """A value among inputs that lie far from zero is taken for a position, and gets their scale."""
    ranges = [(a.min(), a.max()) for a in inputs if a.dtype.kind == "f" and a.size]
    axes = []
    for row, place in enumerate(free):
        value = theta[place]
        spans = [b - a for a, b in ranges if abs(value - (a + b) / 2) < b - a]
        low, high = (-np.inf, np.inf) if bounds is None else (side[row] for side in bounds)
        axes.append(Axis(place, float(low), float(high), min([abs(value) or 1.0, *spans])))
    return axes


class Differences:
    """The derivatives of `function` at `theta`, from calls that stay within the bounds.

    `each` maps a function over the parameters, and may do so in parallel.
    """

    def __init__(
        self, function: Function, theta: np.ndarray, axes: list[Axis], each: Map = map
    ) -> None:
        self.function = function
        self.each = each
        self.theta = theta
        self.axes = axes
        output = function(theta)
        self.value = output.astype(np.result_type(output, float))
        self.size = np.abs(self.value).max(initial=0) or 1.0
        self.columns = np.zeros((len(axes), *output.shape), self.value.dtype)
        self.steps = np.zeros(len(axes))
        self.rounding = EXACT  # that the output's digits show
        self.smooth = False  # whether forward differences served for every parameter
        self.coarse = False  # whether the output has so few digits that slopes need many points

    @np.errstate(all="ignore")
    def take(self, last: Smoothness, thorough: bool) -> Differences:
        """Fill `columns`. Forward differences cost a call each, and central ones two or more.

        Unless the function was smooth at the `last` point, one more call checks the forward ones.
        If `thorough`, a parameter that seems to have no effect is tried with longer steps, and
        output of few digits is smoothed over a dozen more.
        """
        if not np.isfinite(self.value).all():
            self.columns[...] = np.nan
            return self
        # A profile holds a parameter by equal bounds.
        rows = remaining = [row for row, axis in enumerate(self.axes) if axis.low < axis.high]
        self.rounding = visible_rounding(self.value) if rows else EXACT
        if self.rounding > last.rounding:
            # The output may be round numbers by chance, as at a start of ones and zeros.
            self.rounding = min(self.rounding, visible_rounding(self.function(self.nearby())))
        if self.rounding == EXACT:
            good = list(itertools.compress(rows, self.each(self._forward, rows)))
            if last.smooth or self._predicts_joint_step(good):
                doubtful = (row for row in rows if row not in good)
                remaining = [row for row in doubtful if thorough or self.columns[row].any()]
        self.smooth = not remaining and bool(self.value.any())
        self.coarse = bool(remaining) and thorough and self._noise > _COARSE * self._spread
        for row, (slope, step) in zip(remaining, self.each(self._careful, remaining), strict=True):
            self.columns[row] = slope
            self.steps[row] = step
        return self

    @np.errstate(all="ignore")
    def resolution(self) -> float:
        """The output's relative noise, as a power of ten.

        Digits do not show rounding that came before a change of units, nor that of the parameters.
        A fourth difference over short steps does (Moré and Wild, 2011).
        """
        if self.smooth or not np.isfinite(self.columns).all() or not self.value.any():
            return self.rounding
        steps = {}
        for row, axis in enumerate(self.axes):
            step = self._feasible(row, self.steps[row] / 2) / 4
            # Whole units in the last place keep the points evenly spaced.
            steps[row] = step - math.fmod(step, np.spacing(self.theta[axis.place]))
        outputs = [self._at({row: i * step for row, step in steps.items()}) for i in range(5)]
        fourth = np.diff(np.array(outputs, self.value.dtype), 4, axis=0)
        noise = self._norm(fourth) / math.sqrt(70) / self._norm(self.value)
        if not 10 * self.rounding < noise < np.inf:
            return self.rounding
        return min(10.0 ** round(math.log10(noise)), 1e-4)

    def nearby(self) -> np.ndarray:
        """A point at which no free parameter is a round number."""
        steps = [_CENTRAL * axis.scale for axis in self.axes]
        return self._moved({row: self._feasible(row, step) for row, step in enumerate(steps)})

    def _at(self, steps: dict[int, float]) -> np.ndarray:
        return self.function(self._moved(steps))

    def _moved(self, steps: dict[int, float]) -> np.ndarray:
        point = self.theta.copy()
        for row, step in steps.items():
            place, low, high, _ = self.axes[row]
            point[place] = min(max(point[place] + step, low), high)
        return point

    def _feasible(self, row: int, step: float) -> float:
        """`step` as it can be taken: exact in floating point, and turned back by a near bound."""
        place, low, high, _ = self.axes[row]
        start = self.theta[place]
        ahead, back = (min(max(start + move, low), high) - start for move in (step, -step))
        return ahead if abs(ahead) >= min(abs(step) / 2, abs(back)) else back

    def _limits(self, row: int, reach: float) -> tuple[float, float]:
        """The shortest and longest step. An offset may need one of `reach` times the output."""
        place, low, high, _ = self.axes[row]
        start = abs(self.theta[place])
        longest = min(max(0.1 * start, 0.1, reach * self.size), high - low)
        return min(16 * np.spacing(start), longest), longest

    def _norm(self, values: np.ndarray) -> float:
        return float(np.linalg.norm(values.ravel() / self.size))

    @property
    def _noise(self) -> float:
        return self.rounding * self._norm(self.value)

    @property
    def _spread(self) -> float:
        """A baseline adds to the rounding, but not to the change that the function can make."""
        return self._norm(self.value - self.value.mean()) or self._norm(self.value) or 1.0

    def _forward(self, row: int) -> bool:
        """Whether a step was found whose change is far from both rounding and curvature."""
        shortest, longest = self._limits(row, _FORWARD)
        step = max(_FORWARD * self.axes[row].scale, shortest)
        for _ in range(4):
            self.steps[row] = step = self._feasible(row, step)
            change = self._at({row: step}) - self.value
            self.columns[row] = change / step
            ratio = np.abs(change).max() / (_FORWARD * self.size)
            if not np.isfinite(ratio):
                step = -step  # the edge of the function's domain
                continue
            if 3e-4 < ratio < 1e2 or (ratio and not self.value.any()):
                return True
            wanted = abs(step) / ratio if ratio else _FORWARD * max(1, self.size)
            wanted = min(max(wanted, shortest), longest)
            if 0.5 < wanted / abs(step) < 2 or (not ratio and wanted < abs(step)):
                break
            step = math.copysign(wanted, step)
        return False

    def _predicts_joint_step(self, rows: list[int]) -> bool:
        """Whether the forward differences predict a step in all parameters at once."""
        if not rows:
            return True
        steps = {row: self._feasible(row, -_STEP_RATIO * self.steps[row]) for row in rows}
        changes = [step * self.columns[row] for row, step in steps.items()]
        miss = self._norm(self._at(steps) - self.value - sum(changes))
        return miss <= 1e-3 * min(map(self._norm, changes))

    def _careful(self, row: int) -> tuple[np.ndarray, float]:
        """The slope and its step, where a forward difference does not serve."""
        best = self._central(row)
        if self.coarse and best.slope.any():
            return self._by_regression(row, best), best.step
        return best.slope, best.step

    def _central(self, row: int) -> _Probe:
        """Search both ways for a step that is long against noise, and short against curvature."""
        shortest, longest = self._limits(row, _CENTRAL)
        spread = self._spread
        rounding = self._noise
        # The ideal `curvature`, which is also the ideal change as a share of the spread.
        target = max(_CENTRAL, (rounding / spread) ** (1 / 3))
        least = rounding / max(1e-3, 4 * target**2)

        def is_acceptable(probe: _Probe) -> bool:
            # Noise that the digits do not show could explain a small, nonlinear change.
            clear = probe.curvature < 1e-3 or probe.change > 1e-3 * spread
            return probe.curvature < min(4 * target, 0.15) and clear and probe.change > least

        def next_step(probe: _Probe, longer: bool) -> float:
            if longer:
                times = target * spread / probe.change if probe.change else np.inf
                return min(probe.step * min(max(times, 3), 100), longest)
            share = 1 / 30 if probe.curvature > _SATURATED else min(target / probe.curvature, 1 / 3)
            return max(probe.step * share, shortest)

        first = self._probe(row, min(max(target * self.axes[row].scale, shortest), longest))
        probes = [first]
        too_short = first.change < max(1e-3 * spread, 10 * rounding / first.curvature)
        for longer in (too_short, not too_short):
            last = first
            for _ in range(12):
                if is_acceptable(last):
                    return last
                step = next_step(last, longer)
                exhausted = not np.isfinite(last.change) if longer else last.change <= rounding
                if exhausted or 0.7 < step / last.step < 1.4:
                    break
                probes.append(self._probe(row, step))
                past_the_best = last.curvature < min(probes[-1].curvature, _SATURATED)
                last = probes[-1]
                # A long step may land near a whole period, and look straight by chance.
                is_telling = longer or last.change < 0.03 * spread
                if past_the_best and is_telling and not is_acceptable(last):
                    break
        moved = [probe for probe in probes if 0 < probe.change < np.inf]
        if not moved:
            return min(probes, key=lambda probe: probe.change)
        noise = min(probe.curvature * probe.change for probe in moved)  # or less
        return min(moved, key=lambda p: p.curvature**2 + max(noise, rounding) / p.change)

    def _by_regression(self, row: int, central: _Probe) -> np.ndarray:
        """The slope of a polynomial through ever longer steps, to one side and the other in turn."""
        start = abs(self.theta[self.axes[row].place])
        shortest, longest = self._limits(row, _CENTRAL)
        changes = {0.0: np.zeros_like(self.value)}
        slope = central.slope
        least = np.inf
        misses = 0
        step = first = max(central.step / 8, shortest)
        while abs(step) < max(longest, start / 2) and misses < 4:
            move = self._feasible(row, step)
            step *= -1.3
            change = self._at({row: move}) - self.value
            if np.isfinite(change).all():
                changes[move] = change
            error, found = _polynomial_slope(changes)
            if error < least:
                slope = found
                least = error
                misses = 0
            elif abs(step) > 8 * first:
                misses += 1
        return slope

    def _probe(self, row: int, step: float) -> _Probe:
        """The slope of the parabola through three points, on one side if a bound is near."""
        start = self.theta[self.axes[row].place]
        moves = [self._feasible(row, step)]
        moves.append(self._feasible(row, -_STEP_RATIO * moves[0]))
        outputs = [self._at({row: move}) for move in moves]
        finite = [np.isfinite(output).all() for output in outputs]
        if finite[0] != finite[1]:
            kept, lost = (0, 1) if finite[0] else (1, 0)
            moves[lost] = (start + _STEP_RATIO * moves[kept]) - start
            outputs[lost] = self._at({row: moves[lost]})
        one, other = ((out - self.value) / move for out, move in zip(outputs, moves, strict=True))
        slope = (one * moves[1] - other * moves[0]) / np.float64(moves[1] - moves[0])
        sizes = self._norm(one * step) + self._norm(other * step)
        if not 0 < sizes < np.inf:
            return _Probe(step, slope, np.inf if sizes else 0.0, 1.0)
        curvature = max(self._norm((one - other) * step) / sizes, EXACT)
        if self.coarse and curvature < _SATURATED:
            # A step over many periods can pass so loose a test by chance, so check a third point.
            move = self._feasible(row, moves[0] / math.sqrt(5))
            miss = self._at({row: move}) - self.value - move * slope
            curvature = curvature if self._norm(miss) < self._norm(move * slope) else 1.0
        return _Probe(step, slope, sizes / 2, curvature)


def _polynomial_slope(values: dict[float, np.ndarray]) -> tuple[float, np.ndarray]:
    """The relative error and the slope at zero, for the degree that leaves the least error."""
    steps = np.array(list(values))
    table = np.array(list(values.values()))
    rows = table.reshape(len(steps), -1)
    reach = np.abs(steps).max()
    slopes, noises = [], []
    for terms in range(2, min(8, len(steps) - 1)):
        powers = np.vander(steps / reach, terms, increasing=True)
        inverse = np.linalg.pinv(powers)
        fitted = inverse @ rows
        residual_sd = np.linalg.norm(rows - powers @ fitted) / math.sqrt(len(steps) - terms)
        slopes.append(fitted[1].reshape(table.shape[1:]))
        noises.append(residual_sd * np.linalg.norm(inverse[1]))
    best = np.inf, table[0]
    for slope, noise, higher in zip(slopes, noises, slopes[2:], strict=False):
        # What two more degrees change along the slope is bias. Noise lies mostly across it.
        size = np.linalg.norm(slope)
        error = math.hypot(noise / size, 3 * abs(np.vdot(slope, higher - slope)) / size**2)
        if error < best[0]:
            best = error, slope / reach
    return best


def still_serve(rows: np.ndarray, step: np.ndarray, before: np.ndarray, now: np.ndarray) -> bool:
    """Whether the derivatives (draws, p, ...) from before a `step` are good after it too.

    The step must be short, and they must foretell its effect on every output closely. That spares
    the differences at the last steps of a search.
    """
    with np.errstate(all="ignore"):
        change = now.astype(rows.dtype) - before
        miss = change - np.tensordot(step, rows, (0, 1))
        size = np.linalg.norm(change, axis=0)
        is_short = size <= _SHORT_STEP * np.sqrt(len(now)) * now.std(axis=0)
        is_straight = np.linalg.norm(miss, axis=0) <= _STRAIGHT * size
    return bool(size.any() and is_short.all() and is_straight.all())


def visible_rounding(output: np.ndarray) -> float:
    """The relative rounding of output that may have passed through float32 or text."""
    # The largest have the most digits, where the number of decimals is fixed.
    sample = np.unique(np.abs(np.real(output[np.isfinite(output)])))[-32:].astype(float).tolist()
    with np.errstate(over="ignore"):
        single = all(float(np.float32(number)) == number for number in sample)
    for digits in range(3, 8 if single else 14):
        if all(float(f"{number:.{digits}g}") == number for number in sample):
            return 10.0**-digits
    return 1e-7 if single else EXACT
