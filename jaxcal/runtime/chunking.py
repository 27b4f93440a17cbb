"""How many of a batch's members to work on at once."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np

from jaxcal.numerics import layout
from jaxcal.numerics.sizes import ceil_div, power_of_two_above, power_of_two_below
from jaxcal.runtime import devices
from jaxcal.runtime.devices import Site
from jaxcal.solve.problem import Problem

# Members per call on a CPU, as a multiple of the number that fit in the cache.
_CACHE_MULTIPLE = 16
_CPU_LANES = 32
_ONE_BY_ONE = 64  # members per call without lanes, at least: padding then costs nothing
_POOLING = 4  # a large batch's calls are this much larger, so that slow members fill a retry
# Numbers in a pass over a batch, below which threads cost more than they gain.
_THREADED_WORK = 2**14
_CALL_WORK = 2**18  # numbers in a pass over the members of one call, where each fills the cache
_LIVE_COPIES = 4  # of a member's footprint that a compiled program holds, as a first guess
_RETRY_SHARE = 16  # of a full accelerator's lanes, one in this many serves for retries
_SENDERS = 4  # threads that send an accelerator its next chunks


class Shape(NamedTuple):
    """One call's members on one device."""

    size: int = 1
    group: int = 1  # how many run side by side, as lanes of `vmap`


class Chunking(NamedTuple):
    first: Shape = Shape()  # for every member's first try
    retry: Shape = Shape()
    solvers: int = 1  # threads
    senders: int = 0
    hard: Shape | None = None  # for the members that need the fallbacks, if not `retry`

    @property
    def sets_slow_aside(self) -> bool:
        """Lanes wait for their slowest neighbour, so slow members are better solved together."""
        return self.first.group > 1 and self.retry.group < self.first.size

    def smaller(self) -> Chunking | None:
        """The next to try where memory is short."""
        if self == Chunking():
            return None
        size = max(1, self.first.size // 4)
        if size == 1:
            return Chunking()
        first, retry = (_at_most(shape, size) for shape in (self.first, self.retry))
        return Chunking(first, retry, solvers=1, senders=min(self.senders, 1))


def chunking_for(problem: Problem, count: int, site: Site, in_step: bool) -> Chunking:
    """Unless members keep `in_step`, lanes wait for each other, and a CPU is quicker without."""
    if problem.model.is_black_box:
        return Chunking()
    with layout.using(site.layout):
        if site.layout.side_by_side:
            return _on_accelerator(problem, count, site)
        return _on_cpu(problem, count, site, in_step)


def _on_accelerator(problem: Problem, count: int, site: Site) -> Chunking:
    footprint = problem.workload.footprint
    bytes_each = footprint * _LIVE_COPIES * np.dtype(problem.model.dtype).itemsize
    most = power_of_two_below(min(site.layout.fill / footprint, site.memory() / bytes_each))
    # A size that is rounded up serves many counts with one program.
    share = ceil_div(count, site.width)
    step = power_of_two_below(share / 4)
    lanes = min(most, ceil_div(share, step) * step)
    narrow = power_of_two_below(most / _RETRY_SHARE)
    if lanes < 4 * narrow:
        narrow = lanes  # too little to gain for a second program
    # Each launch must come in the same order on every device. With one, a second thread keeps it
    # busy while the first waits to learn whether a loop has ended.
    solvers = 1 if site.mesh else 2
    senders = _SENDERS if jax.process_count() == 1 else 0
    return Chunking(Shape(lanes, lanes), Shape(narrow, narrow), solvers, senders)


def _on_cpu(problem: Problem, count: int, site: Site, in_step: bool) -> Chunking:
    # XLA leaves a small program on one core.
    threads = 1 if site.mesh or count * problem.work < _THREADED_WORK else devices.cores()
    share = power_of_two_above(count / (site.width * threads))
    cached = problem.workload.in_cache
    if cached == 1:
        size = power_of_two_below(min(_CALL_WORK / problem.work, _CACHE_MULTIPLE))
        shape = Shape(size, 1)
        return Chunking(shape, shape, threads)
    group = min(cached // 2, _CPU_LANES, share)
    size = min(cached * _CACHE_MULTIPLE, share)
    if not in_step:
        shape = Shape(max(size, min(cached, _ONE_BY_ONE)), 1)
        return Chunking(shape, shape, threads)
    if share >= _POOLING**2 * size:
        size *= _POOLING
    shape = Shape(size, group)
    return Chunking(shape, shape, threads, hard=Shape(min(cached, _ONE_BY_ONE), 1))


def _at_most(shape: Shape, size: int) -> Shape:
    return Shape(min(shape.size, size), min(shape.group, size))
