"""From a trace to an executable, tuned for the device."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxcal.core.arrays import on_device
from jaxcal.numerics import kernels
from jaxcal.numerics.jaxprs import edited, with_constants
from jaxcal.runtime.swaps import needs_swaps, swapped
from jaxcal.runtime.tracing import captured_arrays

_WORTH_THREADS = 2**17  # elements in an output
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 11):
    # These releases still have XLA's older code generator, which compiles in half the time.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def compile_traced(traced: Any, arguments: list[Any], small: bool, on_cpu: bool) -> Any:
    """`small` says that the program's operations are mostly too brief to be tasks of their own."""
    jaxpr = original = traced.jaxpr
    if any(map(_is_committed, captured_arrays(jaxpr))):
        # Such a constant would tie the program to its own device.
        jaxpr = with_constants(jaxpr, lambda c: np.asarray(c) if _is_committed(c) else c)

    def lowered(jaxpr: Any) -> Any:
        if jaxpr is original:
            return traced.lower()
        return jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*arguments).lower()

    if not on_cpu:
        return lowered(jaxpr).compile()
    if needs_swaps(jaxpr.eqns):
        jaxpr = edited(jaxpr, swapped)
    tuned, options, skipped = jaxpr, dict(_CPU_OPTIONS), []
    if small and kernels.available():
        tuned = edited(jaxpr, kernels.outlined)
        # A kernel can neither call this library, nor vectorise a sum that was made into a tree.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        skipped.append("tree_reduction_rewriter")
    if not small:
        # Long loops run as fast, and compile sooner.
        options.setdefault("xla_backend_optimization_level", 1)
    if small or max(output.size for output in traced.out_info) < _WORTH_THREADS:
        # The work is in blocks that fit the cache, and handing half of one to a thread costs more.
        skipped.append("cpu-parallel-task-assigner")
    try:
        return lowered(tuned).compile({**options, "xla_disable_hlo_passes": ",".join(skipped)})
    except jax.errors.JaxRuntimeError as error:
        if "option" not in str(error):
            raise
    # XLA promises none of these options, and kernels are not safe without theirs.
    return lowered(jaxpr).compile()


def _is_committed(constant: Any) -> bool:
    return on_device(constant) and constant.committed
