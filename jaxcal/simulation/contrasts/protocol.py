"""How a contrast meets the solver.

A contrast is a plain description. Inside compiled code it is set against one sample and becomes a
`Matcher`. Its `Summary` turns simulated outputs into sums, which add over blocks of draws and over
devices, and the matcher turns those into a risk. Observations with equal conditions form a group,
and everything is laid out by group on the first axis.
"""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.units import check_unitless
from jaxcal.numerics import grid
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace, segment_sum, vmap
from jaxcal.numerics.trees import with_each
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.contrasts.scales import evenly_weighted, for_each_output

Fault = tuple[AnyArray, str]  # whether the data have it, and what to say
Features = Callable[[Array], Any]  # the user's function of one output
Numbers = float | tuple["Numbers", ...]

T = TypeVar("T")

_PILOT_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)


class Caps(NamedTuple):
    """The values beyond which censored data say nothing more. Infinite where there is none."""

    low: AnyArray
    high: AnyArray

    def holds(self, values: AnyArray) -> AnyArray:
        return (values > self.low) & (values < self.high)

    def clip(self, values: AnyArray) -> AnyArray:
        xp = namespace(values, self.low)
        below = xp.where(values >= self.high, self.high, values)
        return xp.where(values <= self.low, self.low, below)


class Sample(NamedTuple):
    y: Array  # (n, d)
    group: Array  # (n,)
    pilot: Array  # (groups, draws, d): a few simulated outputs near the estimate
    m: AnyArray  # draws for each group
    largest_group: int
    conditional: bool
    scalar: bool  # whether the user's outputs are numbers, and not vectors
    resolution: AnyArray = None  # (d,): the steps to which y was rounded, if any
    weights: AnyArray = None  # (n,), with a mean of one; None if they are equal
    caps: Caps | None = None  # (groups, d), which y is within but the pilot is not

    def by_group(self, values: Array) -> AnyArray:
        return segment_sum(values, self.group, len(self.pilot))

    @property
    def counts(self) -> Array:
        """The weight of each group."""
        return self.by_group(self.own_weights)

    @property
    def own_weights(self) -> Array:
        if self.weights is None:
            return namespace(self.y).ones(len(self.y), self.y.dtype)
        return self.weights

    @property
    def size(self) -> AnyArray:
        """The effective number of observations, `(Σw)² / Σw²` (Kish, 1965)."""
        n = len(self.y)
        return n if self.weights is None else n / (self.weights**2).mean()

    def weigh(self, values: Array) -> Array:
        """`values`, with a row for each observation, times the weights."""
        return values if self.weights is None else (values.T * self.weights).T

    def mean(self, values: Array) -> Array:
        return self.weigh(values.astype(self.y.dtype)).mean(axis=0)

    def total(self, losses: Array, weights: Array | None = None) -> Array:
        """Their sum, under these weights or else the sample's own."""
        return self.weigh(losses).sum() if weights is None else weights @ losses

    def sorted(self, values: Array) -> Array:
        """Each column of `values` (n, d) in order, as a sample of equal weights would have it."""
        if self.weights is None:
            return namespace(values).sort(values, axis=0)
        return vmap(evenly_weighted, (1, None))(values, self.weights).T

    @property
    def seen_levels(self) -> tuple[AnyArray, AnyArray]:
        """The levels (d,) between which the quantiles lie inside the caps."""
        if self.caps is None:
            return 0, 1
        low, high = (cap[self.group] for cap in self.caps)
        return self.mean(self.y <= low), self.mean(self.y < high)

    @property
    def seen_share(self) -> AnyArray:
        """The share of the most censored output that lies inside its caps."""
        if self.caps is None:
            return 1
        lowest, highest = self.seen_levels
        return namespace(self.y).maximum((highest - lowest).min(), 1 / len(self.y))


class _Attributes:
    """A pytree of its attributes, so that it can pass from one program to the next."""

    def __init_subclass__(cls) -> None:
        def restored(_: None, children: tuple[dict[str, PyTree]]) -> _Attributes:
            node = object.__new__(cls)
            vars(node).update(*children)
            return node

        jax.tree_util.register_pytree_node(cls, lambda own: ((vars(own),), None), restored)


