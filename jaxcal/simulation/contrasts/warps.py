"""Increasing maps that put outputs on the scale where their densities are compared.

Each holds arrays (groups, d, ...). One group's part of it takes outputs (draws, d). All of it
works in NumPy too.
"""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.numerics.elementary import asinh
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import cummax, in_numpy, namespace, special

_REACH = 1e6  # in the last knot's scale: the map is level from there on
_WIDEST_GAP = 4.0  # the most that a gap in the sample adds to the map's rise
_MOST_PIECES = 12  # between quantiles; each costs every draw a comparison
_FEWEST = 12  # values beside a point mass that it takes to tell their shape
_FEWEST_APART = 5  # values below a gap that count as a mode
_LEAST_LOG_GAP = 1.5


class Linear(NamedTuple):
    centre: Array
    scale: Array

    def __call__(self, y: Array) -> Array:
        return (y - self.centre) / self.scale


class Asinh(NamedTuple):
    """Linear near the centre, with the tails drawn in."""

    centre: Array
    scale: Array

    def __call__(self, y: Array) -> Array:
        return 2 * asinh(Linear(*self)(y) / 2)


class Spline(NamedTuple):
    """Rational quadratic pieces, which rise for any positive slopes (Gregory and Delbourgo, 1982)."""

    left: Array
    right: Array
    base: Array  # the value at `left`
    rise: Array
    left_slope: Array  # as a multiple of the piece's mean slope
    right_slope: Array

    def __call__(self, y: Array) -> Array:
        return _value_and_slope(self, y)[0] if in_numpy((self, y)) else _spline(self, y)

    @property
    def scale(self) -> Array:
        """The inverse slope at the middle knot."""
        middle = Spline(*(part[..., part.shape[-1] // 2] for part in self))
        return (middle.right - middle.left) / (middle.rise * middle.left_slope)


Warp = Linear | Asinh | Spline


def by_group(warp: Warp, y: Array, group: Array) -> Array:
    """Each observation, through the map of its own group."""

    def one(y: Array, group: Array | int) -> Array:
        return jax.tree.map(lambda part: part[group], warp)(y)

    if len(warp[0]) == 1:
        return one(y, 0)
    if in_numpy((warp, y)):
        return one(y, group)
    return lax.map(lambda row: one(*row), (y, group), batch_size=2**14)


@jax.custom_jvp
def _spline(spline: Spline, y: Array) -> Array:
    return _value_and_slope(spline, y)[0]


@_spline.defjvp
def _spline_jvp(
    primals: tuple[Spline, Array], tangents: tuple[Spline, Array]
) -> tuple[Array, Array]:
    # As one array they are worked out together. XLA would otherwise choose each piece twice.
    both = lax.optimization_barrier(lax.complex(*_value_and_slope(*primals)))
    return both.real, both.imag * tangents[1]


def _value_and_slope(spline: Spline, y: Array) -> tuple[Array, Array]:
    if not in_numpy((spline, y)):
        return _by_choices(spline, y)
    number = np.sum(y[..., None] >= spline.left[..., 1:], axis=-1)
    first = np.arange(0, spline.left.size, spline.left.shape[-1]).reshape(spline.left.shape[:-1])
    return _in_piece(spline, Spline(*(part.take(first + number) for part in spline)), y)


@jax.jit  # a calibration traces it some ten times
def _by_choices(spline: Spline, y: Array) -> tuple[Array, Array]:
    # A chain of choices vectorises, and a lookup does not.
    table = jnp.stack(spline)
    table = jnp.expand_dims(table, range(1, y.ndim - spline.left.ndim + 2))
    chosen = table[..., 0]
    for k in range(1, table.shape[-1]):
        chosen = jnp.where(y >= spline.left[..., k], table[..., k], chosen)
    return _in_piece(spline, Spline(*chosen), y)


def _in_piece(spline: Spline, piece: Spline, y: Array) -> tuple[Array, Array]:
    y = namespace(y, piece.left).clip(y, spline.left[..., 0], spline.right[..., -1])
    inverse = 1 / (piece.right - piece.left)
    u = (y - piece.left) * inverse
    v = (piece.right - y) * inverse
    below = u * (u + piece.left_slope * v)
    share = 1 / (below + v * (v + piece.right_slope * u))
    slope = piece.left_slope * v**2 + 2 * u * v + piece.right_slope * u**2
    return piece.base + piece.rise * below * share, piece.rise * inverse * (slope * share) * share


def through_quantiles(ordered: Array, n: int, m: Array, finest: Array, spread: Array) -> Spline:
    """The map from a sorted vector's quantiles to about their normal scores.

    One bandwidth then suits the whole sample, and suits `y` as it does `log y`.

    Args:
        ordered: The sample.
        n: The number of observations that will be compared on this scale.
        m: The number of draws.
        finest: The least scale, which is the inverse of the map's slope.
        spread: The scale of a sample that has too few distinct values to tell its own.
    """
    xp = namespace(ordered)
    logs = xp.log(xp.maximum(ordered, xp.finfo(ordered.dtype).tiny))
    logged = (ordered[0] > finest) & needs_logs(ordered)
    if in_numpy(logged) and not logged:
        return _through_spacings(ordered, n, m, finest, spread)
    of_logs = logs, finest / ordered[-1], logs.std()
    ordered, finest, spread = select(logged, of_logs, (ordered, finest, spread))
    spline = _through_spacings(ordered, n, m, finest, spread)
    return select(logged, _after_log(spline, logs[0], logs[-1]), spline)


def needs_logs(ordered: Array) -> Array:
    """Whether a sorted vector has a mode so many decades away that y itself shows it as a point."""
    xp = namespace(ordered)
    if len(ordered) < 4 * _FEWEST_APART:
        return xp.bool_(False)
    logs = xp.log(xp.maximum(ordered, xp.finfo(ordered.dtype).tiny))
    return (ordered[0] > 0) & (_has_low_gap(logs) | _outruns_lognormal(logs))


def _has_low_gap(logs: Array) -> Array:
    """Whether some of the lower half lie far below the rest, beyond what chance explains.

    In a tail that falls as a power, each spacing of the logs times its rank is exponential.
    """
    xp = namespace(logs)
    size = len(logs)
    gaps = xp.diff(logs[_FEWEST_APART - 1 : size // 2 + 1])
    ranks = _FEWEST_APART + np.arange(len(gaps), dtype=logs.dtype)
    mean = xp.minimum(logs[size // 2] - logs[size // 4], _LEAST_LOG_GAP) / math.log(2)
    return ((gaps > _LEAST_LOG_GAP) & (ranks * gaps > (math.log(size) + 8) * mean)).any()


def _outruns_lognormal(logs: Array) -> Array:
    """Whether a sample of many decades has a tail that is clearly longer than a lognormal's."""
    xp = namespace(logs)
    size = len(logs)
    centre, scale = logs[size // 2], (logs[-1 - size // 4] - logs[size // 4]) / 1.349
    low, high = logs[_FEWEST_APART - 1], logs[-_FEWEST_APART]
    # Downwards it must end in a cluster. A mere power of y is an edge: see `_limit_slopes`.
    reach = xp.maximum(xp.where(low - logs[0] < scale / 2, centre - low, 0), high - centre)
    usual = -NormalDist().inv_cdf(_FEWEST_APART / size)
    chance = 0.4 + 13 / math.sqrt(size)  # over four standard deviations of `reach / scale`
    is_wide = logs[-1 - size // 10] - logs[size // 10] > math.log(100)
    return is_wide & (reach > (usual + chance) * scale)


def _after_log(spline: Spline, low: Array, high: Array) -> Spline:
    """About `spline(log y)` for logs from `low` to `high`, in as many pieces, so at no more cost."""
    xp = namespace(low)
    shares = np.linspace(0, 1, 256, dtype=low.dtype)
    margin = xp.minimum((high - low) / 20, 2)  # outputs reach a little beyond the sample
    logs = low - margin + (high - low + 2 * margin) * shares
    values = spline(logs)
    # No piece may span much of the rise, or many decades.
    progress = (shares + (values - values[0]) / (values[-1] - values[0])) / 2
    even = np.linspace(0, 1, len(spline.left) - 1, dtype=low.dtype)
    logs = xp.interp(even, progress, logs)
    values, slopes = _value_and_slope(spline, logs)
    knots = xp.exp(logs)
    return _with_tails(knots, knots / slopes, xp.diff(values), xp.ones(2, low.dtype))


def _through_spacings(ordered: Array, n: int, m: Array, finest: Array, spread: Array) -> Spline:
    xp = namespace(ordered)
    knots, step, counts, usual = _quantiles(ordered, n, m, spread)
    lengths, middle = xp.diff(knots), len(knots) // 2
    logs = xp.log(xp.maximum(lengths / step, finest))
    logs = _shrunk_spacings(logs, counts, xp.log(xp.maximum(usual, finest)))
    logs = xp.maximum(logs, xp.log(finest))
    growth = _steady_growth(logs, step)
    logs = _limit_slopes(logs, counts, growth, step, n, m)
    at_knots = _at_knots(logs)

    # The scores are drawn in, so that sparse tails get a wider kernel.
    scores = _from_middle(lengths / xp.exp(logs))
    scales = xp.exp(at_knots) * xp.hypot(1, scores / 2)
    # A piece that is coarser than both its ends holds a gap, which ranks alone would close.
    gaps = xp.clip(0.7 * (2 * logs - at_knots[1:] - at_knots[:-1]) - 0.2, 0, _WIDEST_GAP)
    rises = xp.diff(2 * asinh(scores / 2)) + gaps

    # The map is nowhere flatter than an asinh, which keeps outliers apart and resolves a small mode.
    rates = 0.5 + 1.5 * growth
    rate = xp.where(knots > knots[middle], rates[1], rates[0])
    unit = xp.exp((logs[middle - 1] + logs[middle]) / 2)
    places = rate * (knots - knots[middle]) / unit
    rises = xp.maximum(rises, xp.diff(asinh(places) / rate))
    scales = xp.minimum(scales, unit * xp.hypot(1, places))
    return _with_tails(knots, scales, rises, 2 / rates + 0.3)


def _quantiles(ordered: Array, n: int, m: Array, spread: Array) -> tuple[Array, ...]:
    """Quantiles at even normal scores, the scores' step, the counts between, and IQR / 1.349."""
    xp = namespace(ordered)
    ranks = _ranks(ordered)
    count = ranks[-1] + 1
    # Enough observations and draws must lie beyond the outermost quantile to tell where it is.
    share = count / len(ordered)
    level = xp.maximum(0.3 / xp.sqrt(n * share), 20 / (m * share))
    level = xp.minimum(xp.maximum(level, 2.5 / count), 0.2)
    doublings = round(math.log2(min(len(ordered), n)))
    pieces = min(max(2 * doublings - 6, 4), _MOST_PIECES)
    lowest = math.sqrt(2) * special(level).erfinv(2 * level - 1)
    scores = lowest * np.linspace(1, -1, pieces + 1, dtype=ordered.dtype)
    levels = (1 + special(scores).erf(scores / math.sqrt(2))) / 2
    found = xp.interp(xp.append(levels, xp.array([0.25, 0.75])) * ranks[-1], ranks, ordered)
    enough = count > min(_FEWEST, len(ordered) / 2)
    knots = xp.where(enough, found[:-2], ordered[len(ordered) // 2] + spread * scores)
    usual = xp.where(enough, (found[-1] - found[-2]) / 1.349, spread)
    return knots, scores[1] - scores[0], count * xp.diff(levels), usual


def _ranks(ordered: Array) -> Array:
    """Mid-ranks from zero, in which a point mass counts for little more than its neighbours."""
    xp = namespace(ordered)
    places = xp.arange(len(ordered))
    differs = ordered[1:] > ordered[:-1]
    first = cummax(xp.where(xp.append(True, differs), places, 0))
    last = -cummax(-xp.where(xp.append(differs, True), places, len(ordered))[::-1])[::-1]
    ties = (last - first + 1).astype(ordered.dtype)
    steps = xp.minimum((ties[1:] + ties[:-1]) / 2, xp.minimum(ties[1:], ties[:-1]) ** 2)
    return xp.cumsum(xp.append(0, xp.where(differs, steps, 0)))


def _shrunk_spacings(logs: Array, counts: Array, usual: Array) -> Array:
    """The logs of the spacings, shrunk to a line, and then to `usual`, as far as chance explains them.

    A map that follows a small sample's own noise biases spreads downwards. But spacings that
    differ tenfold and more are kept, since a line would miss them by more than their noise.
    """
    xp = namespace(logs)
    places = np.linspace(-1, 1, len(logs), dtype=logs.dtype)
    mean = counts @ logs / counts.sum()
    line = mean + places * (counts @ (places * logs)) / (counts @ places**2)
    chi_square = xp.mean(counts * (logs - line) ** 2)
    kept = xp.maximum(1 - 3 / chi_square, (xp.abs(logs - mean) - 2 / xp.sqrt(counts)).max() - 1)
    kept = xp.minimum(kept, counts.min() - 1.5)  # a spacing of one or two values may be anything
    shrunk = line + xp.clip(kept, 0, 1) * (logs - line)
    evidence = counts @ (logs - mean) ** 2 / (len(logs) + 9) - 1  # positive at about the 1% level
    return usual + xp.clip(evidence, 0, 1) * (shrunk - usual)


def _at_knots(logs: Array) -> Array:
    """From the log scale of each piece, that at each knot: the finer of its two sides'."""
    xp = namespace(logs)
    growth = xp.pad(xp.diff(logs), 1, mode="reflect")
    # Within a piece the scale changes as it does towards the gentler neighbour, if both agree.
    before, after = growth[:-1], growth[1:]
    limited_slope = xp.clip(0, xp.minimum(before, after), xp.maximum(before, after)) / 2
    at_left, at_right = logs - limited_slope, logs + limited_slope
    return xp.minimum(xp.append(at_left, xp.inf), xp.append(xp.inf, at_right))


def _steady_growth(logs: Array, step: Array) -> Array:
    """How fast the log scale keeps growing with the score, downwards and upwards.

    Upwards it is σ for a lognormal. A gap, which lengthens one piece alone, does not count.
    """
    xp = namespace(logs)
    growth, middle = xp.diff(logs) / step, len(logs) // 2
    count = middle // 2
    below, above = growth[middle - 1 - count : middle - 1], growth[middle : middle + count]
    downward = -xp.minimum(below.max(), above.max())
    upward = xp.maximum(below.min(), above.min())
    return xp.maximum(xp.stack([downward, upward]), 0)


def _limit_slopes(
    logs: Array, counts: Array, growth: Array, step: Array, n: int, m: Array
) -> Array:
    """The log scales, raised where quantiles crowd at an edge of the density, or by chance.

    The noise of the draws that cross a place grows with the square of the map's slope there, and
    would hide the parameters. At an edge, that slope would be as exp(score² / 2).
    """
    xp = namespace(logs)
    half = len(logs) // 2
    outwards = xp.stack([logs[:half][::-1], logs[half:]])
    scores = step * (np.arange(half, dtype=logs.dtype) + 0.5)
    affordable = xp.maximum(0.9 + xp.log(m / 1e4) / 2 - 0.3 * math.log(n / 1000), 0.4)
    excess = xp.diff(xp.maximum(scores**2 / 2, affordable))
    raised = outwards[:, 1:] + xp.cumsum(xp.clip(-xp.diff(outwards), 0, excess), axis=1)

    # A piece of few values may be much finer than those within it only as the trend has it.
    pieces, finest = [outwards[:, 0]], outwards[:, 0]
    for own, count in zip(raised.T, counts[half + 1 :], strict=True):
        pieces.append(xp.maximum(own, finest - growth[::-1] * step - count / 10))
        finest = xp.minimum(finest, pieces[-1])
    below, above = xp.stack(pieces, axis=1)
    return xp.concatenate([below[::-1], above])


def _from_middle(rises: Array) -> Array:
    """The value at each knot, with zero at the middle one."""
    xp = namespace(rises)
    values = xp.cumsum(xp.append(0, rises))
    return values - values[len(values) // 2]


def _with_tails(knots: Array, scales: Array, rises: Array, tails: Array) -> Spline:
    """The spline with these inverse slopes at its knots, which levels off after rising by `tails`."""
    xp = namespace(knots)
    first, last = knots[:1] - _REACH * scales[:1], knots[-1:] + _REACH * scales[-1:]
    edges = xp.concatenate([first, knots, last])
    rises = xp.concatenate([tails[:1], rises, tails[1:]])
    slopes = xp.pad(1 / scales, 1)
    secants = xp.diff(edges) / xp.where(rises > 0, rises, 1)
    bases = _from_middle(rises)[:-1]
    return Spline(edges[:-1], edges[1:], bases, rises, slopes[:-1] * secants, slopes[1:] * secants)
