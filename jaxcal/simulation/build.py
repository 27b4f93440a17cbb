"""From the arguments of `calibrate` to a problem."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcal.core.arrays import squeezed
from jaxcal.core.black_box import BlackBox
from jaxcal.core.bounds import constrain
from jaxcal.core.model import Model
from jaxcal.core.options import CommonOptions
from jaxcal.core.parameters import Parameters, read_start
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree, namespace
from jaxcal.numerics.sizes import ceil_div, power_of_two_below
from jaxcal.runtime.binding import bind, explain
from jaxcal.runtime.fingerprint import KeyedCode, fingerprint
from jaxcal.runtime.indices import check_indices
from jaxcal.runtime.programs import run
from jaxcal.simulation.contrasts.custom import Contrast, Custom
from jaxcal.simulation.contrasts.density import LogDensity
from jaxcal.simulation.contrasts.moments import feature_shape
from jaxcal.simulation.contrasts.protocol import Builtin
from jaxcal.simulation.contrasts.regression import Regression
from jaxcal.simulation.draws.blocks import unmade_draws
from jaxcal.simulation.draws.inputs import Inputs, read_inputs
from jaxcal.simulation.draws.randomness import from_seed, pin_sampler, sampler_example
from jaxcal.simulation.planning import plan_draws
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.sampling.strata import condition_table
from jaxcal.simulation.simulation import Simulation

DEFAULT_STEPS = 500
OPTIMIZER_STEPS = 10_000
MAX_CONDITIONS = 100_000
_LEAST_SHARD = 2048  # the fewest draws that a condition gets, where m allows
_CHECKED_DRAWS = 2**14
_MOST_NUMBERS = 2**24  # in the simulator's largest array, over all draws


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CalibrateOptions(CommonOptions):
    conditions: PyTree = None
    inputs: PyTree = None
    m: int | None = None
    draws: str | None = None
    contrast: Any = dataclasses.field(default_factory=LogDensity)
    resolution: ArrayLike | None = None
    optimizer: Any = None

    @property
    def default_steps(self) -> int:
        return DEFAULT_STEPS if self.optimizer is None else OPTIMIZER_STEPS


def read_contrast(contrast: object) -> Builtin | Regression:
    if isinstance(contrast, type):
        raise TypeError(
            f"contrast must be an instance: write {contrast.__name__}(...), with brackets."
        )
    if isinstance(contrast, Builtin | Regression):
        return contrast
    if isinstance(contrast, Contrast):
        return Custom(contrast)
    raise TypeError(
        f"contrast must come from jc.contrasts, such as LogDensity(), or have the methods features "
        f"and psi. It is {contrast!r}."
    )


def pin_contrast(contrast: Builtin, output: tuple[int, ...], dtype: str) -> KeyedCode:
    """The contrast with its key in the compile cache, which follows any code of the user's."""
    features = contrast.user_features
    if features is None:
        return KeyedCode(contrast, contrast)

    def probe(y: jax.Array) -> PyTree:
        rho = jnp.asarray(features(y))
        if isinstance(contrast, Custom):
            return rho, contrast.contrast.psi(rho + y.sum(), y)
        return rho

    try:
        feature_shape(features, output)
        return fingerprint(contrast, probe, (np.zeros(output),), dtype)
    except TypeError as error:
        explain(error, "contrast")
        raise


def pin_optimizer(optimizer: object, dtype: str) -> KeyedCode | None:
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must come from optax, such as optax.lbfgs(), not {optimizer!r}."
        )
    return fingerprint(optimizer, None, None, dtype)


def build_calibration(
    simulator: Callable[..., Any],
    y: np.ndarray,
    recorded: PyTree,
    start: PyTree,
    options: CalibrateOptions,
    sampling: Sampling,
    apart: bool = False,
) -> tuple[ContrastProblem, Inputs]:
    """The problem for checked observations, and the law of its inputs. It has no draws yet.

    With `apart`, even equal conditions are groups of their own, since they will be replaced.
    """
    parameters, vector = read_start(start, simulator)
    parameters, box = constrain(parameters, vector, options.bounds, options.fixed)
    if len(y) < 2:
        raise ValueError(
            f"y has {len(y)} usable observations, too few to tell a distribution. Add data."
        )
    inputs = read_inputs(options.inputs, options.draws)
    if isinstance(simulator, BlackBox) and options.m is None and not inputs.ready:
        raise ValueError(
            "A black_box needs an explicit m, since each draw costs a call for every parameter at "
            "every step. Try m = 10 * len(y), and see simulation_share."
        )
    model = bind_simulator(
        simulator, parameters, vector, inputs, recorded, options.dtype, y.shape[1:]
    )
    if squeezed(model.traits.shape) != squeezed(y.shape[1:]) or model.traits.is_complex:
        raise ValueError(
            f"The simulator returns shape {model.traits.shape} for one draw, but y has shape "
            f"{y.shape}. It must return one real number for y of shape (n,), and d for (n, d)."
        )
    contrast: Any = read_contrast(options.contrast)
    pinned = pin_contrast(contrast, model.traits.shape, options.dtype)
    m = inputs.count(options.m, len(y), contrast.least_default_m)
    if options.m is None and not inputs.ready:
        m *= sampling.draws_per_exact_value()
    simulation, group = simulate_under(
        model, inputs, m, recorded, len(y), contrast, options.seed, apart
    )
    optimizer = pin_optimizer(options.optimizer, options.dtype)
    largest = int(np.bincount(group).max())
    table = y.reshape(len(y), -1)
    problem = ContrastProblem(
        simulation, pinned, table, group, vector, largest, box, optimizer, sampling=sampling
    )
    return problem, inputs


