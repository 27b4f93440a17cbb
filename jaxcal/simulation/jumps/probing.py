"""Looking for jumps in a simulator and its features: in their traces, and then on a few draws."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.caching import BoundedCache
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.draws.blocks import make_draws
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.jumps.tracing import Suspicion, suspicion
from jaxcal.simulation.jumps.trisection import finds_jump
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation
from jaxcal.solve.local import generic_direction
from jaxcal.solve.problem import Problem

_MOST_DRAWS = 4096
_MOST_NUMBERS = 2**20  # in the simulator's largest array, over those draws
_SUSPECTS, _COSTLY_SUSPECTS = 32, 4
_SUSPICIONS: BoundedCache[Suspicion] = BoundedCache()


class Near(NamedTuple):
    """Where to look for jumps."""

    vector: np.ndarray
    errors: np.ndarray | float = 0.0  # of the free parameters, if they are known
    stream: int = 0  # a second look gains from other draws


def near_estimate(problem: Problem, solution: Solution) -> Near:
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
    check = from_traces(simulation, inputs, contrast)
    if check is None:
        return False
    size = _MOST_DRAWS
    if not thorough:
        size = max(32, plan.m // 16) if model.is_black_box else max(256, plan.m // 100)
    size = min(size, plan.m, _MOST_DRAWS, max(64, _MOST_NUMBERS // model.traits.width))
    few = _with_few_draws(simulation, inputs, size, places[0].stream)
    # As arrays, so that one program serves the start and the estimate.
    vectors = np.stack([place.vector for place in places])
    errors = np.stack([place.errors + np.zeros(len(model.parameters.free)) for place in places])

    def look(reach: float) -> bool:
        with model.in_use():
            arguments = few, vectors, errors, np.array(reach)
            return bool(run(Check.finds_jump, model.dtype, check, *arguments))

    if not model.is_black_box:
        return look(1.0)
    # It may refuse a point that the solver would never try. Any other error recurs in the solve.
    for reach in (1.0, 0.03):
        with contextlib.suppress(Exception):
            return look(reach)
    return False


def jumps_in_trace(problem: ContrastProblem) -> Array | None:
    """As `jumps` near the start, inside the user's trace; None if the traces rule them out."""
    simulation, vector = problem.simulation, problem.start
    program = jax.make_jaxpr(simulation.probe_outputs)(vector).jaxpr
    of_features = Suspicion.NONE
    if features := problem.contrast.code.user_features:
        example = jnp.zeros(simulation.model.traits.shape, vector.dtype)
        of_features = suspicion(jax.make_jaxpr(features)(example).jaxpr)
    check = Check(suspicion(program), of_features, problem.contrast)
    if not check.of_model and not of_features:
        return None
    return check.finds_jump(simulation, vector[None], jnp.zeros_like(vector)[None], 1.0)


def from_traces(simulation: Simulation, inputs: Inputs, contrast: KeyedCode) -> Check | None:
    """The check that is still needed, or None if the traces rule out any jump."""
    model, shape = simulation.model, simulation.model.traits.shape
    of_model, of_features = Suspicion.BRANCHES, Suspicion.NONE
    if not model.is_black_box:
        of_model = _traced(
            model,
            Simulation.probe_outputs,
            lambda: (_with_few_draws(simulation, inputs, 1), np.zeros(len(model.parameters.names))),
            model.dtype,
        )
    if features := contrast.code.user_features:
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

    def finds_jump(
        self, simulation: Simulation, vectors: Array, errors: Array, reach: float
    ) -> Array:
        """Whether anything jumps for the probe's draws, on paths through each of `vectors`."""
        model = simulation.model
        x = trees.take(simulation.on_probe(lambda x: x, _MOST_DRAWS), 0)
        paths = jax.vmap(functools.partial(_paths_near, simulation, reach))(vectors, errors)
        suspects = _COSTLY_SUSPECTS if model.is_black_box else _SUSPECTS

        def on_path(ends: Array) -> Array:
            def along(x: PyTree, t: Array) -> Array:
                vectors = ends[0] + t[..., None] * (ends[1] - ends[0])
                if not t.ndim:
                    return simulation.outputs(x, vectors)
                alone = trees.take(x, np.s_[:, None])
                return jax.vmap(simulation.outputs)(alone, vectors)[:, 0]

            found = jnp.bool_(False)
            if self.of_model:
                found |= finds_jump(along, x, suspects, self.of_model)
            if self.of_features:
                found |= self._in_features(simulation.outputs(x, ends[1]), model.traits.shape)
            return found

        return jax.vmap(on_path)(trees.join_rows(paths)).any()

    def _in_features(self, outputs: Array, shape: tuple[int, ...]) -> Array:
        """On paths from each output away from another, which also reach beyond the extremes."""
        assert self.contrast is not None
        features = self.contrast.code.user_features

        def along(paths: tuple[Array, Array], t: Array) -> Array:
            points = paths[0] + t[..., None] * (paths[0] - paths[1])
            values = jax.vmap(lambda y: jnp.ravel(jnp.asarray(features(y.reshape(shape)))))(points)
            return values.astype(outputs.dtype)

        paths = outputs, jnp.roll(outputs, 1, axis=0)
        return finds_jump(along, paths, _SUSPECTS, self.of_features)


def _paths_near(simulation: Simulation, reach: AnyArray, vector: Array, errors: Array) -> Array:
    """The two ends of each path through the point: (paths, 2, parameters).

    The first keeps each parameter's sign and leads towards zero, which most domains allow. The second
    moves a small parameter as if it were of size one.
    """
    model, bounds = simulation.model, simulation.bounds
    theta = model.free_part(vector)
    # Unequal shares, since a choice may depend on the parameters' ratios alone.
    shares = reach * 0.3 * generic_direction(theta)
    outward = jnp.where(theta < 0, -1, 1)
    ends = [theta * (1 - shares), theta + outward * jnp.where(theta == 0, shares, 2 * errors)]
    # Far from its start, a loop or an external program might not return.
    if not (model.is_black_box or model.traits.loops):
        ends += [theta, theta + outward * shares[::-1] * jnp.maximum(jnp.abs(theta), 1)]
    points = jnp.stack(ends) if bounds is None else jnp.clip(jnp.stack(ends), *bounds)
    return trees.split_rows(jax.vmap(model.merged, (None, 0))(vector, points), 2)


def _with_few_draws(
    simulation: Simulation, inputs: Inputs, size: int, stream: int = 0
) -> Simulation:
    """One group with only a probe of draws, which take any conditions in turn."""
    plan = simulation.draws.plan._replace(m=size, block=size, probe=size, mesh=None)
    draws = dataclasses.replace(make_draws(inputs, plan, 0, stream), stored=None)
    overrides = simulation.overrides or simulation.conditions
    return Simulation(simulation.model, draws, None, overrides, simulation.bounds)


def _traced(
    key: Hashable, function: Callable[..., PyTree], arguments: Callable[[], PyTree], dtype: str
) -> Suspicion:
    """The suspicion of `function` in its last argument, which is traced once for each `key`."""

    def trace() -> Suspicion:
        return with_trace(
            function, arguments(), dtype, lambda traced: suspicion(traced.jaxpr.jaxpr)
        )

    return _SUSPICIONS.get(key, trace)
