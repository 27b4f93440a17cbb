"""The result of contrast estimation."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxcal.contrasts import Exceedance, Regression
from jaxcal.core.arrays import as_array, as_count, as_tree, check_choice, one_row, read_only
from jaxcal.core.model import Model, in_use
from jaxcal.core.solution import standard_errors
from jaxcal.inference import targets
from jaxcal.inference.bootstrap import studentised_interval
from jaxcal.inference.wald import check_level, critical_value, wald_interval
from jaxcal.results.estimate import Estimate
from jaxcal.results.prediction import Prediction
from jaxcal.results.unchanged import CHANGED, check_outputs, may_differ, same_values
from jaxcal.runtime.binding import bind
from jaxcal.runtime.programs import run
from jaxcal.simulation import outputs
from jaxcal.simulation.build import bind_simulator, pin_contrast, read_contrast
from jaxcal.simulation.check import FitCheck
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import (
    check_reach,
    from_logits,
    pin_quantity,
    recorded_in_turn,
)
from jaxcal.simulation.indices import check_simulator
from jaxcal.simulation.jumps.detection import feature_kind, suited
from jaxcal.simulation.jumps.probing import Near, near_estimate
from jaxcal.simulation.planning import repin_sampler
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

MAX_SIMULATED = 10**8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration(Estimate):
    """A simulator's parameters, with errors that count the data's noise and the simulation's.

    Attributes:
        contrast: The contrast that was minimised.
        check: Whether the calibrated simulator reproduces the data.
    """

    contrast: Any
    check: FitCheck
    _simulation: Simulation  # the problem's own, but for `Regression`, where it only predicts
    _inputs: Inputs

    @property
    def n(self) -> int:
        """The number of observations."""
        return len(self._y)

    @property
    def m(self) -> int:
        """The number of draws."""
        return self._simulation.draws.plan.m

    @property
    def resolution(self) -> Any:
        """The step to which `y` was taken to be rounded, for each output; 0 where it is exact."""
        steps = self._problem.resolution if isinstance(self._problem, ContrastProblem) else None
        steps = np.zeros(self._y.shape[1]) if steps is None else steps
        return read_only(steps.reshape(self._simulation.model.traits.shape))[()]

    @property
    def simulation_share(self) -> Any:
        """The part of each variance that a larger `m` would remove, shaped like `start`."""
        return self._parameters.unpack(self._share)

    @property
    def enough_m(self) -> int:
        """About the least `m` at which the simulation is at most 5% of every variance."""
        share = min(float(self._share.max()), 0.9999)
        needed = max(self.m * share / (1 - share) * 19, 1)
        unit = 10 ** math.floor(math.log10(needed))
        return math.ceil(needed / unit) * unit

    def predict(
        self,
        quantity: Any,
        level: float = 0.95,
        at: Mapping[str, Any] | None = None,
        method: str = "wald",
        *,
        replications: int = 1000,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Prediction:
        """A feature of the output, with an interval that counts both noises.

        Args:
            quantity: `Mean()`, `Exceedance(s)`, `Quantile(level)` or `Moments(features)`.
            level: The interval's level. That of a probability is formed on the logit scale.
            at: Values for conditions, or for inputs to pin. Conditions that it leaves out vary as
                they did in the data.
            method: `"wald"` or `"bootstrap"`.
            replications: As in `interval`.
            seed: As in `interval`.
            progress: As in `interval`.
        """
        check_choice(method, "method", ("wald", "bootstrap"))
        check_level(level)
        with in_use(self._function()):
            problem, simulation = self._live(), self._under(at)
            own = None if isinstance(problem, ContrastProblem) else simulation
            pinned, near = pin_quantity(quantity, simulation.model), self._near
            kind = feature_kind(problem, simulation, self._inputs, pinned, near)
            target = kind(pinned, simulation.overrides, own)
            check_reach(quantity, self.m)
            value, stderr = run(
                targets.measure, simulation.model.dtype, target, problem, self._solution
            )
            if np.isnan(value).any():
                raise ValueError(
                    "The simulator is not finite for some draws at these values of at=."
                )
            if method == "wald":
                limits = wald_interval(value, stderr, level, self._solution.dof)
            else:
                limits = studentised_interval(
                    value, stderr, *self._replicate(target, replications, seed, progress), level
                )
            parts = value, stderr, *limits
            if isinstance(quantity, Exceedance):
                parts = from_logits(value, stderr, limits, self.m, level)
            if np.isinf(value).any():
                parts = self._beyond_the_draws(quantity, simulation, parts, level)
        return Prediction(parts[0], parts[1], parts[2], parts[3], level)

    def density(self, points: Any, at: Mapping[str, Any] | None = None) -> np.ndarray:
        """The density of the output at `points`: numbers, or rows of `d` for `d` outputs.

        It is a kernel density of up to a million outputs, free of the contrast's own smoothing.
        """
        points, d = as_array(points, "points"), self._y.shape[1]
        if d > 1 and points.shape[-1:] != (d,):
            raise ValueError(
                f"points has shape {points.shape}, but needs {d} outputs on its last axis."
            )
        with in_use(self._function()):
            values = outputs.density(
                self._under(at), self._inputs, self._theta, points.reshape(-1, d)
            )
        return values.reshape(points.shape[: -1 if d > 1 else None])[()]

    def simulate(
        self, size: int, at: Mapping[str, Any] | None = None, *, seed: int = 0
    ) -> np.ndarray:
        """`size` outputs from new draws, or from a random choice of ready ones."""
        size = as_count(size, "size", most=MAX_SIMULATED)
        with in_use(self._function()):
            return outputs.simulate(
                self._under(at), self._inputs, self._theta, size, as_count(seed, "seed", 0)
            )

    def risk(self, contrast: Any = None) -> np.float64:
        """The mean of a contrast's published Ψ over the data, in `y`'s units; by default, its own."""
        is_own = contrast is None or contrast is self.contrast
        contrast = read_contrast(self.contrast if is_own else contrast)
        with in_use(self._function()):
            simulation = self._current()
            if isinstance(contrast, Regression):
                return self._regression_risk(contrast)
            model, problem = simulation.model, self._problem
            pinned = pin_contrast(contrast, model.traits.shape, model.dtype)
            if not isinstance(problem, ContrastProblem):
                group = np.zeros(self.n, np.int32)
                problem = ContrastProblem(
                    simulation, pinned, self._y, group, self._theta, None, None, self.n, False
                )
            elif is_own and pinned != problem.contrast:
                self._live()  # which refuses features that have changed
            problem = dataclasses.replace(
                problem, simulation=simulation, contrast=pinned, start=self._theta, optimizer=None
            )
            return run(outputs.published_risk, model.dtype, problem)

    @cached_property
    def _y(self) -> np.ndarray:
        """The observations (n, d), without those that were omitted."""
        y = self._problem.y.reshape(len(self._problem.y), -1)
        return y[np.isfinite(y).all(axis=1)]

    @cached_property
    def _share(self) -> np.ndarray:
        solution = self._solution
        if not isinstance(self._problem, ContrastProblem):
            return read_only(np.zeros_like(self._theta))
        with np.errstate(all="ignore"):
            data = standard_errors(solution._replace(cov_factor=solution.details.data_basis))
            share = np.nan_to_num(1 - (data / standard_errors(solution)) ** 2)
        return read_only(self._parameters.widen(np.clip(share, 0, 1)))

    @property
    def _near(self) -> list[Near]:
        return [near_estimate(self._problem, self._solution)]

    def _bound(self) -> Model:
        if self._inputs.sampler is None and self._inputs.tree is None:
            raise ValueError(
                "This needs the inputs, which could not be saved. Load the result with "
                "jc.load(path, model=..., inputs=...)."
            )
        conditions, dtype = self._simulation.conditions, self._problem.model.dtype
        return bind_simulator(
            self._function(), self._parameters, self._theta, self._inputs, conditions, dtype
        )

    def _current(self) -> Simulation:
        """The simulation with its code as it is now, if that still gives the same outputs."""
        then = self._simulation
        now = repin_sampler(dataclasses.replace(then, model=self._bound()), self._inputs)
        if may_differ(now.model, then.model) or now.draws.plan.sampler != then.draws.plan.sampler:
            check_outputs(now, self._theta, self.check.outputs)
        return now

    def _under(self, at: Any) -> Simulation:
        """The simulation as one group, whose draws take the recorded conditions or those in `at`."""
        simulation = self._current()
        overrides = recorded_in_turn(self._problem) if simulation.conditions else {}
        if at is not None:
            overrides = {**overrides, **outputs.read_pins(at, simulation)}
            check_simulator(simulation.model, self._theta, self._inputs, overrides)
        return Simulation(simulation.model, simulation.draws, None, overrides or None)

    def _live(self) -> Any:
        problem, solution = self._problem, self._solution
        if not isinstance(problem, ContrastProblem):
            example = one_row(problem.x, len(problem.y), "x")
            model = bind(
                self._function(), self._parameters, example, self._theta, problem.model.dtype, True
            )
            return self._checked(dataclasses.replace(problem, model=model))
        if problem.contrast.code is None:
            raise ValueError(
                "This needs the contrast's own code, which a saved result does not hold. Load it "
                "with jc.load(path, model=..., contrast=...)."
            )
        model = self._current().model
        simulation = dataclasses.replace(
            repin_sampler(problem.simulation, self._inputs), model=model
        )
        contrast = pin_contrast(problem.contrast.code, model.traits.shape, model.dtype)
        live = dataclasses.replace(problem, simulation=simulation, contrast=contrast)
        if not operator.eq(*map(jax.tree.structure, (live, problem))):
            value = run(outputs.value_at, model.dtype, live, solution)
            if not same_values(np.atleast_1d(value), np.atleast_1d(solution.value), model.dtype):
                raise ValueError(CHANGED)
        # A file does not record whether the simulator jumps.
        return suited(live, self._inputs, self._near, thorough=False)

    def _regression_risk(self, contrast: Regression) -> np.float64:
        x, y = as_tree(contrast.x, "Regression's x"), self._problem.y
        model = bind(
            self._function(),
            self._parameters,
            one_row(x, len(y), "Regression's x"),
            self._theta,
            self._problem.model.dtype,
            True,
        )
        squares = (
            run(Model.__call__, model.dtype, model, x, self._theta).reshape(y.shape) - y
        ) ** 2
        return np.mean(squares[np.isfinite(y)]) * self._y.shape[1]

    def _beyond_the_draws(
        self, quantity: Exceedance, simulation: Simulation, parts: tuple[Any, ...], level: float
    ) -> tuple[Any, ...]:
        """Widen the interval of a probability of 0 or 1 by the draws that errors could move."""
        value, stderr, low, high = parts
        drawn, errors = run(
            outputs.with_errors, simulation.model.dtype, simulation, self._start, self._solution
        )
        reach, table = (
            critical_value(level, self._solution.dof) * errors,
            quantity.table(drawn.shape[1]),
        )
        least, most = (
            np.mean((drawn + side)[:, None] >= table, axis=0).reshape(np.shape(value))
            for side in (-reach, reach)
        )
        return (
            value,
            stderr,
            np.where(value == 1, np.minimum(low, least), low),
            np.where(value == 0, np.maximum(high, most), high),
        )
