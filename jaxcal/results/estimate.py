"""What fits and calibrations share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcal.core.arrays import check_choice, read_only
from jaxcal.core.model import in_use
from jaxcal.core.parameters import Parameters, first_names
from jaxcal.core.solution import Solution, degrees_of_freedom, standard_errors
from jaxcal.core.status import ConvergenceError, IdentifiabilityWarning, Status, warn
from jaxcal.inference import targets
from jaxcal.inference.bootstrap import Bootstrap, replicate, studentised_interval, widen_at_bounds
from jaxcal.inference.profile import profile_curves, profile_interval
from jaxcal.inference.wald import check_level, covariance, critical_value, inside, wald_interval
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.prediction import Prediction, prediction
from jaxcal.results.presentation import Presentable
from jaxcal.runtime.fingerprint import absent
from jaxcal.runtime.programs import run
from jaxcal.solve.problem import Problem, Target
from jaxcal.storage.code import own_start
from jaxcal.views.tables import LEVEL, Column, Table, measured, notes_column

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solved(Presentable):
    """One solution, or a batch of them on the first axis."""

    _problem: Problem
    _solution: Solution
    _max_steps: int

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters' names, in the order of `start`."""
        return self._parameters.names

    @property
    def theta(self) -> PyTree:
        """The estimate, shaped like `start`."""
        return self._unpacked(self._theta)

    @property
    def stderr(self) -> PyTree:
        """Standard errors, shaped like `start`: 0 if fixed, infinite if not determined."""
        return self._unpacked(self._stderr)

    @cached_property
    def cov(self) -> np.ndarray:
        """The covariance of the estimate, in the order of `names`."""
        widen = self._parameters.widen
        return self._shaped(widen(widen(covariance(self._solution)).swapaxes(-1, -2)))

    @cached_property
    def corr(self) -> np.ndarray:
        """The correlations of the estimate. A fixed parameter has none with the others."""
        spread = self._shaped(np.where(self._stderr == 0, 1, self._stderr))
        with np.errstate(invalid="ignore"):
            corr = self.cov / spread[..., None] / spread[..., None, :]
        return read_only(np.where(np.eye(len(self.names), dtype=bool), 1.0, corr))

    @property
    def at_bound(self) -> PyTree:
        """Whether each parameter ended on one of its bounds, shaped like `start`."""
        return self._unpacked(self._at_bound)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """As the user reads them. A batch keeps its members on one axis, but may show several."""
        return read_only(values)

    def _unpacked(self, vector: np.ndarray) -> PyTree:
        return self._parameters.unpack(self._shaped(vector))

    @property
    def _parameters(self) -> Parameters:
        return self._problem.model.parameters

    @property
    def _start(self) -> np.ndarray:
        return self._problem.start

    @cached_property
    def _theta(self) -> np.ndarray:
        (theta,) = inside(self._problem.bounds, self._solution.theta)
        return read_only(self._parameters.widen(theta, self._start))

    @cached_property
    def _stderr(self) -> np.ndarray:
        return read_only(self._parameters.widen(self._free_stderr))

    @property
    def _free_stderr(self) -> np.ndarray:
        return standard_errors(self._solution)

    @cached_property
    def _at_bound(self) -> np.ndarray:
        theta = self._solution.theta
        limits = np.array(self._problem.bounds or (-np.inf, np.inf), self._problem.model.dtype)
        return read_only(self._parameters.widen((theta <= limits[0]) | (theta >= limits[1]), False))

    def _wald(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        solution, errors = self._solution, self._problem.model.free_part(self._stderr)
        return wald_interval(solution.theta, errors, level, degrees_of_freedom(solution))

    def _widened(self, limits: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Limits for all parameters, inside the bounds, from those of the free ones."""
        low, high = inside(self._problem.bounds, *limits)
        return self._parameters.widen(low, self._start), self._parameters.widen(high, self._start)

    def _function(self) -> Callable[..., Any]:
        self._attach_pickled_code()
        function = self._problem.model.function
        if function is None:
            raise absent("the model")
        return function

    def _in_use(self) -> contextlib.AbstractContextManager[None]:
        """The context for one job with the model."""
        return in_use(self._function())

    def _code(self) -> dict[str, Any]:
        return {"start": own_start(self._parameters), "model": self._problem.model.function}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate(Solved):
    """An estimate with its uncertainty: the base of `Fit` and `Calibration`."""

    @property
    def status(self) -> Status:
        """How the solver ended. Its `message` gives advice."""
        return Status(int(self._solution.status))

    @property
    def converged(self) -> bool:
        """Whether the solver reached a stationary point."""
        return int(self._solution.status) == Status.CONVERGED

    @property
    def steps(self) -> int:
        """The number of steps that the solver tried."""
        return int(self._solution.steps)

    def interval(
        self,
        level: float = 0.95,
        method: str = "wald",
        *,
        replications: int = 1000,
        seed: int = 0,
        progress: bool | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Confidence intervals `(low, high)`, each shaped like `start`, inside the bounds.

        Args:
            level: The share of such intervals that should hold the truth.
            method: `"wald"` is the estimate ± t × its error. `"profile"` follows the objective,
                so it may be lopsided or infinite. `"bootstrap"` is studentised.
            replications: The number of bootstrap refits.
            seed: Seeds the bootstrap.
            progress: Whether to show a bar; by default, after two seconds.
        """
        check_choice(method, "method", ("wald", "profile", "bootstrap"))
        check_level(level)
        solution = self._solution
        if method == "wald":
            limits = self._wald(level)
        elif method == "profile":
            with self._in_use():
                problem = self._problem_to_profile()
                limits = profile_interval(problem, solution, self._max_steps, level)
        else:
            refits = self._replicate(None, Bootstrap(replications, seed, progress))
            limits = studentised_interval(solution.theta, standard_errors(solution), *refits, level)
            wald = self._wald(level)
            limits = widen_at_bounds(limits, wald, refits[0], self._problem.bounds, level)
        low, high = self._widened(limits)
        return self._parameters.unpack(low), self._parameters.unpack(high)

    def profile(self, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each free parameter, values round its estimate and the profile's height at them.

        The height is in standard errors: the profile interval ends where it reaches t.
        """
        with self._in_use():
            problem = self._problem_to_profile()
            curves = profile_curves(problem, self._solution, self._max_steps, level)
        names = (self.names[i] for i in self._parameters.free)
        return dict(zip(names, zip(*curves, strict=True), strict=True))

    def derive(
        self,
        g: Callable[..., Any],
        level: float = 0.95,
        method: str = "wald",
        *,
        replications: int = 1000,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Prediction:
        """`g(theta)` with its error and interval. `g` is JAX code that returns a number or array.

        As with a model, `g` may instead take parameters by their names: `lambda a, k: a / k`.
        `method` is `"wald"` (the delta method) or `"bootstrap"`, with options as in `interval`.
        """
        bootstrap = Bootstrap(replications, seed, progress).if_chosen(method)
        target = targets.derived(g, self._problem.model, self._theta)
        return self._predict(target, level, bootstrap)

    def _predict(
        self, target: targets.Output, level: float, bootstrap: Bootstrap | None, noise: Any = 0.0
    ) -> Prediction:
        """The target's prediction; with `noise`, that of a new observation of it."""
        with target.model.in_use():
            start = targets.Start(self._start, self._problem.bounds)
            arguments = target, start, self._solution._replace(details=None)
            measure = targets.Output.measure_with_dof
            value, stderr, dof, gradient = run(measure, target.model.dtype, *arguments)
            stderr = np.hypot(stderr, noise)
            if bootstrap is None:
                limits = wald_interval(value, stderr, level, dof)
            else:
                values, errors = self._replicate(target, bootstrap)
                if np.any(noise):
                    random = np.random.default_rng(bootstrap.seed)
                    values = values + noise * random.normal(size=values.shape)
                limits = studentised_interval(value, stderr, values, np.hypot(errors, noise), level)
        complex_axis = 0 if target.model.traits.is_complex else None
        return prediction((value, stderr, *limits, gradient), level, self._parameters, complex_axis)

    def _replicate(
        self, target: Target | None, bootstrap: Bootstrap, problem: Problem | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The bootstrap's values and errors. Pass the `problem` if it has just been bound again."""
        with self._in_use():
            problem = problem or self._rebound_problem()
            return replicate(problem, self._solution, target, self._max_steps, bootstrap)

    def _rebound_problem(self) -> Problem:
        """The problem, ready to be solved again, once its code is known to give the same results."""
        raise NotImplementedError

    def _problem_to_profile(self) -> Problem:
        return self._rebound_problem()

    def _raise_or_warn(self, advice: str) -> None:
        """Raise unless the estimate converged, and warn of what the data leave open."""
        solution = self._solution
        if not self.converged:
            raise ConvergenceError(
                f"No convergence after {self.steps} steps. {self.status.message} The last point is "
                "this error's .result.",
                self,
            )
        if solution.dof <= 0:
            warn(
                "There are no more observations than parameters, so the fit is exact and its errors "
                "are unknown. Add data, or give the known noise as sigma.",
                IdentifiabilityWarning,
            )
        elif not solution.determined.all():
            shown = first_names([self.names[i] for i in np.flatnonzero(np.isinf(self._stderr))])
            warn(
                f"The data do not determine {shown}: the standard errors are infinite. {advice}",
                IdentifiabilityWarning,
            )

    def _parameter_table(self, *more: Column) -> Table:
        fixed = self._parameters.widen(np.zeros(len(self._solution.theta), bool), True)
        unknown = np.isinf(self._stderr)
        marks = {"fixed": fixed, "on a bound": self._at_bound, "not determined": unknown}
        low, high = self._widened(self._wald(LEVEL))
        columns = measured("estimate", self._theta, self._stderr, low, high, LEVEL)
        return Table("parameter", self.names, [*columns, *more, notes_column(marks)])

    def _ending(self) -> str:
        """How the solver ended, for a report's title."""
        after = {0: "", 1: " after 1 step"}.get(self.steps, f" after {self.steps:,} steps")
        return f"converged{after}" if self.converged else f"NOT CONVERGED{after} ({self.status})"

    def _alerts(self) -> list[str]:
        return [] if self.converged else [f"{self.status.message} This is the last point."]

    def _drawings(self) -> dict[str | None, Callable[[], Figure]]:
        return {**super()._drawings(), "profile": self._draw_profiles}

    def _draw_profiles(self) -> Figure:
        from jaxcal.views.plots.profiles import Profile, draw_profiles

        curves = self.profile(LEVEL)
        limits = np.resize(critical_value(LEVEL, degrees_of_freedom(self._solution)), len(curves))
        profiles = [
            Profile(self.names[i], *curves[self.names[i]], self._theta[i], self._stderr[i], limit)
            for i, limit in zip(self._parameters.free, limits, strict=True)
        ]
        return draw_profiles(profiles)
