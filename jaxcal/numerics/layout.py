"""How work is laid out on a kind of device. Nothing else asks which backend is in use."""

from __future__ import annotations

import contextlib
import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Layout:
    """Sizes are counts of floating-point numbers, unless they say otherwise."""

    # Whether a batch's members run side by side under `vmap`, and their data are sent ahead.
    # Otherwise each core takes a group of members that fits its cache.
    side_by_side: bool
    least_work: int  # in one pass over a job's data; a smaller job runs on the CPU
    fill: int  # to work on at once
    memory: int  # bytes that one chunk of a batch may take, if the device has that many free
    block: int  # draws of one calibration to work on at once, unless its contrast needs more
    held: int  # draws that are made once and kept; more are made again in each pass
    short_sum: int  # terms, up to which each lane's sum is left to one thread
    table_copies: int  # over which to spread the additions to a table, so that fewer collide


CPU = Layout(
    side_by_side=False,
    least_work=0,
    fill=2**18,
    memory=2**62,
    block=0,
    held=2**25,
    short_sum=0,
    table_copies=1,
)
ACCELERATOR = Layout(
    side_by_side=True,
    least_work=2**17,
    fill=2**28,
    memory=2**34,
    block=2**22,
    held=2**22,
    short_sum=31,
    table_copies=256,
)

# Part of JAX's cache keys, so a jitted helper is traced again under another layout.
_chosen = jax.make_user_context(None)


def using(layout: Layout | None) -> contextlib.AbstractContextManager[None]:
    """A context, for this thread, in which `layout` holds whatever the device is; None undoes that."""
    return _chosen(layout)


def current(device: jax.Device | str | None = None) -> Layout:
    """The layout for `device`; by default, for the device on which JAX puts new arrays."""
    if _chosen.value is not None:
        return _chosen.value
    device = device or jax.default_device.value or jax.default_backend()
    return CPU if getattr(device, "platform", device) == "cpu" else ACCELERATOR


def choices() -> tuple[Layout | None, jax.Device | str | None]:
    """All that can change `current()` within a process."""
    return _chosen.value, jax.default_device.value
