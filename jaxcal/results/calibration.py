"""The result of contrast estimation."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxcal.contrasts import Contrast, Exceedance, Regression
from jaxcal.core.arrays import as_array, as_count, as_tree, one_row, read_only
from jaxcal.core.model import BlackBoxModel, Model
from jaxcal.core.observations import complete_rows
from jaxcal.core.runs import Runs
from jaxcal.core.solution import standard_errors
from jaxcal.inference.bootstrap import Bootstrap, studentised_interval
from jaxcal.inference.wald import check_level, critical_value, wald_interval
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree
from jaxcal.regression import regression_risk
from jaxcal.results.estimate import Estimate
from jaxcal.results.prediction import Prediction, prediction
from jaxcal.results.sampling import (
    as_equal_weights,
    dependence_notes,
    plotted_sample,
    sampling_facts,
)
from jaxcal.results.unchanged import check_contrast, check_outputs, may_differ, remembering
from jaxcal.runtime.binding import bind
from jaxcal.runtime.fingerprint import absent
from jaxcal.runtime.programs import run
from jaxcal.simulation import outputs
from jaxcal.simulation.build import bind_simulator, check_simulator, pin_contrast, read_contrast
from jaxcal.simulation.check import FitCheck, effective_size
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import raise_first
from jaxcal.simulation.draws.inputs import Inputs, read_inputs
from jaxcal.simulation.features import from_logits, gradient_from_logits, recorded_in_turn
from jaxcal.simulation.jumps.detection import allowing_for_jumps
from jaxcal.simulation.jumps.probing import near_estimate
from jaxcal.simulation.planning import repin_sampler, with_draws
from jaxcal.simulation.predicting import Request, read_theta
from jaxcal.simulation.problem import ContrastProblem, Simulating
from jaxcal.simulation.sampling.design import Weighted, kish_size
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.problem import Problem
from jaxcal.storage import laws, problems
from jaxcal.storage.archive import Record
from jaxcal.storage.code import Code, model_with, reproducing
from jaxcal.storage.fields import fields
from jaxcal.storage.problems import AbsentContrast, write_contrast
from jaxcal.views.tables import Column, Report, strong_correlations

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SIMULATED = 10**8
_LARGE_SHARE = 0.1  # of the simulation in a variance, from which the report advises a larger m

_CHECK = fields(FitCheck, "distance", "pvalue", "out_of_reach", "ranks", "outputs")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration(Estimate):
    """A simulator's parameters, with errors that count the data's noise and the simulation's.

    Attributes:
        contrast: The contrast that was minimised.
        check: Whether the calibrated simulator reproduces the data.
    """

    _problem: ContrastProblem
    contrast: Any
    check: FitCheck
    _inputs: Inputs
    _runs: Runs = dataclasses.field(default_factory=Runs, kw_only=True)  # of a black box

    _kind = "calibration"

    @property
    def n(self) -> int:
        """The number of observations."""
        return len(self._y)

    @property
    def m(self) -> int:
        """The number of draws."""
        return self._simulation.draws.plan.m

    @property
    def draws(self) -> str:
        """The kind of draws: `"sobol"` or `"random"`."""
        return self._simulation.draws.plan.source.name

    @property
    def resolution(self) -> Any:
        """The step to which `y` was taken to be rounded, for each output; 0 where it is exact."""
        steps = self._problem.resolution
        steps = np.zeros(self._y.shape[1]) if steps is None else steps
        return read_only(steps.reshape(self._simulation.model.traits.shape))[()]

    @property
    def simulation_share(self) -> PyTree:
        """The part of each variance that a larger `m` would remove, shaped like `start`."""
        return self._parameters.unpack(self._share)

    @property
    def enough_m(self) -> int:
        """About the least `m` at which the simulation is at most 5% of every variance."""
        share = min(float(self._share.max()), 0.9999)
        # The simulation's variance must be 1/19 of the data's. To be safe, take it to fall with m as
        # slowly as it can, and to rise as fast.
        excess = 19 * share / (1 - share)
        rate = 1 if excess > 1 else self._simulation.draws.plan.source.best_rate
        needed = max(self.m * excess ** (1 / rate), 1)
        unit = 10 ** math.floor(math.log10(needed))
        return math.ceil(needed / unit) * unit

    def predict(
        self,
        quantity: Any,
        level: float = 0.95,
        at: Mapping[str, Any] | None = None,
        method: str = "wald",
        *,
        m: int | None = None,
        theta: PyTree = None,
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
            m: A number of new draws, to use in place of the calibration's.
            theta: Parameters to use in place of the estimate, shaped like `start`. They are taken
                as known, so the error is the simulation's alone.
            replications: As in `interval`.
            seed: As in `interval`.
            progress: As in `interval`.
        """
        bootstrap = Bootstrap(replications, seed, progress).if_chosen(method)
        check_level(level)
        if theta is not None and bootstrap is not None:
            raise ValueError(
                'method="bootstrap" estimates the parameters again, but theta= holds them. Leave '
                "out one of the two."
            )
        with self._in_use():
            problem = self._rebound_with_draws()
            given = self._read_theta(theta)
            simulation = self._simulation_at(at, problem.simulation, given)
            request = Request(
                problem, self._solution, self._inputs, simulation, given, at is not None
            )
            target, measured, m = request.measure(quantity, m)
            shape = quantity.shape(simulation.model.traits.shape)
            value, stderr = measured.value.reshape(shape), measured.stderr.reshape(shape)
            if bootstrap is None:
                limits = wald_interval(value, stderr, level, request.dof)
            else:
                refits = self._replicate(target, bootstrap, _undivided(problem))
                limits = studentised_interval(value, stderr, *refits, level)
            parts = value, stderr, *limits
            gradient = measured.gradient.reshape(*value.shape, -1)
            if isinstance(quantity, Exceedance):
                parts = from_logits(value, stderr, limits, m, level)
                gradient = gradient_from_logits(value, gradient)
            if np.isinf(value).any() and given is None:
                parts = self._beyond_the_draws(quantity, simulation, parts, level)
        return prediction((*parts, gradient), level, self._parameters)

    def density(self, points: ArrayLike, at: Mapping[str, Any] | None = None) -> np.ndarray:
        """The density of the output at `points`: numbers, or rows of `d` for `d` outputs.

        It is a kernel density of up to a million outputs, free of the contrast's own smoothing.
        """
        points = as_array(points, "points")
        d = self._y.shape[1]
        if d > 1 and points.shape[-1:] != (d,):
            raise ValueError(
                f"points has shape {points.shape}, but needs {d} outputs on its last axis."
            )
        with self._in_use():
            simulation = self._simulation_at(at, self._rebound_simulation())
            values = outputs.density(simulation, self._inputs, self._theta, points.reshape(-1, d))
        return values.reshape(points.shape[:-1] if d > 1 else points.shape)[()]

    def simulate(
        self, size: int, at: Mapping[str, Any] | None = None, *, theta: PyTree = None, seed: int = 0
    ) -> np.ndarray:
        """`size` outputs from new draws, or from a random choice of ready ones.

        `theta`, shaped like `start`, takes the place of the estimate.
        """
        size = as_count(size, "size", most=MAX_SIMULATED)
        seed = as_count(seed, "seed", least=0)
        with self._in_use():
            given = self._read_theta(theta)
            simulation = self._simulation_at(at, self._rebound_simulation(), given)
            vector = self._theta if given is None else given
            return outputs.simulate(simulation, self._inputs, vector, size, seed)

    def risk(self, contrast: Any = None) -> np.float64:
        """The mean of a contrast's published Ψ over the data, in `y`'s units; by default, its own."""
        is_own = contrast is None or contrast is self.contrast
        contrast = read_contrast(self.contrast if is_own else contrast)
        with self._in_use():
            simulation = self._rebound_simulation()
            if isinstance(contrast, Regression):
                return self._regression_risk(contrast)
            model = simulation.model
            pinned = pin_contrast(contrast, model.traits.shape, model.dtype)
            problem = self._contrast_problem()
            if is_own and pinned != problem.contrast:
                self._rebound_with_draws()  # which refuses features that have changed
            problem = dataclasses.replace(
                problem, simulation=simulation, contrast=pinned, start=self._theta, optimizer=None
            )
            if problem.sampling.is_censored:
                raise_first(dataclasses.replace(problem, known_weighted=self._weighted).faults())
            return run(outputs.published_risk, model.dtype, problem)

    @property
    def _simulation(self) -> Simulation:
        return self._problem.simulation

    @cached_property
    def _y(self) -> np.ndarray:
        """The observations (n, d), without those that were omitted."""
        y = self._problem.y.reshape(len(self._problem.y), -1)
        return y[complete_rows(y)]

    @cached_property
    def _weighted(self) -> Weighted:
        """`_y`, with its Kaplan–Meier weights and caps."""
        return self._contrast_problem().weighed_on_host().weighted

    @cached_property
    def _share(self) -> np.ndarray:
        solution = self._solution
        if not self._problem.draws_move_estimate:
            return read_only(np.zeros_like(self._theta))
        with np.errstate(all="ignore"):
            data = standard_errors(solution._replace(cov_factor=solution.details.data_basis))
            share = np.nan_to_num(1 - (data / standard_errors(solution)) ** 2)
        return read_only(self._parameters.widen(np.clip(share, 0, 1)))

    @property
    def _has_inputs(self) -> bool:
        return self._inputs.sampler is not None or self._inputs.tree is not None

    def _in_use(self) -> contextlib.AbstractContextManager[None]:
        function = self._function()  # first, since an unpickled result takes up its code here
        return remembering(function, self._runs, self._problem.model.dtype)

    def _bind_model(self) -> Model:
        if isinstance(self._simulation.model, BlackBoxModel):
            return self._simulation.model  # there is no trace to renew, and binding costs a run
        if not self._has_inputs:
            raise ValueError(
                "This needs the inputs, which could not be saved. Load the result with "
                "jc.load(path, model=..., inputs=...)."
            )
        conditions, dtype = self._simulation.conditions, self._problem.model.dtype
        return bind_simulator(
            self._function(), self._parameters, self._theta, self._inputs, conditions, dtype
        )

    def _rebound_simulation(self) -> Simulation:
        """The simulation with its code as it is now, if that still gives the same outputs."""
        then = self._simulation
        now = repin_sampler(dataclasses.replace(then, model=self._bind_model()), self._inputs)
        if may_differ(now.model, then.model) or now.draws.plan.sampler != then.draws.plan.sampler:
            check_outputs(now, self._theta, self.check.outputs)
        return now

    def _read_theta(self, theta: PyTree) -> np.ndarray | None:
        if theta is None:
            return None
        return read_theta(theta, self._function(), self._parameters, self._problem.bounds)

    def _simulation_at(
        self, at: Mapping[str, Any] | None, simulation: Simulation, given: np.ndarray | None = None
    ) -> Simulation:
        """The simulation as one group, whose draws take the recorded conditions or those in `at`."""
        overrides = recorded_in_turn(self._problem) if simulation.conditions else {}
        if at is not None:
            overrides = {**overrides, **outputs.read_overrides(at, simulation)}
        if at is not None or given is not None:
            vector = self._theta if given is None else given
            check_simulator(simulation.model, vector, self._inputs, overrides)
        return Simulation(simulation.model, simulation.draws, None, overrides or None)

    def _rebound_problem(self) -> Problem:
        return _undivided(self._rebound_with_draws())

    def _rebound_with_draws(self) -> Simulating:
        """The problem that predicts, once its code is known to give the same results."""
        problem, solution = self._problem, self._solution
        if problem.contrast.code is None:
            raise absent("the contrast's own code", "contrast")
        simulation = self._rebound_simulation()
        model = simulation.model
        contrast = pin_contrast(problem.contrast.code, model.traits.shape, model.dtype)
        rebound = dataclasses.replace(problem, simulation=simulation, contrast=contrast)
        if jax.tree.structure(rebound) != jax.tree.structure(problem):  # type: ignore[operator]
            check_contrast(rebound, solution)
        # A file does not record whether the simulator jumps.
        near = [near_estimate(problem, solution)]
        return allowing_for_jumps(rebound, self._inputs, near, thorough=False)

    def _problem_to_profile(self) -> Problem:
        """Its points all have the same data, which the host then weighs and matches once."""
        return cast(ContrastProblem, self._rebound_problem()).on_host()

    def _contrast_problem(self) -> ContrastProblem:
        """The observations, as any contrast but `Regression` takes them."""
        return self._problem

    def _regression_risk(self, contrast: Regression) -> np.float64:
        x, y = as_tree(contrast.x, "Regression's x"), self._problem.y
        row, dtype = one_row(x, len(y), "Regression's x"), self._problem.model.dtype
        model = bind(self._function(), self._parameters, row, self._theta, dtype, each_draw=True)
        y, weights, caps = y.reshape(len(y), -1), None, None
        if self._problem.sampling.is_weighted:
            x = trees.take(x, complete_rows(y))
            y, weights, caps = self._weighted
        return np.float64(run(regression_risk, dtype, model, x, y, self._theta, weights, caps))

    def _beyond_the_draws(
        self, quantity: Exceedance, simulation: Simulation, parts: tuple[Any, ...], level: float
    ) -> tuple[Any, ...]:
        """Widen the interval of a probability of 0 or 1 by the draws that errors could move."""
        value, stderr, low, high = parts
        simulation = dataclasses.replace(simulation, bounds=self._problem.bounds)
        drawn, errors = run(
            outputs.with_errors, simulation.model.dtype, simulation, self._start, self._solution
        )
        reach = critical_value(level, self._solution.dof) * errors
        table = quantity.table(drawn.shape[1])
        reached = ((drawn + side)[:, None] >= table for side in (-reach, reach))
        least, most = (own.mean(axis=0).reshape(np.shape(value)) for own in reached)
        low = np.where(value == 1, np.minimum(low, least), low)
        high = np.where(value == 0, np.maximum(high, most), high)
        return value, stderr, low, high

    def _observations(self) -> np.ndarray:
        """For `compare`: the values, beside their masks and weights."""
        sampling = self._problem.sampling
        weights = np.ones(self.n) if sampling.weights is None else sampling.weights
        shares = (weights / weights.max()).astype(np.float32)  # equal for any scale
        return np.column_stack([self._y, *sampling.masks(self._y), shares])

    def _residuals(self) -> np.ndarray:
        """What is independent from row to row (n, d), if the observations are."""
        return self.check.ranks

    def _plotted(self) -> np.ndarray:
        return plotted_sample(self._weighted)

    def _report(self) -> Report:
        share = self._share
        check = self.check
        shares = Column("simulation_share", share, form=".1%", heading="simulation share")
        table = self._parameter_table(shares)
        evidence = f"largest gap in probability {check.distance:.2g}, p = {check.pvalue:.2g}"
        if check.out_of_reach:
            evidence += f"; {check.out_of_reach:,} of the observations out of the simulator's reach"
        facts = [("contrast", self._contrast_name()), ("n", f"{self.n:,}"), ("m", f"{self.m:,}")]
        facts.append(("draws", self.draws))
        if np.any(self.resolution):
            steps = ", ".join(f"{step:g}" for step in np.ravel(self.resolution))
            remark = "matched as rounded data; resolution=0 takes them as exact"
            facts.append(("resolution", f"{steps} ({remark})"))
        caps = None if isinstance(self.contrast, Regression) else self._weighted.caps
        facts += sampling_facts(self._problem.sampling, caps, self._solution.dof)
        facts += strong_correlations(self.corr, self.names)
        facts.append(("check of fit", f"{self._verdict()} ({evidence})"))
        alerts = self._alerts()
        notes = dependence_notes(self._problem.sampling, self._residuals())
        if not check.passed and isinstance(self.contrast, Density):
            alerts.append(
                "THE SIMULATOR DOES NOT REPRODUCE THE DATA. These are the parameters that bring it "
                "closest, and its predictions may be biased. See plot() for where it misses."
            )
        elif not check.passed:
            notes.append(
                "This contrast does not aim at the output's distribution. Use the result for the "
                "contrast's own quantity, and LogDensity to predict others."
            )
        if share.max() > _LARGE_SHARE:
            notes.append(
                f"The simulation's own noise is up to {share.max():.0%} of a variance. About "
                f"m = {self.enough_m:,} would bring that down to 5%."
            )
        return Report(f"Calibration: {self._ending()}", [table], facts, notes, alerts)

    def _contrast_name(self) -> str:
        contrast = self.contrast
        return repr(read_contrast(contrast) if isinstance(contrast, Contrast) else contrast)

    def _verdict(self) -> str:
        """The check of fit in a few words. Only a density contrast can be said to fail it."""
        if self.check.passed:
            return "no misfit detected"
        if isinstance(self.contrast, Density):
            return "the simulator does not reproduce the data"
        return "the output's distribution differs from the data's"

    def _draw(self) -> Figure:
        from jaxcal.views.plots.calibrations import draw_calibration
        from jaxcal.views.plots.canvas import literal

        title = [f"{literal(self._contrast_name())}: {self._verdict()}"]
        if not self.converged:
            title.append(f"Not converged ({self.status})")
        sampling, ranks = self._problem.sampling, None
        if self._simulation.conditions:
            ranks = as_equal_weights(self.check.ranks, sampling.weights)
        size = effective_size(self.check.ranks, sampling)
        if sampling.is_censored and ranks is None:
            size = min(size, kish_size(self._weighted.weights))
        is_alert = not (self.check.passed and self.converged)
        return draw_calibration(self._plotted(), self.check.outputs, ranks, size, title, is_alert)

    def _record(self) -> Record:
        return {
            **self._problem_record(),
            "max_steps": self._max_steps,
            "simulation": problems.write_simulation(self._simulation),
            "inputs": laws.write_inputs(self._inputs),
            "tabulated": self._inputs.tabulated,
            "check": _CHECK.write(self.check),
        }

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        return cls(
            **cls._read_problem(record, problems.read_simulation(record["simulation"])),
            _max_steps=record["max_steps"],
            check=_CHECK.read(record["check"]),
            _inputs=laws.read_inputs(
                record["inputs"], record["tabulated"], record["simulation"]["draws"]
            ),
        )

    def _problem_record(self) -> Record:
        return {
            "contrast": write_contrast(self.contrast),
            "problem": problems.write_contrast_problem(self._problem),
            "solution": problems.CONTRAST_SOLUTION.write(self._solution),
        }

    @staticmethod
    def _read_problem(record: Record, simulation: Simulation) -> dict[str, Any]:
        contrast = problems.read_contrast(record["contrast"])
        return {
            "contrast": contrast,
            "_problem": problems.read_contrast_problem(record["problem"], simulation, contrast),
            "_solution": problems.CONTRAST_SOLUTION.read(record["solution"]),
        }

    def _code(self) -> dict[str, Any]:
        code = {"inputs": self._inputs.sampler or self._inputs.tree, "contrast": None}
        is_absent = isinstance(self.contrast, AbsentContrast)
        if not is_absent and write_contrast(self.contrast)["kind"] == "code":
            code["contrast"] = self.contrast
        return super()._code() | code

    def _with_code(self, code: Code) -> Self:
        if code.contrast is None or not isinstance(self.contrast, AbsentContrast):
            return self._with_simulator(code, divide=True)
        model = self._simulation.model
        contrast: Any = read_contrast(code.contrast)
        pinned = pin_contrast(contrast, model.traits.shape, model.dtype)
        problem = dataclasses.replace(self._problem, contrast=pinned)
        result = dataclasses.replace(self, _problem=problem, contrast=code.contrast)
        result = result._with_simulator(code._replace(contrast=None), divide=True)
        if code.model is not None and result._has_inputs:
            with reproducing("contrast"):
                check_contrast(result._problem, self._solution)
        return result

    def _with_simulator(self, code: Code, divide: bool) -> Self:
        """With the simulator and its inputs and, if both are there, with the draws made again."""
        given = code.contrast  # a built-in one, which is checked by its record
        if given is not None and write_contrast(given) != write_contrast(self.contrast):
            raise ValueError(f"The result was calibrated with {self.contrast!r}, not {given!r}.")
        inputs, draws = self._inputs, self._simulation.draws
        if code.inputs is not None:
            inputs = read_inputs(code.inputs)
            tabulated, source = self._inputs.tabulated, draws.plan.source
            inputs = dataclasses.replace(inputs, allowed=tabulated, source=source)
            if (inputs.sampler is None) != (draws.plan.sampler is None):
                had = "distributions or arrays" if inputs.sampler else "a sampler"
                raise ValueError(
                    f"inputs must be those that the result was calibrated with: {had}."
                )
        model = model_with(self._simulation.model, code)
        simulation = dataclasses.replace(self._simulation, model=model)
        result = dataclasses.replace(self._with_simulation(simulation), _inputs=inputs)
        if code.model is None or not result._has_inputs:
            return result
        with reproducing("simulator, with these inputs,"):
            model = result._bind_model()
            # The stored plan keeps its blocks, so these are the same draws on any number of devices.
            plan = draws.plan._replace(width=model.traits.input_size)
            draws = dataclasses.replace(draws, plan=plan)
            simulation = dataclasses.replace(simulation, model=model, draws=draws)
            simulation = with_draws(repin_sampler(simulation, inputs), inputs, divide)
            check_outputs(simulation, self._theta, self.check.outputs)
        return result._with_simulation(simulation)

    def _with_simulation(self, simulation: Simulation) -> Self:
        problem = dataclasses.replace(self._problem, simulation=simulation)
        return dataclasses.replace(self, _problem=problem)


def _undivided(problem: Simulating) -> Simulating:
    """A batch shares its members among the devices, so each member needs all the draws."""
    return problem.with_draws(problem.simulation.draws.undivided())
