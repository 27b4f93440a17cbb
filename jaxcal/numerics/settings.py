"""The settings of JAX under which our code is traced and run, whatever the user's are.

Each is a context for the calling thread alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

_NEEDED: list[tuple[Any, Any]] = [
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    # A refused step may be NaN, and an error that is not determined is infinite.
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.check_tracer_leaks, False),
    # Results depend on `seed` alone, and the same draws serve every step on purpose.
    (jax.default_prng_impl, "threefry2x32"),
    (jax.threefry_partitionable, True),
    (jax.debug_key_reuse, False),
]
_GUARDS: list[Any] = [
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
]


def are_usual() -> bool:
    """Whether `usual` would change nothing. To ask is much quicker than to enter it."""
    if any(setting.value != value for setting, value in _NEEDED):
        return False
    if any(guard.value not in (None, "allow") for guard in _GUARDS):
        return False
    return not _has_mesh() and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


@contextlib.contextmanager
def usual(keep_mesh: bool = False) -> Iterator[None]:
    """JAX's defaults, for all that could refuse our code or change its results."""
    with contextlib.ExitStack() as stack:
        for setting, value in _NEEDED:
            stack.enter_context(setting(value))
        for guard in _GUARDS:
            stack.enter_context(guard("allow"))
        stack.enter_context(jax.disable_jit(False))
        if not keep_mesh and _has_mesh():
            stack.enter_context(jax.set_mesh(None))
        yield


def _has_mesh() -> bool:
    """Whether the user has set one. That of a `shard_map` cannot be left."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and not mesh.manual_axes


@contextlib.contextmanager
def in_users_trace() -> Iterator[None]:
    """For our functions that the user transforms. Their precision and their mesh hold."""
    with usual(keep_mesh=True), jax.default_matmul_precision("highest"):
        yield