def ungrouped_problem(
    simulation: Simulation, contrast: KeyedCode, y: Any, start: PyTree
) -> ContrastProblem:
    """The problem of observations (n, d) without conditions, to evaluate and not to solve."""
    group = namespace(y).zeros(len(y), np.int32)
    return ContrastProblem(simulation, contrast, y, group, start, len(y))


def bind_simulator(
    simulator: Callable[..., Any],
    parameters: Parameters,
    vector: np.ndarray,
    inputs: Inputs,
    recorded: PyTree,
    dtype: str,
    wanted: tuple[int, ...] | None = None,
) -> Model:
    """Check the simulator on one draw."""
    if inputs.sampler is None:
        draw = jax.tree.map(lambda leaf: np.array(leaf[0]), inputs.draw(1, (0,)))
    else:
        draw = sampler_example(inputs.sampler, dtype, real=isinstance(simulator, BlackBox))
    if recorded:
        if not isinstance(draw, Mapping):
            raise TypeError("conditions are merged into the draw x, so inputs must be a dict too.")
        draw = {**draw, **jax.tree.map(lambda leaf: np.array(leaf[0]), recorded)}
    model = bind(simulator, parameters, draw, vector, dtype, each_draw=True, wanted=wanted)
    check_simulator(model, vector, inputs, recorded)
    return model


def simulate_under(
    model: Model,
    inputs: Inputs,
    m: int,
    recorded: PyTree,
    n: int,
    contrast: Builtin,
    seed: int,
    apart: bool = False,
) -> tuple[Simulation, np.ndarray]:
    """The simulation under each distinct condition, and each observation's group."""
    conditions = None
    group = np.zeros(n, np.int32)
    groups = shards = 1
    if recorded:
        table = np.arange(n)[:, None] if apart else condition_table(recorded)
        _, first, inverse = np.unique(table, axis=0, return_index=True, return_inverse=True)
        groups, group = len(first), inverse.ravel().astype(np.int32)
        if groups > MAX_CONDITIONS:
            raise ValueError(
                f"conditions has {groups:,} distinct rows; the limit is {MAX_CONDITIONS:,}. Round "
                "them, so that more observations share one."
            )
        if not model.is_black_box:
            # A power of two, like a sampler's runs.
            shards = power_of_two_below(min(groups // 6, m // _LEAST_SHARD))
        # Groups without observations fill the last round of shards.
        conditions = trees.take(recorded, np.resize(first, ceil_div(groups, shards) * shards))
    inputs.check_size(m)
    plan = plan_draws(model, inputs, m, n, contrast, groups, shards)
    return Simulation(model, unmade_draws(inputs, plan, seed), conditions), group


def check_simulator(model: Model, vector: np.ndarray, inputs: Inputs, recorded: PyTree) -> None:
    """Raise if the output depends on an index that is out of range, for a sample of the draws.

    They take the rows of the `recorded` conditions in turn.
    """
    if not model.traits.has_lookups:
        return
    if inputs.sampler is None:
        most = max(2, _MOST_NUMBERS // model.traits.width)
        size = min(inputs.ready or _CHECKED_DRAWS, most)
        # Ready arrays may be sorted, so the rows are spread over all of them.
        rows = np.linspace(0, inputs.ready - 1, size).astype(int) if inputs.ready else None
        draws = inputs.draw(size, (0,), rows)
    else:
        draws = run(_sampled, model.dtype, pin_sampler(inputs.sampler, model.dtype), np.uint32(0))
    if recorded:
        draws = {**draws, **recorded}
        numbers = np.arange(max(map(len, jax.tree.leaves(draws))))
        draws = jax.tree.map(lambda leaf: np.asarray(leaf)[numbers % len(leaf)], draws)
    check_indices(model, draws, vector)


def _sampled(sampler: KeyedCode, seed: Array) -> PyTree:
    return from_seed(sampler.code, seed, _CHECKED_DRAWS)
