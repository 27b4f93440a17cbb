"""Trading the speed of compiled code for that of compiling."""

import contextlib
from unittest import mock

import jax

from jaxcal.runtime import cpu_tuning

_AS_RELEASED = dict(cpu_tuning.OPTIONS)


@contextlib.contextmanager
def llvm_optimiser(on):
    options = _AS_RELEASED if on else {**_AS_RELEASED, "xla_backend_optimization_level": 0}
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not on)
    try:
        with mock.patch.dict(cpu_tuning.OPTIONS, options, clear=True):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
