"""The seam between the kinds of estimation and everything that is written once for all of them.

A `Problem` holds the data. It gives an `Objective`, which the driver minimises in rounds.
"""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.numerics.trees import Struct, static
from jaxcal.solve import gauss_newton
from jaxcal.solve.local import Accuracy, Linearise, Outcome, Resume, Search


class Effort(Struct):
    """How hard a solve tries.

    Most solves meet no ill-conditioning, broken derivative or stall, and compile and run twice as
    fast without the code for those. Without it, one that does ends with `RETRY_WITH_FALLBACKS`.
    """

    max_steps: AnyArray
    with_fallbacks: bool = static(default=True)
    # Whether a fit's fallbacks include quasi-Newton steps. Without them, it may end as `STALLED`.
    polish: bool = static(default=True)


class Round(NamedTuple):
    """One minimisation."""

    start: Array
    max_steps: AnyArray
    nuisance: PyTree = None  # what it holds fixed: weights, scales, bandwidths
    enough: Array | float = 0.0  # it may stop once the decrement has fallen by this factor
    at_kink: Array | None = None  # spares Gauss–Newton steps that would stall


class Rounds(NamedTuple):
    """The driver's state between two rounds."""

    next: Round  # once finished, its nuisance is the one that belongs to `outcome`
    outcome: Outcome
    done: AnyArray  # how many
    finished: AnyArray
    history: PyTree = None  # whatever else `Objective.refresh` remembers


class Objective(abc.ABC):
    """What a problem minimises. It lives for one trace, so it may hold anything."""

    accuracy: Accuracy
    bounds: Box | None
    blank: PyTree = None  # zeros, shaped like what `linearise` keeps

    @abc.abstractmethod
    def begin(self) -> Round | Rounds:
        """The only round, or the state before the first of several."""

    @abc.abstractmethod
    def linearise(self, nuisance: PyTree) -> Linearise:
        """The function that gives the value, gradient and curvature at a point."""

    @abc.abstractmethod
    def refresh(self, rounds: Rounds, outcome: Outcome) -> Rounds:
        """Estimate the nuisance from the last round's `outcome`, and decide whether to go on."""

    @abc.abstractmethod
    def conclude(self, nuisance: PyTree, outcome: Outcome) -> Solution:
        """The estimate with its covariance."""

    @abc.abstractmethod
    def repeat(self, solution: Solution) -> Round:
        """A round from the problem's start, under the nuisance that `solution` ended with."""

    def resume(self, nuisance: PyTree) -> Resume | None:
        """A faster `linearise`, where what was kept at the last point can give one."""
        return None

    def relax(self, tolerance: float) -> None:
        """Let searches stop within this many standard errors, unless they already stop sooner."""
        self.accuracy = self.accuracy._replace(tolerance=max(self.accuracy.tolerance, tolerance))

    def minimise(self, round_: Round) -> Outcome:
        search = Search(round_.start, self.bounds, round_.max_steps, self.resume(round_.nuisance))
        linearise = self.linearise(round_.nuisance)
        return gauss_newton.minimise(
            linearise, search, self.accuracy, self.blank, round_.enough, round_.at_kink
        )


class Workload(NamedTuple):
    """What a batch must know of its members."""

    footprint: int  # about how many numbers a solve holds at once
    in_cache: int = 1  # how many problems fit a core's cache together: a power of two
    takes_rounds: bool = True  # whether a solve minimises several times
    depends_on_path: bool = False  # whether rounding on the way can change a few of the estimates


class Problem(Protocol):
    """A `Struct`, whose methods are pure JAX."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def model(self) -> Model: ...

    @property
    def start(self) -> AnyArray:
        """All parameters as one vector, the fixed ones included."""

    @property
    def bounds(self) -> Box | None:
        """Lower and upper limits of the free parameters."""

    @property
    def y(self) -> AnyArray:
        """The observations."""

    @property
    def work(self) -> int:
        """About how many numbers one step works out. None of a black box's count."""

    @property
    def workload(self) -> Workload: ...

    def objective(self, effort: Effort) -> Objective: ...

    def resample(self, solution: Solution, key: Array) -> Self:
        """One bootstrap replicate."""


class Restartable(Problem, Protocol):
    """A problem that can judge solutions from several starts."""

    defers_polish: ClassVar[bool]  # whether it heeds `Effort.polish`

    def multistart_criterion(self, solution: Solution) -> Array:
        """A number by which solutions from different starts compare: the least is best.

        Like minus a log-likelihood, it rises by about a half at one standard error.
        """

    def is_exact(self, solution: Solution) -> Array:
        """Whether the objective is as good as zero, so that no other start can do better."""

    def misfits(self, solution: Solution) -> Array:
        """Whether the data hold structure that `solution` misses, and a far start might find."""

    def is_singular_at_start(self) -> Array:
        """Whether the Jacobian has lost rank there."""


class Target(Protocol):
    """Something to predict from an estimate. A pytree."""

    def measure(self, problem: Any, solution: Solution) -> tuple[Array, Array]:
        """Its value and standard error."""


def fast_path(problem: Problem, max_steps: AnyArray) -> Effort:
    """The effort to try first."""
    # Calls to a black box cost more than compiling, and must not be spent twice.
    return Effort(max_steps, with_fallbacks=problem.model.is_black_box)
