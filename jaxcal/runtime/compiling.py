"""From a trace to an executable."""

from __future__ import annotations

import jax
import numpy as np
from jax.extend import core
from jax.stages import Compiled, Lowered, Traced

from jaxcal.core.arrays import on_device
from jaxcal.numerics.jaxprs import substituted, with_constants
from jaxcal.numerics.namespace import AnyArray
from jaxcal.runtime import cpu_tuning, lapack
from jaxcal.runtime.tracing import captured_arrays


def compile_traced(traced: Traced, arguments: list[AnyArray], on_cpu: bool) -> Compiled:
    """Compile a trace, with the edits and options that its device needs."""

    def lower(jaxpr: core.ClosedJaxpr) -> Lowered:
        if jaxpr is traced.jaxpr:
            return traced.lower()
        return jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*arguments).lower()

    jaxpr = traced.jaxpr
    if any(map(_is_committed, captured_arrays(jaxpr))):
        # Such a constant would tie the program to its own device.
        jaxpr = with_constants(jaxpr, lambda c: np.asarray(c) if _is_committed(c) else c)
    if on_cpu:
        jaxpr = substituted(jaxpr, lapack.in_small_stacks)
    if on_cpu and cpu_tuning.ENABLED:
        options = cpu_tuning.options(max(output.size for output in traced.out_info))
        try:
            return lower(substituted(jaxpr, cpu_tuning.faster_equivalent)).compile(options)
        except jax.errors.JaxRuntimeError as error:
            if "option" not in str(error):  # a later XLA may drop any of them
                raise
    return lower(jaxpr).compile()


def _is_committed(constant: AnyArray) -> bool:
    return on_device(constant) and constant.committed
