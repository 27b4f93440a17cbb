"""Looking for jumps in a simulator and its features: in their traces, and then on a few draws."""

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
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.numerics.jaxprs import operations
from jaxcal.numerics.namespace import namespace
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.draws.blocks import make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.jumps.stencil import Bounds
from jaxcal.simulation.jumps.tracing import Suspicion, suspicion
from jaxcal.simulation.jumps.trisection import finds_jump
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

_MOST_DRAWS = 4096
_MOST_NUMBERS = 2**20  # in the simulator's largest array, over those draws
_SUSPECTS, _COSTLY_SUSPECTS = 32, 4
_SUSPICIONS: dict[Hashable, Suspicion] = {}


class Near(NamedTuple):
    """Where to look for jumps."""

    vector: Any
    errors: Any = 0.0  # of the free parameters, if they are known
    stream: int = 0  # a second look gains from other draws


def near_estimate(problem: Any, solution: Solution) -> Near:
    vector = problem.model.parameters.widen(solution.theta, problem.start)
    return Near(vector, np.nan_to_num(standard_errors(solution), posinf=0), stream=1)


def jumps(
    simulation: Simulation,
    inputs: Inputs,
    contrast: KeyedCode,
    places: Sequence[Near],
    thorough: bool = False,
) -> bool:
    """Whether the outputs, or the contrast's features of them, jump near any of the `places`.

    Most simulators are cleared by their trace. The others are run on a few draws, which costs a
    fraction of one pass unless the look is `thorough`.
    """
    model, plan = simulation.model, simulation.draws.plan
    check = from_traces(simulation, inputs, contrast, places[0].vector)
    if check is None:
        return False
    size = _MOST_DRAWS
    if not thorough:
        size = max(64, plan.m // 16) if model.is_black_box else max(256, plan.m // 100)
    size = min(size, plan.m, _MOST_DRAWS, max(64, _MOST_NUMBERS // model.traits.width))
    # Far from its start, a loop or an external program might not return.
    wide = not (model.is_black_box or model.traits.loops)
    few = _with_few_draws(simulation, inputs, size, places[0].stream)

    def look(reach: float) -> bool:
        ends = [_paths_near(model, place, simulation.bounds, wide, reach) for place in places]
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
    if (features := _features_of(contrast.code)) is not None:
        example = jnp.zeros(model.traits.shape, vector.dtype)
        of_features = suspicion(jax.make_jaxpr(features)(example).jaxpr)
    if not of_model and not of_features:
        return None
    loops = any(equation.primitive.name == "while" for equation in operations(program.eqns))
    ends = _paths_near(model, Near(vector), None, wide=not loops)
    return Check(of_model, of_features, contrast).finds_jump(simulation, ends)


def from_traces(
    simulation: Simulation, inputs: Inputs, contrast: KeyedCode, vector: np.ndarray
) -> Check | None:
    """The check that is still needed, or None if the traces rule out any jump."""
    model, shape = simulation.model, simulation.model.traits.shape
    of_model, of_features = Suspicion.BRANCHES, Suspicion.NONE
    if not model.is_black_box:
        of_model = _traced(
            model, _outputs, lambda: (_with_few_draws(simulation, inputs, 1), vector), model.dtype
        )
    if (features := _features_of(contrast.code)) is not None:
        key = contrast.key, shape
        of_features = _traced(key, features, lambda: (np.zeros(shape),), model.dtype)
    if not of_model and not of_features:
        return None
    return Check(of_model, of_features, contrast if of_features else None)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Check:
    """What the traces leave in doubt."""

    of_model: Suspicion
    of_features: Suspicion
    contrast: KeyedCode | None

    def finds_jump(self, simulation: Simulation, ends: Array) -> Array:
        """Whether anything jumps for the probe's draws, on the paths between these `ends`."""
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
        features = _features_of(self.contrast and self.contrast.code)
        assert features is not None

        def along(paths: tuple[Array, Array], t: Array) -> Array:
            points = paths[0] + t[..., None] * (paths[0] - paths[1])
            values = jax.vmap(lambda y: jnp.ravel(jnp.asarray(features(y.reshape(shape)))))(points)
            return values.astype(outputs.dtype)

        paths = outputs, jnp.roll(outputs, 1, axis=0)
        return finds_jump(along, paths, _SUSPECTS, self.of_features)


def _paths_near(model: Model, near: Near, bounds: Bounds, wide: bool, reach: float = 1) -> Any:
    """The two ends of each path through the point: (paths, 2, parameters).

    The first keeps each parameter's sign and leads towards zero, which most domains allow. A `wide`
    one moves a small parameter as if it were of size one.
    """
    vector, errors, _ = near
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


def _features_of(contrast: Any) -> Callable[[Any], Any] | None:
    """The user's function of one output, if the contrast has one."""
    return getattr(getattr(contrast, "contrast", contrast), "features", None)


def _with_few_draws(
    simulation: Simulation, inputs: Inputs, size: int, stream: int = 0
) -> Simulation:
    """One group with only a probe of draws, which take any conditions in turn."""
    plan = simulation.draws.plan._replace(m=size, block=size, probe=size, mesh=None)
    draws = dataclasses.replace(make_draws(inputs, plan, 0, stream), stored=None)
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