class Summary(_Attributes, abc.ABC):
    """All that a pass over the draws needs. It holds no data, so its program serves any sample."""

    frames: PyTree  # what `summarise` needs to know of each group
    logarithmic = False  # summaries are logs, and curvature is too rough to differentiate

    @abc.abstractmethod
    def summarise(self, frame: PyTree, outputs: Array, weights: Array) -> Array:
        """One group's summary of outputs (draws, d): a weighted sum, or the log of one."""

    def linearise(
        self, frame: PyTree, outputs: Array, columns: Array, weights: Array
    ) -> tuple[Array, Array]:
        """The summary, and its derivative along each of `columns` (p, draws, d)."""
        summary, along = jax.linearize(lambda y: self.summarise(frame, y, weights), outputs)
        return summary, jax.vmap(along)(columns)

    def parts(self, frame: PyTree, cotangents: Array, outputs: Array) -> Array:
        """`cotangent · summarise(draw)` for each of `cotangents` and each draw: (k, draws)."""
        ones = jnp.ones(len(outputs), outputs.dtype)
        _, pullback = jax.vjp(lambda weights: self.summarise(frame, outputs, weights), ones)
        return jax.vmap(pullback)(cotangents)[0]

    def of_pilot(self, outputs: Array) -> Array:
        """The mean summaries of a few outputs (groups, draws, d)."""
        weights = jnp.full(outputs.shape[1], 1 / outputs.shape[1], outputs.dtype)
        return lax.map(lambda own: self.summarise(own[0], own[1], weights), (self.frames, outputs))


class Binned(Summary):
    """Outputs as masses on one or more grids."""

    cells: int  # along each axis

    @abc.abstractmethod
    def on_grids(self, frame: PyTree, outputs: Array) -> Array:
        """Their positions, in cells: (grids, draws, axes)."""

    def summarise(self, frame: PyTree, outputs: Array, weights: Array) -> Array:
        positions = self.on_grids(frame, outputs)
        return each_grid(lambda own: grid.spread(own, weights, self.cells)[0], positions)

    def linearise(
        self, frame: PyTree, outputs: Array, columns: Array, weights: Array
    ) -> tuple[Array, Array]:
        positions, along = jax.linearize(lambda outputs: self.on_grids(frame, outputs), outputs)
        spread = functools.partial(grid.spread_linearised, weights=weights, cells=self.cells)
        both = each_grid(spread, positions, jax.vmap(along, out_axes=1)(columns))
        return both[:, 0], both[:, 1:].swapaxes(0, 1)

    def parts(self, frame: PyTree, cotangents: Array, outputs: Array) -> Array:
        positions = self.on_grids(frame, outputs)
        return each_grid(grid.interpolate, cotangents.swapaxes(0, 1), positions).sum(axis=0)


def each_grid(function: Callable[..., Array], *arrays: Array) -> Array:
    """Map over the first axis. Most summaries have one grid, which `vmap` would trace twice."""
    if len(arrays[0]) == 1:
        return function(*(array[0] for array in arrays))[None]
    return vmap(function)(*arrays)


