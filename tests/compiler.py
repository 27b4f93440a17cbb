"""Trading the speed of compiled code for that of compiling."""

import contextlib
import gc
from unittest import mock

import jax

from jaxcal.runtime import cpu_tuning

# These passes only move operations, as out of loops, and take a fifth of the time to compile.
MOVING_PASSES = "while-loop-invariant-code-motion,simplify-while-loops,reshape-mover"
_as_released = cpu_tuning.options
_UNTIL_EXIT = contextlib.ExitStack()


@contextlib.contextmanager
def optimiser(on):
    """Without LLVM's optimiser and those passes, unless `on`."""

    def options(largest_output):
        chosen = _as_released(largest_output)
        # Each test process has one core, so to split a program for several only adds work.
        chosen["xla_cpu_parallel_codegen_split_count"] = 1
        passes = chosen.setdefault("xla_disable_hlo_passes", "")
        if not on:
            chosen["xla_backend_optimization_level"] = 0
            chosen["xla_disable_hlo_passes"] = f"{MOVING_PASSES},{passes}"
        return chosen

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not on)
    try:
        with mock.patch.object(cpu_tuning, "options", options):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def collect_garbage_rarely():
    """Tracing makes many objects that live on, which Python would otherwise scan again and again."""
    gc.freeze()
    gc.set_threshold(1_000_000)


def compile_quickly():
    """Give a process that a test starts the settings of the tests' own."""
    collect_garbage_rarely()
    _UNTIL_EXIT.enter_context(optimiser(on=False))
