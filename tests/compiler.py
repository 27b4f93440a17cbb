"""Trading the speed of compiled code for that of compiling."""

import contextlib
import gc
from unittest import mock

import jax

from jaxcal.runtime import cpu_tuning

# These passes only move operations or simplify them once more, and take a quarter of the time.
MINOR_PASSES = (
    "while-loop-invariant-code-motion,simplify-while-loops,while-loop-trip-count-annotator,"
    "reshape-mover,post_scatter_expansion_simplification,simplification after layout assignment"
)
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
            chosen["xla_disable_hlo_passes"] = f"{MINOR_PASSES},{passes}"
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
    gc.set_threshold(100_000)


def on_large_stack(function):
    """CPython maps and unmaps a block of frames whenever calls cross its end, as tracing's do all
    the time. It rounds a large frame's block up to a power of two, which leaves room for them all.
    """

    def call():
        return function()

    call.__code__ = call.__code__.replace(co_stacksize=2**17)
    return call()


def compile_quickly():
    """Give a process that a test starts the settings of the tests' own."""
    collect_garbage_rarely()
    _UNTIL_EXIT.enter_context(optimiser(on=False))