class Matcher(_Attributes, abc.ABC):
    """A risk, as a function of the mean summaries of each group's outputs."""

    summary: Summary
    sees_whole_law = False
    is_smooth = False  # whether a part of the draws tells the risk's curvature as well as all do
    takes_numpy = False  # whether the risk and its derivatives take NumPy's arrays

    @abc.abstractmethod
    def risk(self, summaries: Array, weights: Array | None = None) -> Array:
        """The objective, on the scale of a log-likelihood. `weights` replace the sample's own."""

    @abc.abstractmethod
    def rows(self, summaries: Array, change: Array, expected: bool) -> Array:
        """`A @ change`, for `AᵀA` near the Hessian of `risk`; if `expected`, for a right simulator."""

    @abc.abstractmethod
    def mean_risk(self, summaries: Array) -> Array:
        """The mean of Ψ over the observations, in `y`'s own units."""

    def risk_of_pilot(self, outputs: Array) -> Array:
        return self.risk(self.summary.of_pilot(outputs))

    def minimised(self, summaries: Array) -> Array:
        """`risk` for one observation, on the scale of `mean_risk` where the two agree."""
        return self.mean_risk(summaries)

    def through(self, summary: Summary) -> Matcher:
        """This risk, on a summary that first changes the outputs as the observations were changed."""
        self.summary, self.is_smooth = summary, False
        return self

    def all_rows(self, summaries: Array, changes: Array, expected: bool) -> Array:
        return jax.vmap(lambda change: self.rows(summaries, change, expected))(changes)

    def risk_and_slope(self, summaries: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(self.risk)(summaries)

    def curvature_along(self, summaries: Array, changes: Array) -> Array:
        """The risk's Hessian in the summaries, times each of `changes`."""
        return jax.vmap(jax.linearize(jax.grad(self.risk), summaries)[1])(changes)

    def scores(self, summaries: Array, changes: Array, weights: Array) -> Array:
        """The derivatives (changes, n) of the risk's slopes in the weights, up to a constant."""

        def slope(weights: Array, change: Array) -> Array:
            return jax.jvp(lambda at: self.risk(at, weights), (summaries,), (change,))[1]

        return jax.vmap(jax.grad(slope), (None, 0))(weights, changes)

    def transposed_rows(self, summaries: Array, vectors: Array) -> Array:
        """`Aᵀ` times each of `vectors`, for the expected `A` of `rows`."""
        _, pullback = jax.vjp(lambda change: self.rows(summaries, change, True), summaries)
        return jax.vmap(pullback)(vectors)[0]


class FeatureSummary(Summary):
    """A feature of the output, such as its mean, from summaries. Only the summing needs JAX."""

    @abc.abstractmethod
    def estimate(self, frame: PyTree, summary: Array) -> Array:
        """The feature as a vector, smooth in the outputs."""

    def jacobian(self, frame: PyTree, summary: AnyArray) -> AnyArray:
        """The derivatives of `estimate`, with the feature's elements on the first axis."""
        return namespace(summary).eye(len(summary), dtype=summary.dtype)

    def refocus(self, summarise: Callable[[], Array]) -> None:
        """Move the frames to resolve the feature better, if that is worth a pass over the draws."""

    def least_error(self, frame: PyTree, m: AnyArray) -> AnyArray:
        """The feature's error from `m` draws that are spread perfectly evenly."""
        return 0.0

    def exact(self) -> Summary | None:
        """A summary without smoothing, where the smoothing is there only for the gradient."""
        return None


class Builtin(abc.ABC):
    """The base of the contrasts that compare a simulator's output with the data."""

    # Its name in saved files. It must keep each argument of `__init__` as an attribute.
    kind: ClassVar[str | None] = None
    set_by_data = False  # whether, without conditions, `match` uses only the pilot's shape
    reads_tails = True  # whether it depends on how far an output lies beyond a cap

    @property
    def user_features(self) -> Features | None:
        """Any function of the user's that is applied to each output."""
        return None

    @property
    def least_default_m(self) -> int:
        """For a contrast whose bias, and not only its noise, depends on the number of draws."""
        return 0

    @property
    def matches_in_numpy(self) -> bool:
        """Whether `match` takes a sample in NumPy, and so needs nothing compiled."""
        return False

    def record(self) -> dict[str, object]:
        """For saved files. Without a `kind` of its own, a class is code, which is not saved."""
        if vars(type(self)).get("kind") is None:
            return {"kind": "code", "label": repr(self)}
        arguments = inspect.signature(type(self)).parameters
        return {"kind": self.kind, **{name: getattr(self, name) for name in arguments}}

    @abc.abstractmethod
    def match(self, sample: Sample) -> Matcher: ...

    def published_risk(self, sample: Sample) -> Matcher:
        """The matcher whose `mean_risk` is the mean of the published Ψ."""
        return self.match(sample)

    def pilot_levels(self, y: Array) -> Array | None:
        """The levels (count, d) of the quantiles to match first, where a far start has no slope."""
        return for_each_output(_PILOT_LEVELS, y)

    def faults(self, y: AnyArray) -> list[Fault]:
        """What would make the data (n, d), in NumPy or JAX, unfit for this contrast."""
        return []

    def censoring_faults(
        self, y: AnyArray, weights: AnyArray, caps: Caps, conditional: bool
    ) -> list[Fault]:
        """As `faults`, for weighted data within their caps (n, d)."""
        return []

    def check(self, y: np.ndarray) -> None:
        """Raise for data that this contrast cannot use."""
        self.check_shape(*y.shape)
        raise_first(self.faults(y))

    def check_shape(self, n: int, d: int) -> None:  # noqa: B027 (most contrasts take any)
        """Raise if this contrast cannot use `n` observations of `d` outputs."""

    def width(self, d: int) -> int:
        """About how many numbers each draw adds to a summary."""
        return d

    def summary_size(self, n: int, d: int) -> int:
        """About how many numbers one group's summary has."""
        return 32 * self.width(d)

    def block_size(self, n: int) -> int:
        """The number of draws to work on at once: few enough to stay in cache."""
        return 8192


class Quantity(Builtin):
    """A contrast whose best feature can be predicted."""

    @abc.abstractmethod
    def feature_summary(self, sample: Sample) -> FeatureSummary: ...

    @abc.abstractmethod
    def shape(self, output: tuple[int, ...]) -> tuple[int, ...]:
        """The feature's shape, for outputs of the given one."""


def with_code(tree: T, contrast: KeyedCode) -> T:
    """`tree`, ready to pass to a program: with the user's code as it is now, and with its key."""
    return with_each(tree, KeyedCode, lambda _: contrast)


def raise_first(faults: list[Fault]) -> None:
    for found, message in faults:
        if found:
            raise ValueError(message)


def as_numbers(value: object, name: str) -> Numbers:
    """A number or nested sequence as floats in tuples, which can be hashed and compared."""
    check_unitless(value, name)
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a number or a sequence of numbers, not {value!r}."
        ) from None
    if not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold finite numbers, not {value!r}.")
    return float(array) if array.ndim == 0 else tuple(as_numbers(part, name) for part in array)
