"""Choosing between exact derivatives and differences."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.model import Model
from jaxcal.core.protocol import Solution, standard_errors
from jaxcal.core.status import Status
from jaxcal.numerics.jaxprs import operations
from jaxcal.numerics.namespace import namespace
from jaxcal.runtime.fingerprint import Pinned
from jaxcal.runtime.programs import run
from jaxcal.runtime.single import solve_one
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.build import DEFAULT_STEPS
from jaxcal.simulation.draws.blocks import make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.features import Feature
from jaxcal.simulation.jumps.feature import JumpFeature
from jaxcal.simulation.jumps.problem import JumpProblem
from jaxcal.simulation.jumps.stencil import Bounds
from jaxcal.simulation.jumps.tracing import Suspicion, suspicion
from jaxcal.simulation.jumps.trisection import finds_jump
from jaxcal.simulation.planning import with_draws
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

_FEW_DRAWS, _MOST_DRAWS = 256, 4096
_MOST_NUMBERS = 2**20  # in the simulator's largest array, over those draws
_SUSPECTS, _COSTLY_SUSPECTS = 32, 4
_SUSPICIONS: dict[Hashable, Suspicion] = {}


class Near(NamedTuple):
    """Where to look for jumps."""

    vector: np.ndarray
    errors: Any = 0.0  # of the free parameters, if they are known


def solve_calibration(
    problem: ContrastProblem, inputs: Inputs, cube: Any, max_steps: int
) -> tuple[ContrastProblem, Solution]:
    """Solve with exact derivatives, unless a jump shows near the start or near the estimate."""
    if not jumps(problem.bounded, inputs, problem.contrast, [Near(problem.start)]):
        with problem.model.in_use():
            solution = solve_one(problem, cube, max_steps)
        # A parameter that acts only through a rare jump seems to have no effect.
        doubtful = solution.status != Status.CONVERGED or not solution.determined.all()
        near = [near_estimate(problem, solution)]
        found = jumps(problem.bounded, inputs, problem.contrast, near, thorough=doubtful)
        if not found and not _may_hide_jump(problem, inputs, solution):
            return problem, solution
    problem = JumpProblem.of(problem)
    return problem, solve_one(problem, cube, max_steps)


def suited(
    problem: ContrastProblem, inputs: Inputs, places: Sequence[Near], thorough: bool = True
) -> ContrastProblem:
    """`problem`, or its form with differences if there are jumps near any of the `places`."""
    if isinstance(problem, JumpProblem):
        return problem
    found = jumps(problem.bounded, inputs, problem.contrast, places, thorough)
    return JumpProblem.of(problem) if found else problem


def suited_to_study(
    problem: Any,
    simulation: Simulation,
    inputs: Inputs,
    quantities: Sequence[Pinned],
    truth: np.ndarray | None,
    first_sample: Callable[[], np.ndarray] | None = None,
) -> tuple[Any, list[type[Feature]]]:
    """The problem that serves every replication, and the kind of each quantity's prediction."""
    places = [Near(problem.start)]
    if truth is not None and (truth != problem.start).any():
        places.append(Near(truth))
    if isinstance(problem, ContrastProblem):
        problem = suited(problem, inputs, places)
        if truth is None and first_sample is not None:
            problem = _suited_to_sample(problem, inputs, first_sample)
    return problem, [feature_kind(problem, simulation, inputs, own, places) for own in quantities]


def feature_kind(
    problem: Any, simulation: Simulation, inputs: Inputs, quantity: Pinned, places: Sequence[Near]
) -> type[Feature]:
    """A simulator may jump under the conditions of a prediction, though not under the data's."""
    simulation = dataclasses.replace(simulation, bounds=problem.bounds)
    rough = isinstance(problem, JumpProblem) or jumps(simulation, inputs, quantity, places)
    return JumpFeature if rough else Feature


def near_estimate(problem: Any, solution: Solution) -> Near:
    vector = problem.model.parameters.widen(solution.theta, problem.start)
    return Near(vector, np.nan_to_num(standard_errors(solution), posinf=0))


