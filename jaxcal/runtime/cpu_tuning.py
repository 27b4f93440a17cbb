"""Optional tuning for a CPU, and the only place that depends on the release of JAX.

Nothing here changes a result beyond rounding. With `ENABLED` false, programs compile with XLA's
defaults and run more slowly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxcal.numerics import elementary
from jaxcal.numerics.jaxprs import Equation

ENABLED = True

OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # our loops run as fast, and compile sooner
}
if jax.__version_info__ < (0, 11):
    # These releases still have XLA's older code generator, which compiles in half the time.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False

# XLA may compute these one float64 at a time. Our polynomial versions vectorise.
_VECTORISED: dict[str, Callable[..., Array]] = {
    "pow": elementary.power,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
if jax.__version_info__ < (0, 12):
    _VECTORISED["log"] = elementary.log

# These releases remove a barrier before they fuse operations, and so recompute its array in each use.
_FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 12)

_MIN_STORED = 1024  # elements; a smaller array is cheap to recompute
_MIN_VECTOR = 32  # elements; with fewer, the longer compilation does not pay
_MIN_THREADED_OUTPUT = 2**17  # elements


def options(largest_output: int) -> dict[str, Any]:
    """XLA's options for a program whose largest output has this many elements."""
    if largest_output >= _MIN_THREADED_OUTPUT:
        return dict(OPTIONS)
    # The work is in blocks that fit the cache, and to split one between threads costs more.
    return {**OPTIONS, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def faster_equivalent(equation: Equation) -> Callable[..., object] | None:
    """A function to run in place of this operation, or None to keep it."""
    name = equation.primitive.name
    if name == "optimization_barrier" and _FUSES_ACROSS_BARRIERS:
        is_one_array = len(equation.invars) == 1 and equation.invars[0].aval.size >= _MIN_STORED
        return _barrier_as_call if is_one_array else None
    if name not in _VECTORISED or equation.outvars[0].aval.size < _MIN_VECTOR:
        return None
    if any(variable.aval.dtype != np.float64 for variable in equation.invars):
        return None
    return _VECTORISED[name]


def _barrier_as_call(array: Array) -> Array:
    """XLA does not fuse operations across a call."""
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(array), inlineable=False)
