"""From the arguments of `calibrate` to a problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcal.core.arrays import as_array, as_tree, one_row, squeezed
from jaxcal.core.black_box import BlackBox
from jaxcal.core.bounds import constrain
from jaxcal.core.labels import check_row_labels
from jaxcal.core.model import Model
from jaxcal.core.observations import missing_inputs, missing_values
from jaxcal.core.parameters import Parameters, read_start
from jaxcal.runtime.binding import bind, explain
from jaxcal.runtime.fingerprint import KeyedCode, fingerprint
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.contrasts.custom import Contrast, Custom
from jaxcal.simulation.contrasts.density import LogDensity
from jaxcal.simulation.contrasts.moments import feature_shape
from jaxcal.simulation.contrasts.protocol import Builtin
from jaxcal.simulation.contrasts.regression import Regression
from jaxcal.simulation.draws.blocks import sample, unmade_draws
from jaxcal.simulation.draws.inputs import Inputs, read_inputs
from jaxcal.simulation.draws.keys import check_sampler
from jaxcal.simulation.indices import check_simulator
from jaxcal.simulation.planning import plan_draws
from jaxcal.simulation.problem import ContrastProblem
from jaxcal.simulation.simulation import Simulation

DEFAULT_STEPS = 500
OPTIMIZER_STEPS = 10_000
MAX_CONDITIONS = 100_000
_TEAM = 2048  # the fewest draws that a condition gets, where m allows


class CalibrateOptions(NamedTuple):
    inputs: Any = None
    m: int | None = None
    contrast: Any = LogDensity()
    conditions: Any = None
    resolution: Any = None
    optimizer: Any = None
    bounds: Any = None
    fixed: Any = ()
    starts: int = 1
    nan_policy: str = "raise"
    max_steps: int | None = None
    seed: int = 0
    dtype: str = "float64"

    @property
    def default_steps(self) -> int:
        return DEFAULT_STEPS if self.optimizer is None else OPTIMIZER_STEPS


def read_contrast(contrast: Any) -> Builtin | Regression:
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
    own: Any = getattr(contrast, "contrast", contrast)
    if not hasattr(own, "features"):
        return KeyedCode(contrast, contrast)

    def probe(y: Any) -> Any:
        features = jnp.asarray(own.features(y))
        return features, own.psi(features + y.sum(), y) if isinstance(contrast, Custom) else None

    try:
        feature_shape(own.features, output)
        return fingerprint(contrast, probe, (np.zeros(output),), dtype)
    except TypeError as error:
        explain(error, "contrast")
        raise


def pin_optimizer(optimizer: Any, dtype: str) -> KeyedCode | None:
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must come from optax, such as optax.lbfgs(), not {optimizer!r}."
        )
    return fingerprint(optimizer, None, None, dtype)


def read_sample(y: Any, conditions: Any, nan_policy: str) -> tuple[np.ndarray, Any]:
    """The observations, and their conditions, without the rows that are to be omitted."""
    check_row_labels(y=y, conditions=conditions)
    data = as_array(y, "y")
    if data.ndim not in (1, 2) or not data.size:
        raise ValueError(f"y has shape {data.shape}, but must be (n,), or (n, d) for d outputs.")
    gaps = missing_values(data, y, "y", nan_policy)
    kept = np.ones(len(data), bool) if gaps is None else ~gaps.reshape(len(data), -1).any(axis=1)
    recorded = read_conditions(conditions, len(data))
    if recorded is not None:
        reads = [True] * len(jax.tree.leaves(recorded))
        _, lost = missing_inputs(recorded, conditions, reads, kept.shape, nan_policy, "conditions")
        kept &= True if lost is None else ~lost
    return data[kept], jax.tree.map(lambda leaf: leaf[kept], recorded)


def read_conditions(conditions: Any, n: int) -> Any:
    check_row_labels(conditions=conditions)
    recorded = as_tree(conditions, "conditions")
    if recorded is None:
        return None
    if not isinstance(recorded, dict):
        raise TypeError(
            "conditions must be a dict (or DataFrame) of the inputs that were recorded."
        )
    one_row(recorded, n, "conditions")
    return recorded


def build_calibration(
    simulator: Callable[..., Any],
    y: np.ndarray,
    recorded: Any,
    start: Any,
    options: CalibrateOptions,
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
    inputs = read_inputs(options.inputs)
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
    simulation, group = simulate_under(
        model,
        inputs,
        inputs.count(options.m, len(y)),
        recorded,
        len(y),
        contrast,
        options.seed,
        apart,
    )
    optimizer = pin_optimizer(options.optimizer, options.dtype)
    largest = int(np.bincount(group).max())
    return ContrastProblem(
        simulation,
        pinned,
        y.reshape(len(y), -1),
        group,
        vector,
        box,
        optimizer,
        largest,
        detailed=True,
    ), inputs


def ungrouped_problem(
    simulation: Simulation, contrast: KeyedCode, y: Any, start: Any, resolution: Any = None
) -> ContrastProblem:
    """The problem of observations (n, d) without conditions, to evaluate and not to solve."""
    return ContrastProblem(
        simulation=simulation,
        contrast=contrast,
        y=y,
        group=np.zeros(len(y), np.int32),
        start=start,
        bounds=None,
        optimizer=None,
        largest_group=len(y),
        detailed=False,
        resolution=resolution,
    )


def bind_simulator(
    simulator: Callable[..., Any],
    parameters: Parameters,
    vector: np.ndarray,
    inputs: Inputs,
    recorded: Any,
    dtype: str,
    wanted: tuple[int, ...] | None = None,
) -> Model:
    """Check the simulator on one draw."""
    if inputs.sampler is None:
        draw = jax.tree.map(lambda leaf: np.array(leaf[0]), inputs.draw(1, (0,)))
    else:
        draw = _sampler_example(inputs.sampler, dtype, real=isinstance(simulator, BlackBox))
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
    recorded: Any,
    n: int,
    contrast: Any,
    seed: int,
    apart: bool = False,
) -> tuple[Simulation, np.ndarray]:
    """The simulation under each distinct condition, and each observation's group."""
    conditions, group, groups = None, np.zeros(n, np.int32), 1
    teams = 1
    if recorded:
        table = np.column_stack([leaf.reshape(n, -1) for leaf in jax.tree.leaves(recorded)])
        table = np.arange(n)[:, None] if apart else table
        _, first, inverse = np.unique(table, axis=0, return_index=True, return_inverse=True)
        groups, group = len(first), inverse.ravel().astype(np.int32)
        if groups > MAX_CONDITIONS:
            raise ValueError(
                f"conditions has {groups:,} distinct rows; the limit is {MAX_CONDITIONS:,}. Round "
                "them, so that more observations share one."
            )
        teams = 1 if model.is_black_box else max(1, min(groups // 6, m // _TEAM))
        teams = 1 << teams.bit_length() - 1  # a power of two, like a sampler's runs
        rows = np.resize(
            first, -(-groups // teams) * teams
        )  # the extra groups have no observations
        conditions = jax.tree.map(lambda leaf: leaf[rows], recorded)
    inputs.check_size(m)
    plan = plan_draws(model, inputs, m, n, contrast, groups, teams)
    return Simulation(model, unmade_draws(inputs, plan, seed), conditions, None, teams), group


_EXAMPLES: dict[Any, Any] = {}


def _sampler_example(sampler: Callable[..., Any], dtype: str, real: bool) -> Any:
    """One draw; zeros of its shape, unless it must be `real`."""

    def first(seed: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[0], sample(sampler, jax.random.key(seed), 2))

    def example(traced: Any) -> Any:
        if real:
            return jax.tree.map(np.array, traced.lower().compile()(np.uint32(0)))
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), traced.out_info)

    try:
        key = fingerprint(sampler, first, (np.uint32(0),), dtype).key, dtype, real
        if key not in _EXAMPLES:
            check_sampler(sampler, dtype)
            if len(_EXAMPLES) >= 256:
                _EXAMPLES.clear()
            _EXAMPLES[key] = with_trace(first, (np.uint32(0),), dtype, example)
    except TypeError as error:
        explain(error, "sampler")
        raise
    return _EXAMPLES[key]