def jumps(
    simulation: Simulation,
    inputs: Inputs,
    contrast: Pinned,
    places: Sequence[Near],
    thorough: bool = False,
) -> bool:
    """Whether the outputs, or the contrast's features of them, jump near any of the `places`.

    Most simulators are cleared by their trace. The others are run on a few draws, which costs a
    fraction of one pass unless the look is `thorough`.
    """
    model, plan = simulation.model, simulation.draws.plan
    check = _from_traces(simulation, inputs, contrast, places[0].vector)
    if check is None:
        return False
    size = min(plan.m, _MOST_DRAWS if thorough else _FEW_DRAWS)
    size = min(size, max(64, _MOST_NUMBERS // model.traits.width))
    if model.is_black_box and not thorough:
        size = min(size, max(64, plan.m // 32))

    # Far from its start, a loop or an external program might not return.
    wide = not (model.is_black_box or model.traits.loops)
    few = _with_few_draws(simulation, inputs, size)

    def look(reach: float) -> bool:
        ends = [paths_near(model, *place, simulation.bounds, wide, reach) for place in places]
        with model.in_use():
            return bool(run(Check.finds_jump, model.dtype, check, few, np.concatenate(ends)))

    if not model.is_black_box:
        return look(1)
    # It may refuse a point that the solver would never try. Any other error recurs in the solve.
    for reach in (1, 0.03):
        with contextlib.suppress(Exception):
            return look(reach)
    return False


def jumps_in_trace(problem: ContrastProblem) -> Array | None:
    """As `jumps` near the start, inside the user's trace; None if the traces rule them out."""
    simulation, vector, contrast = problem.simulation, problem.start, problem.contrast
    model, of_features = simulation.model, Suspicion.NONE
    program = jax.make_jaxpr(functools.partial(_outputs, simulation))(vector).jaxpr
    of_model = suspicion(program)
    if (features := features_of(contrast.code)) is not None:
        example = jnp.zeros(model.traits.shape, vector.dtype)
        of_features = suspicion(jax.make_jaxpr(features)(example).jaxpr)
    if not of_model and not of_features:
        return None
    loops = any(equation.primitive.name == "while" for equation in operations(program.eqns))
    ends = paths_near(model, vector, 0.0, None, wide=not loops)
    return Check(of_model, of_features, contrast).finds_jump(simulation, ends)


def features_of(contrast: Any) -> Callable[[Any], Any] | None:
    """The user's function of one output, if the contrast has one."""
    return getattr(getattr(contrast, "contrast", contrast), "features", None)


def paths_near(
    model: Model, vector: Any, errors: Any, bounds: Bounds, wide: bool, reach: float = 1
) -> Any:
    """The two ends of each path through `vector`: (paths, 2, parameters).

    The first keeps each parameter's sign and leads towards zero, which most domains allow. A `wide`
    one moves a small parameter as if it were of size one.
    """
    theta, free = model.free_part(vector), model.parameters.free
    xp = namespace(vector)
    # Unequal shares, since a choice may depend on the parameters' ratios alone.
    shares = reach * (0.15 + 0.3 * (np.arange(1, len(free) + 1) * 0.618 % 1))
    outward = xp.where(theta < 0, -1, 1)
    ends = [theta * (1 - shares), theta + outward * xp.where(theta == 0, shares, 2 * errors)]
    if wide:
        ends += [theta, theta + outward * shares[::-1] * xp.maximum(xp.abs(theta), 1)]
    points = xp.stack(ends) if bounds is None else xp.clip(xp.stack(ends), *bounds)
    place = model.parameters.widen(np.arange(len(free)), -1)
    return xp.where(place < 0, vector, points[:, place]).reshape(-1, 2, len(vector))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Check:
    """What the traces leave in doubt."""

    of_model: Suspicion
    of_features: Suspicion
    contrast: Pinned | None

    def finds_jump(self, simulation: Simulation, ends: Array) -> Array:
        model = simulation.model
        x = jax.tree.map(lambda leaf: leaf[0], simulation.on_probe(lambda x: x, _MOST_DRAWS))
        suspects = _COSTLY_SUSPECTS if model.is_black_box else _SUSPECTS

        def on_path(ends: Array) -> Array:
            def along(x: Any, t: Array) -> Array:
                vectors = ends[0] + t[..., None] * (ends[1] - ends[0])
                if not t.ndim:
                    return simulation.outputs(x, vectors)
                alone = jax.tree.map(lambda leaf: leaf[:, None], x)
                return jax.vmap(simulation.outputs)(alone, vectors)[:, 0]

            found = jnp.bool_(False)
            if self.of_model:
                found |= finds_jump(along, x, suspects, self.of_model)
            if self.of_features:
                found |= self._in_features(simulation.outputs(x, ends[1]), model.traits.shape)
            return found

        return jax.vmap(on_path)(ends).any()

    def _in_features(self, outputs: Array, shape: tuple[int, ...]) -> Array:
        """On paths from each output away from another, which also reach beyond the extremes."""
        features = features_of(self.contrast and self.contrast.code)
        assert features is not None

        def along(paths: tuple[Array, Array], t: Array) -> Array:
            points = paths[0] + t[..., None] * (paths[0] - paths[1])
            values = jax.vmap(lambda y: jnp.ravel(jnp.asarray(features(y.reshape(shape)))))(points)
            return values.astype(outputs.dtype)

        paths = outputs, jnp.roll(outputs, 1, axis=0)
        return finds_jump(along, paths, _SUSPECTS, self.of_features)


def _suited_to_sample(
    problem: ContrastProblem, inputs: Inputs, sample: Callable[[], np.ndarray]
) -> ContrastProblem:
    """Without a truth, only a calibration tells where a study's estimates will lie."""
    check = _from_traces(problem.simulation, inputs, problem.contrast, problem.start)
    if check is None or isinstance(problem, JumpProblem):
        return problem
    simulation = with_draws(problem.simulation, inputs)
    trial = dataclasses.replace(problem, simulation=simulation, y=sample().reshape(problem.y.shape))
    trial, _ = solve_calibration(trial, inputs, None, DEFAULT_STEPS)
    return JumpProblem.of(problem) if isinstance(trial, JumpProblem) else problem


def _may_hide_jump(problem: ContrastProblem, inputs: Inputs, solution: Solution) -> bool:
    """Whether a parameter has no derivative at all, in code that could jump further off."""
    if solution.status != Status.CONVERGED or solution.determined.all():
        return False
    without_effect = solution.scale == 1  # which stands in for zero
    if not (without_effect & np.isinf(standard_errors(solution))).any():
        return False
    return _from_traces(problem.simulation, inputs, problem.contrast, problem.start) is not None


def _from_traces(
    simulation: Simulation, inputs: Inputs, contrast: Pinned, vector: np.ndarray
) -> Check | None:
    model, shape = simulation.model, simulation.model.traits.shape
    of_model, of_features = Suspicion.BRANCHES, Suspicion.NONE
    if not model.is_black_box:
        of_model = _traced(
            model, _outputs, lambda: (_with_few_draws(simulation, inputs, 1), vector), model.dtype
        )
    if (features := features_of(contrast.code)) is not None:
        key = contrast.key, shape
        of_features = _traced(key, features, lambda: (np.zeros(shape),), model.dtype)
    if not of_model and not of_features:
        return None
    return Check(of_model, of_features, contrast if of_features else None)


def _with_few_draws(simulation: Simulation, inputs: Inputs, size: int) -> Simulation:
    """One group with only a probe of draws, which take any conditions in turn."""
    plan = simulation.draws.plan._replace(m=size, block=size, probe=size, mesh=None)
    draws = dataclasses.replace(make_draws(inputs, plan, seed=0), stored=None)
    return Simulation(simulation.model, draws, None, simulation.overrides or simulation.conditions)


def _outputs(simulation: Simulation, vector: Array) -> Array:
    return simulation.on_probe(lambda x: simulation.outputs(x, vector))


def _traced(
    key: Hashable, function: Callable[..., Any], arguments: Callable[[], Any], dtype: str
) -> Suspicion:
    """The suspicion of `function` in its last argument, which is traced once for each `key`."""
    found = _SUSPICIONS.get(key)
    if found is None:
        found = with_trace(
            function, arguments(), dtype, lambda traced: suspicion(traced.jaxpr.jaxpr)
        )
        if len(_SUSPICIONS) >= 128:
            _SUSPICIONS.clear()
        _SUSPICIONS[key] = found
    return found
