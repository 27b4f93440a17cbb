"""How many of a batch's members to work on at once."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxcal.numerics import layout
from jaxcal.runtime import devices
from jaxcal.runtime.devices import Site
from jaxcal.solve.problem import Problem

_CACHEFULS = 16  # of members in one call on a CPU: enough to hide the cost of the call
_CPU_LANES = 32
_POOLED = 4  # times as many members in a call if they run in lanes, to fill a group with slow ones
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


def chunking_for(problem: Problem, count: int, site: Site) -> Chunking:
    if problem.model.is_black_box:
        return Chunking()
    with layout.using(site.layout):
        if site.layout.side_by_side:
            return _on_accelerator(problem, count, site)
        return _on_cpu(problem, count, site)


def _on_accelerator(problem: Problem, count: int, site: Site) -> Chunking:
    bytes_each = problem.footprint * _LIVE_COPIES * np.dtype(problem.model.dtype).itemsize
    most = _power_below(min(site.layout.fill / problem.footprint, site.memory() / bytes_each))
    # A size that is rounded up serves many counts with one program.
    share = math.ceil(count / site.width)
    step = _power_below(share / 4)
    lanes = min(most, math.ceil(share / step) * step)
    narrow = _power_below(most / _RETRY_SHARE)
    if lanes < 4 * narrow:
        narrow = lanes  # too little to gain for a second program
    # Each launch must come in the same order on every device. With one, a second thread keeps it
    # busy while the first waits to hear whether a loop has ended.
    solvers = 1 if site.mesh else 2
    senders = _SENDERS if jax.process_count() == 1 else 0
    return Chunking(Shape(lanes, lanes), Shape(narrow, narrow), solvers, senders)


def _on_cpu(problem: Problem, count: int, site: Site) -> Chunking:
    threads = 1 if site.mesh else devices.cores()  # XLA leaves a small program on one core
    share = _power_above(count / (site.width * threads))
    cached = problem.in_cache
    if cached == 1:
        size = _power_below(min(_CALL_WORK / problem.work, _CACHEFULS))
        shape = Shape(size, 1)
        return Chunking(shape, shape, threads)
    group = min(cached // 2, _CPU_LANES, share)
    size = min(cached * _CACHEFULS, share)
    if share >= _POOLED**2 * size:
        size *= _POOLED
    shape = Shape(size, group)
    return Chunking(shape, shape, threads)


def _at_most(shape: Shape, size: int) -> Shape:
    return Shape(min(shape.size, size), min(shape.group, size))


def _power_below(number: float) -> int:
    """The greatest power of two up to `number`, and at least 1."""
    return 2 ** math.floor(math.log2(max(number, 1)))


def _power_above(number: float) -> int:
    return 2 ** math.ceil(math.log2(max(number, 1)))
